// The two ends of a link's loans, with a socket and a word between them.
#include "transports/shm/exchange.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <vector>

#include "transports/shm/duplex_rig.h"
#include "transports/shm/rendezvous.h"

namespace neap::transports::shm {
namespace {

using core::BlockPtr;
using core::kKiB;
using core::kMiB;

constexpr size_t kSize = 256 * kKiB;

class Exchange : public ::testing::Test {
 protected:
  Exchange() {
    std::array<int, 2> ends{};
    NEAP_ASSERT(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends.data()) == 0);
    out_ = Descriptor(ends[0]);
    in_ = Descriptor(ends[1]);
  }

  BlockPtr Take(size_t size = kSize) { return lender_.Take(size, SIZE_MAX, kMiB); }
  void ReadOffers() {
    BlockOffer offer;
    for (Descriptor memfd; ReceiveNotice(in_, offer, memfd) == Notice::kOffer; memfd = Descriptor())
      borrower_.OnOffer(offer, memfd);
  }
  // As a message that is sent and acknowledged. Returns the receiver's hold on it.
  BlockPtr Lend(BlockPtr block, char fill) {
    std::ranges::fill(block->bytes, static_cast<std::byte>(fill));
    const uint32_t name = block->name;
    lender_.OnLent(name);
    EXPECT_EQ(block->name, 0);
    ReadOffers();
    return borrower_.Has(name) ? borrower_.Borrow(name, block->bytes.size()) : nullptr;
  }
  static bool Holds(const BlockPtr& block, char fill) {
    return std::ranges::all_of(
        block->bytes, [&](std::byte byte) { return byte == static_cast<std::byte>(fill); });
  }
  static size_t Resident(const BlockPool& pool) {
    return pool.footprint().in_use + pool.footprint().cached;
  }

