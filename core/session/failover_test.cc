// Several paths between two nodes, on a simulated network with a fake clock.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "core/wire/hello.h"
#include "tests/sim/played_link.h"
#include "tests/sim/world.h"

namespace neap::core {
namespace {

using sim::Network;
using sim::Path;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr uint16_t kServer = 1;
constexpr uint16_t kClient = 2;
constexpr uint16_t kOther = 3;
constexpr uint16_t kPort = 4000;
constexpr TransportKind kTcp = transports::kTcp;
constexpr TransportKind kVerbs = transports::kVerbs;
constexpr Path kFirst{kServer, 0, kTcp};
constexpr Path kSpare{kServer, 1, kTcp};
constexpr Path kThird{kServer, 2, kTcp};
constexpr Path kRdma{kServer, 0, kVerbs};

// Those of deploy/profiles/storage-server.yaml.
constexpr Duration kPathTimeout = 400 * kMillisecond;
constexpr Duration kFailback = 5 * kSecond;
// What docs/failover.md promises, with an allowance for round trips.
constexpr Duration kResumeTime = kPathTimeout * 9 / 8 + 5 * kMillisecond;

sim::NodeOptions Options(std::vector<TransportKind> transports = {kTcp},
                         const std::vector<uint8_t>& rails = {}) {
  sim::NodeOptions options{.config = {.path_timeout = kPathTimeout, .failback_time = kFailback},
                           .transports = std::move(transports)};
  for (const uint8_t rail : rails) options.config.advertise.push_back(Network::AddressOf(0, rail));
  return options;
}

// A node that sends numbered messages, and insists on receiving them in order.
struct End {
  End(sim::World& world, uint16_t host, const sim::NodeOptions& options)
      : node(world.Start(host, options)) {
    uint16_t port = kPort;
    EXPECT_TRUE(node.engine().Bind(port, {}).ok());
    node.on_event = [this](const neap_event& event) { OnEvent(event); };
  }

  void OnEvent(const neap_event& event) {
    EXPECT_EQ(down, NEAP_OK) << "an event after PEER_DOWN";
    if (event.type == NEAP_EVENT_PEER_UP) peer = event.peer;
    if (event.type == NEAP_EVENT_PEER_DOWN) down = event.cause;
    if (event.type == NEAP_EVENT_OUTCOME) ++(event.outcome == NEAP_DELIVERED ? done : undelivered);
    if (event.type == NEAP_EVENT_PEER_MOVED) {
      EXPECT_EQ(event.peer, peer);
      moves.emplace_back(static_cast<const char*>(event.header));
      EXPECT_EQ(moves.back().size(), event.header_size);
    }
    if (event.type != NEAP_EVENT_MESSAGE) return;
    uint64_t number = 0;
    std::memcpy(&number, event.header, sizeof number);
    EXPECT_EQ(number, received);
    EXPECT_EQ(event.payload_size, SizeOfMessage(received));
    ++received;
  }

  static size_t SizeOfMessage(uint64_t number) { return number % 64 == 63 ? 100000 : number % 300; }

  void Send() {
    const std::string bytes(SizeOfMessage(sent), 'x');
    const Segment payload{bytes.data(), bytes.size()};
    const neap_send_options options{.header = &sent, .header_size = sizeof sent};
    if (node.engine().Send(kPort, peer, kPort, {&payload, 1}, options) == NEAP_OK) ++sent;
  }

  // As "tcp 192.0.2.1:1".
  std::string Where() {
    neap_peer_info info{};
    node.engine().GetPeerInfo(peer, info);
    return std::string(info.transport) + " " + info.address;
  }

  sim::Node& node;
  neap_peer peer = 0;
  neap_status down = NEAP_OK;
  uint64_t sent = 0;
  uint64_t received = 0;
  uint64_t done = 0;
  uint64_t undelivered = 0;
  std::vector<std::string> moves;
};

std::string NameOf(Path path) {
  return std::string(transports::NameOf(path.kind)) + " " +
         Network::AddressOf(path.host, path.rail).ToString();
}

class FailoverTest : public ::testing::Test {
 protected:
  static constexpr Duration kTick = 5 * kMillisecond;

