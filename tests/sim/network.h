// A network of byte streams with a clock of its own, for tests. Given its seed it repeats exactly.
//
// Ownership: it must outlive its transports. Threading: one thread runs it and all its nodes.
#ifndef NEAP_TESTS_SIM_NETWORK_H_
#define NEAP_TESTS_SIM_NETWORK_H_

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "core/base/address.h"
#include "core/base/base.h"
#include "core/base/stats.h"
#include "tests/sim/dice.h"
#include "transports/kinds.h"

namespace neap::sim {

using core::Duration;
using core::Time;

class FakeClock final : public core::Clock {
 public:
  Time Now() const override { return now_; }
  void AdvanceTo(Time time) { now_ = std::max(now_, time); }

 private:
  Time now_{1000 * core::kSecond};
};

struct Conditions {
  Duration delay = 50 * core::kMicrosecond;  // One way, and at random up to twice that.
  size_t capacity = 256 * core::kKiB;        // Bytes under way in one direction.
  size_t fragment_size = 64 * core::kKiB;
  bool split_reads = false;  // Bytes arrive in pieces of any size.
  Duration holds_bodies{};   // How long a link keeps those that it has written, as a device may.
  // The mean number of bytes between two such faults; 0 for none.
  size_t cut_every = 0;
  size_t corrupt_every = 0;
  bool lends_blocks = false;
};

// One way to a host: one of its addresses, over one transport.
struct Path {
  auto operator<=>(const Path&) const = default;

  uint16_t host = 0;
  uint8_t rail = 0;
  core::TransportKind kind = transports::kSim;
};

// What the paths out of one host can carry.
struct Uplink {
  size_t rate = 0;     // Bytes a second; 0 for no limit.
  bool shared = true;  // Its links take turns at that rate. Otherwise each has it.
  uint16_t to = 0;     // Unless 0, the rate holds only towards this host.
  // A longer write never arrives, and nor does what follows it on its link.
  size_t longest_write = SIZE_MAX;
};

class PipeReader {
 public:
  virtual void OnInput() = 0;  // A packet is on its way.

 protected:
  ~PipeReader() = default;
};

// One direction of a link.
struct Pipe {
  struct Packet {
    Time arrival;
    std::string bytes;  // Empty for the end of the stream.
  };
  std::deque<Packet> packets;
  std::list<std::string> unsent;  // They wait for their turn on an uplink.
  size_t size = 0;                // Of both.
  bool closed = false;
  bool lost = false;  // Nothing that is written from now on arrives.
  PipeReader* reader = nullptr;
  uint16_t from = 0;  // Hosts.
  uint16_t to = 0;
  Path path;  // That was dialled.
  Dice dice;  // For its delays and faults.
};

struct Wire : std::enable_shared_from_this<Wire> {
  std::array<Pipe, 2> pipes;  // The first carries what the dialler writes.
  std::array<Pipe, 2> device_pipes;
  std::array<Dice, 2> ends;               // For the link at each end.
  std::map<uint32_t, std::string> loans;  // The bytes of the blocks that are on their way, by name.
  uint32_t blocks_made = 0;
};

class Transport;

class Network {
 public:
  explicit Network(uint64_t seed) : dice_(seed), wire_dice_(dice_.Fork()) {}

  Conditions conditions;
  uint64_t fixed_random = 0;  // Unless 0, the value of every id, nonce and secret.
  // Gets the links to hosts where no node listens, for a test that plays the listener by hand.
  std::function<void(std::shared_ptr<Wire>)> on_stray;

  const std::shared_ptr<FakeClock>& clock() const { return clock_; }
  Time now() const { return clock_->Now(); }
  // For the test itself, and to fork from.
  Dice& dice() { return dice_; }
  uint64_t Random() { return fixed_random != 0 ? fixed_random : dice_.Next(); }

  // A host is named by the port of its addresses, and has one on each rail.
  static core::Address AddressOf(uint16_t host, uint8_t rail = 0);
  static Path PathTo(const core::Address& address, core::TransportKind kind);

  // Both ends of every link see it end, after the bytes that are under way.
  void CutAll();
  // While it lasts, bytes from one host to the other wait, and nothing tells either of them.
  void SetPartition(uint16_t from, uint16_t to, bool partitioned);
  // The same for both directions of all links on one path.
  void SetSilent(Path path, bool silent);
  // Its links end, and while it lasts so does each new one.
  void SetBroken(Path path, bool broken);
  // New links on the path reach another host.
  void Divert(Path path, uint16_t host) { diversions_[path] = host; }
  void Heal();
  // These two are faults that stay. The second is what a NAT does: the links that the host has
  // dialled carry nothing from now on, and new ones work.
  void SetUplink(uint16_t host, const Uplink& uplink) { uplinks_[host] = uplink; }
  void ForgetLinks(uint16_t host);

  // Lets the uplinks transmit what is due, and returns when they next have something to.
  Time Transmit();

  // How many links have been dialled on a path, and how many of them neither end has closed.
  size_t dials(Path path) { return dials_[path]; }
  size_t open_links(Path path) const;
  uint64_t packets() const { return packets_; }  // How many have been sent so far.

  // For transports, and for tests that play a peer by hand.
  std::shared_ptr<Wire> Connect(uint16_t from, uint16_t to) { return Connect(from, Path{to}); }
  std::shared_ptr<Wire> Connect(uint16_t from, Path path);
  void Send(Wire& wire, int direction, std::string bytes);
  void Push(Pipe& pipe, std::string bytes);  // Free of faults.
  void Shut(Pipe& pipe);
  Time NextArrival(const Pipe& pipe) const;

 private:
  friend class Transport;

  // The pipes that take turns at one rate, a packet each.
  struct Bottleneck {
    size_t rate = 0;
    Time free_at;
    std::deque<std::shared_ptr<Pipe>> pipes;
  };

  void Launch(Pipe& pipe, std::string bytes);
  void Enqueue(Wire& wire, Pipe& pipe, const Uplink& uplink, const std::string& bytes);

  Dice dice_;
  Dice wire_dice_;
  uint64_t packets_ = 0;
  std::shared_ptr<FakeClock> clock_ = std::make_shared<FakeClock>();
  std::map<std::pair<uint16_t, core::TransportKind>, Transport*> listeners_;
  std::vector<std::weak_ptr<Wire>> wires_;
  std::set<std::pair<uint16_t, uint16_t>> partitions_;
  std::set<Path> silent_;
  std::set<Path> broken_;
  std::map<Path, uint16_t> diversions_;
  std::map<Path, size_t> dials_;
  std::map<uint16_t, Uplink> uplinks_;
  std::list<Bottleneck> bottlenecks_;  // Those that are busy.
};

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_NETWORK_H_
