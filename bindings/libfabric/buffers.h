// A short list of the application's buffers, which it does not own.
#ifndef NEAP_BINDINGS_LIBFABRIC_BUFFERS_H_
#define NEAP_BINDINGS_LIBFABRIC_BUFFERS_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <span>

#include "neap.hpp"

namespace neap::fabric {

class Buffers {
 public:
  static constexpr size_t kMaxParts = 4;

  Buffers() = default;
  Buffers(const void* data, size_t size) { Append(data, size); }

  // At most kMaxParts times. Empty parts are left out.
  void Append(const void* data, size_t size) {
    if (size == 0) return;
    parts_[count_++] = {const_cast<void*>(data), size};
    size_ += size;
  }

  size_t size() const { return size_; }
  void* start() const { return parts_[0].data; }
  std::span<const MutableSegment> parts() const { return {parts_.data(), count_}; }
  // Both kinds of segment are laid out as struct iovec.
  std::span<const Segment> segments() const {
    return {reinterpret_cast<const Segment*>(parts_.data()), count_};
  }

  // Up to `size` bytes, from `offset` on.
  Buffers Slice(size_t offset, size_t size = SIZE_MAX) const {
    Buffers slice;
    for (const MutableSegment& part : parts()) {
      const size_t skipped = std::min(offset, part.size);
      slice.Append(static_cast<std::byte*>(part.data) + skipped,
                   std::min(part.size - skipped, size - slice.size_));
      offset -= skipped;
    }
    return slice;
  }

  // Copies in as much of `source` as fits.
  void Fill(std::span<const Segment> source) const {
    size_t index = 0;
    size_t filled = 0;
    for (Segment from : source) {
      while (from.size != 0 && index < count_) {
        const MutableSegment& into = parts_[index];
        const size_t size = std::min(from.size, into.size - filled);
        std::memcpy(static_cast<std::byte*>(into.data) + filled, from.data, size);
        from = {static_cast<const std::byte*>(from.data) + size, from.size - size};
        filled += size;
        if (filled == into.size) ++index, filled = 0;
      }
    }
  }

 private:
  std::array<MutableSegment, kMaxParts> parts_{};
  size_t count_ = 0;
  size_t size_ = 0;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_BUFFERS_H_
