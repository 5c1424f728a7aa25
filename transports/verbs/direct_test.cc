// RDMA READ and WRITE, buffers and short queues, without the core. It runs as verbs_test.cc does.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <span>

#include "transports/verbs/test_fixture.h"

namespace neap::transports::verbs {
namespace {

using Bytes = std::vector<std::byte>;
using core::Moved;
using core::RemoteKey;
using core::Segment;

constexpr uint32_t kBothWays = NEAP_EXPOSE_READ | NEAP_EXPOSE_WRITE;

Bytes Noise(size_t size, uint64_t seed) {
  Bytes bytes(size + sizeof seed);
  std::mt19937_64 random(seed);
  for (size_t at = 0; at < size; at += sizeof seed) {
    const uint64_t word = random();
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  bytes.resize(size);
  return bytes;
}

// Without printing megabytes if they differ.
bool Same(std::span<const std::byte> one, std::span<const std::byte> other) {
  return one.size() == other.size() && std::memcmp(one.data(), other.data(), one.size()) == 0;
}

Segment All(const Bytes& bytes) { return {bytes.data(), bytes.size()}; }

class Direct : public Verbs {
 protected:
  void SetUp() override {
    Verbs::SetUp();
    mover = &NewRig();
    owner = &NewRig();
    address_ = owner->Listen("192.0.2.1:0").value();
    ASSERT_TRUE(mover->Listen("192.0.2.1:0").ok());  // Or its device would close between links.
    Relink();
    idle = mover->stats().registered_bytes.get();
  }

  void TearDown() override {
    for (End& end : mover->ends) end.link->Close();
    for (core::Body* body : bodies_) {
      EXPECT_EQ(body->references(), 1);
      mover->memory->bodies().Unref(body);
    }
    Verbs::TearDown();
  }

  void Relink() {
    const Pair pair = Connect(*mover, *owner, address_);
    near = &pair.client;
    far = &pair.server;
  }

  RemoteKey Grant(Segment range, uint32_t flags = kBothWays) {
    return far->link->direct()->Grant(++exposure, range, flags).value();
  }
  core::Body& Borrow(const std::vector<Segment>& local) {
    return *bodies_.emplace_back(
        mover->memory->bodies().NewBorrowed(mover->memory->send_account(), 0, local));
  }
  core::Body& Start(bool write, const std::vector<Segment>& local, RemoteKey remote) {
    core::Body& body = Borrow(local);
    EXPECT_TRUE(near->link->direct()->Move(++transfer, write, body, remote));
    return body;
  }
  // Empty if the link closes first.
  std::optional<Moved> Finish() {
    EXPECT_TRUE(Until([&] { return near->moved.contains(transfer) || !near->closed.empty(); }));
    return near->moved.contains(transfer) ? std::optional(near->moved[transfer]) : std::nullopt;
  }
  std::optional<Moved> Move(bool write, const std::vector<Segment>& local, RemoteKey remote) {
    const core::Body& body = Start(write, local, remote);
    const std::optional<Moved> result = Finish();
    EXPECT_EQ(body.references(), 1);
    return result;
  }
  // Writes these bytes and reads them back, both times cut into segments of the given sizes.
  void ExpectRoundTrip(const std::vector<size_t>& sizes, Bytes& remote, RemoteKey key) {
    const auto cut = [&](const Bytes& bytes) {
      std::vector<Segment> segments;
      for (size_t at = 0; at < bytes.size(); at += segments.back().size) {
        segments.push_back(
            {&bytes[at], std::min(sizes[segments.size() % sizes.size()], bytes.size() - at)});
      }
      return segments;
    };
    const Bytes source = Noise(remote.size(), transfer);
    Bytes sink(remote.size());
    EXPECT_EQ(Move(true, cut(source), key), Moved::kAll);
    EXPECT_TRUE(Same(remote, source));
    EXPECT_EQ(Move(false, cut(sink), key), Moved::kAll);
    EXPECT_TRUE(Same(sink, source));
  }
  void ExpectDenied(bool write, size_t size, RemoteKey remote) {
    const Bytes before = Noise(size, 99);
    Bytes local = before;
    EXPECT_EQ(Move(write, {All(local)}, remote), Moved::kDenied);
    EXPECT_TRUE(Same(local, before));
    EXPECT_TRUE(Until([&] { return !near->closed.empty() && !far->closed.empty(); }));
    EXPECT_EQ(near->violation + far->violation, "");
    Relink();
  }
  size_t Extra(Rig* rig) const { return rig->stats().registered_bytes.get() - idle; }

  Rig* mover = nullptr;
  Rig* owner = nullptr;
  End* near = nullptr;
  End* far = nullptr;
  uint64_t exposure = 0;  // The latest of each.
  uint64_t transfer = 0;
  size_t idle = 0;

 private:
  core::Address address_;
  std::vector<core::Body*> bodies_;
};

// ---- Moves ----

TEST_F(Direct, ReadsAndWritesEverySizeWithoutAFrame) {
  for (const size_t size : {1, 256, 257, 4096, 20481, 262144, 1048577}) {
    Bytes remote(size);
    ExpectRoundTrip({size}, remote, Grant(All(remote)));
    far->link->direct()->Withdraw(exposure);
  }
  EXPECT_EQ(owner->stats().transports[kVerbs].reads.get(), 0U);
  const core::TransportStats& counts = mover->stats().transports[kVerbs];
  EXPECT_EQ(counts.writes.get(), adapter.pieces);
  EXPECT_EQ(counts.reads.get(), adapter.pieces);
  EXPECT_EQ(Extra(owner), 0U);
  EXPECT_TRUE(Until([&] { return Extra(mover) == 0; }));
}

TEST_F(Direct, TakesAnyListOfSegments) {
  Bytes remote(700 * kKiB);
  const RemoteKey key = Grant(All(remote));
  ExpectRoundTrip({0, 1, 300 * kKiB, 0, 0, 4095, 7, 50000}, remote, key);
  adapter.pieces = 0;
  ExpectRoundTrip({701}, remote, key);
  EXPECT_LE(adapter.pieces, 2 * remote.size() / kFrame);
}

TEST_F(Direct, KeepsToWhatBothDevicesAllow) {
  Bytes remote(100 * kKiB);
  adapter.max_reads = 2;
  adapter.max_read_sge = 1;
  Rig& modest = NewRig();
  ASSERT_TRUE(modest.Listen("192.0.2.1:0").ok());  // This opens its device.
  adapter = {};
  for (const bool dials : {true, false}) {
    const Pair pair = dials ? Connect(modest, *owner) : Connect(*owner, modest);
    Bytes local(remote.size());
    const Segment segment = All(local);
    for (const auto& [rig, from, to] :
         {std::tuple(dials ? &modest : owner, &pair.client, &pair.server),
          std::tuple(dials ? owner : &modest, &pair.server, &pair.client)}) {
      remote = Noise(remote.size(), ++transfer);
      core::Body* body =
          rig->memory->bodies().NewBorrowed(rig->memory->send_account(), 0, {&segment, 1});
      const RemoteKey key = to->link->direct()->Grant(1, All(remote), NEAP_EXPOSE_READ).value();
      adapter.pieces = adapter.piece_bytes = 0;
      ASSERT_TRUE(from->link->direct()->Move(1, false, *body, key));
      EXPECT_EQ(adapter.pieces, 2U);
      EXPECT_EQ(adapter.piece_bytes, 2 * (rig == &modest ? 1 : 5) * core::kPageSize);
      const End& end = *from;
      EXPECT_TRUE(Until([&] { return end.moved.contains(1); }));
      EXPECT_TRUE(Same(local, remote));
      rig->memory->bodies().Unref(body);
    }
  }

  adapter.max_reads = 0;
  const Pair pair = Connect(NewRig(), *owner);
  EXPECT_EQ(pair.client.link->direct(), nullptr);
  EXPECT_EQ(pair.server.link->direct(), nullptr);
  EXPECT_TRUE(Transfer(pair.client, pair.server, 2, 5000));
}

TEST_F(Direct, FramesAndManyMovesTakeTurns) {
  const Bytes remote = Noise(256 * kKiB, 1);
  const RemoteKey key = Grant(All(remote), NEAP_EXPOSE_READ);
  std::vector<Bytes> sinks(core::kMaxTransfers, Bytes(remote.size()));
  for (const Bytes& sink : sinks) Start(false, {All(sink)}, key);
  ASSERT_TRUE(Transfer(*near, *far, 2, kFrame));
  EXPECT_LT(near->moved.size(), sinks.size() / 2);
  near->Queue(4000, kFrame);
  EXPECT_EQ(Finish(), Moved::kAll);
  EXPECT_NE(near->queued(), 0U);
  for (const Bytes& sink : sinks) EXPECT_TRUE(Same(sink, remote));
}

// ---- Keys ----

TEST_F(Direct, AKeyOpensItsOwnBytesAndNoOthers) {
  const Bytes before = Noise(3000, 1);
  Bytes pool = before;
  const Segment range{&pool[1001], 999};
  for (const bool write : {true, false}) {
    RemoteKey key = Grant(range);
    ExpectDenied(write, 1, {key.address - 1, key.key});
    key = Grant(range);
    ExpectDenied(write, 1, {key.address + range.size, key.key});
    ExpectDenied(write, 1, {reinterpret_cast<uintptr_t>(range.data), Grant(range).key});
    ExpectDenied(write, 1, Grant(range, write ? NEAP_EXPOSE_READ : NEAP_EXPOSE_WRITE));
  }
  ExpectDenied(true, range.size + 1, Grant(range));
  EXPECT_TRUE(Same(pool, before));

  const Bytes source = Noise(range.size, 2);
  EXPECT_EQ(Move(true, {All(source)}, Grant(range)), Moved::kAll);
  Bytes expected = before;
  std::ranges::copy(source, &expected[1001]);
  EXPECT_TRUE(Same(pool, expected));
}

TEST_F(Direct, EachExposureHasOneKeyUntilItIsWithdrawn) {
  Bytes remote(5000);
  const size_t used = owner->memory->link_account().used;
  const RemoteKey key = Grant(All(remote));
  const RemoteKey again = far->link->direct()->Grant(exposure, All(remote), kBothWays).value();
  EXPECT_EQ(std::pair(key.address, key.key), std::pair(again.address, again.key));
  EXPECT_EQ(Extra(owner), remote.size());
  EXPECT_GT(owner->memory->link_account().used, used);

  const RemoteKey other = Grant(All(remote));
  EXPECT_NE(other.key, key.key);
  EXPECT_NE(other.address, key.address);
  far->link->direct()->Withdraw(exposure - 1);
  far->link->direct()->Withdraw(exposure - 1);
  ExpectRoundTrip({5000}, remote, other);
  const Bytes before = remote;
  ExpectDenied(true, 5000, key);
  EXPECT_TRUE(Same(remote, before));
  EXPECT_EQ(Extra(owner), 0U);
}

TEST_F(Direct, ARefusalIsReportedForThatMoveAlone) {
  Bytes remote(3);
  const Bytes local = Noise(1, 1);
  const RemoteKey key = Grant(All(remote));
  Start(true, {All(local)}, key);
  Start(true, {All(local)}, {key.address + 1, key.key ^ 1});
  Start(true, {All(local)}, {key.address + 2, key.key});
  EXPECT_EQ(Finish(), std::nullopt);
  EXPECT_EQ(near->moved, (std::map<uint64_t, Moved>{{1, Moved::kAll}, {2, Moved::kDenied}}));
  EXPECT_EQ(remote, (Bytes{local[0], {}, {}}));
}

TEST_F(Direct, APeerThatWasGivenNoKeyCannotUseAnothers) {
  Bytes remote(100);
  const RemoteKey key = Grant(All(remote));
  Bytes local = Noise(remote.size(), 1);
  for (const bool write : {true, false}) {
    Relink();
    EXPECT_NE(Move(write, {All(local)}, key), Moved::kAll);
  }
  EXPECT_EQ(remote, Bytes(100));
  EXPECT_EQ(local, Noise(remote.size(), 1));
}

// The link lingers, and its key would work on another.
TEST_F(Direct, AClosedLinkLeavesNoKeyBehind) {
  Bytes remote(100);
  const RemoteKey key = Grant(All(remote));
  End* first = far;
  Relink();
  first->Queue(1, 1);
  first->Flush();
  first->link->Close();
  EXPECT_EQ(Extra(owner), 0U);
  Grant(All(remote));
  ExpectDenied(true, remote.size(), key);
  EXPECT_EQ(mover->ends.front().received, 1U);
  EXPECT_EQ(remote, Bytes(100));
}

TEST_F(Direct, ARangeThatCannotBeDeregisteredCostsTheLink) {
  const Bytes remote(100);
  Grant(All(remote));
  adapter.fail_deregistration = true;
  far->link->direct()->Withdraw(exposure);
  EXPECT_TRUE(Until([&] { return !near->closed.empty(); }));
  EXPECT_EQ(Extra(owner), remote.size());
  adapter.fail_deregistration = false;
  EXPECT_TRUE(Until([&] { return Extra(owner) == 0; }));
}

// ---- In the middle of a move ----

TEST_F(Direct, TheOwnerCutsAWriteOffAtOnce) {
  const Bytes source = Noise(3 * kMiB, 1);
  for (const bool close : {false, true}) {
    Bytes remote(source.size());
    Start(true, {All(source)}, Grant(All(remote)));
    close ? far->link->Close() : far->link->direct()->Withdraw(exposure);
    std::ranges::fill(remote, std::byte{});
    EXPECT_EQ(Extra(owner), 0U);
    const std::optional<Moved> result = Finish();
    EXPECT_TRUE(result == Moved::kDenied || (close && !result));
    EXPECT_TRUE(Same(remote, Bytes(remote.size())));
    Relink();
  }
}

TEST_F(Direct, AWithdrawnReadSeesNothingThatIsWrittenLater) {
  Bytes remote(3 * kMiB, std::byte{1});
  const Bytes sink(remote.size());
  Start(false, {All(sink)}, Grant(All(remote)));
  far->link->direct()->Withdraw(exposure);
  std::ranges::fill(remote, std::byte{2});
  EXPECT_NE(Finish(), Moved::kAll);
  EXPECT_EQ(std::memchr(sink.data(), 2, sink.size()), nullptr);
}

TEST_F(Direct, AClosedLinkWritesNoMoreOfARead) {
  const Bytes remote = Noise(2 * kMiB, 1);
  Bytes sink(remote.size());
  // On a loan, through the pool's pages, and in a buffer, which stays registered.
  for (const int way : {0, 1, 2}) {
    const RemoteKey key = Grant(All(remote));
    if (way == 2) {
      ASSERT_EQ(mover->memory->buffers().Register(All(sink)), NEAP_OK);
    }
    const core::Body& body = Start(false, {{sink.data(), way == 1 ? 200 * kKiB : 2 * kMiB}}, key);
    near->link->Close();
    std::ranges::fill(sink, std::byte{});
    EXPECT_EQ(body.references(), 1);
    EXPECT_EQ(adapter.pieces_in_flight, 0U);
    EXPECT_TRUE(Until([&] { return !far->closed.empty(); }));
    EXPECT_TRUE(Same(sink, Bytes(sink.size()))) << way;
    EXPECT_TRUE(near->moved.empty());
    EXPECT_TRUE(Until([&] { return Extra(mover) == (way == 2 ? sink.size() : 0); }));
    Relink();
  }
  mover->memory->buffers().Release(sink.data());
}

TEST_F(Direct, AHiddenFailureToPostHandsTheBytesBack) {
  const Bytes bytes(kMiB);
  const RemoteKey key = Grant(All(bytes));
  adapter.hide_send_failure = true;
  EXPECT_EQ(Move(false, {All(bytes)}, key), std::nullopt);
  EXPECT_PRED2(Has, near->closed, "cannot post");
  EXPECT_EQ(Extra(mover), 0U);
}

// ---- Locked memory ----

TEST_F(Direct, AMoveNeedsNoLockedMemoryOfItsOwn) {
  Bytes remote(kMiB);
  const RemoteKey key = Grant(All(remote));
  LimitLockedMemory(PinnedBytes());
  EXPECT_EQ(far->link->direct()->Grant(99, All(remote), kBothWays), std::nullopt);
  ExpectRoundTrip({kMiB}, remote, key);

  // With only the spare pages, frames and pieces still take turns.
  Start(true, {All(remote)}, key);
  EXPECT_TRUE(Transfer(*near, *far, 4, kFrame));
  EXPECT_FALSE(near->moved.contains(transfer));
  EXPECT_EQ(Finish(), Moved::kAll);
}

TEST_F(Direct, GrantsTakeHalfOfTheLimitAndBuffersMakeWayForThem) {
  Bytes remote(3 * kMiB);
  ASSERT_EQ(owner->memory->buffers().Register(All(remote)), NEAP_OK);
  const Bytes huge(5 * kMiB);
  EXPECT_EQ(far->link->direct()->Grant(99, All(huge), kBothWays), std::nullopt);
  EXPECT_EQ(Extra(owner), remote.size());
  const RemoteKey key = Grant(All(remote));
  EXPECT_EQ(Extra(owner), remote.size());
  EXPECT_EQ(far->link->direct()->Grant(99, {huge.data(), kMiB}, kBothWays), std::nullopt);
  ExpectRoundTrip({remote.size()}, remote, key);
  EXPECT_TRUE(ExchangeAllSizes({*near, *far}));
  owner->memory->buffers().Release(remote.data());
}

// ---- Buffers ----

TEST_F(Direct, ARegisteredBufferIsPinnedOnceUntilItIsReleased) {
  Bytes remote = Noise(300 * kKiB, 1);
  const RemoteKey key = Grant(All(remote));
  ASSERT_TRUE(Widen({*near, *far}));
  const size_t pinned = PinnedBytes();
  const Bytes buffer(remote.size());
  ASSERT_EQ(mover->memory->buffers().Register(All(buffer)), NEAP_OK);
  EXPECT_EQ(Extra(mover), buffer.size());
  RunFor(1100 * kMillisecond);
  EXPECT_EQ(mover->Pass(), core::kNever);

  const size_t registrations = adapter.registrations;
  EXPECT_EQ(Move(false, {All(buffer)}, key), Moved::kAll);
  EXPECT_TRUE(Same(buffer, remote));
  core::Body& body = Borrow({{&buffer[1], 2 * kFrame}});
  near->Queue(body);
  ASSERT_TRUE(Drain(*near, *far));
  EXPECT_EQ(adapter.last_send_entry, reinterpret_cast<uintptr_t>(&buffer[1 + kFrame]));
  EXPECT_EQ(adapter.registrations, registrations);

  // A SEND that is still under way does not outlast its link.
  near->Queue(body);
  near->Flush();
  near->link->Close();
  mover->memory->buffers().Release(buffer.data());
  EXPECT_EQ(Extra(mover), 0U);
  EXPECT_LE(PinnedBytes(), pinned);
}

TEST_F(Direct, AllocatedBuffersShareTheirRegionsRegistration) {
  const Bytes remote = Noise(64 * kKiB, 1);
  const RemoteKey key = Grant(All(remote));
  core::Buffers& buffers = mover->memory->buffers();
  std::array<void*, 3> data{};
  ASSERT_EQ(buffers.Allocate(remote.size(), data[0]), NEAP_OK);
  ASSERT_EQ(buffers.Allocate(remote.size(), data[1]), NEAP_OK);
  EXPECT_EQ(Extra(mover), kMiB);
  ASSERT_EQ(buffers.Allocate(2 * kMiB, data[2]), NEAP_OK);
  buffers.Release(data[0]);
  RunFor(1100 * kMillisecond);
  EXPECT_EQ(Extra(mover), 3 * kMiB);

  const size_t registrations = adapter.registrations;
  for (void* one : {data[1], data[2]}) {
    EXPECT_EQ(Move(false, {{one, remote.size()}}, key), Moved::kAll);
    EXPECT_TRUE(Same({static_cast<std::byte*>(one), remote.size()}, remote));
    buffers.Release(one);
  }
  EXPECT_EQ(adapter.registrations, registrations);
  EXPECT_TRUE(Until([&] { return Extra(mover) == 0; }));
}

TEST_F(Direct, ABufferIsRegisteredWithALaterDeviceAtFirstUseAndGoesWithIt) {
  Rig& late = NewRig();
  const Bytes buffer(64 * kKiB);
  const Segment segment = All(buffer);
  ASSERT_EQ(late.memory->buffers().Register(segment), NEAP_OK);
  const Pair pair = Connect(late, *owner);
  EXPECT_EQ(Extra(&late), 0U);
  core::Body* body =
      late.memory->bodies().NewBorrowed(late.memory->send_account(), 0, {&segment, 1});
  pair.client.Queue(*body);
  ASSERT_TRUE(Drain(pair.client, pair.server));
  EXPECT_EQ(Extra(&late), buffer.size());
  pair.client.link->Close();
  EXPECT_TRUE(Until([&] { return late.stats().registered_bytes.get() == 0; }));
  late.memory->bodies().Unref(body);
  late.memory->buffers().Release(buffer.data());
}

TEST_F(Direct, ARegionWithHolesIsPinnedWholeAndLosesThemAgainAfterwards) {
  const Bytes remote = Noise(64 * kKiB, 1);
  const RemoteKey key = Grant(All(remote));
  core::PoolSet& pools = mover->memory->pools();
  const auto resident = [&] { return kMiB - pools.chunk_arena().absent(); };
  const Segment first{pools.TakeChunk(remote.size(), core::Lifetime::kKept), remote.size()};
  pools.ReleaseCached();
  ASSERT_EQ(resident(), remote.size());

  EXPECT_EQ(Move(false, {first}, key), Moved::kAll);
  EXPECT_EQ(Extra(mover), kMiB);
  EXPECT_EQ(resident(), kMiB);
  // The device has to see the same pages as the processor, where a hole was too.
  std::byte* second = pools.TakeChunk(remote.size(), core::Lifetime::kKept);
  EXPECT_EQ(Move(false, {{second, remote.size()}}, key), Moved::kAll);
  EXPECT_TRUE(Same({second, remote.size()}, remote));
  EXPECT_TRUE(Until([&] { return Extra(mover) == 0 && resident() == 2 * remote.size(); }));

  // A short budget does not wait for the registration to be idle.
  EXPECT_EQ(Move(false, {first}, key), Moved::kAll);
  pools.ReleaseCached();
  EXPECT_EQ(Extra(mover), 0U);
  EXPECT_EQ(resident(), 2 * remote.size());
  const std::array<Segment, 2> both = {first, {second, remote.size()}};
  pools.Free(both, core::kNoFence, core::Lifetime::kKept);
}

TEST_F(Direct, AForwardedMessageUsesItsRegionsRegistration) {
  core::Body* kept = mover->memory->bodies().New(mover->memory->send_account(), 0, 64 * kKiB);
  const Segment chunk = kept->segments()[0];
  adapter.registrations = 0;
  for (int peer = 0; peer < 2; ++peer) {
    Relink();
    core::Body& body = Borrow({chunk});
    near->Queue(body);
    ASSERT_TRUE(Drain(*near, *far));
    ASSERT_TRUE(Until([&] { return body.references() == 1; }));
    EXPECT_EQ(adapter.last_send_entry, reinterpret_cast<uintptr_t>(chunk.data) + 3 * kFrame);
  }
  EXPECT_EQ(Extra(mover), kMiB);
  mover->memory->bodies().Unref(kept);
}

// The core would drop the link if the reader's finish overtook the completion.
TEST_F(Direct, ExposedBytesThatGoByFramesAreNotHeld) {
  const Bytes buffer(2 * kFrame);
  ASSERT_EQ(mover->memory->buffers().Register(All(buffer)), NEAP_OK);
  core::Body& body = Borrow({All(buffer)});
  near->Queue(body, core::kOfRead);
  near->Flush();
  EXPECT_EQ(near->queued(), 0U);
  EXPECT_EQ(body.references(), 1);
  EXPECT_TRUE(Drain(*near, *far));
  mover->memory->buffers().Release(buffer.data());
}

// ---- Short queues ----

TEST_F(Direct, AShortQueueHoldsAQuarterOfAMebibyteAndStillTakesShortFrames) {
  Bytes remote(2 * kMiB);
  const RemoteKey key = Grant(All(remote));
  const Bytes source = Noise(remote.size(), 1);
  Start(true, {All(source)}, key);
  EXPECT_EQ(adapter.piece_bytes, kMiB);
  ASSERT_EQ(Finish(), Moved::kAll);

  near->link->KeepQueuesShort();
  adapter.piece_bytes = 0;
  Start(true, {All(source)}, key);
  EXPECT_EQ(adapter.piece_bytes, 256 * kKiB);
  ASSERT_EQ(Finish(), Moved::kAll);

  far->link->Close();
  Relink();
  ASSERT_TRUE(Widen({*near, *far}));
  near->link->KeepQueuesShort();
  near->Queue(16, kFrame);
  near->Queue(1, 1000);
  near->Queue(100, kFrame);
  near->Flush();
  EXPECT_EQ(near->queued(), 100U);
  ExpectRoundTrip({remote.size()}, remote, Grant(All(remote)));
  EXPECT_TRUE(Drain(*near, *far));
}

}  // namespace
}  // namespace neap::transports::verbs
