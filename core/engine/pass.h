// One turn of a node's loop: Begin(), then the callbacks of the transports' descriptors, then
// End(). docs/architecture.md lists the steps.
//
// Ownership: all that it is given must outlive it. The events are valid until the next Begin().
// Threading: owner thread only.
#ifndef NEAP_CORE_ENGINE_PASS_H_
#define NEAP_CORE_ENGINE_PASS_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/session/admission.h"
#include "core/session/peer_table.h"

namespace neap::core {

class Pass {
 public:
  struct Parts {
    Env& env;
    Scheduler& scheduler;
    Batch& batch;
    Ports& ports;
    List<Sender>& budget_waiters;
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
  // Stops once connections that have more to write have written about `limit` bytes.
  void Flush(size_t limit = SIZE_MAX);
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
  bool closed() const { return closed_; }  // NEAP_EVENT_CLOSED has been reported.

 private:
  bool needs_maintenance() const {
    return parts_.channels.link_activity || parts_.env.memory.has_work();
  }
  bool close_is_due() const { return parts_.env.closing && !closed_ && parts_.peers.all_down(); }
  void Maintain();
  void SendPromptAcks();
  void RunTimers();
  [[gnu::always_inline]] inline void Report();
  void ReportSlowly();

  const Parts parts_;
  Time maintain_time_ = kNever;
  Time timers_put_off_until_;
  bool closed_ = false;
};

}  // namespace neap::core

#endif  // NEAP_CORE_ENGINE_PASS_H_
