// The promises, restated from the application's side. It sees only calls and events, and shares no
// code with the protocol.
#ifndef NEAP_TESTS_SIM_MODEL_H_
#define NEAP_TESTS_SIM_MODEL_H_

#include <compare>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "neap.h"
#include "tests/sim/trial.h"

namespace neap::sim {

// One end of a connection. `life` counts the starts of nodes.
struct End {
  int life = 0;
  neap_peer peer = 0;
  auto operator<=>(const End&) const = default;
};

struct Letter {
  End from;
  uint16_t port = 0;
  uint16_t remote_port = 0;
  uint16_t to_host = 0;  // 0 if the sender does not know.
  uint32_t header_size = 0;
  uint32_t size = 0;
  bool reported = false;  // Success is reported too.
  bool bare = false;      // A transfer without a datagram: nothing arrives.
  bool received = false;
  bool excused = false;  // It may have been dropped with a port's queue, or with its node.
  uint16_t outcome = 0;
};

class Model {
 public:
  explicit Model(TrialResult& result) : result_(result) {}

  // A letter's number is its tag, and the start of its header.
  uint64_t next_number() const { return letters_.size(); }
  static uint64_t NumberOf(const neap_event& message);
  static std::string Header(uint64_t number, size_t size);
  static std::string Payload(uint64_t number, size_t size);

  void OnSend(const Letter& letter, neap_status status);
  void OnEvent(int life, const neap_event& event);
  // Checks that a message, perhaps long kept, holds what was sent.
  void CheckBytes(const neap_event& message);

  // The application will get no writable event for a connection that it closes.
  void OnClose(End end);
  void OnQueueDropped(uint16_t host);
  void OnCrash(int life, uint16_t host);

  void ExpectNoMoreLosses() { healthy_ = true; }

  // What is still owed to an application; empty if nothing.
  std::string Outstanding() const;
  void Violate(const std::string& what);

 private:
  void OnMessage(End end, const neap_event& event);
  void OnOutcome(End end, const neap_event& event);

  TrialResult& result_;
  std::vector<Letter> letters_;
  std::set<uint64_t> open_;  // Those of which something is yet to be heard.
  std::map<std::tuple<End, uint16_t, uint16_t>, uint64_t> latest_;  // Per pair of ports.
  std::map<End, End> partners_;
  std::set<std::tuple<End, uint16_t, uint16_t>> blocked_;
  std::set<End> up_;
  std::set<End> down_;
  bool healthy_ = false;
};

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_MODEL_H_
