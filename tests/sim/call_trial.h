// Seeded runs of nodes that call each other, in the simulation's two modes.
#ifndef NEAP_TESTS_SIM_CALL_TRIAL_H_
#define NEAP_TESTS_SIM_CALL_TRIAL_H_

#include <cstdint>

#include "tests/sim/trial.h"

namespace neap::sim {

// Under faults, no call ends twice or never, runs twice unless it may, or fails after it has run.
TrialResult RunCallTrial(uint64_t seed);
// Under a trouble that stays, the calls of a healthy client succeed, and in good time.
TrialResult RunCallLoadTrial(uint64_t seed);

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_CALL_TRIAL_H_
