// A stalled port or a greedy peer slows only its own traffic. `make bench-isolation` measures
// rates.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <list>

#include "tests/faults/actor.h"

namespace neap::testing {
namespace {

constexpr uint16_t kStalled = 5000;

TEST(Isolation, TheFloodOfAnUnreadPortStopsWhileAnotherPortGoesOn) {
  constexpr size_t kSize = 4 * kKiB;
  constexpr size_t kHeaders = 256;  // At most, for each message with its frame and its acks.
  struct Progress {
    std::atomic<uint64_t> flooded;
    std::atomic<uint64_t> resent;
    std::atomic<bool> blocked;
  };
  const Place place;
  Actor server({.listen = &place});
  const Port stalled = server.node.Bind(kStalled, {.queue_limit_bytes = 2 * kMiB}).value();
  ASSERT_TRUE(stalled.Pause().ok());

  const auto report = Share<Progress>();
  const Child client([&] {
    Actor actor({.settings = {"limits.flow_window=256KiB"}, .window = kEndless, .sizes = {kSize}});
    Connection& connection = actor.Connect(place);
    connection.flow().wanted = connection.flow(kStalled).wanted = kEndless;
    RunUntilKilled(actor, [&] {
      report->flooded = connection.flow(kStalled).sent;
      report->blocked = connection.flow(kStalled).blocked;
      report->resent = actor.node.stats().messages_resent;
    });
  });
  const auto pass = [&](uint64_t count) {
    const uint64_t target = server.latest->flow().received + count;
    Await("the other port goes on", {&server},
          [&] { return server.latest->flow().received >= target; });
  };
  Await("the port is full", {&server}, [&] { return stalled.stats().congested != 0; });
  pass(300);  // Several windows, by when the sender has heard.

  const auto wire_bytes = [&] { return server.Metric("neap_transport_received_bytes_total"); };
  const uint64_t bytes = wire_bytes();
  const uint64_t received = server.latest->flow().received;
  const uint64_t held = stalled.stats().held_bytes;
  const uint64_t flooded = report->flooded;
  const uint64_t resent = report->resent;
  pass(Scale(20000, 1000));
  EXPECT_LE(wire_bytes() - bytes,
            (server.latest->flow().received - received + 1) * (kSize + kHeaders));
  EXPECT_EQ(stalled.stats().held_bytes, held);
  EXPECT_LE(held, 2 * kMiB);
  EXPECT_TRUE(report->blocked);
  EXPECT_EQ(report->flooded, flooded);
  EXPECT_EQ(report->resent, resent);

  ASSERT_TRUE(stalled.Pause(false).ok());
  Await("the flood goes on, with nothing lost", {&server},
        [&] { return server.latest->flow(kStalled).received > flooded; });
  EXPECT_EQ(server.node.stats().reconnects, 0);
}

// It fills the budget through a port without a limit, and reads nothing of what it is sent.
TEST(Isolation, AGreedyPeerDoesNotStopAHundredNewOnes) {
  constexpr size_t kNewcomers = 100;
  const size_t budget = Scale(32, 16) * kMiB;
  const Place place;
  Actor server({.listen = &place,
                .settings = {"memory.budget=" + std::to_string(budget)},
                .greeting = 3,
                .window = kEndless});
  const Port stalled = server.node.Bind(kStalled, {.queue_limit_bytes = budget}).value();
  ASSERT_TRUE(stalled.Pause().ok());
  const Child greedy([&] {
    Actor actor({.window = kEndless, .sizes = {100 * kKiB}});
    const Port deaf = actor.node.Bind(kStalled, {.queue_limit_bytes = 1}).value();
    Require(deaf.Pause().ok(), "a port can be paused");
    actor.Connect(place).flow(kStalled).wanted = kEndless;
    RunUntilKilled(actor);
  });
  Await("the greedy peer is up", {&server}, [&] { return server.ups == 1; });
  Flow& unread = server.latest->flow(kStalled);
  unread.wanted = kEndless;
  Await("it has all that it can get", {&server}, [&] {
    return unread.blocked && stalled.stats().congested != 0 &&
           stalled.stats().held_bytes > budget / 3;
  });

  Child newcomers([&] {
    // In the guest, locked memory is enough for only a few nodes.
    std::list<Actor> nodes;
    std::vector<Actor*> all;
    while (all.size() < Scale(kNewcomers, 4))
      all.push_back(&nodes.emplace_back(Role{.greeting = 3}));
    std::vector<Connection*> connections(kNewcomers);
    for (size_t index = 0; index < kNewcomers; ++index) {
      connections[index] = &all[index % all.size()]->Connect(place);
    }
    Await("all are served", all, [&] {
      return std::ranges::all_of(connections, [](Connection* one) { return one->Exchanged(3); });
    });
  });
  Await("the newcomers are done", {&server}, [&] { return newcomers.done(); });
  EXPECT_EQ(server.ups, 1 + kNewcomers);
  EXPECT_NE(stalled.stats().congested, 0);
  EXPECT_LE(server.node.stats().memory_peak_bytes, budget);
}

}  // namespace
}  // namespace neap::testing
