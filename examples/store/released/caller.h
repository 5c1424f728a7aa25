#ifndef NEAP_EXAMPLES_STORE_RELEASED_CALLER_H_
#define NEAP_EXAMPLES_STORE_RELEASED_CALLER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "examples/store/loop.h"
#include "examples/store/released/protocol.h"
#include "neap.hpp"

namespace store::released {

// Makes requests of a server that serves no calls, over one connection at a time. Only the thread
// that polls may call.
class Caller {
 public:
  // Replies come to `port`.
  Caller(Loop& loop, neap::Port port, uint16_t remote_port, std::string names)
      : loop_(loop), port_(port), remote_port_(remote_port), names_(std::move(names)) {}

  // Finds out whether the connection, if there is one, still has its server.
  Task Check();
  bool connected() const { return peer_.has_value(); }
  // The connection, which is made if there is none.
  neap::Peer Connect();
  void Disconnect();

  // Ends with the reply, or throws NoReply.
  Task Call(neap::Peer peer, Query query, Reply& reply);

  // False if the event is not about the connection.
  bool OnEvent(const neap::Event& event);

 private:
  struct Pending {
    std::optional<Reply> reply;
    std::string failure;
    Waiters waiter;

    bool over() const { return reply || !failure.empty(); }
  };

  void Fail(Pending& call, const std::string& cause);

  Loop& loop_;
  const neap::Port port_;
  const uint16_t remote_port_;
  const std::string names_;
  std::optional<neap::Peer> peer_;
  std::string last_loss_;  // Why the previous connection ended.
  uint64_t last_id_ = 0;
  std::map<uint64_t, Pending> calls_;  // By id.
};

}  // namespace store::released

#endif  // NEAP_EXAMPLES_STORE_RELEASED_CALLER_H_
