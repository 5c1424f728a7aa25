// What crosses a queue pair that is connected, and how it ends.
#include "transports/verbs/endpoint.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "transports/verbs/device.h"
#include "transports/verbs/endpoint_link.h"

namespace neap::transports::verbs {

size_t Endpoint::Write(std::span<const core::OutFrame> frames) {
  SendQueue::Result result;
  window_.Expire(device_.environment().Now());
  if (state_ == State::kOpen) result = sends_.Post(frames, Grant());
  if (result.error != 0) Break("cannot post a SEND: " + core::ErrnoText(result.error));
  if (result.taken < frames.size()) {
    blocked_ = true;
    if (state_ == State::kOpen && !sends_.waiting() && window_.room() != 0) device_.Starve(*this);
  }
  PostMoves();
  return result.taken;
}

uint8_t Endpoint::Grant() const {
  return device_.shares().WindowFor(mark_, device_.receives().capacity());
}

// Keys work on every queue pair of the domain, so one whose peer was never given any takes none.
std::optional<core::RemoteKey> Endpoint::Expose(uint64_t exposure, core::Segment range,
                                                uint32_t flags) {
  if (!exposed_) {
    ibv_qp_attr attributes{.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE};
    exposed_ = ibv_modify_qp(qp_.get(), &attributes, IBV_QP_ACCESS_FLAGS) == 0;
  }
  return exposed_ ? grants_.Add(exposure, range, flags) : std::nullopt;
}

void Endpoint::Withdraw(uint64_t exposure) {
  if (!grants_.Withdraw(exposure)) Break("a range could not be deregistered");
}

bool Endpoint::Move(uint64_t transfer, bool write, core::Body& local, core::RemoteKey remote) {
  if (!moves_.Add(transfer, write, local, remote)) return false;
  PostMoves();
  return true;
}

// Whichever goes first may take all the room that a completion has made, so waiting frames get
// every other turn.
void Endpoint::PostMoves(bool may_yield) {
  if (state_ != State::kOpen || !moves_.has_unposted()) return;
  if (may_yield) yielded_ = !yielded_;
  if (const int error = may_yield && yielded_ ? 0 : moves_.Post()) {
    Break("cannot post an RDMA READ or WRITE: " + core::ErrnoText(error));
  } else if (moves_.has_unposted() && !sends_.waiting()) {
    device_.Starve(*this);
  }
}

bool Endpoint::Answer() {
  if (state_ != State::kOpen || !window_.owes()) return true;
  const SendQueue::Result result = sends_.PostUpdate(Grant());
  if (result.error != 0) Break("cannot post a SEND: " + core::ErrnoText(result.error));
  return result.taken != 0;
}

void Endpoint::OnUpdate(const WindowUpdate& update, Time now) {
  // Frames that have arrived stay outstanding until an update covers them, hence twice the queue.
  window_.OnUpdate(update, 2 * sends_.depth(), now);
  if (blocked_ && window_.room() != 0) device_.Schedule(*this);
}

void Endpoint::OnSent(const Send& send, ibv_wc_status status) {
  if (send.queue != &sends_) return;
  const bool piece = send.piece;
  if (piece) moves_.OnPiece(send, status);
  sends_.Complete(send);
  if (status == IBV_WC_RETRY_EXC_ERR) {
    Break("the peer's RDMA device has stopped answering");
  } else if (status != IBV_WC_SUCCESS) {
    Break(std::string(piece ? "an RDMA READ or WRITE failed: " : "a SEND failed: ") +
          ibv_wc_status_str(status));
  } else if (state_ == State::kLingering && !sends_.waiting()) {
    HangUp();
  } else if (blocked_ || !moves_.empty()) {
    device_.Schedule(*this);
  }
}

bool Endpoint::OnReceived(ibv_wc_status status) {
  if (status != IBV_WC_SUCCESS) {
    if (state_ == State::kDead) return false;
    // Devices disagree on the code.
    violated_ = status == IBV_WC_LOC_LEN_ERR || status == IBV_WC_LOC_QP_OP_ERR ||
                status == IBV_WC_REM_INV_REQ_ERR;
    Break(std::string(violated_ ? "a SEND did not fit its receive: " : "a receive failed: ") +
          ibv_wc_status_str(status));
    return false;
  }
  if (state_ == State::kAccepted) {
    // The frame has overtaken the peer's confirmation, which may have been lost.
    rdma_notify(id_.get(), IBV_EVENT_COMM_EST);
    Open();
  }
  if (link_ == nullptr) return false;
  ++arrivals_;
  return true;
}

bool Endpoint::CanReceive() const { return link_->handler()->CanReceive(); }

void Endpoint::Deliver(core::Segments buffer, size_t size, bool asks) {
  if (--arrivals_ == 0 && state_ == State::kDead) device_.Schedule(*this);
  if (size == 0) return;
  window_.OnDelivered(asks);
  if (asks) device_.Owe(*this);
  core::LinkHandler& handler = *link_->handler();
  const auto violation = [&](const std::string& cause) {
    HangUp();
    Detach();
    handler.OnViolation(cause);
  };
  if (size < core::kFrameHeaderSize) {
    return violation(absl::StrFormat("a SEND of %d bytes is too short for a frame", size));
  }

  std::array<std::byte, core::kFrameHeaderSize> bytes;
  const core::Segment copy{bytes.data(), bytes.size()};
  core::CopySegments({&copy, 1}, 0, buffer, 0, bytes.size());
  core::FrameHeader header;
  if (!handler.OnHeader(bytes.data(), header) || link_ == nullptr) return;
  // Otherwise what an earlier frame left in these pages would pass for this one's.
  if (header.length != size - bytes.size()) {
    return violation(absl::StrFormat("a frame announces %d bytes, but its SEND carries %d",
                                     header.length, size - bytes.size()));
  }

  std::array<core::Segment, kMaxFramePages + 1> payload;
  size_t count = 0;
  core::ForEachPiece(buffer, bytes.size(), header.length, [&](const std::byte* data, size_t piece) {
    payload[count++] = {data, piece};
  });
  handler.OnPayload(header, {payload.data(), count});
}

void Endpoint::Break(std::string cause) {
  if (state_ == State::kDead) return;
  cause_ = std::move(cause);
  // The device hangs up in a moment. If its port is just going down, it will know by then.
  Kill();
  if (link_ != nullptr) device_.Schedule(*this);
}

void Endpoint::Notify() {
  if (link_ == nullptr) return;
  core::LinkHandler& handler = *link_->handler();
  PostMoves(/*may_yield=*/blocked_);
  if (state_ == State::kDead) Quiesce();
  while (const std::optional<MoveQueue::Ended> ended = moves_.TakeEnded()) {
    handler.OnMoved(ended->transfer, ended->result);
    if (link_ == nullptr) return;
    // The handler may have closed another link, and so have taken a refusal of this one's.
    if (state_ == State::kDead) Quiesce();
  }
  if (state_ != State::kDead) {
    if (std::exchange(blocked_, false)) handler.OnWritable();
  } else if (arrivals_ == 0) {
    Detach();
    violated_ ? handler.OnViolation(cause_) : handler.OnClosed(cause_);
  }
}

void Endpoint::Close() {
  // A goodbye or a refusal is written just before the link is closed, and should still arrive.
  if (grants_.WithdrawAll() && state_ == State::kOpen && !sends_.reads_bodies() &&
      !sends_.uses_application_bytes() && sends_.SignalEnd() && sends_.waiting()) {
    state_ = State::kLingering;
    device_.Retire(*this);
  } else if (state_ != State::kDead) {
    HangUp();
  }
  Detach();
}

// A queue pair in the error state may still be in the middle of a packet. Only a completion says
// that the device is done with a request's bytes.
void Endpoint::Quiesce() {
  const auto done = [&] { return !sends_.uses_application_bytes(); };
  if (done()) return;
  NEAP_ASSERT(state_ == State::kDead);
  device_.Await([&] { return done() || sends_.stuck() || device_.failed(); });
  if (done()) return;
  // The last resort, because it can lose a receive that the queue pair has taken.
  ibv_qp_attr attributes{.qp_state = IBV_QPS_RESET};
  ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE);
  device_.Await([] { return true; });
  sends_.Abandon();
}

void Endpoint::Detach() {
  static_cast<void>(grants_.WithdrawAll());  // If there are any left, the queue pair is dead.
  Quiesce();
  moves_.Clear();
  sends_.FenceBodies();
  if (std::exchange(arrivals_, 0) != 0) device_.DropArrivals(*this);
  std::exchange(link_, nullptr)->endpoint = nullptr;
  blocked_ = false;
  turn_.Unlink();
  owing_.Unlink();
}

void Endpoint::Kill() {
  if (state_ == State::kDead) return;
  ibv_qp_attr attributes{.qp_state = IBV_QPS_ERR};
  ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE);
  if (state_ == State::kRequested) Reject(id_.get(), "it takes no new links at the moment");
  if (state_ < State::kAccepted) id_.reset();
  state_ = State::kDead;
  device_.Retire(*this);
}

// While the port is down the peer would never hear of it. Worse, soft-RoCE in Linux 6.1 takes no
// more connections once it has failed to send such a message.
bool Endpoint::HangUp() {
  Kill();
  if (!id_) return true;
  if (device_.IsDown(id_->port_num)) return false;
  rdma_disconnect(id_.get());
  id_.reset();
  return true;
}

}  // namespace neap::transports::verbs
