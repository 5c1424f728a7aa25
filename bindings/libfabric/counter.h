// A counter of completed operations, and of failed ones.
#ifndef NEAP_BINDINGS_LIBFABRIC_COUNTER_H_
#define NEAP_BINDINGS_LIBFABRIC_COUNTER_H_

#include <rdma/fi_eq.h>

#include <atomic>
#include <cstdint>

#include "bindings/libfabric/boundary.h"
#include "bindings/libfabric/domain.h"
#include "bindings/libfabric/waiter.h"

namespace neap::fabric {

// Its members need the domain's lock.
class Counter : public fid_cntr {
 public:
  using Handle = fid_cntr;
  static int Open(fid_domain* domain, fi_cntr_attr* attributes, fid_cntr** counter, void* context);

  ~Counter();

  void Count(bool failed) {
    ++(failed ? errors_ : value_);
    Changed();
  }
  // For fi_trywait(): false once for each change that has not been read.
  bool MaySleep(Lock& lock);

  Use<Domain> domain;
  Waiter waiter;
  std::atomic<int> users = 0;

 private:
  using Field = uint64_t Counter::*;

  Counter(Domain& owner, fi_wait_obj wait, void* context);

  void Changed() {
    unseen_ = true;
    waiter.Raise();
  }

  template <Field kField>
  static uint64_t Read(fid_cntr* handle);
  template <Field kField, bool kAdd>
  static int Change(fid_cntr* handle, uint64_t value);
  static int Await(fid_cntr* handle, uint64_t threshold, int timeout_ms);
  static int Control(struct fid* handle, int command, void* argument);

  uint64_t value_ = 0;
  uint64_t errors_ = 0;
  uint64_t errors_seen_ = 0;
  bool unseen_ = false;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_COUNTER_H_
