#include "core/wire/handshake.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace neap::core {
namespace {

using ::testing::HasSubstr;
using Step = Handshake::Step;

struct End {
  End(Handshake::Role role, const std::vector<Key>& own) : keys(own), handshake(role) {}

  Handshake::Self self() {
    purpose.last_key = last_key;
    return {keys, random, hello, purpose, link_keys};
  }
  template <typename Expected>
  Expected Take(const Handshake::Message& message) {
    return std::get<Expected>(handshake.Receive(message, self()));
  }

  Keyring keys;
  Random random = [next = uint64_t{0}]() mutable { return ++next; };
  Hello hello{.cluster = "neap",
              .name = "secret name",
              .frame_size = kMinFrameSize,
              .fragment_size = kMinFrameSize,
              .max_flows = 1};
  const Key* last_key = nullptr;
  Handshake::Purpose purpose;
  std::optional<LinkKeys> link_keys;
  Handshake handshake;
};

struct Pair {
  Pair(const std::vector<Key>& diallers, const std::vector<Key>& listeners)
      : dialler(Handshake::Role::kDialler, diallers),
        listener(Handshake::Role::kListener, listeners) {}

  Handshake::Message Greeting() { return dialler.handshake.Greet(dialler.self()); }
  Handshake::Message Proofs() {
    return dialler.Take<Handshake::Message>(listener.Take<Handshake::Message>(Greeting()));
  }
  Handshake::Message Answer() { return listener.handshake.Answer(listener.self()); }

  End dialler;
  End listener;
};

const Key kRed{"red", "one"};
const Key kBlue{"blue", "two"};

TEST(Handshake, WithoutKeysItIsTwoHellos) {
  Pair pair({}, {});
  EXPECT_EQ(pair.listener.Take<Hello>(pair.Greeting()).name, "secret name");
  EXPECT_EQ(pair.listener.handshake.step(), Step::kDeciding);
  EXPECT_EQ(pair.dialler.Take<Hello>(pair.Answer()).name, "secret name");
  for (const End* end : {&pair.dialler, &pair.listener}) {
    EXPECT_EQ(end->handshake.step(), Step::kDone);
    EXPECT_EQ(end->handshake.key(), nullptr);
  }
}

TEST(Handshake, BothEndsProveTheDiallersFirstCommonKeyAndThenHoldNothing) {
  Pair pair({kBlue, kRed}, {kRed, kBlue});
  const Handshake::Message proofs = pair.Proofs();
  EXPECT_EQ(pair.dialler.handshake.step(), Step::kAwaitAnswer);
  EXPECT_EQ(pair.listener.handshake.step(), Step::kAwaitProofs);
  EXPECT_GT(pair.listener.handshake.heap_bytes(), 0U);
  pair.listener.Take<Hello>(proofs);
  pair.dialler.Take<Hello>(pair.Answer());
  for (const End* end : {&pair.dialler, &pair.listener}) {
    EXPECT_EQ(*end->handshake.key(), kBlue);
    EXPECT_EQ(end->handshake.heap_bytes(), 0U);
  }
}

TEST(Handshake, ADiallerWithoutACommonKeyLearnsOnlyWhy) {
  Pair pair({kBlue}, {kRed});
  pair.listener.hello.reason = pair.listener.Take<Handshake::Distrust>(pair.Proofs()).reason;
  pair.listener.hello.refusal = Refusal::kNotAllowed;
  const Handshake::Message refusal = pair.Answer();
  EXPECT_EQ(DecodeHello(refusal.payload)->name, "");
  const auto distrust = pair.dialler.Take<Handshake::Distrust>(refusal);
  EXPECT_EQ(distrust.cause, NEAP_NOT_ALLOWED);
  EXPECT_THAT(distrust.reason, HasSubstr("no key in common"));
}

TEST(Handshake, AnAcceptanceThatSkipsTheChallengeIsNotBelieved) {
  Pair pair({kRed}, {});
  pair.Greeting();
  const Handshake::Message acceptance{{FrameType::kHello}, Encode(pair.listener.hello)};
  EXPECT_THAT(pair.dialler.Take<Handshake::Distrust>(acceptance).reason, HasSubstr("not proven"));
}

TEST(Handshake, AnAnswerThatWasChangedIsNotBelieved) {
  Pair pair({kRed}, {kRed});
  pair.listener.Take<Hello>(pair.Proofs());
  Handshake::Message answer = pair.Answer();
  answer.payload[answer.payload.find("secret")] = 'S';
  EXPECT_EQ(pair.dialler.Take<Handshake::Distrust>(answer).cause, NEAP_NOT_ALLOWED);
}

TEST(Handshake, AMessageOutOfTurnIsAViolation) {
  Pair pair({kRed}, {kRed});
  const Handshake::Message greeting = pair.Greeting();
  const auto violates = [](End& end, const Handshake::Message& message) {
    return std::holds_alternative<Handshake::Violation>(end.handshake.Receive(message, end.self()));
  };
  EXPECT_TRUE(violates(pair.listener, {{FrameType::kProof}, ""}));
  const auto challenge = pair.listener.Take<Handshake::Message>(greeting);
  EXPECT_TRUE(violates(pair.listener, greeting));
  EXPECT_TRUE(violates(pair.listener, challenge));
  EXPECT_FALSE(violates(pair.dialler, challenge));
  EXPECT_TRUE(violates(pair.dialler, challenge));
}

TEST(Handshake, OnlyALinkThatProvesTheLastKeyMayResume) {
  for (const bool proves_red : {false, true}) {
    Pair pair({kRed}, {kRed, kBlue});
    if (proves_red) pair.dialler.last_key = pair.dialler.keys.current().front();
    pair.dialler.keys.Replace({kBlue});
    const Keyring& keys = pair.listener.keys;
    pair.listener.purpose.key_of = [&](const Hello&) { return keys.current().front(); };
    pair.listener.Take<Hello>(pair.Proofs());
    EXPECT_EQ(pair.listener.handshake.MayResume(keys.current().front(), keys), proves_red);
  }
}

}  // namespace
}  // namespace neap::core
