// One node under a fuzzer, and the promises that it must keep whatever its peers say.
#ifndef NEAP_TESTS_FUZZ_FUZZ_RIG_H_
#define NEAP_TESTS_FUZZ_FUZZ_RIG_H_

#include <fuzzer/FuzzedDataProvider.h>

#include <map>
#include <set>

#include "core/wire/hello.h"
#include "plugins/test_pools.h"
#include "tests/sim/played_link.h"
#include "tests/sim/world.h"

namespace neap::core {

class FuzzRig {
 public:
  static constexpr uint16_t kHost = 1;
  static constexpr uint16_t kPeerHost = 2;
  static constexpr uint16_t kPort = 1;
  static constexpr size_t kMaxMessage = 64 * kKiB;

  // Small, so that a short input reaches the limits.
  static Config SmallConfig() {
    return {.budget = 3840 * kKiB,
            .max_message_size = kMaxMessage,
            .flow_window = 64 * kKiB,
            .peer_window = 128 * kKiB,
            .max_flows = 4,
            .max_pending_links = 3};
  }
  static Hello GoodHello(uint64_t dialler_id) {
    return {.cluster = "neap",
            .incarnation = 1,
            .dialler_id = dialler_id,
            .generation = 1,
            .frame_size = kMinFrameSize,
            .fragment_size = kMinFrameSize,
            .max_flows = 4};
  }

  FuzzRig(FuzzedDataProvider& input, const Config& config)
      : input_(input), node_(world_.Start(kHost, {config, 16 * kKiB, Pools()})) {
    world_.network.conditions.capacity = 8 * kKiB;
    node_.spins = OneIn(4);
    node_.on_event = [this](const neap_event& event) {
      Check(event);
      OnEvent(event);
    };
    Bind(kPort, {});
  }

  // Uses the input up. Then closes and destroys the node, which must have given every outcome and
  // every byte.
  void Play() {
    while (input_.remaining_bytes() != 0) Step();

    node_.mapper->refuses = nullptr;
    engine().Close(OneIn(2) ? Duration() : kSecond);
    NEAP_ASSERT(world_.RunUntil([&] { return engine().closed(); }, kSecond + kMillisecond));
    NEAP_ASSERT(pending_.empty() && up_.empty());
    NEAP_ASSERT(node_.stats().exposures.get() == 0);
    for (const std::string& line : node_.log) NEAP_ASSERT(IsText(line));

    const std::shared_ptr<sim::FlakyMapper> mapper = node_.mapper;
    NEAP_ASSERT(mapper->peak <= node_.memory().budget().limit());
    NEAP_ASSERT(node_.memory().send_account().used == 0);
    world_.Crash(kHost);
    ReleaseKept();
    NEAP_ASSERT(mapper->mapped == 0);
  }

 protected:
  ~FuzzRig() = default;

  virtual void Step() = 0;
  virtual void OnEvent(const neap_event& /*event*/) {}

  Engine& engine() { return node_.engine(); }
  void Bind(uint16_t port, const neap_port_options& options) {
    engine().Bind(port, options).IgnoreError();  // Kept messages may have taken the room.
  }
  PlayedLink Dial() { return {world_.network, world_.network.Connect(kPeerHost, kHost), 0}; }

  // False for a byte of 0, so that the plain case is the usual one.
  bool OneIn(unsigned count) { return input_.ConsumeIntegral<uint8_t>() % count == count - 1; }
  uint32_t UpTo(uint32_t most) { return input_.ConsumeIntegralInRange<uint32_t>(0, most); }
  // Mostly `usual`, sometimes a neighbour of it, and seldom anything.
  template <typename T>
  T Near(T usual) {
    const uint32_t choice = UpTo(255);
    if (choice < 216) return usual;
    return choice < 248 ? static_cast<T>(usual + choice % 8 - 3) : input_.ConsumeIntegral<T>();
  }

