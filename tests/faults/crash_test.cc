// Peers that are killed, frozen or absent.
#include <gtest/gtest.h>

#include <atomic>

#include "tests/faults/actor.h"

namespace neap::testing {
namespace {

constexpr size_t kRestarts = 100;

// So that each kill finds the streams at another point.
uint64_t MessagesBeforeKill(size_t round) { return 1 + round * 7 % 40; }

// What a child has seen.
struct Report {
  std::atomic<bool> listening;
  std::atomic<uint64_t> received;
  std::atomic<uint64_t> ups;
  std::atomic<uint64_t> downs;
};

[[noreturn]] void Serve(const Role& role, Report& report) {
  Actor server(role);
  report.listening = true;
  RunUntilKilled(server, [&] {
    report.received = server.node.stats().messages_received;
    report.ups = server.ups;
    report.downs = server.downs;
  });
}

TEST(Crash, AKilledServerIsReplacedOnItsAddress) {
  const Place place;
  Actor client({.greeting = kEndless});
  Connection* old = nullptr;
  uint64_t old_received = 0;
  uint64_t unknown = 0;
  for (size_t round = 0; round <= kRestarts; ++round) {
    const auto report = Share<Report>();
    Child server([&] { Serve({.listen = &place, .greeting = kEndless}, *report); });
    Await("the server listens", {&client}, [&] { return report->listening.load(); });
    Connection& current = client.Connect(place);
    Await("the new connection works, and the old one is down", {&client}, [&] {
      return current.Exchanged(MessagesBeforeKill(round)) && (old == nullptr || old->down);
    });
    ASSERT_EQ(client.node.Info(current.peer)->reconnects, 0);
    if (old != nullptr) {
      ASSERT_EQ(old->cause, NEAP_PEER_RESTARTED) << old->details;
      ASSERT_LE(old_received, old->flow().sent - old->flow().failed) << "a failed send arrived";
      unknown += old->flow().unknown;
    }
    client.Send();
    client.node.Flush();
    server.Kill();
    ASSERT_LE(report->ups, 1) << "the old connection got in";
    old = &current;
    old_received = report->received;
  }
  EXPECT_EQ(client.downs, kRestarts);
  EXPECT_GT(unknown, 0) << "no kill came in mid-traffic";
}

TEST(Crash, AKilledClientIsReplacedAndTimesOut) {
  const Place place;
  Actor server({.listen = &place, .settings = ShortTimeouts(), .greeting = kEndless});
  for (size_t round = 0; round < kRestarts; ++round) {
    const Child client([&] {
      Actor actor({.greeting = kEndless});
      actor.Connect(place);
      RunUntilKilled(actor);
    });
    Await("the new connection works", {&server}, [&] {
      return server.ups > round && server.latest->Exchanged(MessagesBeforeKill(round));
    });
    ASSERT_EQ(server.node.Info(server.latest->peer)->reconnects, 0);
  }
  Await("every connection is down", {&server}, [&] { return server.downs == kRestarts; });
  EXPECT_EQ(server.ups, kRestarts);
  for (auto& [peer, connection] : server.connections) {
    EXPECT_EQ(connection.cause, NEAP_TIMED_OUT) << connection.details;
    EXPECT_GT(connection.flow().failed + connection.flow().unknown, 0);
  }
}

// The actors of both processes check that every send has its outcome before its connection's end.
void FreezePastTheTimeout(Actor& actor, Child& peer) {
  Await("the connection works", {&actor},
        [&] { return actor.ups == 1 && actor.latest->Exchanged(20); });
  Connection& connection = *actor.latest;
  peer.Freeze();
  Await("the frozen peer is down", {&actor}, [&] { return connection.down; });
  EXPECT_EQ(connection.cause, NEAP_TIMED_OUT) << connection.details;
  EXPECT_GT(connection.flow().unknown, 0);
  peer.Thaw();
}

TEST(Freeze, AThawedServerEndsTheOldConnectionAndTakesANewOne) {
  const Place place;
  const auto report = Share<Report>();
  Child server([&] {
    Serve({.listen = &place, .settings = ShortTimeouts(), .greeting = kEndless}, *report);
  });
  Actor client({.settings = ShortTimeouts(), .greeting = kEndless});
  client.Connect(place);
  FreezePastTheTimeout(client, server);

  Connection& again = client.Connect(place);
  Await("new sends work", {&client}, [&] { return again.Exchanged(100); });
  again.flow().wanted = 0;
  // The redials that waited in its backlog must not bring the old connection back for good.
  Await("the server's old connection is down", {&client}, [&] { return report->downs == 1; });
  EXPECT_EQ(report->ups, 2);
  EXPECT_FALSE(again.down);
}

TEST(Freeze, AThawedClientIsToldThatItsConnectionIsOver) {
  const Place place;
  Actor server({.listen = &place, .settings = ShortTimeouts(), .greeting = kEndless});
  Child client([&] {
    Actor actor({.greeting = kEndless});
    const Connection& old = actor.Connect(place);
    Await("the old connection is down", {&actor}, [&] { return old.down; });
    EXPECT_EQ(old.cause, NEAP_TIMED_OUT) << old.details;
    Connection& again = actor.Connect(place);
    Await("new sends work", {&actor}, [&] { return again.Exchanged(100); });
  });
  FreezePastTheTimeout(server, client);
  Await("the client is done", {&server}, [&] { return client.done(); });
  EXPECT_EQ(server.ups, 2);
}

TEST(Close, ReturnsByItsDeadlineWhateverThePeersDoAndLeavesNothing) {
  const Place frozen;
  const Place absent;
  const Place own;
  const auto report = Share<Report>();
  Child server([&] { Serve({.listen = &frozen}, *report); });
  Await("the server listens", {}, [&] { return report->listening.load(); });
  Actor({.listen = &own}).Poll();  // librdmacm opens the devices once for the whole process.
  const std::vector<int> descriptors = OpenDescriptors();
  const size_t threads = CountThreads();
  {
    Actor actor({.listen = &own, .settings = {"metrics.listen=127.0.0.1:0"}});
    EXPECT_GT(CountThreads(), threads);
    Connection& linked = actor.Connect(frozen);
    Await("the first connection is up", {&actor}, [&] { return linked.up; });
    server.Freeze();
    Connection& greeting = actor.Connect(frozen);
    Connection& dialling = actor.Connect(absent);
    for (auto& [peer, connection] : actor.connections) connection.flow().wanted = 20;
    std::optional<File> stranger;
    if (!InGuest()) stranger.emplace(own.Knock(Cluster::transport()));
    RunFor(100ms, {&actor});

    // Without the deadline it would wait for minutes.
    const Clock::time_point start = Clock::now();
    actor.node.StartClose(200ms);
    Await("the node is closed", {&actor}, [&] { return actor.closed; });
    EXPECT_GE(Clock::now() - start, 200ms);
    EXPECT_LT(Clock::now() - start, 10s);
    EXPECT_EQ(actor.downs, 3);
    EXPECT_GT(linked.flow().unknown, 0);
    EXPECT_EQ(linked.flow().unknown + linked.flow().failed, 20);
    EXPECT_EQ(greeting.flow().failed, 20);
    EXPECT_EQ(dialling.flow().failed, 20);
  }
  EXPECT_EQ(OpenDescriptors(), descriptors);
  // The kernel lists a thread for a moment after it has been joined.
  Await("its threads are gone", {}, [&] { return CountThreads() == threads; });
  EXPECT_EQ(CountLinkMappings(), 0);
  EXPECT_EQ(StatusBytes("VmPin:"), 0);
}

}  // namespace
}  // namespace neap::testing
