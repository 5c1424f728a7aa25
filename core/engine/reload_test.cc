// A new profile for a running node.
#include "tests/sim/engine_fixture.h"

namespace neap::core {
namespace {

class ReloadTest : public EngineTest {
 protected:
  neap_status Reload(App& app, const Config& config) {
    return CodeOf(app.engine.Reload(config, pools_));
  }
  static Config Keyed(const std::vector<std::string>& secrets) {
    Config config;
    for (const std::string& secret : secrets) config.keys.push_back({"cluster", secret});
    return config;
  }
  void ExpectDelivery(App& client, App& server) {
    const size_t count = server.messages.size();
    ASSERT_EQ(client.Send("through"), NEAP_OK);
    EXPECT_TRUE(Await(server.messages, count + 1, kSecond));
    EXPECT_TRUE(client.downs.empty());
  }
};

TEST(LowerBudget, HoldsHoweverManyConnectionsThereAre) {
  Stats stats;
  Budget budget(stats);
  budget.SetLimit(64 * kMiB, 2 * kMiB, 2 * kMiB);
  Account links{.essential = true};
  ASSERT_TRUE(budget.TryCharge(links, 6 * kMiB));
  budget.CountConnections(3000);
  budget.SetLimit(8 * kMiB, 256 * kKiB, 256 * kKiB);
  EXPECT_FALSE(budget.TryMap(8 * kMiB));
}

TEST_F(ReloadTest, ALowerBudgetIsReachedByBackpressureAndLosesNothing) {
  const Config large{.budget = 64 * kMiB, .max_message_size = kMiB};
  const Config small{.budget = 8 * kMiB, .max_message_size = kMiB};
  App& server = Add(kServer, large, {.queue_limit_bytes = 64 * kMiB});
  App& client = AddClient(kClient, large);
  server.keeps = true;
  size_t sent = 0;
  const auto flood = [&](int rounds, size_t released) {
    for (; rounds != 0; --rounds) {
      sent += client.Flood(64 * kKiB);
      server.Release(std::min(released, server.kept.size()));
      world_.RunFor(20 * kMillisecond);
    }
  };
  flood(15, 0);
  ASSERT_GT(server.node.mapper->mapped, 32 * kMiB);
  ASSERT_EQ(Reload(server, small), NEAP_OK);
  ASSERT_EQ(Reload(client, small), NEAP_OK);
  EXPECT_EQ(server.node.stats().budget_bytes.get(), small.budget);

  world_.network.CutAll();  // A new link needs memory while there is none to spare.
  const size_t received = server.messages.size();
  flood(5, 0);
  EXPECT_EQ(server.messages.size(), received);
  EXPECT_EQ(client.node.stats().reconnects.get(), 1);

  flood(30, 50);
  ASSERT_LE(server.node.mapper->mapped, small.budget);
  server.node.mapper->peak = client.node.mapper->peak = 0;
  flood(10, 0);
  EXPECT_LE(std::max(server.node.mapper->peak, client.node.mapper->peak), small.budget);
  server.keeps = false;
  server.Release(server.kept.size());
  EXPECT_TRUE(Await(server.messages, sent));
  EXPECT_TRUE(client.outcomes.empty());
}

TEST_F(ReloadTest, ABudgetBelowTheBoundPortsChangesNothing) {
  App& server = Add(kServer);
  server.Bind(kPort + 1, {.max_message_size = 8 * kMiB});
  EXPECT_EQ(Reload(server, {.budget = 40 * kMiB}), NEAP_BUDGET_TOO_SMALL);
  EXPECT_EQ(Reload(server, {.budget = 40 * kMiB, .max_message_size = kMiB}), NEAP_TOO_LARGE);
  EXPECT_EQ(server.node.stats().budget_bytes.get(), Config().budget);
  AddClient().Send(std::string(16 * kMiB, 'm'));
  EXPECT_TRUE(Await(server.messages, 1));
}

TEST_F(ReloadTest, WhatWaitedForRoomLearnsThatItIsNowTooLarge) {
  App& server = Add(kServer, {.budget = 40 * kMiB});
  App& client = AddClient();
  server.keeps = true;
  client.Send(std::string(4 * kMiB, 'k'));
  ASSERT_TRUE(Await(server.messages, 1));
  world_.RunFor(kSecond);
  client.Send(std::string(16 * kMiB, 'w'));
  world_.RunFor(kSecond);
  ASSERT_EQ(Reload(server, {.budget = 8 * kMiB, .max_message_size = kMiB}), NEAP_OK);
  ASSERT_TRUE(Await(client.outcomes, 1));
  EXPECT_EQ(client.outcomes[0].cause, NEAP_TOO_LARGE);
}

TEST_F(ReloadTest, TimeoutsHoldForConnectionsThatAreUp) {
  Add(kServer);
  App& client = AddClient();
  Partition(true);
  ASSERT_EQ(
      Reload(client, {.link_timeout = kSecond, .peer_timeout = kSecond, .idle_probe = kSecond}),
      NEAP_OK);
  EXPECT_TRUE(Await(client.downs, 1, 3 * kSecond));
}

TEST_F(ReloadTest, AConnectionKeepsTheFlowsThatItWasPromised) {
  App& server = Add(kServer);
  App& client = AddClient();
  ASSERT_EQ(Reload(server, {.max_flows = 1}), NEAP_OK);
  world_.network.CutAll();
  client.Send("second flow", {}, NEAP_PING_PORT);
  ExpectDelivery(client, server);
}

TEST_F(ReloadTest, KeysRotateInEitherOrderUnderALiveConnection) {
  App& server = Add(kServer, Keyed({"first"}));
  App& client = AddClient(kClient, Keyed({"first"}));
  const auto rotate = [&](App& early, App& late, const std::string& from, const std::string& to) {
    for (const Config& config : {Keyed({from, to}), Keyed({to})}) {
      for (App* app : {&early, &late}) {
        ASSERT_EQ(Reload(*app, config), NEAP_OK);
        ExpectDelivery(client, server);
      }
    }
  };
  rotate(client, server, "first", "second");
  rotate(server, client, "second", "third");
  EXPECT_EQ(client.node.stats().reconnects.get(), 2);
}

TEST_F(ReloadTest, RemovingAKeyCutsOffItsHolders) {
  App& server = Add(kServer, Keyed({"good", "leaked"}));
  App& good = AddClient(kClient, Keyed({"good"}));
  App& bad = AddClient(kClient + 1, Keyed({"leaked"}));
  ASSERT_EQ(Reload(server, Keyed({"good"})), NEAP_OK);
  bad.Send("too late");
  ASSERT_TRUE(Await(bad.downs, 1));
  EXPECT_TRUE(server.messages.empty());
  ExpectDelivery(good, server);
  EXPECT_EQ(good.node.stats().reconnects.get(), 0);
}

TEST_F(ReloadTest, IdleMemoryGoesBackOnRequestOrUnderANewPolicy) {
  const plugins::OptionValues hoard = {{"shrink", 0}};
  pools_ =
      plugins::TestPools("nsge", {{plugins::Role::kPages, hoard}, {plugins::Role::kChunks, hoard}});
  App& server = Add(kServer);
  App& client = AddClient();
  const auto burst = [&] {
    client.Flood(100 * kKiB);
    world_.RunFor(10 * kSecond);
    ASSERT_GT(client.node.mapper->mapped, 4 * kMiB);
  };
  burst();
  client.engine.Trim();
  EXPECT_LT(client.node.mapper->mapped, 256 * kKiB);

  burst();
  pools_ = plugins::TestPools();
  ASSERT_EQ(Reload(client, {}), NEAP_OK);
  world_.RunFor(3 * kSecond);
  EXPECT_LT(client.node.mapper->mapped, 256 * kKiB);
  ExpectDelivery(client, server);
}

}  // namespace
}  // namespace neap::core
