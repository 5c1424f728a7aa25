// One seeded run of a small cluster under faults, checked against a model of the promises.
#ifndef NEAP_TESTS_SIM_TRIAL_H_
#define NEAP_TESTS_SIM_TRIAL_H_

#include <cstdint>
#include <map>
#include <string>

namespace neap::sim {

struct TrialResult {
  void Violate(const std::string& what) {
    if (violation.empty()) violation = what;
  }

  std::string violation;  // The first broken promise; empty if there was none.
  uint64_t trace = 0;     // A hash of every event: equal for equal seeds.

  std::map<std::string, uint64_t> reached;  // How often the run came to each kind of thing.
};

// The seed picks the nodes, their settings, the workload and the faults.
TrialResult RunTrial(uint64_t seed);

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_TRIAL_H_
