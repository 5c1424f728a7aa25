// A port's credit, case by case. The simulation's liveness mode judges it under load.
#include <map>
#include <ranges>

#include "tests/sim/engine_fixture.h"
#include "tests/sim/played_link.h"

namespace neap::core {
namespace {

class GrantsTest : public EngineTest {
 protected:
  static constexpr Duration kDelay = 10 * kMillisecond;  // And at random up to twice that.

  void MakeThePathLong() {
    world_.network.conditions.delay = kDelay;
    world_.network.conditions.capacity = 64 * kMiB;
  }
  // Its port has only its reserve.
  App& AddSmallServer() {
    return Add(kServer, {.budget = 24 * kMiB, .max_message_size = 256 * kKiB},
               {.queue_limit_bytes = 1});
  }
  App& AddCrowd(size_t count, const Config& config = {}, uint16_t host = kClient) {
    App& crowd = Add(host, config);
    while (crowd.ups.size() < count) {
      crowd.Connect(kServer);
      EXPECT_TRUE(Await(crowd.ups, crowd.ups.size() + 1));
    }
    return crowd;
  }
  // Every connection sends all that it can, and takes the sizes in turn.
  static void KeepFlooding(App& crowd, const std::vector<size_t>& sizes, uint16_t port = kPort) {
    std::map<neap_peer, size_t> size_of;
    for (const Seen& up : crowd.ups) {
      crowd.peer = up.peer;
      const size_t size = sizes[size_of.size() % sizes.size()];
      size_of[up.peer] = size;
      crowd.Flood(size, port);
    }
    crowd.node.on_event = [&crowd, size_of](const neap_event& event) {
      if (event.type != NEAP_EVENT_WRITABLE) return;
      crowd.peer = event.peer;
      crowd.Flood(size_of.at(event.peer), event.remote_port);
    };
  }
  // The server takes 100 microseconds for each message, and counts it in `served_`.
  void MakeBusy(App& server) {
    server.node.on_event = [this, &node = server.node](const neap_event& event) {
      if (event.type != NEAP_EVENT_MESSAGE) return;
      node.frozen_until = std::max(node.frozen_until, now()) + 100 * kMicrosecond;
      served_[event.peer] += Weight(event.payload_size);
    };
  }
  double LeastShareOverMost() const {
    const auto [least, most] = std::ranges::minmax(served_ | std::views::values);
    return static_cast<double>(least) / static_cast<double>(most);
  }

