// A peer that sends faster than a node polls must not keep the others from being heard. The flood
// comes over NEAP_TEST_TRANSPORT, and the other peer over TCP, which is served last in a pass.
#include <gtest/gtest.h>

#include <tuple>

#include "tests/conformance/harness.h"

namespace neap::testing {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

constexpr uint16_t kService = 4000;

// Small messages fill a batch first, and larger ones TCP's receive window. A node that never waits
// also reads its busiest link without asking epoll.
class Turns : public ::testing::TestWithParam<std::tuple<size_t, Duration>> {};
INSTANTIATE_TEST_SUITE_P(, Turns,
                         ::testing::Combine(::testing::Values(64, 3000),
                                            ::testing::Values(Duration(0), Duration(1ms))));

TEST_P(Turns, ANewPeerIsAnsweredDuringAFlood) {
  const std::string payload(std::get<0>(GetParam()), 'f');
  const std::string first = Cluster::transport() == "tcp" ? "" : Cluster::transport() + ", ";
  TestNode server(Cluster::Open({"transports=[" + first + "tcp]"}).value());
  ASSERT_TRUE(server.node.Bind(kService).ok());
  const std::string address = server.node.Listen().value().front();

  TestNode flooder(Cluster::Open({}).value());
  const Port flood = flooder.node.Bind(0).value();
  const Peer target = flooder.node.Connect(address).value();
  // One poll of the server, for which the flooder has written all that it may.
  const auto round = [&] {
    while (flood.Send(target, kService, AsBytes(payload)).ok()) continue;
    for (int poll = 0; poll < 4; ++poll) flooder.Poll();
    server.messages.clear();
    server.Poll(std::get<1>(GetParam()));
  };
  const auto limit = std::chrono::steady_clock::now() + 50s;
  for (int busy_rounds = 0; busy_rounds < 30; busy_rounds += server.messages.empty() ? 0 : 1) {
    ASSERT_LT(std::chrono::steady_clock::now(), limit) << "the flood does not start";
    round();
  }

  TestNode other(Cluster::Open({"transports=[tcp]"}).value());
  const Port port = other.node.Bind(0).value();
  ASSERT_TRUE(port.Send(other.node.Connect(address).value(), NEAP_PING_PORT, Bytes()).ok());
  for (int rounds = 0; rounds < 200 && other.messages.empty(); ++rounds) {
    other.Poll(1ms);
    round();
  }
  EXPECT_EQ(other.messages.size(), 1);
}

}  // namespace
}  // namespace neap::testing
