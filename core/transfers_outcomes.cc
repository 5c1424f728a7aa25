// How a read or a write comes to its one outcome.
#include "core/connection.h"
#include "core/transfers.h"

namespace neap::core {
namespace {

// A link does not say when it lets go of a body.
constexpr Duration kLetGoInterval = kMillisecond;

}  // namespace

void Transfers::Succeed(Transfer& transfer, Counter& bytes) {
  bytes.Add(transfer.body->size());
  transfer.state = State::kMoved;
  transfer.touched = true;
  connection_.NoteProgress();
  connection_.RequestReport();
}

void Transfers::Fail(Transfer& transfer, neap_status cause) {
  transfer.state = State::kFailed;
  transfer.cause = cause;
  if (transfer.gate) connection_.sender().Discard(std::exchange(transfer.gate, {}));
  connection_.RequestReport();
}

void Transfers::GiveUp(Transfer& transfer, neap_status cause) {
  transfer.abandoned = true;
  transfer.deadline = kNever;
  if (transfer.state < State::kMoved || transfer.gate) Fail(transfer, cause);
  connection_.RequestReport();
}

bool Transfers::Cancel(uint16_t port, uint64_t tag) {
  bool found = false;
  for (const std::unique_ptr<Transfer>& transfer : open_) {
    if (transfer->port != port || transfer->tag != tag || transfer->abandoned) continue;
    GiveUp(*transfer, NEAP_CANCELLED);
    found = true;
  }
  return found;
}

void Transfers::GiveUpAll(neap_status cause) {
  for (const std::unique_ptr<Transfer>& transfer : open_) GiveUp(*transfer, cause);
}

Time Transfers::Expire() {
  Time next = kNever;
  for (const std::unique_ptr<Transfer>& transfer : open_) {
    if (transfer->deadline <= context_.now) GiveUp(*transfer, NEAP_DEADLINE);
    if (transfer->state >= State::kMoved) connection_.RequestReport();
    next = std::min(next, transfer->deadline);
  }
  return next;
}

// The outcome hands the local bytes back. A peer that has just answered will soon have taken the
// rest of a frame, so only a transfer that was given up costs the link.
bool Transfers::LinkHasLetGo(const Transfer& transfer) {
  if (!transfer.body->shared()) return true;
  if (transfer.abandoned) {
    connection_.DropLink("a transfer was given up in the middle of its bytes");
  } else {
    connection_.Schedule(context_.now + kLetGoInterval);
  }
  return transfer.abandoned;
}

void Transfers::Conclude(const Transfer& transfer) {
  context_.memory.bodies().Unref(transfer.body);
  if (transfer.gate) {
    connection_.sender().Open(transfer.gate);  // The datagram's outcome stands for both.
    return;
  }
  uint16_t outcome = NEAP_DELIVERED;
  if (transfer.state == State::kFailed) outcome = transfer.touched ? NEAP_UNKNOWN : NEAP_FAILED;
  context_.batch.Add({.type = NEAP_EVENT_OUTCOME,
                      .outcome = outcome,
                      .cause = transfer.cause,
                      .peer = connection_.peer(),
                      .port = transfer.port,
                      .remote_port = transfer.remote_port,
                      .tag = transfer.tag});
}

bool Transfers::Report() {
  Batch& batch = context_.batch;
  for (size_t index = 0; index < open_.size() && !batch.full();) {
    const Transfer& transfer = *open_[index];
    // A datagram waits for the earlier transfers too. The finish that goes ahead of it then covers
    // its own, and so has revoked a range that was for one use.
    if (transfer.state >= State::kMoved && (!transfer.gate || index == 0) &&
        LinkHasLetGo(transfer)) {
      Conclude(transfer);
      open_.erase(open_.begin() + static_cast<ptrdiff_t>(index));
    } else {
      ++index;
    }
  }
  if (open_.empty() && open_.capacity() > kMaxTransfers) open_.shrink_to_fit();
  finished_ = open_.empty() ? next_id_ : open_.front()->id;
  if (finished_ != told_) connection_.RequestFlush();

  for (; !waiters_.empty() && open_.size() < kMaxOpen && !batch.full(); waiters_.pop_back()) {
    batch.Add({.type = NEAP_EVENT_WRITABLE,
               .peer = connection_.peer(),
               .port = waiters_.back().first,
               .remote_port = waiters_.back().second});
  }
  return !batch.full();
}

}  // namespace neap::core
