// The HTTP server for /metrics.
#ifndef NEAP_METRICS_ENDPOINT_H_
#define NEAP_METRICS_ENDPOINT_H_

#include <memory>

#include "core/base/address.h"
#include "core/base/status.h"
#include "prometheus/collectable.h"

namespace neap::metrics {

// Serves /metrics from threads of its own, which take no signals.
//
// Ownership: it shares its source. Destruction waits for its threads.
// Threading: any thread.
class Endpoint {
 public:
  // Leaves the disposition of SIGPIPE as it found it.
  static absl::StatusOr<std::unique_ptr<Endpoint>> Start(
      const core::Address& address, std::shared_ptr<prometheus::Collectable> source);

  virtual ~Endpoint() = default;

  virtual const core::Address& address() const = 0;  // With its real port.

  // The only call that a child of fork() may make. Closes its copy of the listening socket.
  virtual void CloseInherited() = 0;
};

}  // namespace neap::metrics

#endif  // NEAP_METRICS_ENDPOINT_H_
