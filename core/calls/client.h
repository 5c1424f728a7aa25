// Makes a node's calls, and sees each to its one end. neap.h gives the contract, and call.h the
// states.
//
// A call waits in its service until a line is linked and has room for the reply. So a backlog stays
// where it can be cancelled for certain, or go to another server.
//
// Ownership: it owns the calls and their ports. The engine must outlive it.
// Threading: owner thread only. Only the application's calls throw, and then change nothing.
#ifndef NEAP_CORE_CALLS_CLIENT_H_
#define NEAP_CORE_CALLS_CLIENT_H_

#include <list>
#include <vector>

#include "core/calls/call_table.h"
#include "core/calls/services.h"

namespace neap::core::calls {

inline constexpr Duration kDefaultTimeout = 30 * kSecond;

class Client {
 public:
  explicit Client(Engine& engine)
      : engine_(engine), insides_(engine.insides()), services_(engine) {}
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client();

  // A port that is not bound is freed by a later pass.
  CallingPort& NewPort();
  void OnUnbound(CallingPort& port);

  neap_service Open(CallingPort& port, const Target& target, uint16_t remote_port) {
    return services_.Open(port, target, remote_port).id;
  }
  neap_status Close(neap_service id);
  // A `blocking` call's event has a remote port of 0.
  neap_status Start(neap_service id, Segments payload, const neap_call_options& options,
                    bool blocking, neap_call_id& handle);
  neap_status Cancel(neap_call_id handle);
  void OnNodeClosing();

  // For the events of a pass. Each returns whether the application is to see the event.
  bool OnMessage(neap_event& event);
  bool OnNotice(const neap_event& event);
  // Whether an outcome should come before the replies in its batch.
  bool has_lent() const { return lent_ != 0; }

  void RunTimers();
  // Sends what has room now, and adds the events of calls that have ended.
  void Proceed() {
    if (!ended_.empty() || has_starved_ || env().now >= services_.NextTurn()) ProceedSlowly();
  }
  void EndBatch() { shown_.clear(); }
  bool has_events() const { return !ended_.empty(); }
  // The end of the batch may make the room that calls wait for.
  bool has_work() const { return has_events() || (has_starved_ && !insides_.batch.empty()); }
  bool idle() const { return table_.size() == 0; }
  Time NextTimer() const;

 private:
  Env& env() const { return insides_.env; }

  neap_status Check(Service* service, Segments payload, const neap_call_options& options,
                    size_t& size);
  Call* NewCall(Service& service, Segments payload, size_t size, const neap_call_options& options);
  void Destroy(Call& call);

  bool MaySend(const Call& call, Line& line);
  bool HasRoom(const Call& call, const Line& line) const;
  bool Send(Call& call, Line& line);
  void Feed(List<Call>& waiting, Line& line, size_t& allowance);
  void Feed(Service& service, size_t& allowance);
  void FeedStarved(CallingPort& port);
  void ProceedSlowly();

  bool OnAnswer(Call& call, Kind kind, neap_event& event);
  void OnOutcome(Call& call, const neap_event& event);
  void OnDown(Line& line, const neap_event& event);
  void Replace(Line& line);

  void GiveUp(Call& call, neap_status cause);
  void Recall(Call& call, neap_status cause);
  void LeaveLine(Call& call);
  void RetryOrEnd(Call& call, uint16_t outcome, neap_status cause);
  void End(Call& call, uint16_t outcome, neap_status cause);
  void EndAll(List<Call>& waiting, neap_status cause, const Details& details);
  void Describe(Call& call, neap_event& event);

  Engine& engine_;
  const Engine::Insides insides_;
  std::list<CallingPort> ports_;
  Services services_;
  CallTable table_;
  List<Call> ended_;
  std::vector<Details> shown_;  // What the batch points at.
  size_t lent_ = 0;
  bool has_starved_ = false;
  bool has_unbound_ = false;
};

}  // namespace neap::core::calls

#endif  // NEAP_CORE_CALLS_CLIENT_H_
