#include "api/pressure.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "core/base/try_heap.h"

namespace neap::api {
namespace {

using core::Duration;
using core::Time;

// Some task has stalled for that long within the window, which is the shortest that the kernel
// allows without a privilege.
constexpr Duration kStall = 100 * core::kMillisecond;
constexpr Duration kWindow = 2 * core::kSecond;
constexpr std::string_view kRequest = "some 100000 2000000\n";
constexpr Duration kLookInterval = 100 * core::kMillisecond;

}  // namespace

absl::StatusOr<PressureTrigger> PressureTrigger::Open(const std::string& cgroup) {
  const std::string machine = "/proc/pressure/memory";
  int error = 0;
  for (const std::string& path :
       {cgroup.empty() ? machine : cgroup + "/memory.pressure", machine}) {
    transports::Descriptor file(open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
    if (file.valid() && write(file.get(), kRequest.data(), kRequest.size()) > 0)
      return PressureTrigger{std::move(file), path};
    error = errno;
  }
  return core::Fail(NEAP_SYSTEM_ERROR,
                    "cannot watch " + machine + ": " + core::ErrnoText(error) +
                        "; the kernel needs psi=1, and the process has to be able to write that "
                        "file or its cgroup's memory.pressure");
}

PressureWatch::~PressureWatch() { Stop(); }

// A node that cannot watch still gives memory back in the usual time. `neap doctor` says why.
void PressureWatch::Start() {
  started_ = core::TryHeap([&] {
    absl::StatusOr<PressureTrigger> trigger = PressureTrigger::Open(cgroup_);
    if (!trigger.ok() || !loop_.Add(trigger->descriptor.get(), EPOLLPRI, *this).ok()) return;
    trigger_ = std::move(trigger->descriptor);
    stalled_ = Stalled();
    next_look_ = stalled_at_ = memory_.clock().Now();
  });
}

void PressureWatch::Stop() {
  if (trigger_.valid()) loop_.Remove(trigger_.get(), *this);
  trigger_ = {};
  next_look_ = core::kNever;
}

void PressureWatch::OnReady(uint32_t events) {
  if ((events & EPOLLERR) != 0) return Stop();  // The cgroup is gone.
  Relieve(memory_.clock().Now());
}

// A trigger is ready only for the first who asks. If the application watches the loop, that is its
// own wait, and the poll that follows finds nothing. So the kernel's sum is read instead.
void PressureWatch::Look(Time now) {
  next_look_ = now + kLookInterval;
  const Duration stalled = Stalled();
  if (stalled - stalled_ >= kStall) return Relieve(now);
  if (now - stalled_at_ < kWindow) return;
  stalled_ = stalled;
  stalled_at_ = now;
}

void PressureWatch::Relieve(Time now) {
  stalled_ = Stalled();
  stalled_at_ = now;
  next_look_ = now + kWindow - kLookInterval;  // The trigger fires once in a window, too.
  memory_.pools().ReleaseCached();
  memory_.pools().PublishGauges();
  memory_.stats().pressure_releases.Add();
}

Duration PressureWatch::Stalled() const {
  constexpr std::string_view kSum = "total=";
  std::array<char, 128> text{};
  const bool read = pread(trigger_.get(), text.data(), text.size() - 1, 0) > 0;
  const char* sum = read ? std::strstr(text.data(), kSum.data()) : nullptr;
  return sum == nullptr ? stalled_
                        : std::chrono::microseconds(std::strtoll(sum + kSum.size(), nullptr, 10));
}

}  // namespace neap::api
