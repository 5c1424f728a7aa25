// Buffers, and one-sided reads and writes. The server owns the ranges.
#include <gtest/gtest.h>

#include <algorithm>

#include "tests/conformance/fixture.h"

namespace neap::testing {
namespace {

std::span<std::byte> Writable(std::string& text) { return std::as_writable_bytes(std::span(text)); }

class OneSided : public Conformance {
 protected:
  static constexpr Access kBoth{.read = true, .write = true};

  void SetUp() override {
    Start();
    ASSERT_TRUE(Await(server_->ups, 1));
  }
  Peer client() const { return server_->ups.front().peer; }
  Cookie Expose(std::span<std::byte> bytes, Access access) {
    return server_->node.Expose(client(), bytes, access).value();
  }
  void Expect(Status started, Outcome outcome, neap_status cause = NEAP_OK) {
    ASSERT_TRUE(started.ok()) << started.text();
    ASSERT_TRUE(Await(client_->outcomes, 1));
    EXPECT_EQ(client_->outcomes.front().outcome, outcome);
    EXPECT_EQ(client_->outcomes.front().cause, cause);
    client_->outcomes.erase(client_->outcomes.begin());
  }
  void ExpectRefused(Status started) { Expect(started, Outcome::kFailed, NEAP_BAD_COOKIE); }
};

TEST_F(OneSided, ExactlyTheBytesAskedForMove) {
  std::string remote = Pattern(1100 * kKiB, 1);
  const Cookie cookie = Expose(Writable(remote), kBoth);
  size_t total = 0;
  for (const size_t size : {1, 100, 4096, 16385, 300000, 1048577}) {
    SCOPED_TRACE(size);
    const size_t offset = size % 5000;
    std::string local(size + 2, '-');
    Expect(port_.Read(peer_, cookie, offset, Writable(local).subspan(1, size)),
           Outcome::kDelivered);
    EXPECT_TRUE(local == "-" + remote.substr(offset, size) + "-");

    local = Pattern(size, size);
    const std::string expected = std::string(remote).replace(offset, size, local);
    Expect(port_.Write(peer_, cookie, offset, AsBytes(local)), Outcome::kDelivered);
    EXPECT_TRUE(remote == expected);
    total += 2 * size;
  }
  const std::string by =
      Cluster::transport() == "verbs" && !Cluster::encrypted() ? "rdma" : "frames";
  EXPECT_EQ(Metric(*client_, "neap_transferred_bytes_total{method=\"" + by + "\"}"), total);
  EXPECT_EQ(client_->node.stats().reconnects, 0);
}

TEST_F(OneSided, TheLocalBytesMayLieInManyPieces) {
  std::string remote = Pattern(200000, 2);
  const std::string original = remote;
  const Cookie cookie = Expose(Writable(remote), kBoth);
  std::vector<std::string> pieces(100, std::string(2000, '-'));
  std::vector<MutableSegment> into = {{nullptr, 0}};
  std::vector<Segment> from = {{nullptr, 0}};
  for (std::string& piece : pieces) {
    into.push_back({piece.data(), piece.size()});
    from.push_back({piece.data(), piece.size()});
  }
  Expect(port_.Read(peer_, cookie, 0, into), Outcome::kDelivered);
  EXPECT_EQ(pieces.back(), original.substr(198000));
  std::ranges::fill(remote, '\0');
  Expect(port_.Write(peer_, cookie, 0, from), Outcome::kDelivered);
  EXPECT_TRUE(remote == original);
}

// With the usual 8 MiB of locked memory, RDMA cannot pin this.
TEST_F(OneSided, ARangeMayBeLargerThanAnyMessage) {
  std::string remote = Pattern(17 * kKiB * kKiB, 3);
  std::string local(remote.size(), '-');
  Expect(port_.Read(peer_, Expose(Writable(remote), {.read = true}), 0, Writable(local)),
         Outcome::kDelivered);
  EXPECT_TRUE(local == remote);
}

TEST_F(OneSided, AnAttachedDatagramFollowsTheDataAndKeepsItsPlace) {
  std::string remote(900 * kKiB, '-');
  const std::string local = Pattern(remote.size(), 4);
  const Cookie cookie = Expose(Writable(remote), {.write = true, .once = true});
  const Segment note{"attached", 8};
  Send("before");
  ASSERT_TRUE(port_
                  .Write(peer_, cookie, 0, AsBytes(local),
                         {.tag = 7, .attached = Attached{kService, AsBytes("head"), {&note, 1}}})
                  .ok());
  Send("after");
  ASSERT_TRUE(Await(server_->messages, 2));
  EXPECT_TRUE(remote == local);
  EXPECT_EQ(server_->node.Revoke(client(), cookie).code(), NEAP_NOT_FOUND)
      << "its one use has revoked it";
  ASSERT_TRUE(Await(server_->messages, 3));
  EXPECT_EQ(server_->messages[1].header + server_->messages[1].payload, "headattached");
  EXPECT_EQ(server_->messages[2].payload, "after");
  ASSERT_TRUE(Await(client_->outcomes, 1));
  EXPECT_EQ(client_->outcomes[0].tag, 7);
  EXPECT_EQ(client_->outcomes[0].outcome, Outcome::kDelivered);
}

TEST_F(OneSided, DataThatMovedIsNeverReportedAsFailed) {
  std::string remote(100, '-');
  Expect(port_.Write(peer_, Expose(Writable(remote), kBoth), 0, AsBytes("moved"),
                     {.attached = Attached{kService + 1}}),
         Outcome::kUnknown, NEAP_NO_SUCH_PORT);
  EXPECT_EQ(remote.substr(0, 6), "moved-");
}

TEST_F(OneSided, ABadCookieFailsItsOwnOperationAndNothingElse) {
  std::string remote = Pattern(1000 * kKiB, 5);
  const std::string original = remote;
  const std::span<std::byte> range = Writable(remote).subspan(kKiB, 900 * kKiB);
  std::string local(range.size(), '-');
  const TransferOptions attached{.attached = Attached{kService}};
  size_t sent = 0;
  const auto expect_refused = [&](const Cookie& cookie, uint64_t offset) {
    Send(std::to_string(sent++));
    ExpectRefused(port_.Read(peer_, cookie, offset, Writable(local), attached));
    ExpectRefused(port_.Write(peer_, cookie, offset, AsBytes(local), attached));
  };

  const Cookie good = Expose(range, kBoth);
  for (const size_t byte : {0, 8, 31}) {
    Cookie forged = good;
    forged.bytes[byte] ^= 1;
    expect_refused(forged, 0);
  }
  expect_refused(good, 1);
  expect_refused(good, UINT64_MAX);
  ExpectRefused(port_.Write(peer_, Expose(range, {.read = true}), 0, AsBytes(local)));
  ExpectRefused(port_.Read(peer_, Expose(range, {.write = true}), 0, Writable(local)));

  std::string byte = "-";
  Expect(port_.Read(peer_, good, 0, Writable(byte)), Outcome::kDelivered);
  EXPECT_TRUE(server_->node.Revoke(client(), good).ok());
  expect_refused(good, 0);

  EXPECT_TRUE(remote == original);
  EXPECT_EQ(local.find_first_not_of('-'), std::string::npos);
  Send(std::to_string(sent++));
  ASSERT_TRUE(Await(server_->messages, sent));
  for (size_t n = 0; n < sent; ++n) EXPECT_EQ(server_->messages[n].payload, std::to_string(n));
  EXPECT_EQ(client_->node.stats().reconnects, 0);
  EXPECT_EQ(Metric(*server_, "neap_cookies_refused_total"), 14);
}

TEST_F(OneSided, ACookieIsForOnePeer) {
  std::string remote = "private";
  const Cookie cookie = Expose(Writable(remote), kBoth);
  const Peer other = client_->node.Connect(server_->address).value();
  ExpectRefused(port_.Write(other, cookie, 0, AsBytes("changed")));
  EXPECT_EQ(remote, "private");
}

TEST_F(OneSided, OfTwoOperationsOnACookieForOneUseTheFirstWins) {
  std::string remote = "------";
  const Cookie cookie = Expose(Writable(remote), {.write = true, .once = true});
  ASSERT_TRUE(port_.Write(peer_, cookie, 0, AsBytes("one"), {.tag = 1}).ok());
  ASSERT_TRUE(port_.Write(peer_, cookie, 3, AsBytes("two"), {.tag = 2}).ok());
  ASSERT_TRUE(Await(client_->outcomes, 2));
  for (const Seen& seen : client_->outcomes) {
    EXPECT_EQ(seen.outcome, seen.tag == 1 ? Outcome::kDelivered : Outcome::kFailed);
  }
  EXPECT_EQ(remote, "one---");
}

// The memory is freed straight afterwards, so a sanitizer sees what a comparison cannot.
TEST_F(OneSided, RevokingNeedsNoHelpAndEndsAllAccess) {
  constexpr size_t kCount = 40;
  const std::string local(1024 * kKiB, 'l');
  std::string sink(local.size(), '-');
  for (const bool write : {true, false}) {
    auto remote = std::make_unique<std::string>(local.size(), 'r');
    const Cookie cookie = Expose(Writable(*remote), kBoth);
    for (size_t n = 0; n < kCount; ++n) {
      ASSERT_TRUE((write ? port_.Write(peer_, cookie, 0, AsBytes(local))
                         : port_.Read(peer_, cookie, 0, Writable(sink)))
                      .ok());
    }
    ASSERT_TRUE(Await(client_->outcomes, 1));
    ASSERT_TRUE(server_->node.Revoke(client(), cookie).ok());
    std::ranges::fill(*remote, '!');
    if (!write) remote.reset();
    Send("goes on");
    ASSERT_TRUE(Await(client_->outcomes, kCount));
    ASSERT_TRUE(Await(server_->messages, write ? 1 : 2));
    EXPECT_TRUE(write ? remote->find_first_not_of('!') == std::string::npos
                      : sink.find('!') == std::string::npos);
    EXPECT_TRUE(std::ranges::any_of(client_->outcomes, [](const Seen& seen) {
      return seen.outcome == Outcome::kFailed && seen.cause == NEAP_BAD_COOKIE;
    }));
    client_->outcomes.clear();
  }
  EXPECT_TRUE(client_->downs.empty());
}

TEST_F(OneSided, ACancelledReadNeverWritesAgain) {
  std::string remote(2048 * kKiB, 'r');
  std::string local(remote.size(), '-');
  const Cookie cookie = Expose(Writable(remote), kBoth);
  for (int n = 0; n < 8; ++n) {
    ASSERT_TRUE(port_.Read(peer_, cookie, 0, Writable(local), {.tag = 1}).ok());
  }
  ASSERT_TRUE(Await(client_->outcomes, 1));
  static_cast<void>(port_.Cancel(peer_, 1));  // All may have been done already.
  while (client_->outcomes.size() < 8) client_->Poll();
  client_->outcomes.clear();
  std::ranges::fill(local, '!');
  std::string byte = "-";
  Expect(port_.Read(peer_, cookie, 0, Writable(byte)), Outcome::kDelivered);
  EXPECT_EQ(local.find_first_not_of('!'), std::string::npos);
}

TEST_F(OneSided, EachHasOneOutcomeWhileLinksBreak) {
  constexpr size_t kCount = 300;  // More than are taken at once.
  constexpr size_t kSize = 5000;
  const std::string data = Pattern(kCount * kSize, 6);
  std::string remote(data.size(), '-');
  const Cookie cookie = Expose(Writable(remote), kBoth);
  for (size_t n = 0; n < kCount;) {
    const size_t writables = client_->writables.size();
    const Status status =
        port_.Write(peer_, cookie, n * kSize, AsBytes(data).subspan(n * kSize, kSize),
                    {.tag = n, .attached = Attached{kService}});
    if (status.ok()) {
      ++n;
    } else {
      ASSERT_EQ(status.code(), NEAP_PEER_FULL);
      ASSERT_TRUE(Await(client_->writables, writables + 1));
    }
  }
  EXPECT_FALSE(client_->writables.empty());
  for (size_t done = 50; done < kCount; done += 50) {
    ASSERT_TRUE(Await(server_->messages, done));
    EXPECT_TRUE(remote.starts_with(data.substr(0, server_->messages.size() * kSize)));
    ASSERT_TRUE(
        (done % 100 == 0 ? client_->node.ResetLink(peer_) : server_->node.ResetLink(client()))
            .ok());
  }
  ASSERT_TRUE(Await(client_->outcomes, kCount));
  for (size_t n = 0; n < kCount; ++n) {
    EXPECT_EQ(client_->outcomes[n].tag, n);
    EXPECT_EQ(client_->outcomes[n].outcome, Outcome::kDelivered);
  }
  EXPECT_TRUE(remote == data);
  EXPECT_EQ(server_->messages.size(), kCount);
  EXPECT_GT(client_->node.stats().reconnects, 0);
}

TEST_F(OneSided, BuffersAreAlignedAndTheirMemoryGoesBack) {
  std::string own = Pattern(512 * kKiB, 7);
  {
    const Buffer registered = client_->node.Register(Writable(own)).value();
    EXPECT_EQ(client_->node.Register(Writable(own).subspan(1)).error().status().code(),
              NEAP_INVALID_ARGUMENT);
    for (const size_t size : {size_t{1}, own.size(), 20 * kKiB * kKiB}) {
      const Buffer buffer = server_->node.Allocate(size).value();
      EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.bytes().data()) % 4096, 0);
      EXPECT_GE(server_->node.stats().memory_bytes, size);
      const std::span<std::byte> end = buffer.bytes().last(std::min(size, own.size()));
      const Bytes from = registered.bytes().first(end.size());
      Expect(port_.Write(peer_, Expose(end, kBoth), 0, from), Outcome::kDelivered);
      EXPECT_TRUE(std::ranges::equal(end, from));
    }
    Expect(port_.Send(peer_, kService, registered.bytes(), {.borrow = true}), Outcome::kDelivered);
    ASSERT_TRUE(Await(server_->messages, 1));
    EXPECT_TRUE(server_->messages[0].payload == own);
  }
  EXPECT_TRUE(
      cluster_.RunUntil([&] { return server_->node.stats().memory_bytes < 2 * kKiB * kKiB; }));
}