  std::map<neap_peer, size_t> served_;
};

TEST_F(GrantsTest, ALoneMessageNeedsNoRoundTripUnlessItIsLarge) {
  App& server = Add(kServer);
  App& client = AddClient();
  MakeThePathLong();
  for (const size_t size : {64 * kKiB, kMiB, 64 * kKiB}) {
    const Time start = now();
    client.Send(std::string(size, 'm'));
    ASSERT_TRUE(Await(server.messages, server.messages.size() + 1));
    EXPECT_EQ(now() - start > 2 * kDelay + kMillisecond, size == kMiB);
    world_.RunFor(3 * kSecond);  // The lease lapses.
  }
}

TEST_F(GrantsTest, ALoneSenderHasItsWholeWindowWithinAFewRoundTrips) {
  for (const size_t size : {4 * kKiB, kMiB}) {
    App& server = Add(kServer + size / kKiB);
    server.node.on_event = nullptr;
    App& client = Add(kClient + size / kKiB);
    client.Connect(kServer + size / kKiB);
    ASSERT_TRUE(Await(client.ups, 1));
    MakeThePathLong();
    const auto received = [&](int round_trips) {
      const uint64_t before = server.node.stats().messages_received.get();
      world_.RunUntil([&] { return client.Flood(size), false; }, round_trips * 4 * kDelay);
      return (server.node.stats().messages_received.get() - before) * size;
    };
    received(3);
    EXPECT_GE(received(5), 5 * Config().flow_window) << size;
  }
}

TEST_F(GrantsTest, AMessageThatWaitsForCreditHasCertainlyFailedIfItIsCancelled) {
  App& server = Add(kServer, {}, {.max_message_size = kMiB, .queue_limit_bytes = 1});
  server.engine.Pause(kPort, true);
  App& client = AddClient();
  for (const uint64_t tag : {1, 2}) client.Send(std::string(kMiB, 'm'), {.tag = tag});
  world_.RunFor(kSecond);
  EXPECT_NE(server.node.stats().held_flow_since.get(), 0);
  ASSERT_EQ(client.engine.Cancel(kPort, client.peer, 2), NEAP_OK);
  world_.RunFor(kSecond);
  EXPECT_EQ(client.outcomes.at(0).outcome, NEAP_FAILED);
  EXPECT_EQ(server.node.stats().held_flow_since.get(), 0);
  EXPECT_EQ(server.node.stats().refusals.get(), 0);
}

TEST_F(GrantsTest, AFlowThatWaitsGetsItsVerdictWhenThePortGoes) {
  App& server = Add(kServer, {}, {.max_message_size = kMiB, .queue_limit_bytes = 1});
  server.engine.Pause(kPort, true);
  App& client = AddClient();
  const size_t sent = client.Flood(kMiB);
  world_.RunFor(kSecond);
  server.engine.Unbind(kPort);
  ASSERT_TRUE(Await(client.outcomes, sent - 1, kSecond));
  EXPECT_EQ(std::ranges::count(client.outcomes, NEAP_NO_SUCH_PORT, &Seen::cause), sent - 1);
}

TEST_F(GrantsTest, AFlowThatWaitsGetsItsVerdictWhenThePortDrains) {
  App& server = Add(kServer, {}, {.max_message_size = kMiB, .queue_limit_bytes = 1});
  server.engine.Pause(kPort, true);
  App& client = AddClient();
  const size_t sent = client.Flood(kMiB);
  world_.RunFor(kSecond);
  server.engine.Drain(kPort, true);
  ASSERT_TRUE(Await(client.outcomes, sent - 1, kSecond));
  EXPECT_EQ(std::ranges::count(client.outcomes, NEAP_DRAINING, &Seen::cause), sent - 1);
}

TEST_F(GrantsTest, AMessageThatIsTooLargeEarnsNoCredit) {
  App& server = Add(kServer, {}, {.max_message_size = kMiB, .queue_limit_bytes = 4 * kMiB});
  App& wrong = AddClient();
  App& other = AddClient(kClient + 1);
  MakeThePathLong();
  wrong.Send(std::string(16 * kMiB, 'w'), {.tag = 1});
  world_.RunFor(kMillisecond);
  ASSERT_EQ(wrong.engine.Cancel(kPort, wrong.peer, 1), NEAP_OK);
  world_.RunFor(5 * kDelay);
  wrong.Send(std::string(200 * kKiB, 'w'));
  ASSERT_TRUE(Await(server.messages, 1));

  other.Send(std::string(kMiB, 'o'));
  EXPECT_TRUE(Await(server.messages, 2, 7 * kDelay));
}

TEST_F(GrantsTest, TricklesDoNotKeepTheLeasesOfBursts) {
  App& server = Add(kServer, {}, {.max_message_size = 4 * kMiB, .queue_limit_bytes = 1});
  server.node.on_event = nullptr;
  App& trickler = AddClient();
  App& other = AddClient(kClient + 1);
  trickler.Flood(4 * kKiB);
  world_.RunFor(40 * kMillisecond);
  other.Send(std::string(4 * kMiB, 'o'), {.flags = NEAP_SEND_REPORT});
  for (int round = 0; round < 20; ++round, world_.RunFor(20 * kMillisecond)) trickler.Send("t");
  EXPECT_EQ(other.outcomes.size(), 1);
}

TEST_F(GrantsTest, ALargeMessageThatJustFitsIsNotKeptOutForNewcomers) {
  App& server = Add(kServer, {}, {.max_message_size = 4 * kMiB, .queue_limit_bytes = 16 * kMiB});
  server.keeps = true;
  App& first = AddClient();
  for (size_t count = 1; count <= 11; ++count) {
    first.Send(std::string(kMiB, 'f'));
    ASSERT_TRUE(Await(server.messages, count));
  }
  AddClient(kClient + 1).Send(std::string(4 * kMiB, 'l'));
  EXPECT_TRUE(Await(server.messages, 12, 2 * kSecond));
}

TEST_F(GrantsTest, ASenderThatWasOnceLateStillDisplacesSlowOnes) {
  App& server = Add(kServer, {}, {.max_message_size = kMiB, .queue_limit_bytes = 1});
  App& healthy = AddClient();
  App& slow = AddClient(kClient + 1);
  world_.network.SetUplink(kClient, {.rate = 4 * kMiB});
  healthy.Send(std::string(kMiB, 'h'));
  ASSERT_TRUE(Await(server.messages, 1));
  world_.network.SetUplink(kClient, {.rate = 100 * kMiB});
  world_.network.SetUplink(kClient + 1, {.rate = 20 * kKiB});
  slow.Send(std::string(kMiB, 's'));
  world_.RunFor(3 * kSecond);

  healthy.Send(std::string(kMiB, 'h'));
  ASSERT_TRUE(Await(server.messages, 2, 2 * kSecond));
  EXPECT_EQ(server.messages[1].text[0], 'h');
}

TEST_F(GrantsTest, OneLongBatchDoesNotCostAMessageThatIsNearlyWhole) {
  App& server = Add(kServer, {}, {.max_message_size = kMiB, .queue_limit_bytes = 1});
  server.Bind(kPort + 1);
  App& slow = AddClient();
  App& quick = AddClient(kClient + 1);
  world_.network.SetUplink(kClient, {.rate = 400 * kKiB});
  slow.Send(std::string(kMiB, 's'));
  world_.RunFor(1800 * kMillisecond);
  quick.Send(std::string(kMiB, 'q'));
  world_.RunFor(50 * kMillisecond);

  quick.Send("takes long", {}, kPort + 1);
  ASSERT_TRUE(Await(server.messages, 1));
  server.node.frozen_until = now() + 200 * kMillisecond;
  ASSERT_TRUE(Await(server.messages, 2));
  EXPECT_EQ(server.messages[1].text[0], 's');
}

TEST_F(GrantsTest, ABlockedSendThatIsNotRepeatedDoesNotMarkItsSenderAsSlow) {
  constexpr uint16_t kPaused = kPort + 1;
  App& server = Add(kServer, {}, {.max_message_size = kMiB, .queue_limit_bytes = 1});
  server.Bind(kPaused, {.max_message_size = kMiB, .queue_limit_bytes = 1});
  server.engine.Pause(kPaused, true);
  App& healthy = AddClient(kClient, {.peer_window = kMiB});
  App& slow = AddClient(kClient + 1);
  // With its window full, each of its sends has to ask for credit first.
  for (int round = 0; round < 3; ++round, world_.RunFor(kSecond)) healthy.Flood(kMiB, kPaused);
  const std::string message(kMiB, 'h');
  for (int round = 0; round < 3; ++round, world_.RunFor(5 * kSecond))
    ASSERT_EQ(healthy.Send(message), NEAP_PEER_FULL);
  world_.network.SetUplink(kClient + 1, {.rate = 20 * kKiB});
  slow.Send(std::string(kMiB, 's'));
  world_.RunFor(3 * kSecond);

  ASSERT_TRUE(world_.RunUntil([&] { return healthy.Send(message) == NEAP_OK; }, 2 * kSecond));
  ASSERT_TRUE(Await(server.messages, 1, kSecond));
  EXPECT_EQ(server.messages[0].text[0], 'h');
}

TEST_F(GrantsTest, ACrowdOfIdlePeersCanBeginFlowsOnceTheBudgetIsFull) {
  constexpr size_t kPeers = 3000;
  App& server = Add(kServer, {.budget = 24 * kMiB, .max_message_size = 64 * kKiB});
  server.Bind(kPort + 1);
  App& crowd = Add(kClient);
  for (size_t count = 0; count < kPeers; ++count) {
    crowd.Connect(kServer);
    ASSERT_TRUE(Await(crowd.ups, count + 1));
  }
  void* buffer = nullptr;
  const size_t rest = server.node.memory().budget().reservable() / kMiB * kMiB;
  ASSERT_EQ(server.engine.AllocateBuffer(rest, buffer), NEAP_OK);
  while (server.engine.AllocateBuffer(kPageSize, buffer) == NEAP_OK) {
  }

  for (const Seen& up : crowd.ups) {
    crowd.peer = up.peer;
    ASSERT_EQ(crowd.Send("first"), NEAP_OK);
    ASSERT_EQ(crowd.Send("second", {}, kPort + 1), NEAP_OK);
  }
  EXPECT_TRUE(Await(server.messages, 2 * kPeers, 10 * kSecond));
  EXPECT_EQ(crowd.node.stats().reconnects.get(), 0);
}

TEST_F(GrantsTest, APeerThatHoldsNothingIsServedByAPortThatAnotherHasFilled) {
  App& server = Add(kServer, {}, {.max_message_size = kMiB, .queue_limit_bytes = 16 * kMiB});
  server.keeps = true;
  App& greedy = AddClient();
  for (int round = 0; round < 20; ++round, world_.RunFor(kMillisecond)) greedy.Flood(4 * kKiB);
  ASSERT_NE(server.PortStats().congested, 0);
  server.keeps = false;
  const size_t kept = server.messages.size();

  App& other = AddClient(kClient + 1);
  for (const size_t size : {size_t{64}, 4 * kKiB, kMiB}) {
    const size_t goal = server.messages.size() + other.Flood(size);
    EXPECT_TRUE(Await(server.messages, goal, kSecond)) << size;
  }
  EXPECT_EQ(std::ranges::count(server.messages, server.ups[0].peer, &Seen::peer), kept);
}

TEST_F(GrantsTest, APortIsWokenWhenAnotherGivesTheBudgetBack) {
  const Config config{.budget = 16 * kMiB, .max_message_size = kMiB};
  App& server = Add(kServer, config, {.queue_limit_bytes = config.budget});
  server.engine.Pause(kPort, true);
  void* buffer = nullptr;
  ASSERT_EQ(server.engine.AllocateBuffer(server.node.memory().budget().reservable() - kMiB, buffer),
            NEAP_OK);
  App& client = AddClient();
  const size_t sent = client.Flood(kMiB);
  world_.RunFor(kSecond);
  ASSERT_LT(server.node.stats().messages_received.get(), sent);
  server.engine.ReleaseBuffer(buffer);
  world_.RunFor(10 * kMillisecond);
  EXPECT_EQ(server.node.stats().messages_received.get(), sent);
}

TEST_F(GrantsTest, StalledPortsCostNoPasses) {
  App& server = Add(kServer, {.idle_probe = 900 * kSecond});
  App& client = AddClient();
  for (uint16_t port = 1; port <= 50; ++port) {
    server.Bind(port, {.max_message_size = 4 * kKiB, .queue_limit_bytes = 1});
    server.engine.Pause(port, true);
    for (int round = 0; round < 3; ++round, world_.RunFor(kMillisecond))
      client.Flood(4 * kKiB, port);
  }
  world_.RunFor(10 * kSecond);
  ASSERT_NE(server.node.stats().held_flow_since.get(), 0);
  client.node.frozen_until = kNever;
  const uint64_t before = world_.passes();
  world_.RunFor(60 * kSecond);
  EXPECT_LT(world_.passes() - before, 5);
}

TEST_F(GrantsTest, AHugeMessageGetsItsMemoryAsItComes) {
  const Config config{.budget = 512 * kMiB, .max_message_size = 64 * kMiB};
  // With chunks this small, its list of segments has to grow too.
  pools_ = plugins::TestPools("nsge", {{plugins::Role::kChunks, {{"region_size", 64 * kKiB}}}});
  App& server = Add(kServer, config);
  App& client = AddClient(kClient, config);
  const std::string payload = PatternAt(0, 64 * kMiB - 5);
  client.Send(payload, {.flags = NEAP_SEND_BORROW});
  ASSERT_TRUE(Await(server.messages, 1));
  EXPECT_TRUE(server.messages[0].text == payload);
  EXPECT_LE(server.node.busiest.mapped, 3 * kMiB);
  world_.RunFor(5 * kSecond);
  EXPECT_LE(server.node.mapper->mapped, 128 * kKiB);
}

TEST_F(GrantsTest, ASlowSenderFinishesThoughAQuickOneAlwaysWantsTheOnlyPlace) {
  App& server = Add(kServer, {}, {.max_message_size = kMiB, .queue_limit_bytes = 1});
  server.node.on_event = nullptr;
  App& slow = AddClient();
  App& quick = AddClient(kClient + 1);
  world_.network.SetUplink(kClient, {.rate = 200 * kKiB});
  world_.network.SetUplink(kClient + 1, {.rate = 20 * kMiB});
  slow.Send(std::string(kMiB, 's'), {.flags = NEAP_SEND_REPORT});
  for (int round = 0; round < 300 && slow.outcomes.empty(); ++round) {
    quick.Flood(kMiB);
    world_.RunFor(100 * kMillisecond);
  }
  EXPECT_EQ(slow.outcomes.size(), 1);
  EXPECT_GT(quick.node.stats().messages_acknowledged.get(), 0);
}

TEST_F(GrantsTest, SendersWithoutCreditGetEqualSharesOfASmallBusyPort) {
  App& server = AddSmallServer();
  App& crowd = AddCrowd(9, {.flow_window = 128 * kKiB, .offers_credit = false});
  MakeBusy(server);
  KeepFlooding(crowd, {500});
  world_.RunFor(5 * kSecond);
  EXPECT_GT(LeastShareOverMost(), 0.8);
}

TEST_F(GrantsTest, ASenderThatHadThePortToItselfIsStillServedWhenACrowdComes) {
  App& server = Add(kServer, {}, {.max_message_size = 64 * kKiB, .queue_limit_bytes = 4 * kMiB});
  App& crowd = AddCrowd(300, {.flow_window = 256 * kKiB});
  server.keeps = true;
  KeepFlooding(crowd, {9000});
  for (int second = 0; second < 3; ++second) {
    for (int step = 0; step < 100; ++step) {
      world_.RunFor(10 * kMillisecond);
      server.Release(std::min<size_t>(server.kept.size(), 20));
    }
    served_.clear();
    for (const Seen& message : std::exchange(server.messages, {})) ++served_[message.peer];
    EXPECT_EQ(served_.size(), crowd.ups.size()) << second;
  }
}

TEST_F(GrantsTest, ASmallPortOnALongPathKeepsItsApplicationBusy) {
  App& server = AddSmallServer();
  App& crowd = AddCrowd(7, {.flow_window = 64 * kKiB});
  world_.network.conditions.delay = 3 * kMillisecond;
  MakeBusy(server);
  KeepFlooding(crowd, {500, 4 * kKiB});
  world_.RunFor(kSecond);
  EXPECT_GT(server.node.stats().messages_received.get(), 9500);
  EXPECT_GT(LeastShareOverMost(), 0.75);
}

TEST_F(GrantsTest, ALightClientDoesNotWaitForACrowdAtASmallFullPort) {
  App& server = AddSmallServer();
  server.keeps = true;
  App& crowd = AddCrowd(200, {.flow_window = 64 * kKiB});
  App& light = AddClient(kClient + 1);
  KeepFlooding(crowd, {4 * kKiB, 100 * kKiB});
  Time next_release = now();
  for (size_t count = 1; count <= 100; ++count) {
    light.Send(std::string(64, 'l'), {.flags = NEAP_SEND_REPORT});
    for (const Time start = now(); light.outcomes.size() < count; world_.RunFor(kMillisecond)) {
      ASSERT_LT(now() - start, 250 * kMillisecond) << count;
      for (; !server.kept.empty() && next_release <= now(); server.Release(1))
        next_release += kSecond * server.kept.front()->payload_size / (3 * kMiB);
    }
  }
}

TEST_F(GrantsTest, AStalledPortDoesNotGrantTheSameRoomToOneLateSenderAfterAnother) {
  App& server = AddSmallServer();
  server.engine.Pause(kPort, true);
  App& crowd = AddCrowd(200, {.budget = 16 * kMiB, .max_message_size = 256 * kKiB});
  KeepFlooding(crowd, {100 * kKiB});
  const size_t without_credit = crowd.node.memory().send_account().used;
  // It polls so seldom that each first grant has lapsed before it is used.
  for (int round = 0; round < 100; ++round) {
    crowd.node.frozen_until = now() + 100 * kMillisecond;
    world_.RunFor(100 * kMillisecond + 3 * kMicrosecond);
  }
  EXPECT_LT(crowd.node.memory().send_account().used, without_credit + kMiB);
}

TEST_F(GrantsTest, SendersOnASlowPathAreNotTriedAgainAndAgainAtEachOthersCost) {
  App& server = AddSmallServer();
  App& crowd = AddCrowd(8, {.flow_window = 128 * kKiB});
  world_.network.SetUplink(kClient, {.rate = 384 * kKiB});
  KeepFlooding(crowd, {64 * kKiB});
  world_.RunFor(20 * kSecond);
  const size_t before = server.messages.size();
  world_.RunFor(40 * kSecond);
  EXPECT_GE(server.messages.size() - before, 216);  // The path carries 240.
}

TEST_F(GrantsTest, ASenderThatMayBeQuickIsTriedThoughSlowOnesWaitBeforeIt) {
  constexpr size_t kSize = 256 * kKiB;
  App& server = Add(kServer, {}, {.max_message_size = kSize, .queue_limit_bytes = 4 * kSize});
  server.Bind(kPort + 1);
  MakeBusy(server);
  App& healthy = AddClient();
  App& crowd = AddCrowd(8, {.flow_window = kSize, .offers_credit = false}, kClient + 1);
  // At this rate it is taken neither for quick nor for slow.
  world_.network.SetUplink(kClient, {.rate = 450 * kKiB});
  world_.network.SetUplink(kClient + 1, {.rate = 30 * kKiB, .shared = false});
  KeepFlooding(AddCrowd(1, {}, kClient + 2), {64}, kPort + 1);
  KeepFlooding(crowd, {kSize});
  world_.RunFor(10 * kSecond);
  for (size_t count = 1; count <= 10; ++count, world_.RunFor(kSecond)) {
    healthy.Send(std::string(kSize, 'h'), {.flags = NEAP_SEND_REPORT});
    ASSERT_TRUE(Await(healthy.outcomes, count, 2500 * kMillisecond)) << count;
  }
}

}  // namespace
}  // namespace neap::core
