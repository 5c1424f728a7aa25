// Rows of the memory benchmark that show what each plugin buys. docs/memory.md describes them.
#ifndef NEAP_TOOLS_BENCH_MECHANISMS_H_
#define NEAP_TOOLS_BENCH_MECHANISMS_H_

#include <cstddef>
#include <string>

#include "tools/bench/harness.h"

namespace neap::bench {

// A burst of that many bytes is kept, and then 31 messages in 32 are released, at each size.
void Thinned(const std::string& transport, size_t bytes, const std::string& row, Words& failures);

void Rings(const std::string& transport, int messages, const std::string& row, Words& failures);
void FreePages(const std::string& transport, const std::string& row, Words& failures);
void SharedRings(const std::string& row, Words& failures);
void HugePages(const std::string& transport, const std::string& row, Words& failures);
void Doorbells(const std::string& row, Words& failures);

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_MECHANISMS_H_
