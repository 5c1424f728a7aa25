// Numbers as people write them in a profile.
#ifndef NEAP_DEPLOY_UNITS_H_
#define NEAP_DEPLOY_UNITS_H_

#include <cstdint>
#include <string>

#include "core/base/status.h"

namespace neap::deploy {

enum class Quantity : uint8_t { kCount, kBytes, kNanoseconds, kFlag };

// An error quotes the text, and says how to write it instead.
absl::StatusOr<uint64_t> ParseQuantity(Quantity quantity, const std::string& text);

// Whether the text is meant as a percentage.
bool IsShare(const std::string& text);
// That share of `whole`, in whole KiB.
absl::StatusOr<uint64_t> ParseShare(const std::string& text, uint64_t whole);

// In the largest unit that is exact. ParseQuantity() reads it back.
std::string FormatQuantity(Quantity quantity, uint64_t value);

}  // namespace neap::deploy

#endif  // NEAP_DEPLOY_UNITS_H_
