// Which links are encrypted, who gets in by a certificate, and what a change of keys does.
#include <gmock/gmock.h>

#include <tuple>

#include "tests/security/authority.h"
#include "tests/sim/engine_fixture.h"

namespace neap::core {
namespace {

using testing::Authority;
using ::testing::Contains;
using ::testing::HasSubstr;
using enum Encryption;

// Each is named as a file is: its role is what stands before the first dot.
Config Keyed(Encryption encryption, const std::vector<std::string>& files = {"cluster"}) {
  Config config{.encryption = encryption};
  for (const std::string& file : files)
    config.keys.push_back({file.substr(0, file.find('.')), "secret of " + file});
  return config;
}

Config Certified(const Authority& issuer, const testing::Subject& subject,
                 const std::string& trusted = {}) {
  const testing::Issued issued = issuer.Issue(subject);
  return {.encryption = kRequired,
          .certificates = {
              {issued.certificate, issued.private_key, trusted.empty() ? issuer.pem() : trusted}}};
}

neap_peer_info InfoOf(App& app, size_t index = 0) {
  neap_peer_info info{};
  app.engine.GetPeerInfo(app.ups.at(index).peer, info);
  return info;
}

class EncryptionTest : public EngineTest {
 protected:
  static constexpr uint16_t kReplicaPort = kPort + 1;

  App& AddServer(const Config& config) {
    App& server = Add(kServer, config);
    const char* role = "replica";
    server.Bind(kReplicaPort, {.keys = &role, .key_count = 1});
    return server;
  }
  App& AddOn(TransportKind kind, uint16_t host, const Config& config) {
    return apps_.emplace_back(world_, host, sim::NodeOptions{config, 4 * kKiB, pools_, {kind}},
                              neap_port_options{});
  }
  static neap_status Dial(App& client, const Wishes& wishes) {
    const absl::StatusOr<neap_peer> peer = client.engine.Connect(
        Target{.entries = {{"", sim::Network::AddressOf(kServer)}}, .wishes = wishes});
    client.peer = peer.value_or(0);
    return peer.ok() ? NEAP_OK : CodeOf(peer.status());
  }
  void Reload(App& app, const Config& config) {
    ASSERT_TRUE(app.engine.Reload(config, pools_).ok());
  }
  void ExpectDelivery(App& client, App& server, uint16_t port = kPort) {
    const size_t count = server.messages.size();
    ASSERT_EQ(client.Send("through", {}, port), NEAP_OK);
    EXPECT_TRUE(Await(server.messages, count + 1, kSecond));
    EXPECT_TRUE(client.outcomes.empty());
    EXPECT_TRUE(client.downs.empty());
  }
  void ExpectRefusal(const Config& config, const std::string& text, const Wishes& wishes = {}) {
    App& client = Add(next_host_++, config);
    ASSERT_EQ(Dial(client, wishes), NEAP_OK);
    ASSERT_TRUE(Await(client.downs, 1, kSecond));
    EXPECT_EQ(client.downs[0].cause, NEAP_NOT_ALLOWED);
    EXPECT_THAT(client.downs[0].text, HasSubstr(text));
    EXPECT_TRUE(client.ups.empty());
  }

