// What the core counts, and under which cause.
#include <map>

#include "tests/sim/engine_fixture.h"

namespace neap::core {
namespace {

class StatsTest : public EngineTest {
 protected:
  static uint64_t Samples(const App& app) {
    uint64_t count = 0;
    for (const Counter& bucket : app.node.stats().ack_latency.buckets) count += bucket.get();
    return count;
  }
  static Duration Sum(const App& app) {
    return Duration(app.node.stats().ack_latency.sum_nanos.get());
  }
};

TEST_F(StatsTest, AckLatencyRunsFromTheFirstTransmissionAcrossABrokenLink) {
  App& server = Add(kServer);
  App& client = AddClient();
  world_.RunFor(10 * kSecond);  // The time of the last pass is now stale.
  const Time start = now();
  server.node.frozen_until = start + 300 * kMillisecond;
  ASSERT_EQ(client.Send("slow", {.flags = NEAP_SEND_REPORT}), NEAP_OK);
  client.engine.pass().Flush();
  world_.network.CutAll();
  ASSERT_TRUE(Await(client.outcomes, 1));
  EXPECT_EQ(Samples(client), 1);
  EXPECT_LE(Sum(client), now() - start);
  EXPECT_GE(Sum(client), 300 * kMillisecond);
}

TEST_F(StatsTest, AckLatencyIsSampledByTimeAndNotByMessage) {
  Add(kServer);
  App& client = AddClient();
  const Time start = now();
  for (int n = 0; n < 2000; ++n) {
    ASSERT_EQ(client.Send("quick"), NEAP_OK);
    world_.RunFor(20 * kMicrosecond);
  }
  EXPECT_GE(Samples(client), 10);
  EXPECT_LE(Samples(client), (now() - start) / kMillisecond);
}

TEST_F(StatsTest, RejectionsAreCountedByVerdictAndAreNotTimed) {
  App& server = Add(kServer, {}, {.max_message_size = 100});
  App& client = AddClient();
  const Stats& stats = server.node.stats();
  ASSERT_EQ(client.Send("nobody", {}, kPort + 1), NEAP_OK);
  for (int n = 0; n < 2; ++n) ASSERT_EQ(client.Send(std::string(101, 'l')), NEAP_OK);
  ASSERT_TRUE(Await(client.outcomes, 3));
  world_.RunFor(kSecond);
  ASSERT_EQ(server.engine.Drain(kPort, true), NEAP_OK);
  for (int n = 0; n < 3; ++n) ASSERT_EQ(client.Send("late"), NEAP_OK);
  ASSERT_TRUE(Await(client.outcomes, 6));
  world_.RunFor(kSecond);
  EXPECT_EQ(stats.rejected_no_such_port.get(), 1);
  EXPECT_EQ(stats.rejected_too_large.get(), 2);
  EXPECT_EQ(stats.rejected_draining.get(), 3);
  EXPECT_EQ(Samples(client), 0);
}

TEST_F(StatsTest, BlockedSendsAreCountedByWhatWasFull) {
  Add(kServer);
  App& client = Add(kClient);
  std::map<neap_status, uint64_t> answers;
  const std::string payload(256 * kKiB, 'b');
  // Nothing is polled, so flows fill up, then peers, and at last the budget.
  for (int peers = 0; answers[NEAP_BUDGET_FULL] == 0; ++peers) {
    ASSERT_LT(peers, 100);
    client.Connect(kServer);
    for (uint16_t port = kPort; port < kPort + 16; ++port) {
      neap_status status = NEAP_OK;
      while (status == NEAP_OK) status = client.Send(payload, {}, port);
      ++answers[status];
    }
  }
  const Stats& stats = client.node.stats();
  EXPECT_EQ(answers.size(), 3);
  EXPECT_EQ(stats.blocked_by_flow.get(), answers[NEAP_FLOW_FULL]);
  EXPECT_EQ(stats.blocked_by_peer.get(), answers[NEAP_PEER_FULL]);
  EXPECT_EQ(stats.blocked_by_budget.get(), answers[NEAP_BUDGET_FULL]);
}

TEST_F(RawPeerTest, FailedHandshakesAreCountedByCause) {
  const Stats& stats = server_.node.stats();
  world_.network.Connect(kClient, kServer);
  world_.RunFor(60 * kSecond);
  EXPECT_EQ(stats.handshakes_timed_out.get(), 1);

  Greet({.min_version = 99, .max_version = 99});
  for (int n = 0; n < 2; ++n) Greet({.acceptor_id = 7});
  EXPECT_EQ(stats.handshakes_incompatible.get(), 1);
  EXPECT_EQ(stats.handshakes_unknown.get(), 2);

  world_.RunFor(60 * kSecond);
  EXPECT_EQ(stats.handshakes_timed_out.get(), 1) << "a refused link counts once";
}

}  // namespace
}  // namespace neap::core
