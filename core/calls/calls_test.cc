// Each end of a call against a peer that writes its envelopes by hand. The simulation has the rest.
#include "core/calls/calls.h"

#include "tests/sim/engine_fixture.h"

namespace neap::core::calls {
namespace {

constexpr uint16_t kCallPort = 4100;

class ByHand : public EngineTest {
 protected:
  // The fixture's own record ends with the types of datagrams.
  App& AddWithCalls(uint16_t host, uint32_t role) {
    App& app = Add(host);
    app.node.on_event = [this](const neap_event& event) {
      if (event.type == NEAP_EVENT_REPLY) replies_.push_back({event});
      if (event.type == NEAP_EVENT_REQUEST) requests_.push_back({event});
    };
    uint16_t port = kCallPort;
    EXPECT_TRUE(app.node.calls().Bind(port, {.flags = role, .max_message_size = kMiB}).ok());
    return app;
  }
  static Envelope EnvelopeOf(const neap_event& message) {
    Envelope envelope;
    EXPECT_TRUE(envelope.ReadFrom(message));
    return envelope;
  }
  // It keeps what it gets, so that the headers stay.
  App& AddHand(uint16_t host) {
    App& hand = Add(host);
    hand.keeps = true;
    return hand;
  }
  void Send(App& hand, const Envelope& envelope, const std::string& payload = {}) {
    ASSERT_EQ(hand.Send(payload, {.header = &envelope, .header_size = sizeof envelope}, kCallPort),
              NEAP_OK);
    world_.RunFor(kMillisecond);
  }
  // Returns the envelope of the request.
  Envelope CallHand(App& client, App& hand, const neap_call_options& options) {
    Calls& calls = client.node.calls();
    const Target target = Target::Parse(sim::Network::AddressOf(kServer).ToString()).value();
    neap_call_id call = 0;
    EXPECT_EQ(calls.client().Start(calls.Open(kCallPort, target, kPort).value(), {}, options, false,
                                   call),
              NEAP_OK);
    EXPECT_TRUE(Await(hand.messages, hand.messages.size() + 1));
    hand.peer = hand.messages.back().peer;
    return EnvelopeOf(*hand.kept.back());
  }

  std::vector<Seen> replies_;
  std::vector<Seen> requests_;
};

TEST_F(ByHand, AServerCannotEndAnotherCallOrOverfillAReply) {
  App& hand = AddHand(kServer);
  App& client = AddWithCalls(kClient, NEAP_PORT_CALLS);
  const Envelope first = CallHand(client, hand, {.tag = 1});
  const Envelope second = CallHand(client, hand, {.tag = 2, .max_reply_size = 3});
  for (const uint64_t id : {first.id, uint64_t{0}, UINT64_MAX, second.id + (uint64_t{1} << 40)})
    Send(hand, {.id = id, .kind = Kind::kReply});
  EXPECT_TRUE(replies_.empty());

  Send(hand, {.id = second.id, .kind = Kind::kReply}, "four");
  ASSERT_EQ(replies_.size(), 1);
  EXPECT_EQ(replies_[0].tag, 2);
  EXPECT_EQ(replies_[0].outcome, NEAP_UNKNOWN);
}

TEST_F(ByHand, ARequestThatExpiredTooSoonGoesAgainAndResetsTheClock) {
  App& hand = AddHand(kServer);
  App& client = AddWithCalls(kClient, NEAP_PORT_CALLS);
  Send(hand, {.id = CallHand(client, hand, {}).id, .kind = Kind::kExpired});
  ASSERT_TRUE(Await(hand.messages, 2, kSecond));
  const Envelope again = EnvelopeOf(*hand.kept.back());
  EXPECT_EQ(again.flags, Envelope::kResetClock);
  Send(hand, {.id = again.id, .kind = Kind::kReply});
  ASSERT_EQ(replies_.size(), 1);
  EXPECT_EQ(replies_[0].cause, NEAP_OK);
}

TEST_F(ByHand, ARequestThatIsLateIsNeverShown) {
  App& server = AddWithCalls(kServer, NEAP_PORT_SERVES);
  App& hand = AddHand(kClient);
  hand.Connect(kServer);
  ASSERT_TRUE(Await(hand.ups, 1));
  const auto ask = [&](uint64_t id) {
    Send(hand, {.id = id,
                .client_time = WrappedMicros(now()),
                .time_left = 50'000,
                .kind = Kind::kRequest});
  };
  ask(1);
  server.engine.Pause(kCallPort, true);
  ask(2);
  world_.RunFor(60 * kMillisecond);
  server.engine.Pause(kCallPort, false);
  ASSERT_TRUE(Await(hand.messages, 2));
  EXPECT_EQ(requests_.size(), 1);
  EXPECT_EQ(EnvelopeOf(*hand.kept[0]).kind, Kind::kUnanswered);
  EXPECT_EQ(EnvelopeOf(*hand.kept[1]).kind, Kind::kExpired);
}

TEST_F(ByHand, AnyEnvelopesLeaveNothingBehindAtAServer) {
  App& server = AddWithCalls(kServer, NEAP_PORT_SERVES);
  App& hand = Add(kClient);
  hand.Connect(kServer);
  sim::Dice dice(1);
  for (int count = 0; count < 5000; ++count) {
    const Envelope envelope{.id = dice.Below(8),
                            .max_reply_size = static_cast<uint32_t>(dice.Next() >> dice.Below(64)),
                            .client_time = static_cast<uint32_t>(dice.Next()),
                            .time_left = static_cast<uint32_t>(dice.Next() >> dice.Below(64)),
                            .kind = static_cast<Kind>(dice.OneIn(2) ? 1 : dice.Below(10)),
                            .flags = static_cast<uint8_t>(dice.Next())};
    std::string header(dice.Below(NEAP_MAX_HEADER - sizeof envelope + 1), 'h');
    header.append(reinterpret_cast<const char*>(&envelope), sizeof envelope);
    ASSERT_EQ(hand.Send("", {.header = header.data(), .header_size = header.size()}, kCallPort),
              NEAP_OK);
    if (dice.OneIn(100)) world_.RunFor(kMillisecond);
  }
  world_.RunFor(kSecond);
  EXPECT_GT(requests_.size(), 500);
  EXPECT_EQ(server.node.stats().requests_open.get(), 0);
  EXPECT_EQ(server.engine.insides().ports.Find(kCallPort)->call_account->used, 0);
}

}  // namespace
}  // namespace neap::core::calls
