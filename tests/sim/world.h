// Whole nodes on the simulated network: the production core, with the real plugins.
#ifndef NEAP_TESTS_SIM_WORLD_H_
#define NEAP_TESTS_SIM_WORLD_H_

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/calls/calls.h"
#include "core/engine/engine.h"
#include "tests/sim/network.h"
#include "tests/sim/transport.h"

namespace neap::sim {

// Real memory, counted independently of the budget, and refused on request.
class FlakyMapper final : public core::Mapper {
 public:
  std::byte* Map(size_t size, size_t alignment) override;
  void Unmap(std::byte* data, size_t size) override;
  std::byte* Reserve(size_t /*size*/) override { return nullptr; }
  // A discarded page only loses its contents, and may not be touched under a sanitizer.
  bool Discard(std::byte* data, size_t size) override;
  bool Populate(std::byte* data, size_t size) override;

  std::function<bool()> refuses;
  size_t mapped = 0;
  size_t peak = 0;

 private:
  // Returns how many of those bytes were discarded.
  size_t Forget(std::byte* data, size_t size);

  std::set<std::byte*> discarded_;
};

// The world's name service.
class Names final : public core::Resolver {
 public:
  std::shared_ptr<const Lookup> Start(const std::string& host) override;
  void FinishLookups();  // Those that `slow` has held up.

  std::map<std::string, std::vector<core::Address>> addresses;
  bool slow = false;
  size_t lookups = 0;

 private:
  std::vector<std::pair<std::string, std::shared_ptr<Lookup>>> pending_;
};

struct NodeOptions {
  core::Config config;
  size_t frame_size = 16 * core::kKiB;
  std::shared_ptr<const core::PoolFactory> pools;                    // The default ones, if null.
  std::vector<core::TransportKind> transports = {transports::kSim};  // Best first.
};

class Node {
 public:
  Node(Network& network, core::Resolver& resolver, uint16_t host, const NodeOptions& options);
  ~Node();

  core::Engine& engine() { return *engine_; }
  core::calls::Calls& calls();  // Made on first use.
  core::Memory& memory() { return *memory_; }
  const core::Stats& stats() const { return memory_->stats(); }

  // When it next needs a pass. A node gets none before, so one that it forgets to ask for shows.
  Time NextPass();
  void Pass();

  const std::shared_ptr<FlakyMapper> mapper = std::make_shared<FlakyMapper>();
  std::function<void(const neap_event&)> on_event;
  std::vector<std::string> log;
  bool spins = false;  // Its owner polls without sleeping.
  Time frozen_until;   // As if stopped by a signal.

  // The most work that one pass has done.
  struct Work {
    uint64_t writes = 0;  // Closing a link is one too.
    size_t mapped = 0;
  } busiest;

 private:
  Network& network_;
  bool woken_ = false;
  core::Memory::Owner memory_;
  core::Logger logger_;
  std::list<Transport> transports_;
  std::unique_ptr<core::Engine> engine_;
  std::unique_ptr<core::calls::Calls> calls_;
};

class World {
 public:
  explicit World(uint64_t seed = 1) : network(seed) {}

  // The node listens at once.
  Node& Start(uint16_t host, const NodeOptions& options = {});
  void Crash(uint16_t host) { nodes_.erase(host); }

  // False if `limit` has passed first.
  bool RunUntil(const std::function<bool()>& done, Duration limit = 600 * core::kSecond);
  void RunFor(Duration duration) {
    RunUntil([] { return false; }, duration);
  }
  uint64_t passes() const { return passes_; }

  Network network;
  Names names;

 private:
  std::map<uint16_t, std::unique_ptr<Node>> nodes_;
  uint64_t passes_ = 0;
};

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_WORLD_H_
