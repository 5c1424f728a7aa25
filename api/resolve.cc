#include "api/resolve.h"

#include <netdb.h>

#include <memory>

namespace neap::api {

absl::StatusOr<core::Address> Resolve(const std::string& text) {
  absl::StatusOr<core::Address> numeric = core::Address::Parse(text);
  const size_t colon = text.rfind(':');
  if (numeric.ok() || colon == 0 || colon == std::string::npos || text.find(':') != colon) {
    return numeric;
  }
  const absl::StatusOr<core::Address> port = core::Address::Parse("0.0.0.0" + text.substr(colon));
  if (!port.ok()) return numeric;

  std::string host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &first)) {
    return core::Fail(NEAP_NOT_FOUND, "cannot resolve \"" + core::Printable(host, 255) +
                                          "\": " + gai_strerror(error) +
                                          "; check the name, or give a numeric address");
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  // An address names one node, and a name with both kinds mostly has its listener on IPv4.
  const addrinfo* chosen = first;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  return core::Address::From((chosen != nullptr ? chosen : first)->ai_addr).WithPort(port->port());
}

}  // namespace neap::api
