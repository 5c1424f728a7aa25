// All of a node's memory: the budget, the pools, and the bodies and objects made from them.
//
// Ownership: the node and its kept messages share it, and it goes with the last of them.
// Threading: owner thread only, except where noted.
#ifndef NEAP_CORE_MEMORY_MEMORY_H_
#define NEAP_CORE_MEMORY_MEMORY_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "core/base/config.h"
#include "core/base/stats.h"
#include "core/memory/body.h"
#include "core/memory/budget.h"
#include "core/memory/buffers.h"
#include "core/memory/fork_mark.h"
#include "core/memory/host_arena.h"
#include "core/memory/pools.h"
#include "core/memory/slab.h"

namespace neap::core {

// The account of a bound port. It lives on after the port while messages are kept against it.
struct PortAccount : Account, SlabObject {};

class Memory final : private PageSource {
 public:
  struct Disown {
    void operator()(Memory* memory) const { memory->Orphan(); }
  };
  using Owner = std::unique_ptr<Memory, Disown>;

  struct Parts {
    std::shared_ptr<const PoolFactory> factory;
    std::shared_ptr<const Clock> clock;
    std::shared_ptr<Mapper> mapper = std::make_shared<Mapper>();
    RecordCallbacks records;
  };

  // Fails with NEAP_BUDGET_TOO_SMALL unless the budget covers the reserves and one default port.
  // The pools map nothing yet.
  static absl::StatusOr<Owner> Create(const Config& config, Parts parts);

  // True in a child of fork(), which must leave the node alone. Any thread.
  bool inherited() const { return fork_mark_.in_child(); }

  // Changes nothing unless the budget covers the reserves. The ports then set their own.
  absl::Status Reload(const Config& config, size_t port_reserves,
                      std::shared_ptr<const PoolFactory> factory);

  Budget& budget() { return budget_; }
  Stats& stats() { return stats_; }  // Any thread may read it.
  const Clock& clock() const { return *parts_.clock; }
  const PoolFactory& factory() const { return *parts_.factory; }
  Mapper& mapper() { return *parts_.mapper; }

  // For per-peer state, rings and frames in transit: all that acks and handshakes depend on.
  Account& link_account() { return link_account_; }
  Account& send_account() { return send_account_; }

  // These two do not charge: their user does.
  PagePool& pages() { return *pages_; }
  ChunkPool& chunks() { return *chunks_; }
  HostArena& chunk_arena() { return chunk_arena_; }
  RecordPool& records() { return *records_; }

  Buffers& buffers() { return buffers_; }

  // Long-lived state, apart from messages so that it does not pin their units. Null if full.
  template <typename T, typename... Args>
  std::unique_ptr<T> New(Args&&... args) {
    static_assert(sizeof(T) <= Slab::kMaxSize);
    void* slot = state_slab_.Allocate(sizeof(T));
    return std::unique_ptr<T>(slot == nullptr ? nullptr
                                              : new (slot) T(std::forward<Args>(args)...));
  }

  // The memory that such a body really holds.
  static size_t BodyCost(size_t header_size, size_t payload_size);
  static size_t BorrowedCost(size_t header_size, size_t segment_count);

  // The least that a port or the sender must have in reserve to handle messages of this size.
  static size_t ReserveFor(size_t max_message_size);

  // The caller has made sure that `account` has room for the cost. Null if a plugin or the system
  // refuses. The bytes are not initialised.
  Body* NewBody(Account& account, size_t header_size, size_t payload_size);
  Body* NewBorrowedBody(Account& account, size_t header_size, Segments payload);
  // For a frame in transit. Null if there is no room.
  Body* NewLinkBuffer(size_t size) {
    return BodyCost(0, size) <= budget_.Room(link_account_) ? NewBody(link_account_, 0, size)
                                                            : nullptr;
  }
  void Unref(Body* body) {
    if (--body->references == 0) FreeBody(body);
  }

  // One page, not charged.
  std::byte* TakePage() override;
  void GivePage(std::byte* page) override;

  // Ends the port's claim on its account, which goes with its last message.
  void Retire(std::unique_ptr<PortAccount> account);

  // For each reference that is handed to the application, and so comes back through Release().
  void CountKept() { ++kept_count_; }
  // Any thread, also after the node is gone. In a child of fork() it does nothing.
  static void Release(Body* body);
  // Frees what was released. False if there was nothing.
  bool CollectReleased();
  // Asks for one call of the waker, from the releasing thread, when a message is released. False
  // if one has been already.
  bool ArmRelease();
  void set_waker(std::function<void()> waker);

  // A transport's own pool joins in shrinking and in the gauges, until it is withdrawn.
  void Enroll(PoolKind kind, Pool& pool) { pools_.emplace_back(kind, &pool); }
  void Withdraw(Pool& pool);
  // How much of what those pools count as in use waits in a receive ring.
  void set_posted(PoolKind kind, size_t bytes) { posted_[kind] = bytes; }

  // Makes every pool give up its cached memory now. True if that freed any.
  bool ReleaseCached();
  // One step of routine shrinking; also refreshes the gauges. Returns when to call again.
  Time Maintain(Time now);
  void PublishGauges();

 private:
  class StatePages final : public PageSource {
   public:
    explicit StatePages(Memory& memory) : memory_(memory) {}
    std::byte* TakePage() override;
    void GivePage(std::byte* page) override;

   private:
    Memory& memory_;
  };

  Memory(const Config& config, Parts parts);
  ~Memory();
  absl::Status CreatePools();
  absl::Status SetLimits(const Config& config, size_t port_reserves, const char* ports);
  void Orphan();

  Body* NewShell(size_t header_size, Segments payload, size_t inline_size);
  Body* Charged(Body* body, Account& account, size_t cost);
  bool TakeChunk(size_t size);
  bool TakePooled(size_t size);
  void FreePooled(Segments segments, uint64_t fence);
  void FreeBody(Body* body);
  void FreeReleased(Body* stack);
  void FlushPageCache();

  Parts parts_;
  ForkMark fork_mark_;
  Stats stats_;
  Budget budget_;
  Account link_account_{.essential = true};
  Account send_account_;

  HostArena page_arena_;
  HostArena chunk_arena_;
  HostArena state_arena_;
  std::unique_ptr<PagePool> pages_;
  std::unique_ptr<ChunkPool> chunks_;
  std::unique_ptr<PagePool> state_pages_;
  std::unique_ptr<RecordPool> records_;
  std::vector<std::pair<PoolKind, Pool*>> pools_;
  ByEnum<PoolKind, size_t> posted_{};
  Buffers buffers_{*this};

  // So that the plugin is called per batch of pages.
  std::array<std::byte*, 64> page_cache_{};
  size_t cached_pages_ = 0;
  size_t chunk_pages_ = 0;  // Pages that came from the chunk pool because the page pool had none.
  size_t table_bytes_ = 0;  // Tables of segments too long for a slab, mapped one by one.

  std::vector<Segment> scratch_;  // The segments of the body that is being made.

  StatePages state_source_{*this};
  Slab state_slab_{state_source_};
  Slab body_slab_{*this};

  // A stack of released bodies, or one of two marks: armed, orphaned.
  std::atomic<Body*> released_ = nullptr;
  std::mutex mutex_;  // Guards the waker, and everything once the node is gone.
  std::function<void()> waker_;
  size_t kept_count_ = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_MEMORY_H_
