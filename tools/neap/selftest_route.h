// Where `neap selftest` sends its traffic: one transport, and a server that it reaches by that.
// Failures throw.
#ifndef NEAP_TOOLS_NEAP_SELFTEST_ROUTE_H_
#define NEAP_TOOLS_NEAP_SELFTEST_ROUTE_H_

#include <atomic>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "tools/neap/cli.h"
#include "tools/neap/perf_server.h"

namespace neap::selftest {

struct Route {
  Profile Load(const std::vector<std::string>& settings = {}) const;

  cli::ProfileOptions profile;  // With this transport alone.
  // The server's. If `local`, a step brings its own server, and the port is 0.
  std::string address;
  bool local = false;
};

struct Routes {
  std::vector<Route> found;
  std::string why_none;
};
// With an empty `server` they lead to this machine: over loopback, or else over each interface that
// the transport serves.
Routes FindRoutes(const cli::ProfileOptions& profile, const std::string& transport,
                  const std::string& server);

// A `neap serve` on a thread of this process.
class LocalServer {
 public:
  explicit LocalServer(const Profile& profile);
  LocalServer(const LocalServer&) = delete;
  LocalServer& operator=(const LocalServer&) = delete;
  ~LocalServer();

  const std::string& address() const { return address_; }
  neap_node_stats stats() const { return node_.stats(); }

 private:
  Node node_;
  const std::unique_ptr<cli::PerfServer> server_;
  const std::string address_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace neap::selftest

#endif  // NEAP_TOOLS_NEAP_SELFTEST_ROUTE_H_
