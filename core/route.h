// The ways to reach a peer: a transport and an address each.
#ifndef NEAP_CORE_ROUTE_H_
#define NEAP_CORE_ROUTE_H_

#include <cstdint>
#include <random>
#include <vector>

#include "core/context.h"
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

// All that both ends allow, best first. `first` has brought the listener's answer `theirs`.
std::vector<Route> ListRoutes(const Context& context, const Address& dialled, TransportKind first,
                              const Hello& theirs);

// Between dials that fail: from this to half a second.
inline constexpr Duration kFirstBackoff = 2 * kMillisecond;
inline constexpr int kMaxBackoffDoublings = 8;

// From half of `most` on, so that a server's clients do not all come back together.
inline Duration Jittered(std::minstd_rand& jitter, Duration most) {
  return most / 2 +
         Duration(std::uniform_int_distribution<int64_t>(0, most.count() / 2 - 1)(jitter));
}

}  // namespace neap::core

#endif  // NEAP_CORE_ROUTE_H_
