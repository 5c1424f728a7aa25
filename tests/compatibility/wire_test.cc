// Peers of other releases and with other settings.
//
// The files in testdata/ stand for nodes that are deployed. Today's node takes one end of each, and
// is judged by its events, so it is free to send other bytes than were recorded for that end.
#include <openssl/ssl.h>

#include "absl/strings/escaping.h"
#include "core/wire/proof.h"
#include "core/wire/seal.h"
#include "core/wire/tls_context.h"
#include "tests/compatibility/recording.h"
#include "tests/sim/engine_fixture.h"
#include "tests/sim/played_link.h"

namespace neap::core {
namespace {

using testing::ReadRecording;
using testing::Recorded;

// Runs with and without a key.
class VersionOneTest : public EngineTest, public ::testing::WithParamInterface<bool> {
 protected:
  VersionOneTest() { world_.network.fixed_random = 0x0807060504030201; }

  static bool keyed() { return GetParam(); }
  App& Start(uint16_t host, const std::string& name) {
    Config config{.name = name};
    if (keyed()) config.keys = {key_};
    return apps_.emplace_back(world_, host, sim::NodeOptions{config, kMinFrameSize, pools_},
                              neap_port_options{});
  }

  // What the two applications did.
  void ActAsDialler(App& app, const std::string& scene) {
    if (scene == "hello") {
      app.Connect(kServer);
    } else if (scene == "packed") {
      app.Send("one", {.flags = NEAP_SEND_REPORT, .tag = 1, .header = "head", .header_size = 4});
      app.Send("");
    } else if (scene == "urgent") {
      app.Bind(kPort + 1, {.flags = NEAP_PORT_URGENT});
      const Segment segment{"now", 3};
      app.engine.Send(kPort + 1, app.peer, kPort, {&segment, 1}, {});
    } else if (scene == "fragments") {
      app.Send(large_, {.flags = NEAP_SEND_REPORT, .tag = 2});
    } else if (scene == "rejection") {
      app.Send("nobody's", {.tag = 3}, kPort + 2);
    } else if (scene == "after the skip") {
      app.Send("somebody's", {}, kPort + 2);
    } else if (scene == "write" || scene == "read" || scene == "denial") {
      const Segment segment{local_.data(), local_.size()};
      const uint64_t offset = scene == "write" ? 8 : scene == "read" ? 4 : 9;
      app.engine.Transfer(kPort, app.peer, scene == "write", {cookie_, offset}, {&segment, 1},
                          {.tag = 10 + offset});
    } else if (scene == "goodbye") {
      app.engine.Disconnect(app.peer, kSecond);
    }
  }
  void ActAsListener(App& app, const std::string& scene) {
    if (scene == "reply") {
      app.peer = app.ups.at(0).peer;
      app.Send("two");
    } else if (scene == "after the skip") {
      app.Bind(kPort + 2);
    } else if (scene == "write") {
      app.engine.Expose(app.peer, {exposed_.data(), exposed_.size()},
                        NEAP_EXPOSE_READ | NEAP_EXPOSE_WRITE, cookie_);
    }
  }

  static std::vector<std::string> Summary(App& app) {
    std::vector<std::string> lines;
    lines.reserve(app.messages.size());
    for (const Seen& seen : app.messages) {
      lines.push_back(std::to_string(seen.remote_port) + " to " + std::to_string(seen.port) +
                      ", header " + std::to_string(seen.header_size) + ": " + seen.text);
    }
    return lines;
  }
  static void ExpectWholeConnection(App& app, neap_status end) {
    EXPECT_EQ(app.ups.size(), 1);
    ASSERT_EQ(app.downs.size(), 1);
    EXPECT_EQ(app.downs[0].cause, end) << app.downs[0].text;
    EXPECT_EQ(app.node.stats().protocol_errors.get(), 0);
  }
  static std::string NameOfPeer(App& app) {
    neap_peer_info info{};
    app.engine.GetPeerInfo(app.ups.at(0).peer, info);
    return std::string(info.name) + "/" + info.key;
  }

