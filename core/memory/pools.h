// The memory that the core and the transports need. plugins/ implements these over the plugin ABI.
//
// Ownership: a pool owns its regions and must outlive all that it handed out. Its arena and its
//   PoolCounters must outlive it. It keeps its plugin loaded.
// Threading: one thread at a time, normally the node's owner.
#ifndef NEAP_CORE_MEMORY_POOLS_H_
#define NEAP_CORE_MEMORY_POOLS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "core/base/base.h"
#include "core/base/stats.h"
#include "core/base/status.h"

namespace neap::core {

struct Region {
  std::byte* data = nullptr;  // Null for device memory, which the CPU cannot address.
  uint64_t address = 0;       // What alignment is judged by. For host memory it equals `data`.
  size_t size = 0;
  void* handle = nullptr;  // The arena's own.
};

enum class Urgency : uint8_t {
  kRoutine,  // Release what has been idle for long enough, in one small step.
  kNow,      // The budget is short: release all that can go, even below a pool's minimum.
};

// Where a pool's memory comes from: private mappings, registered ones, a memfd or a device.
// An arena maps, registers and charges, so the budget holds whatever a plugin does.
class Arena {
 public:
  virtual ~Arena() = default;

  // `alignment` is a hint: the region may come back with less, though host memory is always
  // page-aligned. On failure nothing is held, and the code gives the real cause.
  virtual neap_status Map(size_t size, size_t alignment, Region& region) = 0;
  // On failure the region stays mapped and charged.
  virtual neap_status Unmap(const Region& region) = 0;
  // Whether everything up to `fence` is over, so that no device or peer can touch that memory.
  virtual bool FencePassed(uint64_t fence) = 0;

  // The rest is as in neap_plugin_host. An arena without it keeps its regions whole, and one with
  // it serves a single pool.
  virtual bool Discard(const Region& /*region*/, size_t /*offset*/, size_t /*size*/) {
    return true;
  }
  virtual bool Populate(const Region& /*region*/, size_t /*offset*/, size_t /*size*/) {
    return true;
  }
  virtual bool has_put_off() const { return false; }
  // Carries out one short step of the discards that it has put off. True if more could follow now.
  virtual bool Flush(Urgency /*urgency*/) { return false; }
  virtual uint64_t Reserve(size_t /*size*/) { return 0; }
  virtual neap_status MapAt(uint64_t /*address*/, size_t /*size*/, bool /*huge*/,
                            Region& /*region*/) {
    return NEAP_INVALID_ARGUMENT;
  }
  // How much of its regions has no memory.
  size_t absent() const { return absent_; }

 protected:
  void CountAbsent(size_t before, size_t after) { absent_ += after - before; }

 private:
  size_t absent_ = 0;
};

// Memory for messages that the application may keep is placed apart from what passes through.
enum class Lifetime : uint8_t { kPassing, kKept };

inline constexpr uint64_t kNoFence = 0;  // For memory that no device or peer was given.

struct Footprint {
  size_t in_use = 0;
  size_t cached = 0;
  size_t hot = 0;
  size_t stranded = 0;  // Part of `cached`.
  size_t padding = 0;   // Part of `in_use`.
};

class PoolFactory;

// A pool adds to the counters in its PoolCounters as things happen. The gauges are left to the
// PoolSet, which sums footprint() over the pools that share them.
class Pool {
 public:
  virtual ~Pool() = default;

  // Returns when to call again, or kNever if nothing can be released until more is freed.
  // With nothing due it is cheap, and makes no system call.
  virtual Time Shrink(Time now, Urgency urgency) = 0;
  virtual Footprint footprint() const = 0;  // Cheap.
  virtual size_t unit_size() const = 0;     // The step by which it grows.
  // Takes up the options of a factory of the same plugins.
  virtual void Retune(const PoolFactory& factory) = 0;
};

// A few pages that stay with one poster while it is active, and go back once it has been idle.
class Attachment {
 public:
  virtual ~Attachment() = default;

  // Makes the pages the caller's until Release(); their contents are undefined. Empty if none can
  // be had now. While they are still attached this only tests the status bits.
  virtual std::span<std::byte* const> Acquire() = 0;
  // No work is outstanding in the pages: they may be reclaimed once the idle time has passed.
  virtual void Release(Time now) = 0;
};

// The pages of a region that another process shares, as it does their status word. The pool
// discards them through its arena, under the word's lock, once they have been idle.
class SharedAttachment {
 public:
  virtual ~SharedAttachment() = default;  // Leaves the pages and the word as they are.

  // Call it before each Shrink() of the pool. `idle_since` is kNever while the pages must stay.
  // Returns when it has to be called again, beside the times that the pool asks for.
  virtual Time Review(Time now, Time idle_since, Urgency urgency) = 0;
  // Tries to discard them without waiting for the idle time.
  virtual void Reclaim() = 0;
};

class PagePool : public Pool {
 public:
  // Fills a prefix of `pages` with pages of kPageSize, and returns its length.
  virtual size_t Allocate(std::span<std::byte*> pages, Lifetime lifetime) = 0;
  size_t Allocate(std::span<std::byte*> pages) { return Allocate(pages, Lifetime::kPassing); }
  virtual void Free(std::span<std::byte* const> pages) = 0;

