#include "core/flow/sender.h"

#include <array>

#include "core/flow/flow_writer.h"

namespace neap::core {
namespace {

// A flow may queue this much whatever others have done, so that a stalled port or a large message
// that waits for memory cannot shut it out.
constexpr size_t kMinQueue = 64 * kKiB;
constexpr size_t kEssentialWindow = 256 * kKiB;
// The most flows in one write. The rest wait for the next.
constexpr size_t kFlowsPerWrite = 16;
// For the whole node, so that timing costs the same however many messages and flows there are.
constexpr Duration kLatencySampleInterval = kMillisecond;

Counter& BlockedCounter(Stats& stats, neap_status cause) {
  if (cause == NEAP_FLOW_FULL) return stats.blocked_by_flow;
  return cause == NEAP_PEER_FULL ? stats.blocked_by_peer : stats.blocked_by_budget;
}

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

void Sender::Shared::Configure(const Config& config) {
  // A small budget shrinks the windows, or one peer could fill the send side.
  flow_window = std::min(config.flow_window, config.budget / 8);
  peer_window = std::min(config.peer_window, config.budget / 4);
}

Sender::~Sender() {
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

neap_status Sender::Enqueue(const SendRequest& request, Gate& gate) {
  Memory& memory = env().memory;
  SendFlow* flow = flows_.Find(request.flow);
  if (flow == nullptr && flows_.size() >= max_flows_) return NEAP_TOO_MANY_FLOWS;

  const size_t size = request.header.size + request.payload_size;
  const bool is_inline = size <= Entry::kMaxInline;
  const size_t span = Entry::SpanFor(is_inline ? size : sizeof(void*));
  const bool needs_page = flow == nullptr || !flow->queue.HasRoom(span);
  size_t cost = is_inline ? 0 : BodyStore::Cost(request.header.size, request.payload_size);
  // Where a copy is the cheaper, it is made even if borrowing is allowed.
  const size_t borrowed_cost =
      request.borrow ? BodyStore::BorrowedCost(request.header.size, request.payload.size()) : cost;
  const bool borrow = borrowed_cost < cost;
  cost = std::min(cost, borrowed_cost) + request.extra_cost;
  if (needs_page) cost += kPageSize;
  if (const neap_status full =
          request.essential ? CheckEssential(flow, cost) : Check(flow, Weight(size), cost)) {
    return Block(request, full, Weight(size), cost);
  }

  if (flow == nullptr) {
    flow = flows_.Add(memory.New<SendFlow>(request.flow, env().config.first_sequence));
  }
  Body* body = flow == nullptr || is_inline ? nullptr : MakeBody(request, borrow);
  bool made = flow != nullptr && (is_inline || body != nullptr);
  if (made && needs_page) {
    std::byte* page = TakePage();
    made = page != nullptr;
    const bool was_empty = flow->queue.empty();
    if (made) flow->queue.AddPage(page);
    if (was_empty) flow->cursor.at = flow->queue.head();
  }
  if (!made) {
    if (body != nullptr) memory.bodies().Unref(body);
    env().NoteShortage();
    return Block(request, NEAP_BUDGET_FULL, Weight(size), cost);
  }

  if (cost != 0) has_turn_ = false;
  Entry& entry = Append(*flow, span, request.tag,
                        {request.port, static_cast<uint16_t>(request.header.size),
                         static_cast<uint32_t>(request.payload_size)});
  entry.deadline = request.deadline;
  entry.flags = request.flags | (is_inline ? 0 : Entry::kHasBody);
  if (entry.flags != 0) QueuePage::Of(entry).plain = false;
  if (is_inline) {
    const Segment to{entry.bytes(), size};
    CopyShort(entry.bytes(), request.header.data, request.header.size);
    CopySegments({&to, 1}, request.header.size, request.payload, 0, request.payload_size);
  } else {
    entry.body() = body;
  }
  WatchDeadline(*flow, request.deadline);
  gate = {flow, &entry, flow->queue.end_sequence() - 1};
  return NEAP_OK;
}

void Sender::WatchDeadline(SendFlow& flow, Time deadline) {
  if (deadline == kNever) return;
  flow.deadline = std::min(flow.deadline, deadline);
  peer_.Schedule(deadline);
}

void Sender::Open(Gate gate) {
  gate.entry->Replace(Entry::kGated, Entry::kAfterTransfer);
  env().stats.messages_sent.Add();
  WatchDeadline(*gate.flow, gate.entry->deadline);
  Activate(*gate.flow);
}

void Sender::Discard(Gate gate) {
  gate.entry->Replace(Entry::kGated, Entry::kInternal);
  GiveUp(*gate.flow, *gate.entry, gate.sequence, NEAP_CANCELLED, /*certain=*/true);
}

neap_status Sender::CheckBudget(const SendRequest& request) {
  const neap_status full = Check(nullptr, 0, request.extra_cost);
  return full == NEAP_OK ? full : Block(request, full, 0, request.extra_cost);
}

neap_status Sender::BlockInShortage(const SendRequest& request) {
  env().NoteShortage();
  return Block(request, NEAP_BUDGET_FULL, 0, request.extra_cost);
}

Body* Sender::MakeBody(const SendRequest& request, bool borrow) {
  Memory& memory = env().memory;
  Account& account = request.essential ? memory.link_account() : memory.send_account();
  Body* body = borrow ? memory.bodies().NewBorrowed(account, request.header.size, request.payload)
                      : memory.bodies().New(account, request.header.size, request.payload_size);
  if (body == nullptr) return nullptr;
  if (request.header.size != 0) {
    std::memcpy(body->header(), request.header.data, request.header.size);
  }
  if (!borrow) CopySegments(body->segments(), 0, request.payload, 0, request.payload_size);
  return body;
}

// As in RDS, the message that crosses a window is still let in, so no message is too large for one.
neap_status Sender::Check(const SendFlow* flow, size_t weight, size_t cost) const {
  const size_t queued = flow != nullptr ? flow->queue.weight() : 0;
  const bool short_queue = queued + weight <= kMinQueue;
  if (queued >= shared_.flow_window) return NEAP_FLOW_FULL;
  if (weight_ >= shared_.peer_window && !short_queue) return NEAP_PEER_FULL;
  if (cost == 0) return NEAP_OK;

  // Freed memory is saved up for the sender that has waited longest. And backlogs leave a share
  // free, or the queues of enough dead peers could leave no room for the others.
  const Sender* oldest = shared_.budget_waiters.front();
  const bool yields = oldest != nullptr && oldest != this && !has_turn_ && !short_queue;
  const size_t spared = std::max(yields ? oldest->budget_claim_ : 0,
                                 queued > kMinQueue ? env().config.budget / 8 : 0);
  const size_t room = env().memory.budget().Room(env().memory.send_account());
  return cost + spared <= room ? NEAP_OK : NEAP_BUDGET_FULL;
}

neap_status Sender::CheckEssential(const SendFlow* flow, size_t cost) const {
  if (flow != nullptr && flow->queue.weight() >= kEssentialWindow) return NEAP_FLOW_FULL;
  const size_t room = env().memory.budget().Room(env().memory.link_account());
  return cost <= room ? NEAP_OK : NEAP_BUDGET_FULL;
}

neap_status Sender::Block(const SendRequest& request, neap_status cause, size_t weight,
                          size_t cost) {
  if ((request.flags & Entry::kInternal) != 0) return cause;
  BlockedCounter(env().stats, cause).Add();
  // By the time there is room, the message may need a page although it does not now.
  const Waiter waiter{request.port, request.flow, static_cast<uint32_t>(weight),
                      static_cast<uint32_t>(std::max(cost, kPageSize))};
  const auto same = std::ranges::find_if(waiters_, [&](const Waiter& other) {
    return other.port == waiter.port && other.flow == waiter.flow;
  });
  (same != waiters_.end() ? *same : waiters_.emplace_back()) = waiter;
  if (cause == NEAP_BUDGET_FULL) {
    budget_claim_ = waiter.cost;
    shared_.budget_waiters.PushBack(budget_hook_);
  }
  return cause;
}

bool Sender::ReportWritable() {
  const bool shortage = env().in_shortage();
  size_t claim = 0;
  bool complete = true;
  std::erase_if(waiters_, [&](const Waiter& waiter) {
    neap_status full = Check(flows_.Find(waiter.flow), waiter.weight, waiter.cost);
    if (full == NEAP_OK && shortage && budget_hook_.linked()) full = NEAP_BUDGET_FULL;
    if (full == NEAP_BUDGET_FULL && claim == 0) claim = waiter.cost;
    if (full != NEAP_OK) return false;
    if (shared_.batch.full()) {
      complete = false;
      return false;
    }
    has_turn_ |= budget_hook_.linked();
    shared_.batch.Add({.type = NEAP_EVENT_WRITABLE,
                       .peer = peer_.handle(),
                       .port = waiter.port,
                       .remote_port = waiter.flow.port()});
    return true;
  });
  if (claim != 0) {
    budget_claim_ = claim;
    shared_.budget_waiters.PushBack(budget_hook_);
  } else if (complete) {
    budget_hook_.Unlink();
  }
  return complete;
}

void Sender::ForgetWaiters() {
  waiters_ = {};
  budget_hook_.Unlink();
}

void Sender::RetryWaiters() {
  for (Waiter& waiter : waiters_) waiter.cost = kPageSize;
  budget_claim_ = kPageSize;
  if (!waiters_.empty()) peer_.RequestReport();
}

std::byte* Sender::TakePage() {
  Memory& memory = env().memory;
  if (status_ == nullptr) {
    status_ =
        static_cast<uint64_t*>(memory.pools().records().Allocate(NEAP_RECORD_CONNECTION_STATUS));
  }
  if (status_ != nullptr && !attachment_)
    attachment_ = memory.pools().pages().NewAttachment(1, status_);

  std::byte* page = nullptr;
  if (attachment_ && attached_page_ == nullptr) {
    const std::span<std::byte* const> pages = attachment_->Acquire();
    if (!pages.empty()) page = attached_page_ = pages.front();
  }
  if (page == nullptr) page = memory.pools().TakePage();
  if (page != nullptr) memory.budget().Charge(memory.send_account(), kPageSize);
  return page;
}

void Sender::GivePage(std::byte* page) {
  Memory& memory = env().memory;
  memory.budget().Refund(memory.send_account(), kPageSize);
  if (page != attached_page_) {
    memory.pools().GivePage(page);
    return;
  }
  attached_page_ = nullptr;
  attachment_->Release(env().now);
}

bool Sender::Build(FrameBuilder& builder, OwedAcks& acks) {
  if (urgent_.empty()) [[likely]]
    return BuildFrom(bulk_, SIZE_MAX, builder, acks);
  if (!may_overtake()) {
    // Bulk's one frame has a write to itself, since a link may take only the first frames of one.
    if (!BuildFrom(bulk_, 1, builder, acks) || !builder.empty()) return false;
    overtaken_ = 0;
  }
  return BuildFrom(urgent_, SIZE_MAX, builder, acks) && BuildFrom(bulk_, SIZE_MAX, builder, acks);
}

bool Sender::BuildFrom(List<SendFlow>& flows, size_t max_frames, FrameBuilder& builder,
                       OwedAcks& acks) {
  const auto write = [&](FlowWriter& writer) {
    Receipt& receipt = builder.Open();
    FrameHeader header;
    Body* body = writer.Write(builder, header);
    // A blocked sender, or one that is closing, has nothing else to wait for.
    if (writer.at_end() && (!waiters_.empty() || peer_.closing())) AskForAck(header);
    acks.AttachNext(header, receipt);
    receipt.flow = &writer.flow();
    receipt.cursor = writer.cursor();
    builder.Finish(header, body);
  };

  // Uninitialised, because one flow is the rule and this runs for every lone message.
  union Writers {
    Writers() {}  // NOLINT(modernize-use-equals-default,*-member-init)
    std::array<FlowWriter, kFlowsPerWrite> all;
  } writers;
  size_t count = 0;
  bool complete = true;
  for (SendFlow& flow : flows) {
    if (count == kFlowsPerWrite) {
      complete = false;
      break;
    }
    auto* writer = new (&writers.all[count]) FlowWriter(flow, shared_.flow_window);
    if (writer->Prepare()) {
      ++count;
    } else {
      flow.active_hook.Unlink();
    }
  }
  for (size_t index = 0; count != 0; index = index + 1 < count ? index + 1 : 0) {
    if (!builder.HasRoom() || max_frames-- == 0) return false;
    write(writers.all[index]);
    if (!writers.all[index].Prepare() && index != --count) writers.all[index] = writers.all[count];
  }
  return complete;
}

void Sender::OnTransmitted(SendFlow& flow, const Cursor& cursor, FrameType type) {
  const uint64_t before = flow.cursor.announced;
  const uint64_t after = cursor.announced + (cursor.begun ? 1 : 0);
  if (type == FrameType::kPacked || type == FrameType::kBegin) {
    if (before < flow.transmitted) {
      env().stats.messages_resent.Add(std::min(after, flow.transmitted) - before);
    }
    if (env().now >= shared_.next_latency_sample && after > flow.transmitted &&
        flow.timed_since == kNever) [[unlikely]] {
      // The pass's time will not do: a flush comes before it is read, or between two passes.
      flow.timed_since = env().memory.clock().Now();
      flow.timed = static_cast<uint32_t>(flow.transmitted);
      shared_.next_latency_sample = flow.timed_since + kLatencySampleInterval;
    }
  }
  if (flow.id.lane() == Lane::kUrgent) {
    overtaken_ += cursor.at.weight + cursor.offset - flow.cursor.at.weight - flow.cursor.offset;
  } else {
    OnBulkTurn();
  }
  flow.cursor = cursor;
  flow.transmitted = std::max(flow.transmitted, after);
  // Its next turn comes after the others'.
  flow.active_hook.Unlink();
  if (cursor.announced != flow.queue.end_sequence()) TurnsOf(flow).PushBack(flow.active_hook);
}

void Sender::Activate(SendFlow& flow) {
  TurnsOf(flow).PushBack(flow.active_hook);
  peer_.RequestFlush();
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
  RequestReport(flow);
  peer_.NoteProgress();
  return true;
}

bool Sender::OnAck(Ack ack) {
  SendFlow* flow = flows_.Find(ack.flow);
  if (flow == nullptr) {
    peer_.OnViolation("it acknowledges a flow that was never used");
    return false;
  }
  return Acknowledge(*flow, flow->acked + (ack.expected - static_cast<uint32_t>(flow->acked)));
}

void Sender::OnStatus(const StatusFrame& status, bool restating) {
  SendFlow* flow = flows_.Find(status.flow);
  if (flow == nullptr || status.rejected > flow->transmitted - status.expected) {
    peer_.OnViolation("it gives the status of messages that were never sent");
    return;
  }
  if (!Acknowledge(*flow, status.expected)) return;
  flow->paused = status.paused;
  flow->refused = status.refused;
  flow->allowance = status.allowance;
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
  entry.outcome =
      undelivered && (entry.flags & Entry::kAfterTransfer) == 0 ? NEAP_FAILED : NEAP_UNKNOWN;
  entry.cause = cause;
  if (flow.timed == static_cast<uint32_t>(sequence)) flow.timed_since = kNever;
  if ((entry.flags & Entry::kInternal) == 0) {
    entry.flags |= Entry::kUnreported;
    ++flow.unreported;
    Stats& stats = env().stats;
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

// An ack can overtake the completion with which a device lets go of a borrowed buffer. That comes
// soon, but a link does not announce it, so this has the flow looked at again.
bool Sender::AwaitsLink(SendFlow& flow, Entry& entry) {
  const Time limit = std::exchange(flow.let_go_by, kNever);
  if ((entry.flags & Entry::kHasBody) == 0 || entry.body()->storage != Body::Storage::kBorrowed ||
      !entry.body()->shared() || env().now >= limit) {
    return false;
  }
  flow.let_go_by = std::min(limit, After(env().now, env().config.link_timeout));
  peer_.Schedule(env().now + kMillisecond);
  return true;
}

void Sender::FreeBody(Entry& entry) {
  if ((entry.flags & Entry::kHasBody) == 0) return;
  entry.flags &= ~Entry::kHasBody;
  Body* body = entry.body();
  // The outcome hands a borrowed buffer back, and must not wait for a link that is in the middle
  // of it.
  if (body->storage == Body::Storage::kBorrowed && body->shared()) {
    peer_.CloseLink(LinkFault::kNone, "a borrowed message was given up while it was being written");
  }
  env().memory.bodies().Unref(body);
}

void Sender::AddOutcome(const SendFlow& flow, const Entry& entry) {
  const bool given_up = (entry.flags & Entry::kGivenUp) != 0;
  shared_.batch.Add({.type = NEAP_EVENT_OUTCOME,
                     .outcome = given_up ? entry.outcome : uint8_t{NEAP_DELIVERED},
                     .cause = entry.cause,
                     .peer = peer_.handle(),
                     .port = entry.record.source_port,
                     .remote_port = flow.id.port(),
                     .tag = entry.tag});
}

// Frees the entries that are settled, and reports them. Returns false if the batch fills first.
bool Sender::Retire(SendFlow& flow) {
  Batch& batch = shared_.batch;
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
        if (given_up) {
          report_given_up(entry);
        } else {
          AddOutcome(flow, entry);
        }
      }
      FreeBody(entry);
    }
    if ((entry.flags & (Entry::kGivenUp | Entry::kInternal)) == 0) ++delivered;
    queue.Pop(entry, *this);
  }
  env().stats.messages_acknowledged.Add(delivered);
  weight_ -= weight - queue.weight();

  Cursor& cursor = flow.cursor;
  if (cursor.at.sequence < queue.head().sequence) {
    cursor.offset = 0;
    cursor.begun = false;
  }
  if (cursor.at.sequence <= queue.head().sequence) cursor.at = queue.head();
  if (cursor.announced != queue.end_sequence()) Activate(flow);  // Less is in flight now.

  // Messages that were given up are reported now, even behind one that is still unacknowledged.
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
