// What a hop and an empty poll cost in instructions, which do not move with the machine's load.
#ifndef NEAP_TOOLS_BENCH_INSTRUCTIONS_H_
#define NEAP_TOOLS_BENCH_INSTRUCTIONS_H_

#include <string>

#include "tools/bench/harness.h"

namespace neap::bench {

// A Row on shared memory.
void CountInstructions(const std::string& row, Words& failures);

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_INSTRUCTIONS_H_
