// What the provider offers, and whether that is what a caller asks for. Any thread.
#ifndef NEAP_BINDINGS_LIBFABRIC_INFO_H_
#define NEAP_BINDINGS_LIBFABRIC_INFO_H_

#include <rdma/fabric.h>

#include <cstdint>
#include <optional>

#include "bindings/libfabric/address.h"

namespace neap::fabric {

// Answers fi_getinfo().
int GetInfo(uint32_t version, const char* node, const char* service, uint64_t flags,
            const fi_info* hints, fi_info** info);

// 0 if a domain or an endpoint can be opened from it. Otherwise an error, which is logged.
int CheckInfo(const fi_info* info);

// Those that are asked for, and those that they imply.
uint64_t CapabilitiesFor(uint64_t wanted);
// AF_UNSPEC for a format that allows both.
int FamilyOf(uint32_t format);
// Where to listen. Peers have to be able to dial it, so a wildcard is replaced.
std::optional<Address> SourceFor(int family, const std::optional<Address>& wanted,
                                 const std::optional<Address>& destination);

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_INFO_H_
