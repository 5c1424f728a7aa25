#include "transports/shm/exchange.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

#include "transports/shm/rendezvous.h"
#include "transports/shm/shared_file.h"

namespace neap::transports::shm {
namespace {

// Below this, a copy costs no more than a loan.
constexpr size_t kMinBlockSize = 16 * core::kKiB;
// A descriptor that lies in a socket counts against a limit which all of the user's processes
// share.
constexpr uint32_t kMostUnreadOffers = 16;
// The peer may have failed to map a block that is never lent, so after this many uses it is
// replaced.
constexpr size_t kMostCopies = 1024;

constexpr uint64_t BitOf(size_t slot) { return uint64_t{1} << slot; }

// There are four sizes to a power of two, so that blocks are used again.
size_t BlockSizeFor(size_t size) {
  return core::RoundUp(size, std::max(std::bit_floor(size) / 4, core::SystemPageSize()));
}

SharedBlock* MapBlock(BlockPool& pool, BlockHome& home, const Descriptor& memfd, size_t size,
                      int access, uint32_t id) {
  std::byte* data = pool.full() ? nullptr : MapShared(memfd, size, access);
  if (data == nullptr) return nullptr;
  SharedBlock* block =
      pool.memory().New<SharedBlock>(pool, home, std::span(data, size), id).release();
  if (block == nullptr) munmap(data, size);
  return block;
}

}  // namespace

// The peer may go on reading what it has been lent. The kernel frees that with its last mapping.
Lender::~Lender() {
  const uint64_t lent = away();
  for (size_t index = 0; index < used_slots_; ++index) {
    if (SharedBlock* block = slots_[index].block) block->Orphan((lent & BitOf(index)) == 0);
  }
  loans_.bytes -= loaned_;
}

core::BlockPtr Lender::Take(size_t size, size_t room, size_t most) {
  if (size < kMinBlockSize) return nullptr;
  size = BlockSizeFor(size);
  if (size > room) return nullptr;
  const uint64_t lent = away();
  Slot* chosen = nullptr;
  for (size_t index = 0; index < used_slots_ && chosen == nullptr; ++index) {
    Slot& slot = slots_[index];
    if (slot.block != nullptr && slot.size == size && !slot.block->in_use() &&
        (lent & BitOf(index)) == 0)
      chosen = &slot;
  }
  if (chosen != nullptr) {
    chosen->copies = chosen->block->name != 0 ? chosen->copies + 1 : 0;
    if (chosen->copies == kMostCopies) Drop(*std::exchange(chosen, nullptr));
  }
  if (chosen == nullptr) {
    chosen = PeerReadsOffers() ? MakePlace(size, std::max(most, size)) : nullptr;
    if (chosen == nullptr || !NodeMayLend(size) || !Fill(*chosen, size)) return nullptr;
  }
  chosen->block->name = chosen->block->id();
  return chosen->block->Use();
}

// Returns an empty slot, if the blocks that are in use or lent leave room for one more. Idle ones
// of other sizes go as far as they are in the way.
Lender::Slot* Lender::MakePlace(size_t size, size_t most) {
  const uint64_t lent = away();
  const auto is_busy = [&](const Slot& slot) {
    return (lent & BitOf(&slot - slots_.data())) != 0 ||
           (slot.block != nullptr && slot.block->in_use());
  };
  size_t busy = size;
  size_t idle = 0;
  Slot* empty = nullptr;
  for (Slot& slot : slots_) {
    if (is_busy(slot)) {
      busy += slot.size;
    } else if (slot.block != nullptr) {
      idle += slot.size;
    } else if (empty == nullptr) {
      empty = &slot;
    }
  }
  if (busy > most) return nullptr;
  for (Slot& slot : slots_) {
    if (empty != nullptr && busy + idle <= most) break;
    if (is_busy(slot) || slot.block == nullptr) continue;
    idle -= slot.size;
    Drop(slot);
    if (empty == nullptr) empty = &slot;
  }
  return empty;
}

// Nothing announces the end of a loan, so each call looks at one more lender.
bool Lender::NodeMayLend(size_t size) {
  CountLoans();
  if (Lender* next = loans_.lenders.front()) next->CountLoans();
  const core::Footprint blocks = pool_.footprint();
  return loans_.bytes + blocks.in_use + blocks.cached + size <= pool_.memory().limit() / 2;
}

void Lender::CountLoans() {
  const uint64_t lent = away();
  loans_.bytes -= std::exchange(loaned_, 0);
  for (size_t index = 0; index < used_slots_; ++index) {
    if (slots_[index].block == nullptr && (lent & BitOf(index)) != 0) loaned_ += slots_[index].size;
  }
  loans_.bytes += loaned_;
  loans_hook_.Unlink();
  if (loaned_ != 0) loans_.lenders.PushBack(loans_hook_);
}

bool Lender::PeerReadsOffers() {
  int unread = 0;
  if (unread_offers_ != 0 && ioctl(socket_.get(), SIOCOUTQ, &unread) == 0 && unread == 0)
    unread_offers_ = 0;
  return unread_offers_ < kMostUnreadOffers;
}

bool Lender::Fill(Slot& slot, size_t size) {
  const absl::StatusOr<Descriptor> memfd = NewMemfd("neap-block", size);
  if (!memfd.ok()) return false;
  const size_t index = &slot - slots_.data();
  offers_ = offers_ % (UINT32_MAX / kBlockSlots) + 1;
  const auto id = static_cast<uint32_t>(offers_ * kBlockSlots + index);
  SharedBlock* block = MapBlock(pool_, *this, *memfd, size, PROT_READ | PROT_WRITE, id);
  if (block == nullptr) return false;
  if (!block->MakeResident() || !Populate(block->bytes) ||
      !SendOffer(socket_, {.name = id, .size = static_cast<uint32_t>(size)}, *memfd)) {
    block->Orphan();
    return false;
  }
  slot = {block, size};
  ++unread_offers_;
  used_slots_ = std::max(used_slots_, index + 1);
  return true;
}

void Lender::OnLent(uint32_t name) {
  lent_ ^= BitOf(SlotOf(name));
  slots_[SlotOf(name)].block->name = 0;
}

void Lender::Drop(Slot& slot) {
  SharedBlock& block = *std::exchange(slot.block, nullptr);
  // If this is lost, the peer's mapping goes with the slot's next offer.
  SendOffer(socket_, {.name = block.id()}, Descriptor());
  block.Orphan((away() & BitOf(SlotOf(block.id()))) == 0);
  CountLoans();
}

Borrower::~Borrower() {
  for (SharedBlock* block : slots_) {
    if (block != nullptr) block->Orphan();
  }
}

void Borrower::OnOffer(const BlockOffer& offer, const Descriptor& memfd) {
  const size_t index = SlotOf(offer.name);
  SharedBlock*& block = slots_[index];
  missing_ &= ~BitOf(index);
  if (offer.size == 0 && block != nullptr && block->in_use()) {
    withdrawn_ |= BitOf(index);
    return;
  }
  withdrawn_ &= ~BitOf(index);
  if (block != nullptr) std::exchange(block, nullptr)->Orphan();
  if (offer.size == 0) return;
  // Address space may be limited too, so one peer gets no more of it than the budget could fill.
  size_t mapped = offer.size;
  for (const SharedBlock* other : slots_) mapped += other != nullptr ? other->bytes.size() : 0;
  if (mapped <= pool_.memory().limit() && offer.size % core::SystemPageSize() == 0 &&
      FindFault(memfd, offer.size) == nullptr)
    block = MapBlock(pool_, *this, memfd, offer.size, PROT_READ, offer.name);
  if (block == nullptr) missing_ |= BitOf(index);
}

bool Borrower::Has(uint32_t name) const {
  const SharedBlock* block = slots_[SlotOf(name)];
  return block != nullptr && block->id() == name;
}

core::BlockPtr Borrower::Borrow(uint32_t name, size_t size) {
  SharedBlock& block = *slots_[SlotOf(name)];
  const core::LinkMemory memory = pool_.memory();
  if (block.in_use() || size > block.bytes.size() || 2 * size < block.bytes.size()) return nullptr;
  // The port pays for the payload's pages. Reading those makes their neighbours resident too.
  const size_t rest = block.bytes.size() - core::RoundUp(size, core::kPageSize);
  if (rest != 0 && !(memory.CanSpare(rest) && memory.TryHold(rest))) return nullptr;
  if (block.MakeResident()) return block.Use(rest);
  memory.LetGo(rest);
  return nullptr;
}

void Borrower::Return(uint32_t name) {
  returns_ ^= BitOf(SlotOf(name));
  returned_.store(returns_, std::memory_order_release);
}

void Borrower::OnReleased(SharedBlock& block) {
  const size_t index = SlotOf(block.id());
  Return(block.id());
  if ((withdrawn_ & BitOf(index)) != 0) std::exchange(slots_[index], nullptr)->Orphan();
}

}  // namespace neap::transports::shm
