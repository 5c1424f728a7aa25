// A node's counters, for Prometheus. Reading them never waits for the node, nor holds it up.
#ifndef NEAP_METRICS_METRICS_H_
#define NEAP_METRICS_METRICS_H_

#include <memory>
#include <string>

#include "core/address.h"
#include "core/stats.h"
#include "core/status.h"

namespace neap::metrics {

// Every metric in the Prometheus text format. Any thread.
std::string Render(const core::Stats& stats);

// Serves /metrics from threads of its own, which take no signals.
//
// Ownership: the stats must outlive it. Destruction waits for its threads.
// Threading: any thread.
class Endpoint {
 public:
  // Leaves the disposition of SIGPIPE as it found it.
  static absl::StatusOr<std::unique_ptr<Endpoint>> Start(const core::Address& address,
                                                         const core::Stats& stats);

  virtual ~Endpoint() = default;

  virtual const core::Address& address() const = 0;  // With its real port.

  // The only call that a child of fork() may make. Closes its copy of the listening socket.
  virtual void CloseInherited() = 0;
};

}  // namespace neap::metrics

#endif  // NEAP_METRICS_METRICS_H_
