// Assembles the frames of one Link::Write(). Owner thread only; a node has one.
//
// A link may take only some of them, so building changes no protocol state: each frame carries a
// receipt that says what to change once it has been taken.
#ifndef NEAP_CORE_FLOW_FRAME_BUILDER_H_
#define NEAP_CORE_FLOW_FRAME_BUILDER_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <span>

#include "core/flow/send_queue.h"
#include "core/link/link.h"
#include "core/wire/wire.h"

namespace neap::core {

struct SendFlow;
struct ReceiveFlow;

// What the two ends of a link have agreed on, for frames in one direction.
struct Terms {
  uint32_t frame_size = kMinFrameSize;
  uint32_t fragment_size = kMinFrameSize;
  bool checksums = true;
  bool header_checksums = true;  // Not negotiable: off only where bytes cannot be damaged.
  bool credit = false;           // The frames of credit and of retired flows may be used.
  bool takes_blocks = false;     // This end can borrow the peer's.
};

struct Receipt {
  FrameType type{};
  // A transfer's frame. Its header says what to change, and the rest is unused.
  bool one_sided = false;
  ReceiveFlow* acked = nullptr;  // The flow whose ack or status the frame carries.
  SendFlow* flow = nullptr;      // The flow whose data it carries.
  Cursor cursor;                 // Where that flow stands after the frame.
};

// The arrays are left uninitialised, so that a quiet node never touches most of them.
class FrameBuilder {  // NOLINT(*-member-init)
 public:
  static constexpr size_t kMaxFrames = 256;

  void Reset(const Terms& terms, Room room) {
    terms_ = terms;
    terms_.frame_size = std::min<size_t>(terms.frame_size, room.frame_size);
    terms_.fragment_size = std::min<size_t>(terms.fragment_size, room.fragment_size);
    room_ = room.bytes;
    most_frames_ = std::clamp<size_t>(room.frames, 1, kMaxFrames);
    frame_count_ = segment_count_ = size_ = 0;
    staged_ = staging_.data();
  }

  const Terms& terms() const { return terms_; }
  size_t room() const { return room_; }
  size_t size() const { return size_; }
  bool empty() const { return frame_count_ == 0; }
  // Whether another frame may be opened. It can then be filled up to the terms' sizes.
  bool HasRoom() const {
    return (size_ < room_ || empty()) && frame_count_ < most_frames_ &&
           segments_left() >= kSegmentsPerFrame &&
           kFrameHeaderSize + terms_.frame_size <= static_cast<size_t>(staging_.end() - staged_);
  }
  size_t segments_left() const { return segments_.size() - segment_count_; }

  Receipt& Open() {
    first_segment_ = segment_count_;
    run_ = header_ = staged_;
    staged_ += kFrameHeaderSize;
    referred_ = 0;
    // Field by field: zeroing it all would take a string instruction.
    Receipt& receipt = receipts_[frame_count_];
    receipt.one_sided = false;
    receipt.acked = nullptr;
    receipt.flow = nullptr;
    return receipt;
  }
  // Of the open frame's payload.
  size_t length() const { return staged_ - header_ - kFrameHeaderSize + referred_; }

  // Room for `size` bytes of payload, which the caller fills.
  std::byte* Stage(size_t size) {
    staged_ += size;
    return staged_ - size;
  }
  template <typename Payload>
  void Append(const Payload& payload) {
    std::memcpy(Stage(sizeof payload), &payload, sizeof payload);
  }
  // Adds payload that stays where it is. It takes up to two segments, and Finish() one more.
  void Refer(const void* data, size_t size) {
    EndRun();
    segments_[segment_count_++] = {data, size};
    referred_ += size;
  }

  // Refers to as much of the body from `offset` on as one fragment takes.
  void ReferToFragment(const Body& body, size_t offset);

  // Fills in the length and the checksums. `body` is set for a fragment.
  void Finish(FrameHeader header, Body* body = nullptr);

  // Adds whole frames for the rest of a transfer's body. False if there is no room for all.
  bool AddTransferFragments(uint64_t id, bool write, Body& body, size_t offset);

  std::span<const OutFrame> frames() const { return {frames_.data(), frame_count_}; }
  std::span<const Receipt> receipts() const { return {receipts_.data(), frame_count_}; }

 private:
  static constexpr size_t kSegmentsPerFrame = 80;

  void EndRun() {
    if (staged_ != run_) segments_[segment_count_++] = {run_, static_cast<size_t>(staged_ - run_)};
    run_ = staged_;
  }

  Terms terms_;
  size_t room_ = 0;
  size_t most_frames_ = 0;
  size_t size_ = 0;
  size_t frame_count_ = 0;
  size_t segment_count_ = 0;

  // The open frame.
  size_t first_segment_ = 0;
  size_t referred_ = 0;
  std::byte* header_ = nullptr;
  std::byte* run_ = nullptr;  // Where the staged bytes begin that are in no segment yet.
  std::byte* staged_ = nullptr;

  std::array<OutFrame, kMaxFrames> frames_;
  std::array<Receipt, kMaxFrames> receipts_;
  std::array<Segment, 1024> segments_;  // IOV_MAX
  alignas(64) std::array<std::byte, 2 * kMaxFrameSize> staging_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_FRAME_BUILDER_H_
