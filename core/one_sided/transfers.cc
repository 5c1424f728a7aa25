#include "core/one_sided/transfers.h"

#include <bit>

namespace neap::core {
namespace {

// A link does not say when it lets go of a body.
constexpr Duration kLetGoInterval = kMillisecond;

}  // namespace

Transfers::~Transfers() {
  for (const std::unique_ptr<Transfer>& transfer : open_)
    env_.memory.bodies().Unref(transfer->body);
}

neap_status Transfers::Start(const TransferRequest& request) {
  SendRequest datagram = request.datagram;
  if (open_.size() == kMaxOpen) {
    const std::pair waiter(datagram.port, datagram.flow.port());
    if (std::ranges::find(waiters_, waiter) == waiters_.end()) waiters_.push_back(waiter);
    env_.stats.blocked_by_transfers.Add();
    return NEAP_PEER_FULL;
  }
  open_.reserve(std::bit_ceil(open_.size() + 1));  // Nothing may throw once the datagram is queued.

  Memory& memory = env_.memory;
  Sender::Gate gate;
  datagram.extra_cost = BodyStore::BorrowedCost(0, request.local.size());
  // No reserve covers a long list of segments, so waiting might never make room for it.
  const size_t attached =
      request.attach ? BodyStore::Cost(datagram.header.size, datagram.payload_size) + kPageSize : 0;
  if (datagram.extra_cost + attached > memory.budget().Most(memory.send_account())) {
    return NEAP_TOO_LARGE;
  }
  if (const neap_status status =
          request.attach ? sender_.SendGated(datagram, gate) : sender_.CheckBudget(datagram)) {
    return status;
  }
  std::unique_ptr<Transfer> transfer = memory.New<Transfer>();
  if (transfer)
    transfer->body = memory.bodies().NewBorrowed(memory.send_account(), 0, request.local);
  if (!transfer || transfer->body == nullptr) {
    if (gate) sender_.Discard(gate);
    return sender_.BlockInShortage(datagram);
  }

  transfer->id = next_id_++;
  transfer->write = request.write;
  transfer->port = datagram.port;
  transfer->remote_port = datagram.flow.port();
  transfer->tag = datagram.tag;
  transfer->deadline = datagram.deadline;
  transfer->ask = request.ask;
  transfer->gate = gate;
  peer_.Schedule(transfer->deadline);
  open_.push_back(std::move(transfer));
  peer_.RequestFlush();
  return NEAP_OK;
}

Transfers::Transfer* Transfers::Find(uint64_t id) const {
  const auto found =
      std::ranges::lower_bound(open_, id, {}, [](const auto& transfer) { return transfer->id; });
  return found != open_.end() && (*found)->id == id ? found->get() : nullptr;
}

AskFrame Transfers::AskFor(const Transfer& transfer) const {
  const bool direct = peer_.direct() != nullptr && !transfer.frames_only;
  return {.transfer = transfer.id,
          .size = static_cast<uint32_t>(transfer.body->size()),
          .received = transfer.write ? 0 : transfer.done,
          .write = transfer.write,
          .key_wanted = direct,
          // The first attempt at a write sends its fragments straight behind the ask.
          .reply_wanted = transfer.write && (direct || transfer.asked)};
}

bool Transfers::BuildAsks(FrameBuilder& builder) {
  if (told_ != finished_) {
    if (!builder.HasRoom()) return false;
    builder.Open().one_sided = true;
    builder.Finish(FinishFrame{finished_}.ToHeader());
  }
  for (const std::unique_ptr<Transfer>& transfer : open_) {
    if (!MayAsk(*transfer)) break;
    if (transfer->state != State::kQueued) continue;
    if (!builder.HasRoom()) return false;
    builder.Open().one_sided = true;
    builder.Append(transfer->ask);
    builder.Finish(AskFor(*transfer).ToHeader());
  }
  return true;
}

bool Transfers::BuildData(FrameBuilder& builder) {
  for (const std::unique_ptr<Transfer>& transfer : open_) {
    if (!MayAsk(*transfer)) break;
    const bool due = transfer->state == State::kStreaming ||
                     (transfer->state == State::kQueued && AskFor(*transfer).data_follows());
    if (due && !builder.AddTransferFragments(transfer->id, /*write=*/true, *transfer->body,
                                             transfer->done)) {
      return false;
    }
  }
  return true;
}

void Transfers::OnTaken(const AskFrame& ask) {
  Transfer& transfer = *Find(ask.transfer);
  transfer.asked = true;
  transfer.state = ask.data_follows() ? State::kStreaming : State::kAsked;
}

void Transfers::OnTaken(const TransferFragment& fragment) {
  Transfer& transfer = *Find(fragment.transfer);
  transfer.touched = true;
  transfer.done += fragment.length;
}

void Transfers::OnAnswer(const AnswerFrame& answer, const KeyPayload& key) {
  Transfer* transfer = Find(answer.transfer);
  // Once the device has it, the device says how it ends.
  if (transfer == nullptr ||
      (transfer->state != State::kAsked && transfer->state != State::kStreaming)) {
    return;
  }
  const Reply reply = answer.reply;
  const bool asked = transfer->state == State::kAsked;
  const size_t size = transfer->body->size();
  if (reply > Reply::kKey) {
    // Only the owner knows whether a write's fragments were let in.
    if (transfer->write && (reply == Reply::kDenied || reply == Reply::kClosing)) {
      transfer->touched = false;
    }
    Fail(*transfer, reply == Reply::kClosing ? NEAP_DRAINING : NEAP_BAD_COOKIE);
  } else if (reply == Reply::kKey && asked && AskFor(*transfer).key_wanted) {
    MoveDirectly(*transfer, {key.address, static_cast<uint32_t>(key.key)});
  } else if (reply == Reply::kFrames && transfer->write && answer.written == size) {
    Succeed(*transfer, env_.stats.transferred_framed_bytes);
  } else if (reply == Reply::kFrames && transfer->write && asked && answer.written < size) {
    if (answer.written > transfer->confirmed) peer_.NoteDelivery();
    transfer->done = transfer->confirmed = answer.written;
    transfer->state = State::kStreaming;
    peer_.RequestFlush();
  } else {
    peer_.OnViolation("its answer does not fit the transfer");
  }
}

void Transfers::MoveDirectly(Transfer& transfer, RemoteKey remote) {
  if (!peer_.direct()->Move(transfer.id, transfer.write, *transfer.body, remote)) {
    FallBack(transfer);
    return;
  }
  transfer.state = State::kDirect;
  transfer.touched = true;
  transfer.done = 0;
}

void Transfers::FallBack(Transfer& transfer) {
  transfer.frames_only = true;
  transfer.state = State::kQueued;
  peer_.RequestFlush();
}

void Transfers::OnMoved(uint64_t id, Moved result) {
  Transfer* transfer = Find(id);
  if (transfer == nullptr || transfer->state != State::kDirect) return;
  if (result == Moved::kAll) {
    Succeed(*transfer, env_.stats.transferred_direct_bytes);
  } else if (result == Moved::kDenied) {
    Fail(*transfer, NEAP_BAD_COOKIE);
  } else {
    FallBack(*transfer);
  }
}

Body* Transfers::Target(const TransferFragment& fragment) {
  Transfer* transfer = Find(fragment.transfer);
  if (transfer == nullptr || transfer->write || transfer->state != State::kAsked ||
      fragment.offset != transfer->done ||
      fragment.length > transfer->body->size() - transfer->done) {
    return nullptr;
  }
  transfer->touched = true;
  return transfer->body;
}

void Transfers::OnPlaced(const TransferFragment& fragment) {
  Transfer& transfer = *Find(fragment.transfer);
  transfer.done += fragment.length;
  peer_.NoteDelivery();
  if (transfer.done == transfer.body->size()) {
    Succeed(transfer, env_.stats.transferred_framed_bytes);
  }
}

void Transfers::OnNewLink() {
  told_ = 0;
  for (const std::unique_ptr<Transfer>& transfer : open_) {
    if (transfer->state < State::kMoved) transfer->state = State::kQueued;
  }
}

void Transfers::Succeed(Transfer& transfer, Counter& bytes) {
  bytes.Add(transfer.body->size());
  transfer.state = State::kMoved;
  transfer.touched = true;
  peer_.NoteDelivery();
  peer_.RequestReport();
}

void Transfers::Fail(Transfer& transfer, neap_status cause) {
  transfer.state = State::kFailed;
  transfer.cause = cause;
  if (transfer.gate) sender_.Discard(std::exchange(transfer.gate, {}));
  peer_.RequestReport();
}

void Transfers::GiveUp(Transfer& transfer, neap_status cause) {
  transfer.abandoned = true;
  transfer.deadline = kNever;
  if (transfer.state < State::kMoved || transfer.gate) Fail(transfer, cause);
  peer_.RequestReport();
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
    if (transfer->deadline <= env_.now) GiveUp(*transfer, NEAP_DEADLINE);
    if (transfer->state >= State::kMoved) peer_.RequestReport();
    next = std::min(next, transfer->deadline);
  }
  return next;
}

