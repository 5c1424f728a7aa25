// Credit, retired flows and signs of life, against nodes of the second release.
#include "tests/compatibility/replay.h"

namespace neap::core {
namespace {

using Lines = std::vector<std::string>;
using Tags = std::vector<uint64_t>;

class RecordedCredit : public ReplayTest {
 protected:
  static constexpr size_t kMany = 50;

  RecordedCredit() : ReplayTest("wire_v1_credit.txt") {
    dialler_.flow_window = dialler_.peer_window = 64 * kKiB;
    listener_.budget = 8 * kMiB;
    listener_.max_message_size = 64 * kKiB;
    scenes_ = {
        {"hello", [this] { app_->Connect(kServer); }},
        {"first allowance", [this] { Send("unasked", 4000, 1); }},
        {"backlog", [this] { SendMany(4001, 2); }},
        {"announced",
         [this] {
           Send(large_, 4002, 3);
           app_->Send("behind", {}, 4002);
         }},
        {"held back", [this] { Send(large_, 4003, 4); }, [this] { Pause(true); }},
        {"let go", {}, [this] { Pause(false); }},
        {"announced to nobody", [this] { Send(large_, 4004, 5); }},
        {.name = "lapse", .length = 3 * kSecond},
        {.name = "new link", .length = 100 * kMillisecond, .new_link = true},
        {"counted anew", [this] { SendMany(4001, 6); }},
        {"blocked", [this] { Block(); }, [this] { Pause(true); }},
    };
  }

  // A crowd of idle peers brings the first allowance down to its least, so messages can be short.
  void Start(End end) override {
    ReplayTest::Start(end);
    if (end == kDialler) return;
    for (const uint16_t port : {4001, 4002, 4003}) app_->Bind(port);
    world_.network.fixed_random = 0;
    App& crowd = Add(kClient + 1);
    for (int count = 0; count < 64; ++count) crowd.Connect(kServer);
    ASSERT_TRUE(Await(app_->ups, 64));
    world_.network.fixed_random = kEveryRandomNumber;
  }
  void SendMany(uint16_t to, uint64_t tag) {
    for (size_t count = 1; count < kMany; ++count) ASSERT_EQ(app_->Send("m", {}, to), NEAP_OK);
    Send("m", to, tag);
  }
  // The first message is held back and fills the peer's window, so the second needs credit.
  void Block() {
    Send(std::string(64 * kKiB, 'h'), 4003, 7);
    EXPECT_EQ(app_->Send(std::string(64 * kKiB, 'b')), NEAP_PEER_FULL);
  }
  void Pause(bool paused) {
    ASSERT_EQ(app_->engine.PausePeer(4003, app_->ups.back().peer, paused), NEAP_OK);
  }

  // A sender that has asked waits for ever unless it gets an answer, and then the credit.
  bool Answered(uint16_t port) const {
    return std::ranges::any_of(Said(6, port),
                               [](const FrameHeader& status) { return status.ack_port & 2; });
  }
  bool Granted(uint16_t port, size_t weight) const {
    return std::ranges::any_of(Said(6, port),
                               [&](const FrameHeader& status) { return status.ack >= weight; });
  }

