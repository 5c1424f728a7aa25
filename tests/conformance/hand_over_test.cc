// A buffer that is handed over obeys every rule of an ordinary send, on every transport. Only on
// shared memory, and at a port that allows it, does the receiver see the sender's own memory.
#include <algorithm>

#include "tests/conformance/fixture.h"

namespace neap::testing {
namespace {

constexpr size_t kLarge = 256 * kKiB;

class HandingOver : public Conformance {
 protected:
  void Connect(const std::vector<std::string>& server_settings = {},
               const std::vector<std::string>& client_settings = {},
               const PortOptions& options = {.shared = true}) {
    Start(server_settings, client_settings, options);
    ASSERT_TRUE(Await(client_->ups, 1));
  }

  Buffer Filled(const std::string& payload) {
    Buffer buffer = client_->node.AllocateFor(peer_, payload.size()).value();
    std::ranges::copy(AsBytes(payload), buffer.bytes().begin());
    return buffer;
  }

  // Waits for room if it has to. Returns where the payload lay.
  std::byte* HandOver(const std::string& payload, const SendOptions& options = {},
                      uint16_t to = kService) {
    Buffer buffer = Filled(payload);
    std::byte* data = buffer.bytes().data();
    for (;;) {
      const size_t writables = client_->writables.size();
      const Status status = port_.HandOver(peer_, to, buffer, payload.size(), options);
      EXPECT_EQ(status.ok(), !buffer);
      if (status.ok()) return data;
      if (!status.would_block() || !Await(client_->writables, writables + 1)) throw Error(status);
    }
  }

