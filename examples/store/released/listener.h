#ifndef NEAP_EXAMPLES_STORE_RELEASED_LISTENER_H_
#define NEAP_EXAMPLES_STORE_RELEASED_LISTENER_H_

#include <cstdint>
#include <string>
#include <vector>

#include "examples/store/loop.h"
#include "examples/store/released/protocol.h"
#include "examples/store/sessions.h"
#include "neap.hpp"

namespace store::released {

// Serves clients and servers that make no calls. Only the thread that polls may call.
class Listener {
 public:
  // Binds the two ports.
  Listener(Loop& loop, Sessions& sessions, const std::vector<std::string>& replica_keys);

  // For an event of type kMessage.
  void OnMessage(const neap::Event& message);

  // For a Caller to share, since the smallest budget has no room for another.
  neap::Port replica_port() const { return replica_port_; }

 private:
  Task Answer(Request request, uint64_t id, neap::Event message);
  void Refuse(neap::Port port, const neap::Event& message, uint64_t id, const std::string& cause);

  Loop& loop_;
  Sessions& sessions_;
  const neap::Port client_port_;
  const neap::Port replica_port_;
};

}  // namespace store::released

#endif  // NEAP_EXAMPLES_STORE_RELEASED_LISTENER_H_
