// All of a node's memory: the budget and its accounts, the pools, and what is made from them. It
// also takes back the messages that the application has kept.
//
// Ownership: the node and its kept messages share it, and it goes with the last of them.
// Threading: owner thread only, except where noted.
#ifndef NEAP_CORE_MEMORY_MEMORY_H_
#define NEAP_CORE_MEMORY_MEMORY_H_

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include "core/base/config.h"
#include "core/base/stats.h"
#include "core/memory/body_store.h"
#include "core/memory/budget.h"
#include "core/memory/buffers.h"
#include "core/memory/fork_mark.h"
#include "core/memory/peer_buffers.h"
#include "core/memory/pool_set.h"
#include "core/memory/slab.h"

namespace neap::core {

class Memory {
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
    size_t huge_page_size = 0;  // 0 if the system has none.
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

  PoolSet& pools() { return pools_; }
  BodyStore& bodies() { return bodies_; }
  Buffers& buffers() { return buffers_; }
  PeerBuffers& peer_buffers() { return peer_buffers_; }

  // Makes a long-lived object. Returns null, and leaves the arguments alone, if there is no memory.
  template <typename T, typename... Args>
  std::unique_ptr<T> New(Args&&... args) {
    static_assert(sizeof(T) <= Slab::kMaxSize);
    void* slot = state_slab_.Allocate(sizeof(T));
    return std::unique_ptr<T>(slot == nullptr ? nullptr
                                              : new (slot) T(std::forward<Args>(args)...));
  }

  // The least that a port or the sender must have in reserve to handle messages of this size.
  static size_t ReserveFor(size_t max_message_size);

  // Ends the port's claim on its account, which is freed with the last message charged to it.
  void Retire(std::unique_ptr<PortAccount> account);

  // Call it for each reference that goes to the application, and so comes back through Release().
  void CountKept() { ++kept_count_; }
  // For such a reference that the owner has taken back itself.
  void CountReturned() { --kept_count_; }
  // Any thread, also after the node is gone. In a child of fork() it does nothing.
  static void Release(Body* body);
  bool may_have_released() const { return released_.load(std::memory_order_relaxed) != nullptr; }
  // Frees the messages that have been released.
  void CollectReleased() {
    if (may_have_released()) FreeReleased(released_.exchange(nullptr, std::memory_order_acquire));
  }
  // Asks for one call of the waker, from the releasing thread, when a message is released. Returns
  // false if one has been released already.
  bool ArmRelease();
  void set_waker(std::function<void()> waker);

  // Whether the budget has changed since the last Maintain() or ClearWork(). If so,
  // a pool may have something to shrink, and the gauges are out of date.
  bool has_work() const { return budget_.changed(); }
  // For a caller that has made sure of a later Maintain().
  void ClearWork() { budget_.ForgetChanges(); }
  // Takes one step of routine shrinking, and publishes the gauges. Returns when to call again.
  Time Maintain(Time now);

 private:
  explicit Memory(Parts parts);
  ~Memory() = default;
  absl::Status SetLimits(const Config& config, size_t port_reserves, const char* ports);
  void Orphan();
  void FreeReleased(Body* stack);

  Parts parts_;
  ForkMark fork_mark_;
  Stats stats_;
  Budget budget_{stats_};
  Account link_account_{.essential = true};
  Account send_account_;

  PoolSet pools_;
  Buffers buffers_{budget_, pools_};
  PeerBuffers peer_buffers_{budget_, pools_};
  Slab state_slab_{pools_.state_pages()};
  BodyStore bodies_{*this, budget_, pools_};

  // A stack of released bodies, or one of two marks: armed, orphaned.
  std::atomic<Body*> released_ = nullptr;
  std::mutex mutex_;  // Guards the waker, and everything once the node is gone.
  std::function<void()> waker_;
  size_t kept_count_ = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_MEMORY_H_
