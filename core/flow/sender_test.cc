// Retired flows, and cancelling by tag.
#include "tests/sim/engine_fixture.h"

namespace neap::core {
namespace {

TEST_F(EngineTest, AFlowThatIsMadeAgainLosesAndRepeatsNothingWhileLinksBreak) {
  App& server = Add(kServer, {.max_flows = 2});
  for (uint16_t port = kPort + 1; port < kPort + 5; ++port) server.Bind(port);
  App& client = AddClient();
  world_.network.conditions.cut_every = 500;
  for (size_t number = 0; number < 500; ++number) {
    const uint16_t port = kPort + number * number % 5;
    ASSERT_EQ(client.Send(std::to_string(number), {.flags = NEAP_SEND_REPORT}, port), NEAP_OK);
    ASSERT_TRUE(Await(client.outcomes, number + 1));
    ASSERT_EQ(server.messages.size(), number + 1);
    ASSERT_EQ(server.messages.back().text, std::to_string(number));
  }
  EXPECT_GT(client.node.stats().reconnects.get(), 50);
}

TEST_F(EngineTest, ABurstOfNewFlowsWaitsForIdleOnesToBeRetired) {
  App& server = Add(kServer, {.max_flows = 16});
  App& client = AddClient();
  for (uint16_t port = 1; port <= 160; ++port) {
    server.Bind(port, {.max_message_size = kKiB});
    ASSERT_EQ(client.Send("burst", {.flags = NEAP_SEND_REPORT}, port), NEAP_OK) << port;
    if (port % 16 != 0) continue;
    EXPECT_EQ(client.Send("one more at once"), NEAP_TOO_MANY_FLOWS);
    ASSERT_TRUE(Await(client.outcomes, port));
  }
  EXPECT_EQ(server.messages.size(), 160);
  EXPECT_EQ(server.node.stats().protocol_errors.get(), 0);
}

TEST_F(EngineTest, FreePortsAreUsedAgainForAPeerThatCannotRetireFlows) {
  App& server = Add(kServer, {.offers_credit = false});
  App& client = AddClient();
  server.peer = server.ups.at(0).peer;
  for (size_t request = 1; request <= 600; ++request) {
    uint16_t port = 0;
    ASSERT_TRUE(client.engine.Bind(port, {.max_message_size = kKiB}).ok());
    ASSERT_EQ(server.Send("answer", {}, port), NEAP_OK) << request;
    ASSERT_TRUE(Await(client.messages, request));
    client.engine.Unbind(port);
  }
}

TEST_F(EngineTest, CancellingInALongQueueFindsExactlyItsTag) {
  App& server = Add(kServer);
  App& client = AddClient();
  uint64_t next = 0;
  const auto send = [&](int count) {
    for (; count != 0; --count, ++next)
      ASSERT_EQ(client.Send(std::to_string(next), {.tag = next / 2}), NEAP_OK);
  };
  send(1000);
  EXPECT_EQ(client.engine.Cancel(kPort + 1, client.peer, 7), NEAP_NOT_FOUND);
  EXPECT_EQ(client.engine.Cancel(kPort, client.peer, 7), NEAP_OK);
  EXPECT_EQ(client.engine.Cancel(kPort, client.peer, 7), NEAP_NOT_FOUND);
  send(100);  // These join the index that exists.
  EXPECT_EQ(client.engine.Cancel(kPort, client.peer, 520), NEAP_OK);
  ASSERT_TRUE(
      world_.RunUntil([&] { return client.node.stats().messages_acknowledged.get() > 10; }));
  EXPECT_EQ(client.engine.Cancel(kPort, client.peer, 1), NEAP_NOT_FOUND) << "it is delivered";
  send(3000);  // These outgrow it.
  EXPECT_EQ(client.engine.Cancel(kPort, client.peer, 2000), NEAP_OK);

  world_.RunFor(kSecond);
  EXPECT_EQ(server.messages.size(), next - 6);
  EXPECT_EQ(std::ranges::count(client.outcomes, NEAP_FAILED, &Seen::outcome), 6);
  EXPECT_EQ(client.node.memory().send_account().used, 0);
}

}  // namespace
}  // namespace neap::core
