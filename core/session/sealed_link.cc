#include "core/session/sealed_link.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "core/base/try_heap.h"

namespace neap::core {
namespace {

// A link that is stalled holds up to two writes' worth of sealed bytes. So writes shrink as peers
// become many, until one for each is this share of the budget.
constexpr size_t kUnsentDivisor = 16;
constexpr size_t kLeastPerWrite = 16 * kKiB;

using UnsentSize = uint32_t;

}  // namespace

SealedLink::SealedLink(Shared& shared, std::unique_ptr<Link> link)
    : shared_(shared), link_(std::move(link)) {
  link_->set_handler(this);
}

void SealedLink::Start(const LinkKeys& keys) {
  if (!shared_.scratch) shared_.scratch = std::make_unique_for_overwrite<Scratch>();
  keys_ = keys;
  sealed_ = true;
  link_->ExpectSeals();
}

LinkLimits SealedLink::limits() const {
  LinkLimits limits = link_->limits();
  limits.lends_blocks = false;
  return limits;
}

Room SealedLink::room() const {
  Room room = link_->room();
  if (!sealed_) return room;
  const Env& env = shared_.env;
  const size_t share =
      env.config.budget / kUnsentDivisor / std::max<size_t>(env.stats.peers.get(), 1);
  const size_t most = std::clamp(std::bit_floor(share), kLeastPerWrite, kMostPerWrite);
  room.bytes = std::min(room.bytes, most);
  room.fragment_size = std::min(room.fragment_size, most);
  return room;
}

void SealedLink::List(size_t index, const std::byte* frame, size_t size) {
  Scratch& scratch = *shared_.scratch;
  scratch.segments[index] = {frame, size};
  scratch.frames[index] = {.segments = {&scratch.segments[index], 1}, .size = size};
}

size_t SealedLink::Write(std::span<const OutFrame> frames) {
  if (!sealed_) return link_->Write(frames);
  if (unsent_) return 0;
  Scratch& scratch = *shared_.scratch;
  size_t used = 0;
  for (size_t index = 0; index < frames.size(); ++index) {
    const size_t size = frames[index].size + kSealGrowth;
    NEAP_ASSERT(used + size <= scratch.bytes.size());
    if (!shared_.sealer.Seal(keys_.out, frames[index].segments, &scratch.bytes[used])) {
      handler()->OnClosed("a frame cannot be sealed; check that libgcrypt may use AES-128-GCM");
      return 0;
    }
    List(index, &scratch.bytes[used], size);
    used += size;
  }
  shared_.env.stats.transports[kind()].sent_bytes.Add(frames.size() * kSealGrowth);
  const std::span<const OutFrame> sealed(scratch.frames.data(), frames.size());
  if (const size_t taken = link_->Write(sealed); taken < sealed.size())
    KeepUnsent(sealed.subspan(taken));
  return frames.size();
}

void SealedLink::KeepUnsent(std::span<const OutFrame> frames) {
  size_t total = 0;
  for (const OutFrame& frame : frames) total += sizeof(UnsentSize) + frame.size;
  unsent_ = LinkMemory(shared_.env.memory).NewBuffer(total);
  if (!unsent_) return CloseForMemory();
  unsent_offset_ = 0;
  size_t offset = 0;
  for (const OutFrame& frame : frames) {
    const auto size = static_cast<UnsentSize>(frame.size);
    const std::array<Segment, 2> parts = {{{&size, sizeof size}, frame.segments.front()}};
    CopySegments(unsent_->segments(), offset, parts, 0, sizeof size + size);
    offset += sizeof size + size;
  }
}

void SealedLink::WriteUnsent() {
  Scratch& scratch = *shared_.scratch;
  const Segment copy{scratch.bytes.data(), unsent_->size() - unsent_offset_};
  CopySegments({&copy, 1}, 0, unsent_->segments(), unsent_offset_, copy.size);
  size_t count = 0;
  for (size_t offset = 0; offset != copy.size; ++count) {
    UnsentSize size = 0;
    std::memcpy(&size, &scratch.bytes[offset], sizeof size);
    List(count, &scratch.bytes[offset + sizeof size], size);
    offset += sizeof size + size;
  }
  const size_t taken = link_->Write({scratch.frames.data(), count});
  for (size_t index = 0; index < taken; ++index)
    unsent_offset_ += sizeof(UnsentSize) + scratch.frames[index].size;
  if (taken == count) unsent_.reset();
}

void SealedLink::OnWritable() {
  if (unsent_ && !TryHeap([&] { WriteUnsent(); })) return handler()->OnClosed(kOutOfHeap);
  if (!unsent_) handler()->OnWritable();
}

// The stream cannot go on without those bytes. A new link loses nothing.
void SealedLink::CloseForMemory() {
  shared_.env.stats.links_dropped_for_memory.Add();
  handler()->OnClosed("no memory for a sealed frame; raise memory.budget");
}

void SealedLink::Close() {
  link_->Close();
  unsent_.reset();
}

bool SealedLink::OnHeader(const std::byte* bytes, FrameHeader& header) {
  if (!sealed_) return handler()->OnHeader(bytes, header);
  if (bytes != header_.data()) std::memcpy(header_.data(), bytes, header_.size());
  FrameHeader opened;
  if (!shared_.sealer.OpenHeader(keys_.in, header_, opened)) {
    OnViolation("a frame's header is not authentic");
    return false;
  }
  shared_.env.stats.transports[kind()].received_bytes.Add(kSealGrowth);
  return handler()->OnHeader(reinterpret_cast<const std::byte*>(&opened), header);
}

// Returns false, with the link closed, if the payload is not authentic.
bool SealedLink::Open(Segments payload, size_t offset) {
  if (shared_.sealer.OpenPayload(keys_.in, header_, payload, offset)) return true;
  OnViolation("a frame's payload is not authentic");
  return false;
}

void SealedLink::OnPayload(const FrameHeader& header, Segments payload) {
  if (!sealed_ || header.length == 0 || Open(payload, 0)) handler()->OnPayload(header, payload);
}

// Only a message's fragments are placed, and nobody sees its body until all of them have counted.
void SealedLink::OnPlaced(const FrameHeader& header) {
  if (!sealed_) return handler()->OnPlaced(header);
  Body* body = nullptr;
  if (!TryHeap([&] { body = Target(header); })) return handler()->OnClosed(kOutOfHeap);
  if (body == nullptr) return handler()->OnDropped(header);
  if (Open(body->segments(), OffsetOf(header))) handler()->OnPlaced(header);
}

// The channel would take a transfer's fragment for unwanted, but here it had no buffer.
void SealedLink::OnDropped(const FrameHeader& header) {
  if (sealed_ && IsOfTransfer(header)) return CloseForMemory();
  handler()->OnDropped(header);
}

}  // namespace neap::core
