#include "core/engine/stalls.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace neap::core {

Time Stalls::Review() {
  Time next = kNever;
  const Waiter* send = sends_.oldest_blocked();
  if (Update(sends_stalled_since_, send != nullptr ? send->since : kNever,
             "sends are going out again", next)) {
    env_.log.Warn(absl::StrFormat(
        "stalled: a send from port %d to port %d of %s has been blocked for timeouts.link, and "
        "sending holds %d KiB; run `neap info` on both nodes to see who waits for whom",
        send->demand.port, send->demand.flow.port(), AddressOf(send->waiters.peer()),
        env_.memory.send_account().used / kKiB));
  }
  const ReceiveFlow* flow = grants_.oldest_held();
  if (Update(flows_stalled_since_, flow != nullptr ? flow->since : kNever,
             "ports are taking messages again", next)) {
    const Port& port = flow->grants->port();
    env_.log.Warn(absl::StrFormat(
        "stalled: port %d, which is %s and holds %d KiB, has held %s back for timeouts.link; "
        "release its messages, resume it, or raise its limits",
        port.number, kPortStateNames.at(static_cast<size_t>(port.state())), port.held() / kKiB,
        AddressOf(flow->receiver.peer().handle())));
  }
  return next;
}

bool Stalls::Update(Time& stalled_since, Time waiting_since, const char* ended, Time& next) {
  const Time due =
      waiting_since == kNever ? kNever : After(waiting_since, env_.config.link_timeout);
  if (env_.now >= due)
    return std::exchange(stalled_since, std::min(stalled_since, waiting_since)) == kNever;
  next = std::min(next, due);
  if (stalled_since != kNever) {
    env_.log.Warn(absl::StrFormat("no longer stalled: %s, after %d s", ended,
                                  (env_.now - std::exchange(stalled_since, kNever)) / kSecond));
  }
  return false;
}

std::string Stalls::AddressOf(neap_peer peer) const {
  neap_peer_info info{};
  peers_.Find(peer)->GetInfo(info);
  return info.address;
}

}  // namespace neap::core
