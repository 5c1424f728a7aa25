// Messages that are kept where they arrived, through the public API.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "tests/conformance/harness.h"

namespace neap::testing {
namespace {

constexpr size_t kPage = 4096;
constexpr uint16_t kPort = 4000;

class Keeping : public ::testing::Test {
 protected:
  struct Kept {
    Message message;
    std::string bytes;
    bool in_place = false;
  };

  void Start(const std::string& ring) {
    server_ = &cluster_.AddServer({"ring.plugin=" + ring});
    client_ = &cluster_.Add();
    for (const uint16_t number : {kPort, uint16_t{kPort + 1}})
      ports_.push_back(server_->node.Bind(number).value());
    ports_.push_back(client_->node.Bind(kPort).value());
    peer_ = client_->node.Connect(server_->address).value();
    ASSERT_TRUE(cluster_.RunUntil([&] { return !client_->ups.empty() && !server_->ups.empty(); }));
  }

  // Sends these in one write, and calls `take` with each batch until all have come.
  template <typename Take>
  void Exchange(const std::vector<size_t>& sizes, Take take, size_t ports = 1) {
    for (size_t index = 0; index < sizes.size(); ++index) {
      const std::string bytes = Pattern(sizes[index], ++seed_);
      ASSERT_TRUE(ports_.back().Send(peer_, kPort + index % ports, AsBytes(bytes)).ok());
    }
    for (size_t count = 0; count < sizes.size();) {
      client_->Poll();
      std::vector<Event> messages;
      const Batch batch = server_->node.Poll(std::chrono::milliseconds(1));
      for (const Event& event : batch) {
        if (event.type() == EventType::kMessage) messages.push_back(event);
      }
      count += messages.size();
      take(messages);
    }
  }
  void Keep(const Event& event) {
    const std::string bytes = event.ToString();
    const void* place = event.payload().front().data;
    Message message = server_->node.Keep(event).value();
    const bool in_place = message->payload().front().data == place;
    kept_.push_back({std::move(message), bytes, in_place});
  }
  void KeepAll(size_t count, size_t size) {
    for (size_t done = 0; done < count; done += 8) {
      Exchange(std::vector(8, size), [&](const std::vector<Event>& events) {
        for (const Event& event : events) Keep(event);
      });
    }
  }
  void ExpectIntact() {
    for (const Kept& kept : kept_) ASSERT_TRUE(kept.message->ToString() == kept.bytes);
  }
  size_t Resident() {
    EXPECT_TRUE(server_->node.Trim().ok());
    return server_->node.stats().memory_bytes;
  }
  size_t Held() {
    server_->Poll();
    return ports_[0].stats().held_bytes + ports_[1].stats().held_bytes;
  }

  Cluster cluster_;
  TestNode* server_ = nullptr;
  TestNode* client_ = nullptr;
  std::vector<Port> ports_;
  Peer peer_;
  uint64_t seed_ = 0;
  std::vector<Kept> kept_;
};

TEST_F(Keeping, NeighboursShareThePagesThatTheyArrivedIn) {
  Start("nsge");
  KeepAll(1000, 5000);
  ExpectIntact();
  // Copies would take two pages each.
  EXPECT_LT(Resident(), 1000 * kPage * 7 / 4);
  kept_.clear();
  EXPECT_EQ(Held(), 0);
  EXPECT_LT(Resident(), 100 * kPage);
}

TEST_F(Keeping, ARingOfBlocksHasThemCopied) {
  Start("contiguous");
  KeepAll(1000, 5000);
  ExpectIntact();
  EXPECT_GT(Resident(), 1000 * kPage * 2);
}

TEST_F(Keeping, AMessageThatWouldStraddleMorePagesThanItNeedsIsCopied) {
  Start("nsge");
  for (const size_t size : {kPage / 2, kPage, 2 * kPage}) {
    KeepAll(8, size);
    const size_t before = Resident();
    KeepAll(400, size);
    for (size_t index = 0; index < kept_.size(); index += 2) kept_[index] = {};
    EXPECT_LT(Resident(), before + 200 * std::max(size, kPage) * 9 / 8 + 64 * kPage) << size;
    kept_.clear();
  }
}

TEST_F(Keeping, ReleasingOneLeavesTheRestOfItsBatchAlone) {
  Start("nsge");
  for (int round = 0; round < 50; ++round) {
    Exchange({100, 4200, 100, 4300, 100}, [&](const std::vector<Event>& events) {
      std::vector<std::string> before;
      before.reserve(events.size());
      for (const Event& event : events) before.push_back(event.ToString());
      for (const Event& event : events) {
        if (event.size() > kPage) Keep(event);
      }
      kept_.clear();
      Resident();
      for (size_t index = 0; index < events.size(); ++index)
        EXPECT_TRUE(events[index].ToString() == before[index]);
    });
  }
}

TEST_F(Keeping, AnyOrderOfKeepsAndReleasesLosesNothingAndIsPaidFor) {
  Start("nsge");
  std::minstd_rand random(1);
  for (int round = 0; round < 300; ++round) {
    std::vector<size_t> sizes(1 + random() % 30);
    for (size_t& size : sizes) size = 1 + random() % (random() % 4 == 0 ? kPage : 4 * kPage);
    const auto take = [&](std::vector<Event>& events) {
      if (random() % 4 == 0) std::ranges::shuffle(events, random);
      for (const Event& event : events) {
        if (random() % 8 != 0) Keep(event);
      }
    };
    Exchange(sizes, take, /*ports=*/1 + round % 5 / 4);
    if (round % 30 != 29) continue;
    std::ranges::shuffle(kept_, random);
    ExpectIntact();
    kept_.resize(kept_.size() / 3);
    // The rest is the window, and the state of the node.
    EXPECT_LE(Resident(), Held() + 100 * kPage);
  }
  EXPECT_GT(std::ranges::count(kept_, true, &Kept::in_place), 10);
  ports_.clear();
  cluster_.Destroy(*server_);
  ExpectIntact();
}

}  // namespace
}  // namespace neap::testing
