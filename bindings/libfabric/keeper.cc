#include "bindings/libfabric/keeper.h"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <system_error>
#include <utility>

#include "bindings/libfabric/boundary.h"

namespace neap::fabric {
namespace {

// A nap is an eighth of the time for which nothing has happened, so it adds little to any wait.
constexpr Clock::duration kShortestNap = std::chrono::milliseconds(2);
constexpr Clock::duration kLongestNap = std::chrono::milliseconds(50);

// A poll may have done only part of the work, and there is no descriptor to say so.
constexpr int kPollsInARow = 8;

constexpr unsigned kTriesBeforeWaiting = 16;

}  // namespace

Keeper::Keeper(std::mutex& mutex, bool eager)
    : mutex_(mutex), eager_(eager), stop_(eventfd(0, EFD_CLOEXEC)) {
  if (stop_ < 0) throw std::system_error(errno, std::system_category(), "cannot make an eventfd");
  // The thread inherits this mask, so the application's signals never go to it.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  try {
    thread_ = std::thread([this] { Run(); });
  } catch (...) {
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    close(stop_);
    throw;
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

Keeper::~Keeper() {
  eventfd_write(stop_, 1);
  thread_.join();
  close(stop_);
}

void Keeper::Add(Ward& ward) { wards_.push_back(&ward); }

void Keeper::Remove(Ward& ward) { std::erase(wards_, &ward); }

void Keeper::Run() noexcept {
  pthread_setname_np(pthread_self(), "neap-keeper");
  Clock::time_point last_busy = Clock::now();
  for (bool stopped = false; !stopped;) {
    Guard([&] {
      std::vector<int> descriptors;
      if (Tend(descriptors)) last_busy = Clock::now();
      stopped = !Sleep(std::clamp((Clock::now() - last_busy) / 8, kShortestNap, kLongestNap),
                       descriptors);
      return 0;
    });
  }
}

// False if the domain is idle. It adds the descriptors to sleep on.
bool Keeper::Tend(std::vector<int>& descriptors) {
  // A thread that is inside a call is most likely polling, and waiting for it would slow it down.
  Lock lock(mutex_, std::try_to_lock);
  if (!lock && ++tries_ % kTriesBeforeWaiting != 0) return true;
  if (!lock) lock.lock();
  bool busy = false;
  for (Ward* ward : wards_) {
    if (std::exchange(ward->polled, false)) {
      busy = true;
      continue;
    }
    for (int i = 0; i < (eager_ ? 1 : kPollsInARow); ++i) busy |= ward->Progress();
    ward->polled = false;
    if (eager_) descriptors.push_back(ward->Descriptor());
  }
  return busy;
}

// False once it is to stop. A descriptor that is closed meanwhile costs at most the rest of the
// nap.
bool Keeper::Sleep(Clock::duration time, const std::vector<int>& descriptors) const {
  std::vector<pollfd> entries = {{stop_, POLLIN, 0}};
  for (const int descriptor : descriptors) entries.push_back({descriptor, POLLIN, 0});
  poll(entries.data(), entries.size(),
       static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(time).count()));
  return entries[0].revents == 0;
}

}  // namespace neap::fabric
