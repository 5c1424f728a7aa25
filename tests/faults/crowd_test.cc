// Many clients, dials and sockets that come and go.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <list>

#include "tests/faults/actor.h"

namespace neap::testing {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kClients = 1000;  // Opening a node and forking cost ten times as much.
#else
constexpr size_t kClients = 10000;
#endif

// A node opens up to two when it first has memory to give back, and keeps them.
size_t PressureDescriptors() {
  const auto count = std::ranges::count_if(OpenDescriptors(), [](int fd) {
    const std::string path = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd));
    return path.find("pressure") != std::string::npos;
  });
  return std::min<size_t>(count, 2);
}

// What an actor and its process hold.
class Holdings {
 public:
  // What a new node has cached would go back in time, so it is left out from the start.
  explicit Holdings(Actor& actor) : actor_(actor) {
    EXPECT_TRUE(actor.node.Trim().ok());
    before_ = Take();
  }

  void ExpectBack() {
    actor_.ForgetEnded();
    const Clock::time_point limit = Clock::now() + 20s;
    Await("memory goes back", {&actor_}, [&] {
      RunFor(50ms, {&actor_});
      return Take() == before_ || Clock::now() > limit;
    });
    EXPECT_EQ(Take(), before_);
    // The tables of peers keep a little. A leak of 16 bytes for each of 10,000 would show.
    EXPECT_LT(HeapBytes(), heap_ + 128 * kKiB);
  }

  // A burst of 20 lines, and then one a second.
  void ExpectLimitedLog() const {
    EXPECT_GE(actor_.log_lines, 20);
    EXPECT_LE(actor_.log_lines, 21 + (Clock::now() - start_) / 1s);
  }

 private:
  std::map<std::string, size_t> Take() const {
    return {{"peers", actor_.node.stats().peers},
            {"memory", actor_.node.stats().memory_bytes},
            {"registered", actor_.Metric("neap_memory_registered_bytes")},
            {"pinned", StatusBytes("VmPin:")},
            {"descriptors", OpenDescriptors().size() - PressureDescriptors()},
            {"mappings", CountLinkMappings()}};
  }

  Actor& actor_;
  std::map<std::string, size_t> before_;
  const size_t heap_ = HeapBytes();
  const Clock::time_point start_ = Clock::now();
};

// Each client is a node of its own. They close in order, or die while they are linked.
void Visit(const Place& place, size_t count, bool die) {
  std::list<Actor> clients;
  std::vector<Actor*> all;
  while (all.size() < count) {
    all.push_back(&clients.emplace_back(Role{.greeting = 1}));
    all.back()->Connect(place);
  }
  Await("every client is served", all, [&] {
    return std::ranges::all_of(
        all, [](Actor* one) { return one->ups == 1 && one->latest->Exchanged(1); });
  });
  if (die) raise(SIGKILL);
  for (Actor* client : all) client->node.StartClose(60s);
  Await("every client has closed", all, [&] { return std::ranges::all_of(all, &Actor::closed); });
}

TEST(Crowd, ShortLivedClientsLeaveNothingBehind) {
  const size_t clients = Scale(kClients, 100);
  const size_t per_process = Scale(20, 10);
  const Place place;
  Actor server({.listen = &place, .settings = ShortTimeouts(), .greeting = 1});
  Actor({}).Poll();  // So that the children find their profile loaded.
  Holdings holdings(server);
  std::map<neap_status, size_t> causes;
  const auto count_ended = [&] {
    for (const auto& [peer, connection] : server.connections) {
      if (connection.down) ++causes[connection.cause];
    }
    server.ForgetEnded();
  };
  for (size_t index = 0; index < clients / per_process; ++index) {
    Child process([&] { Visit(place, per_process, /*die=*/index % 2 == 1); });
    Await("the clients have gone", {&server}, [&] { return process.done(); });
    count_ended();
  }
  Await("every connection is down", {&server}, [&] { return server.downs == clients; });
  count_ended();
  EXPECT_EQ(server.ups, clients);
  EXPECT_EQ(causes[NEAP_PEER_CLOSED], clients / 2);
  EXPECT_EQ(causes[NEAP_TIMED_OUT], clients / 2);
  holdings.ExpectBack();
  holdings.ExpectLimitedLog();
}

TEST(Crowd, FailedDialsLeaveNothingBehind) {
  const size_t dials = Scale(10000, 100);
  const Place own;
  const Place absent;
  Actor actor({.listen = &own,
               .settings = {InGuest() ? "timeouts.connect=200ms" : "timeouts.connect=5ms"}});
  Holdings holdings(actor);
  while (actor.downs < dials) {
    const size_t together = Scale(250, 20);
    for (size_t index = 0; index < together; ++index) actor.Connect(absent).flow().wanted = 1;
    actor.Send();
    const size_t downs = actor.downs + together;
    Await("the dials have failed", {&actor}, [&] { return actor.downs == downs; });
    for (auto& [peer, connection] : actor.connections) {
      ASSERT_EQ(connection.cause, NEAP_TIMED_OUT) << connection.details;
      ASSERT_EQ(connection.flow().failed, 1);
    }
    actor.ForgetEnded();
  }
  holdings.ExpectBack();
  holdings.ExpectLimitedLog();
}

// The parameter is the server's limit on descriptors: too few for the sockets, or plenty.
class SilentSockets : public ::testing::TestWithParam<size_t> {};

TEST_P(SilentSockets, DoNotKeepARealClientOut) {
  if (InGuest()) GTEST_SKIP() << "RDMA has no sockets";
  constexpr size_t kSilent = 1000;
  const Place place;
  const Limit limit(RLIMIT_NOFILE, GetParam());
  Actor server({.listen = &place, .greeting = 10});
  Holdings holdings(server);
  const size_t descriptors = OpenDescriptors().size();

  const auto knocked = Share<std::atomic<bool>>();
  Child crowd([&] {
    const Limit enough(RLIMIT_NOFILE, 2 * kSilent);
    std::vector<File> sockets;
    while (sockets.size() < kSilent) sockets.push_back(place.Knock(Cluster::transport()));
    *knocked = true;
    SleepUntilKilled();
  });
  Await("the sockets are open", {&server}, [&] { return knocked->load(); });
  // It stands behind all of them in the backlog.
  Child client([&] { Visit(place, 1, /*die=*/false); });
  Await("the client is served", {&server}, [&] { return client.done() && server.downs == 1; });
  EXPECT_EQ(server.Shortages(), 0);
  EXPECT_NEAR(OpenDescriptors().size() - descriptors, std::min(kSilent, GetParam() / 4), 1);
  crowd.Kill();
  holdings.ExpectBack();
}

INSTANTIATE_TEST_SUITE_P(Descriptors, SilentSockets, ::testing::Values(512, 4096),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace neap::testing
