// How a read or a write moves its bytes.
#include "core/transfers.h"

#include <bit>

#include "core/connection.h"

namespace neap::core {

Transfers::~Transfers() {
  for (const std::unique_ptr<Transfer>& transfer : open_)
    context_.memory.bodies().Unref(transfer->body);
}

neap_status Transfers::Start(const TransferRequest& request) {
  SendRequest datagram = request.datagram;
  if (open_.size() == kMaxOpen) {
    const std::pair waiter(datagram.port, datagram.flow.port());
    if (std::ranges::find(waiters_, waiter) == waiters_.end()) waiters_.push_back(waiter);
    context_.stats.blocked_by_transfers.Add();
    return NEAP_PEER_FULL;
  }
  open_.reserve(std::bit_ceil(open_.size() + 1));  // Nothing may throw once the datagram is queued.

  Memory& memory = context_.memory;
  Sender& sender = connection_.sender();
  Sender::Gate gate;
  datagram.extra_cost = BodyStore::BorrowedCost(0, request.local.size());
  // No reserve covers a long list of segments, so waiting might never make room for it.
  const size_t attached =
      request.attach ? BodyStore::Cost(datagram.header.size, datagram.payload_size) + kPageSize : 0;
  if (datagram.extra_cost + attached > memory.budget().Most(memory.send_account()))
    return NEAP_TOO_LARGE;
  if (const neap_status status =
          request.attach ? sender.SendGated(datagram, gate) : sender.CheckBudget(datagram)) {
    return status;
  }
  std::unique_ptr<Transfer> transfer = memory.New<Transfer>();
  if (transfer)
    transfer->body = memory.bodies().NewBorrowed(memory.send_account(), 0, request.local);
  if (!transfer || transfer->body == nullptr) {
    if (gate) sender.Discard(gate);
    return sender.BlockInShortage(datagram);
  }

  transfer->id = next_id_++;
  transfer->write = request.write;
  transfer->port = datagram.port;
  transfer->remote_port = datagram.flow.port();
  transfer->tag = datagram.tag;
  transfer->deadline = datagram.deadline;
  transfer->ask = request.ask;
  transfer->gate = gate;
  connection_.Schedule(open_.emplace_back(std::move(transfer))->deadline);
  connection_.RequestFlush();
  return NEAP_OK;
}

Transfers::Transfer* Transfers::Find(uint64_t id) const {
  const auto found =
      std::ranges::lower_bound(open_, id, {}, [](const auto& transfer) { return transfer->id; });
  return found != open_.end() && (*found)->id == id ? found->get() : nullptr;
}

uint8_t Transfers::AskFlags(const Transfer& transfer) const {
  const bool direct = connection_.direct() != nullptr && !transfer.frames_only;
  if (!transfer.write) return direct ? kKeyWanted : 0;
  // The first attempt at a write sends its fragments straight behind the ask.
  return kOfWrite | (direct ? kKeyWanted : 0) | (direct || transfer.asked ? kReplyWanted : 0);
}

bool Transfers::BuildAsks(FrameBuilder& builder) {
  if (told_ != finished_) {
    if (!builder.HasRoom()) return false;
    builder.Open().one_sided = true;
    builder.Finish({.type = FrameType::kFinish, .sequence = finished_});
  }
  for (const std::unique_ptr<Transfer>& transfer : open_) {
    if (!MayAsk(*transfer)) break;
    if (transfer->state != State::kQueued) continue;
    if (!builder.HasRoom()) return false;
    builder.Open().one_sided = true;
    builder.Append(transfer->ask);
    builder.Finish({.type = FrameType::kAsk,
                    .flags = AskFlags(*transfer),
                    .sequence = transfer->id,
                    .count = transfer->write ? 0 : transfer->done,
                    .size = static_cast<uint32_t>(transfer->body->size())});
  }
  return true;
}

bool Transfers::BuildData(FrameBuilder& builder) {
  for (const std::unique_ptr<Transfer>& transfer : open_) {
    if (!MayAsk(*transfer)) break;
    const bool due = transfer->state == State::kStreaming ||
                     (transfer->state == State::kQueued && AskFlags(*transfer) == kOfWrite);
    if (due &&
        !builder.AddTransferFragments(transfer->id, kOfWrite, *transfer->body, transfer->done)) {
      return false;
    }
  }
  return true;
}

void Transfers::OnTaken(const FrameHeader& header) {
  if (header.type == FrameType::kFinish) {
    told_ = header.sequence;
    return;
  }
  Transfer& transfer = *Find(header.sequence);
  if (header.type == FrameType::kAsk) {
    transfer.asked = true;
    transfer.state = header.flags == kOfWrite ? State::kStreaming : State::kAsked;
  } else {
    transfer.touched = true;
    transfer.done += header.length;
  }
}

void Transfers::OnAnswer(const FrameHeader& header, const KeyPayload& key) {
  Transfer* transfer = Find(header.sequence);
  // Once the device has it, the device says how it ends.
  if (transfer == nullptr ||
      (transfer->state != State::kAsked && transfer->state != State::kStreaming)) {
    return;
  }
  const auto reply = static_cast<Reply>(header.detail);
  const bool asked = transfer->state == State::kAsked;
  const size_t size = transfer->body->size();
  if (reply > Reply::kKey) {
    // Only the owner knows whether a write's fragments were let in.
    if (reply == Reply::kDenied || reply == Reply::kClosing) transfer->touched &= !transfer->write;
    Fail(*transfer, reply == Reply::kClosing ? NEAP_DRAINING : NEAP_BAD_COOKIE);
  } else if (reply == Reply::kKey && asked && (AskFlags(*transfer) & kKeyWanted) != 0) {
    MoveDirectly(*transfer, {key.address, static_cast<uint32_t>(key.key)});
  } else if (reply == Reply::kFrames && transfer->write && header.count == size) {
    Succeed(*transfer, context_.stats.transferred_framed_bytes);
  } else if (reply == Reply::kFrames && transfer->write && asked && header.count < size) {
    transfer->done = header.count;
    transfer->state = State::kStreaming;
    connection_.RequestFlush();
  } else {
    connection_.OnViolation("its answer does not fit the transfer");
  }
}

void Transfers::MoveDirectly(Transfer& transfer, RemoteKey remote) {
  if (!connection_.direct()->Move(transfer.id, transfer.write, *transfer.body, remote)) {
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
  connection_.RequestFlush();
}

void Transfers::OnMoved(uint64_t id, Moved result) {
  Transfer* transfer = Find(id);
  if (transfer == nullptr || transfer->state != State::kDirect) return;
  if (result == Moved::kAll) {
    Succeed(*transfer, context_.stats.transferred_direct_bytes);
  } else if (result == Moved::kDenied) {
    Fail(*transfer, NEAP_BAD_COOKIE);
  } else {
    FallBack(*transfer);
  }
}

Body* Transfers::Target(const FrameHeader& header) {
  Transfer* transfer = Find(header.sequence);
  if (transfer == nullptr || transfer->write || transfer->state != State::kAsked ||
      header.size != transfer->done || header.length > transfer->body->size() - transfer->done) {
    return nullptr;
  }
  transfer->touched = true;
  return transfer->body;
}

void Transfers::OnPlaced(const FrameHeader& header) {
  Transfer& transfer = *Find(header.sequence);
  transfer.done += header.length;
  if (transfer.done == transfer.body->size()) {
    Succeed(transfer, context_.stats.transferred_framed_bytes);
  }
}

void Transfers::OnNewLink() {
  told_ = 0;
  for (const std::unique_ptr<Transfer>& transfer : open_) {
    if (transfer->state < State::kMoved) transfer->state = State::kQueued;
  }
}

}  // namespace neap::core