  void Start(const sim::NodeOptions& server = Options({kTcp}, {1}),
             const sim::NodeOptions& client = Options()) {
    server_ = std::make_unique<End>(world_, kServer, server);
    client_ = std::make_unique<End>(world_, kClient, client);
    ASSERT_TRUE(client_->node.engine().Connect(Network::AddressOf(kServer)).ok());
    ASSERT_TRUE(world_.RunUntil([&] { return server_->peer != 0 && client_->peer != 0; }));
    talkers_ = {client_.get(), server_.get()};
  }

  // Returns the longest time for which a message was under way and none arrived.
  Duration Stream(Duration duration, const std::function<bool()>& done = nullptr) {
    Duration gap{};
    std::array<Time, 2> last = {now(), now()};
    std::array<uint64_t, 2> seen = {server_->received, client_->received};
    for (const Time end = now() + duration; now() < end && !(done && done());) {
      for (End* talker : talkers_) talker->Send();
      world_.RunFor(kTick);
      for (const int side : {0, 1}) {
        const End& from = side == 0 ? *client_ : *server_;
        const uint64_t received = (side == 0 ? *server_ : *client_).received;
        if (std::exchange(seen[side], received) != received || received == from.sent) {
          last[side] = now();
        }
        gap = std::max(gap, now() - last[side]);
      }
    }
    return gap;
  }

  // Returns how long it took.
  Duration StreamUntilOn(Path path) {
    const Time start = now();
    Stream(1000 * kSecond, [&] { return client_->Where() == NameOf(path); });
    EXPECT_EQ(client_->Where(), NameOf(path));
    return now() - start;
  }

  void ExpectNothingLost() {
    world_.RunFor(kSecond);
    EXPECT_EQ(server_->received, client_->sent);
    EXPECT_EQ(client_->received, server_->sent);
    for (const End* end : {client_.get(), server_.get()}) {
      EXPECT_EQ(end->down, NEAP_OK);
      EXPECT_EQ(end->undelivered, 0);
    }
  }

  void ExpectMoves(size_t failovers, size_t failbacks) {
    for (const End* end : {client_.get(), server_.get()}) {
      EXPECT_EQ(end->node.stats().failovers.get(), failovers);
      EXPECT_EQ(end->node.stats().failbacks.get(), failbacks);
      EXPECT_EQ(end->moves.size(), failovers + failbacks);
    }
  }

  Time now() const { return world_.network.now(); }

