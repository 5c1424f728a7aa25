// One-sided transfers where it takes a fake clock or a broken network. What every transport must do
// is in the conformance suite.
#include "tests/sim/engine_fixture.h"
#include "tests/sim/played_link.h"

namespace neap::core {
namespace {

class OneSidedTest : public EngineTest {
 protected:
  neap_cookie Expose(std::string& bytes, uint32_t flags) {
    neap_cookie cookie{};
    server_.peer = server_.ups.at(0).peer;
    EXPECT_EQ(server_.engine.Expose(server_.peer, {bytes.data(), bytes.size()}, flags, cookie),
              NEAP_OK);
    return cookie;
  }
  neap_status Start(bool write, const neap_cookie& cookie, std::string& local,
                    const neap_transfer_options& options = {}) {
    const Segment segment{local.data(), local.size()};
    return client_.engine.Transfer(kPort, client_.peer, write, {cookie}, {&segment, 1}, options);
  }
  void ExpectOutcome(size_t index, uint16_t outcome, neap_status cause = NEAP_OK) {
    ASSERT_TRUE(Await(client_.outcomes, index + 1));
    EXPECT_EQ(client_.outcomes[index].outcome, outcome) << index;
    EXPECT_EQ(client_.outcomes[index].cause, cause) << index;
  }

