#include "bindings/libfabric/waiter.h"

#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <system_error>
#include <utility>

#include "bindings/libfabric/boundary.h"

namespace neap::fabric {
namespace {

// With more ranks than cores, the one that is waited for may need this core.
constexpr unsigned kPollsBetweenYields = 64;

int Checked(int result) {
  if (result < 0)
    throw std::system_error(errno, std::system_category(), "cannot make a descriptor to wait on");
  return result;
}

void Yield(Lock& lock) {
  lock.unlock();
  sched_yield();
  lock.lock();
}

}  // namespace

int Waiter::Check(fi_wait_obj kind) {
  if (kind == FI_WAIT_NONE || kind == FI_WAIT_UNSPEC || kind == FI_WAIT_FD || kind == FI_WAIT_YIELD)
    return 0;
  return Refuse(FI_ENOSYS, "there is no such wait object; use FI_WAIT_FD or FI_WAIT_UNSPEC");
}

Waiter::~Waiter() {
  if (epoll_ >= 0) close(epoll_);
  if (signal_ >= 0) close(signal_);
}

void Waiter::Add(Source& source) {
  if (std::ranges::count(sources_, &source) != 0) return;
  if (signal_ >= 0) Watch(source.Descriptor());
  sources_.push_back(&source);
}

void Waiter::Remove(Source& source) {
  if (std::erase(sources_, &source) != 0 && signal_ >= 0)
    epoll_ctl(epoll_, EPOLL_CTL_DEL, source.Descriptor(), nullptr);
}

void Waiter::Progress(Lock& lock) {
  ++idle_polls_;
  for (Source* source : sources_) {
    if (source->Progress()) idle_polls_ = 0;
  }
  if (idle_polls_ < kPollsBetweenYields) return;
  idle_polls_ = 0;
  Yield(lock);
}

int Waiter::Control(int command, void* argument) {
  if (command != FI_GETWAIT && command != FI_GETWAITOBJ) return -FI_ENOSYS;
  if (argument == nullptr) return -FI_EINVAL;
  if (command == FI_GETWAITOBJ) {
    *static_cast<fi_wait_obj*>(argument) = kind_ == FI_WAIT_UNSPEC ? FI_WAIT_FD : kind_;
    return 0;
  }
  if (kind_ == FI_WAIT_NONE || kind_ == FI_WAIT_YIELD) return -FI_ENODATA;
  Open();
  *static_cast<int*>(argument) = epoll_;
  return 0;
}

// After a failure it can be tried again.
void Waiter::Open() {
  if (signal_ >= 0) return;
  if (epoll_ < 0) epoll_ = Checked(epoll_create1(EPOLL_CLOEXEC));
  for (Source* source : sources_) Watch(source->Descriptor());
  signal_ = Checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  Watch(signal_);
}

void Waiter::Watch(int descriptor) const {
  epoll_event event{.events = EPOLLIN};
  if (epoll_ctl(epoll_, EPOLL_CTL_ADD, descriptor, &event) != 0 && errno != EEXIST) Checked(-1);
}

void Waiter::Signal() {
  ++raises_;
  unwoken_ = asleep_;
  if (!std::exchange(raised_, true)) eventfd_write(signal_, 1);
}

void Waiter::Clear() {
  if (unwoken_ != 0) return;
  eventfd_t count = 0;
  eventfd_read(signal_, &count);
  raised_ = false;
}

bool Waiter::Sleep(Lock& lock, Clock::time_point deadline) {
  if (kind_ == FI_WAIT_YIELD) {
    Yield(lock);
    return true;
  }
  Open();
  Lower();
  const int64_t left =
      std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  const uint64_t raises = raises_;
  pollfd entry{epoll_, POLLIN, 0};
  ++asleep_;
  lock.unlock();
  const int result = poll(&entry, 1, static_cast<int>(std::clamp<int64_t>(left, 0, INT_MAX)));
  lock.lock();
  --asleep_;
  if (raises != raises_) --unwoken_;
  return result >= 0;
}

}  // namespace neap::fabric