  sim::World world_;
  Network& network_ = world_.network;
  std::unique_ptr<End> server_;
  std::unique_ptr<End> client_;
  std::vector<End*> talkers_;
};

// ---- Moving away

TEST_F(FailoverTest, ASilentPathIsLeftInTimeAndBothEndsSaySo) {
  Start();
  EXPECT_LE(Stream(kSecond), kTick);
  EXPECT_EQ(network_.dials(kSpare), 0);
  network_.SetSilent(kFirst, true);
  const Duration gap = Stream(2 * kSecond);
  EXPECT_GE(gap, kPathTimeout);
  EXPECT_LE(gap, kResumeTime);
  ExpectNothingLost();
  ExpectMoves(1, 0);
  EXPECT_EQ(client_->Where(), NameOf(kSpare));
  EXPECT_THAT(client_->moves, ElementsAre("failed over from tcp 192.0.2.1:1 to tcp 192.0.2.2:1"));
  EXPECT_THAT(server_->moves, ElementsAre("failed over from tcp 192.0.2.1:2 to tcp 192.0.2.2:2"));
  for (const End* end : {client_.get(), server_.get()}) {
    EXPECT_THAT(end->node.log, Contains(HasSubstr(end->moves[0])));
  }
}

TEST_F(FailoverTest, TwentyFlapsLoseNothing) {
  Start();
  for (int flap = 0; flap < 20; ++flap) {
    // What was swallowed before now arrives, long out of date.
    network_.SetSilent(kFirst, flap % 2 == 0);
    network_.SetSilent(kSpare, flap % 2 != 0);
    EXPECT_LE(Stream(600 * kMillisecond + flap * 37 * kMillisecond), kResumeTime) << flap;
  }
  ExpectNothingLost();
  ExpectMoves(20, 0);
}

TEST_F(FailoverTest, RdmaGivesWayToTcpAndIsTakenUpAgain) {
  Start(Options({kVerbs, kTcp}), Options({kVerbs, kTcp}));
  EXPECT_EQ(client_->Where(), NameOf(kRdma));
  network_.SetSilent(kRdma, true);
  EXPECT_LE(Stream(30 * kSecond), kResumeTime);
  EXPECT_EQ(client_->Where(), NameOf(kFirst));

  network_.Heal();
  EXPECT_LE(Stream(kFailback - kTick), kTick);
  EXPECT_EQ(client_->Where(), NameOf(kFirst));
  EXPECT_LE(Stream(5 * kFailback), kTick) << "the way back interrupts nothing";
  EXPECT_EQ(client_->Where(), NameOf(kRdma));
  ExpectNothingLost();
  ExpectMoves(1, 1);
  EXPECT_THAT(server_->moves.back(), HasSubstr("failed back from tcp 192.0.2.1:2 to verbs"));
  EXPECT_EQ(network_.open_links(kRdma), 1);
  EXPECT_EQ(network_.open_links(kFirst), 0);
}

TEST_F(FailoverTest, OnlyTransportsThatBothAllowAreTried) {
  Start(Options({kVerbs}, {1}), Options({kVerbs, kTcp}));
  network_.SetSilent(kRdma, true);
  StreamUntilOn({kServer, 1, kVerbs});
  EXPECT_EQ(network_.dials(kFirst) + network_.dials(kSpare), 0);
}

TEST_F(FailoverTest, TheBestPathThatAnswersIsTaken) {
  Start(Options({kVerbs, kTcp}, {1, 2}), Options({kVerbs, kTcp}));
  network_.SetSilent(kRdma, true);
  network_.SetSilent({kServer, 1, kVerbs}, true);
  EXPECT_LE(Stream(kSecond), kResumeTime);
  EXPECT_EQ(client_->Where(), NameOf({kServer, 2, kVerbs}));
  ExpectMoves(1, 0);
}

TEST_F(FailoverTest, ABlackHoleHoldsNothingUpAfterALinkHasDied) {
  Start(Options({kTcp}, {1, 2}));
  Stream(kSecond);
  network_.SetSilent(kFirst, true);
  network_.SetSilent(kSpare, true);
  client_->node.engine().ResetLink(client_->peer);
  EXPECT_LE(Stream(kSecond), kPathTimeout * 5 / 8 + kTick);
  EXPECT_EQ(client_->Where(), NameOf(kThird));
  ExpectNothingLost();
}

TEST_F(FailoverTest, APathThatRefusesIsLeftSooner) {
  Start();
  Stream(kSecond);
  network_.SetBroken(kFirst, true);
  EXPECT_LE(Stream(kSecond), kPathTimeout / 8 + 2 * kTick);
  ExpectNothingLost();
  ExpectMoves(1, 0);
}

TEST_F(FailoverTest, ABlackHoleDoesNotHoldUpTheFirstLink) {
  network_.SetSilent(kRdma, true);
  const Time start = now();
  Start(Options({kVerbs, kTcp}), Options({kVerbs, kTcp}));
  EXPECT_LE(now() - start, kResumeTime);
  ExpectMoves(0, 0);
  network_.Heal();
  StreamUntilOn(kRdma);
  ExpectNothingLost();
  ExpectMoves(0, 1);
}

TEST_F(FailoverTest, AnOutageOfAllPathsEndsWithTheFirstThatReturns) {
  Start();
  network_.SetBroken(kFirst, true);
  network_.SetBroken(kSpare, true);
  Stream(10 * kSecond);
  EXPECT_LT(network_.dials(kSpare), 50);
  network_.SetBroken(kSpare, false);
  EXPECT_LE(StreamUntilOn(kSpare), 600 * kMillisecond);
  ExpectNothingLost();
}

TEST_F(FailoverTest, WithoutAnyPathTheConnectionEndsOnTime) {
  Start();
  network_.SetSilent(kFirst, true);
  network_.SetSilent(kSpare, true);
  const Time start = now();
  client_->Send();
  ASSERT_TRUE(world_.RunUntil([&] { return client_->down != NEAP_OK; }));
  EXPECT_EQ(client_->down, NEAP_TIMED_OUT);
  EXPECT_LE(abs(now() - start - Config().peer_timeout), Config().link_timeout / 4);
  EXPECT_EQ(network_.open_links(kFirst) + network_.open_links(kSpare), 0);
}

TEST_F(FailoverTest, AClosingConnectionStillMovesToFlush) {
  Start();
  network_.SetSilent(kFirst, true);
  client_->Send();
  client_->node.engine().Disconnect(client_->peer, kSecond);
  world_.RunFor(kSecond);
  EXPECT_EQ(server_->received, 1);
  EXPECT_EQ(client_->down, NEAP_CLOSED);
  EXPECT_EQ(server_->down, NEAP_PEER_CLOSED);
}

TEST_F(FailoverTest, AReadGoesOnOverAnotherPath) {
  Start();
  std::string source(8 * kMiB, '\0');
  for (size_t at = 0; at < source.size(); ++at) source[at] = static_cast<char>(at * at >> 7);
  std::string target(source.size(), '\0');
  const Segment from{source.data(), source.size()};
  const Segment to{target.data(), target.size()};
  // The dialler has nothing queued, and only serves.
  AskPayload ask;
  Engine& owner = client_->node.engine();
  Engine& reader = server_->node.engine();
  ASSERT_EQ(owner.RegisterBuffer(from), NEAP_OK);
  ASSERT_EQ(reader.RegisterBuffer(to), NEAP_OK);
  ASSERT_EQ(owner.Expose(client_->peer, from, NEAP_EXPOSE_READ, ask.cookie), NEAP_OK);
  ASSERT_EQ(reader.Transfer(kPort, server_->peer, /*write=*/false, ask, {&to, 1}, {}), NEAP_OK);
  world_.RunFor(500 * kMicrosecond);
  ASSERT_EQ(server_->done, 0);
  network_.SetSilent(kFirst, true);
  EXPECT_TRUE(world_.RunUntil([&] { return server_->done == 1; }, kResumeTime + 20 * kMillisecond));
  EXPECT_TRUE(target == source);
  world_.Crash(kClient);  // Before the buffers go.
  world_.Crash(kServer);
}

// ---- Staying

TEST_F(FailoverTest, AListenerWithAShortHandshakeIsStillMovedBackTo) {
  sim::NodeOptions server = Options({kTcp}, {1});
  server.config.link_timeout = kPathTimeout / 8;
  Start(server);
  network_.SetBroken(kFirst, true);
  StreamUntilOn(kSpare);
  network_.Heal();
  EXPECT_LE(StreamUntilOn(kFirst), 2 * kFailback);
}

TEST_F(FailoverTest, ALinkThatComesStraightBackIsNoMove) {
  Start();
  for (End* end : {client_.get(), server_.get()}) {
    Stream(kSecond);
    end->node.engine().ResetLink(end->peer);
  }
  EXPECT_LE(Stream(kSecond), kTick);
  ExpectNothingLost();
  ExpectMoves(0, 0);
  EXPECT_EQ(network_.dials(kFirst), 3);
  EXPECT_EQ(network_.dials(kSpare), 0);
}

TEST_F(FailoverTest, APauseOfEitherEndIsNoMove) {
  Start();
  for (End* end : {server_.get(), client_.get()}) {
    for (Duration pause = 300 * kMillisecond; pause < 9 * kSecond; pause += pause / 4) {
      end->node.frozen_until = now() + pause;
      Stream(pause + kSecond);
      ASSERT_THAT(client_->moves, IsEmpty()) << pause;
    }
  }
  EXPECT_GT(network_.dials(kSpare), 10);
  ExpectNothingLost();
  ExpectMoves(0, 0);
  EXPECT_EQ(network_.open_links(kFirst), 1);
  EXPECT_EQ(network_.open_links(kSpare), 0);
}

// ---- A dialler with nothing to send

TEST_F(FailoverTest, ADiallerThatOnlyReceivesNoticesInTime) {
  Start();
  talkers_ = {server_.get()};
  Stream(20 * kSecond);
  network_.SetSilent(kFirst, true);
  EXPECT_LE(Stream(2 * kSecond), kResumeTime);
  ExpectNothingLost();
}

TEST_F(FailoverTest, AReplyThatIsSlowToComeIsNotHeldUpLonger) {
  Start();
  client_->Send();
  world_.RunFor(Config().link_timeout - kSecond);
  network_.SetSilent(kFirst, true);
  server_->Send();
  EXPECT_TRUE(world_.RunUntil([&] { return client_->received == 1; }, kResumeTime));
}

TEST_F(FailoverTest, AnIdleDiallerCostsLittleAndNoticesBeforeTheListenerGivesUp) {
  Start();
  Stream(kSecond);
  world_.RunFor(10 * kSecond);
  const Counter& sent = client_->node.stats().transports[kTcp].sent_bytes;
  const uint64_t before = sent.get();
  world_.RunFor(10 * Config().peer_timeout);
  EXPECT_LE(sent.get() - before, 20 * kFrameHeaderSize);

  const uint64_t probed = sent.get();
  ASSERT_TRUE(world_.RunUntil([&] { return sent.get() != probed; }));
  world_.RunFor(kTick);
  network_.SetSilent(kFirst, true);
  server_->Send();
  world_.RunFor(Config().peer_timeout / 2);
  ExpectNothingLost();
}

// ---- Moving back

TEST_F(FailoverTest, APathThatKeepsFailingWaitsEverLongerAndIsForgivenInTime) {
  Start();
  talkers_ = {};
  const auto flap = [&] {
    network_.SetBroken(kFirst, true);
    StreamUntilOn(kSpare);
    network_.Heal();
    return StreamUntilOn(kFirst);
  };
  for (const int factor : {1, 2, 4, 8, 16, 32, 64, 64}) {
    const Duration away = flap();
    EXPECT_GE(away, factor * kFailback);
    EXPECT_LE(away, (factor + 1) * kFailback);
  }
  world_.RunFor(7 * 12 * kFailback);
  EXPECT_LE(flap(), 2 * kFailback);
  ExpectNothingLost();
  ExpectMoves(9, 9);
}

TEST_F(FailoverTest, APathThatComesAndGoesIsNotReturnedTo) {
  Start();
  for (int round = 0; round < 20; ++round) {
    network_.SetSilent(kFirst, true);
    Stream(kSecond);
    network_.Heal();
    EXPECT_LE(Stream(kFailback - kSecond), kTick);
  }
  ExpectNothingLost();
  ExpectMoves(1, 0);
}

TEST_F(FailoverTest, OfTwoBetterPathsOnlyTheBestIsReturnedTo) {
  Start(Options({kTcp}, {1, 2}));
  network_.SetSilent(kFirst, true);
  network_.SetSilent(kSpare, true);
  StreamUntilOn(kThird);
  network_.SetSilent(kSpare, false);
  Stream(kSecond);
  network_.Heal();
  StreamUntilOn(kFirst);
  ExpectNothingLost();
  ExpectMoves(1, 1);
}

TEST_F(FailoverTest, APathThatNeverWorkedIsSoonHardlyTried) {
  network_.SetBroken(kRdma, true);
  Start(Options({kVerbs, kTcp}), Options({kVerbs, kTcp}));
  world_.RunFor(3600 * kSecond);
  EXPECT_LE(network_.dials(kRdma), 15);
  ExpectMoves(0, 0);
  EXPECT_THAT(client_->node.log, IsEmpty());
  EXPECT_THAT(server_->node.log, IsEmpty());
  network_.Heal();
  world_.RunFor(258 * kFailback);
  EXPECT_EQ(client_->Where(), NameOf(kRdma));
}

// ---- Whoever else answers

TEST_F(FailoverTest, AnotherNodeAtAnAdvertisedAddressIsABadPath) {
  for (const char* cluster : {"neap", "another"}) {
    sim::NodeOptions options = Options();
    options.config.cluster = cluster;
    const End other(world_, kOther, options);
    network_.Heal();
    network_.Divert(kSpare, kOther);
    Start(Options({kTcp}, {1, 2}));
    network_.SetBroken(kFirst, true);
    StreamUntilOn(kThird);
    Stream(60 * kSecond);
    ExpectNothingLost();
    EXPECT_EQ(other.node.stats().peers.get(), 0);
    EXPECT_THAT(client_->node.log, Contains(HasSubstr("passing over 192.0.2.2:1")).Times(1));
    for (const uint16_t host : {kOther, kClient, kServer}) world_.Crash(host);
  }
}

TEST_F(FailoverTest, ANodeThatTakesOverTheAdvertisedAddressInUseIsNoRestart) {
  const End other(world_, kOther, Options());
  Start(Options({kTcp}, {1, 2}));
  network_.SetBroken(kFirst, true);
  StreamUntilOn(kSpare);
  network_.Divert(kSpare, kOther);
  network_.CutAll();
  StreamUntilOn(kThird);
  ExpectNothingLost();
}

TEST_F(FailoverTest, AnotherNodeAtTheDialledAddressIsARestartOnlyWithoutALink) {
  const End other(world_, kOther, Options());
  Start();
  network_.Divert(kFirst, kOther);
  network_.SetSilent(kFirst, true);
  StreamUntilOn(kSpare);
  network_.SetSilent(kFirst, false);
  Stream(60 * kSecond);
  ExpectNothingLost();
  EXPECT_EQ(client_->Where(), NameOf(kSpare));

  network_.SetBroken(kSpare, true);
  world_.RunFor(kPathTimeout);
  EXPECT_EQ(client_->down, NEAP_PEER_RESTARTED);
}

TEST_F(FailoverTest, ARestartIsSeenFromAnAdvertisedPath) {
  Start();
  network_.SetSilent(kFirst, true);
  StreamUntilOn(kSpare);
  network_.Heal();
  server_ = std::make_unique<End>(world_, kServer, Options({kTcp}, {1}));
  world_.RunFor(kPathTimeout);
  EXPECT_EQ(client_->down, NEAP_PEER_RESTARTED);
}

TEST_F(FailoverTest, AnAddressThatLeadsElsewhereIsNeverDialled) {
  for (const char* text : {"127.0.0.1:9", "127.1.2.3:9", "0.0.0.0:9", "0.0.0.1:9", "169.254.1.1:9",
                           "224.0.0.1:9", "255.255.255.255:9", "[::1]:9", "[::]:9",
                           "[::ffff:127.0.0.1]:9", "[fe80::1%1]:9", "[ff02::1]:9"}) {
    const Address address = *Address::Parse(text);
    sim::NodeOptions options = Options({kTcp}, {1});
    options.config.advertise.insert(options.config.advertise.begin(), address);
    network_.Heal();
    Start(options);
    network_.SetSilent(kFirst, true);
    StreamUntilOn(kSpare);
    EXPECT_EQ(network_.dials(Network::PathTo(address, kTcp)), 0) << text;
    for (const uint16_t host : {kClient, kServer}) world_.Crash(host);
  }
}

TEST(Hello, HoldsAtMostEightAddresses) {
  const Hello hello{.advertised = std::vector(20, Network::AddressOf(kServer))};
  EXPECT_EQ(DecodeHello(Encode(hello)).value_or(Hello()).advertised.size(), kMaxAdvertised);
}

// ---- A dialler that is played by hand

class RawTrialTest : public FailoverTest {
 protected:
  using Link = std::shared_ptr<sim::Wire>;

