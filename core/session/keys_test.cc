// Who gets in.
#include "absl/strings/escaping.h"
#include "core/wire/proof.h"
#include "tests/sim/engine_fixture.h"

namespace neap::core {
namespace {

Key KeyOf(const std::string& name) {
  return {name, "the secret of " + name + std::string(32, '.')};
}

Config WithKeys(const std::vector<std::string>& names) {
  Config config;
  for (const std::string& name : names) config.keys.push_back(KeyOf(name));
  return config;
}

std::string KeyName(App& app) {
  neap_peer_info info{};
  app.engine.GetPeerInfo(app.ups.back().peer, info);
  return info.key;
}

class KeysTest : public EngineTest {
 protected:
  void ExpectRefusal(const Config& server_config, const Config& client_config, neap_status cause,
                     const std::string& text) {
    App& server = Add(kServer, server_config);
    App& client = Add(kClient, client_config);
    client.Connect(kServer);
    client.Send("secret");
    ASSERT_TRUE(Await(client.downs, 1, 10 * kMillisecond));
    EXPECT_EQ(client.downs[0].cause, cause);
    EXPECT_NE(client.downs[0].text.find(text), std::string::npos) << client.downs[0].text;
    EXPECT_EQ(client.outcomes.at(0).outcome, NEAP_FAILED);
    EXPECT_TRUE(server.order.empty());
    EXPECT_EQ(server.node.stats().peers.get(), 0);
    EXPECT_EQ(server.node.stats().key_failures.get(), cause == NEAP_NOT_ALLOWED ? 1 : 0);
    EXPECT_EQ(server.node.log.at(0).find("the secret of"), std::string::npos);
  }
};

TEST_F(KeysTest, AWrongKeyIsRefused) {
  ExpectRefusal(WithKeys({"a", "b"}), WithKeys({"c"}), NEAP_NOT_ALLOWED, "no key in common");
}

TEST_F(KeysTest, ADiallerWithoutAKeyIsRefused) {
  ExpectRefusal(WithKeys({"a"}), {}, NEAP_NOT_ALLOWED, "the dialler has none");
}

TEST_F(KeysTest, AListenerWithoutAKeyIsNotTrusted) {
  ExpectRefusal({}, WithKeys({"a"}), NEAP_NOT_ALLOWED, "the listener none");
}

TEST_F(KeysTest, AnotherClusterIsNamedWhateverItsKey) {
  Config other = WithKeys({"b"});
  other.cluster = "west";
  ExpectRefusal(WithKeys({"a"}), other, NEAP_INCOMPATIBLE, R"("west", the listener in "neap")");
}

TEST_F(KeysTest, TheDiallersFirstCommonKeyCountsUnderEachEndsOwnName) {
  App& server = Add(kServer, WithKeys({"old", "new"}));
  Config config = WithKeys({"next", "new", "old"});
  config.keys[1].name = "renamed";
  App& client = AddClient(kClient, config);
  EXPECT_EQ(KeyName(server), "new");
  EXPECT_EQ(KeyName(client), "renamed");

  world_.network.CutAll();
  client.Send("again");
  ASSERT_TRUE(Await(server.messages, 1));
  EXPECT_EQ(client.node.stats().reconnects.get(), 1);
}

TEST_F(KeysTest, APortCanBeLimitedToSomeKeys) {
  App& server = Add(kServer, WithKeys({"client", "replica"}));
  const char* name = "replica";
  server.Bind(kPort + 1, {.keys = &name, .key_count = 1});
  App& client = AddClient(kClient, WithKeys({"client"}));
  App& replica = AddClient(kClient + 1, WithKeys({"replica"}));
  client.Send("small", {}, kPort + 1);
  client.Send(std::string(kMiB, 'l'), {}, kPort + 1);
  client.Send("open");
  replica.Send("copy", {}, kPort + 1);
  world_.RunFor(kSecond);
  ASSERT_EQ(client.outcomes.size(), 2);
  for (const Seen& outcome : client.outcomes) {
    EXPECT_EQ(outcome.outcome, NEAP_FAILED);
    EXPECT_EQ(outcome.cause, NEAP_NOT_ALLOWED);
  }
  EXPECT_EQ(server.messages.size(), 2);

  name = "misspelt";
  uint16_t port = 0;
  EXPECT_EQ(CodeOf(server.engine.Bind(port, {.keys = &name, .key_count = 1})), NEAP_NOT_FOUND);
}

TEST_F(KeysTest, OnlyAHolderOfTheKeyCanSayThatThePeerHasRestarted) {
  Add(kServer, WithKeys({"a"}));
  App& client = AddClient(kClient, WithKeys({"a"}));
  world_.Start(kServer, {WithKeys({"b"})});
  world_.RunFor(5 * kSecond);
  EXPECT_TRUE(client.downs.empty());
  world_.Start(kServer, {WithKeys({"a"})});
  ASSERT_TRUE(Await(client.downs, 1));
  EXPECT_EQ(client.downs[0].cause, NEAP_PEER_RESTARTED);
}

class RawKeysTest : public RawPeerTest {
 protected:
  RawKeysTest() : RawPeerTest(WithKeys({"client", "replica"})) {}

