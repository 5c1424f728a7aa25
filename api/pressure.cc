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
// A node that is polled anyway reads the sums this often. That takes microseconds.
constexpr Duration kLookInterval = 250 * core::kMillisecond;
constexpr Duration kStartInterval = 10 * core::kSecond;  // Descriptors may be short only now.

constexpr const char* kMachine = "/proc/pressure/memory";

transports::Descriptor OpenTrigger(const std::string& path) {
  transports::Descriptor file(open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
  if (file.valid() && write(file.get(), kRequest.data(), kRequest.size()) > 0) return file;
  return {};
}

}  // namespace

absl::StatusOr<PressureFiles> PressureFiles::Open(const std::string& cgroup) {
  PressureFiles files{.path = cgroup + "/memory.pressure"};
  // Version 1 of cgroups has no such file.
  if (cgroup.empty() || access(files.path.c_str(), F_OK) != 0) files.path = kMachine;
  files.sums = transports::Descriptor(open(files.path.c_str(), O_RDONLY | O_CLOEXEC));
  if (char first = 0; !files.sums.valid() || pread(files.sums.get(), &first, 1, 0) != 1) {
    return core::Fail(NEAP_SYSTEM_ERROR, "cannot read " + files.path + ": " +
                                             core::ErrnoText(errno) +
                                             "; the kernel needs to be started with psi=1");
  }
  files.trigger = OpenTrigger(files.path);
  files.trigger_is_own = files.trigger.valid();
  if (!files.trigger_is_own && files.path != kMachine) files.trigger = OpenTrigger(kMachine);
  return files;
}

void PressureWatch::set_enabled(bool enabled) {
  next_start_ = enabled ? Time() : core::kNever;
  if (enabled) return;
  DropTrigger();
  files_.sums = {};
}

void PressureWatch::TendSlowly(Time now, bool for_nothing) {
  if (now < looked_at_ + core::kMillisecond) return;
  looked_at_ = now;
  next_look_ = now + kLookInterval;
  if (files_.sums.valid()) return Look(now, for_nothing);
  if (now < next_start_) return;
  next_start_ = now + kStartInterval;
  core::TryHeap([&] { Start(now); });
}

// A node that cannot watch still gives memory back in the usual time. `neap doctor` says why.
void PressureWatch::Start(Time now) {
  absl::StatusOr<PressureFiles> files = PressureFiles::Open(cgroup_);
  if (!files.ok()) return;
  if (files->trigger.valid() && !loop_.Add(files->trigger.get(), EPOLLPRI, *this).ok()) return;
  files_ = *std::move(files);
  samples_.fill(Take(now));
}

void PressureWatch::DropTrigger() {
  if (files_.trigger.valid()) loop_.Remove(files_.trigger.get(), *this);
  files_.trigger = {};
}

void PressureWatch::OnReady(uint32_t events) {
  if ((events & EPOLLERR) != 0) return DropTrigger();  // The cgroup is gone.
  const Time now = memory_.clock().Now();
  // The machine's pressure may be that of another cgroup, which this node cannot ease.
  files_.trigger_is_own ? Relieve(now) : Look(now, /*woken=*/true);
}

void PressureWatch::Look(Time now, bool woken) {
  const Sample sample = Take(now);
  // Old stalls count only if a trigger may just have fired, since nothing tells how old they are.
  const bool recent = woken || now - samples_[0].time <= 2 * kWindow + kLookInterval;
  if (recent && now >= calm_until_ && sample.stalled - samples_[0].stalled >= kStall)
    return Relieve(now);
  const Duration age = now - samples_[1].time;
  if (age >= kWindow) samples_ = {age < 2 * kWindow ? samples_[1] : sample, sample};
}

void PressureWatch::Relieve(Time now) {
  samples_.fill(Take(now));
  if (now < calm_until_) return;
  calm_until_ = now + kWindow / 2;
  memory_.pools().ReleaseCached();
  memory_.pools().PublishGauges();
  memory_.stats().pressure_releases.Add();
}

PressureWatch::Sample PressureWatch::Take(Time now) const {
  constexpr std::string_view kSum = "total=";
  std::array<char, 128> text{};
  const bool read = pread(files_.sums.get(), text.data(), text.size() - 1, 0) > 0;
  const char* sum = read ? std::strstr(text.data(), kSum.data()) : nullptr;
  if (sum == nullptr) return {now, samples_[1].stalled};
  return {now, std::chrono::microseconds(std::strtoll(sum + kSum.size(), nullptr, 10))};
}

}  // namespace neap::api
