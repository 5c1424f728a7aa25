#include "tools/neap/verify.h"

#include <algorithm>
#include <cstring>
#include <random>

namespace neap::perf {

std::optional<Stamp> Stamp::In(Bytes header) {
  Stamp stamp{};
  if (header.size() != sizeof stamp) return {};
  std::memcpy(&stamp, header.data(), sizeof stamp);
  return stamp;
}

Pattern::Pattern(size_t payload_size)
    : payload_size_(payload_size), bytes_(kPeriod + payload_size) {
  std::mt19937 random;  // The standard fixes its sequence, so both ends get the same.
  for (size_t i = 0; i < bytes_.size(); ++i) {
    bytes_[i] = i < kPeriod ? static_cast<std::byte>(random()) : bytes_[i - kPeriod];
  }
}

void Pattern::Fill(const Stamp& stamp, std::span<std::byte> payload) const {
  for (size_t offset = stamp.check % kPeriod; !payload.empty(); offset = 0) {
    const size_t size = std::min(payload.size(), kPeriod - offset);
    std::memcpy(payload.data(), &bytes_[offset], size);
    payload = payload.subspan(size);
  }
}

bool Pattern::Matches(const Stamp& stamp, std::span<const Segment> payload) const {
  size_t offset = stamp.check % kPeriod;
  for (const Segment& segment : payload) {
    for (Bytes rest(static_cast<const std::byte*>(segment.data), segment.size); !rest.empty();) {
      const size_t size = std::min(rest.size(), kPeriod - offset);
      if (std::memcmp(rest.data(), &bytes_[offset], size) != 0) return false;
      rest = rest.subspan(size);
      offset = (offset + size) % kPeriod;
    }
  }
  return true;
}

Faults& Faults::operator+=(const Faults& other) {
  lost += other.lost;
  duplicated += other.duplicated;
  reordered += other.reordered;
  corrupt += other.corrupt;
  return *this;
}

void Verifier::Check(Bytes header, std::span<const Segment> payload) {
  const Stamp stamp = Stamp::In(header).value_or(Stamp{.number = count_});
  if (stamp.number >= count_ || stamp.check != Stamp::Of(seed_, stamp.number).check) {
    ++faults_.corrupt;
    return;
  }

  uint64_t size = 0;
  for (const Segment& segment : payload) size += segment.size;
  if (size != size_ || !pattern_->Matches(stamp, payload)) ++faults_.corrupt;

  if (stamp.number >= next_) {
    if (stamp.number > next_) gaps_[stamp.number] = next_;
    next_ = stamp.number + 1;
    --faults_.lost;
  } else if (FillGap(stamp.number)) {
    ++faults_.reordered;
    --faults_.lost;
  } else {
    ++faults_.duplicated;
  }
}

bool Verifier::FillGap(uint64_t number) {
  const auto gap = gaps_.upper_bound(number);
  if (gap == gaps_.end() || gap->second > number) return false;
  if (gap->second < number) gaps_[number] = gap->second;
  gap->second = number + 1;
  if (gap->second == gap->first) gaps_.erase(gap);
  return true;
}

}  // namespace neap::perf