// The outcome hands the local bytes back. A peer that has just answered will soon have taken the
// rest of a frame, so only a transfer that was given up can cost the link, if a device has it.
bool Transfers::LinkHasLetGo(const Transfer& transfer) {
  if (!transfer.body->shared() || (transfer.abandoned && peer_.TakeBack(*transfer.body)))
    return true;
  if (transfer.abandoned) {
    peer_.CloseLink(LinkFault::kNone, "a transfer was given up in the middle of its bytes");
  } else {
    peer_.Schedule(env_.now + kLetGoInterval);
  }
  return transfer.abandoned;
}

void Transfers::Conclude(const Transfer& transfer) {
  env_.memory.bodies().Unref(transfer.body);
  if (transfer.gate) {
    sender_.Open(transfer.gate);  // The datagram's outcome stands for both.
    return;
  }
  uint16_t outcome = NEAP_DELIVERED;
  if (transfer.state == State::kFailed) outcome = transfer.touched ? NEAP_UNKNOWN : NEAP_FAILED;
  batch_.Add({.type = NEAP_EVENT_OUTCOME,
              .outcome = outcome,
              .cause = transfer.cause,
              .peer = peer_.handle(),
              .port = transfer.port,
              .remote_port = transfer.remote_port,
              .tag = transfer.tag});
}

bool Transfers::Report() {
  for (size_t index = 0; index < open_.size() && !batch_.full();) {
    const Transfer& transfer = *open_[index];
    // An attached datagram waits for all earlier transfers too. The finish frame that goes before
    // it then covers its own transfer, so a single-use range is revoked before the datagram
    // arrives.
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
  if (finished_ != told_) peer_.RequestFlush();

  for (; !waiters_.empty() && open_.size() < kMaxOpen && !batch_.full(); waiters_.pop_back()) {
    batch_.Add({.type = NEAP_EVENT_WRITABLE,
                .peer = peer_.handle(),
                .port = waiters_.back().first,
                .remote_port = waiters_.back().second});
  }
  return !batch_.full();
}

}  // namespace neap::core
