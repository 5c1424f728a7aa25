#include "core/base/address.h"

#include <arpa/inet.h>
#include <net/if.h>

#include <array>
#include <charconv>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace neap::core {
namespace {

template <typename Number>
bool ParseWhole(std::string_view text, Number& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

}  // namespace

absl::StatusOr<Address> Address::Parse(std::string_view text, Scope scopes) {
  const auto bad = [&](const char* cause) {
    return Fail(NEAP_INVALID_ARGUMENT,
                absl::StrCat("\"", Printable(text, 80), "\" is not an address: ", cause,
                             "; write it as 192.0.2.1:18700 or [2001:db8::1]:18700"));
  };
  const size_t colon = text.rfind(':');
  uint16_t port = 0;
  if (colon == std::string_view::npos || text.ends_with(']')) return bad("it has no port");
  if (!ParseWhole(text.substr(colon + 1), port)) return bad("its port is not from 0 to 65535");

  std::string_view host = text.substr(0, colon);
  if (host.find('\0') != std::string_view::npos) return bad("it holds a NUL");
  Address address;
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  if (host.find(':') != std::string_view::npos) {
    if (!bracketed) return bad("an IPv6 address needs brackets");
    sockaddr_in6& v6 = address.storage_.v6;
    v6.sin6_family = AF_INET6;
    if (const size_t percent = host.find('%'); percent != std::string_view::npos) {
      const std::string scope(host.substr(percent + 1));
      if (!ParseWhole(scope, v6.sin6_scope_id)) {
        if (scopes == Scope::kNumber) return bad("its scope is not an interface number");
        v6.sin6_scope_id = if_nametoindex(scope.c_str());
        if (v6.sin6_scope_id == 0) {
          return Fail(NEAP_INVALID_ARGUMENT,
                      absl::StrCat("\"", Printable(text, 80), "\" names no interface of this ",
                                   "machine; after the %, write one that `ip link` lists"));
        }
      }
      host = host.substr(0, percent);
    }
    if (inet_pton(AF_INET6, std::string(host).c_str(), &v6.sin6_addr) != 1) {
      return bad("its host is not a numeric IPv6 address");
    }
  } else {
    address.storage_.v4.sin_family = AF_INET;
    if (inet_pton(AF_INET, std::string(host).c_str(), &address.storage_.v4.sin_addr) != 1) {
      return bad(
          "its host is not numeric, and names are not resolved here (a program can call "
          "neap_connect_by_name or neap_resolve)");
    }
  }
  return address.WithPort(port);
}

Address Address::From(const sockaddr* address) {
  Address result;
  if (address->sa_family == AF_INET) std::memcpy(&result.storage_, address, sizeof(sockaddr_in));
  if (address->sa_family == AF_INET6) std::memcpy(&result.storage_, address, sizeof(sockaddr_in6));
  return result;
}

bool Address::is_loopback() const {
  if (is_v6()) return IN6_IS_ADDR_LOOPBACK(&storage_.v6.sin6_addr);
  return ntohl(storage_.v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

bool Address::is_wildcard() const {
  if (is_v6()) return IN6_IS_ADDR_UNSPECIFIED(&storage_.v6.sin6_addr);
  return storage_.v4.sin_addr.s_addr == INADDR_ANY;
}

bool Address::lacks_scope() const {
  return is_v6() && IN6_IS_ADDR_LINKLOCAL(&storage_.v6.sin6_addr) && storage_.v6.sin6_scope_id == 0;
}

// The port lies at the same offset in both families.
uint16_t Address::port() const { return ntohs(storage_.v6.sin6_port); }

Address Address::WithPort(uint16_t port) const {
  Address result = *this;
  result.storage_.v6.sin6_port = htons(port);
  return result;
}

std::string Address::ToString() const {
  std::array<char, INET6_ADDRSTRLEN> host{};
  if (!is_v6()) {
    inet_ntop(AF_INET, &storage_.v4.sin_addr, host.data(), host.size());
    return absl::StrCat(host.data(), ":", port());
  }
  inet_ntop(AF_INET6, &storage_.v6.sin6_addr, host.data(), host.size());
  const uint32_t scope = storage_.v6.sin6_scope_id;
  return absl::StrCat("[", host.data(), scope != 0 ? absl::StrCat("%", scope) : "", "]:", port());
}

}  // namespace neap::core
