// The ways to reach a peer: a transport and an address each.
#ifndef NEAP_CORE_SESSION_ROUTE_H_
#define NEAP_CORE_SESSION_ROUTE_H_

#include <cstdint>
#include <vector>

#include "core/session/transport_set.h"
#include "core/wire/hello.h"

namespace neap::core {

// Names a path to both ends of a connection.
struct PathId {
  bool operator==(const PathId&) const = default;

  TransportKind kind = TransportKind::kCount;
  uint8_t address = 0;  // 0 for the one that was dialled, and then those that were advertised.
};

struct Route {
  Transport* transport = nullptr;
  Address address;
  PathId id;
};

// The routes to try before the listener has answered: each transport, at the dialled address.
std::vector<Route> FirstRoutes(const TransportSet& transports, const Address& dialled);

// All the routes that both ends allow, best first. `answered` is the one that has brought the
// listener's hello.
std::vector<Route> AgreedRoutes(const TransportSet& transports, const Route& answered,
                                const Hello& theirs);

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_ROUTE_H_
