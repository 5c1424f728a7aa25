// The messages of `neap perf --verify`, and the receiver's check of them.
#ifndef NEAP_TOOLS_NEAP_VERIFY_H_
#define NEAP_TOOLS_NEAP_VERIFY_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "neap.hpp"

namespace neap::perf {

// The header of a verified message, which identifies it even when it has no payload.
struct Stamp {
  static Stamp Of(uint64_t seed, uint64_t number) {
    const uint64_t mixed = (seed + number) * 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio.
    return {number, mixed ^ (mixed >> 32)};
  }
  static std::optional<Stamp> In(Bytes header);

  uint64_t number;
  uint64_t check;  // Exposes a damaged number, and another sender's message.
};

// Random bytes that repeat. Each payload is a window on them, so a sender writes nothing per
// message, and a receiver needs just one period however large the messages are.
class Pattern {
 public:
  static constexpr size_t kPeriod = 65521;  // A prime, so that a misplaced page does not match.

  // `payload_size` is the size that At() gives; a receiver needs none.
  explicit Pattern(size_t payload_size = 0);

  Bytes At(const Stamp& stamp) const { return {&bytes_[stamp.check % kPeriod], payload_size_}; }
  Bytes plain() const { return {bytes_.data(), payload_size_}; }
  // Writes what At() would give for a payload of that size.
  void Fill(const Stamp& stamp, std::span<std::byte> payload) const;
  bool Matches(const Stamp& stamp, std::span<const Segment> payload) const;

 private:
  size_t payload_size_;
  std::vector<std::byte> bytes_;
};

struct Faults {
  Faults& operator+=(const Faults& other);
  bool operator==(const Faults&) const = default;

  uint64_t lost = 0;
  uint64_t duplicated = 0;
  uint64_t reordered = 0;  // Came after a later one.
  uint64_t corrupt = 0;    // If the header is what is damaged, the message is also lost.
};

// Checks the messages of one sender, numbered from 0. The pattern must outlive it.
class Verifier {
 public:
  Verifier(const Pattern& pattern, uint64_t seed, uint64_t size, uint64_t count)
      : pattern_(&pattern), seed_(seed), size_(size), count_(count), faults_{.lost = count} {}

  void Check(Bytes header, std::span<const Segment> payload);

  // Whatever has not come yet counts as lost.
  const Faults& faults() const { return faults_; }

 private:
  bool FillGap(uint64_t number);

  const Pattern* pattern_;
  uint64_t seed_;
  uint64_t size_;
  uint64_t count_;
  uint64_t next_ = 0;
  std::map<uint64_t, uint64_t> gaps_;  // Numbers that were skipped: from each end to its start.
  Faults faults_;
};

}  // namespace neap::perf

#endif  // NEAP_TOOLS_NEAP_VERIFY_H_
