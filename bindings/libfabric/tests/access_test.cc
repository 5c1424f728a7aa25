// Reads and writes of registered memory.
#include <algorithm>
#include <array>
#include <csignal>
#include <thread>

#include "bindings/libfabric/tests/rig.h"

namespace neap::fabric::testing {
namespace {

constexpr uint64_t kBoth = FI_REMOTE_READ | FI_REMOTE_WRITE;

class Access : public ProviderTest, public Pair {};

TEST_F(Access, WritesAndReadsTouchOnlyTheirRange) {
  Data memory(2 * kMiB);
  b.Register(memory, 7, kBoth);
  for (const size_t size : {size_t{0}, size_t{1}, 16 * kKiB, 16 * kKiB + 1, kMiB}) {
    std::ranges::fill(memory, 0);
    const Data sent = Pattern(size, size);
    Must(fi_writedata(a.endpoint, sent.data(), size, nullptr, 42, 0, 100, 7, Context(1)));
    const Entry written = a.Next();
    EXPECT_EQ(std::tuple(written.err, written.op_context, written.flags),
              std::tuple(0, Context(1), FI_RMA | FI_WRITE));
    const Entry notice = b.Next();
    EXPECT_EQ(std::tuple(notice.op_context, notice.flags, notice.data),
              std::tuple(nullptr, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, 42));
    Data expected(memory.size());
    std::ranges::copy(sent, &expected[100]);
    EXPECT_TRUE(memory == expected) << size;

    Data got(size);
    const std::array<iovec, 2> into = {
        {{got.data(), size / 3}, {got.data() + size / 3, size - size / 3}}};
    Must(fi_readv(a.endpoint, into.data(), nullptr, into.size(), 0, 100, 7, Context(2)));
    const Entry read = a.Next();
    EXPECT_EQ(std::tuple(read.err, read.flags), std::tuple(0, FI_RMA | FI_READ));
    EXPECT_TRUE(got == sent) << size;
  }
}

TEST_F(Access, WhatARegionDoesNotAllowFailsAlone) {
  Data memory(kMiB, 1);
  b.Register(memory, 1, FI_REMOTE_READ);
  b.Register(memory, 2, FI_REMOTE_WRITE);
  b.Register(memory, 3, FI_SEND | FI_RECV);
  b.Close(b.Register(memory, 4, kBoth));
  for (const size_t size : {kKiB, kMiB}) {
    Data local(size, 2);
    for (const auto& [offset, key] : std::vector<std::pair<uint64_t, uint64_t>>{
             {0, 1}, {0, 3}, {0, 4}, {kMiB - size + 1, 2}, {UINT64_MAX, 2}}) {
      Must(fi_write(a.endpoint, local.data(), size, nullptr, 0, offset, key, nullptr));
      EXPECT_EQ(a.Next().err, FI_EACCES) << offset << " " << key;
    }
    Must(fi_read(a.endpoint, local.data(), size, nullptr, 0, 0, 2, nullptr));
    EXPECT_EQ(a.Next().err, FI_EACCES);
    Must(fi_read(a.endpoint, local.data(), size, nullptr, 0, 0, 1, nullptr));
    EXPECT_EQ(a.Next().err, 0);
    EXPECT_TRUE(local == Data(size, 1));
  }
  fid_mr* twin = nullptr;
  EXPECT_EQ(fi_mr_reg(b.domain, memory.data(), 1, kBoth, 0, 1, 0, &twin, nullptr), -FI_ENOKEY);
}

TEST_F(Access, FarMoreThanTheWindowAreTaken) {
  constexpr size_t kCount = 300;
  constexpr size_t kSize = 20'000;
  Data memory(kCount * kSize);
  fid_cntr* writes = b.OpenCounter();
  Must(fi_mr_bind(b.Register(memory, 1, kBoth), &writes->fid, FI_REMOTE_WRITE));
  const Data sent = Pattern(memory.size(), 1);
  for (size_t at = 0; at < sent.size(); at += kSize) {
    Must(fi_inject_write(a.endpoint, &sent[at], 100, 0, at, 1));
    Must(fi_write(a.endpoint, &sent[at + 100], kSize - 100, nullptr, 0, at + 100, 1, nullptr));
  }
  Until([&] { return fi_cntr_read(writes) == 2 * kCount && a.entries.size() == kCount; });
  EXPECT_TRUE(memory == sent);
}

TEST_F(Access, AClosedRegionIsNotTouchedByAWriteThatHadBegun) {
  const Data sent(16 * kMiB, 1);
  Data memory(sent.size());
  fid_mr* region = b.Register(memory, 1, kBoth);
  Settle();
  Must(fi_write(a.endpoint, sent.data(), sent.size(), nullptr, 0, 0, 1, nullptr));
  Settle();
  b.Close(region);
  std::ranges::fill(memory, 0);
  // It succeeds only if it was quick enough to finish first.
  const int error = a.Next().err;
  EXPECT_TRUE(error == FI_EACCES || error == 0) << error;
  Settle();
  EXPECT_TRUE(memory == Data(sent.size()));
}

TEST_F(Access, WritesWithDataWaitWhileTheTargetLeavesItsQueueUnread) {
  constexpr size_t kCount = 20'000;
  Data memory(1);
  fid_cntr* writes = b.OpenCounter();
  Must(fi_mr_bind(b.Register(memory, 1, kBoth), &writes->fid, FI_REMOTE_WRITE));
  b.polled = false;
  for (size_t i = 0; i < kCount; ++i)
    Must(fi_writedata(a.endpoint, "", 1, nullptr, i, 0, 0, 1, nullptr));
  // A send is answered behind all that the target would answer.
  Until([&] { return fi_cntr_read(writes) >= 16'384; });
  for (int round = 0; round < 10; ++round) {
    const fi_msg message{.context = this};
    Must(fi_sendmsg(a.endpoint, &message, FI_DELIVERY_COMPLETE));
    Until([&] {
      return std::erase_if(a.entries, [&](const Entry& each) { return each.op_context == this; }) !=
             0;
    });
  }
  EXPECT_LE(fi_cntr_read(writes), 16'384 + 64);
  b.polled = true;
  Until([&] { return a.entries.size() == kCount && b.entries.size() == kCount; });
}

using Closing = ProviderTest;

TEST_F(Closing, ARegionAndItsEndpointOnTwoThreadsDoNotWaitForEachOther) {
  Data memory(16 * kMiB);
  Child child([&](Side& side) {
    Must(fi_inject(side.endpoint, nullptr, 0, 0));
    Must(fi_recv(side.endpoint, nullptr, 0, nullptr, 0, nullptr));
    side.Next();
    Must(fi_write(side.endpoint, memory.data(), memory.size(), nullptr, 0, 0, 1, nullptr));
    Must(fi_inject(side.endpoint, nullptr, 0, 0));
    Must(raise(SIGSTOP));
  });
  Side side;
  side.Insert(child.name);
  fid_mr* region = side.Register(memory, 1, kBoth);
  child.Meet(side);
  for (int i = 0; i < 2; ++i)
    Must(fi_recv(side.endpoint, nullptr, 0, nullptr, FI_ADDR_UNSPEC, nullptr));
  side.Next();
  Must(fi_inject(side.endpoint, nullptr, 0, 0));
  side.Next();
  const std::jthread other([&] { side.CloseEndpoint(); });
  // The endpoint lets go of its address vector as it starts to close.
  Until([&] { return side.TryCloseVector(); });
  side.Close(region);
}

using BasicRegions = ProviderTest;

TEST_F(BasicRegions, AreAddressedByPointerWithTheProvidersKeys) {
  Pair pair({.hints = [](fi_info& hints) { hints.domain_attr->mr_mode = FI_MR_BASIC; }});
  Data first(4);
  Data second(4);
  pair.b.Register(first, 0, kBoth);
  const uint64_t key = fi_mr_key(pair.b.Register(second, 0, kBoth));
  Must(fi_write(pair.a.endpoint, "\7", 1, nullptr, 0, reinterpret_cast<uintptr_t>(&second[2]), key,
                nullptr));
  EXPECT_EQ(pair.a.Next().err, 0);
  EXPECT_EQ(second, (Data{0, 0, 7, 0}));
}

}  // namespace
}  // namespace neap::fabric::testing
