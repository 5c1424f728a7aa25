// The transport against the habits of real adapters, as the double plays them. It runs as
// verbs_test.cc does.
#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "transports/verbs/survey.h"
#include "transports/verbs/test_fixture.h"

namespace neap::transports::verbs {
namespace {

std::string Survey(const VerbsOptions& options = {}) {
  std::string lines;
  SurveyRdma({}, 0, options, [&](int /*level*/, const char* line) { lines += line; });
  return lines;
}

struct Family {
  const char* name;
  AdapterDouble (*personality)();
  bool shares_receives;
};

class EachFamily : public Verbs, public testing::WithParamInterface<Family> {
 protected:
  void SetUp() override { adapter = GetParam().personality(); }
};
INSTANTIATE_TEST_SUITE_P(, EachFamily,
                         testing::Values(Family{"mlx5", AdapterDouble::Mlx5, true},
                                         Family{"hns", AdapterDouble::Hns, true},
                                         Family{"bnxt_re", AdapterDouble::BnxtRe, false},
                                         Family{"irdma", AdapterDouble::Irdma, false}),
                         [](const auto& family) { return std::string(family.param.name); });

TEST_P(EachFamily, CarriesFramesAndOutlivesItsLinks) {
  Rig& client = NewRig();
  Rig& server = NewRig();
  const core::Address address = server.Listen("192.0.2.1:0").value();
  const Pair first = Connect(client, server, address);
  EXPECT_EQ(adapter.shared_queue_count, GetParam().shares_receives ? 2U : 0U);
  EXPECT_PRED2(Has, Survey(), GetParam().shares_receives ? "with a shared" : "for each link");
  EXPECT_EQ(Has(Survey(), "lets any queue pair try a key"), adapter.ignores_access_flags);
  EXPECT_TRUE(ExchangeAllSizes(first));
  EXPECT_GT(adapter.inline_sends, 0U);
  EXPECT_EQ(adapter.refused_inline_sends, 0U);

  // What the first link has found out about the device is not tried again.
  adapter.refused_queue_pairs = 0;
  const Pair second = Connect(client, server, address);
  EXPECT_EQ(adapter.refused_queue_pairs, 0U);
  first.client.link->Close();
  ASSERT_TRUE(Until([&] { return !first.server.closed.empty(); }));
  adapter.cut_next_frame = true;
  second.client.Queue(1, kFrame);
  ASSERT_TRUE(Until([&] { return !second.client.closed.empty(); }));
  EXPECT_TRUE(ExchangeAllSizes(Connect(client, server, address)));
}

TEST_P(EachFamily, AFailedDeviceBreaksItsLinksAndIsOpenedAgain) {
  Rig& client = NewRig();
  Rig& server = NewRig();
  const core::Address address = server.Listen("192.0.2.1:0").value();
  const Pair pair = Connect(client, server, address);
  adapter.removed = true;
  RaiseEvent(IBV_EVENT_DEVICE_FATAL);
  ASSERT_TRUE(Until([&] { return server.stats().registered_bytes.get() == 0; }));
  adapter.removed = false;
  EXPECT_PRED2(Has, pair.server.closed, "rxe0 has failed");
  EXPECT_EQ(server.memory->pools().records().footprint().in_use, 0U);
  adapter.fail_next_open = true;  // Its firmware is still starting.
  EXPECT_EQ(core::CodeOf(server.Listen("192.0.2.1:0").status()), NEAP_NO_DEVICE);
  EXPECT_TRUE(ExchangeAllSizes(Connect(client, server, address)));
}

TEST_F(Verbs, AnAccessErrorBreaksThatLinkAlone) {
  adapter = AdapterDouble::Mlx5();
  Rig& client = NewRig();
  Rig& server = NewRig();
  const core::Address address = server.Listen("192.0.2.1:0").value();
  const Pair bystander = Connect(client, server, address);
  const Pair pair = Connect(client, server, address);
  RaiseEvent(IBV_EVENT_QP_ACCESS_ERR);
  ASSERT_TRUE(Until([&] { return !pair.client.closed.empty(); }));
  EXPECT_PRED2(Has, pair.server.closed, "access violation");
  EXPECT_TRUE(ExchangeAllSizes(bystander));
}

TEST_F(Verbs, ARefusedInlineSendGoesFromAPageAndTheLinkLives) {
  adapter = AdapterDouble::Hns();
  adapter.vendor = 0;  // Neap cannot tell that it has this habit.
  const Pair pair = Connect(NewRig(), NewRig());
  ASSERT_TRUE(Widen(pair));
  for (const size_t size : {1, 40, 41, 5000, 2, 180, 3}) pair.client.Queue(1, size);
  EXPECT_TRUE(Drain(pair.client, pair.server));
  EXPECT_TRUE(ExchangeAllSizes(pair));
  EXPECT_EQ(adapter.refused_inline_sends, 2U);  // One for each node.
}

TEST_F(Verbs, AListenerStartsAgainAfterItsBondHasFailedOver) {
  Rig& client = NewRig();
  Rig& server = NewRig();
  const core::Address address = server.Listen("192.0.2.1:0").value();
  adapter.fail_over_bond = true;
  ASSERT_TRUE(client.Dial(address).ok());
  ASSERT_TRUE(Until([&] { return Has(server.log, "listening for RDMA"); }));
  EXPECT_TRUE(ExchangeAllSizes(Connect(client, server, address)));
}

TEST_F(Verbs, DoctorAndANodeRefuseADeviceAlikeAndTheNodeRemembers) {
  adapter = AdapterDouble::Irdma();
  const VerbsOptions shared{.receive_mode = ReceiveMode::kShared};
  Rig& rig = NewRig({.verbs = shared});
  const absl::Status status = rig.Listen("192.0.2.1:0").status();
  EXPECT_EQ(core::CodeOf(status), NEAP_NO_DEVICE);
  EXPECT_EQ(rig.Dial(*core::Address::Parse("192.0.2.1:9")).status(), status);
  EXPECT_EQ(adapter.opens, 1U);
  EXPECT_PRED2(Has, Survey(shared), ("passed over: " + std::string(status.message())).c_str());
  EXPECT_FALSE(Has(Survey(shared), "usable"));
}

TEST_F(Verbs, AReceiveThatTheProviderDropsComesBackOnceTheLinksAreGone) {
  adapter = AdapterDouble::BnxtRe();
  adapter.crashes_with_shared_queue = false;  // As from release 64.
  Rig& client = NewRig();
  Rig& server = NewRig({.verbs = {.receive_mode = ReceiveMode::kShared}});
  const core::Address address = server.Listen("192.0.2.1:0").value();
  const Pair pair = Connect(client, server, address);
  adapter.cut_next_frame = true;
  pair.client.Queue(1, kFrame);
  ASSERT_TRUE(Until([&] { return adapter.queue_pairs == 0; }));
  EXPECT_EQ(adapter.posted_receives, VerbsOptions().min_receives);
  EXPECT_TRUE(ExchangeAllSizes(Connect(client, server, address)));
}

TEST_F(Verbs, ARecallLosesNoReceiveToAProviderThatErasesCompletions) {
  adapter = AdapterDouble::Mlx5();
  Rig& client = NewRig();
  Rig& server = NewRig();
  const Pair pair = Connect(client, server);
  const size_t idle = PinnedBytes();
  ASSERT_TRUE(Deepen(pair, server, 48));
  EXPECT_TRUE(Until([&] { return PinnedBytes() == idle && adapter.queue_pairs == 2; }));
  EXPECT_EQ(adapter.posted_receives, 2 * VerbsOptions().min_receives);
}

TEST_F(Verbs, AdaptersAgreeOnTheirOwnOptions) {
  adapter = AdapterDouble::Mlx5();
  Rig& client = NewRig();
  const core::Address address = NewRig().Listen("192.0.2.1:0").value();
  adapter.options = 0b011;
  const End* end = client.Dial(address).value();
  adapter.options = 0b110;  // The server's.
  ASSERT_TRUE(Until([&] { return end->open; }));
  EXPECT_EQ(adapter.agreed_options, std::vector<uint32_t>(2, 0b010));
}

TEST_F(Verbs, AKernelOnWhichForkIsUnsafeIsWarnedOf) {
  EXPECT_FALSE(Has(Survey(), "RDMAV_FORK_SAFE"));
  adapter.fork_is_unsafe = true;
  Rig& rig = NewRig();
  ASSERT_TRUE(rig.Listen("0.0.0.0:0").ok());
  EXPECT_PRED2(Has, rig.log, "RDMAV_FORK_SAFE");
  EXPECT_EQ(absl::c_count(rig.log, '\n'), 1);
  EXPECT_PRED2(Has, Survey(), "RDMAV_FORK_SAFE");
}

// ---- Slow commands ----

// Each command takes longer than a pass allows for them all.
class SlowFirmware : public Verbs {
 protected:
  static RigOptions Options() { return {.command_time = kMillisecond}; }
  void SlowDown() { adapter.command_time = std::chrono::milliseconds(60); }
};

TEST_F(SlowFirmware, APassMakesOrEndsOneQueuePair) {
  constexpr size_t kLinks = 6;
  Rig& client = NewRig();
  Rig& server = NewRig(Options());
  const core::Address address = server.Listen("192.0.2.1:0").value();
  for (size_t link = 0; link < kLinks; ++link) ASSERT_TRUE(client.Dial(address).ok());
  ASSERT_TRUE(verbs::Run({&client}, [&] { return adapter.requests == kLinks; }));
  SlowDown();
  const auto one_at_a_time = [&](size_t goal) {
    size_t before = adapter.queue_pairs;
    return verbs::Run({&server}, [&] {
      EXPECT_LE(std::max(before, adapter.queue_pairs) - std::min(before, adapter.queue_pairs), 1U);
      return (before = adapter.queue_pairs) == goal;
    });
  };
  EXPECT_TRUE(one_at_a_time(2 * kLinks));
  for (End& end : server.ends) end.link->Close();
  EXPECT_TRUE(one_at_a_time(kLinks));
}

TEST_F(SlowFirmware, APassRegistersOneLoanAndCopiesTheRest) {
  Rig& client = NewRig(Options());
  Rig& server = NewRig();
  const core::Address address = server.Listen("192.0.2.1:0").value();
  const std::vector<Pair> pairs = {Connect(client, server, address),
                                   Connect(client, server, address)};
  std::vector<std::byte> bytes(256 * kKiB);
  const core::Segment all{bytes.data(), bytes.size()};
  core::Body* body =
      client.memory->bodies().NewBorrowed(client.memory->send_account(), 0, {&all, 1});
  for (const Pair& pair : pairs) pair.client.Queue(*body);
  const size_t before = client.stats().registered_bytes.get();
  SlowDown();
  client.Pass();
  adapter.command_time = {};
  EXPECT_GE(client.stats().registered_bytes.get(), before + bytes.size());
  EXPECT_LT(client.stats().registered_bytes.get(), before + 2 * bytes.size());
  EXPECT_GT(pairs[1].client.written, 0U);
  // The frames of the two links have the same numbers, and so the same bytes.
  for (const Pair& pair : pairs) EXPECT_TRUE(Drain(pair.client, pair.server));
  ASSERT_TRUE(Until([&] { return body->references() == 1; }));
  client.memory->bodies().Unref(body);
}

TEST_F(Verbs, ACrowdThatHangsUpDoesNotAskAboutThePortEachTime) {
  constexpr size_t kLinks = 40;
  Rig& client = NewRig();
  Rig& server = NewRig();
  const core::Address address = server.Listen("192.0.2.1:0").value();
  for (size_t link = 0; link < kLinks; ++link) Connect(client, server, address);
  adapter.port_queries = 0;
  const core::Time start = client.clock->Now();
  for (End& end : client.ends) end.link->Close();
  const auto periods = static_cast<size_t>((client.clock->Now() - start) / (20 * kMillisecond));
  EXPECT_LE(adapter.port_queries, periods + 1);
}

// ---- Registrations ----

TEST_F(Verbs, TheProfileSaysFromWhatSizeBorrowedBytesAreRegistered) {
  Rig& server = NewRig();
  const core::Address address = server.Listen("192.0.2.1:0").value();
  const std::vector<std::byte> bytes(64 * kKiB);
  Rig& usual = NewRig();
  Rig& eager = NewRig({.verbs = {.min_loan = 64 * kKiB}});
  EXPECT_FALSE(SendsInPlace(usual, Connect(usual, server, address), bytes));
  EXPECT_TRUE(SendsInPlace(eager, Connect(eager, server, address), bytes));
}

TEST_F(Verbs, BytesThatCannotBePinnedKeepNoOthersFromIt) {
  Rig& client = NewRig();
  const Pair pair = Connect(client, NewRig());
  const std::vector<std::byte> file(256 * kKiB);
  const std::vector<std::byte> heap(256 * kKiB);
  adapter.unpinnable = file.data();
  // Both are queued at once, so that no pause could end between them.
  const core::Segment all{file.data(), file.size()};
  core::Body* body =
      client.memory->bodies().NewBorrowed(client.memory->send_account(), 0, {&all, 1});
  ASSERT_TRUE(Widen(pair));
  pair.client.Queue(*body);
  EXPECT_TRUE(SendsInPlace(client, pair, heap));
  client.memory->bodies().Unref(body);
}

TEST_F(Verbs, OnlyWhatPeersCanReachIsStrictlyOrderedAndLargeRangesKeepTheirHugePages) {
  const Pair pair = Connect(NewRig(), NewRig());
  ASSERT_TRUE(ExchangeAllSizes(pair));
  EXPECT_EQ(adapter.strictly_ordered, 0U);
  const std::vector<std::byte> range(2 * kMiB);
  for (uint64_t exposure = 1; exposure <= 3; ++exposure) {
    core::DirectAccess& access = *pair.server.link->direct();
    const core::RemoteKey key =
        access.Grant(exposure, {range.data(), range.size()}, NEAP_EXPOSE_WRITE).value();
    EXPECT_EQ(key.address % (2 * kMiB), reinterpret_cast<uintptr_t>(range.data()) % (2 * kMiB));
    access.Withdraw(exposure);
  }
  EXPECT_EQ(adapter.strictly_ordered, 3U);
}

}  // namespace
}  // namespace neap::transports::verbs
