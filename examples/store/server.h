#ifndef NEAP_EXAMPLES_STORE_SERVER_H_
#define NEAP_EXAMPLES_STORE_SERVER_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "examples/store/directory.h"
#include "examples/store/loop.h"
#include "examples/store/session.h"
#include "neap.hpp"

namespace store {

struct ServerOptions {
  // The numeric address of a server that must have each change before it is confirmed, or empty.
  std::string replica;
  // If any, only peers that proved one of these keys may use the replication port.
  std::vector<std::string> replica_keys;
  // How long the transfers that are under way may go on once the server is told to stop.
  uint16_t drain_seconds = 5;
  // For drills: break every busy link each time that this much data has passed. 0 is never.
  uint64_t break_links_every = 0;
};

// Starts a task for each request, and sends its reply.
//
// Requests on the client port wait for the replica, and may fill all the memory that is shared.
// Those on the replication port wait only for the disk, and that port has a reserve of its own. So
// two servers that replicate to each other cannot both be stuck.
class Server {
 public:
  // Binds the store's ports; the caller then makes the node listen. Both must outlive this.
  Server(neap::Node& node, const Directory& directory, const ServerOptions& options);
  ~Server();

  // Serves until `stop` is true after a poll. Then it drains, and closes the node.
  void Run(const std::function<bool()>& stop);

 private:
  struct Caller {
    Session session;
    size_t unanswered = 0;
    bool exclusive = false;  // Its latest request was not a piece.
    bool dismissed = false;
  };
  using Key = std::tuple<neap::Peer, uint16_t /*port*/, uint64_t /*stream*/>;
  enum class Phase : uint8_t { kServing, kDraining, kStopped };

  void PollUntil(const std::function<bool()>& done, neap::Duration limit = neap::kForever);
  void OnEvent(const neap::Event& event);
  void OnRequest(const neap::Event& message);
  Task Answer(std::shared_ptr<Caller> caller, Header request, neap::Event message);
  void Refuse(const neap::Event& message, uint64_t id, const std::string& cause);
  void Dismiss(neap::Peer peer, bool down);
  Task Abandon(std::shared_ptr<Caller> caller);
  void CountForDrill(size_t bytes);

  const neap::Port& PortOf(const neap::Event& message) const {
    return message.port() == kClientPort ? client_port_ : replica_port_;
  }

  neap::Node& node_;
  const ServerOptions options_;
  const neap::Port client_port_;
  const neap::Port replica_port_;
  Phase phase_ = Phase::kServing;
  uint64_t bytes_since_break_ = 0;
  std::map<Key, std::shared_ptr<Caller>> callers_;
  Loop loop_;
  Shared shared_;
};

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_SERVER_H_
