// The blocks that the two ends of one link lend each other. docs/shared-memory.md has the protocol.
//
// Each end has 64 slots. It offers a slot's memfd once, over the socket, and then names it in
// frames. A bit for each slot, in a word that the borrower writes, flips when a loan ends. Nothing
// here outlives the link, so a new link has nothing to restate.
//
// Ownership: its link has it, from the first block until it closes. Threading: owner thread only.
#ifndef NEAP_TRANSPORTS_SHM_EXCHANGE_H_
#define NEAP_TRANSPORTS_SHM_EXCHANGE_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "transports/descriptor.h"
#include "transports/shm/block_pool.h"
#include "transports/shm/layout.h"

namespace neap::transports::shm {

class Lender;

// The blocks that a node has let go of while its peers still had them. They are no longer in its
// budget, but the kernel goes on charging it for their pages.
struct Loans {
  size_t bytes = 0;
  core::List<Lender> lenders;  // Those that have a part in them.
};

class Lender final : public core::SlabObject, private BlockHome {
 public:
  // All must outlive it. `returned` is the peer's word.
  Lender(BlockPool& pool, Loans& loans, const Descriptor& socket, const Word& returned)
      : pool_(pool), loans_(loans), socket_(socket), returned_(returned) {}
  ~Lender();

  // As core::Link::NewSharedBlock().
  core::BlockPtr Take(size_t size, size_t room, size_t most);
  // The ring has taken a frame with that name.
  void OnLent(uint32_t name);

 private:
  // One that is lent keeps its size, and counts, even after this end has let go of its block.
  struct Slot {
    SharedBlock* block = nullptr;
    size_t size = 0;
    size_t copies = 0;  // Uses in a row without a loan.
  };

  void OnReleased(SharedBlock& /*block*/) override {}
  void OnIdleTooLong(SharedBlock& block) override { Drop(slots_[SlotOf(block.id())]); }

  uint64_t away() const { return lent_ ^ returned_.load(std::memory_order_acquire); }
  Slot* MakePlace(size_t size, size_t most);
  bool NodeMayLend(size_t size);
  bool PeerReadsOffers();
  bool Fill(Slot& slot, size_t size);
  void Drop(Slot& slot);
  void CountLoans();

  BlockPool& pool_;
  Loans& loans_;
  size_t loaned_ = 0;  // Its part in those.
  core::Hook<Lender> loans_hook_{this};
  const Descriptor& socket_;
  const Word& returned_;
  uint64_t lent_ = 0;  // A slot's bit flips with each loan.
  uint32_t offers_ = 0;
  uint32_t unread_offers_ = 0;  // At most.
  size_t used_slots_ = 0;       // None beyond these has ever had a block.
  std::array<Slot, kBlockSlots> slots_{};
};

class Borrower final : public core::SlabObject, private BlockHome {
 public:
  // Both must outlive it. `returned` is this end's word.
  Borrower(BlockPool& pool, Word& returned) : pool_(pool), returned_(returned) {}
  ~Borrower();

  // An offer that is not acceptable, or for which there is no room, leaves its slot empty.
  void OnOffer(const BlockOffer& offer, const Descriptor& memfd);
  bool Has(uint32_t name) const;
  bool has_all() const { return missing_ == 0; }  // Of those that are on offer.
  // Takes up the loan of a block that it has, for a payload of `size`. Null if the block does not
  // suit that, or the budget has no room for it.
  core::BlockPtr Borrow(uint32_t name, size_t size);
  // Ends a loan that was not taken up.
  void Return(uint32_t name);

 private:
  void OnReleased(SharedBlock& block) override;
  void OnIdleTooLong(SharedBlock& block) override { block.Evict(); }

  BlockPool& pool_;
  Word& returned_;
  uint64_t returns_ = 0;  // This end's own copy of the word.
  uint64_t missing_ = 0;
  uint64_t withdrawn_ = 0;  // The slots whose blocks go when their loans end.
  std::array<SharedBlock*, kBlockSlots> slots_{};
};

}  // namespace neap::transports::shm

#endif  // NEAP_TRANSPORTS_SHM_EXCHANGE_H_
