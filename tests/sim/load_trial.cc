#include "tests/sim/load_trial.h"

#include <algorithm>
#include <list>
#include <numeric>
#include <set>

#include "absl/strings/str_format.h"
#include "core/flow/patience.h"
#include "plugins/test_pools.h"
#include "tests/sim/worker.h"

namespace neap::sim {
namespace {

using core::kKiB;
using core::kMiB;
using core::kMillisecond;
using core::kSecond;

// Sizes and timeouts are a fraction of the default profile's, so that a seed is quick.
constexpr size_t kLargest = 256 * kKiB;
constexpr size_t kHubBudget = 24 * kMiB;
constexpr size_t kPortLimit = 4 * kLargest;  // Three of the largest messages fit.
constexpr Duration kLinkTimeout = 2 * kSecond;
constexpr Duration kPeerTimeout = 6 * kSecond;
constexpr Duration kTick = 5 * kMillisecond;
// Shares and delays count from here on. Links, connections and resends count from the start.
constexpr Duration kOnset = kSecond;
constexpr Duration kRun = 2 * kSecond;

// What one pass may do, however many peers there are. It may answer each message of a batch.
constexpr uint64_t kMostWrites = core::Batch::kCapacity + 600;
constexpr size_t kMostMapped = 8 * kMiB;

// The hub's ports. A crowd binds the one that it uses.
enum Port : uint16_t { kHealthy = 1, kBusy, kKeeping, kBacklog, kStalled, kFar };

const char* NameOf(Trouble trouble) { return kTroubleNames.at(static_cast<size_t>(trouble)); }
int64_t Millis(Duration duration) { return duration / kMillisecond; }

class LoadTrial {
 public:
  explicit LoadTrial(uint64_t seed) : world_(seed), huge_crowds_(seed % 100 == 0) {}

  TrialResult Run(std::optional<Trouble> only) {
    if (only) troubles_ = {*only};
    for (size_t count = only ? 0 : Pick({1, 1, 2, 3}); troubles_.size() < count;)
      troubles_.insert(static_cast<Trouble>(dice().Below(kPickedTroubles)));
    world_.network.conditions = {
        .delay = Pick<Duration>({kMillisecond / 50, kMillisecond / 2, 3 * kMillisecond}),
        .capacity = Pick({64 * kKiB, kMiB})};
    frame_size_ = Pick({16 * kKiB, 64 * kKiB});
    StartHubAndWitness();
    for (const Trouble trouble : troubles_) {
      ++result_.reached[NameOf(trouble)];
      Prepare(trouble);
    }

    for (const auto& begin : beginnings_) begin();
    Pass(onset_);
    for (Stream& stream : streams_) stream.onset_weight = std::exchange(stream.weight, 0);
    const std::array witnessed = {&witness_->Start(to_hub_, Witnessing()),
                                  &hub_->Start(to_witness_, Witnessing())};
    for (const auto& begin : late_beginnings_) begin();
    Pass(run_);
    for (const Stream* stream : witnessed) {
      // Its ports then have only their reserves, and laggards are tried one after the other.
      const bool laggards = Has(Trouble::kFrozenSenders) || Has(Trouble::kSlowSenders);
      if (hub_may_fill_ && (stream->sender == hub_ || laggards)) continue;
      // Credit may take a round trip, and the hub's application a batch for each step.
      ExpectServed(*stream,
                   witness_wait_ + witness_batches_ * hub_->longest_batch +
                       (stream->sender == hub_ ? hub_round_ : Duration()),
                   stream->sender == hub_ ? "a message to the witness" : "the witness's message");
    }
    for (const auto& check : checks_) check();
    CheckEveryone();
    for (const Trouble trouble : troubles_) {
      if (!result_.violation.empty())
        result_.violation += std::string(" [") + NameOf(trouble) + "]";
    }
    return result_;
  }

 private:
  struct Crowd {
    Worker* worker;
    std::vector<neap_peer> peers;  // At the end that dialled.
    std::vector<Stream*> streams;
  };

