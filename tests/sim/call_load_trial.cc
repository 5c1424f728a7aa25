#include <array>

#include "absl/strings/str_format.h"
#include "plugins/test_pools.h"
#include "tests/sim/call_actor.h"
#include "tests/sim/call_trial.h"

namespace neap::sim {
namespace {

using core::kKiB;
using core::kMiB;
using core::kMillisecond;
using core::kSecond;

constexpr size_t kLargestCall = 64 * kKiB;
// It covers the reserves of a CallActor, and next to nothing more.
constexpr size_t kLeastBudget = 4 * kMiB + 640 * kKiB;
constexpr Duration kStep = 5 * kMillisecond;

class CallLoadTrial : private CallStage {
 public:
  using CallStage::CallStage;

  TrialResult Run() {
    world.network.conditions = {
        .delay = Pick<Duration>({kMillisecond / 10, kMillisecond / 2, 3 * kMillisecond}),
        .capacity = Pick({64 * kKiB, kMiB})};
    constexpr std::array kTroubles = {
        std::pair("nodes that call each other", &CallLoadTrial::CallEachOther),
        std::pair("rolling restarts", &CallLoadTrial::RestartInTurn),
        std::pair("clients that stall", &CallLoadTrial::StallClients),
        std::pair("floods of calls", &CallLoadTrial::FloodAServer),
        std::pair("servers that die", &CallLoadTrial::KillAServer)};
    const auto& [name, trouble] = kTroubles.at(dice().Below(kTroubles.size()));
    ++result.reached[name];
    (this->*trouble)();
    if (!result.violation.empty()) result.violation += std::string(" [") + name + "]";
    return result;
  }

 private:
  // Keeps a number of calls under way.
  struct Load {
    CallActor* caller = nullptr;
    neap_service service = 0;
    size_t depth = 1;
    Order order;
    neap_call_options options{};
    Duration timeout = 30 * kSecond;
    Duration longest = core::kForever;  // Unless kForever, each has to succeed within this.
    std::vector<const CallRecord*> open;
  };

  Dice& dice() { return world.network.dice(); }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[dice().Below(choices.size())];
  }
  uint32_t AnySize() { return Pick<uint32_t>({0, 64, 4 * kKiB, kLargestCall}); }
  static std::string NameOf(uint16_t host) { return Network::AddressOf(host).ToString(); }

  CallActor& Start(uint16_t host, size_t budget = 16 * kMiB) {
    static const auto pools =
        plugins::TestPools("nsge", {{plugins::Role::kPages, {{"unit_size", 64 * kKiB}}},
                                    {plugins::Role::kChunks, {{"region_size", 64 * kKiB}}}});
    const core::Config config{.budget = budget,
                              .max_message_size = kLargestCall,
                              .flow_window = Pick({64 * kKiB, 256 * kKiB}),
                              .link_timeout = 2 * kSecond,
                              .peer_timeout = 6 * kSecond,
                              .path_timeout = 200 * kMillisecond,
                              .checksums = false};
    actors_.erase(host);
    return actors_
        .try_emplace(host, static_cast<CallStage&>(*this), host,
                     NodeOptions{config, 16 * kKiB, pools})
        .first->second;
  }

  Load& AddLoad(CallActor& caller, const std::string& names, Load load) {
    load.caller = &caller;
    load.service = caller.Open(names, CallActor::kFront);
    return loads_.emplace_back(std::move(load));
  }

  void Tend(Load& load) {
    std::erase_if(load.open, [&](const CallRecord* record) {
      const Duration time = record->ended ? record->time : world.network.now() - record->started;
      if (load.longest != core::kForever && (record->cause != NEAP_OK || time > load.longest)) {
        result.Violate(absl::StrFormat("a healthy client's call took %d ms, and has cause %d: %s",
                                       time / kMillisecond, record->cause, record->details));
      }
      return record->ended;
    });
    load.options.deadline_ns = core::NanosOf(world.network.now() + load.timeout);
    while (load.open.size() < load.depth) {
      const CallRecord* record = load.caller->Call(load.service, load.order, load.options);
      if (record == nullptr) break;
      load.open.push_back(record);
    }
  }

  void Pass(Duration duration) {
    for (const Time end = world.network.now() + duration;
         world.network.now() < end && result.violation.empty(); world.RunFor(kStep)) {
      for (Load& load : loads_) Tend(load);
      for (auto& [host, actor] : actors_) actor.Work(20);
    }
  }

