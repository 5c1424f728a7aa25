#ifndef NEAP_TRANSPORTS_VERBS_GRANTS_H_
#define NEAP_TRANSPORTS_VERBS_GRANTS_H_

#include <cstdint>
#include <map>
#include <optional>

#include "core/link/link.h"
#include "transports/verbs/common.h"

namespace neap::transports::verbs {

// The ranges that one link's peer may read or write. Each is a memory region of its own, with
// exactly its bytes and rights.
//
// Other queue pairs of the domain can use such a region, and keys are easy to guess. So each has a
// random address as well, which only that peer is told.
class Grants {
 public:
  Grants(const Environment& environment, ibv_pd* pd) : environment_(environment), pd_(pd) {}
  Grants(const Grants&) = delete;
  Grants& operator=(const Grants&) = delete;
  ~Grants() { NEAP_ASSERT(grants_.empty()); }

  std::optional<core::RemoteKey> Add(uint64_t exposure, core::Segment range, uint32_t flags);
  // Each is false if the driver refuses, and then the queue pair has to be stopped.
  [[nodiscard]] bool Withdraw(uint64_t exposure);
  [[nodiscard]] bool WithdrawAll();

 private:
  struct Grant {
    ibv_mr* mr = nullptr;
    uint64_t address = 0;
  };

  const Environment& environment_;
  ibv_pd* const pd_;
  std::map<uint64_t, Grant> grants_;  // By exposure.
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_GRANTS_H_
