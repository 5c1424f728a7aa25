// The simulation's liveness mode: one seeded run in which the load and the faults never stop. A hub
// has some lasting troubles, and a healthy witness must be served all the while.
#ifndef NEAP_TESTS_SIM_LOAD_TRIAL_H_
#define NEAP_TESTS_SIM_LOAD_TRIAL_H_

#include <array>
#include <cstdint>
#include <optional>

#include "tests/sim/trial.h"

namespace neap::sim {

enum class Trouble : uint8_t {
  kBusyServer,     // A crowd floods a port whose application takes time over each message.
  kKeepingServer,  // A crowd floods a port whose application releases messages at its own pace.
  kBacklog,        // A port that was paused until it was full is being worked off.
  kStalledPort,    // A paused port at each end of the witness's own connection is flooded.
  kStalledPeers,   // The hub floods a crowd whose port is paused.
  kDeadPeers,      // The hub floods a crowd that has stopped.
  kHungryPeers,    // The hub floods a healthy crowd, for which its budget is too small.
  kFrozenSenders,  // A crowd stops in the middle of the largest messages, to the witness's port.
  kSlowSenders,    // A crowd sends those over slow paths of its own.
  kSlowPath,       // A crowd shares one slow path.
  kBlackHole,      // A path carries handshakes and probes, but no data.
  kForgottenLink,  // An idle link falls silent, and then the listener has something to send.
  // These take long, so a seed never picks them.
  kUnevenPeers,  // Hungry peers whose messages differ more than tenfold in size.
  kBroadcast,    // Thousands of connections are given a message each at the same moment.
};
inline constexpr size_t kPickedTroubles = static_cast<size_t>(Trouble::kUnevenPeers);
inline constexpr std::array kTroubleNames = {
    "BusyServer", "KeepingServer", "Backlog",       "StalledPort", "StalledPeers",
    "DeadPeers",  "HungryPeers",   "FrozenSenders", "SlowSenders", "SlowPath",
    "BlackHole",  "ForgottenLink", "UnevenPeers",   "Broadcast"};

// The seed picks the crowds and their settings, and the troubles unless one is given.
TrialResult RunLoadTrial(uint64_t seed, std::optional<Trouble> only = {});

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_LOAD_TRIAL_H_