  // Takes no pages yet. `status` is a zeroed word for the lock and attached bits, which must
  // outlive the attachment. Attached pages count as cached between Release() and Acquire().
  virtual std::unique_ptr<Attachment> NewAttachment(size_t page_count, uint64_t* status) = 0;
  // Populates `region` through the arena. Null if that, the plugin or the heap refuses.
  virtual std::unique_ptr<SharedAttachment> AttachShared(const Region& region,
                                                         uint64_t* status) = 0;
};

struct Chunk {
  std::byte* data = nullptr;      // Null in device memory.
  void* region_handle = nullptr;  // Region::handle
  uint64_t offset = 0;            // Within that region.
  uint64_t address = 0;           // Region::address + offset, which names the chunk.
};

class ChunkPool : public Pool {
 public:
  // `size` is a power of two from min_size() to max_size(), and the chunk is aligned to it.
  [[nodiscard]] virtual bool Allocate(size_t size, Lifetime lifetime, Chunk& chunk) = 0;
  [[nodiscard]] bool Allocate(size_t size, Chunk& chunk) {
    return Allocate(size, Lifetime::kPassing, chunk);
  }
  // The chunk stays hot until the arena says that `fence` has passed.
  virtual void Free(uint64_t address, size_t size, uint64_t fence) = 0;
  virtual size_t min_size() const = 0;  // At most kPageSize.
  virtual size_t max_size() const = 0;
};

// The application's own allocator; see neap_node_options. It is asked before the plugin.
struct RecordCallbacks {
  void* context = nullptr;
  void* (*allocate)(void* context, size_t size, size_t alignment, uint64_t resource) = nullptr;
  void (*free)(void* context, void* record, uint64_t resource) = nullptr;
};

inline constexpr size_t kRecordSize = 64;

class RecordPool : public Pool {
 public:
  // A zeroed cache line of kRecordSize, or null.
  virtual void* Allocate(uint64_t resource) = 0;
  // Returns it to where it came from. False for a foreign pointer or a second free.
  virtual bool Free(void* record, uint64_t resource) = 0;
};

// One buffer of a receive ring. It carries its own geometry.
struct Receive {
  Segment* segments = nullptr;  // Writable. The ring owns the array.
  uint32_t segment_count = 0;
  void* handle = nullptr;  // The ring's own.
};

struct RingGeometry {
  size_t header_size = 0;     // If not 0, each receive starts with this many bytes...
  size_t fragment_size = 0;   // ...followed by this many, starting on a page boundary.
  uint32_t max_segments = 0;  // Per receive, the header's included.
  bool swaps_pages = false;   // Each segment of a fragment is a page, which SwapPage() can take.
};

// The strategy that builds receive buffers. Its memory is counted by the pools that it draws on.
class Ring {
 public:
  virtual ~Ring() = default;

  // Fills a prefix of `receives`, each of them whole, and returns its length.
  virtual size_t Acquire(std::span<Receive> receives) = 0;
  // Only the first `bytes` were written, header included: gives the untouched pages back at once.
  virtual void Trim(Receive& receive, size_t bytes) = 0;
  // The page of that segment becomes the caller's. `page` is from the ring's pool of pages.
  virtual void SwapPage(Receive& receive, uint32_t segment, std::byte* page) = 0;
  virtual void Release(std::span<const Receive> receives) = 0;
  // How many receives to post now, by the ring's watermark, when `posted` of `depth` are.
  virtual size_t RefillCount(size_t posted, size_t depth) const = 0;
  // Returns its cache of fragments to the pools.
  virtual void DropCache() = 0;
  virtual const RingGeometry& geometry() const = 0;
};

struct ChunkLimits {
  size_t region_size = 0;     // Instead of the profile's, if not 0: device memory is tiny.
  size_t min_size = 0;        // Likewise.
  size_t huge_page_size = 0;  // 0 if regions may not be on huge pages.
};

// Makes instances of the plugins that a profile names. Immutable, so any thread may use it.
class PoolFactory {
 public:
  virtual ~PoolFactory() = default;

  // `unit_size` replaces the profile's if it is not 0; the pool then has no minimum or maximum.
  virtual absl::StatusOr<std::unique_ptr<PagePool>> NewPagePool(Arena& arena, const Clock& clock,
                                                                PoolCounters& stats,
                                                                size_t unit_size) const = 0;
  virtual absl::StatusOr<std::unique_ptr<ChunkPool>> NewChunkPool(Arena& arena, const Clock& clock,
                                                                  PoolCounters& stats,
                                                                  ChunkLimits limits) const = 0;
  virtual absl::StatusOr<std::unique_ptr<RecordPool>> NewRecordPool(
      Arena& arena, const Clock& clock, PoolCounters& stats, RecordCallbacks callbacks) const = 0;

  // The fragment size is the profile's, reduced if a receive would need more than `max_segments`.
  // The pools must outlive the ring.
  virtual absl::StatusOr<std::unique_ptr<Ring>> NewRing(PagePool& pages, ChunkPool& chunks,
                                                        size_t header_size,
                                                        uint32_t max_segments) const = 0;

  // For Pool::Retune() of a pool that such a factory has made.
  virtual void Retune(Pool& pool) const = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_POOLS_H_
