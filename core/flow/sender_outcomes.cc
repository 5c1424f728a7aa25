#include "core/base/try_heap.h"
#include "core/flow/sender.h"

namespace neap::core {
namespace {

// Fewer messages than this are searched for a tag without an index.
constexpr size_t kFewEntries = 64;

// Whether its outcome is still the sender's to give.
bool IsOpen(const SendFlow& flow, const Entry& entry, uint64_t sequence) {
  return sequence >= flow.acked && (entry.flags & (Entry::kGivenUp | Entry::kGated)) == 0;
}

// Visits the open entries before `end`, with their numbers.
template <typename Visit>
void ForEachOpen(SendFlow& flow, uint64_t end, Visit&& visit) {
  for (Position at = flow.queue.head(); at.sequence < end;) {
    Entry& entry = at.entry();
    if (IsOpen(flow, entry, at.sequence)) visit(entry, at.sequence);
    at.Pass(entry);
  }
}

neap_status CauseOf(Verdict verdict) {
  switch (verdict) {
    case Verdict::kNoSuchPort:
      return NEAP_NO_SUCH_PORT;
    case Verdict::kTooLarge:
      return NEAP_TOO_LARGE;
    case Verdict::kDraining:
      return NEAP_DRAINING;
    case Verdict::kNotAllowed:
      return NEAP_NOT_ALLOWED;
    default:  // One that a later version has added.
      return NEAP_UNREACHABLE;
  }
}

// Moves the cursor past all that the receiver has acknowledged.
void CatchUp(SendFlow& flow) {
  Cursor& cursor = flow.cursor;
  cursor.announced = std::max(cursor.announced, flow.acked);
  while (cursor.at.sequence < flow.acked) {
    cursor.at.Pass(cursor.at.entry());
    cursor.offset = cursor.wanted = 0;
    cursor.begun = false;
  }
}

}  // namespace

Sender::~Sender() {
  if (waiters_) shared_.budget.RemoveCredited(waiters_->credited);
  flows_.ForEach([&](SendFlow& flow) {
    while (!flow.queue.empty()) {
      Entry& entry = flow.queue.head().entry();
      FreeBody(entry);
      flow.queue.Pop(entry, *this);
    }
  });
  attachment_.reset();
  if (status_ != nullptr)
    env().memory.pools().records().Free(status_, NEAP_RECORD_CONNECTION_STATUS);
}

void Sender::RequestReport(SendFlow& flow) {
  reporting_.PushBack(flow.report_hook);
  peer_.RequestReport();
}

bool Sender::Acknowledge(SendFlow& flow, uint64_t sequence) {
  if (sequence < flow.acked || sequence > flow.transmitted) {
    peer_.OnViolation("it acknowledges what was never sent, or takes an ack back");
    return false;
  }
  if (sequence == flow.acked) return true;
  if (flow.timed_since != kNever &&
      flow.timed - static_cast<uint32_t>(flow.acked) < sequence - flow.acked) [[unlikely]] {
    env().stats.ack_latency.Observe((env().memory.clock().Now() - flow.timed_since).count());
    flow.timed_since = kNever;
  }
  flow.acked = sequence;
  CatchUp(flow);
  if (flow.queue.is_one_plain_page() && !waiters_ && peer_.has_credit()) {
    // Nothing waits for these, so those of many acks can be settled together.
    reporting_.PushBack(flow.report_hook);
    peer_.RequestLateReport();
  } else {
    RequestReport(flow);
  }
  flow.received = 0;
  peer_.NoteDelivery();
  return true;
}

[[gnu::hot]] bool Sender::OnAck(Ack ack) {
  SendFlow* flow = flows_.Find(ack.flow);
  if (flow == nullptr) {
    peer_.OnViolation("it acknowledges a flow that was never used");
    return false;
  }
  if (flow->retiring()) return true;
  return Acknowledge(*flow, flow->acked + (ack.expected - static_cast<uint32_t>(flow->acked)));
}

void Sender::OnStatus(const StatusFrame& status, bool restating) {
  SendFlow* flow = flows_.Find(status.flow);
  if (flow != nullptr && flow->retiring()) return;
  if (flow == nullptr || status.rejected > flow->transmitted - status.expected) {
    peer_.OnViolation("it gives the status of messages that were never sent");
    return;
  }
  if (!Acknowledge(*flow, status.expected)) return;
  // Once its request is answered, and it waits no longer, a flow that still lacks credit asks
  // again.
  if (!status.paused && (status.answers || flow->paused)) flow->cursor.wanted = 0;
  flow->cursor.asking &= !status.answers;
  flow->paused = status.paused;
  flow->refused = status.refused;
  flow->leased = status.leased;
  flow->takes_blocks = status.takes_blocks;
  flow->limit = status.limit;
  if (status.received > std::exchange(flow->received, status.received)) peer_.NoteDelivery();
  if (status.rejected != 0) {
    const neap_status cause = CauseOf(status.verdict);
    ForEachOpen(*flow, status.expected + status.rejected, [&](Entry& entry, uint64_t sequence) {
      GiveUp(*flow, entry, sequence, cause, /*certain=*/true);
    });
  }
  const bool rewind = restating || status.resend || status.refused;
  if (rewind) Rewind(*flow);

  Cursor& cursor = flow->cursor;
  if (rewind && status.begun && cursor.at.sequence == status.expected &&
      status.expected < flow->transmitted) {
    const Entry& entry = cursor.at.entry();
    cursor.begun =
        (entry.flags & Entry::kHasBody) != 0 && status.received < entry.record.payload_size;
    // Only a new link resumes in the middle of a message. On the same link, fragments that are
    // still in flight make `received` stale.
    cursor.offset = cursor.begun && restating ? status.received : 0;
  }
  if (waiters_) waiters_->OnFlowChanged(*flow);
  if (flow->has_more()) Activate(*flow);
}

void Sender::Rewind(SendFlow& flow) {
  const Position& head = flow.queue.head();
  flow.cursor = {
      .at = head, .asked = head.weight, .spent = flow.cursor.spent, .asking = flow.cursor.asking};
  CatchUp(flow);
}

void Sender::OnNewLink() {
  flows_.ForEach([&](SendFlow& flow) {
    flow.paused = flow.refused = flow.leased = flow.takes_blocks = false;
    flow.limit = first_allowance_;
    flow.cursor.spent = 0;
    flow.cursor.asking = false;
    if (flow.retiring()) flow.stage = SendFlow::Stage::kRetireDue;
    Rewind(flow);
    Activate(flow);
  });
}

void Sender::OnLinkUp() {
  if (waiters_) flows_.ForEach([&](SendFlow& flow) { waiters_->OnFlowChanged(flow); });
}

void Sender::GiveUp(SendFlow& flow, Entry& entry, uint64_t sequence, neap_status cause,
                    bool certain) {
  QueuePage::Of(entry).plain = false;
  entry.flags |= Entry::kGivenUp;
  const bool undelivered = certain || sequence >= flow.transmitted;
  entry.outcome =
      undelivered && (entry.flags & Entry::kAfterTransfer) == 0 ? NEAP_FAILED : NEAP_UNKNOWN;
  entry.cause = cause;
  if (flow.timed == static_cast<uint32_t>(sequence)) flow.timed_since = kNever;
  if ((entry.flags & Entry::kInternal) == 0) {
    flow.unreported.Push(entry);
    Stats& stats = env().stats;
    (entry.outcome == NEAP_FAILED ? stats.messages_failed : stats.messages_unknown).Add();
  }
  RequestReport(flow);
  Activate(flow);  // A skip is due, even on a paused flow.
}

// Leaves no index if the queues are short, or there is no memory for one.
void Sender::IndexTags() {
  size_t count = 0;
  flows_.ForEach(
      [&](SendFlow& flow) { count += flow.queue.end_sequence() - flow.queue.head().sequence; });
  Memory& memory = env().memory;
  // Building it anew is then spread over as many sends as it has entries.
  const size_t capacity = 2 * (count + flows_.size());
  if (capacity < 2 * kFewEntries ||
      TagIndex::Cost(capacity) > memory.budget().Room(memory.send_account()) / 2) {
    return;
  }
  if (!TryHeap([&] { tags_ = std::make_unique<TagIndex>(memory, capacity); })) return;
  flows_.ForEach([&](SendFlow& flow) {
    for (Position at = flow.queue.head(); at.sequence != flow.queue.end_sequence();) {
      Entry& entry = at.entry();
      NEAP_ASSERT(tags_->Add({&entry, at.sequence, flow.id}));
      at.Pass(entry);
    }
  });
}

bool Sender::Cancel(uint16_t port, uint64_t tag) {
  bool found = false;
  const auto cancel = [&](SendFlow& flow, Entry& entry, uint64_t sequence) {
    if (entry.tag != tag || entry.record.source_port != port) return;
    GiveUp(flow, entry, sequence, NEAP_CANCELLED, /*certain=*/false);
    found = true;
  };
  if (!tags_ && !empty()) IndexTags();
  if (tags_) {
    tags_->Take(port, tag, [&](const TagIndex::Place& place) {
      SendFlow& flow = *flows_.Find(place.flow);
      if (place.sequence >= flow.queue.head().sequence &&
          IsOpen(flow, *place.entry, place.sequence))
        cancel(flow, *place.entry, place.sequence);
    });
  } else if (!empty()) {
    flows_.ForEach([&](SendFlow& flow) {
      ForEachOpen(flow, flow.queue.end_sequence(),
                  [&](Entry& entry, uint64_t sequence) { cancel(flow, entry, sequence); });
    });
  }
  return found;
}

void Sender::GiveUpAll(neap_status cause, bool certain) {
  flows_.ForEach([&](SendFlow& flow) {
    ForEachOpen(flow, flow.queue.end_sequence(), [&](Entry& entry, uint64_t sequence) {
      GiveUp(flow, entry, sequence, cause, certain);
    });
  });
}

Time Sender::Expire() {
  Time next = kNever;
  flows_.ForEach([&](SendFlow& flow) {
    if (flow.let_go_by != kNever) RequestReport(flow);
    if (flow.deadline <= env().now) {
      flow.deadline = kNever;
      // Looking walks the whole queue, so a long one is looked at less often.
      Time earliest = env().now;
      ForEachOpen(flow, flow.queue.end_sequence(), [&](Entry& entry, uint64_t sequence) {
        earliest += Duration(100);
        if (entry.deadline > env().now) {
          flow.deadline = std::min(flow.deadline, entry.deadline);
        } else {
          GiveUp(flow, entry, sequence, NEAP_DEADLINE, /*certain=*/false);
        }
      });
      flow.deadline = std::max(flow.deadline, earliest);
    }
    next = std::min(next, flow.deadline);
  });
  return next;
}

// An outcome hands a borrowed buffer back, so the link has to let go of it first. One that cannot
// do so at once is a device that is reading it. That ends soon, but a link does not announce it, so
// this has the flow looked at again.
bool Sender::AwaitsLink(SendFlow& flow, Entry& entry, Duration patience) {
  if ((entry.flags & Entry::kHasBody) == 0 || entry.body()->storage != Body::Storage::kBorrowed)
    return false;
  const Time limit = std::exchange(flow.let_go_by, kNever);
  if (!entry.body()->shared() || peer_.TakeBack(*entry.body()) || env().now >= limit) return false;
  flow.let_go_by = std::min(limit, After(env().now, patience));
  peer_.Schedule(env().now + kMillisecond);
  return true;
}

void Sender::FreeBody(Entry& entry) {
  if ((entry.flags & Entry::kHasBody) == 0) return;
  entry.flags &= ~Entry::kHasBody;
  Body* body = entry.body();
  if (body->storage == Body::Storage::kBorrowed && body->shared()) {
    peer_.CloseLink(LinkFault::kNone, "the device did not let go of a borrowed message");
  }
  env().memory.bodies().Unref(body);
}

void Sender::AddOutcome(const SendFlow& flow, const Entry& entry) {
  const bool given_up = (entry.flags & Entry::kGivenUp) != 0;
  // In place, since the copy of an event would have to wait for the stores of its fields.
  neap_event& event = shared_.batch.draft() = {.type = NEAP_EVENT_OUTCOME};
  event.outcome = given_up ? entry.outcome : uint8_t{NEAP_DELIVERED};
  event.cause = entry.cause;
  event.peer = peer_.handle();
  event.port = entry.record.source_port;
  event.remote_port = flow.id.port();
  event.tag = entry.tag;
  shared_.batch.Commit();
}

// Frees the entries at the head that are acknowledged, or given up and reported. Returns false if
// the batch fills first.
bool Sender::PopSettled(SendFlow& flow) {
  SendQueue& queue = flow.queue;
  uint64_t delivered = 0;
  bool complete = true;
  while (!queue.empty()) {
    delivered += queue.PopPlainPages(flow.acked, *this);
    Entry& entry = queue.head().entry();
    const bool given_up = (entry.flags & Entry::kGivenUp) != 0;
    if (queue.head().sequence >= flow.acked && !given_up) break;
    if (entry.flags != 0) [[unlikely]] {
      if ((entry.flags & Entry::kUnreported) != 0) break;
      if (!given_up && AwaitsLink(flow, entry, env().config.link_timeout)) break;
      if (!given_up && (entry.flags & Entry::kReport) != 0) {
        complete = !shared_.batch.full();
        if (!complete) break;
        AddOutcome(flow, entry);
      }
      FreeBody(entry);
    }
    if ((entry.flags & (Entry::kGivenUp | Entry::kInternal)) == 0) ++delivered;
    queue.Pop(entry, *this);
  }
  env().stats.messages_acknowledged.Add(delivered);
  return complete;
}

// Reports and frees all that is settled. Returns false if the batch fills first.
bool Sender::Settle(SendFlow& flow) {
  SendQueue& queue = flow.queue;
  const Account& account = env().memory.send_account();
  const size_t used = account.used;
  const size_t weight = queue.weight();
  bool complete = true;
  // Messages that were given up are reported now, even behind one that is still unacknowledged.
  while ((complete = PopSettled(flow)) && flow.unreported.front() != nullptr) {
    Entry& entry = *flow.unreported.front();
    complete = !shared_.batch.full();
    if (!complete || AwaitsLink(flow, entry, env().config.link_timeout / 20)) break;
    AddOutcome(flow, entry);
    flow.unreported.Pop();
    FreeBody(entry);
  }
  weight_ -= weight - queue.weight();

  Cursor& cursor = flow.cursor;
  if (cursor.at.sequence < queue.head().sequence) {
    cursor.offset = cursor.wanted = 0;
    cursor.begun = false;
  }
  if (cursor.at.sequence <= queue.head().sequence) cursor.at = queue.head();
  if (!peer_.has_credit() && flow.has_more()) Activate(flow);  // Less is in flight now.
  if (waiters_) [[unlikely]]
    OnFreed(flow, used - account.used);
  return complete;
}

void Sender::OnFreed(SendFlow& flow, size_t cost) {
  const size_t credited =
      flow.queue.empty() ? flow.credited : std::min<size_t>(flow.credited, cost);
  flow.credited -= credited;
  waiters_->credited -= credited;
  shared_.budget.RemoveCredited(credited);
  waiters_->drain.Add(cost, env().now);
  waiters_->OnFreed(flow, cost);
  waiters_->OnDrained();
  if (weight_ < shared_.peer_window) waiters_->OnPeerWindowOpened();
}

bool Sender::Report() {
  for (SendFlow& flow : reporting_) {
    if (!Settle(flow)) return false;
    if (flow.let_go_by == kNever) flow.report_hook.Unlink();
  }
  if ((waiters_ || tags_) && empty()) [[unlikely]] {
    tags_.reset();
    if (waiters_ && waiters_->empty()) waiters_.reset();
  }
  return true;
}

}  // namespace neap::core
