#include "tools/bench/overload/table.h"

#include <cmath>

#include "absl/strings/str_format.h"

namespace neap::bench {
namespace {

bool Meets(double value, Target target) {
  if (!std::isfinite(value)) return false;
  if (target.kind == Target::kAtLeast) return value >= target.bound;
  return target.kind == Target::kAtMost ? value <= target.bound : value < target.bound;
}

std::string TargetText(Target target) {
  if (target.kind == Target::kAtLeast) return absl::StrFormat("at least %g", target.bound);
  if (target.kind == Target::kUnder) return absl::StrFormat("under %g", target.bound);
  return target.bound == 0 ? "0" : absl::StrFormat("at most %g", target.bound);
}

std::string Rounded(double value) {
  if (!std::isfinite(value)) return "no figure";
  if (value >= 100 || value == std::floor(value)) return absl::StrFormat("%.0f", value);
  return absl::StrFormat("%.*f", value < 2 ? 3 : 1, value);
}

}  // namespace

Words OverloadHeading() { return {"Row", "Figure", "Measured", "Target", "Result", "Also"}; }

void PrintFigure(const Trial& trial, const std::string& figure, double value, Target target,
                 const std::string& also) {
  PrintCells({trial.name + (trial.emulated() ? ", emulated" : ""), figure, Rounded(value),
              TargetText(target), Verdict(Meets(value, target)), also});
}

void PrintSkipped(const Trial& trial, const std::string& why) {
  PrintCells({trial.name, "", "", "", "skipped", why});
}

std::string SizeText(size_t bytes) {
  if (bytes >= kMiB) return absl::StrFormat("%d MiB", bytes / kMiB);
  if (bytes >= kKiB) return absl::StrFormat("%d KiB", bytes / kKiB);
  return absl::StrFormat("%d B", bytes);
}

std::string RateText(double bytes_per_second) {
  return Rounded(bytes_per_second / kMiB) + " MiB/s";
}

}  // namespace neap::bench
