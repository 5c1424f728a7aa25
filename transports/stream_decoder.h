// Cuts a byte stream into frames, for transports that do not keep their boundaries.
//
// Frames that arrive whole are passed on where they lie. The rest of one that does not is read
// straight to where it belongs: a fragment into its message, any other into memory of its own.
// So between frames a link holds no buffer. Owner thread only.
#ifndef NEAP_TRANSPORTS_STREAM_DECODER_H_
#define NEAP_TRANSPORTS_STREAM_DECODER_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/link/link.h"
#include "core/link/link_memory.h"

namespace neap::transports {

// Bytes that have been read and not yet decoded. It owns neither them nor their list.
class Input {
 public:
  Input() = default;
  Input(const core::Segment* segments, size_t offset, size_t size)
      : segment_(segments), offset_(offset), size_(size) {}

  size_t size() const { return size_; }

  // Consumes `size` bytes, calling `visit(data, size)` for each piece.
  template <typename Visit>
  void Take(size_t size, Visit&& visit) {
    for (size_ -= size; size != 0;) {
      while (offset_ >= segment_->size) offset_ -= segment_++->size;
      const size_t piece = std::min(size, segment_->size - offset_);
      visit(static_cast<const std::byte*>(segment_->data) + offset_, piece);
      offset_ += piece;
      size -= piece;
    }
  }

 private:
  const core::Segment* segment_ = nullptr;
  size_t offset_ = 0;
  size_t size_ = 0;
};

// What the decoders of one transport share.
struct StreamBuffers {
  core::LinkMemory memory;
  core::SpentBuffers spent;  // The transport clears it in Recycle().
};

class StreamDecoder {
 public:
  explicit StreamDecoder(StreamBuffers& buffers) : buffers_(buffers) {}

  // Passes on frames until the input is used up, the batch is full or Stop() is called. A frame
  // may then be complete and still held: see wants_feed().
  void Feed(Input& input, core::LinkHandler& handler);
  bool wants_feed() const { return state_ == State::kPayload && missing() == 0; }

  bool in_frame() const { return state_ == State::kPayload || header_fill_ != 0; }
  // The length of the fragment that it is in the middle of, or 0.
  size_t fragment_length() const {
    const bool inside = state_ == State::kPayload && header_.type == core::FrameType::kFragment;
    return inside ? header_.length : 0;
  }
  // How much of the current payload has not come yet.
  size_t missing() const { return state_ == State::kPayload ? header_.length - done_ : 0; }

  // Lists where the missing bytes may be read to, or a prefix of them, and returns the count.
  // It is 0 if they are to be fed like any others.
  size_t Destination(core::LinkHandler& handler, std::span<core::Segment> out);
  // That many were read to the destination. Feed() must follow, even with no input.
  void OnPlaced(size_t size) {
    done_ += size;
    placed_ = size;
  }

  void ExpectSeals() { sealed_ = true; }  // As Link::ExpectSeals().
  bool sealed() const { return sealed_; }
  void Stop();

 private:
  enum class State : uint8_t { kHeader, kPayload, kStopped };

  bool Gather(Input& input, std::byte* header, size_t size);
  bool TakeHeader(Input& input, core::LinkHandler& handler);
  core::Body* Sink(core::LinkHandler& handler, size_t& offset);
  void Finish(core::LinkHandler& handler);

  StreamBuffers& buffers_;
  State state_ = State::kHeader;
  bool dropping_ = false;
  bool sealed_ = false;
  uint8_t header_fill_ = 0;
  uint32_t done_ = 0;
  uint32_t placed_ = 0;  // Since the last Feed().
  core::BodyRef carry_;
  core::FrameHeader header_;  // Its bytes gather here, and count only once it has been checked.
};

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_STREAM_DECODER_H_