  // Now and then in two parts, between which the node runs.
  void Feed(PlayedLink& link, std::string bytes) {
    if (OneIn(4)) {
      const size_t split = UpTo(bytes.size());
      link.Write(bytes.substr(0, split));
      bytes.erase(0, split);
      world_.RunFor(kStep);
    }
    link.Write(std::move(bytes));
  }
  void Spoil(std::string& bytes) {
    char& byte = bytes[UpTo(bytes.size() - 1)];
    byte = static_cast<char>(byte ^ 1 << UpTo(7));
  }

  void Send(uint16_t remote_port, size_t size, uint32_t flags, int64_t deadline) {
    const Segment segment = Lend(size, false);
    Track(engine().Send(kPort, peer_, remote_port, {&segment, 1},
                        {.flags = flags | NEAP_SEND_REPORT, .tag = tag_, .deadline_ns = deadline}));
  }
  void Transfer(bool write, size_t size, uint32_t flags, int64_t deadline) {
    const Segment segment = Lend(size, !write);
    Track(engine().Transfer(
        kPort, peer_, write, {}, {&segment, 1},
        {.flags = flags, .tag = tag_, .deadline_ns = deadline, .remote_port = kPort}));
  }
  void ReleaseKept() {
    for (const neap_event* kept : kept_) Memory::Release(static_cast<Body*>(kept->internal));
    kept_.clear();
  }

  // Longer than bytes take to arrive.
  static constexpr Duration kStep = 250 * kMicrosecond;

  FuzzedDataProvider& input_;
  sim::World world_;
  sim::Node& node_;
  neap_peer peer_ = 0;  // The latest that came up.
  uint64_t tag_ = 0;    // The latest that was used.
  bool keeps_ = false;

 private:
  // Freed with the outcome, so that AddressSanitizer sees any later use.
  struct Loan {
    std::string bytes;
    bool destination = false;
  };

  static const std::shared_ptr<const PoolFactory>& Pools() {
    static const auto pools = plugins::TestPools();
    return pools;
  }
  static bool IsText(const std::string& text) { return text == Printable(text, text.size()); }

  Segment Lend(size_t size, bool destination) {
    const Loan& loan = pending_[++tag_] = {std::string(size, 'l'), destination};
    return {loan.bytes.data(), size};
  }
  void Track(neap_status status) {
    if (status != NEAP_OK) pending_.erase(tag_);
  }

  void Check(const neap_event& event) {
    NEAP_ASSERT(!down_.contains(event.peer));
    if (event.type == NEAP_EVENT_PEER_UP) {
      NEAP_ASSERT(up_.insert(peer_ = event.peer).second);
      neap_peer_info info{};
      NEAP_ASSERT(engine().GetPeerInfo(event.peer, info) == NEAP_OK && IsText(info.name));
    } else if (event.type == NEAP_EVENT_PEER_DOWN) {
      NEAP_ASSERT(IsText(static_cast<const char*>(event.header)));
      up_.erase(event.peer);
      down_.insert(event.peer);
    } else if (event.type == NEAP_EVENT_OUTCOME) {
      const auto loan = pending_.extract(event.tag);
      NEAP_ASSERT(!loan.empty());
      const std::string& bytes = loan.mapped().bytes;
      const bool filled = loan.mapped().destination && event.outcome != NEAP_FAILED;
      NEAP_ASSERT(filled || bytes == std::string(bytes.size(), 'l'));
    } else if (event.type == NEAP_EVENT_MESSAGE) {
      NEAP_ASSERT(up_.contains(event.peer));
      NEAP_ASSERT(event.header_size <= NEAP_MAX_HEADER && event.payload_size <= kMaxMessage);
      NEAP_ASSERT(SizeOf({event.payload, event.segment_count}) == event.payload_size);
      const neap_event* kept = nullptr;
      if (keeps_ && engine().Keep(&event, kept) == NEAP_OK) kept_.push_back(kept);
    }
  }

  std::map<uint64_t, Loan> pending_;
  std::set<neap_peer> up_;
  std::set<neap_peer> down_;
  std::vector<const neap_event*> kept_;
};

}  // namespace neap::core

#endif  // NEAP_TESTS_FUZZ_FUZZ_RIG_H_
