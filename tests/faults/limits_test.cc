// Descriptors and locked memory run out: backpressure and a counter, no spinning, and recovery.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <linux/capability.h>
#include <malloc.h>
#include <sys/syscall.h>

#include <atomic>

#include "tests/faults/actor.h"

namespace neap::testing {
namespace {

// In half a second. A node that spun would be woken some 100,000 times, and it retries every 2 ms.
constexpr uint64_t kMaxWakes = 1500;

// Takes all but `left` of this process's descriptors, for as long as it lives.
class Hog {
 public:
  explicit Hog(size_t left) {
    while (files_.emplace_back(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0)).fd() >= 0) {
    }
    for (size_t count = 0; count <= left; ++count) files_.pop_back();
  }

 private:
  const Limit limit_{RLIMIT_NOFILE, 256};
  std::vector<File> files_;
};

// A server with one connection, whose client makes a second when it is told to.
class ServerOutOfDescriptors : public ::testing::Test {
 protected:
  void SetUp() override {
    Await("the first connection is up", {&server_}, [&] { return server_.ups == 1; });
  }

  void ExpectBackpressure() {
    Flow& flow = server_.latest->flow();
    *go_ = true;
    if (InGuest()) {
      Await("RDMA accepts without a descriptor", {&server_}, [&] { return server_.ups == 2; });
      EXPECT_EQ(server_.Shortages(), 0);
      return;
    }
    Await("the shortage is counted", {&server_}, [&] { return server_.Shortages() != 0; });
    EXPECT_LT(CountWakes(server_), kMaxWakes);
    EXPECT_EQ(server_.ups, 1);
    EXPECT_NE(server_.last_line.find("ulimit -n"), std::string::npos) << server_.last_line;
    flow.wanted = 100;
    Await("the first connection goes on", {&server_}, [&] { return flow.delivered == 100; });
  }

  void ExpectRecovery() {
    Await("the second connection works", {&server_},
          [&] { return server_.ups == 2 && server_.latest->flow().received == 10; });
  }

  const Place place_;
  const std::shared_ptr<std::atomic<bool>> go_ = Share<std::atomic<bool>>();
  Actor server_{{.listen = &place_}};
  Child client_{[this] {
    Actor actor({.settings = {ShortTimeouts().front()}});
    actor.Connect(place_);
    Await("the server is ready", {&actor}, [&] { return go_->load(); });
    actor.Connect(place_).flow().wanted = 10;
    RunUntilKilled(actor);
  }};
};

TEST_F(ServerOutOfDescriptors, TurnsPeersAwayUntilThereAreSome) {
  {
    const Hog hog(0);
    ExpectBackpressure();
  }
  ExpectRecovery();
}

// As when another thread takes the one that the listener had put by.
TEST_F(ServerOutOfDescriptors, DoesNotSpinEvenIfItCannotTurnThemAway) {
  {
    const Limit limit(RLIMIT_NOFILE, 3);
    ExpectBackpressure();
  }
  ExpectRecovery();
}

TEST_F(ServerOutOfDescriptors, TurnsAwayALinkWhoseMemoryItCannotReceive) {
  if (Cluster::transport() != "shm") GTEST_SKIP() << "only shm needs a second descriptor";
  {
    const Hog hog(1);
    ExpectBackpressure();
  }
  ExpectRecovery();
}

// A dial fails at a later step with each descriptor that is left.
TEST(ClientOutOfDescriptors, HoldsItsMessagesUntilThereAreSome) {
  const Place place;
  const Child server([&] {
    Actor actor({.listen = &place});
    RunUntilKilled(actor);
  });
  const std::map<std::string, size_t> needed = {{"tcp", 1}, {"shm", 2}, {"verbs", 3}};
  for (size_t left = 0; left < needed.at(Cluster::transport()); ++left) {
    Actor client({});
    std::optional<Hog> hog(left);
    Connection& connection = client.Connect(place);
    connection.flow().wanted = 10;
    Await("the shortage is counted", {&client}, [&] { return client.Shortages() >= 3; });
    EXPECT_LT(CountWakes(client), kMaxWakes);
    EXPECT_FALSE(connection.up);
    hog.reset();
    Await("the messages arrive", {&client}, [&] { return connection.flow().delivered == 10; });
  }
}

TEST(ClientOutOfDescriptors, NamesTheFixWhenItGivesUp) {
  const Place place;
  Actor client({.settings = {"timeouts.connect=100ms"}});
  const Hog hog(0);
  const Connection& connection = client.Connect(place);
  Await("the dial has failed", {&client}, [&] { return connection.down; });
  EXPECT_NE(connection.details.find("ulimit -n"), std::string::npos) << connection.details;
}

TEST(NodeOutOfDescriptors, FailsToOpenOrListenWithTheFixAndLeavesNothing) {
  const Place place;
  const Role role{.listen = &place, .settings = {"metrics.listen=127.0.0.1:0"}};
  std::optional<Actor> actor(role);  // librdmacm opens the devices once for the whole process.
  actor.reset();
  const std::vector<int> descriptors = OpenDescriptors();
  for (size_t left = 0; !actor; ++left) {
    ASSERT_LT(left, 30);
    EXPECT_EQ(OpenDescriptors(), descriptors);
    try {
      const Hog hog(left);
      actor.emplace(role);
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find("ulimit -n"), std::string::npos) << error.what();
    }
  }
}

