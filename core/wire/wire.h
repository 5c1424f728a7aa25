// The frames that cross a link. docs/wire.md describes them for readers without the source.
#ifndef NEAP_CORE_WIRE_WIRE_H_
#define NEAP_CORE_WIRE_WIRE_H_

#include <bit>
#include <compare>
#include <cstddef>
#include <cstdint>

#include "core/base/base.h"

namespace neap::core {

static_assert(std::endian::native == std::endian::little, "headers are copied as they lie");

// frames.h says what each type carries.
enum class FrameType : uint8_t {
  kHello = 1,
  kPacked = 2,
  kBegin = 3,
  kFragment = 4,
  kSkip = 5,
  kStatus = 6,
  kSynced = 7,  // Every flow has been restated on this new link.
  kProbe = 8,
  kProbeReply = 9,
  kGoodbye = 10,  // The statuses before it are final.
  kAsk = 11,
  kAnswer = 12,
  kFinish = 13,
  kChallenge = 14,
  kProof = 15,
  kPromote = 16,
  // These three only if both hellos offer credit.
  kWant = 17,
  kRetire = 18,
  kRetired = 19,
  kHandOver = 20,  // Only after a status has said that the flow takes it.
  // These two only if both ends offer encryption.
  kChoice = 21,
  kTls = 22,
};

// The low bits of a header's flags. What a bit means depends on the frame's type.
enum FrameFlags : uint8_t {
  // On the frames of a flow.
  kHasAck = 1,
  kAckWanted = 2,
  // On a want.
  kTentative = 4,
  // On the fragments of a transfer. An ask has the first too.
  kOfWrite = 4,
  kOfRead = 8,
  // On an ask.
  kKeyWanted = 1,
  kReplyWanted = 2,
  // On a status.
  kPaused = 1,
  kRefused = 2,
  kResend = 4,
  kBegun = 8,
};

// Flows to one port in different lanes are independent, so one can overtake the other.
enum class Lane : uint8_t { kBulk = 0, kUrgent = 1 };
inline constexpr Lane kLastLane = Lane::kUrgent;

// Names a flow within one direction of a connection.
class FlowId {
 public:
  constexpr FlowId() = default;
  constexpr FlowId(uint16_t port, Lane lane) : bits_(port | static_cast<uint32_t>(lane) << 16) {}

  constexpr uint16_t port() const { return static_cast<uint16_t>(bits_); }
  constexpr Lane lane() const { return static_cast<Lane>(bits_ >> 16); }
  auto operator<=>(const FlowId&) const = default;

 private:
  uint32_t bits_ = 0;
};

enum class Verdict : uint16_t {
  kNone = 0,
  kNoSuchPort = 1,
  kTooLarge = 2,
  kDraining = 3,
  kNotAllowed = 4,
};

enum class Reply : uint16_t {
  kFrames = 0,   // Use fragments, unless all the bytes of a write are in place already.
  kKey = 1,      // Use the device.
  kDenied = 2,   // The cookie does not allow it. Nothing was touched.
  kRevoked = 3,  // The range was revoked after bytes had begun to move.
  kClosing = 4,  // The owner is closing. Nothing was touched.
};

struct AskPayload {
  neap_cookie cookie{};
  uint64_t offset = 0;
};
static_assert(sizeof(AskPayload) == 40);

struct KeyPayload {
  uint64_t address = 0;  // Of the transfer's first byte.
  uint64_t key = 0;
};

// A header as it lies on the wire. Code reads and writes it through the views in frames.h.
struct FrameHeader {
  // The high bits of `flags` hold the lanes: two for each of the two flows.
  FlowId flow() const { return {port, static_cast<Lane>(flags >> 4 & 3)}; }
  FlowId acked_flow() const { return {ack_port, static_cast<Lane>(flags >> 6)}; }
  void set_flow(FlowId id) {
    port = id.port();
    flags |= static_cast<uint8_t>(id.lane()) << 4;
  }
  void set_ack(FlowId id, uint64_t expected) {
    ack_port = id.port();
    ack = static_cast<uint32_t>(expected);
    flags |= kHasAck | static_cast<uint8_t>(id.lane()) << 6;
  }

  FrameType type{};
  uint8_t flags = 0;
  uint16_t port = 0;    // The flow's destination port.
  uint32_t length = 0;  // Of the payload that follows.
  // The meaning of these six depends on the type.
  uint64_t sequence = 0;
  uint32_t count = 0;
  uint32_t size = 0;
  uint16_t detail = 0;
  uint16_t ack_port = 0;
  uint32_t ack = 0;
  // Two checksums, so that a length is trusted before its bytes are awaited, placed or dropped.
  uint32_t payload_crc = 0;
  uint32_t header_crc = 0;
};
inline constexpr size_t kFrameHeaderSize = 40;
static_assert(sizeof(FrameHeader) == kFrameHeaderSize);
// On a sealed link two tags take the place of the checksums.
inline constexpr size_t kSealedHeaderSize = 64;
inline constexpr size_t kSealGrowth = kSealedHeaderSize - kFrameHeaderSize;

struct RecordHeader {
  uint16_t source_port = 0;
  uint16_t header_size = 0;
  uint32_t payload_size = 0;
};
static_assert(sizeof(RecordHeader) == 8);

inline constexpr uint64_t kMagic = 0x0a1a0a0d'5041454e;  // "NEAP\r\n\x1a\n"
inline constexpr uint32_t kWireVersion = 1;
inline constexpr size_t kMaxHelloSize = 2 * kKiB;
inline constexpr size_t kMinFrameSize = kPageSize;  // Every link takes a payload this large.
inline constexpr size_t kMaxFrameSize = 128 * kKiB;
inline constexpr uint32_t kMaxPackedCount = 256;
inline constexpr uint32_t kMaxTransfers = 32;  // Asked for and not finished, in each direction.
inline constexpr size_t kMaxTransferPayload = 256;  // Of an ask or an answer, which may grow.

// What a message counts against windows and credit. The constant stands for the receiver's
// bookkeeping, so that empty messages are not free.
constexpr size_t Weight(size_t bytes) { return bytes + 128; }
// No first allowance is less than this, which fits a page with any header.
inline constexpr size_t kMinAllowance = 4 * kKiB + 512;
// No flow has more credit than this, so that the difference of two counts fits 31 bits.
inline constexpr size_t kMaxCredit = 1536 * kMiB;

// CRC32C, in steps.
class Crc {
 public:
  void Add(const void* data, size_t size);
  void Add(Segments segments) {
    for (const Segment& segment : segments) Add(segment.data, segment.size);
  }
  uint32_t value() const { return ~state_; }

 private:
  uint32_t state_ = ~uint32_t{0};
};

uint32_t HeaderCrc(const FrameHeader& header);

}  // namespace neap::core

#endif  // NEAP_CORE_WIRE_WIRE_H_
