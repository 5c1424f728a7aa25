// A ring of variable-length records with one writer and one reader, over memory that the caller
// supplies, zeroed. Neither end trusts that memory: whatever it holds, they stay inside it.
//
// A record starts on a cache line, with a word that holds its number and the size of its payload.
// A head of fixed size and the payload follow; the payload may wrap. The writer zeroes the word
// behind a record and then stores the record's own with release order, so the reader polls just
// that word and never meets an old one. Space comes back by a count of released bytes, which the
// writer reads only when the ring looks full.
//
// Threading: each end belongs to one thread. The memory must outlive both.
#ifndef NEAP_TRANSPORTS_SHM_RING_H_
#define NEAP_TRANSPORTS_SHM_RING_H_

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "core/base/base.h"
#include "core/link/body_ref.h"
#include "core/wire/wire.h"

namespace neap::transports::shm {

using Word = std::atomic<uint64_t>;
static_assert(Word::is_always_lock_free && sizeof(Word) == 8);

inline constexpr size_t kLine = 64;
inline constexpr size_t kHeadSize = core::kFrameHeaderSize;

// A short payload shares the head's line. A long one copies faster from a line of its own.
constexpr size_t PayloadOffset(size_t size) {
  return size < core::kKiB ? sizeof(Word) + kHeadSize : kLine;
}
constexpr size_t RecordSize(size_t size) {
  return core::RoundUp(PayloadOffset(size) + size, kLine);
}
// A line always stays free, for the zero word.
constexpr size_t MaxPayload(size_t capacity) { return capacity - 2 * kLine; }

class RingEnd {
 public:
  RingEnd() = default;
  // `bytes` is whole, aligned lines, and at least 2 KiB.
  RingEnd(std::span<std::byte> bytes, Word& released)
      : data_(bytes.data()), shared_released_(&released), capacity_(bytes.size()) {}

  std::span<std::byte> bytes() const { return {data_, capacity_}; }
  size_t capacity() const { return capacity_; }
  uint64_t position() const { return position_; }  // Bytes that this end has passed, ever.
  // Bytes that it has passed and that are not known to be released.
  size_t held() const { return position_ - released_; }

 protected:
  static constexpr uint64_t kPresent = uint64_t{1} << 31;

  Word& WordAt(size_t offset) const { return *reinterpret_cast<Word*>(data_ + offset); }
  size_t Wrap(size_t offset) const { return offset < capacity_ ? offset : offset - capacity_; }
  void Pass(size_t size) {
    position_ += size;
    offset_ = Wrap(offset_ + size);
  }

  std::byte* data_ = nullptr;
  Word* shared_released_ = nullptr;
  uint64_t position_ = 0;
  uint64_t released_ = 0;
  uint32_t capacity_ = 0;
  uint32_t offset_ = 0;
};

class RingWriter : public RingEnd {
 public:
  using RingEnd::RingEnd;

  // Whether a record with a payload of `size` can be pushed now.
  bool Fits(size_t size) {
    const size_t needed = RecordSize(size) + kLine;
    return held() + needed <= capacity_ || Refresh() + needed <= capacity_;
  }
  // Looks at what the reader has released, and returns held().
  size_t Refresh() {
    const uint64_t claimed = shared_released_->load(std::memory_order_acquire);
    if (claimed - released_ <= held()) released_ = claimed;
    return held();
  }

  // Publishes kHeadSize bytes of `head`, and `size` bytes of `from` that start at `offset`.
  // Only after Fits(size).
  void Push(uint32_t number, const void* head, core::Segments from, size_t offset, size_t size) {
    const size_t start = Open(size);
    size_t to = Wrap(start + PayloadOffset(size));
    core::ForEachPiece(from, offset, size, [&](const std::byte* data, size_t length) {
      const size_t first = std::min(length, capacity_ - to);
      std::memcpy(data_ + to, data, first);
      if (first != length) [[unlikely]]
        std::memcpy(data_, data + first, length - first);
      to = Wrap(to + length);
    });
    Publish(start, number, head, size);
  }
  // The same for a short payload in one piece.
  [[gnu::always_inline]] void Push(uint32_t number, const void* head, core::Segment payload) {
    if (offset_ + RecordSize(payload.size) > capacity_) [[unlikely]]
      return Push(number, head, {&payload, 1}, 0, payload.size);
    const size_t start = Open(payload.size);
    core::CopyShort(data_ + start + PayloadOffset(payload.size), payload.data, payload.size);
    Publish(start, number, head, payload.size);
  }

 private:
  // Returns the record's offset.
  size_t Open(size_t size) {
    const size_t start = offset_;
    Pass(RecordSize(size));
    WordAt(offset_).store(0, std::memory_order_relaxed);
    return start;
  }
  // The line that the reader polls comes last, so that it changes hands as seldom as it can.
  void Publish(size_t start, uint32_t number, const void* head, size_t size) {
    std::memcpy(data_ + start + sizeof(Word), head, kHeadSize);
    WordAt(start).store(uint64_t{number} << 32 | kPresent | size, std::memory_order_release);
  }
};

// Points into the ring, until it is released.
struct Record {
  core::Segments payload() const { return {pieces.data(), pieces[1].size == 0 ? 1U : 2U}; }

  const std::byte* head = nullptr;
  size_t size = 0;  // Of the payload.
  std::array<core::Segment, 2> pieces{};
};

class RingReader : public RingEnd {
 public:
  enum class Found : uint8_t { kNothing, kRecord, kNonsense };

  using RingEnd::RingEnd;

  bool empty() const { return WordAt(offset_).load(std::memory_order_acquire) == 0; }
  bool Has(uint32_t number) const { return Matches(Look(), number); }

  // Takes the next record, if it has that number. Numbers let several rings carry one sequence.
  Found Pop(uint32_t number, Record& record) {
    const uint64_t word = Look();
    if (!Matches(word, number)) return Found::kNothing;
    const size_t size = word & (kPresent - 1);
    if (size > MaxPayload(capacity_)) return Found::kNonsense;
    const size_t start = Wrap(offset_ + PayloadOffset(size));
    const size_t first = std::min(size, capacity_ - start);
    record = {.head = data_ + offset_ + sizeof(Word),
              .size = size,
              .pieces = {{{data_ + start, first}, {data_, size - first}}}};
    Pass(RecordSize(size));
    return Found::kRecord;
  }

  // Gives back all that was popped.
  void Release() {
    released_ = position_;
    shared_released_->store(released_, std::memory_order_release);
  }

 private:
  uint64_t Look() const {
    // Most records reach into a second line, which can then cross together with the first.
    __builtin_prefetch(data_ + offset_ + kLine);
    return WordAt(offset_).load(std::memory_order_acquire);
  }
  static bool Matches(uint64_t word, uint32_t number) {
    return word >> 31 == (uint64_t{number} << 1 | 1);
  }
};

}  // namespace neap::transports::shm

#endif  // NEAP_TRANSPORTS_SHM_RING_H_
