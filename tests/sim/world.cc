#include "tests/sim/world.h"

#include <sanitizer/asan_interface.h>

#include <bit>
#include <cstring>

#include "plugins/test_pools.h"
#include "tests/sim/realm.h"

namespace neap::sim {
namespace {

// What a pass costs if it reports or sends anything. Others are free, so that a core which makes
// one more of those gives a seed the same run. But a node that never rests must not stop the clock.
constexpr Duration kPassTime = 2 * core::kMicrosecond;
constexpr size_t kMaxFreePasses = 8;

// Regions that nodes have given back, by size. Page faults would take a third of a run.
std::vector<std::byte*>& Spares(size_t size) {
  static thread_local std::map<size_t, std::vector<std::byte*>> spares;
  return spares[size];
}

}  // namespace

std::byte* FlakyMapper::Map(size_t size, size_t alignment) {
  const Realm realm(Realm::kTest);
  if (refuses && refuses()) return nullptr;
  std::vector<std::byte*>& spares = Spares(size);
  std::byte* data = nullptr;
  if (!spares.empty() && reinterpret_cast<uintptr_t>(spares.back()) % alignment == 0) {
    data = spares.back();
    spares.pop_back();
    ASAN_UNPOISON_MEMORY_REGION(data, size);
    std::memset(data, 0, size);
  } else {
    data = Mapper::Map(size, std::max(alignment, std::bit_floor(size)));
  }
  if (data != nullptr) peak = std::max(peak, mapped += size);
  return data;
}

void FlakyMapper::Unmap(std::byte* data, size_t size) {
  const Realm realm(Realm::kTest);
  mapped -= size - Forget(data, size);
  if (!std::has_single_bit(size)) return Mapper::Unmap(data, size);
  ASAN_POISON_MEMORY_REGION(data, size);
  Spares(size).push_back(data);
}

bool FlakyMapper::Discard(std::byte* data, size_t size) {
  const Realm realm(Realm::kTest);
  ASAN_UNPOISON_MEMORY_REGION(data, size);
  std::memset(data, 0xdd, size);
  ASAN_POISON_MEMORY_REGION(data, size);
  for (std::byte* page = data; page != data + size; page += core::kPageSize) {
    if (discarded_.insert(page).second) mapped -= core::kPageSize;
  }
  return true;
}

bool FlakyMapper::Populate(std::byte* data, size_t size) {
  const Realm realm(Realm::kTest);
  if (refuses && refuses()) return false;
  ASAN_UNPOISON_MEMORY_REGION(data, size);
  peak = std::max(peak, mapped += Forget(data, size));
  return true;
}

size_t FlakyMapper::Forget(std::byte* data, size_t size) {
  const size_t before = discarded_.size();
  discarded_.erase(discarded_.lower_bound(data), discarded_.lower_bound(data + size));
  return (before - discarded_.size()) * core::kPageSize;
}

std::shared_ptr<const Names::Lookup> Names::Start(const std::string& host) {
  const Realm realm(Realm::kTest);
  ++lookups;
  const std::shared_ptr<Lookup> lookup =
      pending_.emplace_back(host, std::make_shared<Lookup>()).second;
  if (!slow) FinishLookups();
  return lookup;
}

void Names::FinishLookups() {
  for (const auto& [host, lookup] : std::exchange(pending_, {})) {
    lookup->addresses = addresses[host];
    lookup->trouble = "cannot resolve " + host;
    lookup->done = true;
  }
}

Node::Node(Network& network, core::Resolver& resolver, uint16_t host, const NodeOptions& options)
    : network_(network),
      memory_(core::Memory::Create(options.config,
                                   {.factory = options.pools ? options.pools : plugins::TestPools(),
                                    .clock = network.clock(),
                                    .mapper = mapper})
                  .value()),
      logger_(memory_->clock(), [this](int, const char* line) {
        const Realm realm(Realm::kTest);
        log.emplace_back(line);
      }) {
  std::vector<core::Transport*> transports;
  transports.reserve(options.transports.size());
  for (const core::TransportKind kind : options.transports) {
    transports.push_back(&transports_.emplace_back(network, host, core::LinkMemory(*memory_),
                                                   options.frame_size, kind));
  }
  const auto random = [&network, dice = network.dice().Fork()]() mutable {
    return network.fixed_random != 0 ? network.fixed_random : dice.Next();
  };
  engine_ = core::Engine::Create(options.config, {*memory_, logger_, random, transports,
                                                  transports::kPoolNames, resolver})
                .value();
  memory_->set_waker([this] { woken_ = true; });
  const core::Address address = Network::AddressOf(host);
  NEAP_ASSERT(engine_->Listen({&address, 1}).ok());
}

Node::~Node() { memory_->set_waker(nullptr); }

core::calls::Calls& Node::calls() {
  if (!calls_)
    calls_ = std::make_unique<core::calls::Calls>(
        *engine_, [this] { woken_ = true; }, this);
  return *calls_;
}

Time Node::NextPass() {
  if (engine_->closed()) return core::kNever;
  Time next = woken_ || !engine_->pass().Arm() ? Time() : engine_->pass().NextTimer();
  for (const Transport& transport : transports_) next = std::min(next, transport.NextArrival());
  return std::max(next, frozen_until);
}

void Node::Pass() {
  woken_ = false;
  const uint64_t packets = network_.packets();
  const size_t mapped = mapper->mapped;
  InNeap([&] {
    core::Pass& pass = engine_->pass();
    pass.Stir();  // The tests call the engine directly.
    // Time stands still while a node has work, so a brief pass that does nothing is not repeated.
    if (pass.TryBrief() && (!pass.events().empty() || network_.packets() != packets)) return;
    pass.Begin(spins);
    pass.End();
  });
  busiest.writes = std::max(busiest.writes, network_.packets() - packets);
  busiest.mapped = std::max(busiest.mapped, mapper->mapped - std::min(mapper->mapped, mapped));
  for (const neap_event& event : engine_->pass().events()) {
    if (on_event) on_event(event);
  }
}

Node& World::Start(uint16_t host, const NodeOptions& options) {
  Crash(host);
  return *(nodes_[host] = std::make_unique<Node>(network, names, host, options));
}

bool World::RunUntil(const std::function<bool()>& done, Duration limit) {
  FakeClock& clock = *network.clock();
  const Time end = core::After(clock.Now(), limit);
  size_t free_passes = 0;
  while (!done()) {
    if (clock.Now() >= end) return false;
    Time next = std::min(end, network.Transmit());
    for (const auto& [host, node] : nodes_) next = std::min(next, node->NextPass());
    if (next > clock.Now()) free_passes = 0;
    clock.AdvanceTo(next);
    for (const auto& [host, node] : nodes_) {
      if (node->NextPass() > clock.Now()) continue;
      const uint64_t packets = network.packets();
      node->Pass();
      ++passes_;
      const bool idle = network.packets() == packets && node->engine().pass().events().empty();
      if (idle && ++free_passes <= kMaxFreePasses * nodes_.size()) continue;
      free_passes = 0;
      clock.AdvanceTo(clock.Now() + kPassTime);
    }
  }
  return true;
}

}  // namespace neap::sim