  RawTrialTest() {
    server_ = std::make_unique<End>(world_, kServer, Options({kTcp}, {1}));
    main_ = Dial(kFirst, /*trial=*/false);
    Write(main_, {.type = FrameType::kSynced});
  }

  void Write(const Link& link, FrameHeader header, const std::string& payload = {}) {
    network_.Send(*link, 0, Frame{header, payload}.Sealed());
    world_.RunFor(kMillisecond);
  }

  Link Dial(Path path, bool trial = true, uint64_t id = 7) {
    Link link = network_.Connect(kClient, path);
    Write(link, {.type = FrameType::kHello, .sequence = kMagic},
          Encode({.cluster = "neap",
                  .incarnation = 5,
                  .dialler_id = id,
                  .generation = 3,
                  .frame_size = kMinFrameSize,
                  .fragment_size = kMinFrameSize,
                  .max_flows = 1,
                  .trial = trial,
                  .address_number = path.rail}));
    return link;
  }

  static bool Closed(const Link& link) { return link->pipes[1].closed; }

  Link main_;
};

TEST_F(RawTrialTest, TrialLinksAreCappedAndExpire) {
  std::vector<Link> trials(10);
  for (Link& trial : trials) trial = Dial(kSpare);
  EXPECT_EQ(network_.open_links(kSpare), 2);
  EXPECT_FALSE(Closed(trials.back()));
  world_.RunFor(Config().peer_timeout);
  EXPECT_EQ(network_.open_links(kSpare), 0);
  EXPECT_FALSE(Closed(main_));
}

TEST_F(RawTrialTest, ATrialLinkMakesNoConnection) {
  Dial(kSpare, /*trial=*/true, /*id=*/9);
  EXPECT_EQ(server_->node.stats().handshakes_unknown.get(), 1);
  EXPECT_EQ(server_->node.stats().peers.get(), 1);
}

TEST_F(RawTrialTest, ATrialLinkCarriesNothingButProbes) {
  for (const FrameType type : {FrameType::kPacked, FrameType::kStatus, FrameType::kSynced,
                               FrameType::kProbeReply, FrameType::kGoodbye, FrameType::kAsk}) {
    const Link trial = Dial(kSpare);
    Write(trial, {.type = type});
    EXPECT_TRUE(Closed(trial));
  }
  EXPECT_EQ(server_->node.stats().protocol_errors.get(), 6);
  EXPECT_FALSE(Closed(main_));
}

TEST_F(RawTrialTest, OnlyALaterLinkCanBePromotedAndTheOldOneIsClosedFirst) {
  const Link stale = Dial(kSpare);
  Write(stale, {.type = FrameType::kPromote, .sequence = 3});
  EXPECT_TRUE(Closed(stale));
  EXPECT_FALSE(Closed(main_));

  const Link later = Dial(kSpare);
  Write(later, {.type = FrameType::kPromote, .sequence = 4});
  EXPECT_TRUE(Closed(main_));
  Write(later, {.type = FrameType::kSynced});
  EXPECT_EQ(server_->moves.size(), 1);
}

}  // namespace
}  // namespace neap::core
