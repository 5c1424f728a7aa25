// A node's report, asked for through port 0.
#include <gmock/gmock.h>

#include "tests/sim/engine_fixture.h"

namespace neap::core {
namespace {

using ::testing::HasSubstr;

class ReportTest : public EngineTest {
 protected:
  static Config With(const std::string& key) {
    return {.name = R"(a "\ name)", .keys = {{key, key}}};
  }
  std::string Ask(App& asker) {
    const std::string header = NEAP_INFO_HEADER;
    asker.Send({}, {.header = header.data(), .header_size = header.size()}, NEAP_PING_PORT);
    EXPECT_TRUE(Await(asker.messages, asker.messages.size() + 1, kSecond));
    return asker.messages.empty() ? "no answer" : asker.messages.back().text;
  }

  App& server_ = Add(kServer, {.keys = {{"client", "client"}, {"admin", "admin"}},
                               .info_keys = {"admin"},
                               .budget = 8 * kMiB,
                               .max_message_size = kMiB});
};

TEST_F(ReportTest, OnlyAListedKeyMayAsk) {
  EXPECT_EQ(Ask(AddClient(kClient, With("client"))), "");
  EXPECT_THAT(Ask(AddClient(kClient + 1, With("admin"))), HasSubstr(R"("peer_count": 2)"));
}

TEST_F(ReportTest, APortsLimitIsNeverAboveTheBudget) {
  server_.Bind(kPort + 1, {.max_message_size = kKiB, .queue_limit_bytes = UINT64_MAX});
  EXPECT_THAT(Ask(AddClient(kClient, With("admin"))), HasSubstr(R"("limit_bytes": 8388608})"));
}

TEST_F(ReportTest, ItNumbersThePeersAndMarksTheAsker) {
  App& first = AddClient(kClient, With("admin"));
  AddClient(kClient + 1, With("admin"));
  const std::string report = Ask(first);
  for (const size_t index : {0, 1}) {
    EXPECT_THAT(report, HasSubstr(R"("peer": )" + std::to_string(server_.ups.at(index).peer) +
                                  R"(, "pid": 0, "asker": )" + (index == 0 ? "true" : "false")));
  }
}

TEST_F(ReportTest, ItSaysWhoBlocksWhomEvenWithTheBudgetUsedUp) {
  App& admin = AddClient(kClient + 1, With("admin"));
  App& client = AddClient(kClient, With("client"));
  server_.peer = server_.ups.back().peer;
  server_.engine.Pause(kPort, true);
  client.engine.Pause(kPort, true);
  for (int round = 0; round < 200; ++round) {
    client.Flood(10 * kKiB);
    for (const uint16_t port : {kPort, uint16_t{1}, uint16_t{2}}) server_.Flood(50 * kKiB, port);
    world_.RunFor(kMillisecond);
  }
  world_.network.SetPartition(kClient, kServer, true);
  for (uint16_t port = 3; port < 200; ++port) server_.Flood(kKiB, port);
  ASSERT_EQ(server_.Send("one more", {}, 200), NEAP_BUDGET_FULL);

  const std::string report = Ask(admin);
  EXPECT_THAT(report, HasSubstr(R"({"port": 4000, "state": "paused", "held_bytes": )" +
                                std::to_string(server_.PortStats().held_bytes)));
  EXPECT_THAT(report, HasSubstr(R"("peers": [{"address": "192.0.2.1:2", "name": "a \"\\ name")"));
  EXPECT_THAT(report,
              ::testing::ContainsRegex(
                  R"re("in", "port": 4000, "urgent": false, "state": "(paused|refused)")re"));
  EXPECT_LT(report.size(), 4 * kKiB);
}

}  // namespace
}  // namespace neap::core
