// A server keeps messages of random sizes until its budget is full, releases them in random
// patterns, and does so again. Its reserves must be real all the while.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "plugins/test_pools.h"
#include "tests/sim/seeds.h"
#include "tests/sim/world.h"

namespace neap::sim {
namespace {

using core::kKiB;
using core::kMiB;
using core::kMillisecond;
using core::kSecond;

constexpr uint16_t kEmptyPort = 100;  // The others keep, and count from 1.
constexpr size_t kNewPeers = 40;

class ReserveTrial {
 public:
  explicit ReserveTrial(uint64_t seed) : world_(seed) {}
  ~ReserveTrial() {
    while (!kept_.empty()) Release(kept_.size() - 1);
  }

  TrialResult Run() {
    Start();
    for (size_t round = 2 + dice().Below(4); round > 0 && result_.violation.empty(); --round) {
      for (uint16_t port = 1; port <= ports_; ++port) Fill(port);
      Thin();
      // Pools give memory back in two ways: in time, and at once when the budget is short.
      if (dice().OneIn(2)) ExpectMemoryBack();
      ExpectReservesReal();
    }
    while (!kept_.empty()) Release(kept_.size() - 1);
    ExpectMemoryBack();
    if (server_->mapper->peak > budget_) result_.Violate("the server went over its budget");
    return result_;
  }

 private:
  Dice& dice() { return world_.network.dice(); }
  size_t SizeBetween(size_t least, size_t most) {
    const double share = static_cast<double>(dice().Below(1001)) / 1000;
    const double ratio = static_cast<double>(most) / static_cast<double>(least);
    return std::min(most, static_cast<size_t>(static_cast<double>(least) * std::pow(ratio, share)));
  }
  neap_port_stats StatsOf(uint16_t port) {
    neap_port_stats stats{};
    server_->engine().GetPortStats(port, stats);
    return stats;
  }

  void Start() {
    budget_ = (10 + dice().Below(8)) * kMiB;
    largest_ = SizeBetween(64 * kKiB, kMiB);
    ports_ = 1 + dice().Below(4);
    const auto pools = plugins::TestPools(
        "nsge", {{plugins::Role::kPages, {{"unit_size", 16 * kKiB << dice().Below(5)}}},
                 {plugins::Role::kChunks, {{"region_size", 128 * kKiB << dice().Below(4)}}}});
    server_ = &world_.Start(
        1, {.config = {.budget = budget_, .max_message_size = largest_}, .pools = pools});
    client_ = &world_.Start(2, {.config = {.checksums = false}});
    server_->on_event = [this](const neap_event& event) { OnServerEvent(event); };
    client_->on_event = [this](const neap_event& event) {
      ups_ += event.type == NEAP_EVENT_PEER_UP ? 1 : 0;
    };
    const auto bind = [](Node& node, uint16_t port) {
      NEAP_ASSERT(node.engine().Bind(port, {.queue_limit_bytes = SIZE_MAX}).ok());
    };
    bind(*client_, 1);
    bind(*server_, kEmptyPort);
    for (uint16_t port = 1; port <= ports_; ++port) bind(*server_, port);
    peer_ = *client_->engine().Connect(Network::AddressOf(1));
    world_.RunUntil([&] { return ups_ == 1; });
  }

  void OnServerEvent(const neap_event& event) {
    if (event.type != NEAP_EVENT_MESSAGE) return;
    ++received_[event.port];
    const neap_event* kept = nullptr;
    if (server_->engine().Keep(&event, kept) != NEAP_OK) return result_.Violate("a keep failed");
    kept_.push_back(kept);
    if (event.port == kEmptyPort) Release(kept_.size() - 1);
  }

  // Each byte of a message is its size, so that one which has lost a page shows.
  bool Send(uint16_t port, size_t size) {
    payload_.assign(size, static_cast<char>(size % 199 + 1));
    const core::Segment segment{payload_.data(), size};
    if (client_->engine().Send(1, peer_, port, {&segment, 1}, {}) != NEAP_OK) return false;
    ++sent_[port];
    return true;
  }
  void Release(size_t index) {
    const neap_event* message = std::exchange(kept_[index], kept_.back());
    kept_.pop_back();
    for (const core::Segment& part : core::Segments(message->payload, message->segment_count)) {
      const std::string_view bytes(static_cast<const char*>(part.data), part.size);
      if (std::ranges::count(bytes, static_cast<char>(message->payload_size % 199 + 1)) !=
          std::ssize(bytes))
        result_.Violate("a kept message has changed");
    }
    core::Memory::Release(static_cast<core::Body*>(message->internal));
  }