  const Authority authority_;
  uint16_t next_host_ = 10;
};

class Offers : public EncryptionTest,
               public ::testing::WithParamInterface<std::tuple<Encryption, Encryption>> {};

TEST_P(Offers, DecideWhetherALinkOverANetworkIsEncrypted) {
  const auto [listener, dialler] = GetParam();
  App& server = Add(kServer, Keyed(listener));
  const bool both = listener != kOff && dialler != kOff;
  if (!both && (listener == kRequired || dialler == kRequired)) {
    ExpectRefusal(Keyed(dialler), "requires encryption");
    EXPECT_EQ(server.node.stats().peers.get(), 0);
    return;
  }
  App& client = AddClient(kClient, Keyed(dialler));
  ExpectDelivery(client, server);
  for (App* app : {&server, &client}) {
    EXPECT_EQ(InfoOf(*app).encrypted, both);
    EXPECT_EQ(app->node.stats().encrypted_links.get(), both);
    EXPECT_EQ(app->node.stats().clear_links.get(), !both);
  }
}

TEST_P(Offers, LeaveSharedMemoryOpenAndUnsealed) {
  const auto [listener, dialler] = GetParam();
  App& server = AddOn(transports::kShm, kServer, Keyed(listener));
  App& client = AddOn(transports::kShm, kClient, Keyed(dialler));
  client.Connect(kServer);
  ExpectDelivery(client, server);
  EXPECT_EQ(InfoOf(server).encrypted, 0);
  EXPECT_EQ(server.node.stats().local_links.get(), 1);
}

INSTANTIATE_TEST_SUITE_P(, Offers,
                         ::testing::Combine(::testing::Values(kOff, kPreferred, kRequired),
                                            ::testing::Values(kOff, kPreferred, kRequired)));

TEST_F(EncryptionTest, AWrongKeyIsRefused) {
  Add(kServer, Keyed(kRequired));
  ExpectRefusal(Keyed(kRequired, {"other"}), "no key in common");
  ExpectRefusal(Certified(authority_, {"node"}), "do not both offer a certificate");
}

TEST_F(EncryptionTest, ARunningClusterMovesOverWithoutLoss) {
  App& server = Add(kServer, Keyed(kOff));
  App& client = AddClient(kClient, Keyed(kOff));
  Reload(client, Keyed(kPreferred));
  ExpectDelivery(client, server);
  EXPECT_EQ(InfoOf(client).encrypted, 0);
  Reload(server, Keyed(kPreferred));
  ExpectDelivery(client, server);
  EXPECT_EQ(InfoOf(client).encrypted, 1);
  for (App* app : {&server, &client}) Reload(*app, Keyed(kRequired));
  ExpectDelivery(client, server);
  EXPECT_EQ(client.node.stats().reconnects.get(), 2);
  EXPECT_EQ(server.node.stats().clear_links.get(), 0);
}

TEST_F(EncryptionTest, RequiringItEndsLinksInTheClear) {
  App& server = Add(kServer, Keyed(kPreferred));
  App& client = AddClient(kClient, Keyed(kOff));
  Reload(server, Keyed(kRequired));
  client.Send("in the clear");
  ASSERT_TRUE(Await(client.downs, 1));
  EXPECT_TRUE(server.messages.empty());
}

TEST_F(EncryptionTest, AConnectionThatWasEncryptedNeverResumesInTheClear) {
  App& server = Add(kServer, Keyed(kPreferred));
  App& quitter = AddClient(kClient, Keyed(kPreferred));
  App& steady = AddClient(kClient + 1, Keyed(kPreferred));
  Reload(quitter, Keyed(kOff));
  Reload(server, Keyed(kOff));
  ExpectDelivery(quitter, server);  // The links that are up stay as they are.
  world_.network.CutAll();
  for (App* client : {&quitter, &steady}) client->Send("secret");
  for (App* client : {&quitter, &steady}) {
    ASSERT_TRUE(Await(client->downs, 1));
    EXPECT_THAT(client->downs[0].text, HasSubstr("encrypt"));
    EXPECT_EQ(client->node.stats().unencrypted_links.get(), 0);
  }
  EXPECT_EQ(server.node.stats().unencrypted_links.get(), 0);
}

TEST_F(EncryptionTest, KeysChangeUnderWritesThatTheLinkTakesInPart) {
  world_.network.conditions.capacity = 5000;
  world_.network.conditions.split_reads = true;
  Config config = Keyed(kRequired);
  config.frames_per_key = 3;
  App& server = AddOn(transports::kVerbs, kServer, config);
  App& client = AddOn(transports::kVerbs, kClient, config);
  client.Connect(kServer);
  std::vector<std::string> sent;
  for (size_t size = 0; size < 40'000; size += 1021) {
    ASSERT_EQ(client.Send(sent.emplace_back(size, static_cast<char>(size))), NEAP_OK);
  }
  ASSERT_TRUE(Await(server.messages, sent.size()));
  for (size_t index = 0; index < sent.size(); ++index)
    EXPECT_TRUE(server.messages[index].text == sent[index]);
  EXPECT_EQ(client.node.stats().reconnects.get(), 0);
}

TEST_F(EncryptionTest, ACertificatesNameGivesTheRole) {
  App& server = AddServer(Certified(authority_, {"server.example"}));
  App& replica = AddClient(kClient, Certified(authority_, {"replica.a.example"}));
  App& unnamed =
      AddClient(kClient + 1, Certified(authority_, {.alternative_names = "DNS:client.example"}));
  EXPECT_STREQ(InfoOf(replica).key, "server");
  EXPECT_STREQ(InfoOf(server, 0).key, "replica");
  EXPECT_STREQ(InfoOf(server, 1).key, "client");
  ExpectDelivery(replica, server, kReplicaPort);
  unnamed.Send("not mine", {}, kReplicaPort);
  ASSERT_TRUE(Await(unnamed.outcomes, 1));
  EXPECT_EQ(unnamed.outcomes[0].cause, NEAP_NOT_ALLOWED);
}

TEST_F(EncryptionTest, EachEndChecksTheOthersCertificate) {
  App& server = Add(kServer, Certified(authority_, {"server"}));
  const Authority other("other");
  ExpectRefusal(Certified(other, {"client"}, authority_.pem()),
                "the dialler's certificate is refused");
  ExpectRefusal(Certified(authority_, {"client"}, other.pem()),
                "the listener's certificate is refused");
  ExpectRefusal(Certified(authority_, {.common_name = "client", .days = -2}), "expired");
  ExpectRefusal(Certified(authority_, {.common_name = "client", .purposes = "serverAuth"}),
                "purpose");
  EXPECT_EQ(server.node.stats().peers.get(), 0);
}

TEST_F(EncryptionTest, ADiallerCanSayWhichNameItExpects) {
  App& server = Add(kServer, Certified(authority_, {"server.a.example", "DNS:store.example"}));
  const Config config = Certified(authority_, {"client"});
  for (const char* name : {"server", "server.a.example", "store.example"}) {
    App& client = Add(next_host_++, config);
    ASSERT_EQ(Dial(client, {.expected_name = name}), NEAP_OK);
    ExpectDelivery(client, server);
  }
  for (const char* name : {"server.b.example", "store", ".example"})
    ExpectRefusal(config, "lacks the name", {.expected_name = name});
  EXPECT_EQ(Dial(Add(next_host_, Keyed(kRequired)), {.expected_name = "server"}),
            NEAP_INVALID_ARGUMENT);
}

TEST_F(EncryptionTest, AnAuthoritysConstraintsBindTheCommonName) {
  const Authority limited("limited", "permitted;DNS:.tenant.example");
  App& server = Add(kServer, Certified(limited, {"server.tenant.example"}));
  ExpectDelivery(AddClient(kClient, Certified(limited, {"client", "DNS:a.tenant.example"})),
                 server);
  ExpectRefusal(Certified(limited, {"client.other.example", "DNS:a.tenant.example"}),
                "permitted subtree violation");
}

TEST_F(EncryptionTest, SharedMemoryChecksCertificatesToo) {
  App& server = AddOn(transports::kShm, kServer, Certified(authority_, {"server"}));
  App& client = AddOn(transports::kShm, kClient, Certified(authority_, {"client"}));
  App& stranger = AddOn(transports::kShm, kClient + 1, {});
  for (App* app : {&client, &stranger}) app->Connect(kServer);
  ExpectDelivery(client, server);
  EXPECT_STREQ(InfoOf(server).key, "client");
  EXPECT_TRUE(Await(stranger.downs, 1, kSecond));
}

TEST_F(EncryptionTest, ALongChainCrossesALinkThatTakesLittleAtOnce) {
  world_.network.conditions.capacity = kKiB;
  const Config config = Certified(authority_, {.common_name = "node", .padding = 14 * kKiB});
  App& server = Add(kServer, config);
  ExpectDelivery(AddClient(kClient, config), server);
}

TEST_F(EncryptionTest, CertificatesAndTheAuthorityAreReplacedWithoutLoss) {
  const Authority next("next");
  const std::string both = authority_.pem() + next.pem();
  App& server = AddServer(Certified(authority_, {"server"}));
  App& client = AddClient(kClient, Certified(authority_, {"replica"}));
  App& left_behind = AddClient(kClient + 1, Certified(authority_, {"replica"}, both));
  for (const auto& [issuer, trusted] :
       {std::pair(&authority_, both), {&next, both}, {&next, next.pem()}}) {
    EXPECT_EQ(client.node.stats().reconnects.get(), 0)
        << "only the loss of an authority costs links";
    Reload(server, Certified(*issuer, {"server"}, trusted));
    ExpectDelivery(client, server, kReplicaPort);
    Reload(client, Certified(*issuer, {"replica"}, trusted));
    ExpectDelivery(client, server, kReplicaPort);
  }
  EXPECT_EQ(InfoOf(server, 1).linked, 0);
  const size_t count = server.messages.size();
  left_behind.Send("too late");
  ASSERT_TRUE(Await(left_behind.downs, 1));
  EXPECT_EQ(server.messages.size(), count);
}

TEST_F(EncryptionTest, ACertificateOfAnotherRoleResumesNeitherEnd) {
  App& server = Add(kServer, Certified(authority_, {"server"}));
  App& first = AddClient(kClient, Certified(authority_, {"replica"}));
  App& second = AddClient(kClient + 1, Certified(authority_, {"replica"}));
  Reload(first, Certified(authority_, {"client"}));
  first.engine.ResetLink(first.peer);
  ASSERT_TRUE(Await(first.downs, 1));
  Reload(server, Certified(authority_, {"client"}));
  second.engine.ResetLink(second.peer);
  ASSERT_TRUE(Await(second.downs, 1));
  EXPECT_THAT(second.downs[0].text, HasSubstr("had the role \"server\""));
  EXPECT_EQ(server.node.stats().reconnects.get(), 0);
}

TEST_F(EncryptionTest, AConnectionKeepsItsRoleFromAKeyToACertificate) {
  Config config = Keyed(kRequired, {"replica", "client"});
  App& server = AddServer(config);
  App& early = AddClient(kClient, config);
  App& late = AddClient(kClient + 1, config);
  config.certificates = Certified(authority_, {"replica"}).certificates;
  for (int step = 0; step < 3; ++step) {
    if (step != 0) config.keys.erase(config.keys.begin());
    for (App* app : {&early, &server, &late}) {
      Reload(*app, config);
      for (App* client : {&early, &late}) ExpectDelivery(*client, server, kReplicaPort);
    }
  }
}

TEST_F(EncryptionTest, ACrowdTakesTurnsWithinItsShareOfTheBudget) {
  Config config = Keyed(kRequired);
  config.budget = 8 * kMiB;
  config.max_message_size = kKiB;
  App& server = Add(kServer, config);
  App& crowd = Add(kClient, Keyed(kRequired));
  constexpr size_t kCount = 200;
  const size_t idle = server.node.memory().link_account().used;
  for (size_t index = 0; index < kCount; ++index) crowd.Connect(kServer);
  size_t most_held = 0;
  uint64_t most_admitted = 0;
  uint64_t admitted = 0;
  ASSERT_TRUE(world_.RunUntil(
      [&] {
        const uint64_t peers = server.node.stats().peers.get();
        most_admitted = std::max(most_admitted, peers - std::exchange(admitted, peers));
        most_held = std::max(most_held, server.node.memory().link_account().used - idle);
        return server.ups.size() == kCount;
      },
      kSecond));
  EXPECT_LE(most_admitted, 4);
  EXPECT_GT(most_held, 8 * 64 * kKiB) << "the open ones are charged";
  EXPECT_LT(most_held, kMiB);
  EXPECT_EQ(server.node.stats().handshakes_displaced.get(), 0);
}

TEST_F(EncryptionTest, ACrowdOnALongPathIsNotTakenAFewAtATime) {
  world_.network.conditions.delay = 50 * kMillisecond;
  App& server = Add(kServer, Keyed(kRequired));
  App& crowd = Add(kClient, Keyed(kRequired));
  for (int index = 0; index < 100; ++index) crowd.Connect(kServer);
  EXPECT_TRUE(Await(server.ups, 100, 1100 * kMillisecond));
}

TEST_F(EncryptionTest, HandshakesThatStallMakeWay) {
  Config config = Certified(authority_, {"node"});
  config.budget = 8 * kMiB;
  config.max_message_size = kKiB;
  App& server = Add(kServer, config);
  App& stalled = Add(kClient + 1, Certified(authority_, {"node"}));
  for (int index = 0; index < 8; ++index) stalled.Connect(kServer);
  const auto held = [&] { return server.node.memory().link_account().used; };
  const size_t idle = held();
  ASSERT_TRUE(world_.RunUntil([&] { return held() > idle + 8 * 64 * kKiB; }, kSecond));
  stalled.node.frozen_until = kNever;
  App& client = Add(kClient, config);
  client.Connect(kServer);
  EXPECT_TRUE(Await(client.ups, 1, kSecond));
  EXPECT_EQ(server.node.stats().handshakes_displaced.get(), 1);
}

// These hold with encryption and without.
class ChangingKeys : public EncryptionTest, public ::testing::WithParamInterface<Encryption> {
 protected:
  static Config With(const std::vector<std::string>& files) { return Keyed(GetParam(), files); }
};

TEST_P(ChangingKeys, AConnectionStaysInItsRole) {
  App& server = AddServer(With({"replica.0", "client"}));
  App& replica = AddClient(kClient, With({"replica.0", "client"}));
  const auto rotate = [&](App& early, App& late, const std::string& from, const std::string& to) {
    for (const Config& config : {With({from, "client", to}), With({"client", to})}) {
      for (App* app : {&early, &late}) {
        Reload(*app, config);
        ExpectDelivery(replica, server, kReplicaPort);
        world_.network.CutAll();
        ExpectDelivery(replica, server, kReplicaPort);
      }
    }
  };
  rotate(replica, server, "replica.0", "replica.1");
  rotate(server, replica, "replica.1", "replica.2");
  for (App* app : {&server, &replica})
    EXPECT_THAT(app->node.log, ::testing::Not(Contains(HasSubstr("role"))));
}

TEST_P(ChangingKeys, TheListenerKeepsTheRoleWhereTheDiallerNamesItsKeysApart) {
  App& server = AddServer(With({"replica.0", "client", "replica.1"}));
  Config config = With({"replica.0", "client", "replica.1"});
  config.keys[2].name = "next";
  App& replica = AddClient(kClient, config);
  Reload(server, With({"client", "replica.1"}));
  ExpectDelivery(replica, server, kReplicaPort);
}

TEST_P(ChangingKeys, OnlyWithoutAKeyOfItsRoleDoesItTakeAnother) {
  App& server = AddServer(With({"replica", "client"}));
  App& first = AddClient(kClient, With({"replica", "client"}));
  App& second = AddClient(kClient + 1, With({"replica", "client"}));
  const auto change = Contains(HasSubstr(R"(had the role "replica", and goes on as "client")"));
  Reload(first, With({"client"}));
  ExpectDelivery(first, server);
  EXPECT_THAT(first.node.log, change);
  EXPECT_THAT(std::exchange(server.node.log, {}), change);
  Reload(server, With({"client"}));
  ExpectDelivery(second, server);
  EXPECT_THAT(second.node.log, change);
  EXPECT_THAT(server.node.log, change);
}

TEST_P(ChangingKeys, AKeyThatOnlyChangesItsFileKeepsItsLinks) {
  Config config = With({"other", "main"});
  App& server = Add(kServer, config);
  App& client = AddClient(kClient, With({"main"}));
  config.keys[1].name = "renamed";
  Reload(server, config);
  ExpectDelivery(client, server);
  EXPECT_STREQ(InfoOf(server).key, "renamed");
  EXPECT_EQ(client.node.stats().reconnects.get(), 0);
  world_.network.CutAll();
  ExpectDelivery(client, server);
}

TEST_P(ChangingKeys, ADiallerCanNameItsRole) {
  App& server = AddServer(With({"client", "replica"}));
  App& replica = Add(kClient, With({"client", "replica"}));
  EXPECT_EQ(Dial(replica, {.role = "admin"}), NEAP_NOT_FOUND);
  ASSERT_EQ(Dial(replica, {.role = "replica"}), NEAP_OK);
  ExpectDelivery(replica, server, kReplicaPort);
  ExpectRefusal(With({"client", "replica.other"}), "no key in common", {.role = "replica"});
  // That holds for its later links too.
  Reload(server, With({"client"}));
  EXPECT_TRUE(Await(replica.downs, 1, 60 * kSecond));
  EXPECT_EQ(replica.node.stats().reconnects.get(), 0);
}

INSTANTIATE_TEST_SUITE_P(, ChangingKeys, ::testing::Values(kOff, kRequired));

}  // namespace
}  // namespace neap::core
