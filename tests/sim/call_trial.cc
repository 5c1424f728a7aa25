#include "tests/sim/call_trial.h"

#include "absl/strings/str_cat.h"
#include "plugins/test_pools.h"
#include "tests/sim/call_actor.h"

namespace neap::sim {
namespace {

using core::kKiB;
using core::kMiB;
using core::kMillisecond;
using core::kSecond;

class CallTrial : private CallStage {
 public:
  using CallStage::CallStage;

  TrialResult Run() {
    PickConditions();
    parties_.resize(2 + dice().Below(3));
    for (size_t index = 0; index < parties_.size(); ++index) Start(index);
    const auto pace = Pick<Duration>({kMillisecond / 20, kMillisecond, 60 * kMillisecond});
    const auto fault_odds = Pick<uint64_t>({4, 20, 1000});
    for (uint64_t steps = 40 + dice().Below(120); steps != 0 && result.violation.empty(); --steps) {
      const size_t index = dice().Below(parties_.size());
      if (parties_[index].actor->node().engine().closed()) Start(index);
      dice().OneIn(fault_odds) ? Disturb(index) : Act(parties_[index]);
      world.RunFor(dice().Below(pace));
    }
    Settle();
    return result;
  }

 private:
  struct Party {
    std::unique_ptr<CallActor> actor;
    std::vector<neap_service> services;
    neap_peer latest_peer = 0;  // Of a call that has ended.
    bool closing = false;
  };

  Dice& dice() { return world.network.dice(); }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[dice().Below(choices.size())];
  }
  uint16_t AnyHost() { return 1 + dice().Below(parties_.size()); }

  void PickConditions() {
    largest_ = Pick<size_t>({2 * kKiB, 10 * kKiB, 100 * kKiB});
    world.network.conditions = {
        .delay = Pick<Duration>({core::kMicrosecond, kMillisecond / 10, 3 * kMillisecond}),
        .capacity = Pick<size_t>({kKiB, 32 * kKiB, kMiB}),
        .split_reads = dice().OneIn(2),
        .holds_bodies = Pick<Duration>({{}, {}, 2 * kMillisecond}),
        .cut_every = Pick<size_t>({0, 0, 5 * kKiB, 300 * kKiB}),
    };
    refuse_odds_ = Pick<uint64_t>({0, 0, 10});
  }

  std::string AnyNames() {
    std::string names = Network::AddressOf(AnyHost()).ToString();
    while (dice().OneIn(2) && names.size() < 60)
      absl::StrAppend(&names, ",", Network::AddressOf(AnyHost()).ToString());
    return dice().OneIn(4) ? absl::StrCat("moving.test:", AnyHost(), ",", names) : names;
  }

  void Start(size_t index) {
    static const auto pools =
        plugins::TestPools("nsge", {{plugins::Role::kPages, {{"unit_size", 16 * kKiB}}},
                                    {plugins::Role::kChunks, {{"region_size", 128 * kKiB}}}});
    const NodeOptions options{
        .config = {.budget = Pick<size_t>({5 * kMiB, 32 * kMiB}),
                   .max_message_size = largest_,
                   .flow_window = Pick<size_t>({64 * kKiB, kMiB}),
                   .peer_window = kMiB,
                   .connect_timeout = 2 * kSecond,
                   .link_timeout = Pick<Duration>({100 * kMillisecond, kSecond}),
                   .peer_timeout = Pick<Duration>({2 * kSecond, 3 * kSecond}),
                   .idle_probe = 4 * kSecond,
                   .path_timeout = Pick<Duration>({30 * kMillisecond, kSecond})},
        .pools = pools};
    Party& party = parties_[index] = {};
    party.actor = std::make_unique<CallActor>(static_cast<CallStage&>(*this), index + 1, options);
    CallActor& actor = *party.actor;
    actor.node().spins = dice().OneIn(2);
    actor.node().mapper->refuses = [this, own = dice().Fork()]() mutable {
      return refuse_odds_ != 0 && own.OneIn(refuse_odds_);
    };
    actor.on_end = [&party](const CallRecord& record) {
      if (record.peer != 0) party.latest_peer = record.peer;
    };
    actor.next_hop = actor.Open(AnyNames(), CallActor::kBack);
    party.services = {actor.Open(AnyNames(), CallActor::kFront),
                      actor.Open(AnyNames(), CallActor::kFront)};
  }

  uint32_t AnySize() { return dice().OneIn(2) ? dice().Below(100) : dice().Below(largest_ + 1); }

  CallRecord* CallOnce(Party& party, neap_service service, Duration timeout, neap_peer peer = 0) {
    const Order order{0, AnySize(), AnySize(),
                      static_cast<uint32_t>(dice().Below(Order::kMannerCount))};
    const auto maybe = [&](uint32_t flag) { return dice().OneIn(3) ? flag : 0; };
    const uint32_t flags =
        maybe(NEAP_CALL_REPEATABLE) | maybe(NEAP_CALL_BORROW) | maybe(NEAP_CALL_BULK_READ);
    return party.actor->Call(
        service, order,
        {.flags = flags,
         .deadline_ns = core::NanosOf(world.network.now() + timeout),
         .max_reply_size = dice().OneIn(2) ? largest_ : std::max(order.reply_size, 1U),
         .peer = peer});
  }

