#include "core/session/transport_set.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "core/wire/hello.h"

namespace neap::core {
namespace {

// A port that the system picks for one transport may be taken for another.
constexpr int kListenTries = 16;

}  // namespace

const char* TransportSet::NameOf(TransportKind kind) const {
  const auto found = std::ranges::find(all_, kind, &Transport::kind);
  return found != all_.end() ? (*found)->name() : "";
}

absl::StatusOr<Address> TransportSet::ListenOn(const Address& address, Acceptor& acceptor) {
  absl::Status passed_over;
  std::optional<Address> bound;
  // The last transport is the most general, so it is the one to pick a free port.
  for (Transport* transport : std::views::reverse(all_)) {
    absl::StatusOr<Address> result = transport->Listen(bound.value_or(address), acceptor);
    if (result.ok()) {
      bound = *result;
      listening_ |= BitOf(transport->kind());
    } else if (CodeOf(result.status()) == NEAP_NO_DEVICE) {
      passed_over = result.status();
    } else {
      return result.status();
    }
  }
  if (!bound) return passed_over;
  return *bound;
}

absl::StatusOr<std::vector<Address>> TransportSet::Listen(std::span<const Address> addresses,
                                                          std::span<const Address> advertise,
                                                          Acceptor& acceptor) {
  std::vector<Address> bound;
  for (int tries = 1; bound.size() < addresses.size();) {
    const Address& address = addresses[bound.size()];
    absl::StatusOr<Address> result = ListenOn(address, acceptor);
    if (result.ok()) {
      bound.push_back(*result);
      continue;
    }
    StopListening();
    bound.clear();
    if (address.port() != 0 || CodeOf(result.status()) != NEAP_ADDRESS_IN_USE ||
        ++tries > kListenTries) {
      return result.status();
    }
  }
  advertised_.assign(advertise.begin(), advertise.end());
  for (Address& address : advertised_) {
    if (address.port() == 0 && !bound.empty()) address = address.WithPort(bound.front().port());
  }
  return bound;
}

void TransportSet::StopListening() {
  listening_ = 0;
  for (Transport* transport : all_) transport->StopListening();
}

}  // namespace neap::core
