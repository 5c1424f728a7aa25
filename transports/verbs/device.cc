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

absl::Status Unusable(const std::string& name, const std::string& problem) {
  return core::Fail(NEAP_NO_DEVICE, "the RDMA device " + name + " " + problem +
                                        "; use an InfiniBand or RoCE device, or allow tcp");
}

}  // namespace

absl::Status Device::CheckType(ibv_device* device) {
  if (device->transport_type == IBV_TRANSPORT_IB) return absl::OkStatus();
  // On iWARP, a SEND that finds no receive ends the connection instead of waiting.
  return Unusable(ibv_get_device_name(device), device->transport_type == IBV_TRANSPORT_IWARP
                                                   ? "is iWARP, which Neap does not support"
                                                   : "has no reliable connections");
}

Device::Device(const Environment& environment)
    : environment_(environment),
      domain_(environment.memory.records()),
      pinned_(environment, domain_) {}

absl::StatusOr<std::unique_ptr<Device>> Device::Open(const Environment& environment,
                                                     ibv_device* device) {
  if (absl::Status status = CheckType(device); !status.ok()) return status;
  std::unique_ptr<Device> opened(new Device(environment));
  absl::Status status = opened->domain_.Open(device);
  if (status.ok()) status = opened->pinned_.Open();
  if (status.ok()) status = opened->OpenQueues();
  if (!status.ok()) return status;
  environment.registry.Add(opened->domain_.for_memory());
  return opened;
}

absl::Status Device::OpenQueues() {
  const ibv_device_attr& limits = domain_.limits();
  // Everything may complete at once, and a completion queue that overflows is dead.
  constexpr int kSendEntries = SendPool::kSlots + Recaller::kBatchSize;
  const int max_depth = std::min({static_cast<int>(environment_.options.max_receives),
                                  limits.max_srq_wr, limits.max_cqe - kSendEntries});
  if (limits.max_srq == 0 || max_depth < 4) {
    return Unusable(domain_.name(), "has no shared receive queues");
  }
  if (std::min(limits.max_sge, limits.max_srq_sge) < 2) {
    return Unusable(domain_.name(), "cannot keep a header apart from its payload");
  }

  channel_.reset(ibv_create_comp_channel(domain_.context()));
  if (!channel_) return Failure("create a completion channel on " + domain_.name(), errno);
  cq_.reset(domain_.NewCompletionQueue(kSendEntries + max_depth, channel_.get()));
  if (!cq_) return PinFailure("create a completion queue on " + domain_.name(), errno);

  receives_.emplace(environment_, domain_, pinned_);
  if (absl::Status status = receives_->Open(cq(), max_depth); !status.ok()) return status;
  const auto pages =
      std::min<uint32_t>({static_cast<uint32_t>(limits.max_sge - 1), kMaxFramePages,
                          static_cast<uint32_t>(receives_->fragment_size() / kPageSize)});
  frame_size_ = pages * kPageSize;
  sends_.emplace(environment_, domain_, pinned_, pages + 1);
  if (absl::Status status = sends_->Open(); !status.ok()) return status;
  pinned_.EndReserve();
  arrivals_.reserve(max_depth);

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
  if (port == down_port_ && now < down_until_) return true;
  ibv_port_attr attributes{};
  if (ibv_query_port(domain_.context(), port, &attributes) != 0 ||
      attributes.state == IBV_PORT_ACTIVE) {
    return false;
  }
  down_port_ = port;
  down_until_ = now + kGrace;
  return true;
}

void Device::Destroy(Endpoint& endpoint) {
  endpoint.Kill();
  const uint32_t number = endpoint.qp_->qp_num;
  // Some providers erase a queue pair's completions with it, and others add to them until then.
  Reap();
  endpoint.qp_.reset();
  Reap();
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
    case Work::kReceive:
      if (endpoint == nullptr || !endpoint->OnReceived(completion.status)) {
        return receives_->Discard(slot);
      }
      return OnArrival(*endpoint, completion, now);
    case Work::kSend:
      if (endpoint != nullptr) endpoint->OnSent(sends_->at(slot), completion.status);
      return WakeStarved();
    case Work::kRecall:
      return receives_->OnRecall(completion);
  }
}

void Device::OnArrival(Endpoint& endpoint, const ibv_wc& completion, Time now) {
  Arrival arrival{&endpoint, SlotOf(completion.wr_id), completion.byte_len};
  receives_->Complete(arrival.slot, arrival.size);
  if ((completion.wc_flags & IBV_WC_WITH_IMM) != 0) {
    const WindowUpdate update = WindowUpdate::Decode(completion.imm_data);
    endpoint.OnUpdate(update, now);
    arrival.asks = update.asks;
  }
  if (arrival.asks) {
    shares_.Count(endpoint.mark_);
    // Senders that keep to their windows make no burst that would deepen the queue.
    const uint32_t busy = shares_.busy();
    if (busy > 1) receives_->Expect(busy * environment_.options.sends_in_flight * 4 / 3);
  }
  arrivals_.push_back(arrival);
}

void Device::Refill() {
  if (!failed_ && !receives_->Refill()) Fail("takes no more receives");
}

void Device::Recycle() {
  if (delivered_ == 0) return Answer();
  for (const Arrival& arrival : std::span(arrivals_).first(delivered_)) {
    receives_->Release(arrival.slot);
  }
  arrivals_.erase(arrivals_.begin(), arrivals_.begin() + static_cast<ptrdiff_t>(delivered_));
  delivered_ = 0;
  Refill();
  Answer();
}

void Device::Progress() {
  if (Reap()) Refill();
  while (delivered_ < arrivals_.size() && !resting_) {
    const Arrival arrival = arrivals_[delivered_];
    if (arrival.endpoint != nullptr && !arrival.endpoint->CanReceive()) {
      overflowed_ = true;
      break;
    }
    ++delivered_;
    if (arrival.endpoint != nullptr) {
      arrival.endpoint->Deliver(receives_->segments(arrival.slot), arrival.size, arrival.asks);
    }
  }
  while (Endpoint* endpoint = ready_.PopFront()) endpoint->Notify();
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
  const bool holding = delivered_ != 0 && (receives_->low() || !owing_.empty());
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
      receives_->OnLimit();
      return Refill();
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

Time Device::Maintain(Time now) {
  if (failed_) return kNever;
  while (!ending_.empty() && ending_.front()->deadline_ <= now) {
    Endpoint& endpoint = *ending_.front();
    if (endpoint.state_ == Endpoint::State::kLingering) {
      endpoint.Kill();
    } else if (!endpoint.HangUp() || endpoint.link_ != nullptr) {
      Retire(endpoint);  // With a link, its last frames are still to be delivered.
    } else {
      Destroy(endpoint);
    }
  }
  if (now >= retry_at_) WakeStarved();
  Refill();

  Time next = std::min(receives_->Maintain(now), sends_->device_memory().Maintain(now));
  if (!ending_.empty()) next = std::min(next, ending_.front()->deadline_);
  if (!starved_.empty()) next = std::min(next, retry_at_);
  return next;
}

}  // namespace neap::transports::verbs
