// The name of an endpoint: the address at which its node listens.
#ifndef NEAP_BINDINGS_LIBFABRIC_ADDRESS_H_
#define NEAP_BINDINGS_LIBFABRIC_ADDRESS_H_

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace neap::fabric {

// A plain value, which goes on the wire as it is.
struct Address {
  // Reads a sockaddr_in or a sockaddr_in6 of at most `size` bytes, which need not be aligned.
  static std::optional<Address> From(const void* socket_address, size_t size = SIZE_MAX);
  // Takes a host and a port as fi_getinfo() does. Either may be null. It may block.
  static std::optional<Address> Resolve(const char* node, const char* service, int family,
                                        bool numeric = false);
  // These two have port 0.
  static std::optional<Address> OfInterface(const char* name, int family);
  static std::optional<Address> Towards(const Address& destination);

  int family() const;
  size_t socket_size() const;
  bool is_wildcard() const { return host == decltype(host){}; }

  // Writes as much of the socket address as `*size` allows, and sets that to its whole size.
  void CopyTo(void* socket_address, size_t* size) const;
  std::string Text() const;  // As Neap takes it.
  std::string Uri() const;   // As libfabric prints it.

  auto operator<=>(const Address&) const = default;

  struct Hash {
    size_t operator()(const Address& address) const noexcept {
      return address.host[0] * 31 + address.host[1] + (uint64_t{address.port} << 40);
    }
  };

  std::array<uint64_t, 2> host{};  // The bytes in network order. IPv4 takes the first four.
  uint32_t scope = 0;
  uint16_t port = 0;
  uint16_t version = 4;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_ADDRESS_H_
