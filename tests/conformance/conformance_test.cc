// What every transport must do, seen through the public API. NEAP_TEST_TRANSPORT names the
// transport, and NEAP_TEST_HOST an address of this machine that it can use.
#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

#include "tests/conformance/fixture.h"

namespace neap::testing {
namespace {

TEST_F(Conformance, MessagesOfEverySizeArriveWholeAndInOrder) {
  Start();
  ExpectEverySizeArrives();
}

TEST_F(Conformance, UnequalRingsAndChecksumsAreNegotiated) {
  Start({"ring.plugin=contiguous", "ring.fragment_size=4KiB", "checksums=false"},
        {"ring.fragment_size=64KiB"});
  ExpectEverySizeArrives();
}

TEST_F(Conformance, RepliesTravelOnTheClientsConnection) {
  Start({"name=server"}, {"name=client"});
  Send("question");
  ASSERT_TRUE(Await(server_->messages, 1));
  const Seen question = server_->messages[0];
  ASSERT_EQ(server_->ups.size(), 1);
  EXPECT_EQ(question.peer, server_->ups[0].peer);
  EXPECT_EQ(question.remote_port, port_.number());
  EXPECT_STREQ(server_->node.Info(question.peer)->name, "client");

  ASSERT_TRUE(service_.Send(question.peer, question.remote_port, AsBytes("answer")).ok());
  ASSERT_TRUE(Await(client_->messages, 1));
  EXPECT_EQ(client_->messages[0].payload, "answer");
  const neap_peer_info info = client_->node.Info(peer_).value();
  EXPECT_EQ(info.transport, Cluster::transport());
  EXPECT_EQ(info.address, server_->address);
  EXPECT_STREQ(info.name, "server");
}

TEST_F(Conformance, PortZeroAnswersPings) {
  Start();
  Send("ignored", {.header = AsBytes("echo")}, NEAP_PING_PORT);
  ASSERT_TRUE(Await(client_->messages, 1));
  EXPECT_EQ(client_->messages[0].header, "echo");
  EXPECT_EQ(client_->messages[0].payload, "");
  EXPECT_EQ(client_->messages[0].remote_port, NEAP_PING_PORT);
  EXPECT_TRUE(server_->messages.empty());
}

TEST_F(Conformance, NothingIsLostOrRepeatedWhenLinksBreak) {
  constexpr size_t kCount = 3000;
  const auto payload = [](size_t n) { return Pattern(n % 150 == 0 ? 100 * kKiB : n % 300, n); };
  Start({}, {"limits.flow_window=64KiB"});
  for (size_t n = 0; n < kCount; ++n) {
    Send(payload(n), {.tag = n, .report = true});
    if (n % 300 != 299) continue;
    // Each end in turn breaks a link that is up and has frames in flight.
    ASSERT_TRUE(cluster_.RunUntil([&] {
      return !server_->ups.empty() && client_->node.stats().reconnects == n / 300 &&
             server_->node.stats().reconnects == n / 300;
    }));
    client_->node.Flush();
    TestNode& breaker = n % 600 == 299 ? *client_ : *server_;
    ASSERT_TRUE(breaker.node.ResetLink(breaker.ups.at(0).peer).ok());
  }
  ASSERT_TRUE(Await(client_->outcomes, kCount));
  ASSERT_EQ(server_->messages.size(), kCount);
  for (size_t n = 0; n < kCount; ++n) {
    ASSERT_TRUE(server_->messages[n].payload == payload(n)) << n;
    ASSERT_EQ(client_->outcomes[n].tag, n);
    ASSERT_EQ(client_->outcomes[n].outcome, Outcome::kDelivered);
  }
  EXPECT_GE(client_->node.stats().reconnects, 9);
  EXPECT_EQ(server_->ups.size(), 1);
  EXPECT_TRUE(client_->downs.empty() && server_->downs.empty());
}

TEST_F(Conformance, RejectionsNameTheirCauseAndSpareTheRest) {
  Start({}, {}, {.max_message_size = 32 * kKiB});
  Send("nobody", {.tag = 1}, kService + 1);
  Send("before");
  Send(Pattern(32 * kKiB + 1, 0), {.tag = 2});
  Send("after");
  ASSERT_TRUE(Await(server_->messages, 2));
  ASSERT_TRUE(service_.Drain().ok());
  Send("late", {.tag = 3});
  ASSERT_TRUE(Await(client_->outcomes, 3));

  std::ranges::sort(client_->outcomes, {}, &Seen::tag);
  EXPECT_EQ(client_->outcomes[0].cause, NEAP_NO_SUCH_PORT);
  EXPECT_EQ(client_->outcomes[1].cause, NEAP_TOO_LARGE);
  EXPECT_EQ(client_->outcomes[2].cause, NEAP_DRAINING);
  for (const Seen& seen : client_->outcomes) EXPECT_EQ(seen.outcome, Outcome::kFailed);
  ASSERT_EQ(server_->messages.size(), 2);
  EXPECT_EQ(server_->messages[1].payload, "after");
}

TEST_F(Conformance, APausedPortStopsOnlyItsOwnSenders) {
  Start({}, {"limits.flow_window=128KiB"},
        {.max_message_size = 4 * kKiB, .queue_limit_bytes = 256 * kKiB});
  const Port other = server_->node.Bind(kService + 1).value();
  ASSERT_TRUE(service_.Pause().ok());
  size_t sent = 0;
  ASSERT_TRUE(cluster_.RunUntil([&] {
    while (port_.Send(peer_, kService, AsBytes(Pattern(2000, sent))).ok()) ++sent;
    return service_.stats().congested != 0;
  }));
  Send("heartbeat", {}, other.number());
  ASSERT_TRUE(Await(server_->messages, 1));
  EXPECT_EQ(server_->messages[0].payload, "heartbeat");
  EXPECT_LE(service_.stats().held_bytes, 256 * kKiB);

  ASSERT_TRUE(service_.Pause(false).ok());
  ASSERT_TRUE(Await(server_->messages, 1 + sent));
  for (size_t n = 0; n < sent; ++n) ASSERT_EQ(server_->messages[1 + n].payload, Pattern(2000, n));
}

TEST_F(Conformance, AnUrgentMessageOvertakesThoseQueuedBeforeIt) {
  Start({}, {"limits.flow_window=16MiB"});
  const Port urgent = client_->node.Bind(0, {.urgent = true}).value();
  ASSERT_TRUE(Await(server_->ups, 1));
  const std::string bulk = Pattern(12 * kKiB * kKiB, 1);
  Send(bulk, {.borrow = true});
  client_->node.Flush();  // The link is now as full as it gets.
  ASSERT_TRUE(urgent.Send(peer_, kService, AsBytes("heartbeat")).ok());
  ASSERT_TRUE(Await(server_->messages, 2));
  EXPECT_EQ(server_->messages[0].payload, "heartbeat");
  EXPECT_TRUE(server_->messages[1].payload == bulk);
}

TEST_F(Conformance, AnAlignedPortGetsWholePagesThatCanBeForwarded) {
  Start({}, {}, {.aligned = true});
  server_->keep = true;
  const std::vector<size_t> sizes = {4096, 5000, 16384, 200000};
  for (const size_t size : sizes) Send(Pattern(size, size), {.header = AsBytes("odd")});
  ASSERT_TRUE(Await(server_->messages, sizes.size()));
  for (const Seen& seen : server_->messages) EXPECT_TRUE(seen.aligned) << seen.payload.size();

  const Peer second = client_->node.Connect(server_->address).value();
  ASSERT_TRUE(Await(server_->ups, 2));
  for (const Seen& up : server_->ups) {
    for (const Message& message : server_->kept) {
      ASSERT_TRUE(
          service_.Send(up.peer, port_.number(), message->payload(), {.borrow = true}).ok());
    }
  }
  ASSERT_TRUE(Await(server_->outcomes, 2 * sizes.size()));
  EXPECT_EQ(std::ranges::count(client_->messages, second, &Seen::peer), sizes.size());
  for (const Seen& seen : client_->messages) {
    EXPECT_TRUE(seen.payload == Pattern(seen.payload.size(), seen.payload.size()));
  }
}

TEST_F(Conformance, BorrowedBuffersAreSentAndHandedBack) {
  Start();
  const std::string whole = Pattern(600 * kKiB, 1);
  std::vector<Segment> pieces = {{nullptr, 0}};
  for (size_t at = 0; at < whole.size(); at += 777) {
    pieces.push_back({whole.data() + at, std::min<size_t>(777, whole.size() - at)});
  }
  ASSERT_TRUE(port_.Send(peer_, kService, pieces, {.tag = 1, .borrow = true}).ok());
  Send(whole, {.tag = 2, .borrow = true});
  const std::string small = Pattern(5000, 2);
  Send(small, {.tag = 3, .borrow = true});
  ASSERT_TRUE(Await(client_->outcomes, 3));
  EXPECT_TRUE(server_->messages.at(0).payload == whole);
  EXPECT_TRUE(server_->messages.at(1).payload == whole);
  EXPECT_EQ(server_->messages.at(2).payload, small);
}

TEST_F(Conformance, ACancelledBorrowedBufferIsNeverReadAgain) {
  // The time that a device is given follows from this, and an emulated one is slow.
  Start({}, {"timeouts.link=120s", "timeouts.peer=120s"});
  ASSERT_TRUE(Await(client_->ups, 1));
  ASSERT_TRUE(Await(server_->ups, 1));
  {
    // Once the message is admitted the server is not polled, so the link sticks somewhere in it.
    std::string buffer = Pattern(16 * kKiB * kKiB, 1);
    Send(buffer, {.tag = 7, .borrow = true});
    ASSERT_TRUE(cluster_.RunUntil([&] { return service_.stats().held_bytes != 0; }));
    for (int poll = 0; poll < 100; ++poll) client_->Poll(std::chrono::milliseconds(1));
    ASSERT_TRUE(port_.Cancel(peer_, 7).ok());
    client_->Poll();
    // A device cannot be made to let go. It has to finish, for which the server must post receives.
    if (Cluster::transport() == "verbs") {
      ASSERT_TRUE(Await(client_->outcomes, 1));
    }
    ASSERT_EQ(client_->outcomes.size(), 1);
    EXPECT_EQ(client_->outcomes[0].outcome, Outcome::kUnknown);
    EXPECT_EQ(client_->outcomes[0].cause, NEAP_CANCELLED);
    std::ranges::fill(buffer, 'x');
  }
  Send("next");
  ASSERT_TRUE(cluster_.RunUntil(
      [&] { return !server_->messages.empty() && server_->messages.back().payload == "next"; }));
  EXPECT_TRUE(server_->messages.size() == 1 ||
              server_->messages[0].payload == Pattern(16 * kKiB * kKiB, 1));
  EXPECT_EQ(client_->node.stats().reconnects, 0);
  EXPECT_EQ(server_->node.stats().protocol_errors, 0);
}

TEST_F(Conformance, ABacklogAtOnePortDoesNotKeepAnotherFromBeingRead) {
  Start({}, {}, {.queue_limit_bytes = 16 * kKiB * kKiB});
  const Port other = server_->node.Bind(kService + 1).value();
  ASSERT_TRUE(service_.Pause().ok());
  size_t sent = 0;
  ASSERT_TRUE(cluster_.RunUntil([&] {
    while (sent < 40'000 && port_.Send(peer_, kService, AsBytes("backlog")).ok()) ++sent;
    return client_->node.stats().messages_acknowledged == 40'000;
  }));
  ASSERT_TRUE(service_.Pause(false).ok());
  Send("meanwhile", {}, other.number());
  // The application is slow: each batch takes it this long.
  while (std::ranges::count(server_->messages, other.number(), &Seen::port) == 0) {
    ASSERT_LT(server_->messages.size(), sent);
    client_->Poll(std::chrono::milliseconds(20));
    server_->Poll();
  }
  EXPECT_LT(server_->messages.size(), sent);
}

TEST_F(Conformance, AConnectionOutlastsItsLimitOnFlows) {
  Start({"limits.flows_per_peer=8"});
  for (size_t request = 0; request < 100; ++request) {
    const Port port = client_->node.Bind(0).value();
    ASSERT_TRUE(port.Send(peer_, kService, AsBytes("question")).ok());
    ASSERT_TRUE(Await(server_->messages, request + 1));
    const Seen& question = server_->messages.back();
    ASSERT_TRUE(service_.Send(question.peer, question.remote_port, AsBytes("answer")).ok());
    ASSERT_TRUE(Await(client_->messages, request + 1));
    ASSERT_TRUE(port.Unbind().ok());
  }
}

TEST_F(Conformance, KeptMessagesOutliveTheirNodeAndThread) {
  Start();
  server_->keep = true;
  for (const size_t size : {10, 5000, 200000}) Send(Pattern(size, size));
  ASSERT_TRUE(Await(server_->messages, 3));
  std::vector<Message> kept = std::move(server_->kept);
  cluster_.Destroy(*server_);
  std::thread([&] {
    for (const Message& message : kept) {
      EXPECT_TRUE(message->ToString() == Pattern(message->size(), message->size()));
    }
    kept.clear();
  }).join();
}

// The sender meanwhile takes its memory back, some of which the two may share.
TEST_F(Conformance, AMessageKeepsItsBytesWhileTheApplicationTakesItsTime) {
  Start();
  const std::string text = Pattern(8000, 1);
  for (size_t count = 1; count < 12; ++count) {
    Send(text);
    ASSERT_TRUE(Await(server_->messages, count));
  }
  Send(text);
  while (true) {
    client_->Poll();
    for (const Event& event : server_->node.Poll(std::chrono::milliseconds(1))) {
      if (event.type() != EventType::kMessage) continue;
      for (int polls = 0; polls < 30; ++polls) client_->Poll(std::chrono::milliseconds(50));
      EXPECT_TRUE(event.ToString() == text);
      return;
    }
  }
}

TEST_F(Conformance, MemoryGoesBackAfterABurst) {
  Start();
  Send("warm");
  ASSERT_TRUE(Await(server_->messages, 1));
  const uint64_t before = server_->node.stats().memory_bytes;
  server_->keep = true;
  for (size_t n = 0; n < 1500; ++n) Send(Pattern(n % 50 == 0 ? 100 * kKiB : 4 * kKiB, n));
  ASSERT_TRUE(Await(server_->messages, 1501));
  EXPECT_GT(server_->node.stats().memory_bytes, 8 * kKiB * kKiB);
  std::thread([&] { server_->kept.clear(); }).join();
  EXPECT_TRUE(cluster_.RunUntil([&] { return server_->node.stats().memory_bytes <= before; }));
}

TEST_F(Conformance, CloseFlushesAndSaysGoodbye) {
  Start();
  for (size_t n = 0; n < 100; ++n) Send(Pattern(3000, n), {.report = true});
  client_->node.StartClose(60s);
  EXPECT_EQ(port_.Send(peer_, kService, AsBytes("late")).code(), NEAP_CLOSED);
  ASSERT_TRUE(cluster_.RunUntil([&] { return client_->closed && !server_->downs.empty(); }));
  EXPECT_EQ(server_->messages.size(), 100);
  EXPECT_EQ(std::ranges::count(client_->outcomes, Outcome::kDelivered, &Seen::outcome), 100);
  EXPECT_EQ(server_->downs[0].cause, NEAP_PEER_CLOSED);
  EXPECT_EQ(client_->downs.at(0).cause, NEAP_CLOSED);
}

TEST_F(Conformance, ARestartEndsTheConnectionAndReplaysNothing) {
  Start();
  ASSERT_TRUE(Await(client_->ups, 1));
  Send("old", {.tag = 1});
  client_->node.Flush();
  const std::string address = server_->address;
  cluster_.Destroy(*server_);
  server_ = &cluster_.AddServer({"listen=\"" + address + "\""});
  ASSERT_TRUE(server_->node.Bind(kService).ok());
  ASSERT_TRUE(Await(client_->downs, 1));
  EXPECT_EQ(client_->downs[0].cause, NEAP_PEER_RESTARTED);
  EXPECT_EQ(client_->outcomes.at(0).outcome, Outcome::kUnknown);
  EXPECT_EQ(port_.Send(peer_, kService, AsBytes("stale")).code(), NEAP_NO_SUCH_PEER);

  peer_ = client_->node.Connect(address).value();
  Send("new");
  ASSERT_TRUE(Await(server_->messages, 1));
  EXPECT_EQ(server_->messages[0].payload, "new");
}

TEST_F(Conformance, AnAbsentPeerTimesOutAndItsMessagesFail) {
  Start({}, {"timeouts.connect=300ms"});
  const std::string address = server_->address;
  cluster_.Destroy(*server_);
  Send("unheard");
  ASSERT_TRUE(Await(client_->downs, 1));
  EXPECT_EQ(client_->downs[0].cause, NEAP_TIMED_OUT);
  EXPECT_NE(client_->downs[0].header.find(address), std::string::npos);
  EXPECT_EQ(client_->outcomes.at(0).outcome, Outcome::kFailed);
  EXPECT_EQ(client_->outcomes.at(0).cause, NEAP_UNREACHABLE);
}

TEST_F(Conformance, AnotherClusterIsRefusedWithBothNames) {
  Start({"cluster=red"}, {"cluster=blue"});
  ASSERT_TRUE(Await(client_->downs, 1));
  EXPECT_EQ(client_->downs[0].cause, NEAP_INCOMPATIBLE);
  EXPECT_NE(client_->downs[0].header.find(R"("blue", the listener in "red")"), std::string::npos);
  EXPECT_TRUE(server_->ups.empty());
}

TEST_F(Conformance, AnAddressInUseIsNamed) {
  Start();
  const auto result = cluster_.Add({"listen=\"" + server_->address + "\""}).node.Listen();
  ASSERT_FALSE(result.ok());
  EXPECT_EQ(result.error().status().code(), NEAP_ADDRESS_IN_USE);
  EXPECT_NE(std::string(result.error().what()).find(server_->address), std::string::npos);
}

TEST_F(Conformance, ManyPeersShareOnePort) {
  constexpr size_t kPeers = 20;
  Start();
  std::vector<Peer> peers = {peer_};
  while (peers.size() < kPeers) peers.push_back(client_->node.Connect(server_->address).value());
  for (size_t n = 0; n < 5 * kPeers; ++n) {
    ASSERT_TRUE(port_.Send(peers[n % kPeers], kService, AsBytes(Pattern(9000, n / kPeers))).ok());
  }
  ASSERT_TRUE(Await(server_->messages, 5 * kPeers));
  ASSERT_EQ(server_->ups.size(), kPeers);
  for (const Seen& up : server_->ups) {
    size_t n = 0;
    for (const Seen& seen : server_->messages) {
      if (seen.peer != up.peer) continue;
      EXPECT_TRUE(seen.payload == Pattern(9000, n++));
    }
    EXPECT_EQ(n, 5);
  }
}

TEST_F(Conformance, SleepingAndSpinningNodesBothHearEachOther) {
  constexpr size_t kRounds = 200;
  Start();
  std::thread echo([&] {
    for (size_t n = 0; n < kRounds; ++n) {
      while (server_->messages.size() == n) server_->Poll(kForever);
      const Seen& seen = server_->messages[n];
      EXPECT_TRUE(service_.Send(seen.peer, seen.remote_port, AsBytes(seen.payload)).ok());
    }
    server_->node.Flush();
  });
  for (size_t n = 0; n < kRounds; ++n) {
    EXPECT_TRUE(port_.Send(peer_, kService, AsBytes(Pattern(64, n))).ok());
    while (client_->messages.size() == n) client_->Poll(n % 50 < 10 ? Duration() : kForever);
    EXPECT_EQ(client_->messages[n].payload, Pattern(64, n));
  }
  echo.join();
}

}  // namespace
}  // namespace neap::testing