  std::string LastPayload() const {
    return wire_->pipes[1].packets.back().bytes.substr(kFrameHeaderSize);
  }
  // Returns the listener's challenge.
  std::string Knock() {
    wire_ = world_.network.Connect(kClient, kServer);
    Write({.type = FrameType::kHello, .sequence = kMagic}, Encode(hello_));
    return LastPayload();
  }
  std::string ProofFor(const std::string& challenge, const std::string& key = "replica") const {
    return Prove(KeyOf(key), Prover::kDialler, {Encode(hello_), challenge});
  }
  // Returns the listener's hello, whether or not a proof comes with it.
  Hello Present(const std::string& proof) {
    Write({.type = FrameType::kProof, .sequence = kMagic}, proof);
    FrameHeader header;
    const std::string& bytes = wire_->pipes[1].packets.at(1).bytes;
    std::memcpy(&header, bytes.data(), sizeof header);
    return DecodeHello(bytes.substr(kFrameHeaderSize + header.size)).value_or(Hello());
  }

  Hello hello_{.cluster = "neap",
               .incarnation = 1,
               .dialler_id = 1,
               .generation = 1,
               .frame_size = kMinFrameSize,
               .fragment_size = kMinFrameSize,
               .max_flows = 1,
               .nonce = std::string(kNonceSize, 'n')};
};

TEST_F(RawKeysTest, AProofIsGoodForOneHandshakeAndOneDirection) {
  const std::string recorded = ProofFor(Knock());
  EXPECT_EQ(server_.node.stats().peers.get(), 0);
  EXPECT_EQ(Present(recorded).refusal, Refusal::kNone);

  Knock();
  const Hello refusal = Present(recorded);
  EXPECT_EQ(refusal.refusal, Refusal::kNotAllowed);
  EXPECT_EQ(refusal.incarnation, 0) << "a stranger learns nothing";

  std::string challenge = Knock();
  EXPECT_EQ(
      Present(Prove(KeyOf("replica"), Prover::kListener, {Encode(hello_), challenge})).refusal,
      Refusal::kNotAllowed);

  challenge = Knock();
  hello_.name = "changed on the way";
  EXPECT_EQ(Present(ProofFor(challenge)).refusal, Refusal::kNotAllowed);
  EXPECT_EQ(server_.node.stats().peers.get(), 1);
}

TEST_F(RawKeysTest, AConnectionIsResumedOnlyWithItsOwnKey) {
  hello_.acceptor_id = Present(ProofFor(Knock())).acceptor_id;
  const std::shared_ptr<sim::Wire> first = wire_;
  ++hello_.generation;
  Knock();
  EXPECT_EQ(Present({}).refusal, Refusal::kNotAllowed);
  EXPECT_EQ(Present(ProofFor(Knock(), "client")).refusal, Refusal::kUnknownConnection);
  EXPECT_FALSE(first->pipes[1].closed);
  EXPECT_EQ(Present(ProofFor(Knock())).refusal, Refusal::kNone);
  EXPECT_TRUE(first->pipes[1].closed);
}

TEST_F(RawKeysTest, AnotherRoleCannotTakeItOverWhileItsKeyIsRotated) {
  hello_.acceptor_id = Present(ProofFor(Knock())).acceptor_id;
  Config rotated = WithKeys({"client", "replica"});
  rotated.keys[1].secret = "a new one";
  ASSERT_TRUE(server_.engine.Reload(rotated, pools_).ok());
  ++hello_.generation;
  EXPECT_EQ(Present(ProofFor(Knock(), "client")).refusal, Refusal::kUnknownConnection);
  // Its own dialler still has the retired key to show.
  const std::string challenge = Knock();
  EXPECT_EQ(Present(ProofFor(challenge, "client") + ProofFor(challenge)).refusal, Refusal::kNone);
}

TEST_F(RawKeysTest, NothingMayTakeTheProofsPlace) {
  const std::vector<std::pair<FrameHeader, std::string>> cases = {
      {{.type = FrameType::kSynced}, ""},
      {{.type = FrameType::kPacked, .port = kPort, .count = 1}, Record({1, 0, 4}, 4)},
      {{.type = FrameType::kHello, .sequence = kMagic}, Encode(hello_)},
      {{.type = FrameType::kChallenge, .sequence = kMagic}, hello_.nonce},
      {{.type = FrameType::kProof, .sequence = kMagic},
       std::string((kMaxKeys + 1) * kProofSize + 1, 'p')},
  };
  for (const auto& [header, payload] : cases) {
    Knock();
    Write(header, payload);
    EXPECT_TRUE(hung_up());
  }
  EXPECT_EQ(server_.node.stats().protocol_errors.get(), cases.size());
  EXPECT_EQ(server_.node.stats().peers.get(), 0);
}

// The expected value is from `openssl dgst -sha256 -hmac key`, over the text that docs/wire.md
// gives.
TEST(Proof, IsHmacSha256OverTheLabelledTranscript) {
  EXPECT_EQ(absl::BytesToHexString(Prove({"", "key"}, Prover::kListener, {"hello", "nonce", "ok"})),
            "4a69d6272057195f953870152bd7411c7f16615c769d87282003ece7b65595e2");
}

}  // namespace
}  // namespace neap::core
