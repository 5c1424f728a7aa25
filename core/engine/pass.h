// One turn of a node's loop: Begin(), then the callbacks of the transports' descriptors, then
// End(). docs/architecture.md lists the steps.
//
// Each step does only so much, and leaves the rest in its list for the next pass. So a pass is
// short however many peers have work.
//
// Ownership: all that it is given must outlive it. The events are valid until the next Begin().
// Threading: owner thread only.
#ifndef NEAP_CORE_ENGINE_PASS_H_
#define NEAP_CORE_ENGINE_PASS_H_

#include <cstddef>
#include <cstdint>
#include <span>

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

  // Ends the previous batch, transmits, and lets the transports do what no descriptor announces.
  void Begin();
  // Deals with closed links, runs timers, and completes the batch. An owner that is `spinning`
  // makes the next pass at once, so if there are events already, timers and reports are left to
  // that.
  void End(bool spinning);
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
  bool close_is_due() const { return parts_.env.closing && !closed_ && parts_.peers.all_down(); }
  template <typename Visit>
  bool ForEachTransport(Visit&& visit);
  void Maintain();
  void AllowFor(Duration gap);
  void FlushSome() {
    if (parts_.scheduler.has_flushes()) FlushSlowly();
  }
  void FlushSlowly();
  void RunTimers();
  [[gnu::always_inline]] inline void Report(bool queues);
  void ReportSlowly(bool queues);
  [[gnu::always_inline]] inline void ReportConnections();

  const Parts parts_;
  Stalls stalls_{parts_.env, parts_.send_budget, parts_.ports.grants(), parts_.peers};
  int64_t writes_left_ = 0;  // In bytes.
  Time maintain_time_ = kNever;
  Time upkeep_time_;  // As that, but it wakes nobody.
  Time timers_put_off_until_;
  Duration last_absence_{};
  bool closed_ = false;
};

}  // namespace neap::core

#endif  // NEAP_CORE_ENGINE_PASS_H_
