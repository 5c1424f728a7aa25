#include "bindings/libfabric/address.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string_view>

namespace neap::fabric {
namespace {

union SocketAddress {
  sockaddr_in6 v6;
  sockaddr_in v4;
  sockaddr any;
};

SocketAddress ToSocket(const Address& address) {
  SocketAddress socket{};
  if (address.family() == AF_INET) {
    socket.v4 = {.sin_family = AF_INET, .sin_port = htons(address.port)};
    std::memcpy(&socket.v4.sin_addr, address.host.data(), sizeof(in_addr));
  } else {
    socket.v6 = {
        .sin6_family = AF_INET6, .sin6_port = htons(address.port), .sin6_scope_id = address.scope};
    std::memcpy(&socket.v6.sin6_addr, address.host.data(), sizeof(in6_addr));
  }
  return socket;
}

}  // namespace

std::optional<Address> Address::From(const void* socket_address, size_t size) {
  if (socket_address == nullptr || size < sizeof(sockaddr_in)) return {};
  SocketAddress socket{};
  std::memcpy(&socket, socket_address, sizeof(sockaddr_in));
  Address address;
  if (socket.any.sa_family == AF_INET) {
    address.port = ntohs(socket.v4.sin_port);
    std::memcpy(address.host.data(), &socket.v4.sin_addr, sizeof(in_addr));
    return address;
  }
  if (socket.any.sa_family != AF_INET6 || size < sizeof(sockaddr_in6)) return {};
  std::memcpy(&socket, socket_address, sizeof(sockaddr_in6));
  address = {.scope = socket.v6.sin6_scope_id, .port = ntohs(socket.v6.sin6_port), .version = 6};
  std::memcpy(address.host.data(), &socket.v6.sin6_addr, sizeof(in6_addr));
  return address;
}

std::optional<Address> Address::Resolve(const char* node, const char* service, int family,
                                        bool numeric) {
  std::string host = node != nullptr ? node : "";
  std::string port = service != nullptr ? service : "0";
  // What Uri() prints may stand for both.
  if (const size_t scheme = host.find("://"); scheme != std::string::npos) {
    host.erase(0, scheme + 3);
    if (const size_t colon = host.rfind(':'); colon != std::string::npos && !host.ends_with(']')) {
      port = host.substr(colon + 1);
      host.erase(colon);
    }
    if (host.starts_with('[')) host = host.substr(1, host.size() - 2);
  }
  const addrinfo hints{.ai_flags = AI_PASSIVE | (numeric ? AI_NUMERICHOST : 0),
                       .ai_family = family,
                       .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.empty() ? nullptr : host.c_str(), port.c_str(), &hints, &found) != 0)
    return {};
  // Endpoints take IPv4 unless they are told otherwise, so a name with both kinds must too.
  const addrinfo* chosen = found;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = found;
  const std::optional<Address> address = From(chosen->ai_addr, chosen->ai_addrlen);
  freeaddrinfo(found);
  return address;
}

std::optional<Address> Address::OfInterface(const char* name, int family) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return {};
  std::optional<Address> best;
  for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
    const std::optional<Address> address = From(each->ifa_addr);
    // Only a link-local address has a scope, and its number means nothing on another host.
    if (!address || std::string_view(each->ifa_name) != name || address->scope != 0) continue;
    if (family != AF_UNSPEC && address->family() != family) continue;
    if (!best || address->version < best->version) best = address;
  }
  freeifaddrs(all);
  return best;
}

std::optional<Address> Address::Towards(const Address& destination) {
  // Connecting a datagram socket looks the route up, and sends nothing.
  const int fd = socket(destination.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (fd < 0) return {};
  SocketAddress socket = ToSocket(destination);
  socklen_t size = sizeof socket;
  const bool routed = connect(fd, &socket.any, destination.socket_size()) == 0 &&
                      getsockname(fd, &socket.any, &size) == 0;
  close(fd);
  std::optional<Address> source = routed ? From(&socket) : std::nullopt;
  if (source) source->port = 0;
  return source;
}

int Address::family() const { return version == 4 ? AF_INET : AF_INET6; }

size_t Address::socket_size() const {
  return version == 4 ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
}

void Address::CopyTo(void* socket_address, size_t* size) const {
  const SocketAddress socket = ToSocket(*this);
  if (socket_address != nullptr)
    std::memcpy(socket_address, &socket, std::min(*size, socket_size()));
  *size = socket_size();
}

std::string Address::Text() const {
  const SocketAddress socket = ToSocket(*this);
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(&socket.any, socket_size(), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string name = text.data();
  return (version == 4 ? name : '[' + name + ']') + ':' + std::to_string(port);
}

std::string Address::Uri() const {
  return (version == 4 ? "fi_sockaddr_in://" : "fi_sockaddr_in6://") + Text();
}

}  // namespace neap::fabric
