#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "core/wire/wire.h"
#include "tests/conformance/harness.h"
#include "tests/security/authority.h"
#include "tests/security/meddler.h"

namespace neap::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using Settings = std::vector<std::string>;

constexpr uint16_t kPort = 4000;

std::string Write(const std::string& name, const std::string& text) {
  std::string path = ::testing::TempDir() + name;
  std::ofstream(path) << text;
  return path;
}

std::string KeyFile(const std::string& name) {
  return Write(name + ".key", name + std::string(32, 'k'));
}

Settings Keyed(const std::string& encryption) {
  return {"security.key_file=" + KeyFile("cluster"), "security.encryption=" + encryption};
}

Settings Certified(const Authority& authority, const Subject& subject) {
  const Issued issued = authority.Issue(subject);
  return {"security.encryption=required",
          "security.certificate_file=" + Write("node.pem", issued.certificate),
          "security.private_key_file=" + Write("node.private", issued.private_key),
          "security.ca_file=" + Write("ca.pem", authority.pem())};
}

Settings operator+(Settings settings, const std::string& more) {
  settings.push_back(more);
  return settings;
}

// A client that reaches a server through a Meddler.
class OnThePath : public ::testing::Test {
 protected:
  void Start(const Settings& server, const Settings& client) {
    server_ = &cluster_.AddServer(server);
    client_ = &cluster_.Add(client);
    service_ = server_->node.Bind(kPort).value();
    port_ = client_->node.Bind(0).value();
    meddler_ = std::make_unique<Meddler>(server_->address);
    peer_ = client_->node.Connect(meddler_->address()).value();
  }
  void Start(const std::string& encryption = "required") {
    Start(Keyed(encryption), Keyed(encryption));
  }

