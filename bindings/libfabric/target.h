// Serves peers' reads and writes. Neap's cookies are for one peer, and a region's key is for all,
// so it is the initiator that exposes its buffers. The target checks the key, and moves the bytes.
#ifndef NEAP_BINDINGS_LIBFABRIC_TARGET_H_
#define NEAP_BINDINGS_LIBFABRIC_TARGET_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <utility>

#include "bindings/libfabric/connection.h"
#include "bindings/libfabric/domain.h"
#include "bindings/libfabric/region.h"
#include "bindings/libfabric/reporter.h"

namespace neap::fabric {

// For one endpoint. It needs the domain's lock.
class Target {
 public:
  // `allowed` has FI_REMOTE_READ, FI_REMOTE_WRITE, both or neither.
  Target(const Domain& domain, Reporter& reporter, uint64_t allowed)
      : domain_(domain), reporter_(reporter), allowed_(allowed) {}

  // For a kRead or a kWrite.
  void Serve(Connection& connection, const Header& request, const Event& datagram);
  // For each poll.
  void Resume() {
    if (!withheld_.empty()) Answer();
  }

 private:
  void Finish(Connection& connection, const Header& request, const Region& region, Failure failure,
              const Buffers& answer = {});

  void Answer();

  const Domain& domain_;
  Reporter& reporter_;
  uint64_t allowed_;
  // Writes that have crowded the completion queue, by id. Their initiators' windows stop more.
  std::deque<std::pair<std::shared_ptr<Connection>, uint64_t>> withheld_;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_TARGET_H_
