// One timed run of requests and replies on each library, by the programs in replies/.
#ifndef NEAP_TOOLS_BENCH_REPLY_CONTENDERS_H_
#define NEAP_TOOLS_BENCH_REPLY_CONTENDERS_H_

#include <string>

#include "tools/bench/contenders.h"

namespace neap::bench {

// For rows that are about waiting, where the full working set would only lengthen the set-up.
inline constexpr const char* kSmallWorkingSet = "--working-set=2097152";

// Both ends get the options, which replies/driver.cc lists.
Contender NeapReplies(const std::string& name, const Words& options = {});
Contender UcxReplies();
Contender TunedUcxReplies();
Contender WideUcxReplies();  // Tuned, and with larger segments on shared memory.
Contender GrpcReplies(const Words& options = {});
// Its daemon starts with the first run, and ends with the last copy of the contender that made it.
Contender IceoryxReplies();

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_REPLY_CONTENDERS_H_