  const std::string large_ = PatternAt(0, 4500);
};

TEST_F(RecordedCredit, ASenderIsGrantedWhatItAsksFor) {
  Start(kListener);
  PlayThrough("announced to nobody");
  for (const uint16_t port : {4002, 4003, 4004}) {
    EXPECT_TRUE(Answered(port)) << port;
    EXPECT_TRUE(Granted(port, large_.size() + 128)) << port;
  }
  said_.clear();
  PlayToTheEnd();

  Lines expected{"4000: unasked"};
  expected.insert(expected.end(), kMany, "4001: m");
  expected.insert(expected.end(), {"4002: " + large_, "4002: behind", "4003: " + large_});
  expected.insert(expected.end(), kMany, "4001: m");
  EXPECT_EQ(Messages(), expected);
  EXPECT_TRUE(Granted(4001, kMany * 129));
  EXPECT_TRUE(Answered(4000));
  EXPECT_TRUE(Granted(4000, 64 * kKiB + 128));
  EXPECT_EQ(app_->node.stats().rejected_no_such_port.get(), 1);
}

TEST_F(RecordedCredit, AReceiversCreditIsUsedAndNotExceeded) {
  Start(kDialler);
  PlayThrough("held back");
  EXPECT_EQ(Said(17, 4003).size(), 1);
  EXPECT_TRUE(Said(2, 4003).empty() && Said(3, 4003).empty());
  PlayToTheEnd();
  EXPECT_EQ(TagsWith(NEAP_OK), (Tags{1, 2, 3, 4, 6}));
  EXPECT_EQ(TagsWith(NEAP_NO_SUCH_PORT), Tags{5});
  // Only credit that is leased lets a blocked send past the window.
  EXPECT_EQ(app_->writables.size(), 1);
}

TEST_F(RecordedCredit, ALeaseThatHasLapsedIsNotUsed) {
  Start(kDialler);
  PlayThrough("lapse");
  said_.clear();
  Send(large_, 4001, 0);
  RunFor(kMillisecond);
  EXPECT_EQ(Said(17, 4001).size(), 1);
  EXPECT_TRUE(Said(2, 4001).empty() && Said(3, 4001).empty());
}

// The listener takes one flow, so the dialler has no choice of which to retire.
class RecordedRetirement : public ReplayTest {
 protected:
  RecordedRetirement() : ReplayTest("wire_v1_retire.txt") {
    listener_.max_flows = 1;
    scenes_ = {
        {"hello", [this] { app_->Connect(kServer); }, [this] { app_->Bind(4001); }},
        {"a flow", [this] { Send("one", 4000, 1); }},
        {"another in its place", [this] { Send("two", 4001, 2); }},
        {"the first again", [this] { Send("three", 4000, 3); }},
    };
  }
};

TEST_F(RecordedRetirement, ASendersFlowsAreForgotten) {
  Start(kListener);
  PlayToTheEnd();
  EXPECT_EQ(Messages(), (Lines{"4000: one", "4001: two", "4000: three"}));
  EXPECT_EQ(Said(19, 4000).size(), 1);
  EXPECT_EQ(Said(19, 4001).size(), 1);
}

TEST_F(RecordedRetirement, AReceiversConfirmationFreesThePlace) {
  Start(kDialler);
  PlayToTheEnd();
  EXPECT_EQ(TagsWith(NEAP_OK), (Tags{1, 2, 3}));
}

// A message takes longer than timeouts.link to cross, and the dialler's probe is stuck behind it.
class RecordedSilence : public ReplayTest {
 protected:
  RecordedSilence() : ReplayTest("wire_v1_silence.txt") {
    dialler_.link_timeout = listener_.link_timeout = 2 * kSecond;
    listener_.peer_timeout = 4 * kSecond;
    scenes_ = {
        {"hello", [this] { app_->Connect(kServer); }},
        {"slow", [this] { Send(PatternAt(0, 200), 4000, 1); }, {}, 4 * kSecond},
    };
  }
};

TEST_F(RecordedSilence, ASendersMessageIsTakenAndItsProbeAnswered) {
  Start(kListener);
  PlayToTheEnd();
  EXPECT_EQ(Messages(), Lines{"4000: " + PatternAt(0, 200)});
  EXPECT_FALSE(Said(9).empty());
}

TEST_F(RecordedSilence, UnaskedProbeRepliesKeepTheLink) {
  Start(kDialler);
  PlayToTheEnd();
  EXPECT_EQ(TagsWith(NEAP_OK), Tags{1});
  EXPECT_EQ(Said(1).size(), 1);
}

TEST_F(RecordedSilence, AnIdleDiallerProbesWithinTheListenersTimeout) {
  Start(kDialler);
  PlayThrough("hello");
  said_.clear();
  RunFor(listener_.peer_timeout - 100 * kMillisecond);
  EXPECT_FALSE(Said(8).empty());
}

}  // namespace
}  // namespace neap::core
