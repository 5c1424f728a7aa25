// An event queue. The provider's control calls all finish at once, so it holds only what the
// application writes to it.
#ifndef NEAP_BINDINGS_LIBFABRIC_EVENT_QUEUE_H_
#define NEAP_BINDINGS_LIBFABRIC_EVENT_QUEUE_H_

#include <rdma/fi_eq.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <string>

#include "bindings/libfabric/boundary.h"
#include "bindings/libfabric/fabric.h"
#include "bindings/libfabric/waiter.h"

namespace neap::fabric {

// Any thread may call. It has a lock of its own.
class EventQueue : public fid_eq {
 public:
  using Handle = fid_eq;
  static int Open(fid_fabric* fabric, fi_eq_attr* attributes, fid_eq** queue, void* context);

  // For fi_trywait().
  bool MaySleep();

  std::atomic<int> users = 0;

 private:
  struct Entry {
    uint32_t type;
    std::string bytes;
  };

  EventQueue(Fabric& fabric, fi_wait_obj wait, void* context);

  static ssize_t Read(fid_eq* handle, uint32_t* type, void* bytes, size_t size, int timeout_ms,
                      uint64_t flags);
  static ssize_t Write(fid_eq* handle, uint32_t type, const void* bytes, size_t size,
                       uint64_t flags);
  static int Control(struct fid* handle, int command, void* argument);

  Use<Fabric> fabric_;
  std::mutex mutex_;
  Waiter waiter_;
  std::deque<Entry> entries_;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_EVENT_QUEUE_H_
