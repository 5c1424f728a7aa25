#include "bindings/libfabric/sender.h"

#include <algorithm>
#include <utility>

namespace neap::fabric {
namespace {

// A little more than a node of a map adds, and than Neap charges for an exposure.
constexpr size_t kNodeBytes = 64;
constexpr size_t kExposureBytes = 320;

// Beyond this size, a copy costs more than an ack of its own.
constexpr size_t kMaxCopiedReply = 32 << 10;
constexpr std::chrono::microseconds kReplyTime(100);

constexpr size_t kMaxListing = 1024;
static_assert(kMaxListing * sizeof(Header) <= kMaxEager);

bool IsAccess(const Header& header) {
  return header.kind == Kind::kWrite || header.kind == Kind::kRead;
}

bool NeedsExposure(const Header& header) {
  return header.kind == Kind::kOffer || (IsAccess(header) && header.size > kMaxInline);
}

uint64_t CompletionFlags(const Header& header) {
  if (IsAccess(header)) return FI_RMA | (header.kind == Kind::kWrite ? FI_WRITE : FI_READ);
  return FI_SEND | ((header.flags & kTagged) != 0 ? FI_TAGGED : FI_MSG);
}

bool IsDoneWhenCopied(const Header& header) {
  return header.kind == Kind::kMessage && (header.flags & (kAwaitsAck | kAwaitsDone)) == 0;
}

// For a message that is done when it is copied. If it has had its entry, it cannot have another.
uint64_t TagOfCopy(const Transmission& message) {
  const bool has_entry = (message.flags & FI_COMPLETION) != 0;
  return TagFor(has_entry ? Owner::kChannel : Owner::kInjection, message.header.flags);
}

}  // namespace

bool Sender::Submit(Transmission& transmission) {
  Header& header = transmission.header;
  header.id = backlog_.next_id++;
  header.size = transmission.buffers.size();
  if (!IsAccess(header)) Classify(header, transmission.flags);
  if (IsDoneWhenCopied(header) && held_.empty() && TrySendAndForget(transmission)) return true;

  // Neap makes its own copy, but perhaps not before this call returns.
  Operation operation{transmission};
  const bool injected = (operation.flags & FI_INJECT) != 0;
  if (injected) {
    operation.copy.resize(header.size);
    operation.buffers = {operation.copy.data(), header.size};
    operation.buffers.Fill(transmission.buffers.segments());
  }
  if (NeedsExposure(header)) operation.exposed.reserve(operation.buffers.parts().size());
  const size_t charge = (injected ? sizeof(Operation) + kNodeBytes + header.size : 0) +
                        operation.exposed.capacity() * kExposureBytes;
  // A peer that takes what it is sent is not held up by the backlog of others.
  const bool full =
      backlog_.count >= kMaxOperations || (charge != 0 && backlog_.bytes + charge > backlog_.limit);
  if (full && is_waiting()) return false;
  operation.charge = static_cast<uint32_t>(charge);
  Queue& queue = IsAccess(header) ? accesses_ : held_;
  queue.emplace_hint(queue.end(), header.id, std::move(operation));
  backlog_.bytes += charge;
  ++backlog_.count;
  backlog_.injections += injected ? 1 : 0;
  try {
    // The peer has seen all that waited, and has to hear that there is more.
    if (!IsAccess(header) && std::exchange(listed_all_, false))
      channel_.Post(
          {.kind = Kind::kStuck, .data = CostOf(held_.begin()->second.header), .size = granted_});
    Resume();
  } catch (const std::bad_alloc&) {
    channel_.Abort({FI_ENOMEM, NEAP_NO_MEMORY}, "the heap is full, so a connection ends");
  }
  return true;
}

// Chooses how a message travels, by its size and by what its completion is to mean. If the caller
// leaves that open, it means that the peer has the message, so that a dead peer shows as an error.
// But a reply goes to a peer that has just shown that it lives, and an ack would double its time.
void Sender::Classify(Header& header, uint64_t flags) const {
  const auto is_short_reply = [&] {
    return header.size <= kMaxCopiedReply && Clock::now() - last_heard_ < kReplyTime;
  };
  if (header.size > kMaxEager || (flags & FI_MATCH_COMPLETE) != 0) {
    header.kind = Kind::kOffer;
  } else if ((flags & FI_DELIVERY_COMPLETE) != 0) {
    header.flags |= kAwaitsDone;
  } else if ((flags & FI_TRANSMIT_COMPLETE) != 0 ||
             ((flags & FI_INJECT_COMPLETE) == 0 && !is_short_reply())) {
    header.flags |= kAwaitsAck;
  }
}

bool Sender::TrySendAndForget(const Transmission& transmission) {
  const Header& header = transmission.header;
  const SendOptions options{.tag = TagOfCopy(transmission)};
  if (!HasCreditFor(header) || !channel_.TrySend(header, transmission.buffers.segments(), options))
    return false;
  spent_ += CostOf(header);
  Report(transmission, {});
  return true;
}

void Sender::Start() {
  started_ = true;
  Resume();
}

void Sender::TakeOver(Sender& other) {
  held_.merge(other.held_);
  accesses_.merge(other.accesses_);
}

void Sender::Resume() {
  if (!started_) return;
  while (!taken_.empty() && TrySendFirst(taken_)) {
  }
  while (!accesses_.empty() && accesses_sent_ < kMaxAccesses && TrySendFirst(accesses_))
    ++accesses_sent_;
  while (!held_.empty() && !stuck_) {
    const size_t cost = CostOf(held_.begin()->second.header);
    if (cost > granted_ - spent_) {
      stuck_ = true;
      channel_.Post({.kind = Kind::kStuck, .data = cost, .size = granted_});
    } else if (TrySendFirst(held_)) {
      spent_ += cost;
    } else {
      return;
    }
  }
}

bool Sender::TrySendFirst(Queue& queue) {
  Operation& operation = queue.begin()->second;
  const Header& header = operation.header;
  Buffers payload = header.kind == Kind::kRead ? Buffers() : operation.buffers;
  if (NeedsExposure(header)) {
    if (!Expose(operation)) return false;
    payload = {operation.exposed.data(), operation.exposed.size() * sizeof(Piece)};
  }
  SendOptions options;
  if ((header.flags & kAwaitsAck) != 0) {
    options = {.tag = TagFor(Owner::kOperation, header.id), .borrow = true};
  } else if (IsDoneWhenCopied(header)) {
    options.tag = TagOfCopy(operation);
  }
  if (!channel_.TrySend(header, payload.segments(), options)) return false;
  operation.awaits_outcome = options.borrow;
  operation.awaits_done = !options.borrow && !IsDoneWhenCopied(header);
  channel_.carrier().must_flush |= (operation.flags & FI_MORE) == 0;
  FinishIfOver(sent_, sent_.insert(sent_.end(), queue.extract(queue.begin())));
  return true;
}

// After a failure it goes on where it stopped.
bool Sender::Expose(Operation& operation) {
  const bool write = operation.header.kind == Kind::kRead;
  for (const MutableSegment& part : operation.buffers.parts().subspan(operation.exposed.size())) {
    const Result<Cookie> cookie = channel_.carrier().node.Expose(
        channel_.peer(), {static_cast<std::byte*>(part.data), part.size},
        {.read = !write, .write = write});
    if (!channel_.Accepts(cookie.error().status())) return false;
    operation.exposed.push_back({cookie.value(), part.size});
  }
  return true;
}

void Sender::OnGrant(const Header& grant) {
  if (grant.size < granted_) return channel_.AbortForProtocol("a peer took credit back");
  granted_ = grant.size;
  stuck_ = listed_all_ = false;
  listed_below_ = 0;
  Resume();
}

void Sender::OnRecall(const Header& recall) {
  const uint64_t credit = granted_ - spent_;
  const uint64_t excess = credit - std::min(credit, recall.size);
  spent_ += excess;
  channel_.Post({.kind = Kind::kReturn, .size = excess});
}

void Sender::OnLook(const Header& look) {
  if (!stuck_) return channel_.AbortForProtocol("a peer looked for messages that do not wait");
  std::vector<Header> headers;
  auto entry = held_.lower_bound(look.id);
  for (; entry != held_.end() && headers.size() < kMaxListing; ++entry) {
    headers.push_back(entry->second.header);
    listed_below_ = std::max(listed_below_, entry->first + 1);
  }
  listed_all_ = entry == held_.end();
  channel_.Post({.kind = Kind::kListing, .flags = listed_all_ ? kLast : uint8_t{0}},
                {headers.data(), headers.size() * sizeof(Header)});
}

void Sender::OnTake(const Header& take) {
  Queue::node_type node = held_.extract(take.id);
  if (node.empty()) node = reserved_.extract(take.id);
  if (node.empty())
    return channel_.AbortForProtocol("a peer asked for a message that does not wait");
  node.mapped().header.flags |= kTaken;
  (take.kind == Kind::kReserve ? reserved_ : taken_).insert(std::move(node));
  Resume();
}

void Sender::OnDone(const Header& done, const Event& datagram) {
  const auto entry = sent_.find(done.id);
  if (entry == sent_.end() || !entry->second.awaits_done)
    return channel_.AbortForProtocol("a peer answered an operation that is not under way");
  Operation& operation = entry->second;
  const bool access = IsAccess(operation.header);
  if (done.error != 0) {
    operation.failure = {done.error > 0 ? done.error : FI_EIO};
  } else if (operation.header.kind == Kind::kRead && !NeedsExposure(operation.header)) {
    if (datagram.size() != operation.header.size)
      return channel_.AbortForProtocol("a peer answered a read with the wrong size");
    operation.buffers.Fill(datagram.payload());
  }
  operation.awaits_done = false;
  FinishIfOver(sent_, entry);
  if (!access) return;
  --accesses_sent_;
  Resume();
}

void Sender::OnOutcome(uint64_t tag, Failure failure) {
  if (OwnerOf(tag) == Owner::kInjection) {
    // It has been reported as sent, and its context is forgotten.
    const Header header{.kind = Kind::kMessage, .flags = static_cast<uint8_t>(IdOf(tag))};
    return Report({header}, failure);
  }
  const auto entry = sent_.find(IdOf(tag));
  entry->second.awaits_outcome = false;
  entry->second.failure = failure;
  FinishIfOver(sent_, entry);
}

void Sender::OnDown() {
  for (Queue* queue : {&sent_, &taken_, &reserved_, &held_, &accesses_}) {
    while (!queue->empty()) Fail(*queue, queue->begin(), channel_.failure());
  }
}

bool Sender::Cancel(const void* context) {
  for (Queue* queue : {&held_, &accesses_}) {
    const auto entry = std::ranges::find_if(*queue, [&](const Queue::value_type& each) {
      return each.second.context == context && (queue != &held_ || each.first >= listed_below_);
    });
    if (entry == queue->end()) continue;
    Fail(*queue, entry, FailureFrom(NEAP_CANCELLED));
    return true;
  }
  return false;
}

void Sender::Fail(Queue& queue, Queue::iterator entry, Failure failure) {
  entry->second.failure = failure;
  entry->second.awaits_done = entry->second.awaits_outcome = false;
  FinishIfOver(queue, entry);
}

void Sender::FinishIfOver(Queue& queue, Queue::iterator entry) {
  const Operation& operation = entry->second;
  if (operation.awaits_outcome || operation.awaits_done) return;
  // The end of the connection has revoked them already.
  for (const Piece& piece : operation.exposed)
    static_cast<void>(channel_.carrier().node.Revoke(channel_.peer(), piece.cookie));
  Report(operation, operation.failure);
  backlog_.bytes -= operation.charge;
  --backlog_.count;
  backlog_.injections -= (operation.flags & FI_INJECT) != 0 ? 1 : 0;
  queue.erase(entry);
}

void Sender::Report(const Transmission& transmission, Failure failure) {
  reporter_.Report({{transmission.context, CompletionFlags(transmission.header)}, failure},
                   (transmission.flags & FI_COMPLETION) != 0);
}

}  // namespace neap::fabric