  Dice& dice() { return world_.network.dice(); }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[dice().Below(choices.size())];
  }
  // Mostly a few, and rarely a thousand.
  size_t PickCount(size_t least, size_t most = 1000) {
    const size_t scale = dice().OneIn(200) || huge_crowds_ ? 1000 : dice().OneIn(12) ? 100 : 16;
    const size_t count = std::clamp<size_t>(scale - dice().Below(scale * 3 / 4), least, most);
    if (count > 500) ++result_.reached["crowds of over 500"];
    return count;
  }
  bool Has(Trouble trouble) const { return troubles_.contains(trouble); }
  bool HubIsSlow() const { return Has(Trouble::kBusyServer) || Has(Trouble::kBacklog); }
  Time now() const { return world_.network.now(); }

  Worker& AddWorker(size_t budget, bool old) {
    static const auto pools =
        plugins::TestPools("nsge", {{plugins::Role::kChunks, {{"region_size", kLargest}}}});
    const core::Config config{.budget = budget,
                              .max_message_size = kLargest,
                              .flow_window = Pick({64 * kKiB, 128 * kKiB, kLargest}),
                              .peer_window = kLargest,
                              .link_timeout = kLinkTimeout,
                              .peer_timeout = kPeerTimeout,
                              .idle_probe = 2 * kPeerTimeout,
                              .checksums = false,
                              .offers_credit = !old};
    if (old) ++result_.reached["crowds of version 1"];
    return workers_.emplace_back(world_, workers_.size() + 1,
                                 NodeOptions{config, frame_size_, pools}, streams_, result_);
  }

  void StartHubAndWitness() {
    hub_ = &AddWorker(kHubBudget, /*old=*/false);
    witness_ = &AddWorker(kHubBudget, /*old=*/false);
    hub_->Bind(kHealthy, {.queue_limit_bytes = kPortLimit});
    witness_->Bind(kHealthy);
    to_hub_ = witness_->Connect(*hub_);
    world_.RunUntil([&] { return hub_->ups == 1 && witness_->ups == 1; });
    to_witness_ = hub_->latest_up;
    light_ = witness_->Connect(*hub_);
    world_.RunUntil([&] { return hub_->ups == 2 && witness_->ups == 2; });
  }
  static Stream Witnessing() {
    return {.port = kHealthy,
            .sizes = {kLargest, 0, 64, 4 * kKiB, 64 * kKiB},
            .think = 100 * kMillisecond};
  }

  // One node stands for many peers, each with a connection of its own.
  enum class Way : uint8_t { kToHub, kFromHub };
  Crowd& AddCrowd(Way way, size_t count, uint16_t port, const neap_port_options& options = {}) {
    Worker& worker = AddWorker(2048 * kMiB, /*old=*/dice().OneIn(4));
    worker.Bind(port, options);
    Crowd& crowd = crowds_.emplace_back(Crowd{&worker});
    const size_t ups = hub_->ups + count;
    while (crowd.peers.size() < count)
      crowd.peers.push_back(way == Way::kToHub ? worker.Connect(*hub_) : hub_->Connect(worker));
    if (!world_.RunUntil([&] { return hub_->ups == ups && worker.ups == count; }, kLinkTimeout))
      result_.Violate("a crowd could not connect");
    return crowd;
  }
  // Each peer sends all that it can, in one of the sizes.
  void Flood(Crowd& crowd, Worker& sender, uint16_t port, const std::vector<size_t>& sizes) {
    beginnings_.emplace_back([this, &crowd, &sender, port, sizes] {
      for (const neap_peer peer : crowd.peers) {
        const size_t size = sizes[crowd.streams.size() % sizes.size()];
        // The hub copies, since its budget is what is in question.
        crowd.streams.push_back(&sender.Start(
            peer, {.port = port, .sizes = {size}, .borrow = &sender != hub_ && size > kKiB}));
      }
    });
  }
  void Freeze(Worker& worker) {
    worker.node().frozen_until = core::kNever;
    excused_.insert(&worker);
  }
  void Pass(Duration duration) {
    for (const Time end = now() + duration; now() < end && result_.violation.empty();) {
      for (Worker& worker : workers_) worker.Tick();
      world_.RunFor(kTick);
    }
  }
  void RunAtLeast(Duration duration) { run_ = std::max(run_, duration); }