  static inline const Key key_{"test", "the key of the recordings of version 1"};
  const std::vector<Recorded> recording_ =
      ReadRecording(keyed() ? "wire_v1_keyed.txt" : "wire_v1.txt");
  const std::string large_ = PatternAt(0, 4200);
  std::string exposed_ = "0123456789abcdef";
  std::string local_ = "written!";
  neap_cookie cookie_{};
};

INSTANTIATE_TEST_SUITE_P(Keyed, VersionOneTest, ::testing::Bool());

TEST_P(VersionOneTest, ARecordedDiallerIsUnderstood) {
  App& app = Start(kServer, "listener");
  PlayedLink link(world_.network, world_.network.Connect(kClient, kServer), 0);
  std::string scene;
  for (const Recorded& recorded : recording_) {
    if (scene != recorded.scene) ActAsListener(app, scene = recorded.scene);
    world_.RunFor(kMillisecond);
    if (scene == "reply") {
      EXPECT_EQ(NameOfPeer(app), keyed() ? "dialler/test" : "dialler/");
    }
    if (!recorded.from_dialler) continue;
    // What is in a cookie is the owner's affair.
    Frame frame = Frame::Parse(recorded.bytes);
    frame.payload.replace(0, sizeof cookie_, BytesOf(cookie_));
    link.Write(frame.header.type == FrameType::kAsk ? frame.Sealed() : recorded.bytes);
    world_.RunFor(kMillisecond);
  }
  link.Cut();
  world_.RunFor(kMillisecond);

  ExpectWholeConnection(app, NEAP_PEER_CLOSED);
  EXPECT_EQ(
      Summary(app),
      (std::vector<std::string>{
          "4000 to 4000, header 4: one", "4000 to 4000, header 0: ", "4001 to 4000, header 0: now",
          "4000 to 4000, header 0: " + large_, "4000 to 4002, header 0: somebody's"}));
  EXPECT_EQ(app.node.stats().messages_acknowledged.get(), 1);
  EXPECT_EQ(app.node.stats().cookies_refused.get(), 1);
  EXPECT_EQ(exposed_, "01234567written!");
  std::string read;
  for (const auto& [header, payload] : link.Read()) {
    if (header.type == FrameType::kFragment && (header.flags & kOfRead) != 0) read += payload;
  }
  EXPECT_EQ(read, "4567writ");
}

TEST_P(VersionOneTest, ARecordedListenerIsUnderstood) {
  App& app = Start(kClient, "dialler");
  std::vector<PlayedLink> links;
  world_.network.on_stray = [&](const auto& wire) { links.emplace_back(world_.network, wire, 1); };
  std::string scene;
  for (const Recorded& recorded : recording_) {
    if (scene != recorded.scene) ActAsDialler(app, scene = recorded.scene);
    world_.RunFor(kMillisecond);
    if (scene == "reply") {
      EXPECT_EQ(NameOfPeer(app), keyed() ? "listener/test" : "listener/");
    }
    if (recorded.from_dialler) continue;
    Frame frame = Frame::Parse(recorded.bytes);
    if (keyed() && frame.header.type == FrameType::kHello) {
      // Its proof covers our hello, which may have grown. So it is checked, and then made anew.
      const std::string challenge = Frame::Parse(recording_.at(1).bytes).payload;
      const std::string answer = frame.payload.substr(kProofSize);
      EXPECT_TRUE(Proves(frame.payload.substr(0, kProofSize), key_, Prover::kListener,
                         {Frame::Parse(recording_[0].bytes).payload, challenge, answer}));
      const std::string hello = links.at(0).Read().at(0).payload;
      frame.payload = Prove(key_, Prover::kListener, {hello, challenge, answer}) + answer;
      links.at(0).Write(frame);
    } else {
      links.at(0).Write(recorded.bytes);
    }
    world_.RunFor(kMillisecond);
  }
  // A recording cannot answer the probe that comes before the goodbye, as that release does.
  EXPECT_EQ(links.at(0).Read().back().header.type, FrameType::kProbe);
  links.at(0).Write(Frame{{.type = FrameType::kProbeReply}});
  world_.RunFor(2 * kMillisecond);
  EXPECT_EQ(links.at(0).Read().back().header.type, FrameType::kGoodbye);
  links.at(0).Cut();
  world_.RunFor(kMillisecond);

  ExpectWholeConnection(app, NEAP_CLOSED);
  EXPECT_EQ(Summary(app), std::vector<std::string>{"4000 to 4000, header 0: two"});
  using Outcome = std::tuple<uint64_t, int, int>;
  std::vector<Outcome> outcomes;
  outcomes.reserve(app.outcomes.size());
  for (const Seen& seen : app.outcomes) outcomes.emplace_back(seen.tag, seen.outcome, seen.cause);
  EXPECT_EQ(outcomes, (std::vector<Outcome>{{1, NEAP_DELIVERED, NEAP_OK},
                                            {2, NEAP_DELIVERED, NEAP_OK},
                                            {3, NEAP_FAILED, NEAP_NO_SUCH_PORT},
                                            {18, NEAP_DELIVERED, NEAP_OK},
                                            {14, NEAP_DELIVERED, NEAP_OK},
                                            {19, NEAP_FAILED, NEAP_BAD_COOKIE}}));
  EXPECT_EQ(app.node.stats().messages_acknowledged.get(), 5);
  EXPECT_EQ(local_, "4567writ");
}

// A link falls silent with a message on it, and the connection moves to an advertised address.
class VersionOneMoveTest : public EngineTest {
 protected:
  VersionOneMoveTest() { world_.network.fixed_random = 0x0807060504030201; }

