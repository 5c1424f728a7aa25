// A one-way stream between two nodes of Neap, spread over many ports.
#ifndef NEAP_TOOLS_BENCH_SPREAD_H_
#define NEAP_TOOLS_BENCH_SPREAD_H_

#include <cstdint>
#include <string>

#include "tools/bench/contenders.h"

namespace neap::bench {

// Each end binds so many ports. The sender's take turns, and each sends to its own counterpart.
Contender NeapOverPorts(const std::string& name, uint16_t ports);

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_SPREAD_H_
