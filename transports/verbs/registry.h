#ifndef NEAP_TRANSPORTS_VERBS_REGISTRY_H_
#define NEAP_TRANSPORTS_VERBS_REGISTRY_H_

#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "core/base/list.h"
#include "core/link/link_memory.h"
#include "core/memory/buffers.h"
#include "core/memory/host_arena.h"
#include "transports/verbs/common.h"

namespace neap::transports::verbs {

// Lets devices at the node's chunks and the application's bytes, within one allowance of locked
// memory. Whatever it refuses can be copied instead.
//
//   What                   Registered                   Until
//   a region of chunks     on first use                 it has been idle
//   a buffer's memory      at once                      the buffer is released
//   a loan                 for one message or move      its last work request completes
//   a range for a peer     when the peer asks for it    it is withdrawn
//
// A SEND keeps its message alive by a reference. Only when a link closes under it does the message
// get a fence instead, so fences pass within moments, whatever a stalled peer does.
class Registry final : private core::Registrar, private core::Buffers::Observer {
 public:
  // A registration for this node's own work requests. No peer can use it.
  struct Entry : core::SlabObject {
    // How many bytes from `data` on it covers.
    size_t Covered(const void* data) const;
    ibv_sge Describe(const void* data, size_t size) const;

    ibv_mr* mr = nullptr;
    uint32_t users = 0;  // They count themselves, and each calls Release().
    bool used = true;    // Since the last review.
    bool lent = false;   // It goes with its last user.
  };

  // A send queue's own, so that a link can close without the heap.
  class Fence {
   public:
    void Pass() { hook_.Unlink(); }

   private:
    friend class Registry;

    core::Hook<Fence> hook_{this};
    uint64_t number_ = core::kNoFence;
  };

  // In each pass, Find() and Borrow() register nothing more once that has taken `command_time`.
  Registry(core::LinkMemory memory, Duration command_time);
  Registry(const Registry&) = delete;
  Registry& operator=(const Registry&) = delete;
  ~Registry();

  // Once a domain is ready, and before it goes.
  void Add(ibv_pd* pd) { domains_.push_back(pd); }
  void Forget(ibv_pd* pd);

  void BeginPass() { spent_before_pass_ = spent_; }
  // On registering and deregistering, since the start.
  Duration time_spent() const { return spent_; }
  // For registrations that others have made.
  void Spend(Duration time) { spent_ += time; }
  bool out_of_time() const { return spent_ - spent_before_pass_ >= command_time_; }

  // The registration of the region or the buffer that holds all these bytes, or null. It stays
  // valid while it has users.
  Entry* Find(ibv_pd* pd, core::Segment bytes);
  // Registers the start of these bytes for one user, or returns null. Nothing is cached, since the
  // application may unmap them after the outcome.
  Entry* Borrow(ibv_pd* pd, core::Segment bytes, unsigned access);
  void Release(Entry& entry);

  // Registers a range for peers, or returns null. What is merely cached makes way for it.
  ibv_mr* Expose(ibv_pd* pd, const core::Region& range, unsigned access);
  // False if the device may still have the memory. It is then tried again from time to time.
  bool Discard(ibv_mr* mr);

  // Returns the fence's number. One that stands already stays as it is.
  uint64_t Raise(Fence& fence) {
    if (!fence.hook_.linked()) fence.number_ = ++last_fence_;
    fences_.PushBack(fence.hook_);
    return fence.number_;
  }

  // Unpins all that has no users, to make room under the limit on locked memory.
  void Evict();
  // Returns when to call again.
  Time Maintain(Time now);

 private:
  using Key = std::pair<uint64_t, ibv_pd*>;  // Where a region or a buffer starts, and a device.

  neap_status Register(core::Region& /*region*/) override { return NEAP_OK; }
  neap_status Deregister(const core::Region& region) override;
  bool FencePassed(uint64_t fence) override {
    return fences_.empty() || fences_.front()->number_ > fence;
  }
  bool Pins(const core::Region& region) const override {
    const auto entry = entries_.lower_bound({region.address, nullptr});
    return entry != entries_.end() && entry->first.first == region.address;
  }
  size_t most_pinned() const override { return allowance_; }
  void OnBufferAdded(core::Segment buffer) override;
  void OnBufferRemoved(core::Segment buffer) override;

  core::Region HomeOf(const void* data) const;
  std::unique_ptr<Entry> NewEntry(ibv_pd* pd, const core::Region& region, unsigned access);
  ibv_mr* CountedPin(ibv_pd* pd, const core::Region& region, unsigned access);
  bool CountedUnpin(ibv_mr* mr);
  bool Drop(Entry& entry) { return entry.users == 0 && CountedUnpin(entry.mr); }
  bool Shed(size_t bytes);

  core::LinkMemory memory_;
  const Duration command_time_;
  // The rest of the limit is for receives and queues, which cannot fall back to copying.
  const size_t allowance_ = LockedMemoryLimit() / 2;
  size_t pinned_ = 0;  // In whole pages, as the kernel counts.
  std::vector<ibv_pd*> domains_;
  std::map<Key, std::unique_ptr<Entry>> entries_;
  std::map<uint64_t, size_t> homes_;  // How many buffers lie in what starts there.
  std::vector<ibv_mr*> stuck_;        // Unwanted, but the driver has refused to let go.
  core::List<Fence> fences_;          // Those that have not passed, oldest first.
  uint64_t last_fence_ = core::kNoFence;
  Duration spent_{};
  Duration spent_before_pass_{};
  Time paused_until_;
  // Bytes that cannot be pinned as asked, such as those of a file. They are left alone for a while.
  core::Region refused_;
  Time refused_until_;
  Time review_at_ = kNever;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_REGISTRY_H_
