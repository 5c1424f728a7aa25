#ifndef NEAP_TRANSPORTS_VERBS_DOMAIN_H_
#define NEAP_TRANSPORTS_VERBS_DOMAIN_H_

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "core/memory/pools.h"
#include "transports/verbs/adapter.h"
#include "transports/verbs/common.h"

namespace neap::transports::verbs {

// An open device and its protection domain. Where the provider lets us, the doorbell records of
// its queues come from the node's record pool.
//
// The context is the node's own. The one that rdma_cm opens is shared by the whole process, so
// reading its asynchronous events would take them from other nodes and from the application.
//
// Ownership: it must outlive all that is made in it. Nothing else sees to that, because a shared
//   receive queue frees its record through the parent domain without holding a reference.
class Domain {
 public:
  Domain(core::RecordPool& records, Adapter adapter)
      : records_(records), adapter_(std::move(adapter)) {}
  Domain(const Domain&) = delete;
  Domain& operator=(const Domain&) = delete;
  ~Domain();

  absl::Status Open();

  const Adapter& adapter() const { return adapter_; }
  const std::string& name() const { return adapter_.name; }
  ibv_context* context() const { return adapter_.context.get(); }
  const ibv_device_attr& limits() const { return adapter_.limits(); }
  size_t device_memory_size() const { return adapter_.attributes.max_dm_size; }
  bool is_soft_roce() const { return limits().vendor_id == 0xffffff; }

  ibv_pd* for_memory() const { return pd_.get(); }
  ibv_pd* for_queues() const { return parent_ ? parent_.get() : pd_.get(); }
  // Null, with errno set, on failure.
  ibv_cq* NewCompletionQueue(uint32_t entries, ibv_comp_channel* channel) const;
  // Why `queue`, such as "a queue pair", could not be made just now. `error` is the errno.
  absl::Status QueueFailure(const char* queue, int error) const;
  bool refused_record() const { return refused_record_; }

 private:
  static void* Allocate(ibv_pd* pd, void* self, size_t size, size_t alignment, uint64_t resource);
  static void Free(ibv_pd* pd, void* self, void* record, uint64_t resource);

  core::RecordPool& records_;
  std::map<void*, uint64_t> lent_;  // Records that the provider has, with their resource types.
  // Since the last QueueFailure(). The provider then sets any errno, or none.
  mutable bool refused_record_ = false;
  Adapter adapter_;
  Handle<ibv_pd, ibv_dealloc_pd> pd_;
  Handle<ibv_pd, ibv_dealloc_pd> parent_;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_DOMAIN_H_
