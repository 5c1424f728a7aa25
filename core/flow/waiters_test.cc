// Sends that would have blocked, and how they share the budget.
#include <map>
#include <ranges>

#include "tests/sim/engine_fixture.h"

namespace neap::core {
namespace {

class WaitersTest : public EngineTest {
 protected:
  const Config small_{.budget = 16 * kMiB, .max_message_size = kMiB};

  // The client floods peers whose port is paused, until it has accepted all that it will.
  void FillWithStuckCopies(App& client) {
    App& stalled = Add(kClient + 1, small_, {.queue_limit_bytes = 1});
    stalled.engine.Pause(kPort, true);
    const neap_peer healthy = client.peer;
    for (int count = 0; count < 30; ++count) {
      stuck_.push_back(client.Connect(kClient + 1));
      for (int round = 0; round < 3; ++round, world_.RunFor(kMillisecond)) client.Flood(kMiB);
    }
    client.peer = healthy;
    client.writables.clear();
  }

  std::vector<neap_peer> stuck_;
  const std::string large_ = std::string(kMiB, 'l');
};

TEST_F(WaitersTest, CopiesWithoutCreditLeaveRoomForThoseWithIt) {
  App& server = Add(kServer);
  App& client = AddClient(kClient, small_);
  FillWithStuckCopies(client);
  EXPECT_LT(client.node.memory().send_account().used, small_.budget / 2);

  EXPECT_EQ(client.Send("a light flow needs no credit"), NEAP_OK);
  ASSERT_EQ(client.Send(large_), NEAP_BUDGET_FULL);
  ASSERT_TRUE(Await(client.writables, 1, kMillisecond));
  EXPECT_EQ(client.writables[0].peer, client.peer);
  EXPECT_EQ(client.Send(large_), NEAP_OK);
  EXPECT_TRUE(Await(server.messages, 2, 10 * kMillisecond));
}

TEST_F(WaitersTest, StuckCopiesDoNotUseUpTheReserveForSending) {
  App& server = Add(kServer);
  App& client = AddClient(kClient, small_);
  FillWithStuckCopies(client);
  void* buffer = nullptr;
  while (client.engine.AllocateBuffer(64 * kKiB, buffer) == NEAP_OK) {
  }

  ASSERT_EQ(client.Send(large_), NEAP_BUDGET_FULL);
  ASSERT_TRUE(Await(client.writables, 1, kMillisecond));
  EXPECT_EQ(client.Send(large_), NEAP_OK);
  EXPECT_TRUE(Await(server.messages, 1, 10 * kMillisecond));
}

TEST_F(WaitersTest, ASendWithoutCreditIsWokenWhenStuckCopiesGo) {
  Add(kServer);
  App& client = AddClient(kClient, small_);
  FillWithStuckCopies(client);
  client.Connect(kClient + 2);  // Nobody is there.
  ASSERT_EQ(client.Send(large_), NEAP_BUDGET_FULL);
  for (const neap_peer peer : stuck_) client.engine.Disconnect(peer, {});
  world_.RunFor(kMillisecond);
  EXPECT_EQ(std::ranges::count(client.writables, client.peer, &Seen::peer), 1);
}

TEST_F(WaitersTest, ASendThatCannotFitDoesNotHoldBackSmallerOnes) {
  const Config config{.budget = 40 * kMiB, .max_message_size = 8 * kMiB};
  App& server = Add(kServer);
  server.node.on_event = nullptr;
  App& client = Add(kClient, config);
  const Account& account = client.node.memory().send_account();
  const auto room = [&] { return client.node.memory().budget().Room(account); };
  // Copies without credit take half, and a buffer then leaves less than a largest message.
  for (int count = 0; count < 30; ++count) {
    client.Connect(kClient + 1);  // Nobody is there.
    client.Flood(100 * kKiB);
  }
  void* buffer = nullptr;
  ASSERT_EQ(client.engine.AllocateBuffer(room() - 5 * kMiB, buffer), NEAP_OK);
  client.Connect(kServer);
  ASSERT_EQ(client.Send(std::string(8 * kMiB, 'o')), NEAP_BUDGET_FULL);
  world_.RunFor(10 * kMillisecond);

  const std::string payload(3 * kMiB, 's');
  for (int count = 0; count < 3; ++count) {
    client.Connect(kServer);
    ASSERT_EQ(client.Send(payload), NEAP_BUDGET_FULL);
  }
  client.node.on_event = [&](const neap_event& event) {
    client.peer = event.peer;
    if (event.type == NEAP_EVENT_WRITABLE) client.Send(payload);
  };
  world_.RunFor(500 * kMillisecond);
  EXPECT_EQ(server.node.stats().messages_received.get(), 3);
}

TEST_F(WaitersTest, EveryWritableEventStandsForASendThatIsAccepted) {
  App& server = Add(kServer);
  server.node.on_event = nullptr;
  App& client = Add(kClient, small_);
  std::map<neap_peer, size_t> sent;
  size_t in_vain = 0;
  client.node.on_event = [&](const neap_event& event) {
    client.peer = event.peer;
    const size_t count = client.Flood(100 * kKiB);
    sent[event.peer] += count;
    in_vain += event.type == NEAP_EVENT_WRITABLE && count == 0 ? 1 : 0;
  };
  for (int count = 0; count < 200; ++count) client.Connect(kServer);
  world_.RunUntil([&] { return server.node.stats().messages_received.get() > 2000; });
  EXPECT_EQ(in_vain, 0);
  for (const auto& [peer, count] : sent) EXPECT_GE(count, 5);
}

// The first peers fill the room for copies without credit, and their credit then never reaches to
// the end of their queues. The smaller sizes are those of light flows, which may take more room.
class DeepQueueTest : public WaitersTest, public ::testing::WithParamInterface<size_t> {};
INSTANTIATE_TEST_SUITE_P(Sizes, DeepQueueTest, ::testing::Values(16'000, 40'000, 70'000));

TEST_P(DeepQueueTest, ItsSenderGetsTurnsWhileItShrinks) {
  constexpr size_t kPeers = 300;
  const size_t size = GetParam();
  App& server = Add(kServer);
  App& client = Add(kClient, small_);
  for (size_t count = 0; count < kPeers; ++count) client.Connect(kServer);
  ASSERT_TRUE(Await(client.ups, kPeers));

  size_t served = 0;  // Bytes for all peers together, which is the clock for waits.
  server.node.on_event = [&](const neap_event& event) {
    server.node.frozen_until = std::max(server.node.frozen_until, now()) + 100 * kMicrosecond;
    served += event.payload_size;
  };
  std::map<neap_peer, size_t> last_turn;
  std::map<neap_peer, size_t> sent;
  size_t longest_wait = 0;
  const auto feed = [&](const neap_event& event) {
    client.peer = event.peer;
    size_t& last = last_turn[event.peer];
    const size_t count = client.Flood(size);
    sent[event.peer] += count * size;
    if (count != 0) longest_wait = std::max(longest_wait, served - std::exchange(last, served));
  };
  for (const Seen& up : client.ups) feed(up);
  const size_t first_lead = sent[client.ups[0].peer];
  client.node.on_event = feed;
  // In a round, each peer has 64 KiB. The deepest queues hold 32 rounds.
  constexpr size_t kRound = kPeers * 64 * kKiB;
  ASSERT_TRUE(world_.RunUntil([&] { return served > 70 * kRound; }));
  for (const auto& [peer, last] : last_turn) longest_wait = std::max(longest_wait, served - last);
  EXPECT_LT(longest_wait / kRound, 5);
  const size_t mean = served / kPeers;
  EXPECT_GT(std::ranges::min(sent | std::views::values), mean / 4 * 3);
  EXPECT_LT(sent[client.ups[0].peer], mean + first_lead / 4 * 3);
}

TEST_F(WaitersTest, PortsThatShareAFlowAllGetTurns) {
  App& server = Add(kServer);
  App& client = AddClient(kClient, {.flow_window = 64 * kKiB});
  client.Bind(kPort + 1);
  const Segment payload{large_.data(), 8 * kKiB};
  const auto flood = [&](uint16_t port) {
    while (client.engine.Send(port, client.peer, kPort, {&payload, 1}, {}) == NEAP_OK) continue;
  };
  client.node.on_event = [&](const neap_event& event) { flood(event.port); };
  flood(kPort);
  flood(kPort + 1);
  ASSERT_TRUE(Await(server.messages, 500));
  EXPECT_GT(std::ranges::count(server.messages, kPort + 1, &Seen::remote_port), 25);
}

TEST_F(WaitersTest, RoomThatIsNotUsedGoesBackAfterTheBatchOrAfterAWhileWithThreads) {
  Add(kServer);
  App& client = AddClient();
  const Account& account = client.node.memory().send_account();
  for (const bool threads : {false, true}) {
    if (threads) client.engine.ExpectOtherThreads();
    client.Flood(kMiB);
    world_.RunFor(50 * kMillisecond);
    EXPECT_EQ(account.used >= kMiB, threads);
    world_.RunFor(kSecond);
    EXPECT_EQ(account.used, 0);
  }
}

}  // namespace
}  // namespace neap::core