  // Until the port takes no more.
  void Fill(uint16_t port) {
    const size_t least = SizeBetween(64, dice().OneIn(2) ? 4 * kKiB : largest_);
    const size_t most = dice().OneIn(2) ? least : SizeBetween(least, largest_);
    const auto caught_up = [&] { return received_[port] == sent_[port]; };
    while (world_.RunUntil(caught_up, 20 * kMillisecond)) {
      for (size_t bytes = 0; bytes < 32 * kKiB; bytes += payload_.size()) {
        if (!Send(port, SizeBetween(least, most))) return;
      }
    }
    ++result_.reached["ports filled"];
  }

  void Thin() {
    const size_t one_in = SizeBetween(2, 100);
    const bool regular = dice().OneIn(2);
    const size_t first = dice().OneIn(4) ? 0 : survivors_;
    for (size_t index = kept_.size(); index-- > first;) {
      if (regular ? index % one_in != 0 : !dice().OneIn(one_in)) Release(index);
    }
    survivors_ = kept_.size();
  }

  void ExpectMemoryBack() {
    world_.RunFor(3 * kSecond);
    size_t held = server_->memory().link_account().used;
    for (uint16_t port = 1; port <= ports_; ++port) held += StatsOf(port).held_bytes;
    if (server_->mapper->mapped <= held + 64 * kKiB) return;
    result_.Violate(absl::StrFormat("an idle server holds %d KiB, and its accounts %d KiB",
                                    server_->mapper->mapped / kKiB, held / kKiB));
  }

  void ExpectReservesReal() {
    // The application takes all that is not reserved, which is no excuse.
    std::vector<void*> buffers;
    world_.RunFor(kMillisecond);
    for (size_t size = dice().OneIn(2) ? 2 * kMiB : 0; size >= 64 * kKiB;) {
      void* buffer = nullptr;
      if (server_->engine().AllocateBuffer(size, buffer) == NEAP_OK) {
        buffers.push_back(buffer);
      } else {
        size /= 2;
      }
    }
    Send(kEmptyPort, largest_);
    if (!world_.RunUntil([&] { return received_[kEmptyPort] == sent_[kEmptyPort]; },
                         200 * kMillisecond))
      result_.Violate("an empty port did not get a message that its reserve covers");

    std::vector<neap_peer> peers(kNewPeers);
    for (neap_peer& peer : peers) peer = *client_->engine().Connect(Network::AddressOf(1));
    const size_t goal = ups_ + kNewPeers;
    if (!world_.RunUntil([&] { return ups_ == goal; }, 200 * kMillisecond))
      result_.Violate("new peers did not get in");
    for (const neap_peer peer : peers) client_->engine().Disconnect(peer, kSecond);
    for (void* buffer : buffers) server_->engine().ReleaseBuffer(buffer);
  }

  TrialResult result_;
  World world_;
  Node* server_ = nullptr;
  Node* client_ = nullptr;
  neap_peer peer_ = 0;
  size_t budget_ = 0;
  size_t largest_ = 0;
  uint16_t ports_ = 0;
  size_t ups_ = 0;
  std::map<uint16_t, size_t> sent_;
  std::map<uint16_t, size_t> received_;
  std::string payload_;
  std::vector<const neap_event*> kept_;
  size_t survivors_ = 0;  // Of earlier rounds, at the front.
};

#ifdef __SANITIZE_ADDRESS__
constexpr uint64_t kSeeds = 5;
#else
constexpr uint64_t kSeeds = 60;
#endif

TEST(Simulation, ReservesAreRealHoweverMemoryIsFragmented) {
  auto sums = RunSeeds(kSeeds, [](uint64_t seed) { return ReserveTrial(seed).Run(); });
  EXPECT_GT(sums["ports filled"], 0);
}

}  // namespace
}  // namespace neap::sim
