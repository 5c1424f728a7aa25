// The vocabulary that all of Neap's internals share.
#ifndef NEAP_CORE_BASE_BASE_H_
#define NEAP_CORE_BASE_BASE_H_

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>

#include "core/base/clock.h"
#include "neap.h"

// For our own bugs only: input from peers, profiles and callers gets an error instead.
#define NEAP_ASSERT(condition) \
  ((condition) ? void() : ::neap::core::AssertionFailed(#condition, __FILE__, __LINE__))

namespace neap::core {

[[noreturn, gnu::cold]] inline void AssertionFailed(const char* what, const char* file, int line) {
  static_cast<void>(std::fprintf(stderr, "%s:%d: bug in Neap: not true: %s\n", file, line, what));
  std::abort();
}

// Wrap each test of a long chain in this. Otherwise the compiler multiplies its guesses, takes the
// end of the chain for cold, and optimises that for size.
[[gnu::always_inline]] inline bool Likely(bool condition) {
  return __builtin_expect_with_probability(static_cast<long>(condition), 1, 0.999) != 0;
}

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;
// The unit of the pools, the plugin ABI and the wire. It is the same on every machine.
inline constexpr size_t kPageSize = 4 * kKiB;

// The unit in which the kernel maps, frees and pins memory: kPageSize or a multiple of it.
inline size_t SystemPageSize() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

constexpr size_t RoundUp(size_t value, size_t step) { return (value + step - 1) / step * step; }

// `from - amount`, or 0 if that is less.
constexpr size_t Less(size_t from, size_t amount) { return from > amount ? from - amount : 0; }

// Whether the event is, or was made of, a message from a peer. Only such a one can be kept.
constexpr bool CameAsMessage(const neap_event& event) {
  return event.type == NEAP_EVENT_MESSAGE || event.type == NEAP_EVENT_REQUEST ||
         (event.type == NEAP_EVENT_REPLY && event.outcome == NEAP_DELIVERED);
}

using Segment = neap_segment;
using Segments = std::span<const Segment>;

inline size_t SizeOf(Segments segments) {
  size_t size = 0;
  for (const Segment& segment : segments) size += segment.size;
  return size;
}

// Whether it is neither null nor empty, and does not wrap around the address space.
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

// memcpy() for sizes at which the call would cost more than the copy.
[[gnu::always_inline]] inline void CopyShort(std::byte* to, const void* source, size_t size) {
  constexpr size_t kStep = 32;
  const auto* from = static_cast<const std::byte*>(source);
  if (size - kStep > 3 * kStep) {
    if (size != 0) std::memcpy(to, from, size);
    return;
  }
  // The pieces overlap in the middle.
  std::memcpy(to, from, kStep);
  if (size > 2 * kStep) std::memcpy(to + kStep, from + kStep, kStep);
  if (size > 3 * kStep) std::memcpy(to + 2 * kStep, from + 2 * kStep, kStep);
  std::memcpy(to + size - kStep, from + size - kStep, kStep);
}

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_BASE_H_
