#include "transports/stream_decoder.h"

#include <cstring>
#include <utility>

namespace neap::transports {

using core::Body;
using core::kFrameHeaderSize;
using core::LinkHandler;
using core::Segment;

void StreamDecoder::Stop() {
  state_ = State::kStopped;
  carry_.reset();
}

// True once the header is whole.
[[gnu::always_inline]] inline bool StreamDecoder::Gather(Input& input, std::byte* header,
                                                         size_t size) {
  input.Take(std::min(input.size(), size - header_fill_), [&](const std::byte* data, size_t piece) {
    std::memcpy(header + header_fill_, data, piece);
    header_fill_ += piece;
  });
  if (header_fill_ != size) return false;
  header_fill_ = 0;
  return true;
}

// True if a payload is to follow.
bool StreamDecoder::TakeHeader(Input& input, LinkHandler& handler) {
  bool fragment = false;  // One that goes straight to its place.
  if (sealed_) {
    std::byte* bytes = handler.SealedHeaderSpace();
    if (!Gather(input, bytes, core::kSealedHeaderSize) || !handler.OnHeader(bytes, header_))
      return false;
    fragment = header_.type == core::FrameType::kFragment && !core::IsOfTransfer(header_);
  } else {
    if (!Gather(input, reinterpret_cast<std::byte*>(&header_), kFrameHeaderSize)) return false;
    const core::FrameHeader unchecked = header_;
    if (!handler.OnHeader(reinterpret_cast<const std::byte*>(&unchecked), header_)) return false;
    fragment = header_.type == core::FrameType::kFragment;
  }
  if (!fragment && header_.length <= input.size()) [[likely]] {
    // No segment but the first and the last is smaller than a page.
    std::array<Segment, core::kMaxFrameSize / core::kPageSize + 2> pieces;  // NOLINT(*-member-init)
    size_t count = 0;
    input.Take(header_.length, [&](const std::byte* data, size_t size) {
      NEAP_ASSERT(count < pieces.size());
      pieces[count++] = {data, size};
    });
    handler.OnPayload(header_, {pieces.data(), count});
    return false;
  }
  state_ = State::kPayload;
  done_ = 0;
  dropping_ = false;
  if (!fragment) {
    carry_ = buffers_.memory.NewBuffer(header_.length);
    dropping_ = !carry_;
  }
  return true;
}

// Where the next byte of payload goes, or null if it is to be dropped.
Body* StreamDecoder::Sink(LinkHandler& handler, size_t& offset) {
  offset = done_;
  if (dropping_ || carry_) return carry_.get();
  Body* target = handler.Target(header_);
  dropping_ = target == nullptr;
  offset += core::OffsetOf(header_);
  return target;
}

void StreamDecoder::Finish(LinkHandler& handler) {
  state_ = State::kHeader;
  if (dropping_) {
    handler.OnDropped(header_);
  } else if (carry_) {
    const core::Segments payload = carry_->segments();
    buffers_.spent.Add(std::move(carry_));
    handler.OnPayload(header_, payload);
  } else {
    handler.OnPlaced(header_);
  }
}

void StreamDecoder::Feed(Input& input, LinkHandler& handler) {
  const size_t came = std::exchange(placed_, 0) + input.size();
  while (state_ != State::kStopped && (input.size() != 0 || wants_feed()) && handler.CanReceive()) {
    if (state_ == State::kHeader && !TakeHeader(input, handler)) continue;
    size_t offset = 0;
    Body* sink = Sink(handler, offset);
    input.Take(std::min(input.size(), missing()), [&](const std::byte* data, size_t size) {
      const Segment from{data, size};
      if (sink != nullptr) core::CopySegments(sink->segments(), offset, {&from, 1}, 0, size);
      offset += size;
      done_ += size;
    });
    if (missing() == 0) Finish(handler);
  }
  if (came != 0 && missing() != 0) handler.OnPart(header_, std::min<size_t>(came, done_));
}

size_t StreamDecoder::Destination(LinkHandler& handler, std::span<Segment> out) {
  size_t offset = 0;
  Body* sink = missing() != 0 ? Sink(handler, offset) : nullptr;
  size_t count = 0;
  if (sink == nullptr) return count;
  core::ForEachPiece(sink->segments(), offset, missing(), [&](const std::byte* data, size_t size) {
    if (count < out.size()) out[count++] = {data, size};
  });
  return count;
}

}  // namespace neap::transports
