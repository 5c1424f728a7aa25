// What is special to shared memory, seen through the public API and the kernel's counts.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <random>

#include "transports/shm/rendezvous.h"
#include "transports/shm/test_support.h"

namespace neap::testing {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
namespace shm = transports::shm;
using core::kKiB;
using core::kMiB;
using transports::Descriptor;

constexpr size_t kIdleBytes = 16 * kKiB;
constexpr uid_t kOtherUser = 54321;
constexpr const char* kBoth = "transports=[shm, tcp]";
constexpr const char* kRingGauge = R"(neap_memory_bytes{pool="shm",state="in_use"})";

struct Client {
  Status Send(const std::string& payload, const SendOptions& options = {}) const {
    return port.Send(peer, kService, AsBytes(payload), options);
  }

  TestNode& self;
  Port port;
  Peer peer;
};

class LoweredLimit {
 public:
  LoweredLimit(int resource, rlim_t value) : resource_(resource) {
    getrlimit(resource, &before_);
    const rlimit lowered{value, before_.rlim_max};
    NEAP_ASSERT(setrlimit(resource, &lowered) == 0);
  }
  ~LoweredLimit() { setrlimit(resource_, &before_); }

 private:
  int resource_;
  rlimit before_{};
};

class Shm : public ::testing::Test {
 protected:
  NodeOptions Logging() {
    return {.log = [this](LogLevel, std::string_view line) { log_ += line; }};
  }
  bool Logged(const std::string& text) const { return log_.find(text) != std::string::npos; }

  TestNode& Serve(const std::vector<std::string>& settings = {}, const PortOptions& options = {}) {
    TestNode& server = cluster_.Add(settings, Logging());
    server.address = server.node.Listen().value().front();
    service_ = server.node.Bind(kService, options).value();
    return server;
  }
  // Returns once it has dialled, and before any other node has run.
  Client Dial(const std::string& address, const std::vector<std::string>& settings = {}) {
    TestNode& node = cluster_.Add(settings, Logging());
    Client client{node, node.node.Bind(0).value(), node.node.Connect(address).value()};
    node.Poll();
    return client;
  }
  std::string TransportOf(const Client& client) {
    EXPECT_TRUE(Await(client.self.ups, 1));
    return client.self.node.Info(client.peer)->transport;
  }
  bool Await(const std::vector<Seen>& events, size_t count) {
    return cluster_.RunUntil([&] { return events.size() >= count; });
  }
  void Echo(const Client& client, size_t size) {
    const size_t count = client.self.messages.size();
    ASSERT_TRUE(client.Send(Pattern(size, count), {.header = AsBytes("echo")}).ok());
    ASSERT_TRUE(Await(client.self.messages, count + 1));
    EXPECT_TRUE(client.self.messages.back().payload == Pattern(size, count));
  }

  // Offers `memfd` as a dialler would, and waits for the server to hang up.
  void ExpectRefusal(const TestNode& server, const shm::Setup& offer, const Descriptor& memfd,
                     const std::string& cause) {
    log_.clear();
    const Descriptor socket = shm::Connect(core::Address::Parse(server.address).value()).value();
    ASSERT_TRUE(shm::SendSetup(socket, offer, memfd).ok());
    ASSERT_TRUE(cluster_.RunUntil([&] {
      pollfd closed{socket.get(), POLLRDHUP, 0};
      return poll(&closed, 1, 0) == 1;
    }));
    EXPECT_TRUE(Logged(cause)) << log_;
  }