  // The calls that are under way still have to succeed.
  void Finish() {
    for (Load& load : loads_) load.depth = 0;
    const auto awaited = [](const Load& load) {
      return load.longest != core::kForever && !load.open.empty();
    };
    while (std::ranges::any_of(loads_, awaited) && result.violation.empty()) Pass(kStep);
  }

  // Each request waits for a call to the other node, and their reserves are all that they have.
  void CallEachOther() {
    for (const uint16_t host : {1, 2}) {
      CallActor& actor = Start(host, kLeastBudget);
      actor.next_hop = actor.Open(NameOf(3 - host), CallActor::kBack);
      AddLoad(actor, NameOf(3 - host),
              {.depth = Pick<size_t>({8, 60}),
               .order = {0, AnySize(), AnySize(), Order::kForwarded},
               .options = {.flags = dice().OneIn(2) ? uint32_t{NEAP_CALL_BORROW} : 0},
               .longest = 5 * kSecond});
    }
    Pass(100 * kMillisecond);
    Finish();
  }

  void RestartInTurn() {
    for (const uint16_t host : {1, 2, 3}) Start(host);
    CallActor& clients = Start(4, 64 * kMiB);
    for (size_t count = 1 + dice().Below(4); count != 0; --count) {
      AddLoad(clients, NameOf(1) + "," + NameOf(2) + "," + NameOf(3),
              {.depth = Pick<size_t>({1, 10}),
               .order = {0, AnySize() / 4, AnySize() / 4,
                         Pick<uint32_t>({Order::kAtOnce, Order::kLater})},
               .longest = kSecond});
    }
    for (const uint16_t host : {1, 2, 3, 1}) {
      Pass(dice().Below(40 * kMillisecond));
      CallActor& server = actors_.at(host);
      server.calls().Close(5 * kSecond);
      while (!server.node().engine().closed() && result.violation.empty()) Pass(kStep);
      actors_.erase(host);
      Pass(Pick<Duration>({{}, 30 * kMillisecond}));
      Start(host);
    }
    Finish();
  }

  void AddWitness(Duration longest) {
    AddLoad(Start(2), NameOf(1), {.order = {0, 64, AnySize()}, .longest = longest});
  }

  void StallClients() {
    Start(1);
    for (uint16_t host = 3; host < 3 + Pick({1, 3}); ++host) {
      CallActor& stalled = Start(host, kLeastBudget);
      stalled.keeps_replies = true;
      for (auto count = Pick<size_t>({1, 6}); count != 0; --count)
        AddLoad(stalled, NameOf(1), {.depth = 40, .order = {0, 64, kLargestCall}});
    }
    AddWitness(300 * kMillisecond);
    Pass(600 * kMillisecond);
    Finish();
  }

  // Most of the flood is late by the time that it would run, and must not take the server's time.
  void FloodAServer() {
    CallActor& server = Start(1);
    server.cost = kMillisecond;
    CallActor& crowd = Start(3, 64 * kMiB);
    for (auto count = Pick<size_t>({1, 10}); count != 0; --count) {
      AddLoad(crowd, NameOf(1),
              {.depth = 200,
               .order = {0, 64, 64, Pick<uint32_t>({Order::kAtOnce, Order::kLater})},
               .timeout = Pick<Duration>({100 * kMillisecond, 30 * kSecond})});
    }
    // A batch has as many requests as there is room for replies.
    AddWitness(4 * server.cost * (4 * kMiB / kLargestCall) + 50 * kMillisecond);
    Pass(600 * kMillisecond);
    Finish();
  }

  void KillAServer() {
    for (const uint16_t host : {1, 2}) Start(host);
    AddLoad(Start(3), NameOf(1) + "," + NameOf(2),
            {.depth = 4,
             .order = {0, AnySize() / 4, 64, Order::kLater},
             .options = {.flags = NEAP_CALL_REPEATABLE},
             .longest = 3 * kSecond});
    Pass(30 * kMillisecond);
    if (dice().OneIn(2)) {
      actors_.erase(1);
    } else {
      actors_.at(1).node().frozen_until = core::kNever;
    }
    Pass(10 * kMillisecond);
    Finish();
  }

  std::map<uint16_t, CallActor> actors_;
  std::deque<Load> loads_;
};

}  // namespace

TrialResult RunCallLoadTrial(uint64_t seed) { return CallLoadTrial(seed).Run(); }

}  // namespace neap::sim
