#include "core/session/transport_set.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "core/base/try_heap.h"
#include "core/wire/hello.h"

namespace neap::core {
namespace {

// A port that the system picks for one transport may be taken for another.
constexpr int kListenTries = 16;

}  // namespace

void LogPassedOver(Logger& logger, const char* transport, const absl::Status& cause) {
  TryHeap([&] {
    const std::string line = absl::StrCat(transport, " is passed over: ", cause.message());
    IsForbidden(cause) ? logger.Warn(line) : logger.Info(line);
  });
}

Transport* TransportSet::Find(TransportKind kind) const {
  const auto found = std::ranges::find(all_, kind, &Transport::kind);
  return found != all_.end() ? *found : nullptr;
}

const char* TransportSet::NameOf(TransportKind kind) const {
  const Transport* transport = Find(kind);
  return transport != nullptr ? transport->name() : "";
}

void TransportSet::PassOver(const Transport& transport, const absl::Status& cause) {
  const uint32_t bit = BitOf(transport.kind());
  const bool forbidden = IsForbidden(cause);
  if (forbidden && (std::exchange(forbidden_, forbidden_ | bit) & bit) != 0) return;
  LogPassedOver(logger_, transport.name(), cause);
}

absl::StatusOr<std::unique_ptr<Link>> TransportSet::Dial(Transport& transport,
                                                         const Address& address,
                                                         uint64_t dialler_id) {
  absl::StatusOr<std::unique_ptr<Link>> link = transport.Dial(address, dialler_id);
  if (IsForbidden(link.status())) PassOver(transport, link.status());
  return link;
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
      PassOver(*transport, result.status());
      if (!IsForbidden(passed_over)) passed_over = result.status();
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
  absl::Status forbidden;
  size_t next = 0;
  for (int tries = 1; next < addresses.size();) {
    const Address& address = addresses[next++];
    absl::StatusOr<Address> result = ListenOn(address, acceptor);
    if (result.ok()) {
      bound.push_back(*result);
      continue;
    }
    if (IsForbidden(result.status())) {
      forbidden = result.status();
      continue;
    }
    StopListening();
    bound.clear();
    next = 0;
    if (address.port() != 0 || CodeOf(result.status()) != NEAP_ADDRESS_IN_USE ||
        ++tries > kListenTries) {
      return result.status();
    }
  }
  if (bound.empty() && !forbidden.ok()) return forbidden;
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
