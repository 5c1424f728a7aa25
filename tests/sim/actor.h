// An application that does at random all that the API allows, and tells the models what it sees.
#ifndef NEAP_TESTS_SIM_ACTOR_H_
#define NEAP_TESTS_SIM_ACTOR_H_

#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tests/sim/model.h"
#include "tests/sim/ranges.h"
#include "tests/sim/world.h"

namespace neap::sim {

// What the actors of a trial share.
struct Stage {
  explicit Stage(uint64_t seed) : world(seed) {}

  uint64_t Below(uint64_t limit) { return world.network.dice().Below(limit); }
  Duration Below(Duration limit) { return world.network.dice().Below(limit); }
  bool OneIn(uint64_t odds) { return Below(odds) == 0; }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }

  TrialResult result;
  Model model{result};
  Ranges ranges{model};
  std::map<uint64_t, Range*> offers;  // By the number of the letter that stands for the cookie.
  World world;
  uint16_t hosts = 0;  // From 1 on.
  size_t max_size = 0;
  bool corrupts = false;  // The network does, or did.
  int lives = 0;
};

class Actor {
 public:
  static constexpr uint16_t kPorts = 3;  // From 1 on. One more is sent to, and never bound.

  Actor(Stage& stage, uint16_t host, const NodeOptions& options);
  Actor(const Actor&) = delete;
  Actor& operator=(const Actor&) = delete;
  // The node crashes. Kept messages outlive it, and then every byte must be back.
  ~Actor();

  Node& node() { return node_; }
  const core::Config& config() const { return config_; }
  bool has_peers() const { return !peers_.empty(); }

  void Act();
  void RebindAPort();
  void DisconnectAPeer();
  void ResetALink();
  void Reload(const core::Config& config, std::shared_ptr<const core::PoolFactory> pools);

  void StopStalling();
  void BindAll();
  // Sends to each port of each peer, and has each read and write. `await` runs after every step.
  void ExerciseAll(const std::function<void()>& await);
  void ReleaseRanges();

 private:
  struct Held {
    neap_peer peer;
    Range* range;
  };

  core::Engine& engine() { return node_.engine(); }
  uint16_t AnyPort() { return 1 + stage_.Below(kPorts); }
  std::optional<neap_peer> AnyPeer();
  int64_t AnyDeadline();
  void CheckBudget();
  void Bind(uint16_t port);
  void OnEvent(const neap_event& event);
  void OnMessage(const neap_event& event);
  void Release(size_t count);

  // A `plain` call has no reason to fail on a healthy network.
  neap_status Send(neap_peer peer, uint16_t port, uint16_t remote_port, size_t size, bool plain);
  void SendBurst(neap_peer peer);
  void Offer(neap_peer peer, bool plain);
  void Transfer(Held held, bool plain);
  void Revoke(Range& range);
  void ChurnBuffers();

  Stage& stage_;
  const uint16_t host_;
  const int life_;
  core::Config config_;
  Node& node_;
  size_t allowed_ = config_.budget;  // A lowered budget has until the faults have stopped.
  bool keeps_ = false;
  bool healthy_ = false;
  std::map<neap_peer, uint16_t> peers_;  // With their hosts, or 0.
  std::vector<const neap_event*> kept_;
  std::map<uint64_t, std::string> lent_;  // Borrowed by Neap, until the outcome.
  std::vector<Range*> exposed_;
  std::vector<Held> cookies_;
  std::vector<void*> buffers_;
};

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_ACTOR_H_
