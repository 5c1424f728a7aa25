#include "transports/verbs/device.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <span>
#include <utility>

#include "core/base/try_heap.h"
#include "transports/verbs/registry.h"

namespace neap::transports::verbs {
namespace {

// How long the last frames of a closed link get to leave. Also how long its queue pair then gets
// to give back a receive, on devices that do not say when it has.
constexpr Duration kGrace = 250 * core::kMillisecond;

// Long enough to serve a burst of hang-ups. A port's event cuts it short.
constexpr Duration kPortUpTime = 20 * core::kMillisecond;

// Everything may complete at once, and a completion queue that overflows is dead.
constexpr uint32_t kSendEntries = kSendSlots + Recaller::kBatchSize;
// With queues of their own, links' reserves may take this part of the budget, as on shared memory.
constexpr size_t kReservesDivisor = 3;
// Their completions take up to 4 MiB.
constexpr size_t kMaxLinksWithQueues = 16384;

}  // namespace

Device::Device(const Environment& environment, Adapter adapter)
    : environment_(environment),
      domain_(environment.memory.records(), std::move(adapter)),
      pinned_(environment, domain_) {}

absl::StatusOr<std::unique_ptr<Device>> Device::Open(const Environment& environment,
                                                     ibv_device* device) {
  absl::StatusOr<Adapter> adapter = OpenAdapter(device, environment.options.receive_mode);
  if (!adapter.ok()) return adapter.status();
  std::unique_ptr<Device> opened(new Device(environment, *std::move(adapter)));
  absl::Status status = opened->domain_.Open();
  if (status.ok()) status = opened->pinned_.Open();
  if (status.ok()) status = opened->OpenQueues();
  if (!status.ok()) return status;
  environment.registry.Add(opened->domain_.for_memory());
  return opened;
}

absl::Status Device::OpenCompletionQueue(uint32_t receives) {
  channel_.reset(ibv_create_comp_channel(domain_.context()));
  if (!channel_) return Failure("create a completion channel on " + domain_.name(), errno);
  cq_.reset(domain_.NewCompletionQueue(kSendEntries + receives, channel_.get()));
  if (!cq_) return domain_.QueueFailure("a completion queue", errno);
  arrivals_.reserve(receives);  // A completion must need no memory.
  return absl::OkStatus();
}

absl::Status Device::OpenSharedQueue() {
  const ibv_device_attr& limits = domain_.limits();
  const auto depth =
      std::min<uint32_t>({environment_.options.max_receives,
                          static_cast<uint32_t>(limits.max_srq_wr), limits.max_cqe - kSendEntries});
  const uint32_t reserve = std::min(environment_.options.min_receives, depth);
  absl::Status status = receives_.Open(limits.max_srq_sge, depth - reserve, pinned_, pinned_);
  if (status.ok()) status = OpenCompletionQueue(depth);
  return status.ok() ? shared_queue_.emplace(receives_, domain_).Open(cq(), reserve) : status;
}

absl::Status Device::OpenLinkQueues() {
  const ibv_device_attr& limits = domain_.limits();
  const uint32_t entries = limits.max_cqe - kSendEntries;
  const uint32_t extras = std::min(environment_.options.max_receives, entries / 2);
  PinnedMemory& for_links = pinned_for_links_.emplace(environment_, domain_);
  absl::Status status = for_links.Open();
  if (status.ok()) status = receives_.Open(limits.max_sge, extras, pinned_, for_links);
  if (!status.ok()) return status;
  for_links.EndReserve();
  // Extras are optional, and must not use up the locked memory that the next link needs.
  receives_.LimitExtras(LockedMemoryLimit() / 8 / receives_.receive_size());

  // Not every driver can resize a completion queue, so it is made for all the links that can be.
  const size_t memory =
      std::min(environment_.memory.limit() / kReservesDivisor, LockedMemoryLimit());
  const size_t receives = std::min<size_t>(memory / receives_.receive_size(), entries - extras);
  const size_t links = std::clamp<size_t>(receives / LinkQueues::kReserve, 1, kMaxLinksWithQueues);
  // A sender uses a window of up to twice its queue.
  link_queues_.emplace(
      receives_, links,
      std::min<uint32_t>(2 * environment_.options.sends_in_flight, limits.max_qp_wr));
  return OpenCompletionQueue(extras + links * LinkQueues::kReserve);
}

absl::Status Device::OpenQueues() {
  const bool per_link = domain_.adapter().per_link_because != nullptr;
  if (absl::Status status = per_link ? OpenLinkQueues() : OpenSharedQueue(); !status.ok()) {
    return status;
  }
  const auto pages =
      std::min<uint32_t>({static_cast<uint32_t>(domain_.limits().max_sge - 1), kMaxFramePages,
                          static_cast<uint32_t>(receives_.fragment_size() / kPageSize)});
  frame_size_ = pages * kPageSize;
  sends_.emplace(environment_, domain_, pinned_, pages + 1);
  if (absl::Status status = sends_->Open(); !status.ok()) return status;
  pinned_.EndReserve();
  pinned_.BeginExtras();

  SetNonBlocking(channel_->fd);
  SetNonBlocking(domain_.context()->async_fd);
  absl::Status status = environment_.loop.Add(channel_->fd, EPOLLIN, completion_alarm_);
  status.Update(environment_.loop.Add(domain_.context()->async_fd, EPOLLIN, async_alarm_));
  return status;
}

Device::~Device() {
  const auto lingering = [](const auto& item) {
    return item.second->state_ == Endpoint::State::kLingering;
  };
  if (has_endpoints()) {
    Await([&] { return std::none_of(endpoints_.begin(), endpoints_.end(), lingering); });
  }
  while (!ending_.empty()) Destroy(*ending_.front());
  NEAP_ASSERT(endpoints_.empty());
  environment_.registry.Forget(domain_.for_memory());
  if (channel_) {
    environment_.loop.Remove(channel_->fd, completion_alarm_);
    environment_.loop.Remove(domain_.context()->async_fd, async_alarm_);
  }
}

void Device::Await(absl::FunctionRef<bool()> done) {
  for (Duration waited{}; waited < kGrace; waited += core::kMillisecond) {
    Reap();
    if (done()) return;
    poll(nullptr, 0, 1);
  }
}

bool Device::has_links() const {
  return std::any_of(endpoints_.begin(), endpoints_.end(),
                     [](const auto& item) { return item.second->link_ != nullptr; });
}

Endpoint& Device::Adopt(std::unique_ptr<Endpoint> endpoint) {
  const uint32_t number = endpoint->qp_->qp_num;
  return *(endpoints_[number] = std::move(endpoint));
}

void Device::Schedule(Endpoint& endpoint) {
  endpoint.turn_.Unlink();
  ready_.PushBack(endpoint.turn_);
}

void Device::Starve(Endpoint& endpoint) {
  if (starved_.empty()) retry_at_ = environment_.Now() + kRetryDelay;
  starved_.PushBack(endpoint.turn_);
}

// They go ahead of the links whose completions made the room.
void Device::WakeStarved() {
  if (starved_.empty()) return;
  while (Endpoint* endpoint = ready_.PopFront()) starved_.PushBack(endpoint->turn_);
  while (Endpoint* endpoint = starved_.PopFront()) ready_.PushBack(endpoint->turn_);
}

void Device::Retire(Endpoint& endpoint) {
  endpoint.deadline_ = environment_.Now() + kGrace;
  endpoint.ending_.Unlink();
  ending_.PushBack(endpoint.ending_);
}

void Device::Owe(Endpoint& endpoint) { owing_.PushBack(endpoint.owing_); }

// One that has no place for its SEND tries again in each pass. A completion will bring one.
void Device::Answer() {
  for (Endpoint& endpoint : owing_) {
    if (endpoint.Answer()) endpoint.owing_.Unlink();
  }
}

void Device::DropArrivals(const Endpoint& endpoint) {
  for (Arrival& arrival : std::span(arrivals_).subspan(delivered_)) {
    if (arrival.endpoint == &endpoint) arrival.endpoint = nullptr;
  }
}

bool Device::IsDown(uint8_t port) {
  if (failed_) return false;
  const Time now = environment_.Now();
  if (port == port_.number && now < port_.until) return port_.down;
  ibv_port_attr attributes{};
  const bool down = ibv_query_port(domain_.context(), port, &attributes) == 0 &&
                    attributes.state != IBV_PORT_ACTIVE;
  port_ = {port, down, environment_.Now() + (down ? kGrace : kPortUpTime)};
  return down;
}

void Device::Destroy(Endpoint& endpoint) {
  endpoint.Kill();
  const uint32_t number = endpoint.qp_->qp_num;
  // Some providers erase a queue pair's completions with it, and others add to them until then.
  Reap();
  endpoint.qp_.reset();
  Reap();
  link_ended_ = link_ended_ || endpoint.started_;
  endpoints_.erase(number);
  WakeStarved();
}

void Device::Fail(const char* how, const char* detail) {
  if (std::exchange(failed_, true)) return;
  std::string cause;
  core::TryHeap([&] {
    cause = "the RDMA device " + domain_.name() + " " + how + detail;
    environment_.logger.Warn(cause);
  });
  for (const auto& [number, endpoint] : endpoints_) endpoint->Break(cause);
}

// Empties the completion queue, without calling any handler. False if it was empty.
bool Device::Reap() {
  std::array<ibv_wc, 32> completions;
  for (bool any = false;; any = true) {
    const int count = ibv_poll_cq(cq(), completions.size(), completions.data());
    if (count < 0) Fail("has a broken completion queue");
    if (count <= 0) return any;
    environment_.stats().reads.Add(count);
    const Time now = environment_.Now();
    shares_.Advance(now);
    for (const ibv_wc& one : std::span(completions).first(count)) OnCompletion(one, now);
    if (count < static_cast<int>(completions.size())) return true;
  }
}

void Device::OnCompletion(const ibv_wc& completion, Time now) {
  const auto found = endpoints_.find(completion.qp_num);
  Endpoint* endpoint = found == endpoints_.end() ? nullptr : found->second.get();
  const uint32_t slot = SlotOf(completion.wr_id);
  switch (WorkOf(completion.wr_id)) {
    case Work::kReceive: {
      ReceiveSlot& receive = receives_.at(slot);
      if (endpoint == nullptr && shared_queue_) shared_queue_->OnRecall(completion);
      if (endpoint == nullptr || !endpoint->OnReceived(completion.status)) {
        return receive.queue->Discard(receive);
      }
      return OnArrival(*endpoint, receive, completion, now);
    }
    case Work::kSend:
      if (endpoint != nullptr) endpoint->OnSent(sends_->at(slot), completion.status);
      return WakeStarved();
    case Work::kRecall:
      return shared_queue()->OnRecall(completion);
  }
}

void Device::OnArrival(Endpoint& endpoint, ReceiveSlot& slot, const ibv_wc& completion, Time now) {
  Arrival arrival{&endpoint, &slot, completion.byte_len};
  slot.queue->Complete(slot, arrival.size);
  if ((completion.wc_flags & IBV_WC_WITH_IMM) != 0) {
    const WindowUpdate update = WindowUpdate::Decode(completion.imm_data);
    endpoint.OnUpdate(update, now);
    arrival.asks = update.asks && arrival.size != 0;
  }
  if (arrival.asks) {
    shares_.Count(endpoint.mark_);
    const uint32_t busy = shares_.busy();
    if (!shared_queue_) {
      endpoint.receives_->OnAsked(busy);
    } else if (busy > 1) {
      // Senders that keep to their windows make no burst that would deepen the queue.
      shared_queue_->Expect(busy * environment_.options.sends_in_flight * 4 / 3);
    }
  }
  arrivals_.push_back(arrival);
}

void Device::Refill() {
  if (failed_) return;
  if (link_queues_) link_queues_->Refill();
  if (shared_queue_ && !shared_queue_->Refill()) Fail("takes no more receives");
}

void Device::Recycle() {
  if (delivered_ == 0) return Answer();
  for (const Arrival& arrival : std::span(arrivals_).first(delivered_)) {
    ReceiveSlot& slot = *arrival.slot;
    slot.queue != nullptr ? slot.queue->Release(slot) : receives_.Free(slot);
  }
  arrivals_.erase(arrivals_.begin(), arrivals_.begin() + static_cast<ptrdiff_t>(delivered_));
  delivered_ = 0;
  Refill();
  Answer();
}

bool Device::Progress() {
  if (Reap()) {
    Refill();
  } else if (!has_work()) {
    return false;
  }
  // A frame may ask for a range to be registered, or end its use.
  const Duration enough = environment_.registry.time_spent() + environment_.options.command_time;
  while (delivered_ < arrivals_.size() && !resting_ &&
         environment_.registry.time_spent() < enough) {
    const Arrival arrival = arrivals_[delivered_];
    if (arrival.endpoint != nullptr && !arrival.endpoint->CanReceive()) {
      overflowed_ = true;
      break;
    }
    ++delivered_;
    if (arrival.endpoint != nullptr) {
      arrival.endpoint->Deliver(arrival.slot->segments(), arrival.size, arrival.asks);
    }
  }
  while (Endpoint* endpoint = ready_.PopFront()) endpoint->Notify();
  return true;
}

// All links share one queue, so one that is overdue has those before it delivered too.
void Device::CatchUp() {
  const auto insists = [](const Arrival& arrival) {
    return arrival.endpoint != nullptr && arrival.endpoint->Insist();
  };
  if (std::ranges::any_of(std::span(arrivals_).subspan(delivered_), insists)) Progress();
}

bool Device::Arm() {
  if (delivered_ == 0) Answer();
  // With its receives or its updates held by the current batch, the queue might never complete
  // anything again.
  const auto starves = [&](const Arrival& arrival) {
    return !owing_.empty() || (arrival.slot->queue != nullptr && arrival.slot->queue->low());
  };
  const bool holding = std::ranges::any_of(std::span(arrivals_).first(delivered_), starves);
  if (failed_ || has_work() || holding) return false;
  if (armed_) return true;
  if (ibv_req_notify_cq(cq(), 0) != 0) Fail("has a broken completion queue");
  armed_ = true;
  // What completed before the request raises no event.
  if (!Reap()) return !failed_;
  Refill();
  return false;
}

void Device::OnCompletionEvent() {
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  if (ibv_get_cq_event(channel_.get(), &queue, &context) == 0) ibv_ack_cq_events(queue, 1);
  armed_ = false;
  Progress();
}

void Device::OnAsyncEvents() {
  ibv_async_event event{};
  while (ibv_get_async_event(domain_.context(), &event) == 0) {
    // First, because destroying the object would wait for it.
    ibv_ack_async_event(&event);
    OnAsyncEvent(event);
  }
  if (errno == EIO) Fail("was removed");
  Progress();
}

void Device::OnAsyncEvent(const ibv_async_event& event) {
  // Null for the recaller's queue pair.
  const auto endpoint = [&] { return static_cast<Endpoint*>(event.element.qp->qp_context); };
  const char* what = ibv_event_type_str(event.event_type);
  switch (event.event_type) {
    case IBV_EVENT_SRQ_LIMIT_REACHED:
      shared_queue()->OnLimit();
      return Refill();
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_PORT_ACTIVE:
      port_ = {};
      return;
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      if (endpoint() == nullptr) return;
      Reap();  // An error among the completions names the cause better.
      endpoint()->Break("the queue pair has failed");
      endpoint()->deadline_ = Time();
      endpoint()->ending_.Unlink();
      ending_.PushFront(endpoint()->ending_);
      return Refill();
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
      if (endpoint() != nullptr) endpoint()->Break("the queue pair has failed: ", what);
      return;
    case IBV_EVENT_CQ_ERR:
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_DEVICE_FATAL:
      return Fail("has failed: ", what);
    default:
      return;
  }
}

void Device::EndLinks(Time now) {
  if (ending_.empty()) return;
  const Time enough = environment_.Now() + environment_.options.command_time;
  while (!ending_.empty() && ending_.front()->deadline_ <= now) {
    Endpoint& endpoint = *ending_.front();
    if (endpoint.state_ == Endpoint::State::kLingering) {
      endpoint.Kill();
    } else if (!endpoint.HangUp() || endpoint.link_ != nullptr) {
      Retire(endpoint);  // With a link, its last frames are still to be delivered.
    } else {
      Destroy(endpoint);
    }
    if (environment_.Now() >= enough) return;
  }
}

Time Device::MaintainSharedQueue(Time now) {
  SharedQueue& queue = *shared_queue();
  if (queue.recall_over()) {
    Reap();
    queue.EndRecall();
  }
  if (link_ended_ && endpoints_.empty() && !queue.recaller().running()) {
    link_ended_ = false;
    Reap();
    queue.Rebuild();
  }
  Refill();
  return queue.Maintain(now);
}

Time Device::Maintain(Time now) {
  if (failed_) return kNever;
  EndLinks(now);
  if (now >= retry_at_) WakeStarved();
  Refill();

  Time next = link_queues_ ? link_queues_->Maintain(now) : MaintainSharedQueue(now);
  next = std::min(next, sends_->device_memory().Maintain(now, has_endpoints()));
  if (!ending_.empty()) next = std::min(next, ending_.front()->deadline_);
  if (!starved_.empty()) next = std::min(next, retry_at_);
  return next;
}

}  // namespace neap::transports::verbs
