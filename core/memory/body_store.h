// Makes and frees bodies, and decides how each lies in slabs, pages and chunks.
//
// Ownership: it must outlive its bodies. Threading: owner thread only.
#ifndef NEAP_CORE_MEMORY_BODY_STORE_H_
#define NEAP_CORE_MEMORY_BODY_STORE_H_

#include <cstddef>
#include <vector>

#include "core/memory/body.h"
#include "core/memory/budget.h"
#include "core/memory/pool_set.h"
#include "core/memory/port_account.h"
#include "core/memory/slab.h"
#include "core/memory/taken_pages.h"

namespace neap::core {

class BodyStore {
 public:
  // `owner` is only written into each body, for the thread that releases it.
  BodyStore(Memory& owner, Budget& budget, PoolSet& pools)
      : owner_(owner), budget_(budget), pools_(pools) {}

  // The memory that such a body really holds.
  static size_t Cost(size_t header_size, size_t payload_size);
  static size_t BorrowedCost(size_t header_size, size_t segment_count);
  static size_t BlockCost(size_t header_size, const Block& block) {
    return block.bytes.size() + BorrowedCost(header_size, 2);
  }

  // The caller has made sure that `account` has room for the cost, and gets the first reference.
  // These return null if a plugin or the system refuses. The bytes are not initialised.
  Body* New(Account& account, size_t header_size, size_t payload_size);
  Body* NewBorrowed(Account& account, size_t header_size, Segments payload);
  // For a payload that the batch shows in a receive ring. It stays where it is, and the ring gets
  // other pages. Null unless that takes no more than a copy, whose cost it has. The batch needs a
  // reference, since other events may lie in those pages.
  Body* TakeOver(PortAccount& account, size_t header_size, Segments payload);

  // For the first `size` bytes of a block. The caller says what it costs, and gives it the block
  // once nothing can fail any more.
  Body* NewForBlock(Account& account, size_t header_size, const Block& block, size_t size,
                    size_t cost);
  static void GiveBlock(Body& body, BlockPtr block) {
    const_cast<Segment&>(body.event.payload[1]).data = block.release();
  }

  // For a payload that is still to come. It is charged whole, but has memory only as far as Grow()
  // has asked, so that neither a huge message nor one that never comes costs much at once.
  Body* NewUnfilled(Account& account, size_t header_size, size_t payload_size);
  // Makes sure that the first `size` bytes of the payload have memory. False if that is refused.
  [[nodiscard]] bool Grow(Body& body, size_t size) {
    return size <= body.size() - body.missing() || GrowSlowly(body, size);
  }

  // Counts the body towards a part of its account as well.
  static void Attribute(Body& body, Account& part) {
    NEAP_ASSERT(part.whole == body.account);
    body.account = &part;
    part.used += body.cost;
  }

  size_t borrowed_bytes() const { return borrowed_bytes_; }  // In all the bodies that there are.

  static void Ref(Body* body) { ++body->references_; }
  void Unref(Body* body) {
    if (--body->references_ == 0) Free(body);
  }

 private:
  [[gnu::always_inline]] inline Body* NewShell(Account& account, size_t header_size,
                                               Segments payload, size_t inline_size);
  [[gnu::always_inline]] inline Body* Charged(Body* body, Account& account, size_t cost);
  [[gnu::always_inline]] inline void Settle(Account& account);
  [[gnu::always_inline]] inline bool TakePooled(size_t size, Lifetime lifetime);
  bool GrowSlowly(Body& body, size_t size);
  void Free(Body* body);

  Memory& owner_;
  Budget& budget_;
  PoolSet& pools_;
  Slab slab_{pools_};  // For bodies that are not a port's.
  size_t waste_ = 0;   // Of that, as far as the budget knows.
  size_t borrowed_bytes_ = 0;
  TakenPages taken_{pools_};
  std::vector<Segment> scratch_;  // The segments of the body that is being made.
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_BODY_STORE_H_
