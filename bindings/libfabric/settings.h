// The provider's parameters, and the node that they describe.
#ifndef NEAP_BINDINGS_LIBFABRIC_SETTINGS_H_
#define NEAP_BINDINGS_LIBFABRIC_SETTINGS_H_

#include <cstddef>
#include <optional>

#include "bindings/libfabric/address.h"
#include "bindings/libfabric/channel.h"

namespace neap::fabric {

// Once, when the provider is loaded. Any thread may call the others.
void DefineParameters();

// Where to listen if the application does not say. Empty if there is nowhere, which is logged.
std::optional<Address> DefaultAddress(int family, const std::optional<Address>& destination);

// Half of a node's budget is the port's reserve, which nothing else can take. Unexpected messages
// may fill half of that, so the port is never congested. The rest is left unused, and stands for
// the operations that the provider keeps on the heap.
inline size_t RoomFor(const Node& node) { return node.stats().memory_budget_bytes / 4; }

// Opens a node that listens at `name`, and fills in the port. Empty after a failure, which is
// logged.
std::optional<Carrier> OpenCarrier(Address& name, int& error);

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_SETTINGS_H_
