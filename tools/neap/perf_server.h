// The far end of `neap perf` and `neap selftest`.
#ifndef NEAP_TOOLS_NEAP_PERF_SERVER_H_
#define NEAP_TOOLS_NEAP_PERF_SERVER_H_

#include <memory>

#include "neap.hpp"

namespace neap::cli {

// Ownership: the node must outlive it, and be closed before it goes. Threading: the node's owner.
class PerfServer {
 public:
  virtual ~PerfServer() = default;

  // Polls the node once, and answers. Without `spin` it may sleep until the node is woken.
  virtual void Step(bool spin) = 0;
};

// Binds its port. Failures throw.
std::unique_ptr<PerfServer> NewPerfServer(Node& node);

}  // namespace neap::cli

#endif  // NEAP_TOOLS_NEAP_PERF_SERVER_H_
