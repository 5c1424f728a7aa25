// Shows a node's requests to the application, and sends their answers. neap.h gives the contract.
//
// A request is shown only once room for its largest reply is charged to its port, which has a
// reserve for that. So an answer never has to wait for memory, and never fails. Until then the
// request is kept, which holds its sender back, and the callers take turns. One whose replies would
// block is passed over and paused, so that it cannot take the room of the others.
//
// Ownership: it owns the ports and callers, and shares the tickets. The engine must outlive it.
// Threading: owner thread only. Only the application's calls throw, and then change nothing.
#ifndef NEAP_CORE_CALLS_SERVER_H_
#define NEAP_CORE_CALLS_SERVER_H_

#include <bitset>
#include <list>
#include <memory>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "core/calls/call_port.h"
#include "core/calls/client_clock.h"
#include "core/calls/request.h"
#include "core/engine/engine.h"

namespace neap::core::calls {

struct ServingPort;

// One connection at one port. As a HeapNode, it waits for the deadline of its oldest blocked
// reply, or else is parked.
struct Caller : SlabObject, HeapNode {
  Caller(ServingPort& served, neap_peer connection) : port(served), peer(connection) {}

  ServingPort& port;
  const neap_peer peer;
  ClientClock clock;
  BodyQueue waiting;  // Requests that have not been shown. Each one's tag is its deadline.
  Hook<Caller> turn_hook{this};
  List<Ticket> blocked;
  absl::btree_map<uint64_t, Ticket*> tickets;  // By id, for a cancel to find.
  absl::btree_set<uint64_t> cancelled;         // The ids of cancels that found none.
  uint32_t open = 0;                           // All its requests. It stays until they are done.
  uint32_t unshown = 0;
  size_t room = 0;          // What is charged for its replies.
  uint16_t reply_port = 0;  // Of its latest request.
  bool gone = false;
  bool paused = false;  // By the application.
};

struct ServingPort : CallPort {
  ServingPort() : CallPort(/*for_serving=*/true) {}

  absl::btree_map<neap_peer, std::unique_ptr<Caller>> callers;
  Caller* recent = nullptr;
  List<Caller> turns;   // Those with waiting requests, and no blocked reply.
  Heap<Caller> parked;  // Those that have more than their share, by the free room that they need.
  Hook<ServingPort> crowded_hook{this};
};

class Server {
 public:
  // `wake` is called on any thread, when there is an answer for a node that sleeps. `owner` is only
  // handed back.
  Server(Engine& engine, std::function<void()> wake, void* owner);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  void* owner() const { return owner_; }

  // A port that is not bound is freed by a later pass.
  ServingPort& NewPort();
  void OnBound(uint16_t port, bool serves) { has_served_[port] = serves; }
  void OnUnbound(ServingPort& port);
  void OnDraining(ServingPort& port);
  neap_status PausePeer(ServingPort& port, neap_peer peer, bool paused);
  template <typename Visit>
  void ForEachPort(Visit&& visit) {
    for (ServingPort& port : ports_) {
      if (port.bound) visit(port);
    }
  }

  // For a request of the current batch.
  neap_status Reply(Request& request, const Answer& answer);
  neap_status Keep(const neap_event* event, const neap_event*& kept);

  // For the events of a pass. Each returns whether the application is to see the event.
  bool OnMessage(ServingPort& port, neap_event& event);
  bool OnNotice(const neap_event& event);

  // Sends what other threads have answered.
  void Collect() {
    if (mailbox_->has_mail()) CollectMail(/*last=*/false);
  }
  // The same, and no more answers are taken.
  void Shut() { CollectMail(/*last=*/true); }
  // Fails the requests that the application has neither answered nor kept.
  void EndBatch() {
    if (unanswered_ != 0) DropUnanswered();
    shown_.clear();
  }
  void RunTimers();
  // Adds the requests that have room now, and the outcomes that are owed.
  void Proceed() {
    if (!crowded_.empty() || !unsent_.empty() || has_cancels_) ProceedSlowly();
  }
  bool has_work() const;
  bool Arm() { return !has_work() && mailbox_->Arm(); }
  bool owes_events() const { return !unsent_.empty() || !overdue_.empty(); }
  bool idle() const { return env().stats.requests_open.get() == 0; }
  Time NextTimer() const { return overdue_.empty() ? kNever : TimeAt(overdue_.top()->heap_key()); }

 private:
  Env& env() const { return insides_.env; }

  Caller* FindOrMake(ServingPort& port, neap_peer peer);
  void OnCancel(Caller& caller, uint64_t id);
  void OnGone(Caller& caller);
  void RemoveIfDone(Caller& caller);
  void Regulate(Caller& caller);

  uint32_t ReplySizeOf(const ServingPort& port, const Envelope& envelope) const;
  size_t NeedOf(const Caller& caller, const Envelope& envelope) const;
  bool CanUnpark(const ServingPort& port) const;
  bool HasRoomFor(const Caller& caller, const Envelope& envelope) const;
  void SetRoom(Request& request, size_t room);
  void Show(Caller& caller, const Envelope& envelope, Time deadline, neap_event& event);
  bool ShowNext(ServingPort& port);
  void ProceedSlowly();
  void Tell(const Caller& caller, uint16_t reply_port, const Envelope& envelope);

  bool IsWanted(const Request& request) const {
    return !request.caller->gone && !request.cancelled;
  }
  neap_status Send(const Request& request, const Answer& answer);
  void CollectMail(bool last);
  void OnAnswered(Ticket& ticket);
  void SendBlocked(Caller& caller);
  bool TrySettle(Ticket& ticket);
  void Discard(Ticket& ticket);
  void DropUnanswered();
  void Finish(Request& request, Counter& result);
  void Finish(Ticket& ticket, Counter& result);
  Counter& ResultOf(const Answer& answer) const;

  Engine& engine_;
  const Engine::Insides insides_;
  void* const owner_;
  const std::shared_ptr<Mailbox> mailbox_;
  std::list<ServingPort> ports_;
  List<ServingPort> crowded_;   // Those whose callers wait for a turn.
  std::vector<Request> shown_;  // In the current batch. It never moves them.
  size_t unanswered_ = 0;       // Of those.
  List<Ticket> open_;
  List<Ticket> unsent_;  // Each owes the outcome of a reply that was lent, and never sent.
  Heap<Caller> overdue_;
  // By number, of its latest binding. The outcomes of its replies may come after it is unbound.
  std::bitset<65536> has_served_;
  bool has_cancels_ = false;  // Some may be for requests of this batch.
  bool has_unbound_ = false;
};

}  // namespace neap::core::calls

#endif  // NEAP_CORE_CALLS_SERVER_H_
