// What `neap selftest` tries on each route.
#ifndef NEAP_TOOLS_NEAP_SELFTEST_STEPS_H_
#define NEAP_TOOLS_NEAP_SELFTEST_STEPS_H_

#include <span>
#include <string>

#include "tools/neap/commands.h"
#include "tools/neap/selftest_route.h"

namespace neap::selftest {

struct Step {
  const char* name;
  // Returns what it has done, or throws what went wrong. It gives up at the deadline.
  std::string (*run)(const Route& route, cli::Clock::time_point deadline);
};

// In order. Unless the first passes, the others cannot.
std::span<const Step> Steps();

}  // namespace neap::selftest

#endif  // NEAP_TOOLS_NEAP_SELFTEST_STEPS_H_