  // One of the latest, which is the likeliest to be under way.
  CallRecord* RecentCallOf(const Party& party) {
    if (records.empty()) return nullptr;
    CallRecord& record =
        records[records.size() - 1 - dice().Below(std::min<size_t>(records.size(), 12))];
    return record.caller == party.actor.get() ? &record : nullptr;
  }

  void Act(Party& party) {
    CallActor& actor = *party.actor;
    neap_service& service = party.services[dice().Below(2)];
    const auto timeout =
        Pick<Duration>({kMillisecond / 5, 8 * kMillisecond, kSecond, 20 * kSecond});
    const uint64_t choice = dice().Below(20);
    if (choice < 10) {
      for (auto count = Pick<size_t>({1, 1, 1, 4, 30}); count != 0; --count)
        CallOnce(party, service, timeout);
    } else if (choice < 14) {
      actor.Work(1 + dice().Below(20));
    } else if (choice < 17) {
      const CallRecord* record = RecentCallOf(party);
      if (record != nullptr && actor.calls().client().Cancel(record->handle) == NEAP_OK) {
        ++result.reached["cancelled calls"];
        if (record->ended) result.Violate("a call was cancelled after its end");
      }
    } else if (choice == 17) {
      for (const neap_service each : party.services) {
        if (party.latest_peer != 0 && CallOnce(party, each, timeout, party.latest_peer) != nullptr)
          ++result.reached["pinned calls"];
      }
    } else if (choice == 18) {
      actor.keeps_replies = dice().OneIn(2);
      actor.ReleaseReplies();
    } else if (!party.closing) {
      actor.calls().client().Close(service);
      service = actor.Open(AnyNames(), CallActor::kFront);
    }
  }

  void Disturb(size_t index) {
    Party& party = parties_[index];
    CallActor& actor = *party.actor;
    uint16_t port = Pick({CallActor::kFront, CallActor::kBack});
    const uint64_t choice = dice().Below(13);
    if (choice < 2) {
      world.network.CutAll();
    } else if (choice < 4) {
      const uint16_t to = AnyHost();
      world.network.SetPartition(actor.host(), to, dice().OneIn(2));
    } else if (choice == 4) {
      actor.node().frozen_until = world.network.now() + dice().Below(4 * kSecond);
    } else if (choice == 5) {
      Start(index);
    } else if (choice == 6) {
      party.closing = true;
      actor.calls().Close(Pick<Duration>({{}, 10 * kMillisecond, kSecond}));
    } else if (choice == 7 && !party.closing) {
      actor.calls().Drain(port, dice().OneIn(2));
    } else if (choice == 8 && !party.closing) {
      actor.node().engine().Pause(port, dice().OneIn(2));
    } else if (choice == 9 && !party.closing) {
      actor.calls().Unbind(port);
      static_cast<void>(actor.calls().Bind(port, {.flags = NEAP_PORT_SERVES}));
    } else if (choice == 10) {
      world.names.addresses["moving.test"].assign(dice().Below(2), Network::AddressOf(0));
    } else {
      world.RunFor(dice().Below(3 * kSecond));
    }
  }

  void AwaitEnds(const char* when) {
    const auto done = [&] {
      for (Party& party : parties_) {
        party.actor->ReleaseReplies();
        party.actor->Work(SIZE_MAX);
      }
      return open_calls == 0 || !result.violation.empty();
    };
    if (!world.RunUntil(done, 40 * kSecond))
      result.Violate(absl::StrCat("a call never ended ", when));
  }

  // A bind is refused if the port is bound, and while messages hold the budget that its reserve
  // needs. So this may have to be repeated.
  static void Serve(CallActor& actor) {
    for (uint16_t port : {CallActor::kFront, CallActor::kBack}) {
      static_cast<void>(actor.calls().Bind(port, {.flags = NEAP_PORT_SERVES}));
      actor.calls().Drain(port, false);
      actor.node().engine().Pause(port, false);
    }
  }

  // Every call ends, even if the faults stay. Once they stop, every call gets its answer.
  void Settle() {
    AwaitEnds("while there were faults");
    world.network.conditions.cut_every = 0;
    world.network.Heal();
    refuse_odds_ = 0;
    for (size_t index = 0; index < parties_.size(); ++index) {
      if (parties_[index].closing) Start(index);
    }
    // Connections that one side has lost come to their end.
    for (int second = 0; second < 12; ++second) {
      for (Party& party : parties_) Serve(*party.actor);
      world.RunFor(kSecond);
      AwaitEnds("after the faults had stopped");
    }

    const size_t first = records.size();
    for (Party& party : parties_) {
      for (const neap_service service : party.services) CallOnce(party, service, 20 * kSecond);
    }
    AwaitEnds("on a healthy network");
    for (size_t index = first; index < records.size(); ++index) {
      if (records[index].outcome != NEAP_DELIVERED)
        result.Violate("a call got no answer on a healthy network: " + records[index].details);
    }
    world.RunFor(kSecond);
    for (Party& party : parties_) party.actor->ExpectIdle();
    for (Party& party : parties_) party.actor->calls().Close(kSecond);
    world.RunFor(kSecond + kMillisecond);
    for (Party& party : parties_) {
      if (!party.actor->node().engine().closed()) result.Violate("a node did not close in time");
    }
  }

  size_t largest_ = 0;
  uint64_t refuse_odds_ = 0;  // Of a mapping failing; 0 for never.
  std::vector<Party> parties_;
};

}  // namespace

TrialResult RunCallTrial(uint64_t seed) { return CallTrial(seed).Run(); }

}  // namespace neap::sim