  [[nodiscard]] bool RunUntil(const std::function<bool()>& done) {
    const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(30);
    while (!done() && std::chrono::steady_clock::now() < limit) {
      client_->Poll();
      meddler_->Step();
      server_->Poll();
    }
    return done();
  }
  void Send(size_t size) {
    sent_.push_back(Pattern(size, sent_.size()));
    ASSERT_TRUE(port_.Send(peer_, kPort, AsBytes(sent_.back()), {.report = true}).ok());
  }
  void ExpectAllArrive() {
    ASSERT_TRUE(RunUntil([&] { return client_->outcomes.size() == sent_.size(); }));
    ASSERT_EQ(server_->messages.size(), sent_.size());
    for (size_t index = 0; index < sent_.size(); ++index) {
      EXPECT_TRUE(server_->messages[index].payload == sent_[index]) << index;
      EXPECT_EQ(client_->outcomes[index].outcome, Outcome::kDelivered);
    }
  }
  // Changes the next bytes that go that way, and expects that to cost one link and no message.
  void ExpectOneLinkLost(Meddler::Direction direction, size_t size,
                         const std::function<void(std::string&)>& change) {
    const Node& victim = (direction == Meddler::kToListener ? server_ : client_)->node;
    const uint64_t errors = victim.stats().protocol_errors;
    const uint64_t reconnects = client_->node.stats().reconnects;
    bool changed = false;
    meddler_->tamper[direction] = [&](std::string& bytes) {
      meddler_->tamper[direction] = nullptr;
      change(bytes);
      changed = true;
    };
    Send(size);
    ASSERT_TRUE(RunUntil([&] { return changed; }));
    Send(size);  // Only what follows shows that something is missing.
    ASSERT_TRUE(RunUntil([&] { return client_->node.stats().reconnects > reconnects; }));
    ExpectAllArrive();
    EXPECT_EQ(victim.stats().protocol_errors, errors + 1);
  }
  void ExpectRefusal(const std::string& text) {
    ASSERT_TRUE(RunUntil([&] { return !client_->downs.empty(); }));
    EXPECT_EQ(client_->downs[0].cause, NEAP_NOT_ALLOWED);
    EXPECT_THAT(client_->downs[0].header, HasSubstr(text));
    EXPECT_TRUE(client_->ups.empty());
    EXPECT_EQ(server_->node.stats().peers, 0);
  }
  // Changes the payload of each frame of that type, and mends its checksums.
  void Rewrite(Meddler::Direction direction, core::FrameType type,
               const std::function<void(std::string&)>& change) {
    meddler_->tamper[direction] = [=](std::string& bytes) {
      core::FrameHeader header;
      std::memcpy(static_cast<void*>(&header), bytes.data(), sizeof header);
      if (header.type != type) return;
      std::string payload = bytes.substr(sizeof header);
      change(payload);
      core::Crc crc;
      crc.Add(payload.data(), payload.size());
      header.length = payload.size();
      header.payload_crc = crc.value();
      header.header_crc = core::HeaderCrc(header);
      bytes = std::string(reinterpret_cast<const char*>(&header), sizeof header) + payload;
    };
  }
  void StripTheOffer() {
    // The last of a protobuf's values counts, and this sets field 30 to 0.
    Rewrite(Meddler::kToListener, core::FrameType::kHello,
            [](std::string& hello) { hello.append("\xf0\x01\x00", 3); });
  }
  // How many of a message's header, its payload and its frame's header show in the recording.
  int CountWhatShows() {
    const std::string header = "the header of a message";
    const std::string payload = Pattern(300'000, 1);
    for (const size_t size : {size_t{64}, payload.size()}) {
      EXPECT_TRUE(
          port_.Send(peer_, kPort, AsBytes(payload).first(size), {.header = AsBytes(header)}).ok());
    }
    EXPECT_TRUE(RunUntil([&] { return server_->messages.size() == 2; }));
    const std::string port_and_length("\xa0\x0f\x5f\x00\x00\x00", 6);
    int count = 0;
    for (const std::string& part :
         {header, payload.substr(0, 16), payload.substr(200'000, 16), port_and_length})
      count += meddler_->recorded[Meddler::kToListener].find(part) != std::string::npos ? 1 : 0;
    return count;
  }

  Cluster cluster_;
  TestNode* server_ = nullptr;
  TestNode* client_ = nullptr;
  Port service_;
  Port port_;
  std::unique_ptr<Meddler> meddler_;
  Peer peer_{};
  std::vector<std::string> sent_;
};

TEST_F(OnThePath, WithoutEncryptionARecordingShowsAll) {
  Start("off");
  EXPECT_EQ(CountWhatShows(), 4);
  EXPECT_EQ(client_->node.Info(peer_).value_or(neap_peer_info{.encrypted = 1}).encrypted, 0);
}

TEST_F(OnThePath, ARecordingShowsNoPayloadAndNoHeader) {
  Start(Keyed("preferred") + "name=the-listener", Keyed("preferred"));
  EXPECT_EQ(CountWhatShows(), 0);
  EXPECT_THAT(meddler_->recorded[Meddler::kToDialler], Not(HasSubstr("the-listener")));
  EXPECT_EQ(client_->node.Info(peer_).value_or(neap_peer_info{}).encrypted, 1);
  EXPECT_THAT(server_->node.metrics_text(), HasSubstr("protection=\"encrypted\"} 1\n"));
}

TEST_F(OnThePath, AFlippedByteCostsALink) {
  Start();
  Send(1);
  ExpectAllArrive();
  // The type, the length, both tags, and both ends of the payload.
  for (const size_t offset : {0, 4, 5, 31, 32, 47, 48, 63, 64, 171}) {
    SCOPED_TRACE(offset);
    ExpectOneLinkLost(Meddler::kToListener, 100,
                      [&](std::string& bytes) { bytes.at(offset) ^= 1; });
  }
  ExpectOneLinkLost(Meddler::kToDialler, 100, [](std::string& bytes) { bytes.at(8) ^= 1; });
}

TEST_F(OnThePath, AFlippedByteInAFragmentCostsALink) {
  Start();
  size_t passed = 0;
  meddler_->tamper[Meddler::kToListener] = [&](std::string& bytes) {
    constexpr size_t kVictim = 200'000;
    if (kVictim - passed < bytes.size()) bytes[kVictim - passed] ^= 1;
    passed += bytes.size();
  };
  Send(1'000'000);
  ExpectAllArrive();
  EXPECT_EQ(server_->node.stats().protocol_errors, 1);
}

TEST_F(OnThePath, DroppedRepeatedSwappedAndReflectedBytesCostALink) {
  Start();
  Send(100);
  ExpectAllArrive();
  const auto way = Meddler::kToListener;
  ExpectOneLinkLost(way, 100, [](std::string& bytes) { bytes.clear(); });
  ExpectOneLinkLost(way, 100, [](std::string& bytes) { bytes.erase(70, 1); });
  ExpectOneLinkLost(way, 100, [](std::string& bytes) { bytes += bytes; });
  ExpectOneLinkLost(
      way, 100, [](std::string& bytes) { std::swap_ranges(&bytes[64], &bytes[80], &bytes[80]); });
  ExpectOneLinkLost(way, 100, [&](std::string& first) {
    meddler_->tamper[way] = [this, held = std::exchange(first, {})](std::string& second) {
      meddler_->tamper[Meddler::kToListener] = nullptr;
      second += held;
    };
  });
  ExpectOneLinkLost(way, 100, [&](std::string& bytes) {
    const std::string& back = meddler_->recorded[Meddler::kToDialler];
    bytes = back.substr(back.size() - core::kSealedHeaderSize);
  });
}

TEST_F(OnThePath, FramesOfAnEarlierLinkAndAWholeReplayGetNowhere) {
  Start();
  Send(100);
  ExpectAllArrive();
  const std::string link = meddler_->recorded[Meddler::kToListener];
  meddler_->Replay(link);
  ASSERT_TRUE(RunUntil([&] {
    return server_->node.metrics_text().find("reason=\"key\"} 1\n") != std::string::npos;
  }));
  ASSERT_TRUE(RunUntil([&] { return server_->node.stats().protocol_errors == 1; }));
  EXPECT_EQ(server_->ups.size(), 1);
  EXPECT_EQ(client_->node.stats().reconnects, 0);

  // This is in the same place on its link as the frame that it replaces on the next.
  std::string old;
  ExpectOneLinkLost(Meddler::kToListener, 100,
                    [&](std::string& bytes) { old = std::exchange(bytes, {}); });
  ExpectOneLinkLost(Meddler::kToListener, 100, [&](std::string& bytes) { bytes = old; });
}

TEST_F(OnThePath, AForgedWriteNeverTouchesTheExposedRange) {
  Start();
  Send(1);
  ExpectAllArrive();
  std::string range(100'000, '-');
  const std::string source(range.size(), 'w');
  const Cookie cookie =
      server_->node
          .Expose(server_->ups[0].peer, std::as_writable_bytes(std::span(range)), {.write = true})
          .value();
  size_t passed = 0;
  meddler_->tamper[Meddler::kToListener] = [&](std::string& piece) {
    constexpr size_t kVictim = 2000;
    if (kVictim - passed < piece.size()) piece[kVictim - passed] ^= 1;
    passed += piece.size();
  };
  ASSERT_TRUE(port_.Write(peer_, cookie, 0, AsBytes(source)).ok());
  ASSERT_TRUE(RunUntil([&] {
    EXPECT_EQ(range.find_first_not_of("-w"), std::string::npos);
    return client_->outcomes.size() == 2 || HasFailure();
  }));
  EXPECT_TRUE(range == source);
  EXPECT_EQ(server_->node.stats().protocol_errors, 1);
}

TEST_F(OnThePath, AHelloThatWasStrippedOfItsOfferIsRefused) {
  Start("preferred");
  StripTheOffer();
  ExpectRefusal("no key in common");
}

TEST_F(OnThePath, AStrippedHelloIsRefusedWithCertificatesToo) {
  const Authority authority;
  const Settings settings = Certified(authority, {"node"});
  Start(settings, settings);
  StripTheOffer();
  ExpectRefusal("requires encryption");
}

TEST_F(OnThePath, AChallengeThatWasStrippedOfItsOfferIsRefused) {
  Start("preferred");
  Rewrite(Meddler::kToDialler, core::FrameType::kChallenge,
          [](std::string& bytes) { bytes.pop_back(); });
  ExpectRefusal("no key in common");
}

TEST_F(OnThePath, TheHelloIsBoundToCertificates) {
  const Authority authority;
  const Settings settings = Certified(authority, {"node"});
  Start(settings, settings);
  // This sets field 11, the number of flows.
  Rewrite(Meddler::kToListener, core::FrameType::kHello,
          [](std::string& hello) { hello += "\x58\x01"; });
  ExpectRefusal("TLS handshake has failed");
}

TEST_F(OnThePath, SpoilingAProofDoesNotChangeTheRole) {
  const Settings both = {
      "security.encryption=required",
      "security.key_file=[" + KeyFile("replica") + "," + KeyFile("client") + "]"};
  Start(both, both);
  Rewrite(Meddler::kToListener, core::FrameType::kProof,
          [](std::string& proofs) { proofs[0] ^= 1; });
  ExpectRefusal("TLS handshake has failed");
}

TEST(Dialling, TakesARoleAndAnExpectedName) {
  const Authority authority;
  const std::string keys =
      "security.key_file=[" + KeyFile("client") + "," + KeyFile("replica") + "]";
  Cluster cluster;
  TestNode& server = cluster.AddServer(Certified(authority, {"store.example"}) + keys);
  TestNode& client = cluster.Add(Certified(authority, {"admin"}) + keys);
  const auto role_with = [&](const ConnectOptions& options) -> std::string {
    const size_t count = server.ups.size();
    const Result<Peer> peer = client.node.ConnectByName(server.address, options);
    if (!peer.ok()) return peer.error().what();
    EXPECT_TRUE(
        cluster.RunUntil([&] { return server.ups.size() > count || !client.downs.empty(); }));
    if (!client.downs.empty()) return client.downs[0].header;
    return server.node.Info(server.ups.back().peer).value_or(neap_peer_info{}).key;
  };
  EXPECT_EQ(role_with({}), "client");
  EXPECT_EQ(role_with({.role = "replica"}), "replica");
  EXPECT_EQ(role_with({.role = "admin"}), "admin");
  EXPECT_EQ(role_with({.expected_name = "store.example"}), "admin");
  EXPECT_THAT(role_with({.role = "root"}), HasSubstr("cannot dial in the role"));
  EXPECT_THAT(role_with({.expected_name = "other.example"}), HasSubstr("lacks the name"));
}

// A server with two keys, and a client for each.
class Revoking : public ::testing::Test {
 protected:
  void SetUp() override {
    server_ = &cluster_.AddServer({Listing(good_ + "," + leaked_)});
    for (const std::string& key : {good_, leaked_})
      cluster_.Add({Listing(key)}).node.Connect(server_->address).value();
    ASSERT_TRUE(cluster_.RunUntil([&] { return server_->ups.size() == 2; }));
  }
  static std::string Listing(const std::string& files) {
    return "security.key_file=[" + files + "]";
  }
  // Returns why it was refused.
  std::string Reload(const Settings& settings, const std::string& file = {}) {
    const Result<void> result = server_->node.ReloadFile(file, Cluster::SettingsWith(settings));
    EXPECT_THAT(server_->node.metrics_text(),
                HasSubstr(result.ok() ? "\nneap_reload_refused 0" : "\nneap_reload_refused 1"));
    return result.ok() ? "" : result.error().what();
  }
  bool Admits(const std::string& key) {
    TestNode& client = cluster_.Add({Listing(key)});
    client.node.Connect(server_->address).value();
    EXPECT_TRUE(cluster_.RunUntil([&] { return client.ups.size() + client.downs.size() != 0; }));
    return !client.ups.empty();
  }
  std::vector<std::string> LinkedRoles() const {
    std::vector<std::string> roles;
    for (const Seen& up : server_->ups) {
      const neap_peer_info info = server_->node.Info(up.peer).value_or(neap_peer_info{});
      if (info.linked != 0) roles.emplace_back(info.key);
    }
    return roles;
  }

  const std::string good_ = KeyFile("good");
  const std::string leaked_ = KeyFile("leaked");
  Cluster cluster_;
  TestNode* server_ = nullptr;
};

TEST_F(Revoking, AKeyOffTheListGoesWhateverElseIsRefused) {
  const std::string why = Reload({Listing(good_), "cluster=other"});
  EXPECT_THAT(why, HasSubstr("the keys of " + leaked_ + " are revoked"));
  EXPECT_THAT(why, ::testing::EndsWith("still in force are those read from " + good_));
  EXPECT_THAT(LinkedRoles(), ::testing::ElementsAre("good"));
  EXPECT_FALSE(Admits(leaked_));
  EXPECT_TRUE(Admits(good_));
  EXPECT_EQ(Reload({Listing(good_)}), "");
}

TEST_F(Revoking, SoItDoesInAProfileThatCannotBeLoaded) {
  EXPECT_THAT(Reload({Listing(good_), "memory.bugdet=1"}), HasSubstr("revoked"));
  EXPECT_THAT(LinkedRoles(), ::testing::ElementsAre("good"));
}

TEST_F(Revoking, AKeyWhoseFileIsRemovedGoes) {
  std::filesystem::remove(leaked_);
  EXPECT_THAT(Reload({Listing(good_ + "," + leaked_)}), HasSubstr("revoked"));
  EXPECT_THAT(LinkedRoles(), ::testing::ElementsAre("good"));
}

TEST_F(Revoking, WithoutItsLastKeyANodeLetsNobodyIn) {
  EXPECT_THAT(Reload({Listing(""), "cluster=other"}), HasSubstr("no peer can connect"));
  EXPECT_THAT(LinkedRoles(), ::testing::IsEmpty());
  EXPECT_FALSE(Admits(good_));
  EXPECT_FALSE(Admits(""));
}

TEST_F(Revoking, ADoubtfulListRevokesNothing) {
  Write("leaked.key", "half written");
  for (const std::string& why :
       {Reload({Listing(good_ + "," + leaked_)}), Reload({"securty.key_file=" + good_}),
        Reload({}, Write("broken.yaml", "security: {key_file: ["))}) {
    EXPECT_THAT(why, HasSubstr("nothing has changed: "));
    EXPECT_THAT(why, ::testing::EndsWith(good_ + ", " + leaked_));
  }
  EXPECT_EQ(LinkedRoles().size(), 2);
}

TEST_F(Revoking, TheReleasedCallChangesNothingWhenItFails) {
  const Result<void> result =
      server_->node.Reload(Cluster::Load({Listing(good_), "cluster=other"}));
  ASSERT_FALSE(result.ok());
  EXPECT_THAT(result.error().what(), HasSubstr(leaked_));
  EXPECT_EQ(LinkedRoles().size(), 2);
}

std::string ProblemOf(const Settings& settings) {
  const Result<Profile> profile = Profile::Load({}, settings);
  return profile.ok() ? "" : profile.error().what();
}

TEST(SecurityProfile, SaysWhatEncryptionLacks) {
  const Authority authority;
  const Settings good = Certified(authority, {"node"});
  EXPECT_EQ(ProblemOf(good + "listen=192.0.2.1:1" + "security.info_keys=admin"), "");
  EXPECT_EQ(
      ProblemOf(good + "security.encryption=preferred" + ("security.key_file=" + KeyFile("k"))),
      "");
  EXPECT_THAT(ProblemOf({"security.encryption=required"}), HasSubstr("nothing to prove"));
  EXPECT_THAT(ProblemOf(good + "security.encryption=preferred"),
              HasSubstr("needs security.key_file"));
  EXPECT_THAT(ProblemOf(good + "security.encryption=off"), HasSubstr("would not be used"));
  EXPECT_THAT(ProblemOf({good[0], good[1], good[2]}), HasSubstr("ca_file: is missing"));
  EXPECT_THAT(ProblemOf(good + ("security.ca_file=" + KeyFile("k"))),
              HasSubstr("ca_file: it holds no certificate"));
  const std::string cut = authority.pem() + authority.pem().substr(0, 200);
  EXPECT_THAT(ProblemOf(good + ("security.ca_file=" + Write("cut.pem", cut))),
              HasSubstr("damaged"));
  const std::string other = Write("other.private", authority.Issue({"node"}).private_key);
  EXPECT_THAT(ProblemOf(good + ("security.private_key_file=" + other)),
              HasSubstr("is not the key of"));
  EXPECT_THAT(ProblemOf(Certified(authority, {})), HasSubstr("gives no role"));
}

TEST(SecurityProfile, TheDoctorChecksTheCertificate) {
  const Authority authority;
  const auto diagnose = [](const Settings& settings) {
    std::string found;
    const auto note = [](void* text, int level, const char* line) {
      if (std::string_view(line).starts_with("certificate"))
        *static_cast<std::string*>(text) = std::to_string(level) + " " + line;
    };
    neap_profile_diagnose(Cluster::Load(settings).get(), note, &found);
    return found;
  };
  const auto at = [](int level, const std::string& text) {
    return ::testing::AllOf(::testing::StartsWith(std::to_string(level)), HasSubstr(text));
  };
  EXPECT_THAT(diagnose(Certified(authority, {"node.example"})),
              at(NEAP_LOG_INFO, "\"node\": valid"));
  EXPECT_THAT(diagnose(Certified(authority, {.common_name = "n", .days = 3})),
              at(NEAP_LOG_WARNING, "in 3 days"));
  EXPECT_THAT(diagnose(Certified(authority, {.common_name = "n", .days = -2})),
              at(NEAP_LOG_ERROR, "expired"));
  EXPECT_THAT(diagnose(Certified(authority, {.common_name = "n", .purposes = "serverAuth"})),
              at(NEAP_LOG_ERROR, "for dialling"));
  EXPECT_THAT(diagnose(Certified(authority, {"n"}) +
                       ("security.ca_file=" + Write("other.pem", Authority("other").pem()))),
              at(NEAP_LOG_ERROR, "issuer"));
}

}  // namespace
}  // namespace neap::testing
