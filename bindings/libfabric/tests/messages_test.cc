// Messages with and without tags, and what their completions say.
#include <algorithm>
#include <array>
#include <span>

#include "bindings/libfabric/tests/rig.h"

namespace neap::fabric::testing {
namespace {

// One on each side of every size at which the way of sending changes.
constexpr std::array<size_t, 7> kSizes = {
    0, 1, 16 * kKiB, 16 * kKiB + 1, 128 * kKiB, 128 * kKiB + 1, kMiB};

class Messages : public ProviderTest, public Pair {
 protected:
  Entry Peek(uint64_t tag, uint64_t flags, void* context = Context(9)) {
    const fi_msg_tagged message{.addr = FI_ADDR_UNSPEC, .tag = tag, .context = context};
    Must(fi_trecvmsg(b.endpoint, &message, flags));
    return b.Next();
  }
};

TEST_F(Messages, ArriveWholeWhetherExpectedOrNot) {
  for (const size_t size : kSizes) {
    for (const bool expected : {true, false}) {
      const Data sent = Pattern(size, size);
      Data got(size + 1, 0xee);
      const auto receive = [&] {
        Must(fi_trecv(b.endpoint, got.data(), got.size(), nullptr, 0, 0x500, 0xff, Context(2)));
      };
      if (expected) receive();
      Must(fi_tsenddata(a.endpoint, sent.data(), size, nullptr, ~size, 0, 0x512, Context(1)));
      if (!expected) Settle(), receive();

      const Entry entry = b.Next();
      EXPECT_EQ(entry.err, 0);
      EXPECT_EQ(entry.op_context, Context(2));
      EXPECT_EQ(entry.flags, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
      EXPECT_EQ(std::tuple(entry.len, entry.tag, entry.data, entry.source),
                std::tuple(size, 0x512, ~size, 0));
      EXPECT_EQ(got.back(), 0xee);
      EXPECT_TRUE(std::ranges::equal(std::span(got).first(size), sent)) << size;
      const Entry done = a.Next();
      EXPECT_EQ(std::tuple(done.err, done.op_context, done.flags),
                std::tuple(0, Context(1), FI_SEND | FI_TAGGED));
    }
  }
}

TEST_F(Messages, ListsAreGatheredAndScatteredAtOtherPlaces) {
  for (const size_t size : {kKiB, kMiB}) {
    Data sent = Pattern(size, 1);
    Data got(size);
    const std::array<iovec, 4> from = {{{sent.data(), 3},
                                        {nullptr, 0},
                                        {&sent[3], size / 2},
                                        {&sent[3 + size / 2], size / 2 - 3}}};
    const std::array<iovec, 3> into = {
        {{got.data(), 100}, {&got[100], size - 101}, {&got.back(), 1}}};
    Must(fi_recvv(b.endpoint, into.data(), nullptr, into.size(), FI_ADDR_UNSPEC, nullptr));
    Must(fi_sendv(a.endpoint, from.data(), nullptr, from.size(), 0, nullptr));
    EXPECT_EQ(b.Next().flags, FI_RECV | FI_MSG);
    EXPECT_EQ(a.Next().flags, FI_SEND | FI_MSG);
    EXPECT_TRUE(got == sent);
  }
}

TEST_F(Messages, OneThatIsTooLongIsTruncatedForItsReceiverAlone) {
  for (const size_t size : {kKiB, kMiB}) {
    const Data sent = Pattern(size, 1);
    Data got(11, 0xee);
    Must(fi_recv(b.endpoint, got.data(), 10, nullptr, 0, Context(2)));
    Must(fi_send(a.endpoint, sent.data(), size, nullptr, 0, nullptr));
    const Entry entry = b.Next();
    EXPECT_EQ(std::tuple(entry.err, entry.op_context, entry.len, entry.olen),
              std::tuple(FI_ETRUNC, Context(2), 10, size - 10));
    EXPECT_TRUE(std::equal(got.begin(), got.end() - 1, sent.begin()));
    EXPECT_EQ(got.back(), 0xee);
    EXPECT_EQ(a.Next().err, 0);
  }
}

TEST_F(Messages, TagsSourcesAndKindsDoNotMix) {
  Side c;
  c.Insert(b.name);
  const fi_addr_t third = b.Insert(c.name);
  Must(fi_recv(b.endpoint, nullptr, 0, nullptr, FI_ADDR_UNSPEC, Context(1)));
  Must(fi_trecv(b.endpoint, nullptr, 0, nullptr, third, 0, 0, Context(2)));
  Must(fi_trecv(b.endpoint, nullptr, 0, nullptr, FI_ADDR_UNSPEC, 1, 0, Context(3)));
  Must(fi_trecv(b.endpoint, nullptr, 0, nullptr, FI_ADDR_UNSPEC, 0, 0, Context(4)));
  Must(fi_tinject(a.endpoint, nullptr, 0, 0, 0));
  EXPECT_EQ(b.Next().op_context, Context(4));
  Must(fi_tinject(c.endpoint, nullptr, 0, 0, 0));
  const Entry entry = b.Next();
  EXPECT_EQ(std::tuple(entry.op_context, entry.source), std::tuple(Context(2), third));
  Must(fi_inject(a.endpoint, nullptr, 0, 0));
  EXPECT_EQ(b.Next().op_context, Context(1));
  EXPECT_TRUE(a.entries.empty());
}

TEST_F(Messages, AnInjectedBufferIsFreeAtOnceEvenBeforeThereIsAConnection) {
  Data buffer = Pattern(16 * kKiB, 1);
  Must(fi_inject(a.endpoint, buffer.data(), buffer.size(), 0));
  std::ranges::fill(buffer, 0);
  Must(fi_recv(b.endpoint, buffer.data(), buffer.size(), nullptr, 0, nullptr));
  EXPECT_EQ(b.Next().err, 0);
  EXPECT_TRUE(buffer == Pattern(16 * kKiB, 1));
}

TEST_F(Messages, AnEndpointReachesItself) {
  const fi_addr_t self = a.Insert(a.name);
  const Data sent = Pattern(kMiB, 1);
  Data got(kMiB);
  Must(fi_send(a.endpoint, sent.data(), kMiB, nullptr, self, nullptr));
  Must(fi_recv(a.endpoint, got.data(), kMiB, nullptr, self, nullptr));
  EXPECT_EQ(a.Next().err, 0);
  EXPECT_EQ(a.Next().err, 0);
  EXPECT_TRUE(got == sent);
}

TEST_F(Messages, APeekLeavesAClaimHidesAndADiscardDrops) {
  for (const size_t size : {kKiB, kMiB}) {
    EXPECT_EQ(Peek(5, FI_PEEK).err, FI_ENOMSG);
    const std::array sent = {Pattern(size, 0), Pattern(size + 1, 1), Pattern(size + 2, 2)};
    for (const Data& each : sent)
      Must(fi_tsend(a.endpoint, each.data(), each.size(), nullptr, 0, 5, nullptr));
    Settle();
    const Entry seen = Peek(5, FI_PEEK);
    EXPECT_EQ(std::tuple(seen.err, seen.len, seen.tag, seen.buf), std::tuple(0, size, 5, nullptr));
    EXPECT_EQ(Peek(5, FI_PEEK | FI_CLAIM, Context(1)).len, size);
    EXPECT_EQ(Peek(5, FI_PEEK | FI_DISCARD).len, size + 1);
    EXPECT_EQ(Peek(5, FI_PEEK | FI_CLAIM, Context(2)).len, size + 2);
    EXPECT_EQ(Peek(5, FI_PEEK).err, FI_ENOMSG);
    EXPECT_EQ(Peek(5, FI_CLAIM | FI_DISCARD, Context(2)).err, 0);

    Data got(size);
    const iovec into{got.data(), size};
    const fi_msg_tagged claim{.msg_iov = &into, .iov_count = 1, .context = Context(1)};
    Must(fi_trecvmsg(b.endpoint, &claim, FI_CLAIM));
    EXPECT_EQ(b.Next().op_context, Context(1));
    EXPECT_TRUE(got == sent[0]);
    EXPECT_EQ(fi_trecvmsg(b.endpoint, &claim, FI_CLAIM), -FI_EINVAL);
    for (size_t i = 0; i < sent.size(); ++i) EXPECT_EQ(a.Next().err, 0);
  }
}

TEST_F(Messages, ACancelledReceiveGetsAnErrorAndNoMessage) {
  for (const uintptr_t context : {1, 2})
    Must(fi_trecv(b.endpoint, nullptr, 0, nullptr, 0, 5, 0, Context(context)));
  Must(fi_cancel(&b.endpoint->fid, Context(1)));
  const Entry entry = b.Next();
  EXPECT_EQ(std::tuple(entry.err, entry.op_context, entry.flags),
            std::tuple(FI_ECANCELED, Context(1), FI_RECV | FI_TAGGED));
  Must(fi_tinject(a.endpoint, nullptr, 0, 0, 5));
  EXPECT_EQ(b.Next().op_context, Context(2));
  Must(fi_cancel(&b.endpoint->fid, Context(2)));
  b.Poll();
  EXPECT_TRUE(b.entries.empty());
}

TEST_F(Messages, AMultiReceiveBufferGoesBackWithItsLastCompletion) {
  const size_t minimum = 100;
  Must(fi_setopt(&b.endpoint->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum,
                 sizeof minimum));
  Data buffer(kMiB + 1099);
  const iovec into{buffer.data(), buffer.size()};
  const fi_msg message{&into, nullptr, 1, FI_ADDR_UNSPEC, Context(1)};
  Must(fi_recvmsg(b.endpoint, &message, FI_MULTI_RECV));

  // The small one is placed second, and complete first.
  const std::array sent = {Pattern(kMiB, 1), Pattern(1000, 2)};
  for (const Data& each : sent)
    Must(fi_send(a.endpoint, each.data(), each.size(), nullptr, 0, nullptr));
  for (const uint64_t release : {uint64_t{0}, uint64_t{FI_MULTI_RECV}}) {
    const Entry entry = b.Next();
    EXPECT_EQ(entry.flags, FI_RECV | FI_MSG | release);
    EXPECT_EQ(entry.buf, &buffer[entry.len == kMiB ? 0 : kMiB]);
  }
  EXPECT_TRUE(std::ranges::equal(std::span(buffer).first(kMiB), sent[0]));
  EXPECT_TRUE(std::ranges::equal(std::span(buffer).subspan(kMiB, 1000), sent[1]));
}

TEST_F(Messages, WhatDoesNotFitTheRestOfAMultiReceiveBufferGoesToTheNext) {
  const Data sent = Pattern(600, 1);
  for (int i = 0; i < 2; ++i) Must(fi_inject(a.endpoint, sent.data(), sent.size(), 0));
  Settle();
  std::array buffers = {Data(1000), Data(1000)};
  for (Data& buffer : buffers) {
    const iovec into{buffer.data(), buffer.size()};
    const fi_msg message{&into, nullptr, 1, FI_ADDR_UNSPEC, &buffer};
    Must(fi_recvmsg(b.endpoint, &message, FI_MULTI_RECV));
  }
  EXPECT_EQ(b.Next().buf, buffers[0].data());
  const Entry release = b.Next();
  EXPECT_EQ(std::tuple(release.flags, release.op_context),
            std::tuple(FI_MULTI_RECV, buffers.data()));
  const Entry second = b.Next();
  EXPECT_EQ(std::tuple(second.err, second.buf, second.len), std::tuple(0, buffers[1].data(), 600));
}

TEST_F(Messages, OnlyMatchCompleteWaitsForTheReceive) {
  const std::array<uint64_t, 4> levels = {FI_MATCH_COMPLETE, FI_DELIVERY_COMPLETE,
                                          FI_TRANSMIT_COMPLETE, FI_INJECT_COMPLETE};
  for (const uint64_t level : levels) {
    const fi_msg_tagged message{.tag = level, .context = Context(level)};
    Must(fi_tsendmsg(a.endpoint, &message, level));
  }
  for (size_t i = 1; i < levels.size(); ++i)
    EXPECT_NE(a.Next().op_context, Context(FI_MATCH_COMPLETE));
  Settle();
  EXPECT_TRUE(a.entries.empty());
  Must(fi_trecv(b.endpoint, nullptr, 0, nullptr, 0, FI_MATCH_COMPLETE, 0, nullptr));
  EXPECT_EQ(a.Next().op_context, Context(FI_MATCH_COMPLETE));
}

using Completions = ProviderTest;

TEST_F(Completions, SelectiveOnesAreStillCountedAndErrorsStillQueued) {
  std::vector<fid_cntr*> counters;
  Pair pair({.before_enabling =
                 [&](Side& side) {
                   counters.push_back(side.OpenCounter());
                   Must(fi_ep_bind(side.endpoint, &counters.back()->fid, FI_SEND | FI_RECV));
                 },
             .queue_flags = FI_SELECTIVE_COMPLETION});
  for (int i = 0; i < 3; ++i) Must(fi_recv(pair.b.endpoint, nullptr, 0, nullptr, 0, Context(i)));
  Must(fi_send(pair.a.endpoint, "", 0, nullptr, 0, Context(1)));
  Must(fi_inject(pair.a.endpoint, "", 0, 0));
  uint64_t flags = FI_TRANSMIT | FI_COMPLETION;
  Must(fi_control(&pair.a.endpoint->fid, FI_SETOPSFLAG, &flags));
  Must(fi_send(pair.a.endpoint, "too long", 8, nullptr, 0, Context(3)));

  EXPECT_EQ(pair.a.Next().op_context, Context(3));
  EXPECT_EQ(pair.b.Next().err, FI_ETRUNC);
  EXPECT_EQ(fi_cntr_wait(counters[0], 3, 60'000), 0);
  EXPECT_EQ(fi_cntr_wait(counters[0], 4, 1), -FI_ETIMEDOUT);
  EXPECT_EQ(fi_cntr_wait(counters[1], 3, 60'000), -FI_EAVAIL);
  EXPECT_EQ(fi_cntr_read(counters[1]), 2);
  EXPECT_EQ(fi_cntr_readerr(counters[1]), 1);
  EXPECT_TRUE(pair.a.entries.empty() && pair.b.entries.empty());
}

}  // namespace
}  // namespace neap::fabric::testing
