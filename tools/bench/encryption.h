// What the benchmarks need to measure encrypted links.
#ifndef NEAP_TOOLS_BENCH_ENCRYPTION_H_
#define NEAP_TOOLS_BENCH_ENCRYPTION_H_

#include <string>

#include "tools/bench/contenders.h"

namespace neap::bench {

// `neap perf`, and requests and replies with those options, on encrypted links.
Contender EncryptedNeap();
Contender EncryptedReplies(const std::string& name, const Words& options = {});
Contender GrpcRepliesWithTls();
// The cipher that Neap uses, sealing messages on one core and doing nothing else.
Contender CipherAlone();
Contender SlowerOf(const Contender& one, const Contender& other);

// Rows of the memory benchmark.
void IdleEncryptedPeers(const std::string& row, Words& failures);
void EncryptedCrowd(const std::string& row, Words& failures);

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_ENCRYPTION_H_
