// A completion queue. It grows as needed, so only a full heap can overrun it.
#ifndef NEAP_BINDINGS_LIBFABRIC_COMPLETION_QUEUE_H_
#define NEAP_BINDINGS_LIBFABRIC_COMPLETION_QUEUE_H_

#include <rdma/fi_eq.h>

#include <atomic>
#include <deque>

#include "bindings/libfabric/boundary.h"
#include "bindings/libfabric/domain.h"
#include "bindings/libfabric/waiter.h"
#include "neap.h"

namespace neap::fabric {

// Why an operation has failed. It is empty if it has not.
struct Failure {
  explicit operator bool() const { return error != 0; }

  int error = 0;  // Libfabric's number.
  neap_status cause = NEAP_OK;
};

struct Completion {
  fi_cq_tagged_entry entry{};  // Every other format is a prefix of this one.
  Failure failure{};
  size_t overflow = 0;
  fi_addr_t source = FI_ADDR_NOTAVAIL;
};

// Its members need the domain's lock.
class CompletionQueue : public fid_cq {
 public:
  using Handle = fid_cq;
  static int Open(fid_domain* domain, fi_cq_attr* attributes, fid_cq** queue, void* context);

  void Push(const Completion& completion) noexcept;
  // Peers are then to add no more than they have under way.
  bool is_crowded() const { return completions_.size() >= size_; }
  // For fi_trywait().
  bool MaySleep(Lock& lock);

  Use<Domain> domain;
  Waiter waiter;
  std::atomic<int> users = 0;

 private:
  CompletionQueue(Domain& owner, const fi_cq_attr& attributes, void* context);

  bool has_news() const { return !completions_.empty() || overrun_; }
  ssize_t Pop(void* entries, size_t count, fi_addr_t* sources);

  static ssize_t Read(fid_cq* handle, void* entries, size_t count, fi_addr_t* sources);
  static ssize_t Await(fid_cq* handle, void* entries, size_t count, fi_addr_t* sources,
                       const void* condition, int timeout_ms);
  static ssize_t ReadError(fid_cq* handle, fi_cq_err_entry* error, uint64_t flags);
  static int Signal(fid_cq* handle);
  static int Control(struct fid* handle, int command, void* argument);

  size_t entry_size_;
  size_t size_;
  std::deque<Completion> completions_;
  bool just_filled_ = false;  // By the poll of the latest read that made one.
  bool overrun_ = false;
  uint64_t signals_ = 0;
  bool signalled_ = false;  // And no thread has seen that yet.
};

// For fi_cq_strerror() and fi_eq_strerror(). The provider's numbers are those of neap_status.
const char* DescribeCause(int cause, char* text, size_t size);

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_COMPLETION_QUEUE_H_