  const std::vector<Recorded> recording_ = ReadRecording("wire_v1_move.txt");
  std::map<std::string, PlayedLink> links_;  // By scene.
};

TEST_F(VersionOneMoveTest, ARecordedDiallerIsFollowed) {
  App& app = Add(kServer, {.advertise = {sim::Network::AddressOf(kServer, 1)}});
  for (const auto& [scene, from_dialler, bytes, offset] : recording_) {
    if (!links_.contains(scene)) {
      links_.try_emplace(scene, world_.network, world_.network.Connect(kClient, kServer), 0);
    }
    if (from_dialler) links_.at(scene).Write(bytes);
    world_.RunFor(kMillisecond);
  }
  EXPECT_EQ(app.order,
            (std::vector<uint16_t>{NEAP_EVENT_PEER_UP, NEAP_EVENT_PEER_MOVED, NEAP_EVENT_MESSAGE}));
  EXPECT_EQ(app.messages.at(0).text, "moved");
}

TEST_F(VersionOneMoveTest, ARecordedListenerIsFoundAtItsOtherAddress) {
  world_.network.on_stray = [&](const std::shared_ptr<sim::Wire>& wire) {
    links_.try_emplace(wire->pipes[0].path.rail == 0 ? "first" : "second", world_.network, wire, 1);
  };
  App& app = Add(kClient);
  app.Connect(kServer);
  app.Send("moved", {.flags = NEAP_SEND_REPORT});
  std::multiset<FrameType> said;
  for (const Recorded& recorded : recording_) {
    if (!recorded.from_dialler) {
      links_.at(recorded.scene).Write(recorded.bytes);
      continue;
    }
    const FrameType awaited = Frame::Parse(recorded.bytes).header.type;
    ASSERT_TRUE(world_.RunUntil([&] {
      if (!links_.contains(recorded.scene)) return false;
      for (const Frame& frame : links_.at(recorded.scene).Read()) said.insert(frame.header.type);
      return !said.extract(awaited).empty();
    }));
  }
  ASSERT_TRUE(Await(app.outcomes, 1));
  EXPECT_EQ(app.outcomes[0].outcome, NEAP_DELIVERED);
  EXPECT_EQ(app.node.stats().failovers.get(), 1);
}

TEST_F(EngineTest, EachEndKeepsToTheOthersLimits) {
  const Config modest{.max_message_size = 64 * kKiB, .max_flows = 1, .checksums = false};
  App& server = apps_.emplace_back(world_, kServer, sim::NodeOptions{modest, kMinFrameSize, pools_},
                                   neap_port_options{});
  App& client = AddClient();
  server.peer = server.ups.at(0).peer;
  // The client wants checksums, so they hold both ways.
  world_.network.conditions.corrupt_every = 100 * kKiB;
  const std::string payload = PatternAt(0, 10 * kKiB);
  for (int n = 0; n < 50; ++n) {
    ASSERT_EQ(client.Send(payload), NEAP_OK);
    ASSERT_EQ(server.Send(payload), NEAP_OK);
  }
  for (App* app : {&client, &server}) {
    ASSERT_TRUE(Await(app->messages, 50));
    for (const Seen& message : app->messages) EXPECT_TRUE(message.text == payload);
    EXPECT_GT(app->node.stats().protocol_errors.get(), 0);
  }
  ASSERT_EQ(client.Send(std::string(65 * kKiB, 'l')), NEAP_OK);
  EXPECT_EQ(client.Send("a second flow", {}, kPort + 1), NEAP_TOO_MANY_FLOWS);
  ASSERT_TRUE(Await(client.outcomes, 1));
  EXPECT_EQ(client.outcomes[0].cause, NEAP_TOO_LARGE);
}

// A listener of some later release, played by hand.
class NewerListenerTest : public EngineTest {
 protected:
  NewerListenerTest() {
    world_.network.on_stray = [this](const auto& wire) {
      links_.emplace_back(world_.network, wire, 1);
    };
    client_.Connect(kServer);
    client_.Send("first", {.flags = NEAP_SEND_REPORT});
  }
  void Write(const Frame& frame) {
    links_.back().Write(frame);
    world_.RunFor(kMillisecond);
  }
  void Answer(uint32_t min_version, const std::string& more_fields) {
    ASSERT_TRUE(world_.RunUntil([&] { return !links_.empty() && !links_.back().closed(); }));
    world_.RunFor(kMillisecond);
    Hello hello = DecodeHello(links_.back().Read().at(0).payload).value();
    hello.min_version = min_version;
    hello.max_version = 7;
    hello.acceptor_id = 1;
    hello.frame_size = hello.fragment_size = hello.max_flows = UINT32_MAX;
    Write({{.type = FrameType::kHello, .sequence = kMagic}, Encode(hello) + more_fields});
    Write({{.type = FrameType::kSynced}});
  }

