#include "bindings/libfabric/room.h"

#include <gtest/gtest.h>

#include <vector>

namespace neap::fabric {
namespace {

constexpr size_t kCapacity = 64 << 20;
constexpr size_t kCost = 1000;

// Sends unexpected messages until no more credit is given.
void Flood(Room& room, Room::Account& account) {
  while (room.Grant(account, kCost, 0)) {
    while (room.Spend(account, kCost)) room.Store(account, kCost);
  }
}

TEST(Room, EachFloodTakesHalfOfWhatIsLeft) {
  Room room(kCapacity);
  std::vector<Room::Account> accounts(30);
  size_t left = kCapacity;
  for (Room::Account& account : accounts) {
    room.Open();
    Flood(room, account);
    EXPECT_NEAR(account.stored, left / 2.0, 2 * kCost);
    ASSERT_LE(account.stored + account.credit, left);
    left -= account.stored + account.credit;
  }
}

TEST(Room, ThousandsOfIdlePeersLeaveRoomForABusyOne) {
  Room room(kCapacity);
  std::vector<Room::Account> accounts(3000);
  for (Room::Account& account : accounts) {
    room.Open();
    ASSERT_TRUE(room.Grant(account, 1, 0));
  }
  Flood(room, accounts.back());
  EXPECT_GT(accounts.back().stored, kCapacity / 8);
}

TEST(Room, CreditThatIsRecalledWhenItSaysSoNeverFillsIt) {
  Room room(kCapacity);
  std::vector<Room::Account> accounts(1000);
  for (size_t opened = 1; opened <= accounts.size(); ++opened) {
    const bool crowded = room.Open();
    size_t credit = 0;
    for (Room::Account& each : accounts) {
      if (crowded && each.credit > room.share()) room.Spend(each, each.credit - room.share());
      credit += each.credit;
    }
    ASSERT_LE(credit, kCapacity / 2);
    for (int i = 0; i < 10; ++i) ASSERT_TRUE(room.Grant(accounts[opened - 1], kCost, 0));
    ASSERT_EQ(accounts[opened - 1].credit, room.share());
  }
}

TEST(Room, ReleasingAndClosingGiveRoomBack) {
  Room room(kCapacity);
  Room::Account first;
  Room::Account second;
  room.Open();
  Flood(room, first);
  room.Release(first, 4 * kCost);
  EXPECT_TRUE(room.Grant(first, kCost, 0));
  room.Close(first);
  room.Release(first, first.stored);
  room.Open();
  Flood(room, second);
  EXPECT_NEAR(second.stored, kCapacity / 2.0, 2 * kCost);
}

TEST(Room, ScatteredMessagesCountForTheirPages) {
  Room room(kCapacity);
  Room::Account account;
  room.Open();
  EXPECT_FALSE(room.Grant(account, kCost, kCapacity - kCost));
  EXPECT_FALSE(room.Spend(account, 1));
}

}  // namespace
}  // namespace neap::fabric
