// Nodes that run on threads of their own, used from several others.
#include <gtest/gtest.h>

#include <filesystem>
#include <map>
#include <thread>

#include "tests/conformance/harness.h"

namespace neap::testing {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

constexpr uint16_t kServerPort = 4000;
constexpr Duration kPatience = 90s;

size_t CountThreads() {
  const std::filesystem::directory_iterator entries("/proc/self/task");
  return std::distance(begin(entries), end(entries));
}

class Threaded : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(server_.StartThread(kServerPort).ok());
    ASSERT_TRUE(client_.StartThread().ok());
    peer_ = client_.Connect(server_.Listen().value().front()).value();
    ASSERT_EQ(service_.Receive(kPatience).value()->type(), EventType::kPeerUp);
  }
  static neap_status Why(const Result<Message>& result) { return result.error().status().code(); }

  const std::vector<std::string> small_ = {"memory.budget=8MiB", "limits.message_size=256KiB"};
  Node server_ = Cluster::Open(small_).value();
  Node client_ = Cluster::Open(small_).value();
  Port service_ = server_.Bind(kServerPort).value();
  Port port_ = client_.Bind(0).value();
  Peer peer_{};
};

TEST_F(Threaded, ManyThreadsSendAndEachKeepsItsOrder) {
  constexpr int kThreads = 4;
  constexpr int kEach = 500;  // Together far more than the budgets, so they have to wait.
  std::vector<std::jthread> senders;
  senders.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    senders.emplace_back([&, thread] {
      for (int n = 0; n < kEach; ++n) {
        const std::string header = std::to_string(thread);
        ASSERT_TRUE(port_
                        .Send(peer_, kServerPort, AsBytes(Pattern(n % 2 == 0 ? 40000 : 10, n)),
                              {.header = AsBytes(header), .wait = true})
                        .ok());
      }
    });
  }
  std::map<std::string_view, int> next = {{"0", 0}, {"1", 0}, {"2", 0}, {"3", 0}};
  for (int count = 0; count < kThreads * kEach; ++count) {
    const Message message = service_.Receive(kPatience).value();
    const int n = next.at(message->details())++;
    ASSERT_TRUE(message->ToString() == Pattern(n % 2 == 0 ? 40000 : 10, n));
  }
  EXPECT_LE(server_.stats().memory_peak_bytes, 8 << 20);
}

// After a few round trips the threads that receive poll for themselves.
class Conversing : public Threaded {
 protected:
  // Returns the client's handle at the server, whose thread has just answered its last request.
  Peer Converse() {
    constexpr int kRounds = 20;
    Peer client{};
    const std::jthread answerer([&] {
      for (int round = 0; round < kRounds; ++round) {
        const Message request = service_.Receive(kPatience).value();
        client = request->peer();
        EXPECT_TRUE(service_.Send(client, port_.number(), AsBytes(request->ToString())).ok());
      }
    });
    for (int round = 0; round < kRounds; ++round) {
      EXPECT_TRUE(port_.Send(peer_, kServerPort, AsBytes(Pattern(64, round))).ok());
      EXPECT_EQ(port_.Receive(kPatience).value()->ToString(), Pattern(64, round));
    }
    return client;
  }
};

TEST_F(Conversing, BothNodesGoOnWhenNobodyReceivesAnyMore) {
  for (int sends = 1; sends <= 3; ++sends) {
    Converse();
    const uint64_t before = server_.stats().messages_received;
    for (int n = 0; n < sends; ++n)
      ASSERT_TRUE(port_.Send(peer_, kServerPort, AsBytes("more")).ok());
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (client_.stats().messages_acknowledged != before + sends) {
      ASSERT_LT(std::chrono::steady_clock::now(), deadline);
      std::this_thread::yield();
    }
    for (int n = 0; n < sends; ++n) EXPECT_EQ(service_.Receive({}).value()->ToString(), "more");
  }
}

TEST_F(Conversing, AThreadThatWaitsOnAnotherPortIsServedAndStopped) {
  for (int round = 0; round < 20; ++round) {
    const Port other = client_.Bind(0).value();
    const Peer client = Converse();
    const std::jthread waiter([&] {
      EXPECT_EQ(other.Receive(kPatience).value()->ToString(), "aside");
      EXPECT_TRUE(other.Send(peer_, kServerPort, AsBytes("seen")).ok());
      EXPECT_EQ(Why(other.Receive(kForever)), NEAP_NOT_BOUND);
    });
    EXPECT_EQ(Why(port_.Receive(round % 3 * 1ms)), NEAP_NO_EVENT);
    EXPECT_TRUE(service_.Send(client, other.number(), AsBytes("aside")).ok());
    EXPECT_EQ(service_.Receive(kPatience).value()->ToString(), "seen");
    EXPECT_TRUE(other.Unbind().ok());
  }
}

TEST_F(Conversing, AThreadThatPollsForItselfHearsOfTheEnd) {
  Converse();
  const std::jthread closer([&] { client_.Close(kPatience); });
  EXPECT_EQ(Why(port_.Receive(kForever)), NEAP_CLOSED);
}

