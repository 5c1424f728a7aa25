// More unexpected messages than the receiver has room for.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <list>
#include <optional>
#include <random>

#include "bindings/libfabric/tests/rig.h"

namespace neap::fabric::testing {
namespace {

constexpr size_t kBudget = 16 * kMiB;

// Only the receiver is short of memory, so that the sender takes all that the tests post.
class Unexpected : public ProviderTest {
 protected:
  Unexpected() {
    UseProfile("memory: {budget: " + std::to_string(kBudget) + "}");
    b_.emplace();
    a_.Insert(b_->name);
    b_->Insert(a_.name);
  }
  ~Unexpected() override { a_.CloseEndpoint(); }

  void Send(const Data& data, uint64_t tag, size_t count = 1) const {
    for (size_t i = 0; i < count; ++i)
      Must(fi_tsenddata(a_.endpoint, data.data(), data.size(), nullptr, i, 0, tag, Context(tag)));
  }
  Entry Receive(Data& into, uint64_t tag, uint64_t flags = 0) {
    const iovec part{into.data(), into.size()};
    const fi_msg_tagged message{&part, nullptr, 1, FI_ADDR_UNSPEC, tag, 0, Context(tag)};
    Must(fi_trecvmsg(b_->endpoint, &message, flags));
    return b_->Next();
  }
  void ReceiveAll(const Data& sent, uint64_t tag, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      Data got(sent.size());
      ASSERT_EQ(Receive(got, tag).data, i);
      ASSERT_TRUE(got == sent);
    }
  }

