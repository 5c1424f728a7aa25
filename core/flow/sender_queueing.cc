#include "core/flow/sender.h"

namespace neap::core {
namespace {

constexpr size_t kEssentialWindow = 256 * kKiB;

Counter& BlockedCounter(Stats& stats, neap_status cause) {
  if (cause == NEAP_FLOW_FULL) return stats.blocked_by_flow;
  return cause == NEAP_PEER_FULL ? stats.blocked_by_peer : stats.blocked_by_budget;
}

Demand DemandOf(const SendRequest& request, size_t weight, size_t cost) {
  return {request.port, static_cast<uint16_t>(request.header.size), request.flow, weight, cost};
}

// Just the start, after which the processor goes on by itself.
void Prefetch(Segment bytes) {
  constexpr size_t kCacheLine = 64;
  for (size_t at = 0; at < std::min(bytes.size, kKiB); at += kCacheLine)
    __builtin_prefetch(static_cast<const std::byte*>(bytes.data) + at, 0, 2);
}

}  // namespace

void Sender::Shared::Configure(const Config& config) {
  // A small budget shrinks the windows, or one peer could fill the send side.
  flow_window = std::min(config.flow_window, config.budget / 8);
  peer_window = std::min(config.peer_window, config.budget / 4);
}

[[gnu::hot]] neap_status Sender::Enqueue(const SendRequest& request, Gate& gate) {
  Memory& memory = env().memory;
  SendFlow* flow = flows_.Find(request.flow);
  if (flow == nullptr || flow->leaving) [[unlikely]] {
    if (!MakePlaceForFlow()) return NEAP_TOO_MANY_FLOWS;
    flow = flow != nullptr ? KeepFlow(*flow) : NewFlow(request.flow);
  }

  const size_t size = request.header.size + request.payload_size;
  const bool is_inline = size <= Entry::kMaxInline;
  const size_t span = Entry::SpanFor(is_inline ? size : sizeof(void*));
  const bool needs_page = flow == nullptr || !flow->queue.HasRoom(span);
  size_t cost = is_inline ? 0 : BodyStore::Cost(request.header.size, request.payload_size);
  // Where a copy is the cheaper, it is made even if borrowing is allowed.
  const size_t borrowed_cost =
      request.borrow ? BodyStore::BorrowedCost(request.header.size, request.payload.size()) : cost;
  auto storage = borrowed_cost < cost ? Body::Storage::kBorrowed : Body::Storage::kPooled;
  cost = std::min(cost, borrowed_cost);
  if (request.block != nullptr && IsWorthTaking(request)) {
    storage = Body::Storage::kBlock;
    cost = BodyStore::BlockCost(request.header.size, **request.block);
  }
  cost += request.extra_cost;
  // By the time a blocked send is woken, it may need a page although it does not now.
  const auto block = [&, most = cost + kPageSize](neap_status cause) {
    return Block(request, cause, DemandOf(request, Weight(size), most));
  };
  if (needs_page) cost += kPageSize;
  bool credited = false;
  if (request.essential || flow == nullptr || !IsFarFromLimits(*flow, cost)) [[unlikely]] {
    const neap_status full = request.essential
                                 ? AdmitEssential(flow, cost)
                                 : Admit(flow, DemandOf(request, Weight(size), cost),
                                         (request.flags & Entry::kInternal) != 0, credited);
    if (full != NEAP_OK) return block(full);
  }
  // It is likely to leave at once, and its bytes to be cold.
  if (storage == Body::Storage::kBorrowed && flow != nullptr && !flow->active_hook.linked())
    Prefetch(request.payload.front());

  // Nothing may be left half done if the heap runs out.
  const auto unref = [&](Body* body) { memory.bodies().Unref(body); };
  std::unique_ptr<Body, decltype(unref)> body(
      flow == nullptr || is_inline ? nullptr : MakeBody(request, storage), unref);
  bool made = flow != nullptr && (is_inline || body);
  if (made && needs_page) {
    std::byte* page = TakePage();
    made = page != nullptr;
    const bool was_empty = flow->queue.empty();
    if (made) flow->queue.AddPage(page);
    if (was_empty) flow->cursor.at = flow->queue.head();
  }
  if (!made) {
    env().NoteShortage();
    return block(NEAP_BUDGET_FULL);
  }

  if (credited) {
    const size_t counted = std::min<size_t>(cost, UINT32_MAX - flow->credited);
    flow->credited += counted;
    waiters_->credited += counted;
    shared_.budget.AddCredited(counted);
  }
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
    if (storage == Body::Storage::kBlock) BodyStore::GiveBlock(*body, std::move(*request.block));
    entry.body() = body.release();
  }
  WatchDeadline(*flow, request.deadline);
  gate = {flow, &entry, flow->queue.end_sequence() - 1};
  if (tags_ && !tags_->Add({&entry, gate.sequence, flow->id})) tags_.reset();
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
  const Demand demand = DemandOf(request, 0, request.extra_cost);
  bool credited = false;
  const neap_status full = Admit(nullptr, demand, /*internal=*/false, credited);
  return full == NEAP_OK ? full : Block(request, full, demand);
}

neap_status Sender::BlockInShortage(const SendRequest& request) {
  env().NoteShortage();
  return Block(request, NEAP_BUDGET_FULL, DemandOf(request, 0, request.extra_cost));
}

// Otherwise the payload is copied out of its block. The reserve for sending covers no larger one.
bool Sender::IsWorthTaking(const SendRequest& request) const {
  const core::Block& block = **request.block;
  return block.heeds_fence && request.payload_size > kPageSize &&
         2 * request.payload_size >= block.bytes.size() &&
         block.bytes.size() <= RoundUp(env().config.max_message_size, kPageSize);
}