  std::string log_;
  Cluster cluster_;
  Port service_;
};

TEST_F(Shm, IsChosenOnlyWhereBothEndsListIt) {
  const TestNode& both = Serve({kBoth});
  EXPECT_EQ(TransportOf(Dial(both.address, {kBoth})), "shm");
  EXPECT_EQ(TransportOf(Dial(both.address, {"transports=[tcp, shm]"})), "tcp");
  EXPECT_EQ(TransportOf(Dial(Serve({"transports=[tcp]"}).address, {kBoth})), "tcp");
  EXPECT_EQ(TransportOf(Dial(Serve({"transports=[tcp, shm]"}).address)), "shm");
}

// With shm alone no socket listens on the network, and none is dialled.
TEST_F(Shm, AWildcardIsFoundThroughLocalAddressesOnly) {
  const std::string address = Serve({"listen=0.0.0.0:0", "security.allow_anyone=true"}).address;
  const std::string port = address.substr(address.find(':'));
  EXPECT_EQ(TransportOf(Dial("127.0.0.1" + port)), "shm");
  EXPECT_EQ(TransportOf(Dial("127.0.0.9" + port)), "shm");
  const auto foreign = shm::Connect(core::Address::Parse("203.0.113.1" + port).value());
  EXPECT_EQ(core::CodeOf(foreign.status()), NEAP_NO_DEVICE);
  EXPECT_EQ(cluster_.Add({"listen=127.0.0.9" + port}).node.Listen().error().status().code(),
            NEAP_ADDRESS_IN_USE);
}

TEST_F(Shm, AnotherUserIsLeftToTcpUnlessAllowed) {
  const TestNode& strict = Serve({kBoth});
  const TestNode& lenient = Serve({kBoth, "shm.allowed_users=[7, 54321]"});
  // Nodes are opened first, since the other user may be unable to read the plugins.
  std::array<TestNode*, 3> others = {&cluster_.Add({kBoth}), &cluster_.Add({kBoth}),
                                     &cluster_.Add({kBoth})};
  if (seteuid(kOtherUser) != 0) GTEST_SKIP() << "only root can act as another user";
  const Client refused{*others[0], {}, others[0]->node.Connect(strict.address).value()};
  const Client allowed{*others[1], {}, others[1]->node.Connect(lenient.address).value()};
  others[0]->Poll();
  others[1]->Poll();
  const std::string foreign = others[2]->node.Listen().value().front();
  ASSERT_EQ(seteuid(0), 0);

  EXPECT_EQ(TransportOf(refused), "tcp");
  EXPECT_EQ(TransportOf(allowed), "shm");
  EXPECT_TRUE(Logged("add 54321 to shm.allowed_users")) << log_;
  log_.clear();
  EXPECT_EQ(TransportOf(Dial(foreign, {kBoth})), "tcp");
  EXPECT_TRUE(Logged("add 54321 to shm.allowed_users")) << log_;
  EXPECT_EQ(TransportOf(Dial(foreign, {kBoth, "shm.allowed_users=54321"})), "shm");
}

TEST_F(Shm, BadMemoryIsRefusedBeforeItIsMapped) {
  constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
  const auto file = [](size_t size, int seals) {
    Descriptor memfd(memfd_create("neap-link", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    EXPECT_EQ(ftruncate(memfd.get(), size), 0);
    EXPECT_EQ(fcntl(memfd.get(), F_ADD_SEALS, seals), 0);
    return memfd;
  };
  const size_t size = shm::FileSize(kMiB);
  const shm::Setup good{.ring_size = kMiB, .records = {{{0, 64, 128}, {192, 256, 320}}}};
  TestNode& server = Serve();
  ASSERT_GE(server.node.fd(), 0);
  const size_t descriptors = CountDescriptors();

  ExpectRefusal(server, good, Descriptor(), "not a memfd");
  ExpectRefusal(server, good, Descriptor(open("/dev/null", O_RDWR | O_CLOEXEC)), "not a memfd");
  ExpectRefusal(server, good, file(size, F_SEAL_GROW | F_SEAL_SEAL), "sealed size");
  ExpectRefusal(server, good, file(size, kSeals | F_SEAL_WRITE), "not writable");
  ExpectRefusal(server, good, file(size - 4096, kSeals), "size does not match");
  ExpectRefusal(server, {.ring_size = 64, .records = good.records}, file(size, kSeals),
                "ring size");
  for (const uint32_t offset : {0U, 392U, 32768U, ~63U}) {
    shm::Setup offer = good;
    offer.records[1][2] = offset;
    ExpectRefusal(server, offer, file(size, kSeals), "misplaced");
  }
  ExpectRefusal(server, {.magic = 1}, file(size, kSeals), "does not start with");
  ExpectRefusal(server, {.version = 2}, file(size, kSeals),
                "version 2 of the shared-memory layout");

  EXPECT_EQ(CountDescriptors(), descriptors);
  EXPECT_TRUE(LinkFiles().empty());
  EXPECT_EQ(server.node.stats().protocol_errors, 12);

  // The good offer is taken, and descriptors that follow it are not.
  const Descriptor socket = shm::Connect(core::Address::Parse(server.address).value()).value();
  ASSERT_TRUE(shm::SendSetup(socket, good, file(size, kSeals)).ok());
  ASSERT_TRUE(shm::SendSetup(socket, good, file(size, kSeals)).ok());
  ASSERT_TRUE(cluster_.RunUntil(
      [&] { return Metric(server.node, R"(neap_transport_reads_total{transport="shm"})") == 1; }));
  EXPECT_EQ(LinkFiles().size(), 1);
  EXPECT_EQ(CountDescriptors(), descriptors + 2);
}

TEST_F(Shm, AListenerWithAnotherLayoutIsLeftToTcp) {
  const TestNode& server = Serve({"transports=[tcp]"});
  const shm::Binding newer = shm::Bind(core::Address::Parse(server.address).value()).value();
  ASSERT_EQ(listen(newer.socket.get(), 1), 0);
  const Client client = Dial(server.address, {kBoth});
  const Descriptor socket(accept4(newer.socket.get(), nullptr, nullptr, SOCK_CLOEXEC));
  ASSERT_TRUE(shm::SendSetup(socket, {.version = 2}, Descriptor()).ok());
  EXPECT_EQ(TransportOf(client), "tcp");
  EXPECT_TRUE(Logged("version 2 of the shared-memory layout, and this node version 1")) << log_;
}

TEST_F(Shm, AKilledPeerIsSeenAtOnceAndLeavesNothing) {
  ServerProcess server;
  TestNode& node = cluster_.Add({"timeouts.link=1h", "timeouts.peer=1h"}, Logging());
  ASSERT_GE(node.node.fd(), 0);
  const size_t descriptors = CountDescriptors();
  const Client client{node, node.node.Bind(0).value(), node.node.Connect(server.address()).value()};
  Echo(client, 2 * kMiB);
  EXPECT_EQ(CountDescriptors(), descriptors + 1);
  ASSERT_TRUE(cluster_.RunUntil([&] { return Metric(node.node, kRingGauge) != 0; }));

  server.Kill();
  ASSERT_TRUE(cluster_.RunUntil([&] { return Logged("closed by the other end"); }));
  ASSERT_TRUE(cluster_.RunUntil([&] { return Metric(node.node, kRingGauge) == 0; }));
  EXPECT_TRUE(LinkFiles().empty());
  EXPECT_EQ(CountDescriptors(), descriptors);
  EXPECT_EQ(Serve({"listen=" + server.address()}).address, server.address());
}

TEST_F(Shm, IdleRingsGoBackEvenIfThePeerIsStopped) {
  const ServerProcess server;
  const Client client = Dial(server.address());
  Echo(client, 4 * kKiB);
  EXPECT_EQ(LinkBytes(), kIdleBytes);
  for (int round = 0; round < 2; ++round) {
    Echo(client, 2 * kMiB);
    Echo(client, 1);  // Its answer shows that the server has let go of the large ring.
    EXPECT_GE(LinkBytes(), kMiB);
    server.Stop();
    ASSERT_TRUE(cluster_.RunUntil([&] {
      return LinkBytes() == kIdleBytes && Metric(client.self.node, kRingGauge) == kIdleBytes;
    }));
    server.Continue();
  }
  Echo(client, 2 * kMiB);
  EXPECT_EQ(client.self.node.stats().reconnects, 0);
  EXPECT_GE(Metric(client.self.node, R"(neap_shrink_released_bytes_total{pool="shm"})"), 2 * kMiB);
}

TEST_F(Shm, ACrowdGetsItsRingsOverSeveralPolls) {
  constexpr size_t kPeers = 12;
  TestNode& server = Serve();
  const Client client = Dial(server.address);
  std::vector<Peer> peers = {client.peer};
  while (peers.size() < kPeers) peers.push_back(client.self.node.Connect(server.address).value());
  ASSERT_TRUE(Await(server.ups, kPeers));
  ASSERT_TRUE(Await(client.self.ups, kPeers));
  const std::string payload = Pattern(2 * kMiB, 0);
  for (const Peer& peer : peers)
    ASSERT_TRUE(client.port.Send(peer, kService, AsBytes(payload)).ok());

  size_t attached = LinkBytes();
  size_t largest_step = 0;
  ASSERT_TRUE(cluster_.RunUntil([&] {
    const size_t before = std::exchange(attached, LinkBytes());
    largest_step = std::max(largest_step, core::Less(attached, before));
    return server.messages.size() == kPeers;
  }));
  EXPECT_GT(largest_step, 0);
  EXPECT_LE(largest_step, 2 * kMiB);
}

TEST_F(Shm, UnreadRecordsOutlastTheReclaimOfTheirRing) {
  TestNode& server = Serve();
  const Client client = Dial(server.address);
  ASSERT_TRUE(client.Send(Pattern(kMiB, 0)).ok());
  ASSERT_TRUE(Await(server.messages, 1));
  ASSERT_TRUE(client.Send(Pattern(40 * kKiB, 1)).ok());
  client.self.node.Flush();
  ASSERT_GE(LinkBytes(), kMiB);
  for (int polls = 0; polls < 600 && LinkBytes() > kIdleBytes + 48 * kKiB; ++polls) {
    client.self.Poll(50ms);  // The server is not polled.
  }
  EXPECT_LE(LinkBytes(), kIdleBytes + 48 * kKiB);
  ASSERT_TRUE(Await(server.messages, 2));
  EXPECT_TRUE(server.messages[1].payload == Pattern(40 * kKiB, 1));
  EXPECT_EQ(server.node.stats().protocol_errors, 0);
}

TEST_F(Shm, TheSmallerRingSizeHoldsAndRecordsMayLieApart) {
  const TestNode& server = Serve({"shm.ring_size=130KiB"});
  const Client client = Dial(server.address, {"allocators.records.cache_line=4KiB"});
  ASSERT_TRUE(client.Send(Pattern(kMiB, 0)).ok());
  ASSERT_TRUE(Await(server.messages, 1));
  EXPECT_TRUE(server.messages[0].payload == Pattern(kMiB, 0));
  EXPECT_EQ(LinkBytes(), (6 * 4 + 12 + 128) * kKiB);
}

TEST_F(Shm, OnlyASleeperIsWokenByASystemCall) {
  // Not in the cluster, which would have them wait on their descriptors.
  TestNode server(Cluster::Open({}).value());
  TestNode self(Cluster::Open({}).value());
  ASSERT_TRUE(server.node.Bind(kService).ok());
  const Client client{self, self.node.Bind(0).value(),
                      self.node.Connect(server.node.Listen().value().front()).value()};
  const auto bells_for = [&](size_t count, Duration timeout) {
    const std::string series = R"(neap_transport_writes_total{transport="shm"})";
    const uint64_t before = Metric(self.node, series);
    for (size_t n = 0; n < count; ++n) {
      server.messages.clear();
      while (server.Poll(timeout) != 0) continue;
      EXPECT_TRUE(client.Send("ping").ok());
      for (int polls = 0; polls < 1'000'000 && server.messages.empty(); ++polls) {
        self.Poll();
        server.Poll();
      }
      EXPECT_EQ(server.messages.size(), 1);
    }
    return Metric(self.node, series) - before;
  };
  bells_for(1, {});
  EXPECT_LT(bells_for(1000, {}), 50);  // A long stall of this thread may look like idleness.
  EXPECT_GT(bells_for(20, 2ms), 10);
}

TEST_F(Shm, ManyFloodersLeaveMostOfTheBudgetToMessages) {
  constexpr size_t kBudget = 32 * kMiB;
  constexpr size_t kPeers = 200;
  constexpr size_t kEach = 50;
  const TestNode& server =
      Serve({"memory.budget=32MiB", "limits.message_size=64KiB"}, {.queue_limit_bytes = kBudget});
  ASSERT_TRUE(service_.Pause().ok());
  const Client client = Dial(server.address, {"memory.budget=1GiB"});
  std::vector<Peer> peers = {client.peer};
  while (peers.size() < kPeers) peers.push_back(client.self.node.Connect(server.address).value());
  for (size_t n = 0; n < kEach; ++n) {
    const std::string payload = Pattern(4 * kKiB, n);
    for (const Peer peer : peers) {
      ASSERT_TRUE(client.port.Send(peer, kService, AsBytes(payload)).ok());
    }
  }
  ASSERT_TRUE(cluster_.RunUntil([&] { return service_.stats().held_bytes > kBudget / 2; }));
  EXPECT_GT(LinkBytes(), kPeers * kIdleBytes);
  EXPECT_LE(LinkBytes(), kPeers * kIdleBytes + kBudget / 8);
  ASSERT_TRUE(cluster_.RunUntil([&] { return service_.stats().congested != 0; }));
  EXPECT_LE(LinkBytes() + service_.stats().held_bytes, server.node.stats().memory_bytes);

  ASSERT_TRUE(service_.Pause(false).ok());
  ASSERT_TRUE(Await(server.messages, kPeers * kEach));
  EXPECT_LE(server.node.stats().memory_peak_bytes, kBudget);
  EXPECT_EQ(server.node.stats().reconnects, 0);
  EXPECT_TRUE(cluster_.RunUntil([&] {
    return Metric(server.node, kRingGauge) == kPeers * kIdleBytes &&
           LinkBytes() == kPeers * kIdleBytes;
  }));
}

TEST_F(Shm, PeersBeyondItsShareOfTheBudgetUseTcp) {
  const TestNode& server = Serve({kBoth, "memory.budget=6MiB", "limits.message_size=64KiB"});
  const Client client = Dial(server.address, {kBoth});
  for (int n = 1; n < 140; ++n) ASSERT_TRUE(client.self.node.Connect(server.address).ok());
  ASSERT_TRUE(Await(client.self.ups, 140));
  EXPECT_EQ(std::ranges::count_if(client.self.ups,
                                  [&](const Seen& up) {
                                    return client.self.node.Info(up.peer)->transport ==
                                           std::string("shm");
                                  }),
            2 * kMiB / kIdleBytes);
}

TEST_F(Shm, BuffersThatAreHandedOverSurviveAMoveToTcp) {
  TestNode& server = Serve({kBoth}, {.shared = true});
  server.keep = true;
  const Client client = Dial(server.address, {kBoth});
  ASSERT_EQ(TransportOf(client), "shm");
  const auto fill = [&](size_t seed) {
    Buffer buffer = client.self.node.AllocateFor(client.peer, kMiB).value();
    std::ranges::copy(AsBytes(Pattern(kMiB, seed)), buffer.bytes().begin());
    return buffer;
  };
  // The first is kept, the second is on its way, the third is queued, and the last is still ours.
  std::array buffers = {fill(0), fill(1), fill(2), fill(3)};
  const auto send = [&](size_t index) {
    return client.port.HandOver(client.peer, kService, buffers.at(index), kMiB).ok();
  };
  ASSERT_TRUE(send(0) && Await(server.messages, 1) && send(1));
  client.self.Poll();
  ASSERT_TRUE(send(2));
  {
    const LoweredLimit no_files(RLIMIT_FSIZE, kMiB);
    ASSERT_TRUE(client.self.node.ResetLink(client.peer).ok());
    ASSERT_TRUE(Await(client.self.moves, 1));
    EXPECT_EQ(TransportOf(client), "tcp");
    ASSERT_TRUE(send(3) && Await(server.messages, 4));
  }
  for (size_t n = 0; n < 4; ++n)
    EXPECT_TRUE(server.kept.at(n)->ToString() == Pattern(kMiB, n)) << n;
}

TEST_F(Shm, AReceiverWithoutDescriptorsGetsCopiesOfWhatIsHandedOver) {
  TestNode& server = Serve({}, {.shared = true});
  const Client client = Dial(server.address);
  ASSERT_EQ(TransportOf(client), "shm");
  for (size_t n = 0; n < 5; ++n) {
    Buffer buffer = client.self.node.AllocateFor(client.peer, kMiB).value();
    std::ranges::copy(AsBytes(Pattern(kMiB, n)), buffer.bytes().begin());
    const LoweredLimit no_descriptors(RLIMIT_NOFILE, 0);
    ASSERT_TRUE(client.port.HandOver(client.peer, kService, buffer, kMiB, {.report = true}).ok());
    // The cluster's own wait needs descriptors.
    for (int polls = 0; polls < 10000 && server.messages.size() == n; ++polls) {
      client.self.Poll();
      server.Poll(1ms);
    }
    EXPECT_TRUE(server.messages.at(n).payload == Pattern(kMiB, n));
  }
  EXPECT_EQ(client.self.node.stats().messages_resent, 0);
}

TEST_F(Shm, AScribblerSpoilsOnlyItsOwnLink) {
  TestNode& server = Serve();
  const Client bystander = Dial(server.address);
  ASSERT_TRUE(Await(server.ups, 1));
  const uint64_t spared = LinkFiles().at(0).inode;
  const Client victim = Dial(server.address);
  std::mt19937_64 random(1);
  constexpr size_t kRounds = 300;
  for (size_t round = 0; round < kRounds; ++round) {
    const Peer peer = victim.self.node.Connect(server.address).value();
    for (int step = 0; step < 12; ++step) {
      static_cast<void>(victim.port.Send(peer, kService, AsBytes(Pattern(1U << random() % 16, 0))));
      victim.self.Poll();
      for (const LinkFile& file : step >= 5 ? LinkFiles() : std::vector<LinkFile>()) {
        for (int count = 0; count < 8 && file.inode != spared; ++count) {
          const size_t at = count == 0 ? random() % (6 * shm::kLine)
                                       : shm::kRecordAreaSize + random() % shm::kSmallRingSize;
          file.bytes[at] = static_cast<std::byte>(random());
        }
      }
      server.Poll();
    }
    static_cast<void>(victim.self.node.Disconnect(peer, {}));
    ASSERT_TRUE(bystander.Send(Pattern(round, round)).ok());
    bystander.self.Poll();
  }
  ASSERT_TRUE(cluster_.RunUntil([&] {
    std::erase_if(server.messages,
                  [&](const Seen& seen) { return seen.peer != server.ups[0].peer; });
    return server.messages.size() == kRounds;
  }));
  for (size_t n = 0; n < kRounds; ++n) EXPECT_EQ(server.messages[n].payload, Pattern(n, n));
  EXPECT_GT(server.node.stats().protocol_errors, 0);
  EXPECT_EQ(bystander.self.node.stats().reconnects, 0);
}

}  // namespace
}  // namespace neap::testing
