// Calls on the simulated network, while each allocation from the heap fails in its turn.
#include <gtest/gtest.h>

#include "core/base/try_heap.h"
#include "tests/heap/failing_heap.h"
#include "tests/sim/realm.h"
#include "tests/sim/world.h"

namespace neap::testing {
namespace {

using core::calls::Calls;
using core::calls::Request;

// As the C API does, it turns an exhausted heap into a failure.
bool Try(const std::function<bool()>& call) {
  bool done = false;
  sim::InNeap([&] { core::TryHeap([&] { done = call(); }); });
  return done;
}

class CallScenario {
 public:
  void Play() {
    server_.on_event = [this](const neap_event& event) { Serve(event); };
    client_.on_event = [this](const neap_event& event) {
      if (event.type != NEAP_EVENT_REPLY) return;
      Record& record = records_.at(event.tag);
      ++record.ends;
      record.outcome = event.outcome;
      record.cause = event.cause;
    };
    Insist([&] { return Bind(server_, NEAP_PORT_SERVES); });
    Insist([&] { return Bind(client_, NEAP_PORT_CALLS); });
    const core::Target target = core::Target::Parse("server:9,server:1").value();
    world_.names.addresses["server"] = {sim::Network::AddressOf(0)};
    Insist([&] {
      service_ = client_.calls().Open(kPort, target, kPort).value();
      return true;
    });

    for (const size_t size : {10, 5000, 100'000}) {
      for (const uint32_t flags : {0, +NEAP_CALL_BORROW, NEAP_CALL_BULK_READ | NEAP_CALL_BORROW})
        Call(size, flags);
    }
    world_.RunFor(50 * core::kMillisecond);
    if (const neap_call_id call = Call(10, 0)) {
      world_.RunFor(core::kMillisecond);
      Try([&] { return client_.calls().client().Cancel(call) == NEAP_OK; });
    }
    Settle();

    MendHeap();
    world_.RunFor(60 * core::kSecond);
    ASSERT_NE(Call(10, 0), 0);
    Settle();
    EXPECT_EQ(records_.back().cause, NEAP_OK);
    EXPECT_EQ(server_.stats().requests_open.get(), 0);
    EXPECT_EQ(client_.stats().exposures.get(), 0);
  }

 private:
  static constexpr uint16_t kPort = 7;
  struct Record {
    int runs = 0;
    int ends = 0;
    uint16_t outcome = 0;
    neap_status cause = NEAP_OK;
  };

  static void Insist(const std::function<bool()>& call) {
    while (!Try(call)) {
    }
  }
  static bool Bind(sim::Node& node, uint32_t role) {
    uint16_t port = kPort;
    return node.calls().Bind(port, {.flags = role, .max_message_size = core::kMiB}).ok();
  }

  neap_call_id Call(size_t size, uint32_t flags) {
    const uint64_t number = records_.size();
    const core::Segment payload{bytes_.data(), size};
    neap_call_options options{
        .flags = flags, .tag = number, .header = &number, .header_size = sizeof number};
    if ((flags & NEAP_CALL_BULK_READ) != 0) options.bulk = {bytes_.data(), size};
    neap_call_id call = 0;
    if (!Try([&] {
          return client_.calls().client().Start(service_, {&payload, 1}, options, false, call) ==
                 NEAP_OK;
        }))
      return 0;
    records_.emplace_back();
    return call;
  }

  // It keeps every other request.
  void Serve(const neap_event& event) {
    if (event.type != NEAP_EVENT_REQUEST) return;
    uint64_t number = 0;
    std::memcpy(&number, event.header, sizeof number);
    ++records_.at(number).runs;
    const neap_event* kept = nullptr;
    if (number % 2 != 0 && Try([&] { return server_.calls().Keep(&event, kept) == NEAP_OK; }))
      return kept_.push_back(kept);
    Try([&] { return server_.calls().server().Reply(Request::Of(event), answer_) == NEAP_OK; });
  }

  void Settle() {
    EXPECT_TRUE(world_.RunUntil([&] {
      for (const neap_event* kept : std::exchange(kept_, {})) {
        Try([&] {
          return static_cast<core::calls::Ticket&>(Request::Of(*kept)).Post(answer_) == NEAP_OK;
        });
        sim::InNeap([&] { Calls::Release(*kept); });
      }
      return client_.stats().calls_open.get() == 0;
    }));
    for (const Record& record : records_) {
      EXPECT_EQ(record.ends, 1);
      EXPECT_LE(record.runs, record.outcome == NEAP_FAILED ? 0 : 1);
    }
  }

  std::string bytes_ = std::string(100'000, 'b');
  const core::Segment reply_{bytes_.data(), 3000};
  const core::calls::Answer answer_{.kind = core::calls::Kind::kReply, .payload = {&reply_, 1}};
  sim::World world_;
  sim::Node& server_ = world_.Start(1);
  sim::Node& client_ = world_.Start(2);
  neap_service service_ = 0;
  std::vector<Record> records_;
  std::vector<const neap_event*> kept_;
};

TEST(SimulatedHeap, EveryCallStillEndsOnce) {
  for (const int64_t outage : {1, 20})
    EXPECT_GT(FailEachAllocation(outage, [] { CallScenario().Play(); }), 50);
}

}  // namespace
}  // namespace neap::testing
