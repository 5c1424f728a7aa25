// An application under load: it sends streams of messages, and takes time over those that it gets.
#ifndef NEAP_TESTS_SIM_WORKER_H_
#define NEAP_TESTS_SIM_WORKER_H_

#include <deque>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "tests/sim/trial.h"
#include "tests/sim/world.h"

namespace neap::sim {

class Worker;

// Messages from one node to one port of a peer. Both ends write their part of its record.
struct Stream {
  uint16_t port = 0;          // The same number at both ends.
  std::vector<size_t> sizes;  // Used in turn.
  bool borrow = false;
  // Unless this is kForever, the next message is sent this long after the last has arrived.
  // Otherwise the stream sends whenever it can.
  Duration think = core::kForever;

  Worker* sender = nullptr;
  neap_peer peer = 0;
  uint32_t id = 0;
  uint32_t sent = 0;
  uint32_t received = 0;
  bool blocked = false;
  uint64_t weight = 0;  // Of what has been received.
  uint64_t onset_weight = 0;
  Time due;  // Since when the application has wanted its lone message to go.
  Duration longest_delay{};
};

// What a port's application does with its messages.
struct Service {
  Duration cost{};          // For each, during which it does not poll.
  size_t release_rate = 0;  // Unless 0, it keeps them, and releases this weight a second in order.
};

class Worker {
 public:
  // `streams` are those of all workers, by id.
  Worker(World& world, uint16_t host, const NodeOptions& options, std::deque<Stream>& streams,
         TrialResult& result);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  Node& node() { return node_; }
  uint16_t host() const { return host_; }
  bool old() const { return old_; }

  void Bind(uint16_t port, const neap_port_options& options = {}, const Service& service = {});
  neap_peer Connect(const Worker& other);
  Stream& Start(neap_peer peer, Stream stream);
  // Does what is due by the clock: it releases messages, and sends lone ones.
  void Tick();

  size_t ups = 0;
  neap_peer latest_up = 0;
  std::vector<std::string> downs;  // Their details.
  Duration longest_batch{};

 private:
  struct Desk {
    Service service;
    std::deque<const neap_event*> kept;
    Time next_release;
  };

  Time now() const { return world_.network.now(); }
  void OnEvent(const neap_event& event);
  void OnMessage(const neap_event& event);
  void Feed(Stream& stream);

  World& world_;
  const uint16_t host_;
  const bool old_;
  Node& node_;
  std::deque<Stream>& streams_;
  TrialResult& result_;
  std::map<uint16_t, Desk> desks_;
  std::map<std::pair<neap_peer, uint16_t>, Stream*> own_;  // By peer and port.
  std::vector<Stream*> lone_;
};

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_WORKER_H_
