#include "tools/neap/verify.h"

#include <algorithm>

#include "gtest/gtest.h"
#include "tools/neap/histogram.h"

namespace neap::perf {
namespace {

constexpr uint64_t kSeed = 7;
constexpr uint64_t kCount = 6;

struct Datagram {
  std::vector<std::byte> header;
  std::vector<std::byte> payload;
};

class VerifyTest : public testing::TestWithParam<size_t> {
 protected:
  std::vector<Datagram> Make(const std::vector<uint64_t>& numbers = {0, 1, 2, 3, 4, 5},
                             uint64_t seed = kSeed) const {
    std::vector<Datagram> datagrams;
    for (const uint64_t number : numbers) {
      const Stamp stamp = Stamp::Of(seed, number);
      const Bytes header = std::as_bytes(std::span(&stamp, 1));
      const Bytes payload = sender_.At(stamp);
      datagrams.push_back({{header.begin(), header.end()}, {payload.begin(), payload.end()}});
    }
    return datagrams;
  }

  // Payloads arrive in pieces, as they do in pages.
  Faults Check(const std::vector<Datagram>& datagrams) const {
    Verifier verifier(receiver_, kSeed, GetParam(), kCount);
    for (const auto& [header, payload] : datagrams) {
      std::vector<Segment> segments;
      for (size_t at = 0; at < payload.size(); at += 4096) {
        segments.push_back({&payload[at], std::min<size_t>(4096, payload.size() - at)});
      }
      verifier.Check(header, segments);
    }
    return verifier.faults();
  }

 private:
  const Pattern sender_{GetParam()};
  const Pattern receiver_;
};

TEST_P(VerifyTest, AFaultlessRunPasses) { EXPECT_EQ(Check(Make()), Faults()); }

TEST_P(VerifyTest, FillWritesWhatAtGives) {
  const Pattern receiver;
  for (const auto& [header, payload] : Make()) {
    std::vector<std::byte> filled(payload.size());
    receiver.Fill(Stamp::In(header).value(), filled);
    EXPECT_EQ(filled, payload);
  }
}

TEST_P(VerifyTest, CatchesLoss) {
  EXPECT_EQ(Check(Make({1, 2, 3, 4, 5})), Faults{.lost = 1});
  EXPECT_EQ(Check(Make({0, 1, 4, 5})), Faults{.lost = 2});
  EXPECT_EQ(Check(Make({0, 1, 2, 3, 4})), Faults{.lost = 1});
  EXPECT_EQ(Check({}), Faults{.lost = kCount});
}

TEST_P(VerifyTest, CatchesDuplicates) {
  EXPECT_EQ(Check(Make({0, 1, 1, 2, 3, 4, 5, 0})), Faults{.duplicated = 2});
  EXPECT_EQ(Check(Make({0, 1, 1, 3, 4, 5})), (Faults{.lost = 1, .duplicated = 1}));
}

TEST_P(VerifyTest, CatchesReordering) {
  EXPECT_EQ(Check(Make({0, 2, 1, 3, 4, 5})), Faults{.reordered = 1});
  EXPECT_EQ(Check(Make({5, 2, 0, 4, 1, 3})), Faults{.reordered = 5});
  EXPECT_EQ(Check(Make({5, 2, 2, 1, 1})), (Faults{.lost = 3, .duplicated = 2, .reordered = 2}));
}

TEST_P(VerifyTest, CatchesAnyDamageToTheHeader) {
  const Faults one{.lost = 1, .corrupt = 1};
  std::vector<Datagram> datagrams = Make();
  for (std::byte& byte : datagrams[2].header) {
    byte ^= std::byte{1};
    EXPECT_EQ(Check(datagrams), one);
    byte ^= std::byte{1};
  }
  datagrams[2].header.pop_back();
  EXPECT_EQ(Check(datagrams), one);
  datagrams[2] = Make({2}, kSeed + 1).front();  // Another sender's.
  EXPECT_EQ(Check(datagrams), one);
}

TEST_P(VerifyTest, CatchesDamageToThePayload) {
  const size_t size = GetParam();
  const auto expect_caught = [&](auto damage) {
    std::vector<Datagram> datagrams = Make();
    damage(datagrams[3].payload);
    EXPECT_EQ(Check(datagrams), Faults{.corrupt = 1});
  };
  expect_caught([](auto& payload) { payload.emplace_back(); });
  if (size == 0) return;
  expect_caught([](auto& payload) { payload.pop_back(); });
  expect_caught([&](auto& payload) { payload = Make({4}).front().payload; });
  for (const size_t at : {size_t{0}, size / 2, size - 1}) {
    expect_caught([&](auto& payload) { payload[at] ^= std::byte{0x80}; });
  }
  if (size < 8192) return;
  expect_caught(
      [](auto& payload) { std::swap_ranges(&payload[0], &payload[4096], &payload[4096]); });
}

INSTANTIATE_TEST_SUITE_P(Sizes, VerifyTest, testing::Values(0, 1, 64, 200'000));

TEST(Histogram, IsExactForSmallValuesAndCloseForLargeOnes) {
  Histogram small;
  EXPECT_EQ(small.Quantile(0.5), 0U);
  for (uint64_t value = 1; value <= 2000; ++value) small.Add(value);
  EXPECT_EQ(small.Quantile(0.5), 1000U);
  EXPECT_EQ(small.Quantile(0.99), 1980U);
  EXPECT_EQ(small.Quantile(0.999), 1998U);

  for (const uint64_t value : {2047UL, 2048UL, 4095UL, 123'456'789UL, UINT64_MAX}) {
    Histogram large;
    large.Add(value);
    EXPECT_LE(large.Quantile(0.5), value);
    EXPECT_GE(large.Quantile(0.5), value - value / 1000);
  }
}

}  // namespace
}  // namespace neap::perf
