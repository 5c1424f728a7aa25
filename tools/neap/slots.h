#ifndef NEAP_TOOLS_NEAP_SLOTS_H_
#define NEAP_TOOLS_NEAP_SLOTS_H_

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

#include "neap.hpp"

namespace neap::perf {

// The memory at either end of a client's reads or writes: a slot for each that may await its check.
// Unchecked ones all use one slot, as a stream sends one payload. It must not outlive its node.
class Slots {
 public:
  // For transfers of `size` bytes, which is at least 1. Little, so that an adapter can register it
  // under the usual limit on locked memory.
  static uint64_t BytesFor(uint64_t size, bool verify) {
    return size * (verify ? std::clamp<uint64_t>((2 << 20) / size, 1, 64) : 1);
  }

  Slots(Buffer buffer, uint64_t size) : buffer_(std::move(buffer)), size_(size) {
    std::ranges::fill(bytes(), std::byte{0});  // It may hold another peer's messages.
  }

  std::span<std::byte> bytes() const { return buffer_.bytes(); }
  uint64_t count() const { return bytes().size() / size_; }

  // These take a transfer's number.
  uint64_t OffsetOf(uint64_t number) const { return number % count() * size_; }
  std::span<std::byte> At(uint64_t number) const {
    return bytes().subspan(OffsetOf(number), size_);
  }

 private:
  Buffer buffer_;
  uint64_t size_;
};

}  // namespace neap::perf

#endif  // NEAP_TOOLS_NEAP_SLOTS_H_
