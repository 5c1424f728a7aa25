// A verified read or write whose bytes are wrong must be counted.
#include <gtest/gtest.h>

#include "tests/conformance/harness.h"
#include "tools/neap/borrower.h"
#include "tools/neap/lender.h"

namespace neap::perf {
namespace {

constexpr uint64_t kSeed = 7;
constexpr uint64_t kSize = 1000;

class LoanTest : public ::testing::TestWithParam<Mode> {
 protected:
  void SetUp() override {
    server_.keep = client_.keep = true;
    ASSERT_TRUE(cluster_.RunUntil([&] { return !server_.ups.empty(); }));
    const Peer client = server_.ups[0].peer;
    lender_.Ask(client, {.mode = GetParam(), .verify = 1, .seed = kSeed, .size = kSize});
    const std::string cookie = lender_.Lend().at(0).payload;
    ASSERT_TRUE(service_.Send(client, port_.number(), AsBytes(cookie)).ok());
    ASSERT_TRUE(cluster_.RunUntil([&] { return !client_.kept.empty(); }));
    borrower_.Open(client_.node, *client_.kept[0]);
  }

  void Move(uint64_t number) {
    const size_t count = client_.outcomes.size();
    ASSERT_TRUE(borrower_.Start(number).ok());
    ASSERT_TRUE(cluster_.RunUntil(
        [&] { return client_.outcomes.size() > count && server_.kept.size() > count; }));
  }

  // Has both ends check the `index`-th transfer that was made.
  void Check(size_t index) {
    borrower_.OnDelivered(client_.outcomes.at(index).tag - 1);
    EXPECT_TRUE(lender_.Check(*server_.kept.at(index), verifier_));
  }

  const uint64_t slots_ = Slots::BytesFor(kSize, /*verify=*/true) / kSize;
  const cli::PerfOptions options_{
      .mode = GetParam(), .size = kSize, .count = slots_ + 1, .verify = true};
  const Pattern pattern_;
  testing::Cluster cluster_;
  testing::TestNode& server_ = cluster_.AddServer();
  testing::TestNode& client_ = cluster_.Add();
  Port service_ = server_.node.Bind(kPort).value();
  Port port_ = client_.node.Bind(0).value();
  Peer peer_ = client_.node.Connect(server_.address).value();
  Lender lender_{server_.node, pattern_};
  Borrower borrower_{options_, pattern_, kSeed, port_};
  Verifier verifier_{pattern_, kSeed, kSize, options_.count};
};

TEST_P(LoanTest, ASlotServesAgainOnceItIsChecked) {
  Move(0);
  Check(0);
  Move(slots_);
  Check(1);
  EXPECT_EQ(verifier_.faults(), Faults{.lost = slots_ - 1});
  EXPECT_EQ(borrower_.faults(), Faults{.lost = slots_ - 1});
}

TEST_P(LoanTest, AnotherTransfersBytesAreCorrupt) {
  Move(0);
  Move(slots_);  // Too soon: a read finds the bytes of the first, and a write replaces them.
  Check(GetParam() == Mode::kRead ? 1 : 0);
  EXPECT_EQ(verifier_.faults().corrupt, 1);
  EXPECT_EQ(borrower_.faults().corrupt, 1);
}

TEST_P(LoanTest, ARepeatAndAnOvertakingAreCounted) {
  Move(1);
  Move(0);
  Move(0);
  for (size_t index = 0; index < 3; ++index) Check(index);
  EXPECT_EQ(verifier_.faults().reordered, 1);
  EXPECT_EQ(verifier_.faults().duplicated, 1);
}

INSTANTIATE_TEST_SUITE_P(Modes, LoanTest, ::testing::Values(Mode::kRead, Mode::kWrite));

}  // namespace
}  // namespace neap::perf
