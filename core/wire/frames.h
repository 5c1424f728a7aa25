// A typed view of each kind of frame, in which every field has one meaning.
//
// From() reads a header of the matching type, and ToHeader() makes one. The length and the
// checksums are left to the FrameBuilder, so ToHeader() ignores a field that stands for the length.
#ifndef NEAP_CORE_WIRE_FRAMES_H_
#define NEAP_CORE_WIRE_FRAMES_H_

#include <cstddef>
#include <cstdint>

#include "core/wire/wire.h"

namespace neap::core {

constexpr uint8_t FlagIf(bool condition, FrameFlags flag) { return condition ? flag : 0; }
inline bool HasFlag(const FrameHeader& header, FrameFlags flag) {
  return (header.flags & flag) != 0;
}

inline FrameHeader OfFlow(FlowId flow, FrameHeader header) {
  header.set_flow(flow);
  return header;
}

// The frames of a flow, from its sender.

// Whole messages, each a RecordHeader and its bytes.
struct PackedFrame {
  static PackedFrame From(const FrameHeader& header) {
    return {header.flow(), header.sequence, header.count, header.size, header.length};
  }
  FrameHeader ToHeader() const {
    return OfFlow(flow,
                  {.type = FrameType::kPacked, .sequence = first, .count = count, .size = backlog});
  }
  size_t weight() const { return length + count * (Weight(0) - sizeof(RecordHeader)); }

  FlowId flow;
  uint64_t first = 0;
  uint32_t count = 0;
  uint32_t backlog = 0;  // With credit: the weight that the sender would send after this frame.
  uint32_t length = 0;
};

// Opens a message that comes in fragments. The frame's payload is the message's header.
struct BeginFrame {
  static BeginFrame From(const FrameHeader& header) {
    return {header.flow(), header.sequence, header.detail,
            header.size,   header.count,    header.length};
  }
  FrameHeader ToHeader() const {
    return OfFlow(flow, {.type = FrameType::kBegin,
                         .sequence = sequence,
                         .count = backlog,
                         .size = payload_size,
                         .detail = source_port});
  }
  size_t weight() const { return Weight(size_t{header_size} + payload_size); }

  FlowId flow;
  uint64_t sequence = 0;
  uint16_t source_port = 0;
  uint32_t payload_size = 0;
  uint32_t backlog = 0;  // As in a PackedFrame.
  uint32_t header_size = 0;
};

// A whole message whose payload lies in a block, which the link lends to the receiver. The frame's
// payload is the block's name, and then the message's header.
struct HandOverFrame : BeginFrame {
  using Name = uint32_t;

  static HandOverFrame From(const FrameHeader& header) {
    HandOverFrame frame{BeginFrame::From(header)};
    frame.header_size -= sizeof(Name);
    return frame;
  }
  FrameHeader ToHeader() const {
    FrameHeader header = BeginFrame::ToHeader();
    header.type = FrameType::kHandOver;
    return header;
  }
};

// Part of the payload of a message that a BeginFrame has opened.
struct FragmentFrame {
  static FragmentFrame From(const FrameHeader& header) {
    return {header.flow(), header.sequence, header.size, header.length};
  }
  FrameHeader ToHeader() const {
    return OfFlow(flow, {.type = FrameType::kFragment, .sequence = sequence, .size = offset});
  }

  FlowId flow;
  uint64_t sequence = 0;
  uint32_t offset = 0;
  uint32_t length = 0;
};

// Messages that the sender has given up.
struct SkipFrame {
  static SkipFrame From(const FrameHeader& header) {
    return {header.flow(), header.sequence, header.count};
  }
  FrameHeader ToHeader() const {
    return OfFlow(flow, {.type = FrameType::kSkip, .sequence = first, .count = count});
  }

  FlowId flow;
  uint64_t first = 0;
  uint32_t count = 0;
};

// Announces a message for which the sender lacks credit. It is owed a status.
struct WantFrame {
  static WantFrame From(const FrameHeader& header) {
    return {header.flow(), header.detail, header.size, header.count,
            (header.flags & kTentative) != 0};
  }
  FrameHeader ToHeader() const {
    return OfFlow(flow, {.type = FrameType::kWant,
                         .flags = tentative ? uint8_t{kTentative} : uint8_t{},
                         .count = backlog,
                         .size = payload_size,
                         .detail = header_size});
  }
  size_t weight() const { return Weight(size_t{header_size} + payload_size); }

