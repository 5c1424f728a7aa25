// How a message gets into its queue, or is told to wait.
#include "core/sender.h"

#include "core/connection.h"
#include "core/report.h"

namespace neap::core {
namespace {

// A flow may queue this much whatever others have done, so that a stalled port or a large message
// that waits for memory cannot shut it out.
constexpr size_t kTrickle = 64 * kKiB;
constexpr size_t kEssentialWindow = 256 * kKiB;

Counter& BlockedCounter(Stats& stats, neap_status cause) {
  if (cause == NEAP_FLOW_FULL) return stats.blocked_by_flow;
  return cause == NEAP_PEER_FULL ? stats.blocked_by_peer : stats.blocked_by_budget;
}

}  // namespace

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
    context_.memory.pools().records().Free(status_, NEAP_RECORD_CONNECTION_STATUS);
}

neap_status Sender::Enqueue(const SendRequest& request, Gate& gate) {
  Memory& memory = context_.memory;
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

  if (flow == nullptr)
    flow = flows_.Add(memory.New<SendFlow>(request.flow, context_.config.first_sequence));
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
    context_.NoteShortage();
    return Block(request, NEAP_BUDGET_FULL, Weight(size), cost);
  }

  has_turn_ &= cost == 0;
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
  connection_.Schedule(deadline);
}

void Sender::Open(Gate gate) {
  gate.entry->flags ^= Entry::kGated | Entry::kFollows;
  context_.stats.messages_sent.Add();
  WatchDeadline(*gate.flow, gate.entry->deadline);
  Activate(*gate.flow);
}

void Sender::Discard(Gate gate) {
  gate.entry->flags ^= Entry::kGated | Entry::kInternal;
  GiveUp(*gate.flow, *gate.entry, gate.sequence, NEAP_CANCELLED, /*certain=*/true);
}

neap_status Sender::CheckBudget(const SendRequest& request) {
  const neap_status full = Check(nullptr, 0, request.extra_cost);
  return full == NEAP_OK ? full : Block(request, full, 0, request.extra_cost);
}

neap_status Sender::BlockInShortage(const SendRequest& request) {
  context_.NoteShortage();
  return Block(request, NEAP_BUDGET_FULL, 0, request.extra_cost);
}

Body* Sender::MakeBody(const SendRequest& request, bool borrow) {
  Memory& memory = context_.memory;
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

// As in RDS, the message that crosses a window is still let in: so none is too large for it.
neap_status Sender::Check(const SendFlow* flow, size_t weight, size_t cost) const {
  const size_t queued = flow != nullptr ? flow->queue.weight() : 0;
  const bool trickle = queued + weight <= kTrickle;
  if (queued >= context_.flow_window) return NEAP_FLOW_FULL;
  if (weight_ >= context_.peer_window && !trickle) return NEAP_PEER_FULL;
  if (cost == 0) return NEAP_OK;

  // Freed memory is saved up for the sender that has waited longest. And backlogs leave a share
  // free, or enough dead peers together could shut out the living.
  const Sender* oldest = context_.budget_waiters.front();
  const bool yields = oldest != nullptr && oldest != this && !has_turn_ && !trickle;
  const size_t spared = std::max(yields ? oldest->budget_claim_ : 0,
                                 queued > kTrickle ? context_.config.budget / 8 : 0);
  const size_t room = context_.memory.budget().Room(context_.memory.send_account());
  return cost + spared <= room ? NEAP_OK : NEAP_BUDGET_FULL;
}

neap_status Sender::CheckEssential(const SendFlow* flow, size_t cost) const {
  if (flow != nullptr && flow->queue.weight() >= kEssentialWindow) return NEAP_FLOW_FULL;
  const size_t room = context_.memory.budget().Room(context_.memory.link_account());
  return cost <= room ? NEAP_OK : NEAP_BUDGET_FULL;
}

neap_status Sender::Block(const SendRequest& request, neap_status cause, size_t weight,
                          size_t cost) {
  if ((request.flags & Entry::kInternal) != 0) return cause;
  BlockedCounter(context_.stats, cause).Add();
  // By the time there is room, the message may need a page although it does not now.
  const Waiter waiter{request.port, request.flow, static_cast<uint32_t>(weight),
                      static_cast<uint32_t>(std::max(cost, kPageSize))};
  const auto same = std::ranges::find_if(waiters_, [&](const Waiter& other) {
    return other.port == waiter.port && other.flow == waiter.flow;
  });
  (same != waiters_.end() ? *same : waiters_.emplace_back()) = waiter;
  if (cause == NEAP_BUDGET_FULL) {
    budget_claim_ = waiter.cost;
    context_.budget_waiters.PushBack(budget_hook_);
  }
  return cause;
}

bool Sender::ReportWritable() {
  const bool shortage = context_.now < context_.shortage_until;
  size_t claim = 0;
  bool complete = true;
  std::erase_if(waiters_, [&](const Waiter& waiter) {
    neap_status full = Check(flows_.Find(waiter.flow), waiter.weight, waiter.cost);
    if (full == NEAP_OK && shortage && budget_hook_.linked()) full = NEAP_BUDGET_FULL;
    if (full == NEAP_BUDGET_FULL && claim == 0) claim = waiter.cost;
    if (full != NEAP_OK) return false;
    if (context_.batch.full()) return complete = false;
    has_turn_ |= budget_hook_.linked();
    context_.batch.Add({.type = NEAP_EVENT_WRITABLE,
                        .peer = connection_.peer(),
                        .port = waiter.port,
                        .remote_port = waiter.flow.port()});
    return true;
  });
  if (claim != 0) {
    budget_claim_ = claim;
    context_.budget_waiters.PushBack(budget_hook_);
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
  if (!waiters_.empty()) connection_.RequestReport();
}

// A ping that cannot be answered now goes unanswered, as in RDS.
void Sender::AnswerPing(const neap_event& ping, Lane lane) {
  if (ping.remote_port == NEAP_PING_PORT) return;  // Two nodes would answer each other for ever.
  const std::string report =
      IsDueAReport(context_, connection_, ping) ? WriteReport(context_, connection_) : "";
  const Segment payload{report.data(), report.size()};
  Send({.port = NEAP_PING_PORT,
        .flow = {ping.remote_port, lane},
        .flags = Entry::kInternal,
        .essential = !report.empty(),  // It is wanted most when the budget is used up.
        .header = {ping.header, ping.header_size},
        .payload = {&payload, 1},
        .payload_size = payload.size});
}

std::byte* Sender::TakePage() {
  Memory& memory = context_.memory;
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
  Memory& memory = context_.memory;
  memory.budget().Refund(memory.send_account(), kPageSize);
  if (page != attached_page_) {
    memory.pools().GivePage(page);
    return;
  }
  attached_page_ = nullptr;
  attachment_->Release(context_.now);
}

}  // namespace neap::core