  Side a_;
  std::optional<Side> b_;
};

TEST_F(Unexpected, AHundredLargeOnesWaitAtTheirSender) {
  const Data large = Pattern(kMiB, 1);
  Data awaited = Pattern(8, 2);
  Send(large, 1, 100);
  Send(awaited, 2);
  EXPECT_EQ(Receive(awaited, 2).len, 8);
  EXPECT_EQ(a_.Next().op_context, Context(2));
  EXPECT_TRUE(a_.entries.empty());
  ReceiveAll(large, 1, 100);
}

TEST_F(Unexpected, SmallOnesFarBeyondTheBudgetDoNotBlockTheAwaitedOne) {
  const Data small = Pattern(8 * kKiB, 1);
  const size_t count = 2 * kBudget / small.size();
  Data awaited = Pattern(kMiB, 2);
  Send(small, 1, count);
  Send(awaited, 2);
  Data got(kMiB);
  EXPECT_EQ(Receive(got, 2).len, kMiB);
  EXPECT_TRUE(got == awaited);
  // A send completes when its receiver has it, so these are all that the receiver holds.
  Until([&] { return !a_.entries.empty() && a_.entries.back().op_context == Context(2); });
  EXPECT_LT(a_.entries.size() * small.size(), kBudget / 4);
  ReceiveAll(small, 1, count);
}

TEST_F(Unexpected, APeekFindsAndClaimsWhatWaitsAtTheSender) {
  const Data small = Pattern(64, 1);
  Data got(small.size());
  Send(small, 1, 10'000);
  Send(small, 2, 2);
  Until([&] { return Receive(got, 2, FI_PEEK).err == 0; });
  EXPECT_EQ(Receive(got, 3, FI_PEEK).err, FI_ENOMSG);
  EXPECT_EQ(Receive(got, 2, FI_PEEK | FI_DISCARD).data, 0);
  EXPECT_EQ(Receive(got, 2, FI_PEEK | FI_CLAIM).data, 1);
  EXPECT_EQ(Receive(got, 2, FI_PEEK).err, FI_ENOMSG);
  EXPECT_EQ(Receive(got, 2, FI_CLAIM).data, 1);
  EXPECT_TRUE(got == small);
}

TEST_F(Unexpected, AReceiveThatWaitsGetsAMessageThatIsSentBehindTheFloodLater) {
  const Data small = Pattern(64, 1);
  Data got(small.size());
  Send(small, 1, 10'000);
  Send(small, 2);
  Must(fi_trecv(b_->endpoint, nullptr, 0, nullptr, 0, 3, 0, Context(3)));
  Receive(got, 2);
  // This peek ends only when all that waits has been searched.
  EXPECT_EQ(Receive(got, 4, FI_PEEK).err, FI_ENOMSG);
  Send({}, 3);
  EXPECT_EQ(b_->Next().op_context, Context(3));
}

TEST_F(Unexpected, AFloodLeavesAnotherSenderItsRoom) {
  const Data small = Pattern(kKiB, 1);
  Data got(small.size());
  Send(small, 1, 10'000);
  Send(small, 2);
  Receive(got, 2);
  Side c;
  c.Insert(b_->name);
  for (int i = 0; i < 100; ++i)
    Must(fi_tsend(c.endpoint, small.data(), kKiB, nullptr, 0, 1, nullptr));
  for (int i = 0; i < 100; ++i) EXPECT_EQ(c.Next().err, 0);
}

TEST_F(Unexpected, ASendThatStillWaitsCanBeCancelled) {
  const Data small = Pattern(8 * kKiB, 1);
  Send(small, 1, 1000);
  Send(small, 2);
  Must(fi_cancel(&a_.endpoint->fid, Context(2)));
  a_.Poll();
  EXPECT_EQ(std::ranges::count(a_.entries, FI_ECANCELED, &Entry::err), 1);
  ReceiveAll(small, 1, 1000);
  Data got;
  EXPECT_EQ(Receive(got, 2, FI_PEEK).err, FI_ENOMSG);
}

TEST_F(Unexpected, ASenderTakesNoMoreThanItsBudgetAndLosesNone) {
  const Data sent = Pattern(16 * kKiB, 1);
  UseProfile("memory: {budget: 128MiB}");
  Side c;
  c.Insert(b_->name);
  size_t count = 0;
  while (count < 8192 && fi_tinjectdata(c.endpoint, sent.data(), sent.size(), count, 0, 1) == 0)
    ++count;
  EXPECT_GE(count * sent.size(), 24 * kMiB);
  EXPECT_LT(count * sent.size(), (128 * kMiB + kBudget) / 4);

  // What is not injected still gets through, and so does what goes to another peer.
  Data got(8);
  Must(fi_tsend(c.endpoint, sent.data(), got.size(), nullptr, 0, 2, nullptr));
  EXPECT_EQ(Receive(got, 2).err, 0);
  Must(fi_inject(c.endpoint, sent.data(), sent.size(), c.Insert(a_.name)));
  ReceiveAll(sent, 1, count);
}

TEST_F(Unexpected, ClaimsBeyondTheBudgetStayAtTheirSender) {
  const Data sent = Pattern(100 * kKiB, 1);
  const size_t count = kBudget / sent.size();
  Send(sent, 1, count);
  fi_msg_tagged message{.addr = FI_ADDR_UNSPEC, .tag = 1};
  for (size_t i = 0; i < count; ++i) {
    message.context = Context(i + 1);
    Until([&] {
      return fi_trecvmsg(b_->endpoint, &message, FI_PEEK | FI_CLAIM) == 0 && b_->Next().err == 0;
    });
  }
  for (size_t i = count; i-- > 0;) {
    Data got(sent.size());
    const iovec into{got.data(), got.size()};
    message = {.msg_iov = &into, .iov_count = 1, .context = Context(i + 1)};
    Must(fi_trecvmsg(b_->endpoint, &message, FI_CLAIM));
    ASSERT_EQ(b_->Next().data, i);
    ASSERT_TRUE(got == sent);
  }
}

TEST_F(Unexpected, APeekForOneSenderDoesNotWaitForTheSearchOfAnother) {
  const Data small = Pattern(64, 1);
  Data got(small.size());
  Send(small, 1, 10'000);
  Send(small, 2);
  Receive(got, 2);
  const fi_msg_tagged message{.addr = b_->Insert(b_->name), .tag = 3};
  Must(fi_trecvmsg(b_->endpoint, &message, FI_PEEK));
  fi_cq_err_entry error{};
  ASSERT_EQ(fi_cq_readerr(b_->queue, &error, 0), 1);
  EXPECT_EQ(error.err, FI_ENOMSG);
}

TEST_F(Unexpected, PeersThatHaveGoneIdleGiveTheirCreditBack) {
  const Data sent = Pattern(8 * kKiB, 1);
  std::list<Side> idle;
  // Verbs lock memory for each node, and a process may have little of that.
  const size_t count = std::getenv("FI_NEAP_IFACE") != nullptr ? 2 : 40;
  while (idle.size() < count) {
    Side& side = idle.emplace_back();
    side.Insert(b_->name);
    for (size_t i = 0; i < 100; ++i)
      Must(fi_tinjectdata(side.endpoint, sent.data(), sent.size(), i, 0, 1));
    ReceiveAll(sent, 1, 100);
    side.polled = false;
  }
  // These complete only if there is room to store them.
  Send(sent, 2, 30);
  for (int i = 0; i < 30; ++i) EXPECT_EQ(a_.Next().err, 0);
}

// With one sender, who gets what does not depend on timing: each receive, in the order of posting,
// gets the first message that matches it and that no earlier one got.
TEST_F(Unexpected, MatchingKeepsItsOrderWhateverWaitsWhere) {
  constexpr size_t kCount = 1500;
  constexpr std::array<size_t, 8> kMix = {0, 8, 8, 500, 9000, 16'384, 100'000, 200'000};
  std::mt19937_64 random(1);  // NOLINT(cert-msc*): the test is to be repeatable.
  const Data source = Pattern(kMix.back() + kCount, 1);
  struct Sent {
    size_t index, size;
    uint64_t tag;
  };
  std::list<Sent> unmatched;
  for (size_t i = 0; i < kCount; ++i)
    unmatched.push_back({i, kMix[random() % kMix.size()], random() % 256});
  const std::vector<Sent> messages(unmatched.begin(), unmatched.end());

  size_t sent = 0;
  size_t posted = 0;
  size_t received = 0;
  std::vector<Data> buffers(kCount);
  Until([&] {
    // The sender runs well ahead, and at times a receive is for a message that is yet to be sent.
    for (size_t n = random() % 40; n > 0 && sent < kCount; --n, ++sent) {
      const Sent& next = messages[sent];
      Must(
          fi_tsenddata(a_.endpoint, &source[sent], next.size, nullptr, sent, 0, next.tag, nullptr));
    }
    for (size_t n = random() % 4; n > 0 && posted < kCount && posted < received + 20;
         --n, ++posted) {
      const uint64_t tag =
          std::next(unmatched.begin(), static_cast<long>(random() % unmatched.size()))->tag;
      const uint64_t ignore = random() % 3 == 0 ? random() % 256 : 0;
      const auto due = std::ranges::find_if(
          unmatched, [&](const Sent& each) { return ((each.tag ^ tag) & ~ignore) == 0; });
      Data& buffer = buffers[due->index] = Data(due->size);
      Must(fi_trecv(b_->endpoint, buffer.data(), buffer.size(), nullptr, 0, tag, ignore,
                    Context(due->index)));
      unmatched.erase(due);
    }
    for (; !b_->entries.empty(); b_->entries.pop_front(), ++received) {
      const Entry& entry = b_->entries.front();
      EXPECT_EQ(std::tuple(entry.err, entry.op_context), std::tuple(0, Context(entry.data)));
      const Data got = std::move(buffers[entry.data]);
      EXPECT_TRUE(std::equal(got.begin(), got.end(), &source[entry.data]));
    }
    return received == kCount || HasFailure();
  });
  a_.CloseEndpoint();
  b_.reset();
}

}  // namespace
}  // namespace neap::fabric::testing
