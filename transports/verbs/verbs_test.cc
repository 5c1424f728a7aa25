// The transport without the core, on soft-RoCE. guest_test.sh runs it with a second device, and
// with the default limit on locked memory.
#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>

#include "absl/algorithm/container.h"
#include "transports/verbs/test_fixture.h"

namespace neap::transports::verbs {
namespace {

// ---- Devices and addresses ----

TEST_F(Verbs, NamesTheFixWhenThereIsNoUsableDevice) {
  adapter.absent = true;
  const Rig& bare = NewRig();
  EXPECT_EQ(core::CodeOf(bare.status), NEAP_NO_DEVICE);
  // The kernel still lists them.
  EXPECT_PRED2(Has, bare.status.ToString(), "has the RDMA device rxe0, but libibverbs cannot use");
  adapter = {.iwarp = true};
  const Rig& iwarp = NewRig();
  EXPECT_EQ(core::CodeOf(iwarp.status), NEAP_NO_DEVICE);
  EXPECT_PRED2(Has, iwarp.status.ToString(), "is iWARP");
  EXPECT_EQ(bare.log + iwarp.log, "");
}

TEST_F(Verbs, PassesOverAddressesThatNoDeviceServes) {
  Rig& rig = NewRig();
  for (const char* text : {"127.0.0.1:18700", "[::1]:18700", "203.0.113.1:18700"}) {
    EXPECT_EQ(core::CodeOf(rig.Listen(text).status()), NEAP_NO_DEVICE) << text;
    EXPECT_EQ(core::CodeOf(rig.Dial(*core::Address::Parse(text)).status()), NEAP_NO_DEVICE) << text;
  }
  EXPECT_EQ(PinnedBytes() + rig.memory->budget().mapped(), 0U);
}

TEST_F(Verbs, AWildcardServesItsOwnFamilyOnEveryDevice) {
  Rig& client = NewRig();
  Rig& server = NewRig();
  const uint16_t port = server.Listen("[::]:0").value().port();
  ASSERT_TRUE(server.Listen("0.0.0.0:" + std::to_string(port)).ok());
  for (const std::string host : {"0.0.0.0:", "192.0.2.1:"}) {
    EXPECT_EQ(core::CodeOf(client.Listen(host + std::to_string(port)).status()),
              NEAP_ADDRESS_IN_USE);
  }
  for (const char* text : {"192.0.2.1:1", "198.51.100.1:1", "[2001:db8::1]:1"}) {
    const Pair pair = Connect(client, server, core::Address::Parse(text)->WithPort(port));
    EXPECT_TRUE(Transfer(pair.client, pair.server, 2, 5000)) << text;
  }
}

TEST_F(Verbs, ARefusedDialSaysWhyAndLeavesNothingPinned) {
  Rig& client = NewRig();
  Rig& server = NewRig();
  const core::Address address = server.Listen("192.0.2.1:0").value();
  const auto cause = [&] {
    End* end = client.Dial(address).value();
    EXPECT_TRUE(Until([&] { return !end->closed.empty(); }));
    return end->closed;
  };
  server.accepting = false;
  EXPECT_PRED2(Has, cause(), "takes no new links");
  adapter.corrupt_greeting = true;
  EXPECT_PRED2(Has, cause(), "version 99 of the verbs transport, the other 1");
  EXPECT_EQ(server.stats().protocol_errors.get(), 1U);
  server.transport->StopListening();
  EXPECT_PRED2(Has, cause(), "nothing listens");
  EXPECT_TRUE(Until([] { return PinnedBytes() == 0; }));
}

TEST_F(Verbs, RemovalOfADeviceBreaksItsLinksAndFreesIt) {
  Rig& client = NewRig();
  Rig& server = NewRig();
  const core::Address address = server.Listen("192.0.2.1:0").value();
  const Pair first = Connect(client, server, address);
  const Pair second = Connect(client, server, address);
  ASSERT_TRUE(Transfer(first.client, first.server, 1, 1));
  adapter.report_removal = true;
  first.server.link->Close();
  ASSERT_TRUE(verbs::Run({&server, &client}, [&] { return !second.client.closed.empty(); }));
  EXPECT_PRED2(Has, second.client.closed, "rxe0 was removed");
  EXPECT_TRUE(Until([&] { return client.stats().registered_bytes.get() == 0; }));
  EXPECT_TRUE(ExchangeAllSizes(Connect(client, server, address)));
}

TEST_F(Verbs, AListenerComesBackWithItsDevice) {
  Rig& client = NewRig();
  Rig& server = NewRig();
  const core::Address address = server.Listen("192.0.2.1:0").value();
  const Pair first = Connect(client, server, address);
  adapter.report_removal_to_listener = true;
  ASSERT_TRUE(client.Dial(address).ok());
  ASSERT_TRUE(Until([&] { return !first.server.closed.empty(); }));
  EXPECT_TRUE(Until([&] { return server.stats().registered_bytes.get() == 0; }));
  ASSERT_TRUE(Until([&] { return Has(server.log, "listening for RDMA"); }));
  EXPECT_TRUE(ExchangeAllSizes(Connect(client, server, address)));
}

// ---- Frames ----

// The double sees to it that each receive keeps the geometry of its queue.
TEST_F(Verbs, UnequalRingsKeepTheirOwnGeometry) {
  Rig& client = NewRig({.fragment_size = 128 * kKiB});
  const std::map<size_t, RigOptions> servers = {
      {8 * kKiB, {.fragment_size = 8 * kKiB}},
      {64 * kKiB, {.ring = "contiguous", .fragment_size = 128 * kKiB}}};
  // All connect before any queue deepens, since the three share one limit on locked memory.
  std::map<size_t, Pair> pairs;
  for (const auto& [size, options] : servers) pairs.emplace(size, Connect(client, NewRig(options)));
  for (const auto& [size, pair] : pairs) {
    EXPECT_EQ(pair.client.link->limits().fragment_size, 64 * kKiB);
    EXPECT_EQ(pair.server.link->limits().fragment_size, size);
    EXPECT_TRUE(ExchangeAllSizes(pair));
  }
}

TEST_F(Verbs, AsksForNoMoreEntriesThanItNeedsOrTheDeviceHas) {
  ASSERT_TRUE(NewRig().Listen("192.0.2.1:0").ok());
  EXPECT_EQ(adapter.srq_entries, 5);
  adapter.max_sge = 3;
  adapter.max_inline = 60;
  const Pair pair = Connect(NewRig(), NewRig());
  EXPECT_EQ(adapter.srq_entries, 3);
  EXPECT_EQ(pair.client.link->limits().frame_size, 8 * kKiB);
  EXPECT_TRUE(ExchangeAllSizes(pair));
  EXPECT_GT(adapter.inline_sends, 0U);
  adapter.max_sge = 1;
  EXPECT_EQ(core::CodeOf(NewRig().Listen("192.0.2.1:0").status()), NEAP_NO_DEVICE);
}

TEST_F(Verbs, AShortOrLongSendClosesThatLinkAlone) {
  Rig& client = NewRig();
  Rig& server = NewRig({.fragment_size = 8 * kKiB});
  const core::Address address = server.Listen("192.0.2.1:0").value();
  const Pair bystander = Connect(client, server, address);
  for (const auto& [size, length] : {std::pair{39, 0}, {140, 101}, {140, 99}, {12040, 12000}}) {
    const Pair pair = Connect(client, server, address);
    ASSERT_TRUE(pair.client.WriteRaw(size, length));
    ASSERT_TRUE(Until([&] { return !pair.client.closed.empty(); })) << size;
    ASSERT_TRUE(Until([&] { return !(pair.server.violation + pair.server.closed).empty(); }));
    EXPECT_PRED2(Has, pair.server.violation, "SEND") << pair.server.closed;
    EXPECT_EQ(pair.server.received, 0U);
  }
  EXPECT_TRUE(ExchangeAllSizes(bystander));
}

TEST_F(Verbs, ShortFramesGoInlineInChainsWithFewCompletions) {
  Rig& client = NewRig();
  const Pair pair = Connect(client, NewRig());
  ASSERT_TRUE(Transfer(pair.client, pair.server, 640, 64));
  EXPECT_EQ(adapter.inline_sends, 640U);
  EXPECT_LE(adapter.send_chains, 640U / 8);
  const core::TransportStats& counts = client.stats().transports[kVerbs];
  EXPECT_EQ(counts.writes.get(), 640U);
  // Each half of the queue has one signalled SEND, and at most one grant comes back for it.
  EXPECT_LE(counts.reads.get(), 2 * 640 / (SendDepth() / 2));
}

TEST_F(Verbs, FramesWrittenBeforeACloseArriveFirstEvenInSmallBatches) {
  const Pair pair = Connect(NewRig(), NewRig());
  ASSERT_TRUE(Widen(pair));
  pair.server.batch_limit = 1;
  pair.client.Queue(4, kFrame);
  pair.client.Queue(4, 1);
  pair.client.Flush();
  pair.client.link->Close();
  ASSERT_TRUE(Until([&] { return !pair.server.closed.empty(); }));
  EXPECT_EQ(pair.server.received, 2U + 8);
  EXPECT_EQ(pair.client.closed, "");
}

TEST_F(Verbs, AHiddenFailureToPostBreaksTheLink) {
  const Pair pair = Connect(NewRig(), NewRig());
  adapter.hide_send_failure = true;
  pair.client.Queue(2, kFrame);
  ASSERT_TRUE(Until([&] { return !pair.client.closed.empty(); }));
  EXPECT_PRED2(Has, pair.client.closed, "cannot post");
}

// ---- Windows ----

class Senders : public Verbs, public testing::WithParamInterface<size_t> {};
INSTANTIATE_TEST_SUITE_P(, Senders, testing::Values(8, 50));

TEST_P(Senders, StreamAtOneReceiverWithoutARetryStorm) {
  constexpr size_t kFrames = 4000;  // Of one packet each.
  // It stands for many nodes, each of which would have receives of its own.
  Rig& client = NewRig({.fragment_size = 4 * kKiB, .verbs = {.min_receives = 128}});
  Rig& server = NewRig();
  const core::Address address = server.Listen("192.0.2.1:0").value();
  for (size_t peer = 0; peer < GetParam(); ++peer) Connect(client, server, address);
  const size_t packets_before = DeviceCounter("sent_pkts");
  const size_t refusals_before = DeviceCounter("send_rnr_err");

  const size_t each = kFrames / GetParam();
  for (End& end : client.ends) end.Queue(each, 900);
  EXPECT_TRUE(Until([&] {
    return absl::c_all_of(server.ends, [&](const End& end) { return end.received == each; });
  }));
  const size_t packets = DeviceCounter("sent_pkts") - packets_before;
  const size_t refusals = DeviceCounter("send_rnr_err") - refusals_before;
  std::printf("%zu frames: %zu packets, %zu found no receive\n", kFrames, packets, refusals);
  // A frame and its acknowledgement are two. Narrower windows add more reports, and a cold start.
  EXPECT_LE(packets, (GetParam() == 8 ? 3 : 4) * kFrames);
  EXPECT_LE(refusals, 16 * GetParam());
}

TEST_F(Verbs, ALoneLinkGetsItsFullWindowUntilItFallsIdle) {
  Rig& client = NewRig();
  Rig& server = NewRig();
  const core::Address address = server.Listen("192.0.2.1:0").value();
  for (int peer = 0; peer < 10; ++peer) {
    const Pair quiet = Connect(client, server, address);
    ASSERT_TRUE(Transfer(quiet.client, quiet.server, 1, 1));
  }
  const Pair pair = Connect(client, server, address);
  const auto taken_at_once = [&] {
    pair.client.Queue(40, 2000);
    pair.client.Flush();
    return 40 - pair.client.queued();
  };
  ASSERT_TRUE(Widen(pair));
  EXPECT_EQ(taken_at_once(), SendDepth());
  ASSERT_TRUE(Drain(pair.client, pair.server));
  RunFor(1000 * kMillisecond);
  EXPECT_LE(taken_at_once(), 2U);
  EXPECT_TRUE(Drain(pair.client, pair.server));
}

TEST_F(Verbs, AFullWindowWaitsQuietlyAndHoldsUpNothingThatComesBack) {
  Rig& client = NewRig();
  const Pair pair = Connect(client, NewRig());
  pair.server.batch_limit = 0;
  pair.client.Queue(100, 1);
  RunFor(600 * kMillisecond);
  EXPECT_EQ(pair.client.written, 2U);
  EXPECT_EQ(client.Pass(), core::kNever);
  EXPECT_TRUE(Transfer(pair.server, pair.client, 2, 1));
  pair.server.batch_limit = SIZE_MAX;
  EXPECT_TRUE(Drain(pair.client, pair.server));
}

TEST_F(Verbs, TheNarrowestWindowsCarryStreamsBothWays) {
  const RigOptions narrow{.verbs = {.min_receives = 4, .max_receives = 4, .sends_in_flight = 4}};
  Rig& client = NewRig(narrow);
  Rig& server = NewRig(narrow);
  const core::Address address = server.Listen("192.0.2.1:0").value();
  for (int peer = 0; peer < 4; ++peer) Connect(client, server, address);
  for (Rig* rig : running) {
    for (End& end : rig->ends) end.Queue(50, 500);
  }
  const auto served = [](const End& end) { return end.received == 50; };
  EXPECT_TRUE(Until(
      [&] { return absl::c_all_of(client.ends, served) && absl::c_all_of(server.ends, served); }));
}

// ---- Sends without a copy ----

TEST_F(Verbs, ChunksAreSentWhereTheyLieAndUnpinnedWhenIdle) {
  Rig& client = NewRig();
  const Pair pair = Connect(client, NewRig());
  const size_t idle = client.stats().registered_bytes.get();
  core::Body* body = client.memory->bodies().New(client.memory->send_account(), 0, 256 * kKiB);
  const uint64_t last = reinterpret_cast<uintptr_t>(body->segments()[0].data) + 256 * kKiB - kFrame;

  adapter.fail_registration = true;
  pair.client.Queue(*body);
  ASSERT_TRUE(Drain(pair.client, pair.server));
  EXPECT_NE(adapter.last_send_entry, last);

  adapter.fail_registration = false;
  RunFor(300 * kMillisecond);
  pair.client.Queue(*body);
  pair.client.Flush();
  EXPECT_EQ(client.stats().registered_bytes.get(), idle + kMiB);
  ASSERT_TRUE(Drain(pair.client, pair.server));
  EXPECT_EQ(adapter.last_send_entry, last);
  EXPECT_TRUE(Until([&] { return client.stats().registered_bytes.get() == idle; }));
  EXPECT_EQ(body->references(), 1);
  client.memory->bodies().Unref(body);
}

TEST_F(Verbs, ChunksOfAClosedLinkStayHotUntilItsSendsAreOver) {
  Rig& client = NewRig();
  const Pair pair = Connect(client, NewRig());
  ASSERT_TRUE(Widen(pair));
  const size_t size = 30 * kFrame;
  core::Body* body = client.memory->bodies().New(client.memory->send_account(), 0, size);
  pair.client.Queue(*body);  // More than the server, which does not run, has posted.
  pair.client.Flush();
  ASSERT_EQ(pair.client.queued(), 0U);
  client.memory->bodies().Unref(body);
  EXPECT_NE(client.memory->send_account().used, 0U);

  pair.client.link->Close();
  EXPECT_EQ(client.memory->send_account().used, 0U);
  EXPECT_EQ(client.memory->pools().chunks().footprint().hot, size);
  EXPECT_TRUE(
      verbs::Run({&client}, [&] { return client.memory->pools().chunks().footprint().hot == 0; }));
}

TEST_F(Verbs, ABorrowedBufferIsSentWhereItLiesAndUnpinnedWithItsLastSend) {
  Rig& client = NewRig();
  const Pair pair = Connect(client, NewRig());
  std::vector<std::byte> buffer(kMiB + 256 * kKiB + 1);
  const core::Segment odd{&buffer[1], buffer.size() - 1};
  core::Body* body =
      client.memory->bodies().NewBorrowed(client.memory->send_account(), 0, {&odd, 1});
  const size_t idle = client.stats().registered_bytes.get();
  pair.client.Queue(*body);
  ASSERT_TRUE(Drain(pair.client, pair.server));
  ASSERT_TRUE(Until([&] { return body->references() == 1; }));
  EXPECT_EQ(adapter.last_send_entry, reinterpret_cast<uintptr_t>(&buffer.back()) + 1 - kFrame);
  EXPECT_EQ(client.stats().registered_bytes.get(), idle);

  // A link that closes in mid-message lets go of the buffer at once.
  pair.client.Queue(*body);
  pair.client.Flush();
  EXPECT_EQ(client.stats().registered_bytes.get(), idle + kMiB);
  pair.client.link->Close();
  EXPECT_EQ(client.stats().registered_bytes.get(), idle);
  EXPECT_EQ(body->references(), 1);
  client.memory->bodies().Unref(body);
}

// ---- Memory ----

class EachRing : public Verbs, public testing::WithParamInterface<const char*> {};
INSTANTIATE_TEST_SUITE_P(, EachRing, testing::Values("nsge", "contiguous"));

TEST_P(EachRing, TheQueueDeepensUnderLoadAndItsPinnedMemoryGoesBack) {
  Rig& client = NewRig({.ring = GetParam()});
  Rig& server = NewRig({.ring = GetParam()});
  const Pair pair = Connect(client, server);
  const size_t idle = PinnedBytes();
  EXPECT_LE(idle, 2 * 512 * kKiB);
  EXPECT_EQ(server.pool().posted_bytes.get(), kReserve);

  for (int burst = 0; burst < 2; ++burst) {
    ASSERT_TRUE(Deepen(pair, server, 48));
    EXPECT_GE(PinnedBytes(), idle + 256 * kKiB);
    EXPECT_EQ(PinnedBytes(),
              client.stats().registered_bytes.get() + server.stats().registered_bytes.get());
    ASSERT_TRUE(Transfer(pair.client, pair.server, 100, kFrame));
    ASSERT_TRUE(Until([&] { return PinnedBytes() == idle; })) << PinnedBytes() - idle;
    EXPECT_EQ(server.pool().posted_bytes.get(), kReserve);
  }
  // Then it sleeps.
  RunFor(600 * kMillisecond);
  EXPECT_EQ(server.Pass(), core::kNever);
}

TEST_F(Verbs, AShortFrameGivesItsUntouchedPagesBackBeforeItIsDelivered) {
  Rig& client = NewRig();
  Rig& server = NewRig({.verbs = {.max_receives = 32}});
  const Pair pair = Connect(client, server);
  ASSERT_TRUE(Deepen(pair, server, 32));
  const size_t before = server.pool().in_use_bytes.get() + server.pool().posted_bytes.get();
  pair.server.batch_limit = 0;
  pair.client.Queue(32, 100);
  ASSERT_TRUE(Until([&] { return server.pool().posted_bytes.get() == 0; }));
  EXPECT_EQ(server.pool().in_use_bytes.get(), before - 16 * 3 * core::kPageSize);
  pair.server.batch_limit = SIZE_MAX;
  EXPECT_TRUE(Drain(pair.client, pair.server));
}

TEST_F(Verbs, OnlyTheRefusedEndOfAChainIsTakenBack) {
  adapter.longest_receive_chain = 5;
  Rig& client = NewRig();
  Rig& server = NewRig();
  const Pair pair = Connect(client, server);
  const size_t idle = PinnedBytes();
  const size_t refusals = adapter.refused_receive_chains;
  ASSERT_TRUE(Deepen(pair, server, 32));
  ASSERT_TRUE(Transfer(pair.client, pair.server, 100, kFrame));
  EXPECT_GT(adapter.refused_receive_chains, refusals);
  EXPECT_TRUE(Until([&] { return PinnedBytes() == idle; }));
  EXPECT_EQ(server.pool().posted_bytes.get(), kReserve);
}

TEST_F(Verbs, WhatCannotBeDeregisteredStaysMappedAndCounted) {
  Rig& client = NewRig();
  const Pair pair = Connect(client, NewRig());
  const size_t idle = client.stats().registered_bytes.get();
  core::Body* body = client.memory->bodies().New(client.memory->send_account(), 0, 64 * kKiB);
  pair.client.Queue(16, kFrame);
  pair.client.Queue(*body);
  adapter.fail_deregistration = true;
  ASSERT_TRUE(Drain(pair.client, pair.server));
  client.memory->bodies().Unref(body);
  RunFor(100 * kMillisecond);
  client.memory->pools().ReleaseCached();
  const size_t registered = client.stats().registered_bytes.get();
  EXPECT_GT(registered, idle + kMiB);
  EXPECT_GE(client.memory->budget().mapped(), registered);
  adapter.fail_deregistration = false;
  EXPECT_TRUE(Until([&] { return client.stats().registered_bytes.get() == idle; }));
}

TEST_F(Verbs, TooLittleLockedMemoryNamesTheLimitAndTheFix) {
  Rig& rig = NewRig();
  for (const size_t limit : {0, 64, 256}) {
    LimitLockedMemory(limit * kKiB);
    for (const absl::Status& status : {rig.Listen("192.0.2.1:0").status(),
                                       rig.Dial(*core::Address::Parse("192.0.2.1:9")).status()}) {
      EXPECT_EQ(core::CodeOf(status), NEAP_LOCKED_MEMORY) << status;
      EXPECT_PRED2(Has, status.ToString(), (std::to_string(limit) + " KiB").c_str());
      EXPECT_PRED2(Has, status.ToString(), "ulimit -l");
      EXPECT_EQ(PinnedBytes(), 0U);
    }
  }
  LimitLockedMemory(384 * kKiB);
  EXPECT_TRUE(rig.Listen("192.0.2.1:0").ok());
}

TEST_F(Verbs, AtTheLimitOnLockedMemoryTrafficGoesOnWithoutHammering) {
  Rig& client = NewRig();
  Rig& server = NewRig();
  const Pair pair = Connect(client, server);
  LimitLockedMemory(PinnedBytes());
  adapter.registrations = 0;
  const core::Time start = client.clock->Now();
  ASSERT_TRUE(Transfer(pair.client, pair.server, 400, kFrame));
  const auto pauses = static_cast<size_t>((client.clock->Now() - start) / (250 * kMillisecond) + 1);
  EXPECT_LE(adapter.registrations, 8 * pauses);
  EXPECT_PRED2(Has, client.log, "RLIMIT_MEMLOCK");
  EXPECT_EQ(std::count(client.log.begin(), client.log.end(), '\n'), 1);
}

TEST_F(Verbs, StalledLinksDoNotStarveAnother) {
  for (const bool can_grow : {true, false}) {
    Rig& client = NewRig();
    Rig& healthy = NewRig();
    Rig& stalled = NewRig({.verbs = {.min_receives = 4, .max_receives = 4}});
    const Pair pair = Connect(client, healthy);
    const core::Address address = stalled.Listen("192.0.2.1:0").value();
    // Together they want more than the whole limit, or more than all that is already pinned.
    std::vector<End*> stuck(can_grow ? 20 : 3);
    for (End*& end : stuck) end = &Connect(client, stalled, address).client;
    // The peer grants them far more than it has.
    adapter.immediate_bits = 0xff << 16;
    for (End* end : stuck) end->Queue(2, 1);
    ASSERT_TRUE(Until([&] {
      return absl::c_all_of(stuck, [](const End* end) {
        return end->written == 2 && end->link->room().bytes > 16 * kFrame;
      });
    }));
    adapter.immediate_bits = 0;
    running.pop_back();
    adapter.fail_registration = !can_grow;
    for (End* end : stuck) end->Queue(40, kFrame);
    client.Pass();
    EXPECT_TRUE(Transfer(pair.client, pair.server, 20, kFrame));
    EXPECT_LE(client.stats().registered_bytes.get(), 3 * kMiB);
    for (End* end : stuck) {
      EXPECT_EQ(end->closed, "");
      end->link->Close();
    }
    adapter.fail_registration = false;
  }
}

TEST_F(Verbs, TwoHundredIdlePeersPinNothing) {
  constexpr size_t kPeers = 200;
  Rig& client = NewRig();
  Rig& server = NewRig();
  const core::Address address = server.Listen("192.0.2.1:0").value();
  Connect(client, server, address);
  const size_t idle = PinnedBytes();
  const auto figures = [&] {
    return std::map<std::string, size_t>{
        {"budget", client.memory->budget().mapped() + server.memory->budget().mapped()},
        {"mapped by the provider", QueueBytes()},
        {"kernel slab", KernelFigure("/proc/meminfo", "SUnreclaim:")},
        {"queue", KernelFigure("/proc/meminfo", "VmallocUsed:")}};
  };
  const auto before = figures();

  for (size_t peer = 0; peer < kPeers; ++peer) ASSERT_TRUE(client.Dial(address).ok());
  const auto all = [](const Rig& rig, const auto& holds) {
    return rig.ends.size() == kPeers + 1 && std::all_of(rig.ends.begin(), rig.ends.end(), holds);
  };
  ASSERT_TRUE(Until([&] { return all(client, [](const End& end) { return end.open; }); }));
  for (Rig* rig : running) {
    for (End& end : rig->ends) end.Queue(1, 5000);
  }
  const auto served = [](const End& end) { return end.received == 1; };
  ASSERT_TRUE(Until([&] { return all(client, served) && all(server, served); }));
  EXPECT_GT(PinnedBytes(), idle);
  EXPECT_TRUE(Until([&] { return PinnedBytes() == idle; })) << PinnedBytes() - idle;

  for (const auto& [name, bytes] : figures()) {
    std::printf("per queue pair, %s: %zu bytes\n", name.c_str(),
                (bytes - before.at(name)) / (2 * kPeers));
  }
  const size_t queues = QueueBytes() - before.at("mapped by the provider");
  EXPECT_LE(figures().at("budget") - before.at("budget"), queues + 2 * kPeers * kKiB);
}

TEST_F(Verbs, TheBudgetIsChargedWhatTheProviderMapsForAQueuePair) {
  const RigOptions shapes[] = {
      {},
      {.fragment_size = 4 * kKiB, .verbs = {.sends_in_flight = 4}},
      {.fragment_size = 64 * kKiB, .verbs = {.sends_in_flight = 128}},
      {.verbs = {.sends_in_flight = 33}},
      {.verbs = {.receive_mode = ReceiveMode::kPerLink}},
  };
  for (const RigOptions& shape : shapes) {
    Rig& rig = NewRig(shape);
    const core::Address address = rig.Listen("192.0.2.1:0").value();
    const auto unpinned = [&] {
      return rig.memory->budget().mapped() - rig.stats().registered_bytes.get();
    };
    ASSERT_TRUE(rig.Dial(address).ok());
    const size_t charged = unpinned();
    const size_t mapped = QueueBytes();
    ASSERT_TRUE(rig.Dial(address).ok());
    EXPECT_EQ(unpinned() - charged, QueueBytes() - mapped) << &shape - shapes;
  }
}

TEST_F(Verbs, QueuePairsStayWithinTheBudgetAndALinkBeyondItIsRefused) {
  constexpr size_t kBudget = 4 * kMiB;
  constexpr int kDials = 250;
  Rig& client = NewRig();
  Rig& server = NewRig({.budget = kBudget});
  const core::Address address = server.Listen("192.0.2.1:0").value();
  const Pair first = Connect(client, server, address);
  const size_t before = QueueBytes();
  for (int count = 0; count < kDials; ++count) ASSERT_TRUE(client.Dial(address).ok());
  const size_t with_clients = QueueBytes();
  ASSERT_GT(with_clients - before, kBudget);
  const auto answered = [](const End& end) { return end.open || !end.closed.empty(); };
  ASSERT_TRUE(Until([&] { return std::ranges::all_of(client.ends, answered); }));
  const size_t each = (with_clients - before) / kDials;
  EXPECT_LT(server.ends.size() * each + server.stats().registered_bytes.get(), kBudget);
  EXPECT_GT(server.ends.size() * each, kBudget / 2);
  EXPECT_PRED2(Has, client.ends.back().closed, "raise memory.budget");
  EXPECT_TRUE(ExchangeAllSizes(first));

  // A queue pair that outlives its link is still charged, and its room then goes to another.
  const size_t full = server.memory->link_account().used;
  for (size_t index = 1; index < 10; ++index) server.ends[index].link->Close();
  EXPECT_GT(server.memory->link_account().used, full - each);
  ASSERT_TRUE(Until([&] { return server.memory->link_account().used < full - 8 * each; }));
  EXPECT_TRUE(ExchangeAllSizes(Connect(client, server, address)));
}

TEST_F(Verbs, ExtraReceivesLeaveRoomForNewLinks) {
  Rig& client = NewRig();
  Rig& server = NewRig({.budget = 4 * kMiB});
  const core::Address address = server.Listen("192.0.2.1:0").value();
  // So many busy links ask for a deeper queue than the budget holds.
  for (int count = 0; count < 8; ++count) Connect(client, server, address);
  size_t least_room = SIZE_MAX;
  for (End& end : client.ends) end.Queue(200, 8);
  ASSERT_TRUE(Until([&] {
    least_room = std::min(least_room, core::LinkMemory(*server.memory).room());
    return std::ranges::all_of(server.ends, [](const End& end) { return end.received == 200; });
  }));
  EXPECT_GT(server.pool().grow_failures.get(), 0U);
  EXPECT_GT(least_room, kMiB);
}

// ---- What soft-RoCE lacks, against the double ----

TEST_F(Verbs, DoorbellsComeFromTheRecordPoolAndGoBackBeforeTheirDomain) {
  adapter.parent_domains = true;
  Rig& client = NewRig();
  Rig& server = NewRig();
  const Pair pair = Connect(client, server);
  EXPECT_EQ(adapter.doorbells, 2U * 3);  // A completion queue, a receive queue and a queue pair.
  EXPECT_GE(server.memory->pools().records().footprint().in_use, 3 * core::kRecordSize);
  EXPECT_TRUE(ExchangeAllSizes(pair));
  ASSERT_TRUE(Deepen(pair, server, 32));
  EXPECT_TRUE(Until([&] { return server.pool().posted_bytes.get() == kReserve; }));
}

TEST_F(Verbs, TheApplicationMaySupplyOrRefuseEachDoorbell) {
  static std::set<void*> lent;
  static size_t allowed = 0;
  const core::RecordCallbacks callbacks{
      .allocate = [](void*, size_t size, size_t alignment, uint64_t resource) -> void* {
        if (resource != kDoorbellResource) return NEAP_RECORD_USE_DEFAULT;
        if (lent.size() == allowed) return nullptr;
        return *lent.insert(std::memset(std::aligned_alloc(alignment, size), 0xff, size)).first;
      },
      .free =
          [](void*, void* record, uint64_t resource) {
            EXPECT_EQ(resource, kDoorbellResource);
            EXPECT_EQ(lent.erase(record), 1U);
            std::free(record);
          }};
  adapter.parent_domains = true;
  Rig& client = NewRig({.records = callbacks});
  Rig& server = NewRig();
  const core::Address address = server.Listen("192.0.2.1:0").value();
  for (allowed = 0; allowed < 3; ++allowed) {
    EXPECT_PRED2(Has, client.Dial(address).status().ToString(), "no doorbell record");
  }
  const Pair pair = Connect(client, server, address);
  EXPECT_EQ(lent.size(), 3U);
  EXPECT_TRUE(Transfer(pair.client, pair.server, 1, 1000));
  pair.client.link->Close();
  EXPECT_TRUE(Until([] { return lent.empty(); }));
}

TEST_F(Verbs, ShortFramesLeaveFromTheirOwnOffsetsInDeviceMemory) {
  adapter.device_memory = 128 * kKiB;
  const Pair pair = Connect(NewRig(), NewRig());
  ASSERT_TRUE(Widen(pair, 1));
  // More at once than the region holds, so that some go through host memory.
  for (size_t size = 181; size < 985; size += 7) pair.client.Queue(1, size);
  EXPECT_EQ(adapter.device_memory_regions, 2U);  // Before any frame has needed it.
  pair.client.Flush();
  EXPECT_GE(adapter.device_memory_writes, 16U);
  EXPECT_LT(adapter.device_memory_writes, pair.client.written);
  EXPECT_TRUE(ExchangeAllSizes(pair));
  RunFor(600 * kMillisecond);
  EXPECT_EQ(adapter.device_memory_regions, 2U);
  pair.client.link->Close();
  EXPECT_TRUE(Until([&] { return adapter.device_memory_regions == 0; }));
}

TEST_F(Verbs, DeviceMemoryThatCannotBeHadIsDoneWithout) {
  adapter.device_memory = 128 * kKiB;
  adapter.fail_device_memory_registration = true;
  const Pair pair = Connect(NewRig(), NewRig());
  EXPECT_TRUE(Transfer(pair.client, pair.server, 10, 500));
  adapter.device_memory = 0;
  EXPECT_TRUE(Transfer(pair.server, pair.client, 10, 500));
  EXPECT_EQ(adapter.device_memory_regions + adapter.device_memory_writes, 0U);
}

}  // namespace
}  // namespace neap::transports::verbs