TEST_F(OneSided, BuffersLeaveTheReservesAlone) {
  TestNode& small = cluster_.Add({"memory.budget=8MiB", "limits.message_size=1MiB"});
  const Port port = small.node.Bind(0).value();
  std::vector<Buffer> buffers;
  for (;;) {
    Result<Buffer> buffer = small.node.Allocate(256 * kKiB);
    if (!buffer.ok()) break;
    buffers.push_back(std::move(buffer).value());
  }
  EXPECT_FALSE(buffers.empty());
  const Peer peer = small.node.Connect(server_->address).value();
  ASSERT_TRUE(port.Send(peer, kService, AsBytes(std::string(kKiB * kKiB, 'm'))).ok());
  ASSERT_TRUE(Await(server_->messages, 1));
  EXPECT_LE(small.node.stats().memory_peak_bytes, 8 * kKiB * kKiB);
}

TEST_F(OneSided, ACookieNeverOpensTheRestOfThePool) {
  Buffer buffer = server_->node.Allocate(4096).value();
  const std::span<std::byte> beyond(buffer.bytes().data(), 4097);
  EXPECT_EQ(server_->node.Expose(client(), beyond, kBoth).error().status().code(),
            NEAP_INVALID_ARGUMENT);
  const Cookie cookie = Expose(buffer.bytes().subspan(100), kBoth);
  Expect(port_.Write(peer_, cookie, 0, AsBytes("early")), Outcome::kDelivered);
  buffer = Buffer();
  ExpectRefused(port_.Write(peer_, cookie, 0, AsBytes("late")));
}

}  // namespace
}  // namespace neap::testing
