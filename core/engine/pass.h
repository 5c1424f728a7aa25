// One turn of a node's loop: Begin(), then the callbacks of the transports' descriptors, then
// End(). docs/architecture.md lists the steps.
//
// Each step does only so much, and leaves the rest in its list for the next pass. So a pass is
// short however many peers have work.
//
// An owner that spins pays for each step in latency. So while one transport has busy links, it
// makes a full pass only every 50 us, and brief ones in between. Those move that transport's
// messages, and leave descriptors, timers and upkeep alone. If nothing has stirred, they only read
// the clock and poll the links. Whatever a brief pass overlooks, the next full one finds.
//
// Ownership: all that it is given must outlive it. The events are valid until the next Begin().
// Threading: owner thread only.
#ifndef NEAP_CORE_ENGINE_PASS_H_
#define NEAP_CORE_ENGINE_PASS_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/base/try_heap.h"
#include "core/engine/layer.h"
#include "core/engine/stalls.h"
#include "core/session/admission.h"
#include "core/session/peer_table.h"

namespace neap::core {

class Pass {
 public:
  struct Parts {
    Env& env;
    Scheduler& scheduler;
    Batch& batch;
    Intake& intake;
    Ports& ports;
    SendBudget& send_budget;
    PeerTable& peers;
    Admission& admission;
    TransportSet& transports;
    Channel::Shared& channels;
  };

  explicit Pass(const Parts& parts) : parts_(parts) {}

  void set_layer(Layer* layer) { layer_ = layer; }  // Not owned; may be null.

  // Transmits, ends the previous batch, and lets the transports do what no descriptor announces.
  // Brief passes may follow if the owner is `spinning`.
  void Begin(bool spinning);
  // Deals with closed links, runs timers, and completes the batch.
  void End();
  // Makes a whole brief pass, or returns false if a full one is due.
  [[gnu::always_inline]] inline bool TryBrief();
  // Call it after anything outside of a pass that may have made work.
  void Stir() { stirred_ = true; }
  void StopSpinning() { busy_ = nullptr; }
  std::span<const neap_event> events() const { return parts_.batch.events(); }
  // Whether this pass should hear of every link that has input.
  bool catching_up() const { return parts_.intake.catching_up(); }
  // Writes all that links will take.
  void Flush();
  // Frees all that the events point into.
  void EndBatch();

  // Reads the clock. Call it after a sleep in the middle of a pass.
  Time UpdateTime();
  Time now() const { return parts_.env.now; }
  // Prepares for a sleep, until a descriptor is ready, the memory's waker runs, or NextTimer().
  // Returns false if another pass has work to do already.
  bool Arm();
  Time NextTimer() const;

  void MaintainAtOnce() { maintain_time_ = now(); }
  void MaintainSoon() { parts_.channels.link_activity = true; }
  bool closed() const { return closed_; }  // NEAP_EVENT_CLOSED has been reported.

 private:
  bool needs_maintenance() const {
    return parts_.channels.link_activity || parts_.env.memory.has_work();
  }
  bool close_is_due() const {
    return parts_.env.closing && !closed_ && parts_.peers.all_down() &&
           (layer_ == nullptr || !layer_->owes_events());
  }
  template <typename Visit>
  bool ForEachTransport(Visit&& visit);
  bool BeginBriefly();
  void EndBriefly(Polled polled);
  void EndWithLayer();
  [[gnu::always_inline]] inline bool ReadClockBriefly();
  [[gnu::always_inline]] inline void FreeBatch();
  void FlushPromptly();
  void Maintain();
  void AllowFor(Duration gap);
  [[gnu::always_inline]] inline void FlushSome();
  [[gnu::always_inline]] inline bool TryFlushLone();
  void FlushInTurns();
  void RunTimers();
  [[gnu::always_inline]] inline bool has_reports(bool late_too) const;
  void Report(bool queues);
  [[gnu::always_inline]] inline void ReportConnections();

  const Parts parts_;
  Memory& memory_ = parts_.env.memory;
  const Clock& clock_ = memory_.clock();
  Stalls stalls_{parts_.env, parts_.send_budget, parts_.ports.grants(), parts_.peers};
  int64_t written_ = 0;  // In bytes, less what this pass may write beyond the usual.
  Time maintain_time_ = kNever;
  Time upkeep_time_;           // As that, but it wakes nobody.
  Transport* busy_ = nullptr;  // Set while passes may be brief.
  Layer* layer_ = nullptr;
  Time brief_until_;
  Duration last_absence_{};
  bool stirred_ = true;
  bool closed_ = false;
};

// False if a full pass is due.
bool Pass::ReadClockBriefly() {
  const Time time = clock_.Now();
  if (time >= brief_until_) [[unlikely]]
    return false;
  parts_.env.now = time;
  return true;
}

bool Pass::TryBrief() {
  if (busy_ == nullptr) return false;
  const bool resting = !stirred_ && !memory_.may_have_released();
  if (!(resting ? ReadClockBriefly() : BeginBriefly())) return false;
  Polled polled = Polled::kNoBusyLinks;
  if (!TryHeap([&] { polled = busy_->Progress(); })) MaintainSoon();
  if (polled != Polled::kNothing) {
    EndBriefly(polled);
  } else if (!resting && layer_ != nullptr) [[unlikely]] {
    EndWithLayer();
  }
  return true;
}

}  // namespace neap::core

#endif  // NEAP_CORE_ENGINE_PASS_H_
