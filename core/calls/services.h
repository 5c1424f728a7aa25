// A node's services, and the connections that they make. It knows when a service has a line that
// can take calls, and leaves the calls themselves to the Client.
//
// A service has at most one current line, which gets its new calls, and dials it when calls wait.
// If that line has had no link for timeouts.path, a spare is dialled at the next address, and
// whichever is up first is kept. A line that is replaced, or whose server drains, is retired: it
// finishes the calls that it has, and is then closed. Lines that end without a reply are ever
// further apart.
//
// Ownership: it owns the services and lines. The engine must outlive it.
// Threading: owner thread only.
#ifndef NEAP_CORE_CALLS_SERVICES_H_
#define NEAP_CORE_CALLS_SERVICES_H_

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <vector>

#include "absl/strings/string_view.h"
#include "core/base/jitter.h"
#include "core/calls/call.h"
#include "core/engine/engine.h"

namespace neap::core::calls {

// One connection of a service. It stays until its PEER_DOWN.
struct Line {
  Line(Service& owner, neap_peer connection) : service(owner), peer(connection) {}

  bool idle() const { return waiting.empty() && sent.empty(); }

  Service& service;
  const neap_peer peer;
  Hook<Line> hook{this};
  List<Call> waiting;  // Those that are pinned to it.
  List<Call> sent;
  size_t room = 0;  // What the replies to those may take.
  bool up = false;
  bool retired = false;
  std::optional<bool> first_without_port;  // At its address.
  bool blocked = false;                    // Until a writable event.
  bool reset_clock = false;                // For the next request to say.
};

// As a HeapNode, it waits for its next turn.
struct Service : HeapNode {
  Service(neap_service handle, CallingPort& owner, Target named, uint16_t remote)
      : id(handle), port(owner), target(std::move(named)), remote_port(remote) {}

  const neap_service id;
  CallingPort& port;
  Target target;
  const uint16_t remote_port;
  List<Call> waiting;
  List<Line> lines;
  Hook<Service> starved_hook{this};
  Line* current = nullptr;
  Line* spare = nullptr;
  Time dial_time;
  Time unlinked_since = kNever;   // Of the current line.
  int failures = 0;               // Lines that have ended since the last reply.
  Details trouble;                // Why the last of them did.
  std::vector<Address> portless;  // Where the port has not been bound since then.
  struct {
    neap_peer peer = 0;
    Details details;
  } lost;  // The latest line that was up and has ended.
  bool closed = false;
};

class Services {
 public:
  explicit Services(Engine& engine)
      : engine_(engine), insides_(engine.insides()), jitter_(insides_.random()) {}

  Service& Open(CallingPort& port, const Target& target, uint16_t remote_port);
  // Its calls have been given up. It goes with its last line.
  void Close(Service& service);
  // These two return null if there is none. The first passes over those that are closed.
  Service* Find(neap_service id) {
    return recent_ != nullptr && recent_->id == id ? recent_ : LookUp(id);
  }
  Line* FindLine(neap_peer peer);
  template <typename Visit>
  void ForEach(Visit&& visit) {
    for (auto next = services_.begin(); next != services_.end();) visit((next++)->second);
  }

  // Whether a request would leave soon. Otherwise it is better off where it can go elsewhere.
  bool IsLinked(const Line& line) const {
    const Connection* connection = insides_.peers.Find(line.peer);
    return line.up && connection->linked() && !connection->closing();
  }

  // Gives the service a turn at that time, unless it has an earlier one.
  void Schedule(Service& service, Time time) {
    if (!service.in_heap() || NanosOf(time) < service.heap_key())
      turns_.Push(service, NanosOf(time));
  }
  Time NextTurn() const { return turns_.empty() ? kNever : TimeAt(turns_.top()->heap_key()); }
  Service* PopDue();
  // In its turn: dials if that is due, and schedules the next.
  void Tend(Service& service);

  // Returns the line that this one replaces, if any. The caller retires it.
  Line* OnUp(Line& line);
  // `why` is for the calls that wait in vain from now on.
  void Retire(Line& line, const char* why);
  void CloseIfDone(Line& line) {
    if (line.retired && line.idle()) [[unlikely]]
      engine_.Disconnect(line.peer, kSecond);
  }
  // The line is retired, and has no calls left.
  void Remove(Line& line);

  // For a line whose server lacks the port. False once the service has come round to that address
  // again.
  bool MayFindPortElsewhere(Line& line);

  // Why the service's calls are still waiting. Null if the heap has run out.
  Details Explain(Service& service);

 private:
  Service* LookUp(neap_service id);
  Line* Dial(Service& service);
  void BackOff(Service& service);
  void RemoveIfUnused(Service& service);
  Env& env() const { return insides_.env; }

  Engine& engine_;
  const Engine::Insides insides_;
  Jitter jitter_;
  std::map<neap_service, Service> services_;
  std::map<neap_peer, Line> lines_;
  Heap<Service> turns_;
  neap_service last_id_ = 0;
  Service* recent_ = nullptr;
};

// Null if the heap has run out.
Details MakeDetails(std::initializer_list<absl::string_view> parts);

}  // namespace neap::core::calls

#endif  // NEAP_CORE_CALLS_SERVICES_H_
