#include "bindings/libfabric/channel.h"

#include <utility>

#include "bindings/libfabric/boundary.h"
#include "bindings/libfabric/reporter.h"

namespace neap::fabric {

bool Channel::Send(const Header& header, std::span<const Segment> payload, SendOptions options) {
  options.header = BytesOf(header);
  return !failure_ && Accepts(carrier_.port.Send(peer_, kPort, payload, options));
}

bool Channel::TrySend(const Header& header, std::span<const Segment> payload, SendOptions options) {
  return postponed_.empty() && Send(header, payload, options);
}

void Channel::Post(const Header& header, const Buffers& payload, bool flush) {
  carrier_.must_flush |= flush;
  if (TrySend(header, payload.segments()) || failure_) return;
  std::vector<std::byte> copy(payload.size());
  Buffers(copy.data(), copy.size()).Fill(payload.segments());
  postponed_.push_back({header, std::move(copy)});
}

void Channel::Resume() {
  for (; !postponed_.empty(); postponed_.pop_front()) {
    const Postponed& next = postponed_.front();
    if (!Send(next.header, Buffers(next.payload.data(), next.payload.size()).segments(), {}))
      return;
    carrier_.must_flush = true;
  }
}

bool Channel::Decline(Status status) {
  const bool ending = status.error_class() == NEAP_CLASS_RECONNECT || status.code() == NEAP_CLOSED;
  if (status.code() == NEAP_NO_MEMORY) {
    carrier_.must_retry = true;
  } else if (!status.would_block() && !ending) {
    Abort(FailureFrom(status.code()), status.text());
  }
  return false;
}

void Channel::Abort(Failure failure, const char* why) {
  if (failure_) return;
  failure_ = failure;
  if (why != nullptr) Log(FI_LOG_WARN, why);
  static_cast<void>(carrier_.node.Disconnect(peer_, {}));  // It may be ending already.
  carrier_.must_flush = true;
}

void Channel::OnDown(Failure failure) {
  if (!failure_) failure_ = failure;
  postponed_.clear();
}

}  // namespace neap::fabric