  static constexpr neap_transfer_options kAttached{.flags = NEAP_TRANSFER_ATTACH,
                                                   .remote_port = kPort};
  // Before the nodes, which may point into them to the end.
  std::string remote_ = PatternAt(0, 4 * kMiB);
  std::string local_ = std::string(4 * kMiB, 'l');
  App& server_ = Add(kServer);
  App& client_ = AddClient();
};

TEST_F(OneSidedTest, ACookieForOneUseLastsThroughLinksThatAreShorterThanItsTransfer) {
  world_.network.conditions.cut_every = 300 * kKiB;
  const std::string original = remote_;
  ASSERT_EQ(Start(false, Expose(remote_, NEAP_EXPOSE_READ | NEAP_EXPOSE_ONCE), local_), NEAP_OK);
  ExpectOutcome(0, NEAP_DELIVERED);
  EXPECT_TRUE(local_ == original);

  remote_.assign(remote_.size(), 'r');
  ASSERT_EQ(Start(true, Expose(remote_, NEAP_EXPOSE_WRITE | NEAP_EXPOSE_ONCE), local_, kAttached),
            NEAP_OK);
  ASSERT_TRUE(Await(server_.messages, 1));
  EXPECT_TRUE(remote_ == original);
  EXPECT_EQ(server_.node.stats().exposures.get(), 0);
  ExpectOutcome(1, NEAP_DELIVERED);
  EXPECT_GT(client_.node.stats().reconnects.get(), 10);
}

TEST_F(OneSidedTest, ASlowReadOutlastsThePeerTimeoutWhileItsLinksBreak) {
  world_.network.SetUplink(kServer, {.rate = 100 * kKiB});
  ASSERT_EQ(Start(false, Expose(remote_, NEAP_EXPOSE_READ), local_), NEAP_OK);
  for (int round = 0; round < 60 && client_.outcomes.empty(); ++round) {
    world_.RunFor(4 * kSecond);
    client_.engine.ResetLink(client_.peer);
  }
  ExpectOutcome(0, NEAP_DELIVERED);
}

TEST_F(OneSidedTest, AListOfSegmentsThatCanNeverFitTheBudgetIsRefused) {
  App& small = AddClient(kClient + 1, {.budget = 4 * kMiB, .max_message_size = kKiB});
  neap_cookie cookie{};
  ASSERT_EQ(server_.engine.Expose(server_.ups.back().peer, {remote_.data(), remote_.size()},
                                  NEAP_EXPOSE_WRITE, cookie),
            NEAP_OK);
  const std::vector<Segment> many(NEAP_MAX_SEND_SEGMENTS, {local_.data(), 1});
  for (const neap_transfer_options& options : {neap_transfer_options{}, kAttached}) {
    EXPECT_EQ(small.engine.Transfer(kPort, small.peer, true, {cookie}, many, options),
              NEAP_TOO_LARGE);
  }
  // This one is larger than the reserve for sending, and yet fits.
  ASSERT_EQ(
      small.engine.Transfer(kPort, small.peer, true, {cookie}, std::span(many).first(20'000), {}),
      NEAP_OK);
  ASSERT_TRUE(Await(small.outcomes, 1));
  EXPECT_EQ(small.outcomes[0].outcome, NEAP_DELIVERED);
}

TEST_F(OneSidedTest, AWriteWhoseAnswerWasLostIsNotRepeated) {
  local_.resize(100);
  const neap_cookie cookie = Expose(remote_, NEAP_EXPOSE_WRITE);
  world_.network.SetPartition(kServer, kClient, true);
  Start(true, cookie, local_);
  ASSERT_TRUE(world_.RunUntil([&] { return remote_.starts_with(local_); }));
  remote_[0] = '!';
  server_.engine.Revoke(server_.peer, cookie);
  client_.engine.ResetLink(client_.peer);
  world_.network.Heal();
  ExpectOutcome(0, NEAP_DELIVERED);
  EXPECT_EQ(remote_[0], '!');
}

TEST_F(OneSidedTest, RevokingInMidWriteStopsItAtOnce) {
  const neap_cookie cookie = Expose(remote_, NEAP_EXPOSE_WRITE);
  Start(true, cookie, local_, kAttached);
  client_.Send("behind");
  ASSERT_TRUE(world_.RunUntil([&] { return remote_[0] == 'l'; }));
  EXPECT_EQ(server_.engine.Revoke(server_.peer, cookie), NEAP_OK);
  const std::string frozen = remote_;
  ExpectOutcome(0, NEAP_UNKNOWN, NEAP_BAD_COOKIE);
  world_.RunFor(kSecond);
  EXPECT_TRUE(remote_ == frozen);
  EXPECT_NE(remote_.back(), 'l');
  ASSERT_EQ(server_.messages.size(), 1);
  EXPECT_EQ(server_.messages[0].text, "behind");
}

TEST_F(OneSidedTest, ReleasingABufferRevokesEveryRangeThatOverlapsItAndNoOther) {
  Engine& owner = server_.engine;
  const neap_peer peer = server_.ups.at(0).peer;
  struct Case {
    size_t start;
    size_t end;
    bool revoked;
    neap_cookie cookie;
  };
  std::vector<Case> cases = {{0, 100, false},  {0, 101, true},   {50, 300, true},
                             {100, 200, true}, {199, 300, true}, {200, 300, false}};
  for (Case& each : cases) {
    const Segment range{&remote_[each.start], each.end - each.start};
    ASSERT_EQ(owner.Expose(peer, range, NEAP_EXPOSE_WRITE, each.cookie), NEAP_OK);
  }
  ASSERT_EQ(owner.RegisterBuffer({&remote_[100], 100}), NEAP_OK);
  ASSERT_EQ(owner.ReleaseBuffer(&remote_[100]), NEAP_OK);
  for (const Case& each : cases) {
    EXPECT_EQ(owner.Revoke(peer, each.cookie), each.revoked ? NEAP_NOT_FOUND : NEAP_OK)
        << each.start << " to " << each.end;
  }
}

TEST_F(OneSidedTest, DeadlineAndCancelDoNotWaitForThePeer) {
  const neap_cookie cookie = Expose(remote_, NEAP_EXPOSE_READ | NEAP_EXPOSE_WRITE);
  Partition(true);
  Start(false, cookie, local_, {.tag = 1, .deadline_ns = NanosOf(now() + kMillisecond)});
  Start(true, cookie, local_, {.flags = NEAP_TRANSFER_ATTACH, .tag = 2, .remote_port = kPort});
  world_.RunFor(2 * kMillisecond);
  ASSERT_EQ(client_.outcomes.size(), 1);
  ExpectOutcome(0, NEAP_FAILED, NEAP_DEADLINE);
  EXPECT_EQ(client_.engine.Cancel(kPort, client_.peer, 2), NEAP_OK);
  world_.RunFor(kMillisecond);
  ASSERT_EQ(client_.outcomes.size(), 2);
  ExpectOutcome(1, NEAP_UNKNOWN, NEAP_CANCELLED);

  Partition(false);
  world_.RunFor(kSecond);
  EXPECT_EQ(local_.find_first_not_of('l'), std::string::npos) << "a failed read wrote";
  EXPECT_TRUE(server_.messages.empty());
  EXPECT_EQ(client_.outcomes.size(), 2);
}

TEST_F(OneSidedTest, ADeadPeerEndsItsTransfersAndItsExposures) {
  const neap_cookie cookie = Expose(remote_, NEAP_EXPOSE_READ);
  Partition(true);
  size_t count = 0;
  while (Start(false, cookie, local_) == NEAP_OK) ++count;
  EXPECT_EQ(count, 256);
  ASSERT_TRUE(Await(client_.downs, 1, Config().peer_timeout + kSecond));
  ASSERT_EQ(client_.outcomes.size(), count);
  ExpectOutcome(count - 1, NEAP_FAILED, NEAP_UNREACHABLE);
  EXPECT_TRUE(client_.writables.empty());
  ASSERT_TRUE(Await(server_.downs, 1));
  EXPECT_EQ(server_.node.stats().exposures.get(), 0);
}

TEST_F(OneSidedTest, CloseFlushesTransfers) {
  Start(true, Expose(remote_, NEAP_EXPOSE_WRITE), local_);
  client_.engine.Close(kSecond);
  ASSERT_TRUE(Await(client_.downs, 1));
  ExpectOutcome(0, NEAP_DELIVERED);
  EXPECT_TRUE(remote_ == local_);
}

TEST_F(OneSidedTest, TransfersAndMessagesShareTheLinkAndUrgentOnesGoFirst) {
  const neap_cookie cookie = Expose(remote_, NEAP_EXPOSE_WRITE);
  client_.Bind(kPort + 1, {.flags = NEAP_PORT_URGENT});
  for (int n = 0; n < 8; ++n) Start(true, cookie, local_);
  client_.Send(std::string(kMiB, 'm'));
  world_.RunFor(200 * kMicrosecond);
  client_.engine.Send(kPort + 1, client_.peer, kPort, {}, {});
  ASSERT_TRUE(Await(server_.messages, 2));
  EXPECT_EQ(server_.messages[0].remote_port, kPort + 1);
  EXPECT_TRUE(client_.outcomes.empty()) << "the message waited for a whole transfer";

  // Nor does a flood of either kind starve the transfers.
  const std::string payload(64 * kKiB, 'u');
  const Segment segment{payload.data(), payload.size()};
  server_.node.on_event = nullptr;
  EXPECT_TRUE(world_.RunUntil(
      [&] {
        client_.Flood(64 * kKiB);
        while (client_.engine.Send(kPort + 1, client_.peer, kPort, {&segment, 1}, {}) == NEAP_OK) {
        }
        return !client_.outcomes.empty();
      },
      100 * kMillisecond));
}

TEST_F(OneSidedTest, BadCallsGetAnErrorAndNoOutcome) {
  neap_cookie cookie = Expose(remote_, NEAP_EXPOSE_READ);
  std::string none;
  EXPECT_EQ(Start(false, cookie, none), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(Start(false, cookie, local_, {.flags = 2}), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(Start(false, cookie, local_, {.flags = NEAP_TRANSFER_ATTACH, .segment_count = 1}),
            NEAP_INVALID_ARGUMENT);
  const Segment huge{local_.data(), size_t{NEAP_MAX_TRANSFER} + 1};
  EXPECT_EQ(client_.engine.Transfer(kPort, client_.peer, false, {cookie}, {&huge, 1}, {}),
            NEAP_TOO_LARGE);
  const Segment range{remote_.data(), 1};
  Engine& owner = server_.engine;
  EXPECT_EQ(owner.Expose(server_.peer, range, NEAP_EXPOSE_ONCE, cookie), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(owner.Expose(server_.peer, {range.data, SIZE_MAX}, NEAP_EXPOSE_READ, cookie),
            NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(owner.Expose(server_.peer + 1, range, NEAP_EXPOSE_READ, cookie), NEAP_NO_SUCH_PEER);
  world_.RunFor(kSecond);
  EXPECT_TRUE(client_.outcomes.empty());
}

}  // namespace
}  // namespace neap::core