  void Prepare(Trouble trouble) {
    switch (trouble) {
      case Trouble::kBusyServer:
        return PrepareBusyServer();
      case Trouble::kKeepingServer:
        return PrepareKeepingServer();
      case Trouble::kBacklog:
        return PrepareBacklog();
      case Trouble::kStalledPort:
        return PrepareStalledPort();
      case Trouble::kStalledPeers:
      case Trouble::kDeadPeers:
        return PrepareStuckPeers(trouble == Trouble::kDeadPeers);
      case Trouble::kHungryPeers:
      case Trouble::kUnevenPeers:
        return PrepareHungryPeers(trouble == Trouble::kUnevenPeers);
      case Trouble::kBroadcast:
        return PrepareBroadcast();
      case Trouble::kFrozenSenders:
      case Trouble::kSlowSenders:
        return PrepareLaggards(trouble == Trouble::kFrozenSenders);
      case Trouble::kSlowPath:
        return PrepareSlowPath();
      case Trouble::kBlackHole:
        return PrepareBlackHole();
      case Trouble::kForgottenLink:
        return PrepareForgottenLink();
    }
  }

  void PrepareBusyServer() {
    const Duration cost = 100 * core::kMicrosecond;
    hub_->Bind(kBusy, {.queue_limit_bytes = 8 * kMiB}, {.cost = cost});
    witness_->Bind(kBusy);
    Crowd& crowd = AddCrowd(Way::kToHub, PickCount(2), kBusy);
    const std::vector<size_t> sizes = {Pick<size_t>({0, 64, 64, 500}),
                                       Pick<size_t>({64, 64, 500, 4 * kKiB})};
    Flood(crowd, *crowd.worker, kBusy, sizes);
    late_beginnings_.emplace_back([this, &crowd, cost] {
      const Stream& light =
          witness_->Start(light_, {.port = kBusy, .sizes = {64}, .think = 30 * kMillisecond});
      checks_.emplace_back([this, &crowd, &light, cost, before = CountOf(crowd)] {
        const Duration path = 2 * world_.network.conditions.delay + kTick;
        ExpectServed(light, 3 * hub_->longest_batch + path, "a light client's message");
        ExpectFairShares(crowd, "a busy port");
        ExpectLittleSentTwice(crowd);
        const Duration used = cost * (CountOf(crowd) - before);
        if (!Has(Trouble::kBacklog) && used + hub_->longest_batch < run_ * 9 / 10)
          result_.Violate(absl::StrFormat("a flooded server had work for %d ms", Millis(used)));
      });
    });
  }

  void PrepareKeepingServer() {
    const size_t rate = 3 * kMiB;
    hub_->Bind(kKeeping, {.queue_limit_bytes = kPortLimit}, {.release_rate = rate});
    witness_->Bind(kKeeping);
    Crowd& crowd = AddCrowd(Way::kToHub, PickCount(2), kKeeping);
    std::vector<size_t> sizes = {Pick<size_t>({500, 4 * kKiB})};
    // A hub that is seldom polled does not fill this port, and then there is nothing to share out.
    if (!HubIsSlow()) sizes.push_back(Pick<size_t>({4 * kKiB, 20 * kKiB, 100 * kKiB}));
    Flood(crowd, *crowd.worker, kKeeping, sizes);
    late_beginnings_.emplace_back([this, &crowd] {
      const Stream& light =
          witness_->Start(light_, {.port = kKeeping, .sizes = {64}, .think = 30 * kMillisecond});
      checks_.emplace_back([this, &crowd, &light] {
        ExpectServed(light, 250 * kMillisecond + 3 * hub_->longest_batch,
                     "a light client's message to a full port");
        ExpectFairShares(crowd, "a full port");
        ExpectLittleSentTwice(crowd);
      });
    });
  }

  void PrepareBacklog() {
    hub_->Bind(kBacklog, {.queue_limit_bytes = 6 * kMiB}, {.cost = 150 * core::kMicrosecond});
    hub_->node().engine().Pause(kBacklog, true);
    Crowd& crowd = AddCrowd(Way::kToHub, 1, kBacklog);
    Flood(crowd, *crowd.worker, kBacklog, {64});
    late_beginnings_.emplace_back([this] { hub_->node().engine().Pause(kBacklog, false); });
    RunAtLeast(kLinkTimeout + kSecond / 2);
  }

  void BindStalled() {
    if (hub_->node().engine().IsBound(kStalled)) return;
    hub_->Bind(kStalled, {.queue_limit_bytes = 1});
    hub_->node().engine().Pause(kStalled, true);
  }

