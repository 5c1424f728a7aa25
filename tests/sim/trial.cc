#include "tests/sim/trial.h"

#include "plugins/test_pools.h"
#include "tests/sim/actor.h"

namespace neap::sim {
namespace {

using core::kKiB;
using core::kMiB;
using core::kMillisecond;
using core::kSecond;

constexpr uint32_t kManyFlows = 256;
constexpr uint32_t kFramesPerKey = 20;

class Trial : private Stage {
 public:
  using Stage::Stage;

  TrialResult Run() {
    PickConditions();
    actors_.resize(hosts);
    for (uint16_t host = 1; host <= hosts; ++host) Start(host);
    const auto pace = Pick<Duration>({kMillisecond / 20, kMillisecond, 30 * kMillisecond});
    const auto fault_odds = Pick<uint64_t>({4, 20, 1000});
    for (uint64_t steps = 40 + Below(160); steps != 0 && result.violation.empty(); --steps) {
      const uint16_t host = AnyHost();
      OneIn(fault_odds) ? Disturb(host) : actors_[host - 1]->Act();
      world.RunFor(Below(pace));
    }
    Settle();
    Finish();
    return result;
  }

 private:
  uint16_t AnyHost() { return 1 + Below(hosts); }

  void PickConditions() {
    hosts = 2 + Below(3);
    max_size = OneIn(6) ? 300 * kKiB : Pick<size_t>({2 * kKiB, 10 * kKiB, 40 * kKiB});
    world.network.conditions = {
        .delay = Pick<Duration>({core::kMicrosecond, kMillisecond / 10, 3 * kMillisecond}),
        .capacity = Pick<size_t>({kKiB, 32 * kKiB, kMiB}),
        .fragment_size = Pick<size_t>({4 * kKiB, 64 * kKiB}),
        .split_reads = OneIn(2),
        .holds_bodies = Pick<Duration>({{}, {}, 2 * kMillisecond}),
        .cut_every = Pick<size_t>({0, 0, 3 * kKiB, 100 * kKiB, 2 * kMiB}),
        .corrupt_every = Pick<size_t>({0, 0, 0, 200 * kKiB}),
    };
    world.network.conditions.lends_blocks = true;
    corrupts = world.network.conditions.corrupt_every != 0;
    refuse_odds_ = Pick<uint64_t>({0, 0, 2, 10});
    // An ack carries 32 bits of a number. No flow lives to see all 64 wrap.
    first_sequence_ = Pick<uint64_t>({0, UINT32_MAX, INT64_MAX, UINT64_MAX - 100'000}) & ~Below(64);
    keyed_ = OneIn(4);
    encrypted_ = keyed_ && OneIn(2);
    mixed_ = encrypted_ && OneIn(2);
    // With few, flows are retired all the time. Peers of the first release cannot do that.
    max_flows_ = Pick<uint32_t>({kManyFlows, kManyFlows, 3});
    rails_ = 1 + Below(2);
    using transports::kTcp, transports::kVerbs;
    transports_ = Pick<std::vector<core::TransportKind>>({{kTcp}, {kVerbs}, {kVerbs, kTcp}});
    // With units of one page, the mapper can refuse almost any allocation.
    pools_ = plugins::TestPools(
        "nsge", {{plugins::Role::kPages, {{"unit_size", Pick<size_t>({4 * kKiB, 256 * kKiB})}}},
                 {plugins::Role::kChunks, {{"region_size", Pick<size_t>({64 * kKiB, kMiB})}}}});
  }

  // What a reload may change.
  void PickLiveSettings(core::Config& config) {
    config.budget = Pick<size_t>({5 * kMiB, 6 * kMiB, 32 * kMiB});
    config.max_message_size = max_size;
    config.flow_window = Pick<size_t>({64 * kKiB, kMiB});
    config.peer_window = kMiB;
    config.connect_timeout = 2 * kSecond;
    config.link_timeout = Pick<Duration>({100 * kMillisecond, kSecond});
    // Where they differ, one side forgets a connection that the other still has.
    config.peer_timeout = Pick<Duration>({kSecond + kSecond / 2, 3 * kSecond});
    config.idle_probe = 4 * kSecond;
    config.path_timeout = Pick<Duration>({30 * kMillisecond, 400 * kMillisecond});
    config.failback_time = Pick<Duration>({20 * kMillisecond, kSecond});
    // Any two of these pairs have a key in common.
    if (keyed_) {
      config.keys = {{"k", "one"}, {"k", "two"}, {"k", "three"}};
      std::swap(config.keys[Below(3)], config.keys.back());
      config.keys.pop_back();
    }
    // A node that is encrypted stays so, and the others come to it by a reload.
    if (encrypted_ && (config.encryption != core::Encryption::kOff || !mixed_ || OneIn(2))) {
      config.encryption =
          mixed_ || OneIn(2) ? core::Encryption::kPreferred : core::Encryption::kRequired;
    }
  }

  void Start(uint16_t host) {
    NodeOptions options{.config = {.max_flows = max_flows_,
                                   .first_sequence = first_sequence_,
                                   .offers_credit = max_flows_ < kManyFlows || !OneIn(4),
                                   .frames_per_key = kFramesPerKey},
                        .frame_size = Pick<size_t>({4 * kKiB, 16 * kKiB, 64 * kKiB}),
                        .pools = pools_,
                        .transports = transports_};
    if (rails_ == 2) options.config.advertise = {Network::AddressOf(host, 1)};
    PickLiveSettings(options.config);

    std::unique_ptr<Actor>& actor = actors_[host - 1];
    actor.reset();
    actor = std::make_unique<Actor>(static_cast<Stage&>(*this), host, options);
    actor->node().mapper->refuses = [this, dice = world.network.dice().Fork()]() mutable {
      return refuse_odds_ != 0 && dice.OneIn(refuse_odds_);
    };
  }

  void Disturb(uint16_t host) {
    Actor& actor = *actors_[host - 1];
    const uint64_t choice = Below(17);
    if (choice < 2) {
      world.network.CutAll();
    } else if (choice < 5) {
      const uint16_t to = AnyHost();
      world.network.SetPartition(host, to, OneIn(2));
    } else if (choice == 5) {
      actor.node().frozen_until = world.network.now() + Below(5 * kSecond);
    } else if (choice == 6) {
      Start(host);
    } else if (choice == 7) {
      actor.RebindAPort();
    } else if (choice == 8) {
      world.RunFor(Below(5 * kSecond));
    } else if (choice == 9) {
      actor.DisconnectAPeer();
    } else if (choice < 12) {
      actor.ResetALink();
    } else if (choice == 12) {
      core::Config config = actor.config();
      PickLiveSettings(config);
      actor.Reload(config, pools_);
    } else {
      DisturbPath(
          {host, static_cast<uint8_t>(Below(rails_)), transports_[Below(transports_.size())]});
    }
  }

  void DisturbPath(Path path) {
    const uint64_t choice = Below(8);
    if (choice < 3) {
      world.network.SetSilent(path, true);
    } else if (choice < 5) {
      world.network.SetBroken(path, true);
    } else if (choice == 5 && path.rail != 0) {
      world.network.Divert(path, AnyHost());
    } else {
      world.network.Heal();
    }
  }

  void AwaitOutstanding(const std::string& when) {
    if (!world.RunUntil([&] { return !result.violation.empty() || model.Outstanding().empty(); })) {
      model.Violate(model.Outstanding() + when);
    }
  }

  // Once the faults stop, all that is owed must come, and every live connection must work.
  void Settle() {
    world.network.conditions.cut_every = world.network.conditions.corrupt_every = 0;
    world.network.Heal();
    refuse_odds_ = 0;
    for (const auto& actor : actors_) actor->StopStalling();
    AwaitOutstanding(" after the faults had stopped");
    world.RunFor(20 * kSecond);  // Connections that one side has lost come to their end.

    for (const auto& actor : actors_) {
      actor->BindAll();  // Now there is room.
      actor->ReleaseRanges();
    }
    model.ExpectNoMoreLosses();
    for (const auto& actor : actors_) {
      actor->ExerciseAll([&] {
        AwaitOutstanding(" on a healthy network");
        world.RunFor(world.network.conditions.holds_bodies);  // Until then they are charged.
      });
    }
    for (const auto& actor : actors_) actor->ReleaseRanges();
  }

  void Finish() {
    world.RunFor(3 * kSecond);
    for (const auto& actor : actors_) {
      Node& node = actor->node();
      result.reached["encrypted links"] += node.stats().encrypted_links.get();
      // The handshake of a trial link may just have taken a unit.
      world.RunUntil([&] { return node.mapper->mapped <= 256 * kKiB; }, 3 * kSecond);
      if (node.stats().memory_bytes.get() != node.mapper->mapped ||
          node.mapper->mapped > 256 * kKiB || node.memory().send_account().used != 0) {
        model.Violate("an idle node still holds " + std::to_string(node.mapper->mapped) +
                      " bytes, and its sending " +
                      std::to_string(node.memory().send_account().used));
      }
    }
    for (const auto& actor : actors_) actor->node().engine().Close(kSecond);
    world.RunFor(kSecond + kMillisecond);
    for (std::unique_ptr<Actor>& actor : actors_) {
      if (!actor->node().engine().closed() || actor->has_peers()) {
        model.Violate("a node did not close by its deadline");
      }
      actor.reset();
    }
    ranges.CheckAll();
  }

  uint64_t first_sequence_ = 0;
  uint32_t max_flows_ = 0;
  bool keyed_ = false;
  bool encrypted_ = false;
  bool mixed_ = false;  // Some nodes offer no encryption at first.
  uint8_t rails_ = 1;
  std::vector<core::TransportKind> transports_;
  std::shared_ptr<const core::PoolFactory> pools_;
  uint64_t refuse_odds_ = 0;  // Of a mapping failing; 0 for never.
  std::vector<std::unique_ptr<Actor>> actors_;
};

}  // namespace

TrialResult RunTrial(uint64_t seed) { return Trial(seed).Run(); }

}  // namespace neap::sim
