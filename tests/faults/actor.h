// A node that streams numbered messages, and checks the promises on every event that it gets. A
// broken one is an exception. One thread only.
#ifndef NEAP_TESTS_FAULTS_ACTOR_H_
#define NEAP_TESTS_FAULTS_ACTOR_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "tests/conformance/harness.h"
#include "tests/faults/process.h"

namespace neap::testing {

using namespace std::
    chrono_literals;  // NOLINT(google-*-using-namespace,google-global-names-in-headers)
using Clock = std::chrono::steady_clock;
using Settings = std::vector<std::string>;

inline constexpr uint16_t kService = 4000;
inline constexpr uint64_t kEndless = UINT64_MAX;
inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;

// Verbs run under emulation.
inline bool InGuest() { return Cluster::transport() == "verbs"; }
inline size_t Scale(size_t on_host, size_t in_guest) { return InGuest() ? in_guest : on_host; }

// Timeouts that a test can wait for, and that a busy machine still meets.
Settings ShortTimeouts();

// An address that stays this test's while servers come and go on it.
class Place {
 public:
  Place();

  const std::string& address() const { return address_; }
  // Opens a connection to it that says nothing, by "tcp" or "shm".
  File Knock(std::string_view transport) const;

 private:
  File claim_;
  uint16_t port_ = 0;
  std::string address_;
};

struct Role {
  const Place* listen = nullptr;
  Settings settings;
  uint64_t greeting = 0;  // How many messages each peer is sent once it is up.
  uint64_t window = 32;   // Of one flow: sends without an outcome.
  std::vector<size_t> sizes = {64, 0, 1000, 5000, 64, 70000, 300};  // Of payloads, in turn.
};

// The messages to and from one port number, on one connection.
struct Flow {
  uint64_t wanted = 0;
  uint64_t sent = 0;
  uint64_t delivered = 0;
  uint64_t failed = 0;
  uint64_t unknown = 0;
  std::set<uint64_t> open;  // Sends without an outcome.
  bool blocked = false;
  uint64_t received = 0;
};

struct Connection {
  Flow& flow(uint16_t port = kService) { return flows[port]; }
  // Whether so many messages have crossed each way.
  bool Exchanged(uint64_t count) { return flow().delivered >= count && flow().received >= count; }

  Peer peer{};
  bool up = false;
  bool down = false;
  neap_status cause = NEAP_OK;
  std::string details;
  std::optional<uint64_t> origin;  // What the peer's messages call this connection.
  std::map<uint16_t, Flow> flows;
};

class Actor {
 public:
  explicit Actor(Role role);
  Actor(const Actor&) = delete;
  Actor& operator=(const Actor&) = delete;

  // The result lasts until ForgetEnded().
  Connection& Connect(const Place& place);
  void ForgetEnded();
  // The sum of the series that start so.
  uint64_t Metric(std::string_view prefix) const;
  uint64_t Shortages() const { return Metric(R"(neap_link_failures_total{reason="descriptors")"); }

  // Sends what is wanted, as far as there is room.
  void Send();
  void Poll();
  const Port& port() const { return port_; }

  // Before the node, which counts in them.
  uint64_t log_lines = 0;
  std::string last_line;

  Node node;
  std::map<Peer, Connection> connections;
  Connection* latest = nullptr;  // To have come up.
  uint64_t ups = 0;
  uint64_t downs = 0;
  uint64_t polls = 0;
  bool closed = false;
  bool keep = false;  // Every message, if there is memory for it.
  std::vector<Message> kept;

 private:
  void Send(Connection& connection, uint16_t port, Flow& flow);
  void OnEvent(const Event& event);
  void OnMessage(Connection& connection, const Event& event);

  const Role role_;
  const Port port_;
};

// Runs the actors until `done`, polling each only when its descriptor is readable. It gives up well
// before the default timeouts of a test's nodes, so that those cannot be what made it come true.
void Await(std::string_view what, const std::vector<Actor*>& actors,
           const std::function<bool()>& done);
void RunFor(Duration length, const std::vector<Actor*>& actors);
// For a child. `each_pass` may tell the parent what has happened.
[[noreturn]] void RunUntilKilled(
    Actor& actor, const std::function<void()>& each_pass = [] {});

// How often the actor's descriptor is readable in half a second. A spinning node has no limit.
uint64_t CountWakes(Actor& actor);

}  // namespace neap::testing

#endif  // NEAP_TESTS_FAULTS_ACTOR_H_