  void PrepareStalledPort() {
    BindStalled();
    witness_->Bind(kStalled, {.queue_limit_bytes = 1});
    witness_->node().engine().Pause(kStalled, true);
    const auto begin = [this] {
      const Stream flood{.port = kStalled, .sizes = {Pick<size_t>({4 * kKiB, kLargest})}};
      hub_->Start(to_witness_, flood);
      witness_->Start(to_hub_, flood);
    };
    if (Has(Trouble::kHungryPeers)) {
      // With one share among theirs, the hub would not fill the port before the run is over.
      begin();
      Pass(kOnset);
    } else {
      beginnings_.emplace_back(begin);
    }
    if (troubles_.size() > 1) RunAtLeast(kLinkTimeout + 3 * kSecond);  // It takes longer to begin.
    checks_.emplace_back([this] {
      const Node& hub = hub_->node();
      const auto is_stall = [](const std::string& line) { return line.starts_with("stalled: "); };
      if (hub.stats().blocked_send_since.get() == 0 || hub.stats().held_flow_since.get() == 0 ||
          std::ranges::count_if(hub.log, is_stall) < 2) {
        result_.Violate("a stall shows in no gauge, or not in the log");
      }
    });
  }

  void PrepareStuckPeers(bool dead) {
    BindStalled();
    // Enough of them to fill the hub's budget.
    Crowd& crowd = AddCrowd(Way::kFromHub, PickCount(100), kStalled, {.queue_limit_bytes = 1});
    crowd.worker->node().engine().Pause(kStalled, true);
    hub_may_fill_ |= crowd.worker->old();  // Each of those is trusted with one message.
    if (dead) beginnings_.emplace_back([this, &crowd] { Freeze(*crowd.worker); });
    Flood(crowd, *hub_, kStalled, {Pick<size_t>({4 * kKiB, 60 * kKiB, kLargest, kLargest})});
  }

  void PrepareHungryPeers(bool uneven) {
    if (!hub_->node().engine().IsBound(kFar)) hub_->Bind(kFar);
    Crowd& crowd = AddCrowd(Way::kFromHub, PickCount(40), kFar);
    const size_t rate = 12 * kMiB;
    // The application has the rest of the budget, so that few messages fill it.
    void* buffer = nullptr;
    const size_t rest = hub_->node().memory().budget().reservable() - kMiB;
    if (troubles_.size() == 1) NEAP_ASSERT(hub_->node().engine().AllocateBuffer(rest, buffer) == 0);
    world_.network.SetUplink(hub_->host(), {.rate = rate, .to = crowd.worker->host()});
    hub_round_ = kSecond * crowd.peers.size() * (uneven ? kLargest : 80 * kKiB) / rate;
    if (uneven) {
      Flood(crowd, *hub_, kFar, {20 * kKiB, kLargest, kLargest, kLargest});
      RunAtLeast(10 * kSecond);
    } else {
      Flood(crowd, *hub_, kFar, {Pick<size_t>({20 * kKiB, 70 * kKiB})});
    }
    checks_.emplace_back([this, &crowd] { ExpectFairShares(crowd, "a sender's budget"); });
  }

  // The other crowds are too small for a pass to exceed its writes.
  void PrepareBroadcast() {
    Crowd& crowd = AddCrowd(Way::kToHub, kMostWrites + 400, kHealthy);
    // Unlike the real ones, this transport delivers all their handshakes in one pass.
    hub_->node().busiest = crowd.worker->node().busiest = {};
    late_beginnings_.emplace_back([&crowd] {
      const Stream lone{.port = kHealthy, .sizes = {64}, .think = 99 * kSecond};
      for (const neap_peer peer : crowd.peers)
        crowd.streams.push_back(&crowd.worker->Start(peer, lone));
    });
    checks_.emplace_back([this, &crowd] {
      if (CountOf(crowd) != std::ssize(crowd.peers)) result_.Violate("a broadcast did not arrive");
    });
  }

