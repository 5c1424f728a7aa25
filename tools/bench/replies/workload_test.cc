#include "tools/bench/replies/workload.h"

#include <gtest/gtest.h>

#include <deque>
#include <set>

namespace neap::bench {
namespace {

class WorkloadTest : public testing::Test {
 protected:
  const Shape shape_{.reply_bytes = 512, .working_set_bytes = 2 << 20, .depth = 3};
  const WorkingSet set_{shape_};
  std::deque<Request> sent_;
  const Reader::Send send_ = [this](const Request& request) { sent_.push_back(request); };
};

TEST_F(WorkloadTest, VisitsEveryBlockBeforeAnyComesAgain) {
  const size_t blocks = shape_.working_set_bytes / shape_.reply_bytes;
  std::set<uint64_t> offsets;
  for (size_t i = 0; i < blocks; ++i) offsets.insert(shape_.OffsetOf(100 + i));
  EXPECT_EQ(offsets.size(), blocks);
  EXPECT_EQ(*offsets.rbegin(), shape_.working_set_bytes - shape_.reply_bytes);
}

TEST_F(WorkloadTest, KeepsItsDepthAndTakesRepliesThatAreCutAnywhere) {
  Reader reader(shape_, send_);
  reader.Start(shape_.reply_bytes);
  for (size_t cut = 0; cut < shape_.reply_bytes; ++cut) {
    ASSERT_FALSE(reader.done());
    ASSERT_EQ(sent_.size(), std::min<size_t>(shape_.depth, shape_.reply_bytes - cut));
    const Request request = sent_.back();
    sent_.pop_back();
    reader.Take(request.slot, set_.Read(request).first(cut));
    reader.Take(request.slot, set_.Read(request).subspan(cut));
  }
  EXPECT_TRUE(reader.done());
}

TEST_F(WorkloadTest, NoticesAnyWrongLine) {
  for (size_t at = 0; at < shape_.reply_bytes; at += 64) {
    Reader reader(shape_, send_);
    reader.Start(1);
    const std::span<const std::byte> right = set_.Read(sent_.back());
    std::vector<std::byte> reply(right.begin(), right.end());
    reply[at + 1] ^= std::byte{1};
    EXPECT_THROW(reader.Take(0, reply), std::runtime_error) << at;
  }
}

TEST_F(WorkloadTest, NoticesAnotherRequestsReplyAndARepeatedOne) {
  Reader reader(shape_, send_);
  reader.Start(2);
  EXPECT_THROW(reader.Take(0, set_.Read(sent_[1])), std::runtime_error);
  reader.Take(1, set_.Read(sent_[1]));
  EXPECT_THROW(reader.Take(1, set_.Read(sent_[1])), std::runtime_error);
}

}  // namespace
}  // namespace neap::bench