  FlowId flow;
  uint16_t header_size = 0;
  uint32_t payload_size = 0;
  uint32_t backlog = 0;    // The weight that the sender would send, with this message.
  bool tentative = false;  // Its send is blocked, and may yet have to wait for the sender's budget.
};

// Ends a flow. Its sender says nothing more of it until kRetired has come back, and then numbers
// its messages anew. Both frames consist of their type and the flow.
inline FrameHeader RetireFrame(FlowId flow) { return OfFlow(flow, {.type = FrameType::kRetire}); }
inline FrameHeader RetiredFrame(FlowId flow) { return OfFlow(flow, {.type = FrameType::kRetired}); }

// Any frame from a flow's sender may carry an ack for a flow in the other direction: see
// FrameHeader::set_ack().
struct Ack {
  static bool IsOn(const FrameHeader& header) { return HasFlag(header, kHasAck); }
  static Ack From(const FrameHeader& header) { return {header.acked_flow(), header.ack}; }

  FlowId flow;
  uint32_t expected = 0;  // The low bits of the number that the receiver expects next.
};

// And it may say that the sender waits for the frame's own ack, which should then not be put off.
inline bool WantsAck(const FrameHeader& header) { return HasFlag(header, kAckWanted); }
inline void AskForAck(FrameHeader& header) { header.flags |= kAckWanted; }

// The state of a flow, from its receiver. It acknowledges all before `expected`.
struct StatusFrame {
  // More flags, in `ack_port`.
  static constexpr uint16_t kLeased = 1;
  static constexpr uint16_t kAnswers = 2;
  static constexpr uint16_t kTakesBlocks = 4;

  static StatusFrame From(const FrameHeader& header) {
    return {.flow = header.flow(),
            .expected = header.sequence,
            .received = header.size,
            .rejected = header.count,
            .verdict = static_cast<Verdict>(header.detail),
            .limit = header.ack,
            .leased = (header.ack_port & kLeased) != 0,
            .answers = (header.ack_port & kAnswers) != 0,
            .takes_blocks = (header.ack_port & kTakesBlocks) != 0,
            .paused = HasFlag(header, kPaused),
            .refused = HasFlag(header, kRefused),
            .resend = HasFlag(header, kResend),
            .begun = HasFlag(header, kBegun)};
  }
  FrameHeader ToHeader() const {
    const int flags = FlagIf(paused, kPaused) | FlagIf(refused, kRefused) |
                      FlagIf(resend, kResend) | FlagIf(begun, kBegun);
    return OfFlow(
        flow, {.type = FrameType::kStatus,
               .flags = static_cast<uint8_t>(flags),
               .sequence = expected,
               .count = rejected,
               .size = received,
               .detail = static_cast<uint16_t>(verdict),
               .ack_port = static_cast<uint16_t>((leased ? kLeased : 0) | (answers ? kAnswers : 0) |
                                                 (takes_blocks ? kTakesBlocks : 0)),
               .ack = limit});
  }

  FlowId flow;
  uint64_t expected = 0;
  uint32_t received = 0;  // How many bytes of that message have come.
  uint32_t rejected = 0;  // How many messages, from that one on, will never be delivered.
  Verdict verdict = Verdict::kNone;  // Why they will not.
  // With credit, the low bits of the weight that the flow may have started on this link in all.
  // Without, the weight that it may have in flight, or 0 for any.
  uint32_t limit = 0;
  bool leased = false;   // Room is set aside for that credit. Otherwise it is a first allowance.
  bool answers = false;  // A WantFrame has come since the last status.
  bool takes_blocks = false;  // A HandOverFrame may be sent.
  // The flow is held back. Without credit that means: finish this message, but start no other.
  bool paused = false;
  bool refused = false;  // Data is being dropped for lack of memory.
  bool resend = false;   // Data was dropped: go back to the stated position.
  bool begun = false;    // The expected message has been admitted, and needs no second BeginFrame.
};

// The frames of one-sided transfers.

inline bool IsOfTransfer(const FrameHeader& header) {
  if (header.type == FrameType::kFragment)
    return HasFlag(header, kOfWrite) || HasFlag(header, kOfRead);
  return header.type >= FrameType::kAsk && header.type <= FrameType::kFinish;
}

// Starts a transfer, or takes it up again on a new link. The payload is an AskPayload.
struct AskFrame {
  static AskFrame From(const FrameHeader& header) {
    return {.transfer = header.sequence,
            .size = header.size,
            .received = header.count,
            .write = HasFlag(header, kOfWrite),
            .key_wanted = HasFlag(header, kKeyWanted),
            .reply_wanted = HasFlag(header, kReplyWanted)};
  }
  FrameHeader ToHeader() const {
    const int flags = FlagIf(write, kOfWrite) | FlagIf(key_wanted, kKeyWanted) |
                      FlagIf(reply_wanted, kReplyWanted);
    return {.type = FrameType::kAsk,
            .flags = static_cast<uint8_t>(flags),
            .sequence = transfer,
            .count = received,
            .size = size};
  }
  // Whether the fragments of a write come straight behind it.
  bool data_follows() const { return write && !key_wanted && !reply_wanted; }

