#include "api/progress_thread.h"

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <string>

#include "absl/cleanup/cleanup.h"
#include "api/node.h"
#include "api/quiet_thread.h"
#include "core/base/try_heap.h"

namespace neap::api {
namespace {

// Any event but a message, with its own copy of the details.
struct Notice : neap_event {
  explicit Notice(const neap_event& event) : neap_event(event) { TakeDetails(event); }
  void TakeDetails(const neap_event& event) {
    if (event.header_size == 0) return;
    header = details.assign(static_cast<const char*>(event.header), event.header_size).c_str();
    header_size = event.header_size;
  }
  std::string details;
};

// An unread notice counts against sending, so an application that never reads them is stopped.
size_t CostOf(const neap_event& notice) { return sizeof(Notice) + 32 + notice.header_size; }

bool IsAboutPeer(const neap_event& event) {
  return event.type == NEAP_EVENT_PEER_UP || event.type == NEAP_EVENT_PEER_MOVED ||
         event.type == NEAP_EVENT_PEER_DOWN;
}

// Unread events about peers may take one part in this many of the budget.
constexpr size_t kPeerEventDivisor = 16;

constexpr core::Duration kRetryTime = 2 * core::kMillisecond;
// As long as an ack may wait for a reply to ride on.
constexpr core::Duration kStandByTime = core::kMillisecond;
// Beyond either of these, the node is better polled all the time.
constexpr size_t kFewEvents = 4;
constexpr size_t kFewQueuedBytes = 256 * core::kKiB;

// False if `deadline`, on the node's clock, came first.
bool SleepOn(std::condition_variable& condition, ProgressThread::Lock& lock, core::Time deadline) {
  if (deadline == core::kNever) {
    condition.wait(lock);
    return true;
  }
  return condition.wait_until(lock, deadline) == std::cv_status::no_timeout;
}

}  // namespace

neap_status ProgressThread::Start() {
  fd_ = node_.Fd();
  if (fd_ < 0) return NEAP_SYSTEM_ERROR;
  try {
    const Lock lock = TakeLock();
    thread_ = StartQuietThread("neap", [this] { Run(); });
    node_.engine().ExpectOtherThreads();
  } catch (const std::bad_alloc&) {
    return NEAP_NO_MEMORY;
  } catch (const std::exception&) {
    return NEAP_SYSTEM_ERROR;
  }
  return NEAP_OK;
}

ProgressThread::~ProgressThread() {
  if (!thread_.joinable()) return;
  Lock lock = TakeLock();
  Stop(NEAP_CLOSED);
  node_.Wake();
  lock.unlock();
  thread_.join();
  while (!inboxes_.empty()) OnUnbind(static_cast<uint16_t>(inboxes_.begin()->first));
}

void ProgressThread::Run() {
  Lock lock = TakeLock();
  while (MakePass()) {
    if (woke_follower_ && followers_ == 1 && IsLightlyLoaded()) {
      StandBy(lock);
    } else {
      AwaitWork(lock, core::kNever);
    }
  }
}

// False once the node has stopped.
bool ProgressThread::MakePass() {
  if (stopped_ != NEAP_OK) return false;
  woke_follower_ = flushed_ = false;
  try {
    if (unsorted_.empty()) {
      node_.Unwatch();
      unsorted_ = node_.Poll({});
      batch_size_ = unsorted_.size();
      dropped_.reset();
    }
  } catch (const std::exception&) {
    Stop(NEAP_INTERNAL);  // Going on would hide that events were lost.
  }
  SortBatch();
  return stopped_ == NEAP_OK;
}

void ProgressThread::AwaitWork(Lock& lock, core::Time deadline) {
  const core::Time now = node_.memory().clock().Now();
  // Nothing announces that the heap has room again, and another pass would end the batch.
  if (!unsorted_.empty()) {
    deadline = std::min(deadline, now + kRetryTime);
  } else if (!node_.TryRest()) {
    deadline = now;  // Other threads still get a chance at the lock.
  }
  pollfd entry{unsorted_.empty() ? fd_ : -1, POLLIN, 0};
  const timespec limit = transports::ToTimespec(std::max(deadline, now) - now);
  lock.unlock();
  ppoll(&entry, 1, deadline == core::kNever ? nullptr : &limit, nullptr);
  lock.lock();
}

bool ProgressThread::IsLightlyLoaded() const {
  return unsorted_.empty() && batch_size_ <= kFewEvents &&
         node_.engine().HasLittleToSend(kFewQueuedBytes);
}

void ProgressThread::StandBy(Lock& lock) {
  standing_by_ = polled_ = true;
  while (leader_ || (standing_by_ && polled_)) {
    dozing_ = !std::exchange(polled_, false);
    if (dozing_) {
      recalled_.wait(lock);
      polled_ = true;
    } else {
      recalled_.wait_for(lock, kStandByTime);
    }
  }
  standing_by_ = dozing_ = false;
}

// A leader does all that this thread would, so the call waits until that one leaves.
void ProgressThread::Recall() {
  if (!leader_ && std::exchange(standing_by_, false)) recalled_.notify_one();
}

bool ProgressThread::LeavesFlushToCaller() {
  if (!standing_by_ || leader_) return false;
  // Only the first is a reply or a request. Any more are a stream, which has to be batched.
  if (!std::exchange(flushed_, true) && IsLightlyLoaded()) return true;
  Recall();
  return false;
}

// Polls on the caller's thread, until there is something to return.
void ProgressThread::PollFor(Lock& lock, InboxKey key, const Inbox& inbox, core::Time deadline) {
  leader_ = true;
  const auto bound = [&] {
    const auto found = inboxes_.find(key);
    return found != inboxes_.end() && found->second.get() == &inbox;
  };
  // The answer to what this thread has just sent is seldom there yet.
  if (unsorted_.empty() && node_.memory().clock().Now() < deadline && node_.TryRest())
    AwaitWork(lock, deadline);
  for (;;) {
    polled_ = true;
    if (!MakePass() || !inbox.events.empty() || !bound() ||
        node_.memory().clock().Now() >= deadline)
      break;
    AwaitWork(lock, deadline);
  }
  leader_ = false;
  if (followers_ != 0 || stopped_ != NEAP_OK || !IsLightlyLoaded()) {
    Recall();
  } else if (std::exchange(dozing_, false)) {
    recalled_.notify_one();
  }
}

bool ProgressThread::Follow(std::condition_variable& condition, Lock& lock, core::Time deadline) {
  Recall();
  ++followers_;
  const bool woken = SleepOn(condition, lock, deadline);
  --followers_;
  return woken;
}

void ProgressThread::Stop(neap_status cause) {
  if (stopped_ == NEAP_OK) stopped_ = cause;
  Recall();
  room_.notify_all();
  for (const auto& [port, inbox] : inboxes_) inbox->filled.notify_all();
}

// It stops where the heap runs out.
void ProgressThread::SortBatch() {
  for (; !unsorted_.empty(); unsorted_ = unsorted_.subspan(1)) {
    if (dropped_[unsorted_.size() - 1]) continue;
    if (!core::TryHeap([&] { Sort(unsorted_.front()); })) return;
  }
}

const std::shared_ptr<ProgressThread::Inbox>& ProgressThread::InboxOf(InboxKey key) {
  const auto found = inboxes_.find(key);
  return found != inboxes_.end() ? found->second
                                 : inboxes_.emplace(key, std::make_shared<Inbox>()).first->second;
}

// If it throws, it can be called again for the same event.
void ProgressThread::Sort(const neap_event& event) {
  if (event.type == NEAP_EVENT_CLOSED) return Stop(NEAP_CLOSED);
  if (event.type == NEAP_EVENT_WRITABLE || event.type == NEAP_EVENT_PEER_DOWN) room_.notify_all();
  const InboxKey key = KeyOf(event);
  if (key <= UINT16_MAX && !node_.engine().IsBound(key)) return;

  Inbox& inbox = *InboxOf(key);
  if (event.type == NEAP_EVENT_WRITABLE && inbox.writable.contains({event.peer, event.remote_port}))
    return;
  if (event.type == NEAP_EVENT_PEER_MOVED && peers_paused_ && ReplaceUnreadMove(event)) return;
  if (core::CameAsMessage(event)) {
    const neap_event*& kept = inbox.events.emplace_back();
    absl::Cleanup undo = [&] { inbox.events.pop_back(); };
    // It has memory of its own.
    NEAP_ASSERT(node_.AtTop([&](auto& top) { return top.Keep(&event, kept); }) == NEAP_OK);
    std::move(undo).Cancel();
  } else {
    AddNotice(inbox, event);
  }
  if (IsAboutPeer(event)) {
    peer_event_bytes_ += CostOf(event);
    RegulatePeers();
  }
  woke_follower_ |= inbox.waiting != 0;
  inbox.filled.notify_one();
}

void ProgressThread::AddNotice(Inbox& inbox, const neap_event& event) {
  auto notice = std::make_unique<Notice>(event);
  const neap_event*& place = inbox.events.emplace_back();
  absl::Cleanup undo = [&] { inbox.events.pop_back(); };
  if (event.type == NEAP_EVENT_WRITABLE) inbox.writable.emplace(event.peer, event.remote_port);
  if (event.type == NEAP_EVENT_PEER_MOVED) unread_moves_[event.peer] = notice.get();
  std::move(undo).Cancel();
  place = notice.release();
  node_.memory().budget().Charge(node_.memory().send_account(), CostOf(event));
}

// Peers that are in already can go on moving, so only the latest move of each is kept.
bool ProgressThread::ReplaceUnreadMove(const neap_event& move) {
  const auto unread = unread_moves_.find(move.peer);
  if (unread == unread_moves_.end()) return false;
  auto& notice = static_cast<Notice&>(*unread->second);
  const size_t before = CostOf(notice);
  notice.TakeDetails(move);
  core::Memory& memory = node_.memory();
  memory.budget().Refund(memory.send_account(), before);
  memory.budget().Charge(memory.send_account(), CostOf(move));
  peer_event_bytes_ += CostOf(move) - before;
  return true;
}

// Stopping the application's sends does not stop these events, since other nodes cause them.
void ProgressThread::RegulatePeers() {
  const size_t limit = node_.memory().budget().limit() / kPeerEventDivisor;
  const bool paused = peer_event_bytes_ > (peers_paused_ ? limit / 2 : limit);
  if (paused == peers_paused_ || stopped_ != NEAP_OK) return;
  peers_paused_ = paused;
  node_.engine().PauseAdmission(paused);
  core::TryHeap([&] {
    if (paused) {
      node_.logger().Warn(
          "refusing new peers: too many events about peers are unread; receive from port " +
          std::to_string(peer_port_));
    } else {
      node_.logger().Info("taking new peers again");
    }
  });
}

const neap_event* ProgressThread::Pop(Inbox& inbox) {
  const neap_event* event = inbox.events.front();
  inbox.events.pop_front();
  if (core::CameAsMessage(*event)) return event;
  if (event->type == NEAP_EVENT_WRITABLE) inbox.writable.erase({event->peer, event->remote_port});
  node_.memory().budget().Refund(node_.memory().send_account(), CostOf(*event));
  if (IsAboutPeer(*event)) {
    const auto move = unread_moves_.find(event->peer);
    if (move != unread_moves_.end() && move->second == event) unread_moves_.erase(move);
    peer_event_bytes_ -= CostOf(*event);
    RegulatePeers();
  }
  if (node_.engine().has_budget_waiters()) node_.Wake();
  return event;
}

neap_status ProgressThread::Receive(Lock& lock, uint16_t port, core::Duration timeout,
                                    const neap_event*& event) {
  const core::Time deadline = core::After(node_.memory().clock().Now(), timeout);
  for (bool expired = false;;) {
    if (port != NEAP_PING_PORT && !node_.engine().IsBound(port)) return NEAP_NOT_BOUND;
    const std::shared_ptr<Inbox> inbox = InboxOf(port);
    if (!inbox->events.empty()) {
      event = Pop(*inbox);
      return NEAP_OK;
    }
    if (stopped_ != NEAP_OK) return stopped_;
    if (expired) return NEAP_NO_EVENT;
    if (timeout == core::Duration::zero() && (!standing_by_ || leader_)) return NEAP_NO_EVENT;
    expired = !Await(lock, port, *inbox, deadline);
  }
}

// False at the deadline. It may return before there is an event.
bool ProgressThread::Await(Lock& lock, InboxKey key, Inbox& inbox, core::Time deadline) {
  if (standing_by_ && !leader_) {
    PollFor(lock, key, inbox, deadline);
    return node_.memory().clock().Now() < deadline;
  }
  ++inbox.waiting;
  const bool woken = Follow(inbox.filled, lock, deadline);
  --inbox.waiting;
  return woken;
}

neap_status ProgressThread::Call(Lock& lock, core::Time deadline,
                                 absl::FunctionRef<neap_status(uint64_t)> start,
                                 const neap_event*& reply) {
  if (stopped_ != NEAP_OK) return stopped_;
  const InboxKey key = ++last_call_;
  Inbox& inbox = *InboxOf(key);
  const absl::Cleanup forget = [&] { inboxes_.erase(key); };
  neap_status status = start(key);
  while (status == NEAP_NO_MEMORY && calls_under_way_ != 0 && AwaitRoom(lock, deadline))
    status = stopped_ == NEAP_OK ? start(key) : stopped_;
  if (status != NEAP_OK) return status;
  ++calls_under_way_;
  const absl::Cleanup make_way = [&] {
    --calls_under_way_;
    room_.notify_all();
  };
  while (inbox.events.empty() && stopped_ == NEAP_OK) Await(lock, key, inbox, core::kNever);
  if (inbox.events.empty()) return stopped_;
  reply = Pop(inbox);
  return NEAP_OK;
}

bool ProgressThread::AwaitRoom(Lock& lock, core::Time deadline) {
  return stopped_ == NEAP_OK && Follow(room_, lock, deadline);
}

void ProgressThread::OnUnbind(uint16_t port) {
  for (size_t index = 0; index < unsorted_.size() && port != NEAP_PING_PORT; ++index) {
    const neap_event& event = unsorted_[index];
    if (KeyOf(event) == port && event.type != NEAP_EVENT_CLOSED)
      dropped_.set(unsorted_.size() - 1 - index);
  }
  const auto entry = inboxes_.extract(port);
  if (!entry) return;
  Inbox& inbox = *entry.mapped();
  while (!inbox.events.empty()) Release(Pop(inbox));
  inbox.filled.notify_all();
  if (leader_) node_.Wake();
}

void ProgressThread::Release(const neap_event* event) {
  if (core::CameAsMessage(*event)) {
    // A kept message lies in its body. Any other is the batch's, and there is nothing to release.
    const auto body = reinterpret_cast<uintptr_t>(event->internal);
    if (reinterpret_cast<uintptr_t>(event) - body >= sizeof(core::Body)) return;
    core::calls::Calls::Release(*event);
  } else {
    delete static_cast<const Notice*>(event);
  }
}

}  // namespace neap::api
