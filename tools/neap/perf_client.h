#ifndef NEAP_TOOLS_NEAP_PERF_CLIENT_H_
#define NEAP_TOOLS_NEAP_PERF_CLIENT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "neap_calls.hpp"
#include "tools/neap/borrower.h"
#include "tools/neap/commands.h"
#include "tools/neap/histogram.h"
#include "tools/neap/protocol.h"
#include "tools/neap/urgent_pings.h"
#include "tools/neap/verify.h"

namespace neap::perf {

// What the nodes of one run share.
struct Run {
  cli::PerfOptions options;
  uint64_t id = 0;
  Pattern pattern{0};
  // In nanoseconds.
  Histogram round_trips;
  Histogram urgent_round_trips;
  std::vector<std::string> transports;  // That carried measured traffic, in the order of first use.
};

// One node of `neap perf`. Begin a phase, and call Step() until it is done. Failures throw.
//
// Ownership: the run must outlive it.
class Client {
 public:
  enum class Phase : uint8_t { kStart, kWarmUp, kMeasure, kFinish, kLinger, kClose };

  // What became of the measured messages.
  struct Tally {
    uint64_t sent = 0;
    uint64_t delivered = 0;
    uint64_t reconnects = 0;
    uint64_t unencrypted_links = 0;  // Since the start of the run.
    uint64_t moves = 0;
    uint64_t resent = 0;
    Faults faults;
  };

  Client(const Profile& profile, Run& run, uint64_t index);

  void Begin(Phase phase);
  // Polls once, and then sends a batch if it can.
  void Step(Duration timeout);

  // The last ping counts too, since it may be the slowest.
  bool done() const {
    return done_ && (phase_ != Phase::kMeasure || !pings_ || !pings_->awaiting());
  }
  // Whether a step has work even without an event.
  bool can_send() const { return !blocked_ && (due_ || sent_ < allowed_); }

  Node& node() { return node_; }
  Peer peer() const { return peer_; }
  uint64_t sent() const { return sent_; }
  const Tally& tally() const { return tally_; }  // After kFinish.

 private:
  bool is_echoed() const { return options_.mode == Mode::kLatency || options_.mode == Mode::kCall; }
  void OnEvent(const Event& event);
  void Send();
  void Call();
  void OnReply(const Event& reply);
  void OnReady(const Control& ready);
  void Transfer();
  void AdvanceTransfers();
  void SendControl(Control::Type type);
  void NoteTransport();
  bool Accepted(Status status);
  void OnEcho(const Event& echo);
  void OnControl(const Event& message);
  void OnResult(const Control& result);
  void OnOutcome(const Event& outcome);
  Error SendError(Status status) const;

  Run& run_;
  const cli::PerfOptions& options_;
  const uint64_t seed_;
  const uint64_t batch_size_;
  Node node_;
  const Port port_;
  Peer peer_{};

  Phase phase_ = Phase::kStart;
  bool done_ = false;
  bool blocked_ = false;
  std::optional<Control::Type> due_;

  // Counts of messages, those of the warm-up included.
  uint64_t sent_ = 0;
  uint64_t allowed_ = 0;  // With echoes, the depth more than have come back.
  uint64_t goal_ = 0;     // Ends the phase.
  uint64_t echoes_ = 0;
  uint64_t acknowledged_ = 0;  // Of a stream or a burst.

  cli::Clock::time_point sent_at_;
  std::optional<Verifier> echo_verifier_;
  std::optional<Borrower> borrower_;
  std::optional<UrgentPings> pings_;
  std::optional<neap::Client> caller_;
  std::optional<Service> service_;
  Tally tally_;
};

}  // namespace neap::perf

#endif  // NEAP_TOOLS_NEAP_PERF_CLIENT_H_