  std::vector<PlayedLink> links_;
  App& client_ = Add(kClient);
};

TEST_F(NewerListenerTest, OneThatHasDroppedOurVersionIsNotDialledAgain) {
  Answer(2, {});
  ASSERT_EQ(client_.downs.size(), 1);
  EXPECT_EQ(client_.downs[0].cause, NEAP_INCOMPATIBLE);
  EXPECT_NE(client_.downs[0].text.find("1 to 1, the listener 2 to 7"), std::string::npos);
  EXPECT_EQ(client_.outcomes.at(0).outcome, NEAP_FAILED);
  world_.RunFor(60 * kSecond);
  EXPECT_EQ(links_.size(), 1);
}

TEST_F(NewerListenerTest, AnUnknownRefusalPassesAndUnknownFieldsAreIgnored) {
  Answer(1, /*refusal 99*/ {0x68, 99});
  EXPECT_TRUE(client_.order.empty());
  Answer(1, /*a number in field 100, and bytes in 101*/ "\xa0\x06\x01\xaa\x06\x03new");
  EXPECT_EQ(client_.ups.size(), 1);
  Write({{.type = FrameType::kStatus, .port = kPort, .sequence = 1}});
  EXPECT_EQ(client_.outcomes.at(0).outcome, NEAP_DELIVERED);
}

TEST_F(NewerListenerTest, AnUnknownVerdictOrAnswerFailsOnlyItsOwnOperation) {
  Answer(1, {});
  Write({{.type = FrameType::kStatus, .port = kPort, .count = 1, .detail = 99}});
  std::string local = "local";
  const Segment segment{local.data(), local.size()};
  ASSERT_EQ(client_.engine.Transfer(kPort, client_.peer, false, {}, {&segment, 1}, {}), NEAP_OK);
  world_.RunFor(kMillisecond);
  Write({{.type = FrameType::kAnswer, .detail = 99}, std::string(kMaxTransferPayload, 'n')});
  ASSERT_EQ(client_.outcomes.size(), 2);
  for (const Seen& seen : client_.outcomes) EXPECT_EQ(seen.outcome, NEAP_FAILED);
  EXPECT_FALSE(links_.back().closed());
}

TEST_F(RawPeerTest, WhatANewerPeerAddsToAnAskIsIgnored) {
  Join();
  std::string exposed = "old";
  AskPayload ask;
  server_.engine.Expose(server_.ups.at(0).peer, {exposed.data(), exposed.size()}, NEAP_EXPOSE_WRITE,
                        ask.cookie);
  Write({.type = FrameType::kAsk, .flags = kOfWrite, .size = 3}, BytesOf(ask) + "and more");
  Write({.type = FrameType::kFragment, .flags = kOfWrite}, "new");
  EXPECT_EQ(exposed, "new");
}

std::vector<std::string> SealedScene(const std::string& scene) {
  std::vector<std::string> frames;
  for (const Recorded& frame : ReadRecording("wire_v1_sealed.txt")) {
    if (frame.scene == scene) frames.push_back(frame.bytes);
  }
  return frames;
}

TEST(SealedWire, FramesAreSealedAsRecorded) {
  SealKey key{.frames = (1U << 20) - 2};
  for (size_t index = 0; index < key.secret.size(); ++index) key.secret[index] = index;
  const std::vector<std::string> frames = SealedScene("sealed");
  ASSERT_EQ(frames.size(), 8);
  Sealer sealer;
  for (size_t index = 0; index < frames.size(); index += 2) {
    const Segment clear{frames[index].data(), frames[index].size()};
    std::string sealed(clear.size + kSealGrowth, '\0');
    ASSERT_TRUE(sealer.Seal(key, {&clear, 1}, reinterpret_cast<std::byte*>(sealed.data())));
    EXPECT_EQ(absl::BytesToHexString(sealed), absl::BytesToHexString(frames[index + 1]));
  }
}

// The dialler here is OpenSSL alone, set up as docs/wire.md says.
TEST_F(EngineTest, ARecordedDiallerGetsThroughTls) {
  world_.network.fixed_random = 0x0807060504030201;
  Add(kServer, {.name = "listener",
                .keys = {{"test", "the key of the recordings of version 1"}},
                .encryption = Encryption::kRequired});
  const std::shared_ptr<sim::Wire> wire = world_.network.Connect(kClient, kServer);
  const auto next = [&] {
    auto& packets = wire->pipes[1].packets;
    std::string bytes = packets.at(0).bytes;
    packets.pop_front();
    return bytes;
  };
  const auto exchange = [&](const std::string& bytes) {
    world_.network.Send(*wire, 0, bytes);
    world_.RunFor(kMillisecond);
    return next();
  };
  const std::vector<std::string> start = SealedScene("before TLS");
  ASSERT_EQ(exchange(start.at(0)), start.at(1));
  ASSERT_EQ(exchange(start.at(2)), start.at(3));

  const auto raw = [](const std::string& text) {
    return reinterpret_cast<const unsigned char*>(text.data());
  };
  const std::string binding = SealedScene("binding").at(0);
  const std::string protocols = char{71} + std::string("neap/1/") + absl::BytesToHexString(binding);
  const OpenSslPtr<SSL_CTX> context(SSL_CTX_new(TLS_client_method()));
  const OpenSslPtr<SSL> tls(SSL_new(context.get()));
  SSL_set1_groups_list(tls.get(), "X25519");
  SSL_set_alpn_protos(tls.get(), raw(protocols), protocols.size());
  SSL_set_psk_client_callback(
      tls.get(), [](SSL*, const char*, char* identity, unsigned, unsigned char* key, unsigned) {
        std::memcpy(identity, "neap", sizeof "neap");
        return static_cast<unsigned>(
            SealedScene("shared key").at(0).copy(reinterpret_cast<char*>(key), 32));
      });
  SSL_set_bio(tls.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  for (const int expected : {-1, 1}) {
    ASSERT_EQ(SSL_connect(tls.get()), expected);
    std::string flight(kMinFrameSize, '\0');
    flight.resize(BIO_read(SSL_get_wbio(tls.get()), flight.data(), kMinFrameSize));
    const Frame answer =
        Frame::Parse(exchange(Frame{{.type = FrameType{22}, .sequence = kMagic}, flight}.Sealed()));
    BIO_write(SSL_get_rbio(tls.get()), answer.payload.data(),
              static_cast<int>(answer.payload.size()));
  }
  std::string hello(kMaxHelloSize, '\0');
  hello.resize(std::max(SSL_read(tls.get(), hello.data(), kMaxHelloSize), 0));
  EXPECT_EQ(DecodeHello(hello).value_or(Hello()).name, "listener");

  const auto exported = [&](const std::string& label) {
    SealKey key;
    SSL_export_keying_material(tls.get(), key.secret.data(), 28, label.data(), label.size(),
                               raw(binding), binding.size(), 1);
    return key;
  };
  Sealer sealer;
  SealKey in = exported("EXPERIMENTAL neap listener 1");
  SealKey out = exported("EXPERIMENTAL neap dialler 1");
  SealedHeader sealed{};
  next().copy(reinterpret_cast<char*>(sealed.data()), sealed.size());
  FrameHeader header;
  ASSERT_TRUE(sealer.OpenHeader(in, sealed, header));
  ASSERT_EQ(header.type, FrameType::kSynced);
  const Segment synced{&header, sizeof header};
  ASSERT_TRUE(sealer.Seal(out, {&synced, 1}, sealed.data()));
  world_.network.Send(*wire, 0, BytesOf(sealed));
  EXPECT_TRUE(Await(apps_.front().ups, 1, kSecond));
}

}  // namespace
}  // namespace neap::core
