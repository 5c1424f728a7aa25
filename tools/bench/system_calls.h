// The system calls that a request and its reply cost a server under its own epoll loop.
#ifndef NEAP_TOOLS_BENCH_SYSTEM_CALLS_H_
#define NEAP_TOOLS_BENCH_SYSTEM_CALLS_H_

#include <string>

#include "tools/bench/contenders.h"

namespace neap::bench {

// Counts them with strace, and prints the row's lines of the speed table.
void CountSystemCalls(const std::string& transport, Cores cores, const std::string& row,
                      Words& failures);

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_SYSTEM_CALLS_H_