  void PrepareLaggards(bool frozen) {
    Crowd& crowd = AddCrowd(Way::kToHub, PickCount(3, 12), kHealthy);
    world_.network.SetUplink(crowd.worker->host(), {.rate = 30 * kKiB, .shared = false});
    Flood(crowd, *crowd.worker, kHealthy, {kLargest});
    // Each of them is given a try, which lasts a dozen batches if the application is slow.
    onset_ = Has(Trouble::kBusyServer) ? 10 * kSecond : 3 * kSecond;
    if (HubIsSlow()) {
      witness_batches_ += 40;
      RunAtLeast(8 * kSecond);
    }
    if (frozen) {
      // Slow senders leave one place, at which each of these lets a second grant lapse in turn.
      if (Has(Trouble::kSlowSenders))
        witness_wait_ += core::Patience{.lapses = 1}.ForGrant() * crowd.peers.size();
      late_beginnings_.emplace_back([this, &crowd] {
        Freeze(*crowd.worker);
        world_.network.ForgetLinks(crowd.worker->host());
      });
    }
  }

  void PrepareSlowPath() {
    const size_t rate = Pick({128 * kKiB, 512 * kKiB});
    if (!hub_->node().engine().IsBound(kFar)) hub_->Bind(kFar);
    // No more than get a packet through in a second. Beyond that the path is dead for each.
    Crowd& crowd = AddCrowd(Way::kToHub, PickCount(4, rate / (6 * kKiB)), kFar);
    world_.network.SetUplink(crowd.worker->host(), {.rate = rate});
    Flood(crowd, *crowd.worker, kFar, {Pick<size_t>({4 * kKiB, rate / 2})});
    RunAtLeast(10 * kSecond);
    // At a port that has only its reserve, trying whether a sender is quick costs another's
    // message. There the path must only not collapse, once each has had its first try.
    if (hub_may_fill_)
      onset_ = std::max(onset_, 2 * kSecond * static_cast<int64_t>(crowd.peers.size()));
    // This check may make the run longer, so it comes after the others.
    late_beginnings_.emplace_back([this, &crowd, rate] {
      checks_.emplace_back([this, &crowd, rate] { ExpectPathUsed(crowd, rate); });
    });
  }

  void PrepareBlackHole() {
    Crowd& crowd = AddCrowd(Way::kToHub, 1, kHealthy);
    world_.network.SetUplink(crowd.worker->host(), {.longest_write = 1500});
    excused_.insert(crowd.worker);
    Flood(crowd, *crowd.worker, kHealthy, {Pick<size_t>({2 * kKiB, kLargest})});
    // Only what is idle has to go on for so long.
    epilogue_ = 3 * kPeerTimeout;
    // Behind laggards it may be held back all the while, and so have no data to lose.
    if (Has(Trouble::kSlowSenders) || Has(Trouble::kFrozenSenders)) return;
    final_checks_.emplace_back([this, &downs = crowd.worker->downs] {
      if (downs.empty() || downs[0].find("MTU") == std::string::npos)
        result_.Violate("a path that carries no data did not end its connection with the cause");
    });
  }

  void PrepareForgottenLink() {
    Crowd& crowd = AddCrowd(Way::kToHub, 1, kHealthy);
    excused_.insert(crowd.worker);
    epilogue_ = 3 * kPeerTimeout;
    late_beginnings_.emplace_back([this, &crowd, peer = hub_->latest_up] {
      world_.network.ForgetLinks(crowd.worker->host());
      const Stream& reply =
          hub_->Start(peer, {.port = kHealthy, .sizes = {64}, .think = 99 * kSecond});
      final_checks_.emplace_back([this, &reply] {
        if (reply.received == 0) result_.Violate("a listener gave up before its dialler redialled");
      });
    });
  }

  static uint64_t WeightOf(const Crowd& crowd) {
    return std::transform_reduce(crowd.streams.begin(), crowd.streams.end(), uint64_t{0},
                                 std::plus(), [](const Stream* stream) { return stream->weight; });
  }
  static int64_t CountOf(const Crowd& crowd) {
    return std::transform_reduce(crowd.streams.begin(), crowd.streams.end(), int64_t{0},
                                 std::plus(),
                                 [](const Stream* stream) { return stream->received; });
  }

  void ExpectServed(const Stream& stream, Duration limit, const char* what) {
    const Duration delay = std::max(stream.longest_delay, now() - stream.due);
    if (delay > limit) {
      result_.Violate(absl::StrFormat("%s waited %d ms, and not %d at most", what, Millis(delay),
                                      Millis(limit)));
    }
  }

