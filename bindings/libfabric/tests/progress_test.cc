// Waiting, threads, and peers that are away, close or die.
#include <poll.h>

#include <array>
#include <optional>
#include <set>
#include <thread>

#include "bindings/libfabric/tests/rig.h"

namespace neap::fabric::testing {
namespace {

using Progress = ProviderTest;

constexpr int kLongMs = 60'000;
constexpr const char* kImpatient = "timeouts: {connect: 2s, link: 1s, peer: 2s, idle_probe: 200ms}";

TEST_F(Progress, TheDescriptorWakesItsSleeper) {
  Pair pair({.wait = FI_WAIT_FD});
  pollfd entry{.events = POLLIN};
  Must(fi_control(&pair.b.queue->fid, FI_GETWAIT, &entry.fd));
  fid* queue = &pair.b.queue->fid;
  for (const size_t size : {size_t{1}, kMiB}) {
    const Data sent = Pattern(size, 1);
    Data got(size);
    Must(fi_recv(pair.b.endpoint, got.data(), size, nullptr, 0, nullptr));
    std::jthread sender([&] {
      fi_cq_tagged_entry done{};
      EXPECT_EQ(fi_send(pair.a.endpoint, sent.data(), size, nullptr, 0, nullptr), 0);
      EXPECT_EQ(fi_cq_sread(pair.a.queue, &done, 1, nullptr, kLongMs), 1);
    });
    while (fi_trywait(pair.b.fabric, &queue, 1) == 0) ASSERT_EQ(poll(&entry, 1, kLongMs), 1);
    fi_cq_tagged_entry done{};
    EXPECT_EQ(fi_cq_read(pair.b.queue, &done, 1), 1);
    EXPECT_TRUE(got == sent);
  }
  // It does not stay readable, which would make its sleeper spin.
  Until([&] { return fi_trywait(pair.b.fabric, &queue, 1) == 0 && poll(&entry, 1, 0) == 0; });
}

TEST_F(Progress, ASignalOrATimeoutEndsAWait) {
  const Side side({.wait = FI_WAIT_UNSPEC});
  fi_cq_tagged_entry entry{};
  EXPECT_EQ(fi_cq_sread(side.queue, &entry, 1, nullptr, 1), -FI_EAGAIN);
  const std::jthread other([&] { EXPECT_EQ(fi_cq_signal(side.queue), 0); });
  EXPECT_EQ(fi_cq_sread(side.queue, &entry, 1, nullptr, -1), -FI_EAGAIN);
}

TEST_F(Progress, ASignalIsNotLostOnOneWhoWaitsByItself) {
  const Side side({.wait = FI_WAIT_FD});
  fid* queue = &side.queue->fid;
  Must(fi_cq_signal(side.queue));
  EXPECT_EQ(fi_trywait(side.fabric, &queue, 1), -FI_EAGAIN);
  EXPECT_EQ(fi_trywait(side.fabric, &queue, 1), 0);
}

TEST_F(Progress, ThreadsWaitForDifferentCounts) {
  Side side;
  fid_cntr* counter = side.OpenCounter();
  std::vector<std::jthread> threads;
  threads.reserve(3);
  for (uint64_t turn = 0; turn < 3; ++turn) {
    threads.emplace_back([=] {
      for (uint64_t count = turn; count < 300; count += 3) {
        ASSERT_EQ(fi_cntr_wait(counter, count, kLongMs), 0);
        fi_cntr_add(counter, 1);
      }
    });
  }
  EXPECT_EQ(fi_cntr_wait(counter, 300, kLongMs), 0);
}

TEST_F(Progress, ThreadsShareAnEndpoint) {
  constexpr uint64_t kThreads = 3;
  constexpr uint64_t kEach = 200;
  Pair pair;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (uint64_t tag = 0; tag < kThreads; ++tag) {
    threads.emplace_back([&, tag] {
      for (uint64_t i = 0; i < kEach; ++i) {
        EXPECT_EQ(fi_trecv(pair.b.endpoint, nullptr, 0, nullptr, 0, tag, 0, Context(i)), 0);
        EXPECT_EQ(fi_tinjectdata(pair.a.endpoint, nullptr, 0, i, 0, tag), 0);
      }
    });
  }
  for (uint64_t i = 0; i < kThreads * kEach; ++i) {
    const Entry entry = pair.b.Next();
    ASSERT_EQ(entry.op_context, Context(entry.data));
  }
}

TEST_F(Progress, EndpointsThatDialEachOtherAtOnceLoseNothing) {
  std::array<Side, 4> sides;
  for (Side& side : sides) {
    for (const Side& other : sides) side.Insert(other.name);
  }
  for (uint64_t round = 0; round < 3; ++round) {
    for (Side& side : sides) {
      for (fi_addr_t other = 0; other < sides.size(); ++other) {
        Must(fi_injectdata(side.endpoint, nullptr, 0, round, other));
        Must(fi_recv(side.endpoint, nullptr, 0, nullptr, other, Context(round)));
      }
    }
  }
  for (Side& side : sides) {
    for (size_t i = 0; i < 3 * sides.size(); ++i) {
      const Entry entry = side.Next();
      EXPECT_EQ(std::tuple(entry.err, entry.op_context), std::tuple(0, Context(entry.data)));
    }
  }
}

TEST_F(Progress, ASideThatMakesNoCallsStaysAliveAndServes) {
  UseProfile(kImpatient);
  for (const fi_progress progress : {FI_PROGRESS_MANUAL, FI_PROGRESS_AUTO}) {
    Pair pair({.hints = [&](fi_info& hints) { hints.domain_attr->data_progress = progress; }});
    Data memory = Pattern(200 * kKiB, 1);
    pair.b.Register(memory, 1, FI_REMOTE_READ);
    pair.b.polled = false;
    Must(fi_recv(pair.a.endpoint, nullptr, 0, nullptr, 0, nullptr));
    // The time is the subject here: it has to pass the peer timeout.
    const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(2500);
    Until([&] { return std::chrono::steady_clock::now() > end; });
    ASSERT_TRUE(pair.a.entries.empty());
    Data got(memory.size());
    Must(fi_read(pair.a.endpoint, got.data(), got.size(), nullptr, 0, 0, 1, nullptr));
    EXPECT_EQ(pair.a.Next().err, 0);
    EXPECT_TRUE(got == memory);
  }
}

TEST_F(Progress, ClosingSendsWhatWasInjected) {
  Pair pair;
  const Data sent = Pattern(kKiB, 1);
  for (int i = 0; i < 100; ++i) Must(fi_inject(pair.a.endpoint, sent.data(), kKiB, 0));
  pair.a.CloseEndpoint();
  for (int i = 0; i < 100; ++i) {
    Data got(kKiB);
    Must(fi_recv(pair.b.endpoint, got.data(), kKiB, nullptr, FI_ADDR_UNSPEC, nullptr));
    ASSERT_EQ(pair.b.Next().err, 0);
    ASSERT_TRUE(got == sent);
  }
}

TEST_F(Progress, EveryOperationWithAPeerThatDiesEndsWithAnError) {
  UseProfile(kImpatient);
  Data large(kMiB);
  Child child([&](Side& side) {
    Must(fi_tsend(side.endpoint, large.data(), kMiB, nullptr, 0, 1, nullptr));
    Must(fi_tinject(side.endpoint, nullptr, 0, 0, 2));
    Must(fi_tinject(side.endpoint, nullptr, 0, 0, 3));
  });
  Side side;
  side.Insert(child.name);
  child.Meet(side);
  Must(fi_trecv(side.endpoint, nullptr, 0, nullptr, 0, 3, 0, nullptr));
  ASSERT_EQ(side.Next().err, 0);
  Must(fi_tsend(side.endpoint, large.data(), kMiB, nullptr, 0, 0, Context(1)));
  Must(fi_trecv(side.endpoint, nullptr, 0, nullptr, 0, 9, 0, Context(2)));
  Must(fi_trecv(side.endpoint, nullptr, 0, nullptr, FI_ADDR_UNSPEC, 9, 0, Context(99)));
  child.Kill();
  // It is complete once it is copied, and so has no second entry when it is lost.
  const fi_msg copied{.context = Context(7)};
  Must(fi_sendmsg(side.endpoint, &copied, FI_INJECT_COMPLETE));
  EXPECT_EQ(side.Next().op_context, Context(7));
  Must(fi_send(side.endpoint, "", 1, nullptr, 0, Context(3)));
  Must(fi_read(side.endpoint, large.data(), kMiB, nullptr, 0, 0, 1, Context(4)));
  const auto failed = [&](size_t count) {
    std::set<void*> contexts;
    while (contexts.size() < count) {
      const Entry entry = side.Next();
      EXPECT_NE(entry.err, 0);
      EXPECT_NE(entry.prov_errno, 0);
      EXPECT_TRUE(contexts.insert(entry.op_context).second);
    }
    return contexts;
  };
  EXPECT_EQ(failed(4), (std::set{Context(1), Context(2), Context(3), Context(4)}));

  // What has arrived is still there, but not what waited at the peer. New operations fail too.
  Must(fi_trecv(side.endpoint, nullptr, 0, nullptr, 0, 2, 0, nullptr));
  EXPECT_EQ(side.Next().err, 0);
  Must(fi_trecv(side.endpoint, large.data(), kMiB, nullptr, 0, 1, 0, Context(5)));
  Must(fi_trecv(side.endpoint, nullptr, 0, nullptr, 0, 8, 0, Context(6)));
  Must(fi_inject(side.endpoint, "", 1, 0));
  EXPECT_EQ(failed(3), (std::set{Context(5), Context(6), Context(0)}));
}

TEST_F(Progress, AnIdlePeerThatDiesFailsTheReceiveThatNamesIt) {
  UseProfile(kImpatient);
  Child child([](Side& side) { Must(fi_inject(side.endpoint, nullptr, 0, 0)); });
  Side side;
  side.Insert(child.name);
  child.Meet(side);
  Must(fi_recv(side.endpoint, nullptr, 0, nullptr, FI_ADDR_UNSPEC, nullptr));
  ASSERT_EQ(side.Next().err, 0);
  Must(fi_recv(side.endpoint, nullptr, 0, nullptr, 0, nullptr));
  child.Kill();
  EXPECT_NE(side.Next().err, 0);
}

TEST_F(Progress, ANewEndpointTakesThePlaceOfAClosedOne) {
  Side side;
  std::optional<Side> peer(std::in_place);
  sockaddr_in name = peer->name;
  side.Insert(name);
  for (int life = 0; life < 2; ++life) {
    peer->Insert(side.name);
    Must(fi_inject(peer->endpoint, nullptr, 0, 0));
    Must(fi_recv(side.endpoint, nullptr, 0, nullptr, 0, nullptr));
    EXPECT_EQ(side.Next().err, 0);
    Must(fi_send(side.endpoint, nullptr, 0, nullptr, 0, nullptr));
    EXPECT_EQ(side.Next().err, 0);
    peer.emplace(Options{.before_enabling = [&](Side& next) {
      Must(fi_setname(&next.endpoint->fid, &name, sizeof name));
    }});
  }
}

}  // namespace
}  // namespace neap::fabric::testing
