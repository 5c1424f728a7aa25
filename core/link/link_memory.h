// The node's memory as a transport may use it. All that a transport takes is charged to one
// account, the links', and the core keeps the budget and the gauges.
//
// Ownership: it is a handle, to be copied freely. The node's memory outlives its transports.
// Threading: owner thread only.
#ifndef NEAP_CORE_LINK_LINK_MEMORY_H_
#define NEAP_CORE_LINK_LINK_MEMORY_H_

#include <cstddef>
#include <memory>
#include <utility>

#include "core/link/body_ref.h"
#include "core/memory/memory.h"

namespace neap::core {

class LinkMemory {
 public:
  explicit LinkMemory(Memory& memory) : memory_(&memory) {}

  const Clock& clock() const { return memory_->clock(); }
  LinkStats& stats() const { return memory_->stats(); }

  // Makes a link, or an object that belongs to one. Returns null if there is no memory.
  template <typename T, typename... Args>
  std::unique_ptr<T> New(Args&&... args) const {
    return memory_->New<T>(std::forward<Args>(args)...);
  }
  // Makes a buffer for a frame in transit. The result is empty if there is no memory.
  BodyRef NewBuffer(size_t size) const;

  // How much more the links may hold now.
  size_t room() const { return memory_->budget().Room(memory_->link_account()); }
  // For bytes that a transport takes from the pools below, or holds on the heap.
  [[nodiscard]] bool TryHold(size_t bytes) const;
  void LetGo(size_t bytes) const;
  PagePool& pages() const { return memory_->pools().pages(); }
  ChunkPool& chunks() const { return memory_->pools().chunks(); }
  RecordPool& records() const { return memory_->pools().records(); }

  // For memory that a transport maps by itself.
  [[nodiscard]] bool TryHoldMapping(size_t bytes) const;
  void LetGoOfMapping(size_t bytes) const;
  // The same for memory that is charged to no account while it is idle, and goes on demand then.
  [[nodiscard]] bool TryMapCache(size_t bytes) const;
  void UnmapCache(size_t bytes) const { memory_->budget().Unmap(bytes); }
  // Whether that much could be mapped without touching any reserve, or the room kept for new peers.
  bool CanSpare(size_t bytes) const;
  size_t limit() const { return memory_->budget().limit(); }  // The node's whole budget.
  // Makes the pools give up cached memory now, if they have any, and some megabytes at least.
  bool ReleaseCached() const { return memory_->pools().ReleaseSome(); }

  // For pools of a transport's own. Each region of such an arena is charged as it is mapped.
  const PoolFactory& factory() const { return memory_->factory(); }
  HostArena NewArena() const {
    return {memory_->budget(), &memory_->link_account(), memory_->mapper()};
  }
  PoolCounters& counters(PoolKind kind) const { return memory_->stats().pools[kind]; }
  // The core shrinks and measures what is enrolled, until it is withdrawn.
  void Enroll(PoolKind kind, Pool& pool) const { memory_->pools().Enroll(kind, pool); }
  void Withdraw(Pool& pool) const { memory_->pools().Withdraw(pool); }
  void Enroll(PostedReceives& receives) const { memory_->pools().Enroll(receives); }
  void Withdraw(PostedReceives& receives) const { memory_->pools().Withdraw(receives); }

  // For a device that sends from the node's chunks and the application's buffers where they lie.
  // A node has at most one. Nulls detach it.
  void AttachDevice(Registrar* registrar, Buffers::Observer* observer) const;
  // The region of chunks that holds this byte, or null.
  const Region* FindChunkRegion(const void* data) const {
    return memory_->pools().chunk_arena().Find(data);
  }
  // Before such a region is pinned. False if there is no memory for its holes.
  [[nodiscard]] bool MakeWhole(const Region& region) const {
    return memory_->pools().chunk_arena().MakeWhole(region);
  }
  // The application's buffer that holds this byte, or an empty segment.
  Segment FindBuffer(const void* data) const { return memory_->buffers().Find(data); }
  void OnPinned(size_t bytes) const { memory_->stats().registered_bytes.Add(bytes); }
  void OnUnpinned(size_t bytes) const { memory_->stats().registered_bytes.Subtract(bytes); }

 private:
  Memory* memory_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_LINK_LINK_MEMORY_H_