  // A run may end just before a peer's turn, so one turn is counted in its favour. So is what it
  // got at the onset, for which it may still be making up.
  void ExpectFairShares(const Crowd& crowd, const char* what) {
    const uint64_t mean = WeightOf(crowd) / crowd.streams.size();
    for (const Stream* stream : crowd.streams) {
      const size_t turn = std::max(core::Weight(stream->sizes[0]), core::kMinTurn);
      if (stream->onset_weight + stream->weight + turn >= mean / 2) continue;
      return result_.Violate(absl::StrFormat("of %s one peer got %d KiB, and the mean is %d KiB",
                                             what, stream->weight / kKiB, mean / kKiB));
    }
    if (mean > 4 * core::kMinTurn) ++result_.reached["shares judged over many turns"];
  }

  void ExpectPathUsed(const Crowd& crowd, size_t rate) {
    uint64_t carried = rate * (run_ / kSecond);
    const auto used = [&] { return WeightOf(crowd) >= carried * (hub_may_fill_ ? 2 : 3) / 4; };
    if (crowd.worker->old() || used()) return;
    // A third of a short run can be in messages that are nearly whole when it ends.
    Pass(2 * run_);
    carried *= 3;
    if (used()) return;
    result_.Violate(absl::StrFormat("a slow path carried %d KiB, and %d KiB were delivered",
                                    carried / kKiB, WeightOf(crowd) / kKiB));
  }

  void ExpectLittleSentTwice(const Crowd& crowd) {
    const uint64_t resent = crowd.worker->node().stats().messages_resent.get();
    // At the onset, the first allowances may find no room.
    uint64_t unasked = 0;
    for (const Stream* stream : crowd.streams)
      unasked +=
          core::FirstAllowance(kHubBudget, crowd.peers.size()) / core::Weight(stream->sizes[0]);
    if (crowd.worker->old() || resent <= CountOf(crowd) / 20 + unasked) return;
    result_.Violate(
        absl::StrFormat("%d messages were sent twice, for %d delivered", resent, CountOf(crowd)));
  }

  void CheckEveryone() {
    for (Worker& worker : workers_) {
      const Node::Work& work = worker.node().busiest;
      if (work.writes > kMostWrites || work.mapped > kMostMapped) {
        result_.Violate(absl::StrFormat("one pass made %d writes, or mapped %d KiB", work.writes,
                                        work.mapped / kKiB));
      }
      // Whatever the hub loses, one of the others loses too.
      if (&worker == hub_ || excused_.contains(&worker)) continue;
      if (!worker.downs.empty()) result_.Violate("load ended a connection: " + worker.downs[0]);
      if (worker.node().stats().reconnects.get() != 0) result_.Violate("load broke a link");
    }
    if (epilogue_ == Duration::zero()) return;
    for (Worker& worker : workers_) {
      if (&worker != hub_ && !excused_.contains(&worker)) worker.node().frozen_until = core::kNever;
    }
    world_.RunFor(epilogue_);
    for (const auto& check : final_checks_) check();
  }

  TrialResult result_;
  World world_;
  const bool huge_crowds_;  // So that any thousand seeds have some.
  std::deque<Stream> streams_;
  std::list<Worker> workers_;
  std::deque<Crowd> crowds_;
  std::set<Trouble> troubles_;
  std::set<const Worker*> excused_;  // Their links are meant to break.
  size_t frame_size_ = 0;
  Worker* hub_ = nullptr;
  Worker* witness_ = nullptr;
  neap_peer to_hub_ = 0;
  neap_peer to_witness_ = 0;
  neap_peer light_ = 0;  // Another connection of the witness, on which it sends little.
  Duration witness_wait_ = kSecond;
  int witness_batches_ = 6;
  bool hub_may_fill_ = false;
  Duration hub_round_{};  // In which all that wait for its budget have a turn.

  // A run is: the beginnings, the onset, the late beginnings, the run proper, the checks, and if a
  // trouble needs one an epilogue with final checks.
  using Steps = std::vector<std::function<void()>>;
  Steps beginnings_;
  Duration onset_ = kOnset;
  Steps late_beginnings_;
  Duration run_ = kRun;
  Steps checks_;
  Duration epilogue_{};
  Steps final_checks_;
};

}  // namespace

TrialResult RunLoadTrial(uint64_t seed, std::optional<Trouble> only) {
  return LoadTrial(seed).Run(only);
}

}  // namespace neap::sim
