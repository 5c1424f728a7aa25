// What the two processes of a link agree on. docs/shared-memory.md explains how it is used.
#ifndef NEAP_TRANSPORTS_SHM_LAYOUT_H_
#define NEAP_TRANSPORTS_SHM_LAYOUT_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/base/base.h"
#include "transports/shm/ring.h"

namespace neap::transports::shm {

inline constexpr uint64_t kSetupMagic = 0x6d68732d'7061656e;  // "neap-shm"
inline constexpr uint64_t kBlockMagic = 0x6b6c622d'7061656e;  // "neap-blk"
inline constexpr uint32_t kLayoutVersion = 1;

enum Side : uint8_t { kDialler, kAcceptor };
constexpr Side Other(Side side) { return side == kDialler ? kAcceptor : kDialler; }

// Each direction has three rings. The small one is always there; the others come and go.
enum Tier : uint8_t { kSmall, kMedium, kLarge };
inline constexpr size_t kTierCount = 3;

// Each side has these three records, a cache line each, because different parties write them at
// different rates.
enum RecordKind : uint8_t { kBellRecord, kReleaseRecord, kStatusRecord };
inline constexpr size_t kRecordsPerSide = 3;

enum Awaited : uint8_t { kData = 1, kRoom = 2 };

struct BellRecord {
  Word awaited;  // What this side sleeps on. Whoever clears it owes a byte on the socket.
  Word wanted;   // The tier that the other side would like to write to, or 0.
};
struct ReleaseRecord {
  std::array<Word, kTierCount> released;  // Of the rings that this side reads.
  Word returned;  // A slot's bit flips when this side is done with the block that it was lent.
};
struct StatusRecord {
  std::array<uint64_t, kTierCount> status;  // The lock and attached bits of those that it writes.
};

// The first packet each way. The dialler's comes with the memfd.
struct Setup {
  uint64_t magic = kSetupMagic;  // These two come first in every version.
  uint32_t version = kLayoutVersion;
  uint32_t ring_size = 0;  // The dialler's lays the file out; the answer may lower what is used.
  std::array<std::array<uint32_t, kRecordsPerSide>, 2> records{};  // Their offsets, by side.
};
static_assert(sizeof(Setup) == 40);

// What is really sent. The first release sends only the Setup, and its read cuts the rest off.
struct NamedSetup {
  Setup setup;
  uint64_t dialler_id = 0;
};

// A later packet, which comes with a block's memfd. With a size of 0 it withdraws the block.
struct BlockOffer {
  uint64_t magic = kBlockMagic;
  uint32_t name = 0;
  uint32_t size = 0;
};
inline constexpr size_t kBlockSlots = 64;
constexpr size_t SlotOf(uint32_t name) { return name % kBlockSlots; }

// Room for the records even at a page each. Only the pages up to the last record are touched.
inline constexpr size_t kRecordAreaSize = 32 * core::kKiB;
// With one page of records, an idle link has 16 KiB. A message of 4 KiB still fits in one frame.
inline constexpr size_t kSmallRingSize = 6 * core::kKiB;
inline constexpr size_t kElasticStart = 64 * core::kKiB;

inline constexpr size_t kRingSizeStep = 4 * core::kPageSize;
inline constexpr size_t kMinRingSize = 128 * core::kKiB;
inline constexpr size_t kMaxRingSize = 16 * core::kMiB;

// The rings that come and go start at a multiple of this, so no larger page can free them.
inline constexpr size_t kMaxPageSize = kElasticStart;

// A ring size of which this is a divisor gives each medium and large ring whole pages of its own.
inline size_t RingSizeStepHere() { return 4 * core::SystemPageSize(); }

constexpr bool IsRingSize(size_t size) {
  return size >= kMinRingSize && size <= kMaxRingSize && size % kRingSizeStep == 0;
}
constexpr size_t TierSize(Tier tier, size_t ring_size) {
  if (tier == kSmall) return kSmallRingSize;
  return tier == kMedium ? ring_size / 4 : ring_size;
}
constexpr size_t TierOffset(Side writer, Tier tier, size_t ring_size) {
  if (tier == kSmall) return kRecordAreaSize + writer * kSmallRingSize;
  const size_t medium = TierSize(kMedium, ring_size);
  return kElasticStart + writer * (medium + ring_size) + (tier == kLarge ? medium : 0);
}
constexpr size_t FileSize(size_t ring_size) {
  return TierOffset(kAcceptor, kLarge, ring_size) + ring_size;
}

}  // namespace neap::transports::shm

#endif  // NEAP_TRANSPORTS_SHM_LAYOUT_H_
