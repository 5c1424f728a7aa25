#ifndef NEAP_TOOLS_BENCH_OVERLOAD_TABLE_H_
#define NEAP_TOOLS_BENCH_OVERLOAD_TABLE_H_

#include <string>

#include "tools/bench/harness.h"
#include "tools/bench/overload/cases.h"

namespace neap::bench {

struct Target {
  enum Kind { kAtLeast, kAtMost, kUnder };
  Kind kind;
  double bound;
};

inline constexpr Target kNone = {Target::kAtMost, 0};

Words OverloadHeading();

// A figure that is not finite, as when nothing was delivered, misses any target.
void PrintFigure(const Trial& trial, const std::string& figure, double value, Target target,
                 const std::string& also = "");
void PrintSkipped(const Trial& trial, const std::string& why);

std::string SizeText(size_t bytes);
std::string RateText(double bytes_per_second);

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_OVERLOAD_TABLE_H_
