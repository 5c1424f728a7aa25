// An application that makes calls and serves them, and the model that holds them to their promises.
#ifndef NEAP_TESTS_SIM_CALL_ACTOR_H_
#define NEAP_TESTS_SIM_CALL_ACTOR_H_

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tests/sim/trial.h"
#include "tests/sim/world.h"

namespace neap::sim {

class CallActor;

// What a call asks of its server. It is the header of the request and of the answer.
struct Order {
  enum Manner : uint8_t { kAtOnce, kLater, kBorrowed, kError, kDropped, kForwarded, kMannerCount };

  uint32_t number = 0;  // Of its record.
  uint32_t size = 0;
  uint32_t reply_size = 0;
  uint32_t manner = kAtOnce;
};

struct CallRecord {
  Order order;
  const CallActor* caller = nullptr;  // Null once that has crashed.
  neap_call_id handle = 0;
  uint32_t flags = 0;
  Time started;
  Time deadline;
  std::string lent;  // Its payload, and its bulk. It is freed when the call ends.
  int runs = 0;
  bool ended = false;
  uint16_t outcome = 0;
  neap_status cause = NEAP_OK;
  neap_peer peer = 0;
  Duration time{};
  std::string details;
  const neap_event* forwarded = nullptr;  // The request that waits for it.
};

// What the actors of one run share.
struct CallStage {
  explicit CallStage(uint64_t seed) : world(seed) {}

  World world;
  TrialResult result;
  std::deque<CallRecord> records;
  size_t open_calls = 0;  // But for those whose caller has crashed.
};

class CallActor {
 public:
  static constexpr uint16_t kFront = 1;  // Its requests may wait for calls to another's kBack.
  static constexpr uint16_t kBack = 2;
  static constexpr uint16_t kCalling = 3;

  CallActor(CallStage& stage, uint16_t host, const NodeOptions& options);
  CallActor(const CallActor&) = delete;
  CallActor& operator=(const CallActor&) = delete;
  ~CallActor();

  Node& node() { return node_; }
  core::calls::Calls& calls() { return node_.calls(); }
  uint16_t host() const { return host_; }

  neap_service Open(const std::string& names, uint16_t port);
  // Null if the call is refused. The header and the tag of `options` are filled in.
  CallRecord* Call(neap_service service, Order order, neap_call_options options);
  // Answers up to that many of the requests that it has kept, oldest first, as another thread
  // would.
  void Work(size_t most);
  void ReleaseReplies();
  // That nothing is left of its calls and requests.
  void ExpectIdle();

  neap_service next_hop = 0;   // For kForwarded.
  Duration cost{};             // Of each request, during which it does not poll.
  bool keeps_replies = false;  // And so stops taking them.
  size_t open_calls = 0;
  std::function<void(const CallRecord&)> on_end;

 private:
  Time now() const { return stage_.world.network.now(); }
  void Violate(const CallRecord& record, const std::string& what);
  void OnEvent(const neap_event& event);
  void OnRequest(const neap_event& event);
  void Forward(const neap_event* kept, Order order);
  void Answer(const neap_event& request, Order order);
  void OnReply(const neap_event& event);
  void CheckAnswer(const CallRecord& record, const neap_event& event);

  CallStage& stage_;
  const uint16_t host_;
  Node& node_;
  std::deque<const neap_event*> requests_;
  std::vector<const neap_event*> replies_;
  std::map<uint64_t, std::string> lent_;  // Replies, by tag.
  uint64_t last_tag_ = 0;
};

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_CALL_ACTOR_H_
