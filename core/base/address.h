#ifndef NEAP_CORE_BASE_ADDRESS_H_
#define NEAP_CORE_BASE_ADDRESS_H_

#include <netinet/in.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "core/base/status.h"

namespace neap::core {

// A numeric IPv4 or IPv6 address with a port. A plain value.
class Address {
 public:
  Address() = default;

  // Looking a name up costs system calls, which a peer must not be able to cause.
  enum class Scope : uint8_t { kNameOrNumber, kNumber };

  // "192.0.2.1:18700", "[2001:db8::1]:18700" or "[fe80::1%eth0]:18700", where the scope may also
  // be the interface's number. It never resolves a host's name.
  static absl::StatusOr<Address> Parse(std::string_view text, Scope scopes = Scope::kNameOrNumber);
  // `address` is a sockaddr_in or a sockaddr_in6; anything else gives the empty address.
  static Address From(const sockaddr* address);

  const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t raw_size() const { return is_v6() ? sizeof storage_.v6 : sizeof storage_.v4; }
  bool is_v6() const { return storage_.v6.sin6_family == AF_INET6; }
  bool is_loopback() const;
  bool is_wildcard() const;
  // It is link-local, and does not say on which interface.
  bool lacks_scope() const;

  uint16_t port() const;
  Address WithPort(uint16_t port) const;
  std::string ToString() const;
  bool operator==(const Address& other) const { return ToString() == other.ToString(); }

 private:
  union {
    sockaddr_in6 v6;
    sockaddr_in v4;
  } storage_{};
};

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_ADDRESS_H_