TEST_F(Threaded, OutcomesComeOnTheirPortAndPeersOnTheChosenOne) {
  ASSERT_TRUE(port_.Send(peer_, kServerPort + 1, AsBytes("lost"), {.tag = 5}).ok());
  const Message outcome = port_.Receive(kPatience).value();
  EXPECT_EQ(outcome->tag(), 5);
  EXPECT_EQ(outcome->cause().code(), NEAP_NO_SUCH_PORT);

  ASSERT_TRUE(port_.Send(peer_, kServerPort, AsBytes("last")).ok());
  client_.Close(kPatience);
  EXPECT_EQ(service_.Receive(kPatience).value()->ToString(), "last");
  const Message down = service_.Receive(kPatience).value();
  EXPECT_EQ(down->type(), EventType::kPeerDown);
  EXPECT_NE(down->details().find("goodbye"), std::string::npos);
  EXPECT_EQ(Why(port_.Receive(kForever)), NEAP_CLOSED);
}

TEST_F(Threaded, UnreadEventsAboutPeersKeepNewOnesOutUntilTheyAreRead) {
  Cluster cluster;
  TestNode& crowd = cluster.Add();
  Node server = Cluster::Open(small_).value();
  const Port peers = server.Bind(kServerPort).value();
  const std::string address = server.Listen().value().front();
  ASSERT_TRUE(server.StartThread(kServerPort).ok());
  const auto refused = [&] {
    return server.metrics_text().find(R"(neap_handshake_failures_total{reason="memory"} 0)") ==
           std::string::npos;
  };
  ASSERT_FALSE(refused());

  // Each visit leaves two events, which together cost over 256 bytes.
  constexpr size_t kMostVisits = (8 << 20) / 16 / 256;
  size_t visits = 0;
  for (; visits <= kMostVisits; ++visits) {
    const Peer peer = crowd.node.Connect(address).value();
    int polls = 0;
    ASSERT_TRUE(
        cluster.RunUntil([&] { return crowd.ups.size() > visits || (++polls > 8 && refused()); }));
    if (crowd.ups.size() == visits) break;
    ASSERT_TRUE(crowd.node.Disconnect(peer, kPatience).ok());
    ASSERT_TRUE(cluster.RunUntil([&] { return crowd.downs.size() > visits; }));
  }
  ASSERT_LE(visits, kMostVisits);
  EXPECT_GT(visits, kMostVisits / 4);

  // No event was lost, and the one who was refused has kept dialling.
  for (size_t events = 0; events < 2 * visits; ++events) ASSERT_TRUE(peers.Receive(kPatience).ok());
  ASSERT_TRUE(cluster.RunUntil([&] { return crowd.ups.size() > visits; }));
  crowd.node.Flush();
  EXPECT_EQ(peers.Receive(kPatience).value()->type(), EventType::kPeerUp);
}

TEST_F(Threaded, AReceiveEndsAtItsTimeoutAnUnbindOrTheClose) {
  EXPECT_EQ(Why(port_.Receive(0ms)), NEAP_NO_EVENT);
  EXPECT_EQ(Why(port_.Receive(1ms)), NEAP_NO_EVENT);
  const Port other = client_.Bind(0).value();
  const std::jthread unbound([&] { EXPECT_EQ(Why(other.Receive(kForever)), NEAP_NOT_BOUND); });
  const std::jthread closed([&] { EXPECT_EQ(Why(port_.Receive(kForever)), NEAP_CLOSED); });
  EXPECT_TRUE(other.Unbind().ok());
  client_.StartClose(kPatience);
}

TEST_F(Threaded, AnUnreadPortStopsASendUntilItsDeadlineOrTheEndOfThePeer) {
  const std::string payload(200000, 'p');
  const auto send = [&](Duration patience) {
    return port_.Send(peer_, kServerPort, AsBytes(payload),
                      {.wait = true, .deadline = std::chrono::steady_clock::now() + patience});
  };
  Status status;
  while (status.ok() || service_.stats().congested == 0) status = send(20ms);
  EXPECT_TRUE(status.would_block());
  EXPECT_LE(service_.stats().held_bytes, 2 << 20);

  const std::jthread sender([&] {
    Status last;
    while (last.ok()) last = send(kPatience);
    EXPECT_FALSE(last.would_block());
  });
  EXPECT_TRUE(client_.Disconnect(peer_, 0s).ok());
}

TEST_F(Threaded, EachWayToRunRefusesTheOthersCalls) {
  EXPECT_EQ(client_.Poll(0s).status().code(), NEAP_WRONG_MODE);
  EXPECT_EQ(client_.fd(), -1);
  EXPECT_EQ(client_.StartThread().code(), NEAP_WRONG_MODE);

  Node polled = Cluster::Open({}).value();
  const Port port = polled.Bind(0).value();
  EXPECT_EQ(Why(port.Receive(0s)), NEAP_WRONG_MODE);
  EXPECT_EQ(port.Send(peer_, kServerPort, Bytes(), {.wait = true}).code(), NEAP_WRONG_MODE);
  EXPECT_EQ(polled.StartThread(kServerPort).code(), NEAP_NOT_BOUND);
}

TEST_F(Threaded, DestroyingANodeEndsItsThreadAndSparesWhatWasReceived) {
  ASSERT_TRUE(port_.Send(peer_, kServerPort, AsBytes("kept")).ok());
  ASSERT_TRUE(port_.Send(peer_, kServerPort, AsBytes("unread")).ok());
  const Message message = service_.Receive(kPatience).value();
  const size_t threads = CountThreads();
  server_ = Cluster::Open({}).value();
  while (CountThreads() != threads - 1) std::this_thread::yield();  // Its entry outlasts the join.
  EXPECT_EQ(message->ToString(), "kept");
}

}  // namespace
}  // namespace neap::testing
