// How a queued message comes to its one outcome.
#include "core/connection.h"
#include "core/sender.h"

namespace neap::core {
namespace {

// Visits the entries before `end` whose outcome is still the sender's to give, with their numbers.
template <typename Visit>
void ForEachOpen(SendFlow& flow, uint64_t end, Visit&& visit) {
  for (Position at = flow.queue.head(); at.sequence < end;) {
    Entry& entry = at.entry();
    if (at.sequence >= flow.acked && (entry.flags & (Entry::kGivenUp | Entry::kGated)) == 0) {
      visit(entry, at.sequence);
    }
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
    cursor.offset = 0;
    cursor.begun = false;
  }
}

}  // namespace

void Sender::Activate(SendFlow& flow) {
  TurnsOf(flow).PushBack(flow.active_hook);
  connection_.RequestFlush();
}

void Sender::RequestReport(SendFlow& flow) {
  reporting_.PushBack(flow.report_hook);
  connection_.RequestReport();
}

bool Sender::Acknowledge(SendFlow& flow, uint64_t sequence) {
  if (sequence < flow.acked || sequence > flow.transmitted) {
    connection_.OnViolation("it acknowledges what was never sent, or takes an ack back");
    return false;
  }
  if (sequence == flow.acked) return true;
  if (flow.timed_since != kNever &&
      flow.timed - static_cast<uint32_t>(flow.acked) < sequence - flow.acked) [[unlikely]] {
    context_.stats.ack_latency.Observe((context_.memory.clock().Now() - flow.timed_since).count());
    flow.timed_since = kNever;
  }
  flow.acked = sequence;
  CatchUp(flow);
  RequestReport(flow);
  connection_.NoteProgress();
  return true;
}

void Sender::OnAck(FlowId id, uint32_t low_bits) {
  SendFlow* flow = flows_.Find(id);
  if (flow == nullptr) {
    connection_.OnViolation("it acknowledges a flow that was never used");
    return;
  }
  Acknowledge(*flow, flow->acked + (low_bits - static_cast<uint32_t>(flow->acked)));
}

void Sender::OnStatus(const FrameHeader& header, bool restating) {
  SendFlow* flow = flows_.Find(header.flow());
  if (flow == nullptr || header.count > flow->transmitted - header.sequence) {
    connection_.OnViolation("it gives the status of messages that were never sent");
    return;
  }
  if (!Acknowledge(*flow, header.sequence)) return;
  flow->paused = (header.flags & kPaused) != 0;
  flow->refused = (header.flags & kRefused) != 0;
  flow->allowance = header.ack;
  if (header.count != 0) {
    const neap_status cause = CauseOf(static_cast<Verdict>(header.detail));
    ForEachOpen(*flow, header.sequence + header.count, [&](Entry& entry, uint64_t sequence) {
      GiveUp(*flow, entry, sequence, cause, /*certain=*/true);
    });
  }
  const bool rewind = restating || (header.flags & (kResend | kRefused)) != 0;
  if (rewind) Rewind(*flow);

  Cursor& cursor = flow->cursor;
  if (rewind && (header.flags & kBegun) != 0 && cursor.at.sequence == header.sequence &&
      header.sequence < flow->transmitted) {
    const Entry& entry = cursor.at.entry();
    cursor.begun = (entry.flags & Entry::kHasBody) != 0 && header.size < entry.record.payload_size;
    // Only a new link goes on in mid-message. Later, fragments in flight would outdate the offset.
    cursor.offset = cursor.begun && restating ? header.size : 0;
  }
  if (cursor.announced != flow->queue.end_sequence()) Activate(*flow);
}

void Sender::Rewind(SendFlow& flow) {
  const Position& head = flow.queue.head();
  flow.cursor = {.at = head, .asked = head.weight};
  CatchUp(flow);
}

void Sender::OnNewLink() {
  flows_.ForEach([&](SendFlow& flow) {
    flow.paused = flow.refused = false;
    Rewind(flow);
    Activate(flow);
  });
}

void Sender::GiveUp(SendFlow& flow, Entry& entry, uint64_t sequence, neap_status cause,
                    bool certain) {
  QueuePage::Of(entry).plain = false;
  entry.flags |= Entry::kGivenUp;
  const bool undelivered = certain || sequence >= flow.transmitted;
  entry.outcome = undelivered && (entry.flags & Entry::kFollows) == 0 ? NEAP_FAILED : NEAP_UNKNOWN;
  entry.cause = cause;
  if (flow.timed == static_cast<uint32_t>(sequence)) flow.timed_since = kNever;
  if ((entry.flags & Entry::kInternal) == 0) {
    entry.flags |= Entry::kUnreported;
    ++flow.unreported;
    Stats& stats = context_.stats;
    (entry.outcome == NEAP_FAILED ? stats.messages_failed : stats.messages_unknown).Add();
  }
  RequestReport(flow);
  Activate(flow);  // A skip is due, even on a paused flow.
}

bool Sender::Cancel(uint16_t port, uint64_t tag) {
  bool found = false;
  flows_.ForEach([&](SendFlow& flow) {
    ForEachOpen(flow, flow.queue.end_sequence(), [&](Entry& entry, uint64_t sequence) {
      if (entry.tag != tag || entry.record.source_port != port) return;
      GiveUp(flow, entry, sequence, NEAP_CANCELLED, /*certain=*/false);
      found = true;
    });
  });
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
    if (flow.deadline <= context_.now) {
      flow.deadline = kNever;
      // Looking walks the whole queue, so a long one is looked at less often.
      Time earliest = context_.now;
      ForEachOpen(flow, flow.queue.end_sequence(), [&](Entry& entry, uint64_t sequence) {
        earliest += Duration(100);
        if (entry.deadline > context_.now) {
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

// An ack can overtake the device's word that it is done with a borrowed buffer. That word comes
// soon, and a link does not pass it on, so look again.
bool Sender::AwaitsLink(SendFlow& flow, Entry& entry) {
  const Time limit = std::exchange(flow.let_go_by, kNever);
  if ((entry.flags & Entry::kHasBody) == 0 || entry.body()->storage != Body::Storage::kBorrowed ||
      !entry.body()->shared() || context_.now >= limit) {
    return false;
  }
  flow.let_go_by = std::min(limit, After(context_.now, context_.config.link_timeout));
  connection_.Schedule(context_.now + kMillisecond);
  return true;
}

void Sender::FreeBody(Entry& entry) {
  if ((entry.flags & Entry::kHasBody) == 0) return;
  entry.flags &= ~Entry::kHasBody;
  Body* body = entry.body();
  // The outcome hands a borrowed buffer back, and must not wait for a link that is in the middle
  // of it.
  if (body->storage == Body::Storage::kBorrowed && body->shared()) {
    connection_.DropLink("a borrowed message was given up while it was being written");
  }
  context_.memory.bodies().Unref(body);
}

void Sender::AddOutcome(const SendFlow& flow, const Entry& entry) {
  const bool given_up = (entry.flags & Entry::kGivenUp) != 0;
  context_.batch.Add({.type = NEAP_EVENT_OUTCOME,
                      .outcome = given_up ? entry.outcome : uint8_t{NEAP_DELIVERED},
                      .cause = entry.cause,
                      .peer = connection_.peer(),
                      .port = entry.record.source_port,
                      .remote_port = flow.id.port(),
                      .tag = entry.tag});
}

// False if the batch is full first.
bool Sender::Retire(SendFlow& flow) {
  Batch& batch = context_.batch;
  SendQueue& queue = flow.queue;
  const size_t weight = queue.weight();
  const auto report_given_up = [&](Entry& entry) {
    AddOutcome(flow, entry);
    entry.flags &= ~Entry::kUnreported;
    --flow.unreported;
    FreeBody(entry);
  };

  uint64_t delivered = 0;
  bool complete = true;
  while (!queue.empty()) {
    delivered += queue.PopPlainPages(flow.acked, *this);
    Entry& entry = queue.head().entry();
    const bool given_up = (entry.flags & Entry::kGivenUp) != 0;
    if (queue.head().sequence >= flow.acked && !given_up) break;
    if (entry.flags != 0) [[unlikely]] {
      if (!given_up && AwaitsLink(flow, entry)) break;
      if ((entry.flags & (given_up ? Entry::kUnreported : Entry::kReport)) != 0) {
        complete = !batch.full();
        if (!complete) break;
        given_up ? report_given_up(entry) : AddOutcome(flow, entry);
      }
      FreeBody(entry);
      if ((entry.flags & (Entry::kGivenUp | Entry::kInternal)) != 0) --delivered;
    }
    ++delivered;
    queue.Pop(entry, *this);
  }
  context_.stats.messages_acknowledged.Add(delivered);
  weight_ -= weight - queue.weight();

  Cursor& cursor = flow.cursor;
  if (cursor.at.sequence < queue.head().sequence) cursor.offset = 0, cursor.begun = false;
  if (cursor.at.sequence <= queue.head().sequence) cursor.at = queue.head();
  if (cursor.announced != queue.end_sequence()) Activate(flow);  // Less is in flight now.

  // Those given up behind a message that is still open do not wait for it.
  for (Position at = queue.head(); flow.unreported != 0 && !batch.full();) {
    Entry& entry = at.entry();
    if ((entry.flags & Entry::kUnreported) != 0) report_given_up(entry);
    at.Pass(entry);
  }
  return complete && flow.unreported == 0;
}

bool Sender::Report() {
  for (SendFlow& flow : reporting_) {
    if (!Retire(flow)) return false;
    if (flow.let_go_by == kNever) flow.report_hook.Unlink();
  }
  return waiters_.empty() || ReportWritable();
}

}  // namespace neap::core