  DuplexRig sender_;
  DuplexRig receiver_;
  BlockPool ours_{sender_.memory()};
  BlockPool theirs_{receiver_.memory()};
  Descriptor out_;
  Descriptor in_;
  Word returned_ = 0;
  Loans loans_;
  Lender lender_{ours_, loans_, out_, returned_};
  Borrower borrower_{theirs_, returned_};
};

TEST_F(Exchange, ABlockIsUsedAgainOnlyOnceItIsReturned) {
  BlockPtr first = Take();
  const std::byte* place = first->bytes.data();
  BlockPtr held = Lend(std::move(first), 'a');
  const BlockPtr second = Lend(Take(), 'b');
  EXPECT_TRUE(Holds(held, 'a'));
  EXPECT_TRUE(Holds(second, 'b'));
  held.reset();
  EXPECT_EQ(Take()->bytes.data(), place);
  EXPECT_EQ(Resident(ours_), 2 * kSize);
  EXPECT_EQ(Resident(theirs_), 2 * kSize);
}

TEST_F(Exchange, WhatThePeerHoldsCountsTowardsItsCapButNotTowardsTheLendersBudget) {
  std::vector<BlockPtr> held;
  while (BlockPtr block = Take()) held.push_back(Lend(std::move(block), 'a'));
  EXPECT_EQ(held.size(), kMiB / kSize);
  ours_.Shrink({}, core::Urgency::kNow);
  ReadOffers();
  EXPECT_EQ(Resident(ours_), 0);
  EXPECT_EQ(Take(), nullptr);
  EXPECT_TRUE(std::ranges::all_of(held, [](const BlockPtr& block) { return Holds(block, 'a'); }));
  held.clear();
  EXPECT_EQ(Resident(theirs_), 0);
  EXPECT_NE(Take(), nullptr);
}

TEST_F(Exchange, IdleBlocksMakeWayForThoseOfAnotherSize) {
  for (size_t size = 16 * kKiB; size <= kMiB; size += 7 * kKiB) {
    const BlockPtr held = Lend(Take(size), 'a');
    ASSERT_NE(held, nullptr) << size;
    EXPECT_LE(Resident(ours_), kMiB);
    EXPECT_LE(Resident(theirs_), kMiB);
  }
}

TEST_F(Exchange, AReceiverGivesUpAnIdleBlockByItselfAndCanStillBorrowIt) {
  Lend(Take(), 'a');
  theirs_.Shrink(receiver_.memory().clock().Now() + core::kSecond, core::Urgency::kRoutine);
  EXPECT_EQ(Resident(theirs_), 0);
  EXPECT_TRUE(Holds(Lend(Take(), 'b'), 'b'));
  EXPECT_EQ(Resident(ours_), kSize);
}

TEST_F(Exchange, ALoanThatDoesNotSuitItsBlockIsRefused) {
  const uint32_t name = Take()->name;
  ReadOffers();
  EXPECT_FALSE(borrower_.Has(name + kBlockSlots));
  EXPECT_EQ(borrower_.Borrow(name, kSize + 1), nullptr);
  EXPECT_EQ(borrower_.Borrow(name, kSize / 2 - 1), nullptr);
  const BlockPtr held = borrower_.Borrow(name, kSize / 2);
  ASSERT_NE(held, nullptr);
  EXPECT_EQ(borrower_.Borrow(name, kSize), nullptr);
}

TEST_F(Exchange, AFileThatCouldRaiseSigbusIsNeverMapped) {
  const Descriptor unsealed(memfd_create("unsealed", 0));
  ASSERT_EQ(ftruncate(unsealed.get(), kSize), 0);
  const Descriptor small = NewMemfd("small", kSize / 2).value();
  const Descriptor none;
  for (const Descriptor* memfd : {&unsealed, &small, &none}) {
    borrower_.OnOffer({.name = 65, .size = kSize}, *memfd);
    EXPECT_FALSE(borrower_.Has(65));
  }
  borrower_.OnOffer({.name = 65, .size = kSize / 2}, small);
  EXPECT_TRUE(borrower_.Has(65));
}

TEST_F(Exchange, ABlockBeyondTheReceiversBudgetIsNotBorrowed) {
  borrower_.OnOffer({.name = 65, .size = 8 * kMiB}, NewMemfd("large", 8 * kMiB).value());
  ASSERT_TRUE(borrower_.Has(65));
  EXPECT_EQ(borrower_.Borrow(65, 8 * kMiB), nullptr);
  EXPECT_EQ(Resident(theirs_), 0);
}

TEST_F(Exchange, OffersBeyondTheReceiversBudgetAreMissingUntilTheyAreWithdrawn) {
  const Descriptor memfd = NewMemfd("large", 5 * kMiB).value();
  borrower_.OnOffer({.name = 65, .size = 5 * kMiB}, memfd);
  EXPECT_TRUE(borrower_.has_all());
  borrower_.OnOffer({.name = 66, .size = 5 * kMiB}, memfd);
  EXPECT_FALSE(borrower_.Has(66));
  EXPECT_FALSE(borrower_.has_all());
  borrower_.OnOffer({.name = 66}, Descriptor());
  EXPECT_TRUE(borrower_.has_all());
}

TEST_F(Exchange, ABlockThatThePeerHasMissedIsReplacedThoughItIsNeverIdle) {
  const uint32_t missed = Take()->name;
  borrower_.OnOffer({.name = missed, .size = kSize}, Descriptor());
  for (int use = 1; use < 1024; ++use) ASSERT_FALSE(borrower_.Has(Take()->name));
  EXPECT_FALSE(borrower_.has_all());
  const uint32_t name = Take()->name;
  ReadOffers();
  EXPECT_NE(name, missed);
  EXPECT_TRUE(borrower_.Has(name));
  EXPECT_TRUE(borrower_.has_all());
}

TEST_F(Exchange, APeerThatReadsNoOffersGetsOnlyAFew) {
  std::vector<BlockPtr> taken;
  while (BlockPtr block = Take(16 * kKiB)) taken.push_back(std::move(block));
  EXPECT_EQ(taken.size(), 16);
  ReadOffers();
  EXPECT_NE(Take(16 * kKiB), nullptr);
}

TEST_F(Exchange, ANodeLendsHalfItsBudgetAtMostEvenAfterItHasLetGo) {
  Word unused = 0;
  Lender other(ours_, loans_, out_, unused);
  std::vector<BlockPtr> held;
  while (BlockPtr block = lender_.Take(kMiB, SIZE_MAX, SIZE_MAX)) {
    held.push_back(Lend(std::move(block), 'a'));
    ours_.Shrink({}, core::Urgency::kNow);
  }
  EXPECT_EQ(held.size(), 4);
  EXPECT_EQ(other.Take(kMiB, SIZE_MAX, SIZE_MAX), nullptr);
  held.clear();
  EXPECT_NE(other.Take(kMiB, SIZE_MAX, SIZE_MAX), nullptr);
}

TEST_F(Exchange, WhatIsNotLentLosesItsPagesWhenItsLinkHasGone) {
  BlockPtr block = Lender(ours_, loans_, out_, returned_).Take(kSize, SIZE_MAX, kMiB);
  std::ranges::fill(block->bytes, std::byte{1});
  BlockOffer offer;
  Descriptor memfd;
  ASSERT_EQ(ReceiveNotice(in_, offer, memfd), Notice::kOffer);
  EXPECT_EQ(lseek(memfd.get(), 0, SEEK_HOLE), kSize);
  block.reset();
  EXPECT_EQ(lseek(memfd.get(), 0, SEEK_HOLE), 0);
}

}  // namespace
}  // namespace neap::transports::shm
