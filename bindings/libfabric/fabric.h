// The fabric, which only opens domains and event queues.
#ifndef NEAP_BINDINGS_LIBFABRIC_FABRIC_H_
#define NEAP_BINDINGS_LIBFABRIC_FABRIC_H_

#include <rdma/fabric.h>

#include <atomic>

namespace neap::fabric {

// Any thread may call.
class Fabric : public fid_fabric {
 public:
  using Handle = fid_fabric;
  static int Open(fi_fabric_attr* attributes, fid_fabric** fabric, void* context);

  std::atomic<int> users = 0;

 private:
  explicit Fabric(void* context);
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_FABRIC_H_
