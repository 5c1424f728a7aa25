#include "tools/bench/replies/workload.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>
#include <string>

namespace neap::bench {
namespace {

constexpr size_t kLineBytes = 64;
constexpr size_t kWordBytes = sizeof(uint64_t);
constexpr size_t kHugePageBytes = size_t{2} << 20;
// It is odd, so multiplying by it maps different numbers to different numbers.
constexpr uint64_t kScatter = 0x9e3779b97f4a7c15;

// No two words are alike, so bytes from the wrong place are noticed.
uint64_t WordAt(uint64_t offset) { return (offset + 1) * kScatter; }

std::byte ByteAt(uint64_t offset) {
  const uint64_t word = WordAt(offset - offset % kWordBytes);
  return std::as_bytes(std::span(&word, 1))[offset % kWordBytes];
}

// Compares the first word of each line. A piece may start and end anywhere, so its first and last
// bytes stand for the lines at its edges.
bool Matches(std::span<const std::byte> piece, uint64_t offset) {
  uint64_t differences = 0;
  for (size_t at = -offset % kLineBytes; at + kWordBytes <= piece.size(); at += kLineBytes) {
    uint64_t word = 0;
    std::memcpy(&word, &piece[at], kWordBytes);
    differences |= word ^ WordAt(offset + at);
  }
  return differences == 0 && piece.front() == ByteAt(offset) &&
         piece.back() == ByteAt(offset + piece.size() - 1);
}

}  // namespace

Request Request::From(std::span<const std::byte> bytes) {
  Request request;
  if (bytes.size() != sizeof request) throw std::runtime_error("a request has the wrong size");
  std::memcpy(&request, bytes.data(), sizeof request);
  return request;
}

void Shape::Check() const {
  if (!std::has_single_bit(reply_bytes) || !std::has_single_bit(working_set_bytes) ||
      reply_bytes < kLineBytes || working_set_bytes < std::max(reply_bytes, kHugePageBytes)) {
    throw std::invalid_argument(
        "sizes must be powers of two: a reply of 64 B or more, in a working set of 2 MiB or more");
  }
}

// Modulo a power of two, the triangular numbers are a permutation. Masks spare two divisions.
uint64_t Shape::OffsetOf(uint64_t request_number) const {
  const uint64_t mask = (working_set_bytes >> std::countr_zero(reply_bytes)) - 1;
  const uint64_t step = request_number & mask;
  return (step * (step + 1) / 2 * kScatter & mask) * reply_bytes;
}

WorkingSet::WorkingSet(const Shape& shape)
    : size_(shape.working_set_bytes),
      bytes_(static_cast<std::byte*>(std::aligned_alloc(kHugePageBytes, size_)), &std::free) {
  if (!bytes_) throw std::bad_alloc();
  // Huge pages shorten the set-up several times over. Small ones do if the advice is refused.
  madvise(bytes_.get(), size_, MADV_HUGEPAGE);
  // In the order of the requests, so that even the first ask for what was touched longest ago.
  for (uint64_t block = 0; block < size_ / shape.reply_bytes; ++block) {
    const uint64_t start = shape.OffsetOf(block);
    auto* words = reinterpret_cast<uint64_t*>(bytes_.get() + start);
    for (size_t i = 0, count = shape.reply_bytes / kWordBytes; i < count; ++i) {
      words[i] = WordAt(start + i * kWordBytes);
    }
  }
}

std::span<const std::byte> WorkingSet::Read(const Request& request) const {
  if (request.offset > size_ || request.size > size_ - request.offset) {
    throw std::runtime_error("a request lies outside the working set; give both ends one size");
  }
  return {bytes_.get() + request.offset, request.size};
}

Reader::Reader(const Shape& shape, Send send)
    : shape_(shape), send_(std::move(send)), slots_(shape.depth) {}

void Reader::Start(uint64_t count) {
  goal_ += count;
  for (Slot slot = 0; slot < shape_.depth && asked_ < goal_; ++slot) Ask(slot);
}

void Reader::Take(Slot slot, std::span<const std::byte> piece) {
  if (piece.empty()) return;
  if (slot >= slots_.size() || piece.size() > slots_[slot].missing_bytes) {
    throw std::runtime_error("more came than was asked for");
  }
  auto& [request, missing_bytes] = slots_[slot];
  if (!Matches(piece, request.offset + request.size - missing_bytes)) {
    throw std::runtime_error("the reply for offset " + std::to_string(request.offset) +
                             " is wrong");
  }
  missing_bytes -= piece.size();
  if (missing_bytes > 0) return;
  ++answered_;
  if (asked_ < goal_) Ask(slot);
}

void Reader::Ask(Slot slot) {
  const auto size = static_cast<uint32_t>(shape_.reply_bytes);
  slots_[slot] = {{shape_.OffsetOf(asked_++), size, slot}, size};
  send_(slots_[slot].request);
}

}  // namespace neap::bench