  static bool shares() { return Cluster::transport() == "shm"; }
  uint64_t WireBytes() const {
    return Metric(*client_,
                  "neap_transport_sent_bytes_total{transport=\"" + Cluster::transport() + "\"}");
  }
  void ExpectArrivals(const std::vector<std::string>& payloads) {
    ASSERT_TRUE(Await(server_->messages, payloads.size()));
    ASSERT_EQ(server_->messages.size(), payloads.size());
    for (size_t index = 0; index < payloads.size(); ++index)
      EXPECT_TRUE(server_->messages[index].payload == payloads[index]) << index;
  }
};

TEST_F(HandingOver, EverySizeArrivesInOrderAmongOtherSends) {
  Connect();
  std::vector<std::string> payloads;
  for (const size_t size :
       {1, 1024, 4096, 4097, 16383, 16384, 20000, 65537, 300000, 1048577, 3000000}) {
    HandOver(payloads.emplace_back(Pattern(size, size)),
             {.header = AsBytes(Pattern(size % 257, 1))});
    Send(payloads.emplace_back(Pattern(size / 2, ~size)));
  }
  ExpectArrivals(payloads);
  for (size_t index = 0; index < payloads.size(); index += 2)
    EXPECT_EQ(server_->messages[index].header, Pattern(payloads[index].size() % 257, 1));
  EXPECT_EQ(client_->node.stats().messages_resent, 0);
  EXPECT_TRUE(client_->outcomes.empty());
}

TEST_F(HandingOver, TheFrontOfABufferMayBeSent) {
  Connect();
  const std::string payload = Pattern(kLarge, 1);
  std::vector<std::string> fronts;
  for (const size_t size : {kLarge - 1, kLarge / 2, kLarge / 2 - 1, size_t{5}, size_t{0}}) {
    Buffer buffer = Filled(payload);
    ASSERT_TRUE(port_.HandOver(peer_, kService, buffer, size).ok());
    fronts.push_back(payload.substr(0, size));
  }
  ExpectArrivals(fronts);
}

TEST_F(HandingOver, OnlyAPortThatAllowsItSeesTheSendersMemory) {
  Connect();
  server_->node.Bind(kService + 1).value();
  server_->keep = true;
  const std::string payload = Pattern(kLarge, 1);
  HandOver(payload, {.report = true});
  ASSERT_TRUE(Await(client_->outcomes, 1));
  EXPECT_EQ(client_->outcomes[0].outcome, Outcome::kDelivered);
  const uint64_t shared_bytes = WireBytes();
  EXPECT_EQ(shared_bytes < kKiB, shares()) << shared_bytes;
  EXPECT_GE(service_.stats().held_bytes, kLarge);

  HandOver(payload, {}, kService + 1);
  ExpectArrivals({payload, payload});
  EXPECT_GE(WireBytes() - shared_bytes, kLarge);
  EXPECT_EQ(client_->node.stats().messages_resent, 0);
}

TEST_F(HandingOver, AKeptMessageIsNeverOverwrittenAndOnePeerHoldsOnlySoMuch) {
  Connect({}, {"limits.flow_window=1MiB", "limits.peer_window=1MiB"});
  server_->keep = true;
  for (size_t index = 0; index < 20; ++index) HandOver(Pattern(kLarge, index));
  ASSERT_TRUE(Await(server_->messages, 20));
  EXPECT_GE(WireBytes(), 16 * kLarge);
  // Its messages outlive both nodes.
  const std::vector<Message> kept = std::move(server_->kept);
  cluster_.Destroy(*client_);
  cluster_.Destroy(*server_);
  for (size_t index = 0; index < kept.size(); ++index)
    EXPECT_TRUE(kept[index]->ToString() == Pattern(kLarge, index)) << index;
}

TEST_F(HandingOver, BuffersAreUsedAgainAndThenGoBack) {
  Connect();
  const auto memory = [&] {
    return client_->node.stats().memory_bytes + server_->node.stats().memory_bytes;
  };
  const uint64_t idle = memory();
  for (size_t index = 0; index < 100; ++index) {
    HandOver(Pattern(4 * kLarge, index), {.report = true});
    ASSERT_TRUE(Await(client_->outcomes, index + 1));
    ASSERT_TRUE(std::exchange(server_->messages, {}).at(0).payload == Pattern(4 * kLarge, index));
  }
  if (shares()) {
    EXPECT_LT(WireBytes(), kLarge);
    EXPECT_LT(client_->node.stats().memory_peak_bytes, idle + 16 * kLarge);
    EXPECT_TRUE(cluster_.RunUntil([&] { return memory() < idle + 2 * kLarge; }));
  }
}

TEST_F(HandingOver, BrokenLinksLoseAndRepeatNothing) {
  Connect();
  server_->keep = true;
  std::vector<std::string> payloads;
  for (size_t index = 0; index < 60; ++index) {
    // Some buffers are taken on one link, and sent on the next.
    Buffer early = Filled(payloads.emplace_back(Pattern(60000 + index, index)));
    if (index % 7 == 3) static_cast<void>(client_->node.ResetLink(peer_));
    ASSERT_TRUE(port_
                    .HandOver(peer_, kService, early, payloads.back().size(),
                              {.tag = index, .report = true})
                    .ok());
    for (size_t poll = 0; poll < index % 3; ++poll) (poll == 0 ? client_ : server_)->Poll();
    if (index % 7 == 5) static_cast<void>(client_->node.ResetLink(peer_));
    if (index % 7 == 0) {
      ASSERT_TRUE(Await(client_->outcomes, index + 1));
    }
  }
  ExpectArrivals(payloads);
  ASSERT_TRUE(Await(client_->outcomes, payloads.size()));
  for (size_t index = 0; index < payloads.size(); ++index) {
    EXPECT_EQ(client_->outcomes[index].tag, index);
    EXPECT_EQ(client_->outcomes[index].outcome, Outcome::kDelivered);
    EXPECT_TRUE(server_->kept[index]->ToString() == payloads[index]) << index;
  }
  EXPECT_GE(client_->node.stats().reconnects, 8);
}

TEST_F(HandingOver, APausedPortHoldsItsSenderBackWithinBothBudgets) {
  const std::vector<std::string> small = {"memory.budget=16MiB", "limits.message_size=1MiB"};
  Connect(small, small);
  ASSERT_TRUE(service_.Pause().ok());
  std::vector<std::string> payloads;
  ASSERT_TRUE(cluster_.RunUntil([&] {
    const std::string payload = Pattern(kLarge, payloads.size());
    Buffer buffer = Filled(payload);
    const Status status = port_.HandOver(peer_, kService, buffer, kLarge);
    if (status.ok()) payloads.push_back(payload);
    return status.would_block() && service_.stats().congested != 0;
  }));
  EXPECT_LE(payloads.size() * kLarge, (4 + 2 + 1) * kKiB * kKiB);
  ASSERT_TRUE(service_.Pause(false).ok());
  ExpectArrivals(payloads);
}

TEST_F(HandingOver, ASendThatFailsHasItsOneOutcome) {
  Connect();
  HandOver(Pattern(kLarge, 1), {.tag = 1});
  ASSERT_TRUE(port_.Cancel(peer_, 1).ok());
  HandOver(Pattern(kLarge, 2), {.tag = 2}, kService + 1);
  HandOver(Pattern(kLarge, 3), {.tag = 3});
  ExpectArrivals({Pattern(kLarge, 3)});
  ASSERT_TRUE(Await(client_->outcomes, 2));
  EXPECT_EQ(client_->outcomes[0].cause, NEAP_CANCELLED);
  EXPECT_EQ(client_->outcomes[1].cause, NEAP_NO_SUCH_PORT);
  for (const Seen& outcome : client_->outcomes) EXPECT_EQ(outcome.outcome, Outcome::kFailed);
}

TEST_F(HandingOver, APortThatIsBoundAgainWithoutTheFlagGetsCopies) {
  Connect();
  HandOver(Pattern(kLarge, 1), {.report = true});
  ASSERT_TRUE(Await(client_->outcomes, 1));
  ASSERT_TRUE(service_.Unbind().ok());
  server_->node.Bind(kService).value();
  const uint64_t before = WireBytes();
  HandOver(Pattern(kLarge, 2));
  ExpectArrivals({Pattern(kLarge, 1), Pattern(kLarge, 2)});
  EXPECT_GE(WireBytes() - before, kLarge);
}

TEST_F(HandingOver, MistakesAreRefusedAndLeaveTheBufferWithTheCaller) {
  Connect();
  const Peer other = client_->node.Connect(server_->address).value();
  const std::string payload = Pattern(kLarge, 1);
  Buffer buffer = Filled(payload);
  Buffer ordinary = client_->node.Allocate(kLarge).value();
  EXPECT_EQ(port_.HandOver(other, kService, buffer, kLarge).code(), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(port_.HandOver(peer_, kService, buffer, kLarge + 1).code(), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(port_.HandOver(peer_, kService, buffer, kLarge, {.borrow = true}).code(),
            NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(port_.HandOver(peer_, kService, ordinary, kLarge).code(), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(client_->node.AllocateFor(peer_, 0).error().status().code(), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(client_->node.AllocateFor(peer_, SIZE_MAX).error().status().code(), NEAP_TOO_LARGE);
  EXPECT_EQ(client_->node.AllocateFor(Peer{}, 1).error().status().code(), NEAP_NO_SUCH_PEER);
  ASSERT_TRUE(port_.HandOver(peer_, kService, buffer, kLarge).ok());
  ExpectArrivals({payload});
}

}  // namespace
}  // namespace neap::testing
