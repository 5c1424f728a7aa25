#include "api/progress_thread.h"

#include <poll.h>
#include <pthread.h>

#include <chrono>
#include <csignal>
#include <string>

#include "api/node.h"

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

// False if `deadline`, on the node's clock, came first.
bool SleepOn(std::condition_variable& condition, ProgressThread::Lock& lock, core::Time deadline) {
  if (deadline == core::kNever) {
    condition.wait(lock);
    return true;
  }
  return condition.wait_until(lock, deadline) == std::cv_status::no_timeout;
}

}  // namespace

bool ProgressThread::Start() {
  const int fd = node_.Fd();
  if (fd < 0) return false;
  // The thread inherits this mask, and so takes none of the application's signals.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  bool started = true;
  try {
    const Lock lock = TakeLock();
    thread_ = std::thread([this, fd] { Run(fd); });
    node_.engine().ExpectOtherThreads();
  } catch (const std::exception&) {
    started = false;
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return started;
}

ProgressThread::~ProgressThread() {
  if (!thread_.joinable()) return;
  Lock lock = TakeLock();
  Stop(NEAP_CLOSED);
  node_.Wake();
  lock.unlock();
  thread_.join();
  while (!inboxes_.empty()) OnUnbind(inboxes_.begin()->first);
}

void ProgressThread::Run(int fd) {
  pthread_setname_np(pthread_self(), "neap");
  Lock lock = TakeLock();
  while (stopped_ == NEAP_OK) {
    try {
      for (const neap_event& event : node_.Poll({})) Sort(event);
    } catch (const std::exception&) {
      Stop(NEAP_NO_MEMORY);  // Going on would hide that events were lost.
    }
    if (stopped_ != NEAP_OK) break;
    lock.unlock();
    pollfd entry{fd, POLLIN, 0};
    poll(&entry, 1, -1);
    lock.lock();
  }
}

void ProgressThread::Stop(neap_status cause) {
  if (stopped_ == NEAP_OK) stopped_ = cause;
  room_.notify_all();
  for (const auto& [port, inbox] : inboxes_) inbox->filled.notify_all();
}

void ProgressThread::Sort(const neap_event& event) {
  if (event.type == NEAP_EVENT_CLOSED) return Stop(NEAP_CLOSED);
  if (event.type == NEAP_EVENT_WRITABLE || event.type == NEAP_EVENT_PEER_DOWN) room_.notify_all();
  const uint16_t port = event.port != NEAP_PING_PORT ? event.port : peer_port_;
  if (!node_.engine().IsBound(port)) return;

  std::shared_ptr<Inbox>& inbox = inboxes_[port];
  if (!inbox) inbox = std::make_shared<Inbox>();
  if (event.type == NEAP_EVENT_WRITABLE &&
      !inbox->writable.emplace(event.peer, event.remote_port).second) {
    return;
  }
  if (event.type == NEAP_EVENT_PEER_MOVED && peers_paused_ && ReplaceUnreadMove(event)) return;
  if (event.type == NEAP_EVENT_MESSAGE) {
    const neap_event* kept = nullptr;
    NEAP_ASSERT(node_.engine().Keep(&event, kept) == NEAP_OK);  // It has memory of its own.
    inbox->events.push_back(kept);
  } else {
    auto* notice = new Notice(event);
    inbox->events.push_back(notice);
    if (event.type == NEAP_EVENT_PEER_MOVED) unread_moves_[event.peer] = notice;
    node_.memory().budget().Charge(node_.memory().send_account(), CostOf(event));
  }
  if (IsAboutPeer(event)) {
    peer_event_bytes_ += CostOf(event);
    RegulatePeers();
  }
  inbox->filled.notify_one();
}

// Peers that are in already can go on moving, so only the latest move of each is kept.
bool ProgressThread::ReplaceUnreadMove(const neap_event& move) {
  const auto unread = unread_moves_.find(move.peer);
  if (unread == unread_moves_.end()) return false;
  auto& notice = static_cast<Notice&>(*unread->second);
  core::Memory& memory = node_.memory();
  memory.budget().Refund(memory.send_account(), CostOf(notice));
  memory.budget().Charge(memory.send_account(), CostOf(move));
  peer_event_bytes_ += CostOf(move) - CostOf(notice);
  notice.TakeDetails(move);
  return true;
}

// Stopping the application's sends does not stop these events, since other nodes cause them.
void ProgressThread::RegulatePeers() {
  const size_t limit = node_.memory().budget().limit() / kPeerEventDivisor;
  const bool paused = peer_event_bytes_ > (peers_paused_ ? limit / 2 : limit);
  if (paused == peers_paused_ || stopped_ != NEAP_OK) return;
  peers_paused_ = paused;
  node_.engine().PauseAdmission(paused);
  if (paused) {
    node_.logger().Warn(
        "refusing new peers: too many events about peers are unread; receive from port " +
        std::to_string(peer_port_));
  } else {
    node_.logger().Info("taking new peers again");
  }
}

const neap_event* ProgressThread::Pop(Inbox& inbox) {
  const neap_event* event = inbox.events.front();
  inbox.events.pop_front();
  if (event->type == NEAP_EVENT_MESSAGE) return event;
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
  for (bool expired = timeout == core::Duration::zero();;) {
    if (port != NEAP_PING_PORT && !node_.engine().IsBound(port)) return NEAP_NOT_BOUND;
    std::shared_ptr<Inbox>& slot = inboxes_[port];
    if (!slot) slot = std::make_shared<Inbox>();
    const std::shared_ptr<Inbox> inbox = slot;
    if (!inbox->events.empty()) {
      event = Pop(*inbox);
      return NEAP_OK;
    }
    if (stopped_ != NEAP_OK) return stopped_;
    if (expired) return NEAP_NO_EVENT;
    expired = !SleepOn(inbox->filled, lock, deadline);
  }
}

bool ProgressThread::AwaitRoom(Lock& lock, core::Time deadline) {
  return stopped_ == NEAP_OK && SleepOn(room_, lock, deadline);
}

void ProgressThread::OnUnbind(uint16_t port) {
  const auto entry = inboxes_.extract(port);
  if (!entry || !entry.mapped()) return;
  Inbox& inbox = *entry.mapped();
  while (!inbox.events.empty()) Release(Pop(inbox));
  inbox.filled.notify_all();
}

void ProgressThread::Release(const neap_event* event) {
  if (event->type == NEAP_EVENT_MESSAGE) {
    core::Memory::Release(static_cast<core::Body*>(event->internal));
  } else {
    delete static_cast<const Notice*>(event);
  }
}

}  // namespace neap::api
