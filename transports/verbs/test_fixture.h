// For tests: rigs that run together, and are checked at the end for anything left behind.
#ifndef NEAP_TRANSPORTS_VERBS_TEST_FIXTURE_H_
#define NEAP_TRANSPORTS_VERBS_TEST_FIXTURE_H_

#include <gtest/gtest.h>
#include <sys/resource.h>

#include "transports/verbs/adapter_double.h"
#include "transports/verbs/test_rig.h"

namespace neap::transports::verbs {

using core::kKiB;
using core::kMiB;
using core::kMillisecond;

inline constexpr size_t kFrame = 16 * kKiB;
inline constexpr size_t kReceive = core::kFrameHeaderSize + kFrame;
inline constexpr size_t kReserve = VerbsOptions().min_receives * kReceive;

inline bool Has(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos;
}

inline void LimitLockedMemory(size_t bytes) {
  const rlimit limit{bytes, 8 * kMiB};
  ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
}

class Verbs : public testing::Test {
 protected:
  struct Pair {
    End& client;
    End& server;
  };

  void SetUp() override { adapter = {}; }

  // Whatever a test did, nothing is left.
  void TearDown() override {
    LimitLockedMemory(8 * kMiB);
    for (Rig& rig : rigs_) {
      for (End& end : rig.ends) {
        end.EndBatch();
        EXPECT_EQ(end.damaged, 0U);
      }
      rig.ends.clear();
      rig.transport.reset();
      rig.memory->pools().ReleaseCached();
      EXPECT_EQ(rig.stats().registered_bytes.get(), 0U);
      EXPECT_EQ(rig.memory->link_account().used, 0U);
      EXPECT_EQ(rig.memory->budget().mapped(), 0U);
    }
    EXPECT_EQ(PinnedBytes(), 0U);
    EXPECT_EQ(adapter.doorbells + adapter.device_memory_regions, 0U);
    for (const std::string& breach : adapter.breaches) ADD_FAILURE() << breach;
  }

  Rig& NewRig(const RigOptions& options = {}) {
    return *running.emplace_back(&rigs_.emplace_back(options));
  }
  bool Until(const std::function<bool()>& done) { return verbs::Run(running, done); }
  void RunFor(core::Duration time) {
    verbs::Run(
        running, [] { return false; }, time);
  }

  Pair Connect(Rig& client, Rig& server, const core::Address& address) {
    End* end = client.Dial(address).value();
    NEAP_ASSERT(Until([&] { return end->open || !end->closed.empty(); }));
    EXPECT_EQ(end->closed, "");
    return {*end, server.ends.back()};
  }
  Pair Connect(Rig& client, Rig& server) {
    return Connect(client, server, server.Listen("192.0.2.1:0").value());
  }

  bool Drain(End& from, End& to) {
    const size_t total = from.written + from.queued();
    return Until([&] { return to.received == total; });
  }
  bool Transfer(End& from, End& to, size_t count, size_t size) {
    from.Queue(count, size);
    return Drain(from, to);
  }
  // Of a default send queue. On soft-RoCE it stops short of the entry that would double its size.
  size_t SendDepth() const { return adapter.vendor == 0 ? 31 : 32; }
  // Fills the first window of a new link, and waits for a wider one.
  bool Widen(Pair pair, size_t size = 300) {
    const size_t frames =
        size < 180 ? SendDepth() - 2 : SendDepth();  // Inline SENDs keep their places for now.
    return Transfer(pair.client, pair.server, 2, size) &&
           Until([&] { return pair.client.link->room().bytes == frames * kFrame; });
  }
  // Every way in which a frame can be staged, and the edges between them.
  bool ExchangeAllSizes(Pair pair) {
    const size_t limit =
        std::min(pair.client.link->limits().frame_size, pair.server.link->limits().frame_size);
    for (const size_t size : {0, 1, 179, 180, 181, 983, 984, 985, 3001, 4055, 4056, 4057, 4096,
                              8152, 8193, 16383, 16384, 65536}) {
      pair.client.Queue(3, std::min(size, limit));
      pair.server.Queue(3, std::min(size, limit));
    }
    return Drain(pair.client, pair.server) && Drain(pair.server, pair.client);
  }
  // Sends until the server's queue holds at least `receives`.
  bool Deepen(Pair pair, Rig& server, size_t receives) {
    size_t peak = 0;
    for (int round = 0; round < 100 && peak < receives * kReceive; ++round) {
      pair.client.Queue(32, 8);
      const size_t total = pair.client.written + pair.client.queued();
      // The server lets them pile up, as one that is busy does.
      verbs::Run(
          {running[0]}, [] { return false; }, 20 * kMillisecond);
      EXPECT_TRUE(Until([&] { return pair.server.received == total; }));
      server.Pass();
      peak = server.pool().posted_bytes.get();
    }
    return peak >= receives * kReceive;
  }

  // Sends a body of the application's own bytes, and says whether its end went from where it lies.
  bool SendsInPlace(Rig& rig, Pair pair, const std::vector<std::byte>& bytes) {
    const core::Segment all{bytes.data(), bytes.size()};
    core::Body* body = rig.memory->bodies().NewBorrowed(rig.memory->send_account(), 0, {&all, 1});
    pair.client.Queue(*body);
    EXPECT_TRUE(Drain(pair.client, pair.server));
    EXPECT_TRUE(Until([&] { return body->references() == 1; }));
    rig.memory->bodies().Unref(body);
    return adapter.last_send_entry == reinterpret_cast<uintptr_t>(&bytes.back()) + 1 - kFrame;
  }

  AdapterDouble& adapter = TheAdapter();
  std::vector<Rig*> running;

 private:
  std::deque<Rig> rigs_;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_TEST_FIXTURE_H_
