// What a node makes of frames that no Neap would send.
#include "tests/sim/engine_fixture.h"

namespace neap::core {
namespace {

TEST_F(RawPeerTest, ABadFrameClosesItsOwnLinkAndIsCounted) {
  constexpr FrameHeader kPacked{.type = FrameType::kPacked, .port = kPort, .count = 1};
  const auto with = [&](auto change) {
    FrameHeader header = kPacked;
    change(header);
    return header;
  };
  const std::string good = Record({1, 0, 4}, 4);
  const std::vector<std::pair<FrameHeader, std::string>> cases = {
      {{.type = FrameType{99}}, ""},
      {{.type = FrameType::kHello, .sequence = kMagic}, ""},
      {{.type = FrameType::kProbe}, "payload"},
      {{.type = FrameType::kProof, .sequence = kMagic}, ""},
      {{.type = FrameType::kAsk}, ""},
      {{.type = FrameType::kAsk, .sequence = kMaxTransfers, .size = 1}, ""},
      {{.type = FrameType::kAsk, .size = NEAP_MAX_TRANSFER + 1}, ""},
      {{.type = FrameType::kAsk, .size = 1}, std::string(kMaxTransferPayload + 1, 'a')},
      {{.type = FrameType::kFinish}, "payload"},
      {{.type = FrameType::kStatus, .port = kPort, .sequence = 1}, ""},
      {{.type = FrameType::kBegin, .port = kPort, .size = 1}, ""},
      {{.type = FrameType::kBegin, .port = kPort, .size = kMiB}, std::string(257, 'h')},
      {{.type = FrameType::kFragment, .port = kPort, .length = 2 * kMiB}, ""},
      {with([](auto& h) { h.length = UINT32_MAX; }), ""},
      {with([](auto& h) { h.payload_crc = 1; }), good},
      {with([](auto& h) { h.count = kMaxPackedCount + 1; }), good},
      {with([](auto& h) { h.count = 0; }), good},
      {with([](auto& h) { h.flags = kHasAck; }), good},
      {kPacked, Record({1, 0, 5}, 4)},
      {kPacked, Record({1, 0, UINT32_MAX}, 4)},
      {kPacked, Record({1, NEAP_MAX_HEADER + 1, 0}, NEAP_MAX_HEADER + 1)},
      {kPacked, "short"},
  };
  App& client = AddClient();
  uint64_t errors = 0;
  for (const auto& [header, payload] : cases) {
    SCOPED_TRACE(errors);
    Join();
    ASSERT_FALSE(hung_up());
    Write(header, payload);
    EXPECT_TRUE(hung_up());
    EXPECT_EQ(server_.node.stats().protocol_errors.get(), ++errors);
  }
  EXPECT_TRUE(server_.messages.empty());
  client.Send("unharmed");
  EXPECT_TRUE(Await(server_.messages, 1, kMillisecond));
  EXPECT_EQ(client.node.stats().reconnects.get(), 0);
}

TEST_F(RawPeerTest, MoreFlowsThanAgreedCloseTheLink) {
  Join();
  for (const uint16_t port : {1, 2, 3}) {
    EXPECT_FALSE(hung_up());
    Write({.type = FrameType::kSkip, .port = port, .count = 1});
  }
  EXPECT_TRUE(hung_up());
}

TEST_F(RawPeerTest, AFragmentOfTheWrongLengthIsNeverDelivered) {
  Join();
  Write({.type = FrameType::kBegin, .port = kPort, .size = 5000});
  Write({.type = FrameType::kFragment, .port = kPort}, std::string(4000, 'a'));
  Write({.type = FrameType::kFragment, .port = kPort, .size = 4096}, std::string(904, 'b'));
  Write({.type = FrameType::kFragment, .port = kPort, .size = 4000}, std::string(1001, 'c'));
  EXPECT_TRUE(server_.messages.empty());
  Write({.type = FrameType::kFragment, .port = kPort, .size = 4000}, std::string(1000, 'd'));
  EXPECT_EQ(server_.messages.at(0).text, std::string(4000, 'a') + std::string(1000, 'd'));
}

TEST_F(RawPeerTest, AMessageThatIsNeverFinishedGivesItsMemoryUp) {
  Join();
  Write({.type = FrameType::kBegin, .port = kPort, .size = 16 * kMiB});
  EXPECT_GE(server_.PortStats().held_bytes, 16 * kMiB);
  world_.RunFor(Config().peer_timeout);
  EXPECT_EQ(server_.PortStats().held_bytes, 0);
}

TEST_F(RawPeerTest, AMessageThatOnlyTricklesMakesWayForOthers) {
  server_.Bind(kPort + 1, {.max_message_size = kMiB, .queue_limit_bytes = 1});
  Join();
  Write({.type = FrameType::kBegin, .port = kPort + 1, .size = kMiB});
  uint32_t offset = 0;
  const auto trickle = [&](int seconds) {
    for (; seconds != 0; --seconds) {
      Write({.type = FrameType::kFragment, .port = kPort + 1, .size = offset++}, "t");
      world_.RunFor(kSecond);
    }
  };
  trickle(60);
  EXPECT_GE(server_.PortStats(kPort + 1).held_bytes, kMiB) << "it is in nobody's way";

  AddClient().Send(std::string(kMiB, 'm'), {}, kPort + 1);
  trickle(16);
  EXPECT_EQ(server_.messages.size(), 1);
}

TEST_F(RawPeerTest, ASenderThatIgnoresThePauseIsRefused) {
  server_.Bind(kPort + 1, {.max_message_size = kKiB, .queue_limit_bytes = 256 * kKiB});
  server_.engine.Pause(kPort + 1, true);
  Join();
  for (uint64_t n = 0; n < 1000; ++n) {
    Write({.type = FrameType::kPacked, .port = kPort + 1, .sequence = n, .count = 1},
          Record({1, 0, 1000}, 1000));
  }
  EXPECT_EQ(server_.node.stats().pauses.get(), 1);
  EXPECT_EQ(server_.node.stats().refusals.get(), 1);
  EXPECT_LE(server_.PortStats(kPort + 1).held_bytes, 256 * kKiB);
}

TEST_F(RawPeerTest, ANewerPeerIsWelcomeIfItAlsoSpeaksOurVersion) {
  Greet({.max_version = 7, .name = "line\nbreak"}, /*a field numbered 100*/ "\xa0\x06\x01");
  Write({.type = FrameType::kSynced});
  neap_peer_info info{};
  server_.engine.GetPeerInfo(server_.ups.at(0).peer, info);
  EXPECT_STREQ(info.name, "line?break");

  Greet({.min_version = 2, .max_version = 7});
  const std::optional<Hello> answer =
      DecodeHello(wire_->pipes[1].packets.front().bytes.substr(kFrameHeaderSize));
  ASSERT_TRUE(answer);
  EXPECT_EQ(answer->refusal, Refusal::kIncompatible);
  EXPECT_NE(answer->reason.find("2 to 7, the listener 1 to 1"), std::string::npos);
}

TEST_F(RawPeerTest, ASilentLinkIsClosedInTime) {
  wire_ = world_.network.Connect(kClient, kServer);
  world_.RunFor(Config().link_timeout - kMillisecond);
  EXPECT_FALSE(hung_up());
  world_.RunFor(2 * kMillisecond);
  EXPECT_TRUE(hung_up());
}

TEST_F(RawPeerTest, SilentLinksMakeWayForARealClient) {
  std::vector<std::shared_ptr<sim::Wire>> silent(3000);
  for (auto& wire : silent) wire = world_.network.Connect(kClient + 1, kServer);
  world_.RunFor(kMillisecond);
  const Time start = now();
  AddClient();
  EXPECT_LT(now() - start, 10 * kMillisecond);
  EXPECT_TRUE(silent.front()->pipes[1].closed);
  EXPECT_EQ(server_.node.stats().handshakes_displaced.get(), silent.size() + 1 - 2048);
}

TEST_F(RawPeerTest, LinksThatOutliveABurstOfHandshakesKeepLittleMemory) {
  std::vector<std::shared_ptr<sim::Wire>> burst;
  for (int survivor = 0; survivor < 4; ++survivor) {
    for (int count = 0; count < 100; ++count)
      burst.push_back(world_.network.Connect(kClient + 1, kServer));
    Join();
  }
  for (const auto& wire : burst) world_.network.Shut(wire->pipes[0]);
  world_.RunFor(3 * kSecond);
  EXPECT_EQ(server_.node.stats().peers.get(), 4);
  EXPECT_LE(server_.node.mapper->mapped, 192 * kKiB);
}

TEST_F(RawPeerTest, TheLogIsRateLimited) {
  const auto offend = [&] {
    wire_ = world_.network.Connect(kClient, kServer);
    Write({.type = FrameType::kProbe});
  };
  for (int n = 0; n < 200; ++n) offend();
  EXPECT_EQ(server_.node.stats().protocol_errors.get(), 200);
  const size_t lines = server_.node.log.size();
  ASSERT_GE(lines, 20);
  EXPECT_LT(lines, 25);

  world_.RunFor(kSecond);
  offend();
  const std::string& last = server_.node.log.back();
  EXPECT_TRUE(last.ends_with("(" + std::to_string(200 - lines) + " earlier lines suppressed)"))
      << last;
}

TEST(Wire, TheChecksumIsCrc32c) {
  Crc crc;
  crc.Add("12345", 5);
  crc.Add("6789", 4);
  EXPECT_EQ(crc.value(), 0xe3069283);
}

}  // namespace
}  // namespace neap::core
