// How a server defends a port: pausing one peer, limiting each, and limits from the profile.
#include <algorithm>

#include "tests/conformance/fixture.h"

namespace neap::testing {
namespace {

class Limits : public Conformance {
 protected:
  static constexpr size_t kSize = 8 * kKiB;
  // Far more than the ports here hold, and less than a flow's window.
  static constexpr size_t kBacklog = 300;

  // Also connects a second client.
  void StartBoth(const PortOptions& options, const std::vector<std::string>& settings = {}) {
    Start(settings, {}, options);
    ASSERT_TRUE(Await(server_->ups, 1));
    first_ = server_->ups[0].peer;
    TestNode& other = cluster_.Add();
    other_port_ = other.node.Bind(0).value();
    other_peer_ = other.node.Connect(server_->address).value();
    ASSERT_TRUE(Await(server_->ups, 2));
  }
  void SendBacklog() {
    for (size_t n = 0; n < kBacklog; ++n) Send(Pattern(kSize, n));
  }
  size_t FromFirst() const { return std::ranges::count(server_->messages, first_, &Seen::peer); }
  // Each message takes a round of polls, in which the first client would get on if it could.
  void ExpectTheOtherIsServed() {
    for (size_t n = 1; n <= 20; ++n) {
      const size_t before = server_->messages.size() - FromFirst();
      ASSERT_TRUE(other_port_.Send(other_peer_, kService, AsBytes("other")).ok());
      ASSERT_TRUE(
          cluster_.RunUntil([&] { return server_->messages.size() - FromFirst() > before; }));
    }
  }
  bool HoldsAFlowBack() const {
    return server_->node.metrics_text().find("\nneap_oldest_held_flow_seconds 0\n") ==
           std::string::npos;
  }
  void ExpectInOrder(size_t count) {
    ASSERT_TRUE(cluster_.RunUntil([&] { return FromFirst() >= count; }));
    size_t next = 0;
    for (const Seen& seen : server_->messages) {
      if (seen.peer != first_) continue;
      ASSERT_TRUE(seen.payload == Pattern(kSize, next)) << next;
      ++next;
    }
    EXPECT_EQ(next, count);
  }

  Peer first_{};  // The first client, as the server knows it.
  Port other_port_;
  Peer other_peer_{};
};

TEST_F(Limits, APausedPeerWaitsWhileAnotherGoesOnAndLosesNothing) {
  StartBoth({.max_message_size = kSize, .queue_limit_bytes = 512 * kKiB});
  ASSERT_TRUE(service_.PausePeer(first_).ok());
  SendBacklog();
  ASSERT_TRUE(cluster_.RunUntil([&] { return HoldsAFlowBack(); }));
  ExpectTheOtherIsServed();
  EXPECT_EQ(FromFirst(), 0);

  ASSERT_TRUE(service_.PausePeer(first_, false).ok());
  ExpectInOrder(kBacklog);
}

TEST_F(Limits, APeersPauseEndsWithItsConnection) {
  StartBoth({});
  ASSERT_TRUE(service_.PausePeer(first_).ok());
  Send(Pattern(kSize, 0), {.report = true});
  ASSERT_TRUE(Await(client_->outcomes, 1));
  ASSERT_EQ(client_->outcomes[0].outcome, Outcome::kDelivered);
  ExpectTheOtherIsServed();
  EXPECT_EQ(FromFirst(), 0);

  ASSERT_TRUE(client_->node.Disconnect(peer_, 60s).ok());
  ASSERT_TRUE(Await(server_->downs, 1));
  ExpectInOrder(1);
  EXPECT_FALSE(service_.PausePeer(first_).ok());

  const size_t before = server_->messages.size();
  peer_ = client_->node.Connect(server_->address).value();
  Send("again");
  ASSERT_TRUE(Await(server_->messages, before + 1));
  EXPECT_EQ(server_->messages.back().payload, "again");
}

TEST_F(Limits, AGreedyPeerIsHeldToThePeerLimitWhileAnotherIsServed) {
  constexpr size_t kLimit = 256 * kKiB;
  StartBoth({.max_message_size = kSize, .peer_limit_bytes = kLimit});
  server_->keep = true;
  SendBacklog();
  ASSERT_TRUE(
      cluster_.RunUntil([&] { return FromFirst() * kSize >= kLimit / 2 && HoldsAFlowBack(); }));
  ExpectTheOtherIsServed();
  std::erase_if(server_->kept, [&](const Message& kept) { return kept->peer() != first_; });
  server_->Poll();
  EXPECT_LE(FromFirst() * kSize, kLimit);
  EXPECT_LE(service_.stats().held_bytes, kLimit);

  server_->keep = false;
  server_->kept.clear();
  ExpectInOrder(kBacklog);
}

TEST_F(Limits, AReloadUnwedgesAFullPort) {
  StartBoth({.max_message_size = kSize, .queue_limit_bytes = 512 * kKiB});
  server_->keep = true;
  SendBacklog();
  ASSERT_TRUE(cluster_.RunUntil([&] {
    return HoldsAFlowBack() &&
           Metric(*server_, R"(neap_port_state{port="4000",state="full"})") == 1;
  }));
  EXPECT_LE(FromFirst() * kSize, 512 * kKiB);

  ASSERT_TRUE(server_->node.Reload(Cluster::Load({"ports.4000.queue_limit=64MiB"})).ok());
  ExpectInOrder(kBacklog);
  EXPECT_EQ(server_->kept.size(), kBacklog);

  ASSERT_TRUE(server_->node.Reload(Cluster::Load({})).ok());
  EXPECT_TRUE(cluster_.RunUntil(
      [&] { return Metric(*server_, R"(neap_port_limit_bytes{port="4000"})") == 512 * kKiB; }));
}

TEST_F(Limits, TheProfileOverridesAPortThatIsBoundLater) {
  StartBoth({.max_message_size = kSize, .peer_limit_bytes = 64 * kKiB * kKiB},
            {"ports.4000.peer_limit=256KiB"});
  server_->keep = true;
  SendBacklog();
  ASSERT_TRUE(
      cluster_.RunUntil([&] { return FromFirst() * kSize >= 128 * kKiB && HoldsAFlowBack(); }));
  ExpectTheOtherIsServed();
  EXPECT_LE(FromFirst() * kSize, 256 * kKiB);

  ASSERT_TRUE(server_->node.Reload(Cluster::Load({})).ok());
  ExpectInOrder(kBacklog);
}

}  // namespace
}  // namespace neap::testing
