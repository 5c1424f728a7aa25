#ifndef NEAP_EXAMPLES_STORE_SERVER_H_
#define NEAP_EXAMPLES_STORE_SERVER_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "examples/store/directory.h"
#include "examples/store/loop.h"
#include "examples/store/released/listener.h"
#include "examples/store/sessions.h"
#include "neap_calls.hpp"

namespace store {

struct ServerOptions {
  // A server that must have each change before it is confirmed, unless its names are empty.
  std::string replica;
  // If any, only peers that proved one of these keys may use the replication ports.
  std::vector<std::string> replica_keys;
  // How long the transfers that are under way may go on once the server is told to stop.
  uint16_t drain_seconds = 5;
  // For drills: break every busy link each time that this much data has passed. 0 is never.
  uint64_t break_links_every = 0;
};

// Starts a task for each request, and answers it.
//
// Requests on the client port wait for the replica, and may fill all the memory that is shared.
// Those on the replication port wait for the disk, and that port has a reserve of its own. So two
// servers that replicate to each other cannot both be stuck.
class Server {
 public:
  // Binds the store's ports; the caller then makes the node listen. Both must outlive this.
  Server(neap::Node& node, const Directory& directory, const ServerOptions& options);
  ~Server();

  // False if the budget has room only for the first release's ports.
  bool serves_calls() const { return client_port_.number() != 0; }

  // Serves until `stop` is true after a poll. Then it drains, and closes the node.
  void Run(const std::function<bool()>& stop);

 private:
  std::optional<neap::Client> BindForCalls();
  void PollUntil(const std::function<bool()>& done, neap::Duration limit = neap::kForever);
  void OnEvent(const neap::Event& event);
  void OnRequest(const neap::Event& event);
  Task Answer(Request request, neap::Message kept);

  neap::Node& node_;
  const ServerOptions options_;
  Loop loop_;
  Shared shared_;
  Sessions sessions_;
  released::Listener released_;
  neap::Port client_port_;
  neap::Port replica_port_;
};

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_SERVER_H_
