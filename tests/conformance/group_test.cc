// Several nodes behind one address.
#include <array>

#include "tests/conformance/fixture.h"

namespace neap::testing {
namespace {

class OneAddress : public ::testing::Test {
 protected:
  OneAddress() {
    for (TestNode*& server : servers_) {
      server = &cluster_.Add({}, {.group = &group_});
      server->node.Bind(kService).value();
      address_ = server->node.Listen().value().front();
    }
  }

  size_t Received() const {
    size_t sum = 0;
    for (const TestNode* server : servers_) sum += server->messages.size();
    return sum;
  }
  void SendOnEach(const std::vector<Peer>& peers) {
    const size_t goal = Received() + peers.size();
    for (size_t index = 0; index < peers.size(); ++index)
      ASSERT_TRUE(port_.Send(peers[index], kService, AsBytes(std::to_string(index))).ok());
    ASSERT_TRUE(cluster_.RunUntil([&] { return Received() == goal; }));
  }
  std::vector<Peer> Connect(size_t count) {
    std::vector<Peer> peers;
    while (peers.size() < count) peers.push_back(client_.node.Connect(address_).value());
    return peers;
  }

  const Group group_ = Group::Open(Cluster::Load({})).value();
  Cluster cluster_;
  std::array<TestNode*, 3> servers_{};
  std::string address_;
  TestNode& client_ = cluster_.Add();
  const Port port_ = client_.node.Bind(0).value();
};

TEST_F(OneAddress, PeersAreSpreadAndResumeOnTheirOwnNodes) {
  const std::vector<Peer> peers = Connect(6);
  SendOnEach(peers);
  for (size_t round = 0; round < 3; ++round) {
    // Not all, or taking turns would bring each to its own node by chance.
    for (size_t index = round; index < round + 2; ++index)
      ASSERT_TRUE(client_.node.ResetLink(peers[index]).ok());
    SendOnEach(peers);
  }
  EXPECT_EQ(client_.node.stats().reconnects, 6);
  EXPECT_TRUE(client_.downs.empty());
  for (const TestNode* server : servers_) {
    EXPECT_EQ(server->ups.size(), 2);
    EXPECT_EQ(server->messages.size(), 8);
    EXPECT_EQ(Metric(*server, R"(neap_handshake_failures_total{reason="misdirected"})"), 0);
  }
}

TEST_F(OneAddress, TheOthersCarryOnWithoutANodeThatHasGone) {
  const std::vector<Peer> peers = Connect(3);
  SendOnEach(peers);
  const Peer lost = peers.at(std::stoul(servers_[0]->messages[0].payload));
  cluster_.Destroy(*servers_[0]);
  servers_[0] = &cluster_.Add();
  ASSERT_TRUE(cluster_.RunUntil([&] { return !client_.downs.empty(); }));
  EXPECT_EQ(client_.downs[0].peer, lost);

  servers_[1]->node.StartClose(60s);
  SendOnEach(Connect(4));
  EXPECT_EQ(servers_[2]->ups.size(), 5);
}

}  // namespace
}  // namespace neap::testing