  uint64_t transfer = 0;
  uint32_t size = 0;
  uint32_t received = 0;  // How many bytes a reader has already.
  bool write = false;
  bool key_wanted = false;    // The initiator's device could move the bytes.
  bool reply_wanted = false;  // A writer waits to hear where to go on.
};

// The owner's answer to an ask. With Reply::kKey, the payload is a KeyPayload.
struct AnswerFrame {
  static AnswerFrame From(const FrameHeader& header) {
    return {header.sequence, static_cast<Reply>(header.detail), header.count};
  }
  FrameHeader ToHeader() const {
    return {.type = FrameType::kAnswer,
            .sequence = transfer,
            .count = written,
            .detail = static_cast<uint16_t>(reply)};
  }

  uint64_t transfer = 0;
  Reply reply = Reply::kFrames;
  uint32_t written = 0;  // How many bytes of a write are in place.
};

// All transfers before `end` are over.
struct FinishFrame {
  static FinishFrame From(const FrameHeader& header) { return {header.sequence}; }
  FrameHeader ToHeader() const { return {.type = FrameType::kFinish, .sequence = end}; }

  uint64_t end = 0;
};

// Part of a transfer's bytes: from the initiator for a write, and from the owner for a read.
struct TransferFragment {
  static TransferFragment From(const FrameHeader& header) {
    return {header.sequence, HasFlag(header, kOfWrite), header.size, header.length};
  }
  FrameHeader ToHeader() const {
    return {.type = FrameType::kFragment,
            .flags = write ? kOfWrite : kOfRead,
            .sequence = transfer,
            .size = offset};
  }

  uint64_t transfer = 0;
  bool write = false;
  uint32_t offset = 0;
  uint32_t length = 0;
};

// For transports, to which the two kinds of fragment are alike.

// Where in its body the payload of a fragment belongs.
inline uint32_t OffsetOf(const FrameHeader& fragment) { return fragment.size; }

// Whether the payload of a fragment lies in a range that its sender has exposed.
inline bool IsOfRead(const FrameHeader& fragment) { return HasFlag(fragment, kOfRead); }

// The header for at most `limit` bytes from the front of a fragment. Only the last piece asks for
// an ack. The checksums are not renewed, so this is for links that have none.
inline FrameHeader FrontOf(FrameHeader fragment, size_t limit) {
  if (fragment.length > limit) {
    fragment.length = static_cast<uint32_t>(limit);
    fragment.flags &= ~kAckWanted;
  }
  return fragment;
}

// The header for what is left behind the first `length` bytes, which have taken any ack along.
inline FrameHeader RestOf(FrameHeader fragment, uint32_t length) {
  fragment.flags &= ~kHasAck;
  fragment.size += length;
  fragment.length -= length;
  return fragment;
}

// The frames that set a link up.

// Any frame of the handshake. The payload of a hello begins with its sender's proof, if any.
struct HandshakeFrame {
  static bool Matches(const FrameHeader& header) {
    return (header.type == FrameType::kHello || header.type == FrameType::kChallenge ||
            header.type == FrameType::kProof || header.type == FrameType::kChoice ||
            header.type == FrameType::kTls) &&
           header.sequence == kMagic &&
           header.length <= (header.type == FrameType::kTls ? kMinFrameSize : kMaxHelloSize);
  }
  static HandshakeFrame From(const FrameHeader& header) { return {header.type, header.size}; }
  FrameHeader ToHeader() const { return {.type = type, .sequence = kMagic, .size = proof_size}; }

  FrameType type = FrameType::kHello;
  uint32_t proof_size = 0;
};

// Makes a trial link the connection's own.
struct PromoteFrame {
  static PromoteFrame From(const FrameHeader& header) {
    return {header.sequence, header.detail != 0};
  }
  FrameHeader ToHeader() const {
    return {.type = FrameType::kPromote,
            .sequence = generation,
            .detail = static_cast<uint16_t>(failback)};
  }

  uint64_t generation = 0;
  bool failback = false;  // The old link works, and this one is on a better path.
};

}  // namespace neap::core

#endif  // NEAP_CORE_WIRE_FRAMES_H_
