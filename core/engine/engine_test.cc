// The protocol, case by case, on a simulated network with a fake clock.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "tests/sim/engine_fixture.h"

namespace neap::core {
namespace {

// ---- Delivery and outcomes

TEST_F(EngineTest, ALoneMessageAndItsAckWaitForNoTimer) {
  App& server = Add(kServer);
  App& client = AddClient();
  const Time start = now();
  ASSERT_EQ(client.Send("hello", {.flags = NEAP_SEND_REPORT, .tag = 9}), NEAP_OK);
  ASSERT_TRUE(Await(client.outcomes, 1));
  EXPECT_LT(now() - start, 5 * world_.network.conditions.delay);
  EXPECT_EQ(client.outcomes[0].tag, 9);
  EXPECT_EQ(server.messages.at(0).text, "hello");
}

TEST_F(EngineTest, AnAckThatOvertakesTheDeviceWaitsForItButNotForEver) {
  Add(kServer);
  App& client = AddClient();
  const std::string payload(100 * kKiB, 'b');
  for (const Duration hold : {20 * kMillisecond, 3600 * kSecond}) {
    world_.network.conditions.holds_bodies = hold;
    const Time start = now();
    ASSERT_EQ(client.Send(payload, {.flags = NEAP_SEND_BORROW}), NEAP_OK);
    ASSERT_TRUE(Await(client.outcomes, client.outcomes.size() + 1));
    EXPECT_EQ(client.outcomes.back().outcome, NEAP_DELIVERED);
    const Duration expected = std::min(hold, Config().link_timeout);
    EXPECT_LE(abs(now() - start - (expected + 2 * kMillisecond)), 2 * kMillisecond);
    world_.RunFor(kSecond);
    EXPECT_EQ(client.node.stats().reconnects.get(), hold == expected ? 0 : 1);
  }
}

TEST_F(EngineTest, AnOwnerThatSpinsMakesBriefPassesUntilAFullOneIsDue) {
  App& server = Add(kServer);
  App& client = AddClient();
  const auto arrive = [&] {
    ASSERT_EQ(client.Send("ping"), NEAP_OK);
    client.engine.pass().Flush();
    world_.network.Transmit();
    world_.network.clock()->AdvanceTo(now() + world_.network.conditions.delay);
  };
  world_.network.conditions.delay = kMicrosecond;
  Pass& pass = server.engine.pass();
  // The first of these catches up.
  for (int round = 0; round < 2; ++round) {
    arrive();
    pass.Begin(/*spinning=*/true);
    pass.End();
  }
  arrive();
  ASSERT_TRUE(pass.TryBrief());
  ASSERT_EQ(pass.events().size(), 1);
  EXPECT_EQ(pass.events()[0].payload_size, 4);
  world_.network.clock()->AdvanceTo(now() + 50 * kMicrosecond);
  EXPECT_FALSE(pass.TryBrief());
}

TEST_F(EngineTest, ALoanThatIsRefusedComesAsACopyAndIsNoShortage) {
  world_.network.conditions.lends_blocks = true;
  world_.network.conditions.delay = kMicrosecond;
  App& server = Add(kServer, {}, {.flags = NEAP_PORT_SHARED});
  App& client = AddClient();
  // The simulated link has no room for each seventh block.
  for (size_t round = 1; round <= 7; ++round) {
    void* data = nullptr;
    ASSERT_EQ(client.engine.AllocateBufferFor(client.peer, 8 * kKiB, data), NEAP_OK);
    std::memset(data, 'a', 8 * kKiB);
    const Segment segment{data, 8 * kKiB};
    ASSERT_EQ(client.engine.Send(kPort, client.peer, kPort, {&segment, 1},
                                 {.flags = NEAP_SEND_HAND_OVER | NEAP_SEND_REPORT}),
              NEAP_OK);
    // A shortage would stop all credit for 2 ms.
    ASSERT_TRUE(Await(client.outcomes, round, kMillisecond));
  }
  EXPECT_EQ(server.messages.size(), 7);
  EXPECT_EQ(client.node.stats().messages_resent.get(), 1);
}

TEST_F(EngineTest, AcksRideOnReplies) {
  App& server = Add(kServer);
  App& client = AddClient();
  server.peer = server.ups.at(0).peer;
  const Counter& sent = server.node.stats().transports[transports::kSim].sent_bytes;
  const uint64_t before = sent.get();
  for (size_t round = 1; round <= 10; ++round) {
    client.Send("ping", {.flags = NEAP_SEND_REPORT});
    ASSERT_TRUE(Await(server.messages, round));
    server.Send("pong");
    ASSERT_TRUE(Await(client.messages, round));
    EXPECT_EQ(client.outcomes.size(), round);
  }
  EXPECT_EQ(sent.get() - before, 10 * (kFrameHeaderSize + sizeof(RecordHeader) + 4));
}

TEST_F(EngineTest, ALargeMessageIsAcknowledgedThoughItsReceiverPollsNoMore) {
  uint16_t host = 0;
  // Fragmented or packed, in place or copied, and for an owner that spins or not.
  for (const size_t frame_size : {16 * kKiB, 64 * kKiB}) {
    for (const uint32_t flags : {0U, uint32_t{NEAP_PORT_ALIGNED}}) {
      for (const bool spins : {false, true}) {
        const sim::NodeOptions options{.frame_size = frame_size};
        App& server =
            apps_.emplace_back(world_, ++host, options, neap_port_options{.flags = flags});
        App& client = apps_.emplace_back(world_, ++host, options, neap_port_options{});
        server.node.spins = spins;
        client.Connect(host - 1);
        ASSERT_TRUE(Await(client.ups, 1));
        const std::string payload(32 * kKiB, 'b');
        ASSERT_EQ(client.Send(payload, {.flags = NEAP_SEND_BORROW}), NEAP_OK);
        ASSERT_TRUE(Await(server.messages, 1));
        server.node.frozen_until = kNever;
        ASSERT_TRUE(Await(client.outcomes, 1));
        EXPECT_EQ(client.outcomes[0].outcome, NEAP_DELIVERED) << "host " << host;
      }
    }
  }
}

TEST_F(EngineTest, ALargeMessageDoesNotHoldUpAnotherPort) {
  App& server = Add(kServer);
  server.Bind(kPort + 1);
  App& client = AddClient();
  client.Send(std::string(16 * kMiB, 'b'));
  world_.RunFor(kMillisecond);
  client.Send("small", {}, kPort + 1);
  ASSERT_TRUE(Await(server.messages, 2));
  EXPECT_EQ(server.messages[0].text, "small");
  EXPECT_EQ(server.messages[1].text.size(), 16 * kMiB);
}

TEST_F(EngineTest, UrgentMessagesOvertakeBulkButDoNotStarveIt) {
  App& server = Add(kServer);
  App& client = AddClient();
  client.Bind(kPort + 1, {.flags = NEAP_PORT_URGENT});
  const std::string urgent(1000, 'u');
  const Segment segment{urgent.data(), urgent.size()};
  const auto send_urgent = [&] {
    return client.engine.Send(kPort + 1, client.peer, kPort, {&segment, 1}, {}) == NEAP_OK;
  };
  const size_t bulk = client.Flood(2000);
  for (int n = 0; n < 100; ++n) ASSERT_TRUE(send_urgent());
  ASSERT_TRUE(Await(server.messages, 100));
  EXPECT_EQ(server.messages[99].text, urgent);
  EXPECT_EQ(server.messages[0].text, urgent);

  // From now on the urgent port could fill the link by itself.
  size_t bulk_seen = std::ranges::count(server.messages, kPort, &Seen::remote_port);
  server.node.on_event = [&](const neap_event& event) { bulk_seen += event.remote_port == kPort; };
  EXPECT_TRUE(world_.RunUntil(
      [&] {
        while (send_urgent()) {
        }
        return bulk_seen == bulk;
      },
      100 * kMillisecond));
}

TEST_F(EngineTest, APassEndsThoughTheLinkWouldTakeMore) {
  world_.network.conditions.capacity = 64 * kMiB;
  world_.network.conditions.fragment_size = 16 * kKiB;
  Add(kServer);
  App& client = AddClient();
  client.Send(std::string(16 * kMiB, 'b'));
  const Counter& sent = client.node.stats().transports[transports::kSim].sent_bytes;
  ASSERT_TRUE(world_.RunUntil([&] { return sent.get() > kPageSize; }));  // Once it has credit.
  EXPECT_FALSE(client.engine.pass().Arm());
  client.engine.pass().Flush();
  EXPECT_TRUE(client.engine.pass().Arm());
}

TEST_F(EngineTest, ALargeMessageGetsThroughLinksThatAreShorterThanIt) {
  App& server = Add(kServer);
  App& client = AddClient();
  world_.network.conditions.cut_every = 300 * kKiB;
  client.Send(std::string(8 * kMiB, 'b'));
  ASSERT_TRUE(Await(server.messages, 1));
  EXPECT_GT(client.node.stats().reconnects.get(), 10);
}

TEST_F(EngineTest, ARunOfRejectionsIsNotResentForEachOne) {
  Add(kServer);
  App& client = AddClient();
  for (int n = 0; n < 5000; ++n) ASSERT_EQ(client.Send("nobody", {}, kPort + 1), NEAP_OK);
  ASSERT_TRUE(Await(client.outcomes, 5000));
  EXPECT_EQ(std::ranges::count(client.outcomes, NEAP_NO_SUCH_PORT, &Seen::cause), 5000);
  EXPECT_LT(client.node.stats().messages_resent.get(), 5000);
}

TEST_F(EngineTest, DeadlineAndCancelDoNotWaitForThePeer) {
  App& server = Add(kServer);
  App& client = AddClient();
  Partition(true);
  client.Send("transmitted", {.tag = 1, .deadline_ns = NanosOf(now() + 10 * kMillisecond)});
  client.Send("stays");
  ASSERT_TRUE(Await(client.outcomes, 1, 11 * kMillisecond));
  EXPECT_EQ(client.outcomes[0].outcome, NEAP_UNKNOWN);
  EXPECT_EQ(client.outcomes[0].cause, NEAP_DEADLINE);

  client.Send("never left", {.tag = 2});
  ASSERT_EQ(client.engine.Cancel(kPort, client.peer, 2), NEAP_OK);
  EXPECT_EQ(client.engine.Cancel(kPort, client.peer, 2), NEAP_NOT_FOUND);
  client.Send("last");
  ASSERT_TRUE(Await(client.outcomes, 2, kMillisecond));
  EXPECT_EQ(client.outcomes[1].outcome, NEAP_FAILED);
  EXPECT_EQ(client.outcomes[1].cause, NEAP_CANCELLED);

  Partition(false);
  world_.RunFor(kSecond);
  ASSERT_EQ(server.messages.size(), 3);
  EXPECT_EQ(server.messages[2].text, "last");
  EXPECT_EQ(client.outcomes.size(), 2);
}

TEST_F(EngineTest, BadSendsGetAnErrorAndNoOutcome) {
  Add(kServer, {.max_flows = 2});
  App& client = AddClient(kClient, {.max_message_size = 4 * kKiB});
  const std::string header(NEAP_MAX_HEADER + 1, 'h');
  EXPECT_EQ(client.Send(std::string(4 * kKiB + 1, 'x')), NEAP_TOO_LARGE);
  EXPECT_EQ(client.Send("", {.header = header.data(), .header_size = header.size()}),
            NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(client.Send("", {.flags = 1U << 20}), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(client.engine.Send(kPort + 1, client.peer, kPort, {}, {}), NEAP_NOT_BOUND);
  EXPECT_EQ(client.engine.Send(kPort, client.peer + 1, kPort, {}, {}), NEAP_NO_SUCH_PEER);
  EXPECT_EQ(client.Send("one"), NEAP_OK);
  EXPECT_EQ(client.Send("two", {}, NEAP_PING_PORT), NEAP_OK);
  EXPECT_EQ(client.Send("three", {}, kPort + 1), NEAP_TOO_MANY_FLOWS);
  world_.RunFor(kSecond);
  EXPECT_TRUE(client.outcomes.empty());
}

TEST_F(EngineTest, MoreFlowsThanThePeerTurnsOutToTakeEndTheConnection) {
  Add(kServer, {.max_flows = 1});
  App& client = Add(kClient);
  client.Connect(kServer);
  client.Send("one");
  client.Send("two", {}, kPort + 1);
  ASSERT_TRUE(Await(client.downs, 1));
  EXPECT_EQ(client.downs[0].cause, NEAP_INCOMPATIBLE);
  EXPECT_NE(client.downs[0].text.find("2 of its ports, but it takes 1"), std::string::npos);
  EXPECT_EQ(std::ranges::count(client.outcomes, NEAP_FAILED, &Seen::outcome), 2);
}

// ---- Liveness

TEST_F(EngineTest, AClientOutwaitsAServerThatStartsLate) {
  App& client = Add(kClient);
  client.Connect(kServer);
  client.Send("early");
  world_.RunFor(8 * kSecond);
  EXPECT_TRUE(Await(Add(kServer).messages, 1, kSecond));
}

TEST_F(EngineTest, ADeadPeerEndsOnTimeWithItsOutcomesFirst) {
  App& server = Add(kServer);
  App& client = AddClient();
  Partition(true);
  const Time start = now();
  client.Send("lost");
  ASSERT_TRUE(Await(client.downs, 1));
  EXPECT_LE(abs(now() - start - Config().peer_timeout), 10 * kMillisecond);
  EXPECT_EQ(client.order,
            (std::vector<uint16_t>{NEAP_EVENT_PEER_UP, NEAP_EVENT_OUTCOME, NEAP_EVENT_PEER_DOWN}));
  EXPECT_EQ(client.outcomes[0].outcome, NEAP_UNKNOWN);
  EXPECT_EQ(client.downs[0].cause, NEAP_TIMED_OUT);

  // The server was owed nothing, so only its rare probe finds out.
  EXPECT_TRUE(server.downs.empty());
  EXPECT_TRUE(Await(server.downs, 1, Config().idle_probe + Config().peer_timeout));
  EXPECT_NE(client.Connect(kServer), client.downs[0].peer);
}

TEST_F(EngineTest, IdlePeersCostAlmostNoPasses) {
  Add(kServer);
  App& client = AddClient();
  client.Send("once");
  world_.RunFor(10 * kSecond);
  const uint64_t before = world_.passes();
  world_.RunFor(300 * kSecond);
  EXPECT_LT(world_.passes() - before, 150);
  EXPECT_TRUE(client.downs.empty());
}

TEST_F(EngineTest, ANodeThatWasNotPolledDoesNotBlameItsPeer) {
  Add(kServer, {.idle_probe = 600 * kSecond});
  App& client = AddClient();
  client.Send("before the stall");
  client.node.Pass();
  client.node.frozen_until = now() + 60 * kSecond;
  world_.RunFor(70 * kSecond);
  EXPECT_TRUE(client.downs.empty());
  EXPECT_EQ(client.node.stats().reconnects.get(), 0);
}

TEST_F(EngineTest, AConnectionThatThePeerForgotIsNotResumed) {
  App& server = Add(kServer, {.link_timeout = kSecond, .peer_timeout = kSecond});
  App& client = AddClient();
  client.node.frozen_until = now() + 5 * kSecond;
  world_.network.CutAll();
  client.Send("stale");
  ASSERT_TRUE(Await(client.downs, 1));
  EXPECT_EQ(client.downs[0].cause, NEAP_TIMED_OUT);
  EXPECT_EQ(server.downs.size(), 1);
  EXPECT_TRUE(server.messages.empty());
}

TEST_F(EngineTest, BothEndsMayDialAtOnce) {
  App& first = Add(kServer);
  App& second = Add(kClient);
  first.Connect(kClient);
  second.Connect(kServer);
  first.Send("from the first");
  second.Send("from the second");
  world_.RunFor(kSecond);
  EXPECT_EQ(first.messages.at(0).text, "from the second");
  EXPECT_EQ(second.messages.at(0).text, "from the first");
  EXPECT_TRUE(first.downs.empty() && second.downs.empty());
}

TEST_F(EngineTest, CloseKeepsItsDeadlineWhenThePeerIsSilent) {
  Add(kServer);
  App& client = AddClient();
  Partition(true);
  client.Send("stuck");
  client.engine.Close(kSecond);
  ASSERT_TRUE(Await(client.by_type[NEAP_EVENT_CLOSED], 1, kSecond + kMillisecond));
  EXPECT_EQ(client.outcomes.at(0).outcome, NEAP_UNKNOWN);
  EXPECT_EQ(client.outcomes.at(0).cause, NEAP_DEADLINE);
  EXPECT_EQ(client.order.back(), NEAP_EVENT_CLOSED);
}

TEST_F(EngineTest, ACloseRepeatsTheAcksThatALinkLost) {
  uint16_t host = kServer;
  for (const bool listener_closes : {false, true}) {
    for (const Duration noticed : {Duration{0}, 3 * kMillisecond / 2}) {
      App& listener = Add(host += 10);
      App& dialler = Add(host + 1);
      dialler.Connect(host);
      ASSERT_TRUE(Await(listener.ups, 1));
      listener.peer = listener.ups[0].peer;
      App& closer = listener_closes ? listener : dialler;
      App& sender = listener_closes ? dialler : listener;
      sender.Send("last", {.flags = NEAP_SEND_REPORT});
      ASSERT_TRUE(Await(closer.messages, 1));
      world_.network.CutAll();
      world_.RunFor(noticed);
      closer.engine.Close(kSecond);
      ASSERT_TRUE(Await(sender.downs, 1));
      EXPECT_EQ(sender.outcomes.at(0).outcome, NEAP_DELIVERED);
      EXPECT_EQ(sender.downs[0].cause, NEAP_PEER_CLOSED);
    }
  }
}

TEST_F(EngineTest, ACloseWaitsOnlyBrieflyForAPeerThatDoesNotConfirmItsAcks) {
  App& server = Add(kServer);
  App& client = AddClient();
  client.Send("last");
  ASSERT_TRUE(Await(server.messages, 1));
  client.node.frozen_until = now() + 3 * kSecond;
  server.engine.Close(kForever);
  EXPECT_TRUE(
      Await(server.by_type[NEAP_EVENT_CLOSED], 1, Config().link_timeout / 4 + kMillisecond));
  ASSERT_TRUE(Await(client.downs, 1));
  EXPECT_EQ(client.downs[0].cause, NEAP_PEER_CLOSED);
}

TEST_F(EngineTest, ACloseDoesNotWaitForAPeerWhoseLinkWasLostLongAgo) {
  App& server = Add(kServer);
  App& client = AddClient();
  client.Send("last");
  ASSERT_TRUE(Await(server.messages, 1));
  client.node.frozen_until = now() + 60 * kSecond;
  world_.network.CutAll();
  world_.RunFor(Config().link_timeout);
  ASSERT_TRUE(server.downs.empty());
  server.engine.Close(kForever);
  EXPECT_TRUE(Await(server.by_type[NEAP_EVENT_CLOSED], 1, kMillisecond));
}

TEST_F(EngineTest, DownWaitsForTheMessagesOnAPausedPort) {
  App& server = Add(kServer);
  App& client = AddClient();
  server.engine.Pause(kPort, true);
  client.Send("queued");
  client.engine.Close(kSecond);
  world_.RunFor(5 * kSecond);
  EXPECT_TRUE(server.downs.empty());
  server.engine.Pause(kPort, false);
  ASSERT_TRUE(Await(server.downs, 1));
  EXPECT_EQ(server.order,
            (std::vector<uint16_t>{NEAP_EVENT_PEER_UP, NEAP_EVENT_MESSAGE, NEAP_EVENT_PEER_DOWN}));
}

// ---- Backpressure and the budget

class FloodTest : public EngineTest, public ::testing::WithParamInterface<size_t> {};

TEST_P(FloodTest, SendersStopAtTheBudgetAndAllArrivesAfterwards) {
  const Config config{.budget = 8 * kMiB, .max_message_size = kMiB, .flow_window = kMiB};
  App& server = Add(kServer, config, {.queue_limit_bytes = config.budget});
  server.engine.Pause(kPort, true);
  std::vector<App*> clients;
  for (uint16_t host = kClient; host < kClient + 8; ++host)
    clients.push_back(&AddClient(host, config));
  size_t sent = 0;
  for (size_t before = SIZE_MAX; std::exchange(before, sent) != sent; world_.RunFor(kSecond)) {
    for (App* client : clients) sent += client->Flood(GetParam());
  }
  world_.RunFor(60 * kSecond);  // A paused flow is probed, and does not time out.
  EXPECT_NE(server.PortStats().congested, 0);
  EXPECT_GT(server.PortStats().held_bytes, config.budget / 4);
  EXPECT_TRUE(AddClient(kClient + 8).downs.empty());

  server.engine.Pause(kPort, false);
  ASSERT_TRUE(Await(server.messages, sent));
  world_.RunFor(3 * kSecond);
  EXPECT_EQ(server.messages.size(), sent);
  EXPECT_LE(server.node.mapper->peak, config.budget);
  EXPECT_LE(server.node.mapper->mapped, 128 * kKiB);
  for (const App* client : clients) EXPECT_FALSE(client->writables.empty());
}

INSTANTIATE_TEST_SUITE_P(Sizes, FloodTest, ::testing::Values(0, 1, 4096, 5000, kMiB));

TEST_F(EngineTest, InSteadyOverloadLittleIsSentTwice) {
  App& server = Add(kServer, {}, {.max_message_size = 4 * kKiB, .queue_limit_bytes = 2 * kMiB});
  server.keeps = true;
  std::vector<App*> clients;
  for (uint16_t host = kClient; host < kClient + 4; ++host) clients.push_back(&AddClient(host));
  while (server.messages.size() < 20000) {
    for (App* client : clients) client->Flood(4 * kKiB);
    world_.RunFor(kMillisecond);
    server.Release(std::min<size_t>(server.kept.size(), 40));
  }
  uint64_t resent = 0;
  for (const App* client : clients) resent += client->node.stats().messages_resent.get();
  EXPECT_GT(server.node.stats().pauses.get(), 50);
  EXPECT_LT(resent, server.messages.size() / 20);
}

TEST_F(EngineTest, FreedMemoryIsSavedUpForALargeMessage) {
  App& server = Add(kServer, {}, {.max_message_size = kMiB, .queue_limit_bytes = kMiB});
  server.keeps = true;
  App& small = AddClient();
  App& large = AddClient(kClient + 1);
  small.Flood(1000);
  world_.RunFor(10 * kMillisecond);
  large.Send(std::string(kMiB, 'l'), {.flags = NEAP_SEND_REPORT});
  for (int round = 0; round < 200 && large.outcomes.empty(); ++round) {
    small.Flood(1000);
    server.Release(std::min<size_t>(server.kept.size(), 20));
    world_.RunFor(kMillisecond);
  }
  EXPECT_EQ(large.outcomes.size(), 1);
}

TEST_F(EngineTest, ADeadPeerOrAStalledPortDoesNotFillTheSendSide) {
  const Config config{.budget = 64 * kMiB, .peer_window = 4 * kMiB};
  App& server = Add(kServer);
  server.Bind(kPort + 1, {.max_message_size = 4 * kKiB, .queue_limit_bytes = 1});
  server.engine.Pause(kPort + 1, true);
  App& client = Add(kClient, config);
  client.Connect(kClient + 1);
  EXPECT_GT(client.Flood(4 * kKiB), 0);
  client.Connect(kServer);
  for (int round = 0; round < 3; ++round, world_.RunFor(10 * kMillisecond)) {
    client.Flood(4 * kKiB, kPort + 1);
  }
  EXPECT_EQ(client.Send("stalled", {}, kPort + 1), NEAP_FLOW_FULL);
  EXPECT_EQ(client.Send("heartbeat"), NEAP_OK);
  EXPECT_TRUE(Await(server.messages, 1, kMillisecond));
}

TEST_F(EngineTest, ManyDeadPeersTogetherDoNotShutOutALivingOne) {
  App& server = Add(kServer);
  App& client = AddClient(kClient, {.budget = 64 * kMiB});
  const neap_peer living = client.peer;
  for (int dead = 0; dead < 50; ++dead) {
    client.Connect(kClient + 1);
    EXPECT_GT(client.Flood(4 * kKiB), 0);
  }
  EXPECT_EQ(client.Send(std::string(4 * kKiB, 'x')), NEAP_BUDGET_FULL);
  client.peer = living;
  EXPECT_TRUE(world_.RunUntil(
      [&] {
        client.Flood(4 * kKiB);
        return server.messages.size() > 1000;
      },
      100 * kMillisecond));
}

TEST_F(EngineTest, TwoNodesAtTheSmallestBudgetKeepEachOtherMoving) {
  Config config{.budget = 0, .max_message_size = kMiB};
  const auto create = [&] {
    return Memory::Create(config, {pools_, world_.network.clock()}).status();
  };
  for (; !create().ok(); config.budget += 64 * kKiB) {
    ASSERT_EQ(CodeOf(create()), NEAP_BUDGET_TOO_SMALL);
  }
  App& server = Add(kServer, config);
  App& client = AddClient(kClient, config);
  server.peer = server.ups.at(0).peer;
  for (const size_t size : {kMiB, size_t{100}, 20 * kKiB}) {
    const size_t goal = std::max(server.messages.size(), client.messages.size()) + 30;
    ASSERT_TRUE(world_.RunUntil([&] {
      server.Flood(size);
      client.Flood(size);
      return server.messages.size() > goal && client.messages.size() > goal;
    }));
  }
  // Even with every pool's cache full, a margin is left for the heap.
  EXPECT_LE(std::max(server.node.mapper->peak, client.node.mapper->peak),
            config.budget - config.budget / 32);
  uint16_t port = kPort + 1;
  EXPECT_EQ(CodeOf(server.engine.Bind(port, {})), NEAP_BUDGET_TOO_SMALL);
}

TEST_F(EngineTest, MemoryThatIsRefusedMeansBackpressureAndNoSpinning) {
  App& server = Add(kServer);
  App& client = AddClient();
  client.Send("makes the flow");
  world_.RunFor(5 * kSecond);
  server.node.mapper->refuses = [] { return true; };
  client.Send(std::string(20 * kKiB, 'x'));
  const uint64_t before = world_.passes();
  world_.RunFor(kSecond);
  EXPECT_EQ(server.messages.size(), 1);
  EXPECT_LT(world_.passes() - before, 5000);
  server.node.mapper->refuses = nullptr;
  EXPECT_TRUE(Await(server.messages, 2, 10 * kMillisecond));
}

TEST_F(EngineTest, APluginThatWillNotGrowMeansBackpressure) {
  pools_ = plugins::TestPools("nsge", {{plugins::Role::kPages, {{"max_size", 256 * kKiB}}}});
  App& server = Add(kServer);
  App& client = AddClient();
  server.engine.Pause(kPort, true);
  const size_t sent = client.Flood(4 * kKiB);
  EXPECT_GT(sent, 256 / 4);  // Chunks stand in for pages.
  world_.RunFor(kSecond);
  server.engine.Pause(kPort, false);
  EXPECT_TRUE(Await(server.messages, sent));
}

}  // namespace
}  // namespace neap::core
