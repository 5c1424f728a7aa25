#include "transports/event_loop.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <ctime>
#include <span>

#include "core/base/try_heap.h"

namespace neap::transports {
namespace {

using core::Duration;
using core::kNever;
using core::Time;

// Each signal of the loop's own descriptors is reported once, so they need not be read.
constexpr uint32_t kOnce = EPOLLIN | EPOLLET;

// The loop's own descriptors are told from watchers by pointing at the member that holds them.
bool Watch(int epoll, int operation, int fd, uint32_t events, void* target) {
  epoll_event event{.events = events, .data = {.ptr = target}};
  return epoll_ctl(epoll, operation, fd, &event) == 0;
}

}  // namespace

timespec ToTimespec(Duration time) {
  return {time / core::kSecond, (time % core::kSecond).count()};
}

Time SystemClock::Now() const {
  timespec now;  // NOLINT(*-member-init)
  clock_gettime(CLOCK_MONOTONIC, &now);
  return Time(now.tv_sec * core::kSecond + Duration(now.tv_nsec));
}

absl::StatusOr<std::unique_ptr<EventLoop>> EventLoop::Create() {
  std::unique_ptr<EventLoop> loop(new EventLoop);
  loop->epoll_ = Descriptor(epoll_create1(EPOLL_CLOEXEC));
  if (!loop->epoll_.valid()) return SystemError("create an epoll set", errno);
  loop->wake_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!loop->wake_.valid() ||
      !Watch(loop->fd(), EPOLL_CTL_ADD, loop->wake_.get(), kOnce, &loop->wake_)) {
    return SystemError("create an eventfd", errno);
  }
  return loop;
}

absl::Status EventLoop::Add(int fd, uint32_t events, Watcher& watcher) {
  if (!Watch(epoll_.get(), EPOLL_CTL_ADD, fd, events, &watcher)) {
    return SystemError("watch a descriptor", errno);
  }
  watcher.watched_ = InheritedFd(fd);
  watcher.place_ = &watchers_;
  watcher.next_ = watchers_.load();
  if (Watcher* next = watcher.next_) next->place_ = &watcher.next_;
  watchers_ = &watcher;
  return absl::OkStatus();
}

void EventLoop::Modify(int fd, uint32_t events, Watcher& watcher) {
  NEAP_ASSERT(Watch(epoll_.get(), EPOLL_CTL_MOD, fd, events, &watcher));
}

void EventLoop::Remove(int fd, Watcher& watcher) {
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
  for (epoll_event& event : std::span(ready_).first(ready_count_)) {
    if (event.data.ptr == &watcher) event.data.ptr = nullptr;
  }
  if (watcher.place_ == nullptr) return;  // Adding it has failed.
  Watcher* next = watcher.next_;
  if (next != nullptr) next->place_ = watcher.place_;
  *std::exchange(watcher.place_, nullptr) = next;
}

void EventLoop::CloseInherited() {
  for (Watcher* watcher = watchers_; watcher != nullptr; watcher = watcher->next_) {
    watcher->watched_.CloseInChild();
  }
}

bool EventLoop::Wait(Duration timeout, bool all) {
  const int capacity = static_cast<int>(all ? ready_.size() : ready_.size() / 8);
  const bool timed = timeout != Duration::zero() && timeout != core::kForever;
  int count = 0;
  if (timed && has_fine_wait_) {
    const timespec limit = ToTimespec(timeout);
    count = epoll_pwait2(fd(), ready_.data(), capacity, &limit, nullptr);
    // Kernels before 5.11, and some sandboxes, only wait for whole milliseconds.
    has_fine_wait_ = count >= 0 || errno == EINTR;
  }
  if (!timed || !has_fine_wait_) {
    const int64_t millis =
        timed ? std::chrono::ceil<std::chrono::milliseconds>(timeout).count() : 0;
    count = epoll_wait(
        fd(), ready_.data(), capacity,
        timeout == core::kForever ? -1 : static_cast<int>(std::min<int64_t>(millis, INT_MAX)));
  }
  ready_count_ = std::max(count, 0);
  found_input_ = count < 0 || count == capacity;
  for (epoll_event& event : std::span(ready_).first(ready_count_)) {
    if (event.data.ptr == &alarm_) alarm_time_ = kNever;
    if (event.data.ptr == &wake_ || event.data.ptr == &alarm_) event.data.ptr = nullptr;
    found_input_ |= event.data.ptr != nullptr;
  }
  return count < 0;
}

void EventLoop::Dispatch() {
  for (const epoll_event& event : std::span(ready_).first(ready_count_)) {
    // What a watcher leaves unread when the heap runs out is reported again.
    if (auto* watcher = static_cast<Watcher*>(event.data.ptr))
      core::TryHeap([&] { watcher->OnReady(event.events); });
  }
  ready_count_ = 0;
}

void EventLoop::Wake() {
  const int saved = errno;
  eventfd_write(wake_.get(), 1);
  errno = saved;
}

void EventLoop::ClearWake() {
  eventfd_t count = 0;
  eventfd_read(wake_.get(), &count);
}

void EventLoop::RenewEdge() {
  // Whatever comes after a Wait() that found nothing makes an edge of its own.
  pollfd entry{fd(), POLLIN, 0};
  if (std::exchange(found_input_, false) && poll(&entry, 1, 0) != 0) Wake();
}

absl::Status EventLoop::SetAlarm(Time when) {
  if (!alarm_.valid()) {
    Descriptor alarm(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    if (!alarm.valid() || !Watch(fd(), EPOLL_CTL_ADD, alarm.get(), kOnce, &alarm_)) {
      return SystemError("create a timer", errno);
    }
    alarm_ = std::move(alarm);
  }
  if (when == std::exchange(alarm_time_, when)) return absl::OkStatus();
  // A time of zero would disarm it.
  itimerspec setting{};
  if (when != kNever) setting.it_value = ToTimespec(std::max(when.time_since_epoch(), Duration(1)));
  timerfd_settime(alarm_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
  return absl::OkStatus();
}

}  // namespace neap::transports
