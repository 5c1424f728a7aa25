// Has a node give back all that it has cached when the kernel reports that tasks stall for memory.
// A trigger makes a descriptor ready, so this needs no thread and no timer.
//
// Ownership: the memory and the loop must outlive it. Threading: owner thread only.
#ifndef NEAP_API_PRESSURE_H_
#define NEAP_API_PRESSURE_H_

#include <array>
#include <cstdint>
#include <string>

#include "core/memory/memory.h"
#include "transports/event_loop.h"

namespace neap::api {

// The kernel's pressure stall information for the cgroup that sets the limit, or else the machine.
struct PressureFiles {
  // The error has the fix.
  static absl::StatusOr<PressureFiles> Open(const std::string& cgroup);

  std::string path;
  transports::Descriptor sums;
  // A container can seldom write its own file. This is then the machine's, or there is none.
  transports::Descriptor trigger;
  bool trigger_is_own = false;
};

class PressureWatch final : private transports::Watcher {
 public:
  PressureWatch(core::Memory& memory, transports::EventLoop& loop, std::string cgroup)
      : memory_(memory), loop_(loop), cgroup_(std::move(cgroup)) {}
  PressureWatch(const PressureWatch&) = delete;
  PressureWatch& operator=(const PressureWatch&) = delete;
  ~PressureWatch() { DropTrigger(); }

  void set_enabled(bool enabled);

  // Follows each pass. A trigger is ready only for the first who asks. If the application waits on
  // the loop's descriptor, that is its wait, and the pass that follows is `for_nothing`.
  void Tend(core::Time now, bool for_nothing) {
    if ((now >= next_look_ || for_nothing) && memory_.budget().mapped() >= kWorthWatching)
        [[unlikely]]
      TendSlowly(now, for_nothing);
  }

 private:
  // Closing a trigger takes the kernel milliseconds, so a node with little to give has none.
  static constexpr size_t kWorthWatching = 4 * core::kMiB;

  // The kernel's sum of stalls.
  struct Sample {
    core::Time time;
    core::Duration stalled;
  };

  void TendSlowly(core::Time now, bool for_nothing);
  void Start(core::Time now);
  void OnReady(uint32_t events) override;
  void Look(core::Time now, bool woken);
  void Relieve(core::Time now);
  void DropTrigger();
  Sample Take(core::Time now) const;

  core::Memory& memory_;
  transports::EventLoop& loop_;
  const std::string cgroup_;
  PressureFiles files_;
  core::Time next_look_;
  core::Time looked_at_;
  core::Time next_start_;
  core::Time calm_until_;
  std::array<Sample, 2> samples_{};  // The older is the base. They are about a window apart.
};

}  // namespace neap::api

#endif  // NEAP_API_PRESSURE_H_
