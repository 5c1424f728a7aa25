#include "core/session/route.h"

#include <algorithm>

namespace neap::core {
namespace {

enum class Reach : uint8_t { kNowhere, kThisHost, kAnywhere };

// A link-local address leads nowhere without an interface, which the peer cannot name.
Reach ReachOf(const Address& address) {
  if (address.is_loopback()) return Reach::kThisHost;
  if (address.is_v6()) {
    const in6_addr& host = reinterpret_cast<const sockaddr_in6*>(address.raw())->sin6_addr;
    // ::/8 holds the wildcard, and IPv4 in disguise.
    const bool special =
        host.s6_addr[0] == 0 || IN6_IS_ADDR_MULTICAST(&host) || IN6_IS_ADDR_LINKLOCAL(&host);
    return special ? Reach::kNowhere : Reach::kAnywhere;
  }
  const uint32_t host = ntohl(reinterpret_cast<const sockaddr_in*>(address.raw())->sin_addr.s_addr);
  const bool special = host >> 24 == 0 || host >> 24 >= 224 || host >> 16 == (169 << 8 | 254);
  return special ? Reach::kNowhere : Reach::kAnywhere;
}

// Whether a peer that was reached at `dialled` may send this node to `advertised`.
bool MayFollow(const Address& dialled, const Address& advertised) {
  const Reach reach = ReachOf(advertised);
  return advertised.port() != 0 &&
         (reach == Reach::kAnywhere || (reach == Reach::kThisHost && dialled.is_loopback()));
}

}  // namespace

std::vector<Route> FirstRoutes(const TransportSet& transports, const Address& dialled) {
  std::vector<Route> routes;
  for (Transport* transport : transports.all())
    routes.push_back({transport, dialled, {transport->kind()}});
  return routes;
}

std::vector<Route> AgreedRoutes(const TransportSet& transports, const Route& answered,
                                const Hello& theirs) {
  const Address& dialled = answered.address;
  std::vector<Address> addresses = {dialled};
  for (const Address& address : theirs.advertised) {
    if (MayFollow(dialled, address) && std::ranges::count(addresses, address) == 0) {
      addresses.push_back(address);
    }
  }
  std::vector<Route> routes;
  for (Transport* transport : transports.all()) {
    const TransportKind kind = transport->kind();
    if (kind != answered.id.kind && (theirs.transports & BitOf(kind)) == 0) continue;
    for (size_t index = 0; index < addresses.size(); ++index) {
      routes.push_back({transport, addresses[index], {kind, static_cast<uint8_t>(index)}});
    }
  }
  return routes;
}

}  // namespace neap::core
