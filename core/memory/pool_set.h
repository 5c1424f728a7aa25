// A node's pools: its own four, and those that transports enroll. It hands out single pages and
// chunks, makes the pools give back what is idle, and publishes their gauges. It charges no account
// but that of the state pool: the caller charges for what it takes.
//
// Ownership: all that it is given must outlive it. Threading: owner thread only.
#ifndef NEAP_CORE_MEMORY_POOL_SET_H_
#define NEAP_CORE_MEMORY_POOL_SET_H_

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "core/base/stats.h"
#include "core/memory/budget.h"
#include "core/memory/host_arena.h"
#include "core/memory/pools.h"
#include "core/memory/slab.h"

namespace neap::core {

// A transport's receive buffers. A pool counts them as in use, and the gauges show them apart.
class PostedReceives {
 public:
  virtual size_t posted_bytes(PoolKind pool) const = 0;

  // Whether these pages are its own, from the node's pool, and it needs nothing in them but what
  // the current batch shows.
  virtual bool CanSpare(std::span<std::byte* const> /*pages*/) const { return false; }
  // Gives up one of those for another page of that pool.
  virtual void Swap(std::byte* /*page*/, std::byte* /*replacement*/) {}

 protected:
  ~PostedReceives() = default;
};

class PoolSet final : public PageSource {
 public:
  // The step by which the state pool grows. It is small, since each link that outlives a burst of
  // handshakes keeps a whole unit.
  static constexpr size_t kStateUnit = 32 * kKiB;

  PoolSet(Budget& budget, Account& state_account, Mapper& mapper, const Clock& clock, Stats& stats);
  ~PoolSet() { FlushPageCaches(); }

  // Call it once, before anything else. The pools map nothing yet.
  absl::Status Open(const PoolFactory& factory, RecordCallbacks callbacks, size_t huge_page_size);
  void Retune(const PoolFactory& factory);

  PagePool& pages() { return *pages_; }
  ChunkPool& chunks() { return *chunks_; }
  RecordPool& records() { return *records_; }
  HostArena& chunk_arena() { return chunk_arena_; }
  // Long-lived objects have a pool of their own, so that they do not pin the units of messages.
  PageSource& state_pages() { return state_source_; }

  PageSource& kept_pages() { return kept_source_; }

  // These two are for what passes through.
  std::byte* TakePage() override { return TakePage(Lifetime::kPassing); }
  void GivePage(std::byte* page) override { GivePage(page, Lifetime::kPassing); }
  std::byte* TakePage(Lifetime lifetime);
  void GivePage(std::byte* page, Lifetime lifetime);
  // `size` is a power of two that the chunk pool serves. Returns null if there is no memory.
  std::byte* TakeChunk(size_t size, Lifetime lifetime);
  // Frees pages and chunks. The chunks stay hot until `fence` has passed.
  void Free(Segments segments, uint64_t fence, Lifetime lifetime);

  // Makes all these pages of a transport's receives the caller's, as kept ones, or none of them.
  static constexpr size_t kMostTakenOver = 32;
  [[nodiscard]] bool TakeOver(std::span<std::byte* const> pages);

  // For what is too large for any pool. It counts in the gauges of `pool`, which is kPages or
  // kChunks. `size` is whole pages. Returns null if there is no memory.
  std::byte* MapAlone(PoolKind pool, size_t size);
  void UnmapAlone(PoolKind pool, const void* data, size_t size);
  // For the application's buffers, which are contiguous: a chunk, or beyond that a region alone.
  // `held` is what BufferSize() says that one takes.
  size_t BufferSize(size_t size);
  bool IsChunk(size_t held) { return held <= chunks().max_size(); }
  std::byte* TakeBuffer(size_t held);
  void GiveBuffer(const void* data, size_t held, uint64_t fence = kNoFence);

  // What is enrolled joins in shrinking and in the gauges, until it is withdrawn.
  void Enroll(PoolKind kind, Pool& pool) { pools_.emplace_back(kind, &pool); }
  void Withdraw(Pool& pool);
  void Enroll(PostedReceives& receives) { receives_.push_back(&receives); }
  void Withdraw(PostedReceives& receives) { std::erase(receives_, &receives); }

  // Makes every pool give up its cached memory now. Returns whether that freed any.
  bool ReleaseCached();
  // The same, but of the pages in regions that are partly used, only some megabytes go at once.
  bool ReleaseSome();
  // Takes one step of routine shrinking, and publishes the gauges. Returns when to call again.
  Time Maintain(Time now);
  void PublishGauges();

 private:
  class StatePages final : public PageSource {
   public:
    explicit StatePages(PoolSet& pools) : pools_(pools) {}
    std::byte* TakePage() override;
    void GivePage(std::byte* page) override;

   private:
    PoolSet& pools_;
  };

  class KeptPages final : public PageSource {
   public:
    explicit KeptPages(PoolSet& pools) : pools_(pools) {}
    std::byte* TakePage() override { return pools_.TakePage(Lifetime::kKept); }
    void GivePage(std::byte* page) override { pools_.GivePage(page, Lifetime::kKept); }

   private:
    PoolSet& pools_;
  };

  // It lets the plugin be called once for a batch of pages.
  struct PageCache {
    std::array<std::byte*, 64> pages{};
    size_t count = 0;
  };

  PageCache& CacheOf(Lifetime lifetime) { return page_caches_[static_cast<size_t>(lifetime)]; }
  // Calls `attempt` until it succeeds or no more can be released.
  template <typename Attempt>
  bool Insist(Attempt attempt);
  std::byte* TakeFromPagePool(Lifetime lifetime);
  HostArena& ArenaOf(PoolKind pool) {
    return pool == PoolKind::kPages ? page_arena_ : chunk_arena_;
  }
  void FlushPageCaches();

  Budget& budget_;
  const Clock& clock_;
  Stats& stats_;

  HostArena page_arena_;
  HostArena chunk_arena_;
  HostArena state_arena_;
  HostArena record_arena_;
  std::unique_ptr<PagePool> pages_;
  std::unique_ptr<ChunkPool> chunks_;
  std::unique_ptr<PagePool> state_pages_;
  std::unique_ptr<RecordPool> records_;
  StatePages state_source_{*this};
  KeptPages kept_source_{*this};

  std::vector<std::pair<PoolKind, Pool*>> pools_;
  std::vector<PostedReceives*> receives_;
  ByEnum<PoolKind, size_t> mapped_alone_{};

  std::array<PageCache, 2> page_caches_;
  size_t chunk_pages_ = 0;  // Pages that came from the chunk pool because the page pool had none.
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_POOL_SET_H_
