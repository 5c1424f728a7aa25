// A receive queue for each link, on soft-RoCE. It runs as verbs_test.cc does.
#include <gtest/gtest.h>

#include <cstdio>

#include "absl/algorithm/container.h"
#include "transports/verbs/test_fixture.h"

namespace neap::transports::verbs {
namespace {

constexpr VerbsOptions kPerLink{.receive_mode = ReceiveMode::kPerLink};
constexpr size_t kIdleLink = 4 * kReceive;

class PerLink : public Verbs {
 protected:
  // Streams both ways, and returns the most that the server had posted.
  size_t Stream(Rig& client, Rig& server, size_t count, size_t size) {
    for (Rig* rig : {&client, &server}) {
      for (End& end : rig->ends) end.Queue(count, size);
    }
    const size_t goal = server.ends.front().received + count;
    const auto served = [&](const End& end) { return end.received == goal; };
    size_t peak = 0;
    EXPECT_TRUE(Until([&] {
      peak = std::max<size_t>(peak, server.pool().posted_bytes.get());
      return absl::c_all_of(client.ends, served) && absl::c_all_of(server.ends, served);
    }));
    return peak;
  }
};

struct Pairing {
  const char* ring;
  ReceiveMode client;
};

class EachPairing : public PerLink, public testing::WithParamInterface<Pairing> {};
INSTANTIATE_TEST_SUITE_P(, EachPairing,
                         testing::Values(Pairing{"nsge", ReceiveMode::kShared},
                                         Pairing{"contiguous", ReceiveMode::kPerLink}),
                         [](const auto& pairing) { return std::string(pairing.param.ring); });

TEST_P(EachPairing, ALinkDeepensUnderLoadAndKeepsFourReceivesWhenIdle) {
  Rig& client = NewRig({.ring = GetParam().ring, .verbs = {.receive_mode = GetParam().client}});
  Rig& server = NewRig({.ring = GetParam().ring, .verbs = kPerLink});
  const Pair pair = Connect(client, server);
  server.Pass();
  const size_t idle = PinnedBytes();
  EXPECT_EQ(server.pool().posted_bytes.get(), kIdleLink);
  for (int burst = 0; burst < 2; ++burst) {
    EXPECT_GE(Stream(client, server, 300, 2000), 32 * kReceive);
    EXPECT_TRUE(ExchangeAllSizes(pair));
    ASSERT_TRUE(Until([&] { return PinnedBytes() == idle; })) << PinnedBytes() - idle;
    EXPECT_EQ(server.pool().posted_bytes.get(), kIdleLink);
  }
  // Then it sleeps.
  EXPECT_TRUE(Until([&] { return server.Pass() == core::kNever; }));
}

TEST_F(PerLink, BusyLinksShareTheExtrasAndAreGrantedOnlyWhatIsPosted) {
  constexpr size_t kLinks = 8;
  constexpr size_t kFrames = 200;
  const RigOptions options{.verbs = {.max_receives = 64, .receive_mode = ReceiveMode::kPerLink}};
  Rig& client = NewRig(options);
  Rig& server = NewRig(options);
  const core::Address address = server.Listen("192.0.2.1:0").value();
  for (size_t link = 0; link < kLinks; ++link) Connect(client, server, address);
  const size_t before = DeviceCounter("send_rnr_err");
  const size_t peak = Stream(client, server, kFrames, 900);
  const size_t refusals = DeviceCounter("send_rnr_err") - before;
  std::printf("%zu frames: %zu found no receive\n", 2 * kLinks * kFrames, refusals);
  EXPECT_GT(peak, kLinks * kIdleLink);
  EXPECT_LE(peak, kLinks * kIdleLink + 64 * kReceive);
  EXPECT_LE(refusals, 16 * kLinks);
}

// It would never give the extras back.
TEST_F(PerLink, APeerOfTheFirstReleaseGetsNoExtras) {
  adapter.first_release = true;
  Rig& client = NewRig();
  Rig& server = NewRig({.verbs = kPerLink});
  Connect(client, server);
  EXPECT_EQ(Stream(client, server, 100, 2000), kIdleLink);
}

TEST_F(PerLink, ALinkThatEndsUnderLoadGivesEverythingBack) {
  Rig& client = NewRig({.verbs = kPerLink});
  Rig& server = NewRig({.verbs = kPerLink});
  const core::Address address = server.Listen("192.0.2.1:0").value();
  const size_t bare = server.stats().registered_bytes.get();
  const Pair pair = Connect(client, server, address);
  pair.client.Queue(1000, 2000);
  ASSERT_TRUE(Until([&] { return pair.server.received >= 100; }));
  pair.server.link->Close();
  EXPECT_TRUE(Until([&] { return server.stats().registered_bytes.get() == bare; }));
  EXPECT_EQ(server.pool().posted_bytes.get(), 0U);
}

TEST_F(PerLink, LinksThatComeDuringALoadKeepNoneOfItsMemoryPinned) {
  Rig& client = NewRig();
  Rig& quiet = NewRig({.verbs = kPerLink});
  Rig& busy = NewRig({.verbs = kPerLink});
  for (Rig* server : {&quiet, &busy}) {
    const core::Address address = server->Listen("192.0.2.1:0").value();
    const Pair first = Connect(client, *server, address);
    for (int link = 0; link < 6; ++link) {
      ASSERT_TRUE(Transfer(first.client, first.server, server == &busy ? 60 : 0, 3000));
      Connect(client, *server, address);
    }
  }
  const size_t idle = quiet.stats().registered_bytes.get();
  EXPECT_TRUE(Until([&] { return busy.stats().registered_bytes.get() == idle; }));
}

TEST_F(PerLink, ReservesTakeAThirdOfTheBudgetAndThenLinksAreRefused) {
  Rig& client = NewRig();
  Rig& server = NewRig({.verbs = kPerLink, .budget = 6 * kMiB});
  const core::Address address = server.Listen("192.0.2.1:0").value();
  const Pair first = Connect(client, server, address);
  while (server.ends.size() < 2 * kMiB / kIdleLink) Connect(client, server, address);
  End* refused = client.Dial(address).value();
  ASSERT_TRUE(Until([&] { return !refused->closed.empty(); }));
  EXPECT_PRED2(Has, refused->closed, "receives for only 31 RDMA links");
  EXPECT_TRUE(ExchangeAllSizes(first));

  // Its place is free once its receives have been flushed, long before its queue pair goes.
  first.server.link->Close();
  ASSERT_TRUE(Until([&] { return server.pool().posted_bytes.get() == 30 * kIdleLink; }));
  EXPECT_TRUE(ExchangeAllSizes(Connect(client, server, address)));
}

TEST_F(PerLink, WithoutMemoryForExtrasTrafficGoesOnAndANewLinkSaysWhy) {
  Rig& client = NewRig({.verbs = kPerLink});
  Rig& server = NewRig({.verbs = kPerLink});
  const core::Address address = server.Listen("192.0.2.1:0").value();
  Connect(client, server, address);
  LimitLockedMemory(PinnedBytes());
  Stream(client, server, 50, kFrame);
  absl::Status status;
  for (int link = 0; link < 8 && status.ok(); ++link) status = client.Dial(address).status();
  EXPECT_EQ(core::CodeOf(status), NEAP_LOCKED_MEMORY) << status;
}

}  // namespace
}  // namespace neap::transports::verbs
