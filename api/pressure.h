// Has a node give back all that it has cached when the kernel reports that tasks stall for memory.
// The kernel makes a descriptor ready, so this needs no thread and no timer.
//
// Ownership: the memory and the loop must outlive it. Threading: owner thread only.
#ifndef NEAP_API_PRESSURE_H_
#define NEAP_API_PRESSURE_H_

#include <cstdint>
#include <string>

#include "core/memory/memory.h"
#include "transports/event_loop.h"

namespace neap::api {

struct PressureTrigger {
  // In the cgroup that sets the limit, or else for the whole machine. The error has the fix.
  static absl::StatusOr<PressureTrigger> Open(const std::string& cgroup);

  transports::Descriptor descriptor;
  std::string path;
};

class PressureWatch final : private transports::Watcher {
 public:
  PressureWatch(core::Memory& memory, transports::EventLoop& loop, std::string cgroup)
      : memory_(memory), loop_(loop), cgroup_(std::move(cgroup)) {}
  PressureWatch(const PressureWatch&) = delete;
  PressureWatch& operator=(const PressureWatch&) = delete;
  ~PressureWatch();

  // Follows each pass. `nested` says that the application watches the loop's descriptor.
  void Tend(core::Time now, bool nested) {
    if (!started_ && memory_.budget().mapped() >= kWorthWatching) [[unlikely]]
      Start();
    if (nested && now >= next_look_) [[unlikely]]
      Look(now);
  }

 private:
  // Closing a trigger takes the kernel milliseconds, so a node with little to give has none.
  static constexpr size_t kWorthWatching = 4 * core::kMiB;

  void Start();
  void Look(core::Time now);
  void OnReady(uint32_t events) override;
  void Relieve(core::Time now);
  void Stop();
  core::Duration Stalled() const;

  core::Memory& memory_;
  transports::EventLoop& loop_;
  const std::string cgroup_;
  transports::Descriptor trigger_;
  bool started_ = false;
  core::Time next_look_ = core::kNever;
  // The kernel's sum of stalls at some recent time.
  core::Duration stalled_{};
  core::Time stalled_at_{};
};

}  // namespace neap::api

#endif  // NEAP_API_PRESSURE_H_