// Root is not held to the limit on locked memory.
void GiveUpIpcLock() {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  Require(syscall(SYS_capget, &header, sets.data()) == 0, "capabilities can be read");
  uint32_t& effective = sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective;
  // The guest has done it before the start: new credentials would shut RDMA's descriptors.
  if ((effective & CAP_TO_MASK(CAP_IPC_LOCK)) == 0) return;
  effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
  Require(syscall(SYS_capset, &header, sets.data()) == 0, "a capability can be given up");
}

// From now on every new mapping counts against the limit. The heap is grown first, so that it is
// Neap's pools that meet it.
class LockFutureMemory {
 public:
  LockFutureMemory() {
    mallopt(M_TRIM_THRESHOLD, 64 * kMiB);
    mallopt(M_MMAP_THRESHOLD, 16 * kMiB);
    void* volatile room = std::malloc(8 * kMiB);
    std::free(room);
    GiveUpIpcLock();
    Require(mlockall(MCL_FUTURE) == 0, "memory can be locked");
  }
  ~LockFutureMemory() { munlockall(); }
};

uint64_t GrowFailures(const Actor& actor) {
  return actor.Metric("neap_memory_grow_failures_total");
}

TEST(LockedMemory, AReceiverThatCannotGrowHoldsItsSenderBackUntilItCan) {
  const uint64_t count = Scale(400, 60);  // Of 64 KiB, so well beyond the limit.
  const Place place;
  Actor server({.listen = &place});
  const Child client([&] {
    Actor actor({.window = 8, .sizes = {64 * kKiB}});
    actor.Connect(place).flow().wanted = count;
    RunUntilKilled(actor);
  });
  server.keep = true;
  Await("the client is up", {&server}, [&] { return server.ups == 1; });
  const Flow& flow = server.latest->flow();
  {
    const LockFutureMemory locked;
    const Limit limit(RLIMIT_MEMLOCK, 3 * kMiB);
    Await("the sender is held back", {&server}, [&] { return server.node.stats().refusals != 0; });
    EXPECT_GT(GrowFailures(server), 0);
    EXPECT_LT(CountWakes(server), kMaxWakes);
    EXPECT_LT(flow.received, count);
  }
  Await("every message arrives", {&server}, [&] { return flow.received == count; });
}

TEST(LockedMemory, ASenderThatCannotGrowWouldBlockUntilItCan) {
  const uint64_t count = Scale(400, 40);
  const Place place;
  Child server([&] {
    Actor actor({.listen = &place});
    RunUntilKilled(actor);
  });
  Actor client({.window = kEndless, .sizes = {64 * kKiB}});
  Connection& connection = client.Connect(place);
  Await("the server is up", {&client}, [&] { return connection.up; });
  server.Freeze();
  Flow& flow = connection.flow();
  flow.wanted = count;
  {
    const LockFutureMemory locked;
    const Limit limit(RLIMIT_MEMLOCK, kMiB);
    Await("growth fails", {&client}, [&] { return GrowFailures(client) != 0; });
    EXPECT_LT(CountWakes(client), kMaxWakes);
    EXPECT_LE(flow.sent, kMiB / (64 * kKiB));
  }
  server.Thaw();
  Await("every message arrives", {&client}, [&] { return flow.delivered == count; });
}

TEST(LockedMemory, WithNothingMoreToPinRdmaGoesOnAndLaterGrowsAgain) {
  if (!InGuest()) GTEST_SKIP() << "only RDMA pins memory";
  const Place place;
  Actor server({.listen = &place, .greeting = kEndless, .sizes = {20 * kKiB}});
  const Child client([&] {
    Actor actor({.greeting = kEndless, .sizes = {20 * kKiB}});
    actor.Connect(place);
    RunUntilKilled(actor);
  });
  const size_t idle = StatusBytes("VmPin:");
  {
    const Limit limit(RLIMIT_MEMLOCK, idle);
    Await("traffic goes on", {&server},
          [&] { return server.ups == 1 && server.latest->Exchanged(40); });
    EXPECT_GT(server.Metric("neap_memory_grow_failures_total{pool=\"verbs\"}"), 0);
    EXPECT_LE(StatusBytes("VmPin:"), idle);
    EXPECT_EQ(server.log_lines, 1);
    EXPECT_NE(server.last_line.find("ulimit -l"), std::string::npos) << server.last_line;
  }
  Await("it grows again", {&server}, [&] { return StatusBytes("VmPin:") > idle; });
  EXPECT_EQ(server.node.stats().reconnects, 0);
}

}  // namespace
}  // namespace neap::testing
