// The vocabulary that all of Neap's internals share.
#ifndef NEAP_CORE_BASE_BASE_H_
#define NEAP_CORE_BASE_BASE_H_

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <span>

#include "neap.h"

// For our own bugs only: input from peers, profiles and callers gets an error instead.
#define NEAP_ASSERT(condition) \
  ((condition) ? void() : ::neap::core::AssertionFailed(#condition, __FILE__, __LINE__))

namespace neap::core {

[[noreturn, gnu::cold]] inline void AssertionFailed(const char* what, const char* file, int line) {
  static_cast<void>(std::fprintf(stderr, "%s:%d: bug in Neap: not true: %s\n", file, line, what));
  std::abort();
}

// For each test in a long chain. Without, the compiler multiplies its guesses, takes the end of the
// chain for cold, and compiles that for size.
[[gnu::always_inline]] inline bool Likely(bool condition) {
  return __builtin_expect_with_probability(static_cast<long>(condition), 1, 0.999) != 0;
}

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;
inline constexpr size_t kPageSize = 4 * kKiB;

constexpr size_t RoundUp(size_t value, size_t step) { return (value + step - 1) / step * step; }

// A duration, or a moment on the monotonic clock.
using Nanos = int64_t;
inline constexpr Nanos kMicrosecond = 1000;
inline constexpr Nanos kMillisecond = 1000 * kMicrosecond;
inline constexpr Nanos kSecond = 1000 * kMillisecond;
inline constexpr Nanos kNever = std::numeric_limits<Nanos>::max();

// `start + duration`, saturating at kNever.
constexpr Nanos After(Nanos start, Nanos duration) {
  return duration > kNever - start ? kNever : start + duration;
}

class Clock {
 public:
  virtual ~Clock() = default;
  virtual Nanos Now() const = 0;  // Any thread.
};

using Segment = neap_segment;
using Segments = std::span<const Segment>;

inline size_t SizeOf(Segments segments) {
  size_t size = 0;
  for (const Segment& segment : segments) size += segment.size;
  return size;
}

// Not null, not empty, and not wrapping around the address space.
inline bool IsRange(Segment segment) {
  const auto start = reinterpret_cast<uintptr_t>(segment.data);
  return start != 0 && start + segment.size > start;
}

// Adds `next` to `segment` if it lies right behind it.
inline bool Extend(Segment& segment, const Segment& next) {
  if (static_cast<const std::byte*>(segment.data) + segment.size != next.data) return false;
  segment.size += next.size;
  return true;
}

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_BASE_H_
