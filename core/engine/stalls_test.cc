// How a stall shows: in the log, in the gauges and in a node's report.
#include <gmock/gmock.h>

#include "tests/sim/engine_fixture.h"

namespace neap::core {
namespace {

class StallTest : public EngineTest {
 protected:
  static constexpr size_t kSize = 16 * kKiB;
  static constexpr Duration kPatience = 5 * kSecond;

  static std::vector<std::string> StallLines(const App& app) {
    std::vector<std::string> lines = app.node.log;
    std::erase_if(
        lines, [](const std::string& line) { return line.find("stalled") == std::string::npos; });
    return lines;
  }
  Duration Age(const Counter& since) const {
    return since.get() == 0 ? Duration() : now() - TimeAt(static_cast<int64_t>(since.get()));
  }
  // The first field of that name in the report of the node that `asker` is connected to.
  int64_t Reported(App& asker, const std::string& field) {
    const std::string header = NEAP_INFO_HEADER;
    // The answer needs a port that is not the wedged one.
    uint16_t port = 0;
    if (!asker.engine.Bind(port, {.max_message_size = 64 * kKiB}).ok()) return -1;
    asker.engine.Send(port, asker.peer, NEAP_PING_PORT, {},
                      {.header = header.data(), .header_size = header.size()});
    if (!Await(asker.messages, asker.messages.size() + 1, kSecond)) return -1;
    const std::string& report = asker.messages.back().text;
    const size_t at = report.find('"' + field + "\": ");
    return at == std::string::npos ? -1 : std::stoll(report.substr(at + field.size() + 4));
  }
  // It takes 100 ms, and leaves the client blocked.
  void Wedge() {
    for (int round = 0; round < 100; ++round) {
      client_.Flood(kSize);
      world_.RunFor(kMillisecond);
    }
  }

  const Config config_{.keys = {{"key", "key"}}, .info_keys = {"key"}, .link_timeout = kPatience};
  App& server_ = Add(kServer, config_, {.max_message_size = kSize, .queue_limit_bytes = kMiB});
  App& client_ = AddClient(kClient, config_);
  const Stats& at_server_ = server_.node.stats();
  const Stats& at_client_ = client_.node.stats();
};

TEST_F(StallTest, BothEndsLogOnceWhenItBeginsAndOnceWhenItEnds) {
  using ::testing::ElementsAre;
  using ::testing::MatchesRegex;
  server_.engine.Pause(kPort, true);
  Wedge();
  world_.RunFor(kPatience - 200 * kMillisecond);
  EXPECT_THAT(StallLines(server_), ElementsAre());
  EXPECT_THAT(StallLines(client_), ElementsAre());

  const auto held =
      MatchesRegex("stalled: port 4000, which is paused .* has held 192.0.2.1:2 back .*");
  const auto blocked =
      MatchesRegex("stalled: a send from port 4000 to port 4000 of 192.0.2.1:1 .*");
  for (const Duration wait : {300 * kMillisecond, 55 * kSecond}) {
    world_.RunFor(wait);
    EXPECT_THAT(StallLines(server_), ElementsAre(held));
    EXPECT_THAT(StallLines(client_), ElementsAre(blocked));
  }

  server_.engine.Pause(kPort, false);
  world_.RunFor(kSecond);
  EXPECT_THAT(StallLines(server_),
              ElementsAre(held, "no longer stalled: ports are taking messages again, after 60 s"));
  EXPECT_THAT(StallLines(client_),
              ElementsAre(blocked, "no longer stalled: sends are going out again, after 60 s"));
}

TEST_F(StallTest, TheGaugesAndTheReportsAgreeOnWhoWaitsAndForHowLong) {
  using ::testing::AllOf;
  using ::testing::Ge;
  using ::testing::Le;
  App& asker = AddClient(kClient + 1, config_);
  server_.peer = server_.ups.front().peer;
  server_.keeps = true;
  Wedge();
  world_.RunFor(20 * kSecond);

  const auto twenty_seconds = AllOf(Ge(20'000), Le(20'200));
  EXPECT_THAT(Age(at_server_.held_flow_since) / kMillisecond, twenty_seconds);
  EXPECT_THAT(Age(at_client_.blocked_send_since) / kMillisecond, twenty_seconds);
  EXPECT_EQ(at_server_.blocked_send_since.get(), 0);
  EXPECT_EQ(at_client_.held_flow_since.get(), 0);
  const PortStats& port = at_server_.ports.front();
  EXPECT_EQ(port.number.get(), kPort);
  EXPECT_EQ(port.state.get(), static_cast<uint64_t>(PortState::kFull));
  EXPECT_EQ(port.held_bytes.get(), server_.PortStats().held_bytes);
  EXPECT_EQ(port.limit_bytes.get(), kMiB);
  EXPECT_THAT(Reported(asker, "oldest_held_flow_ms"), twenty_seconds);
  EXPECT_THAT(Reported(asker, "held_ms"), twenty_seconds);
  EXPECT_EQ(Reported(asker, "waiting_flows"), 1);
  // The port also holds the rest of the page in which the last record lies.
  EXPECT_EQ(RoundUp(Reported(asker, "bytes"), kPageSize), port.held_bytes.get());
  EXPECT_EQ(Reported(asker, "oldest_blocked_send_ms"), 0);
  server_.keeps = false;
  EXPECT_THAT(Reported(server_, "oldest_blocked_send_ms"), twenty_seconds);

  server_.Release(server_.kept.size());
  world_.RunFor(kSecond);
  EXPECT_EQ(at_server_.held_flow_since.get(), 0);
  EXPECT_EQ(at_client_.blocked_send_since.get(), 0);
  EXPECT_EQ(port.state.get(), static_cast<uint64_t>(PortState::kOpen));
  EXPECT_EQ(port.held_bytes.get(), 0);
  EXPECT_EQ(Reported(asker, "oldest_held_flow_ms"), 0);
  EXPECT_EQ(Reported(asker, "waiting_flows"), 0);
}

TEST_F(StallTest, ItEndsWithTheConnection) {
  server_.keeps = true;
  Wedge();
  world_.RunFor(2 * kPatience);
  Partition(true);
  ASSERT_TRUE(Await(server_.downs, 1));
  ASSERT_TRUE(Await(client_.downs, 1));
  world_.RunFor(kSecond);
  EXPECT_EQ(at_server_.held_flow_since.get(), 0);
  EXPECT_EQ(at_client_.blocked_send_since.get(), 0);
  for (const App* app : {&server_, &client_}) {
    EXPECT_THAT(StallLines(*app), ::testing::ElementsAre(::testing::StartsWith("stalled"),
                                                         ::testing::StartsWith("no longer")));
  }
}

TEST_F(StallTest, OverloadWithTurnsIsNone) {
  const std::array clients = {&client_, &AddClient(kClient + 1, config_),
                              &AddClient(kClient + 2, config_)};
  server_.keeps = true;
  int rounds_with_waits = 0;
  for (int round = 0; round < 300; ++round) {
    for (App* client : clients) client->Flood(kSize);
    world_.RunFor(kPatience / 100);
    if (at_server_.held_flow_since.get() != 0) ++rounds_with_waits;
    server_.Release(std::min<size_t>(server_.kept.size(), 16));
  }
  EXPECT_GT(rounds_with_waits, 250);
  EXPECT_GT(at_client_.blocked_by_flow.get(), 100);
  for (const App* app : {&server_, &client_}) EXPECT_THAT(StallLines(*app), ::testing::IsEmpty());
}

}  // namespace
}  // namespace neap::core