// Any storage but a borrowed one or a block stands for a copy.
Body* Sender::MakeBody(const SendRequest& request, Body::Storage storage) {
  Memory& memory = env().memory;
  BodyStore& bodies = memory.bodies();
  Account& account = request.essential ? memory.link_account() : memory.send_account();
  const size_t header_size = request.header.size;
  Body* body = nullptr;
  if (storage == Body::Storage::kBorrowed) {
    body = bodies.NewBorrowed(account, header_size, request.payload);
  } else if (storage == Body::Storage::kBlock) {
    const core::Block& block = **request.block;
    body = bodies.NewForBlock(account, header_size, block, request.payload_size,
                              BodyStore::BlockCost(header_size, block));
  } else {
    body = bodies.New(account, header_size, request.payload_size);
    if (body != nullptr)
      CopySegments(body->segments(), 0, request.payload, 0, request.payload_size);
  }
  if (body != nullptr && header_size != 0)
    std::memcpy(body->header(), request.header.data, header_size);
  return body;
}

// A flow of a peer without credit counts as having some for one message, unless it is held back.
bool Sender::HasCreditFor(SendFlow& flow, size_t weight) const {
  if (!peer_.has_credit())
    return peer_.linked() && flow.queue.empty() && !flow.paused && !flow.refused;
  return flow.leased &&
         CreditLeft(flow.limit, flow.cursor.spent) >= flow.BacklogAt(flow.cursor) + weight;
}

// As in RDS, the message that crosses a window is still let in, so no message is too large for one.
Standing Sender::Judge(SendFlow* flow, const Demand& demand, bool had_credit) const {
  // No copy can get stuck here: transfers are few, and a flow that could not be made has none.
  if (flow == nullptr || demand.weight == 0) return Standing::kAllowed;
  const size_t queued = flow->queue.weight();
  if (queued >= shared_.flow_window) return Standing::kFlowFull;
  if (demand.cost == 0) return Standing::kAllowed;

  const bool light = flow->IsLightWith(demand.weight);
  const bool peer_full = weight_ >= shared_.peer_window && !light;
  if (!peer_full && shared_.budget.TakesWithoutCredit(demand.cost, light))
    return Standing::kAllowed;
  if (!had_credit && !HasCreditFor(*flow, demand.weight))
    return peer_full ? Standing::kPeerFull : Standing::kShareFull;
  // A peer may grant much and then take little. Each flow may have one message, though.
  const bool drains = !waiters_ || flow->credited == 0 ||
                      waiters_->credited + demand.cost <= waiters_->drain.recent(env().now);
  return drains ? Standing::kCredited : Standing::kDraining;
}

// On NEAP_OK the account has room for the cost.
neap_status Sender::Admit(SendFlow* flow, const Demand& demand, bool internal, bool& credited) {
  SendBudget& budget = shared_.budget;
  Waiter* waiter = waiters_ ? waiters_->Find(demand.port, demand.flow) : nullptr;
  const bool provided = waiter != nullptr && waiter->woken && demand.cost <= waiter->set_aside;
  if (provided && waiter->entitled) {
    credited = waiter->had_credit && flow != nullptr && demand.weight != 0;
  } else {
    // The answer to a ping cannot wait for credit, but its peer has only just spoken.
    const Standing standing =
        Judge(flow, demand, internal && flow != nullptr && flow->IsLightWith(0));
    if (standing == Standing::kFlowFull) return NEAP_FLOW_FULL;
    if (standing < Standing::kAllowed)
      return weight_ >= shared_.peer_window ? NEAP_PEER_FULL : NEAP_BUDGET_FULL;
    if (demand.cost != 0 && !provided &&
        !budget.HasRoom(demand.cost, flow == nullptr || flow->queue.empty())) {
      return NEAP_BUDGET_FULL;
    }
    credited = standing == Standing::kCredited;
  }
  if (credited) MakeWaiters();
  if (waiter != nullptr) waiter->entitled = waiter->had_credit = false;
  if (provided) budget.Draw(*waiter, demand.cost);
  return NEAP_OK;
}

neap_status Sender::AdmitEssential(const SendFlow* flow, size_t cost) const {
  if (flow != nullptr && flow->queue.weight() >= kEssentialWindow) return NEAP_FLOW_FULL;
  const size_t room = env().memory.budget().Room(env().memory.link_account());
  return cost <= room ? NEAP_OK : NEAP_BUDGET_FULL;
}

neap_status Sender::Block(const SendRequest& request, neap_status cause, const Demand& demand) {
  if ((request.flags & Entry::kInternal) != 0) return cause;
  BlockedCounter(env().stats, cause).Add();
  MakeWaiters().Block(demand);
  return cause;
}

Waiters& Sender::MakeWaiters() {
  if (!waiters_) waiters_ = std::make_unique<Waiters>(*this, shared_.budget);
  return *waiters_;
}

void Sender::NoteBlocked(SendFlow& flow, const Demand& demand, bool wants_credit) {
  if (flow.wants_credit && !wants_credit && demand.weight != flow.blocked_weight) return;
  flow.blocked_weight = static_cast<uint32_t>(demand.weight);
  flow.blocked_header = demand.header_size;
  flow.wants_credit = wants_credit;
  if (wants_credit && flow.cursor.wanted != demand.weight) Activate(flow);
}

void Sender::ForgetWaiters() {
  if (!waiters_) return;
  waiters_->Clear();
  flows_.ForEach([&](SendFlow& flow) { waiters_->OnFlowChanged(flow); });
}

void Sender::RetryWaiters() {
  if (waiters_) waiters_->RetryAll();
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

}  // namespace neap::core
