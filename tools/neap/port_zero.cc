#include "tools/neap/port_zero.h"

namespace neap::cli {
namespace {

// A dead peer ends the connection, but a live one that is short of memory may never answer.
constexpr std::chrono::seconds kAnswerTimeout(30);

}  // namespace

PortZero::PortZero(const Profile& profile, const std::string& address, uint64_t max_answer)
    : address_(address),
      node_(OpenNode(profile)),
      stop_(node_),
      port_(node_.Bind(0, {.max_message_size = max_answer}).value()),
      peer_(cli::Connect(node_, address)) {}

std::optional<std::string> PortZero::Ask(Bytes header, Bytes payload) {
  const Status sent = port_.Send(peer_, NEAP_PING_PORT, payload, {.header = header});
  if (!sent.ok()) throw Error(sent.code(), address_ + ": " + sent.text());
  std::optional<std::string> answer = Await(EventType::kMessage, Clock::now() + kAnswerTimeout);
  if (answer || stop_.requested()) return answer;
  throw Error(NEAP_DEADLINE, address_ + " is connected, but has not answered for " +
                                 std::to_string(kAnswerTimeout.count()) + " s");
}

bool PortZero::Sleep(Duration time) {
  const Clock::time_point end = Clock::now() + time;
  while (Await(EventType::kMessage, end)) {
  }
  return !stop_.requested();
}

std::string PortZero::Describe() const {
  const neap_peer_info peer = info();
  const std::string name = peer.name;
  return peer.address + (name.empty() ? "" : " (" + name + ")") + " over " + peer.transport;
}

std::optional<std::string> PortZero::Await(EventType wanted, Clock::time_point deadline) {
  std::optional<std::string> found;
  while (!found && !stop_.requested() && Clock::now() < deadline) {
    const Batch batch =
        node_.Poll(deadline == Clock::time_point::max() ? kForever : Until(deadline));
    if (!batch.status().ok()) throw Error(batch.status());
    for (const Event& event : batch) {
      if (event.type() == EventType::kPeerDown) throw PeerDownError(address_, event);
      // For the end of a connection, PEER_DOWN follows and says more.
      if (event.type() == EventType::kOutcome &&
          event.cause().error_class() != NEAP_CLASS_RECONNECT) {
        throw Error(event.cause().code(), address_ + ": " + event.cause().text());
      }
      if (event.type() == wanted) found = event.ToString();
    }
  }
  return found;
}

}  // namespace neap::cli
