// A one-way stream between two nodes of Neap, in the shapes that `neap perf` does not make.
#ifndef NEAP_TOOLS_BENCH_SPREAD_H_
#define NEAP_TOOLS_BENCH_SPREAD_H_

#include <cstdint>
#include <string>

#include "tools/bench/contenders.h"

namespace neap::bench {

// Each end binds so many ports. The sender's take turns, and each sends to its own counterpart.
Contender NeapOverPorts(const std::string& name, uint16_t ports);
// Buffers of that size are handed over to one port. Neither end touches their bytes.
Contender NeapHandingOver(const std::string& name, size_t size);

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_SPREAD_H_
