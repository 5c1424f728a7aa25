#ifndef NEAP_TRANSPORTS_VERBS_DOMAIN_H_
#define NEAP_TRANSPORTS_VERBS_DOMAIN_H_

#include <cstdint>
#include <map>
#include <string>

#include "core/memory/pools.h"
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
  explicit Domain(core::RecordPool& records) : records_(records) {}
  Domain(const Domain&) = delete;
  Domain& operator=(const Domain&) = delete;
  ~Domain();

  absl::Status Open(ibv_device* device);

  const std::string& name() const { return name_; }
  ibv_context* context() const { return context_.get(); }
  const ibv_device_attr& limits() const { return attributes_.orig_attr; }
  size_t device_memory_size() const { return attributes_.max_dm_size; }
  bool is_soft_roce() const { return limits().vendor_id == 0xffffff; }

  ibv_pd* for_memory() const { return pd_.get(); }
  ibv_pd* for_queues() const { return parent_ ? parent_.get() : pd_.get(); }
  // Null, with errno set, on failure.
  ibv_cq* NewCompletionQueue(uint32_t entries, ibv_comp_channel* channel) const;

 private:
  static void* Allocate(ibv_pd* pd, void* self, size_t size, size_t alignment, uint64_t resource);
  static void Free(ibv_pd* pd, void* self, void* record, uint64_t resource);

  core::RecordPool& records_;
  std::map<void*, uint64_t> lent_;  // Records that the provider has, with their resource types.
  std::string name_;
  ibv_device_attr_ex attributes_{};
  Handle<ibv_context, ibv_close_device> context_;
  Handle<ibv_pd, ibv_dealloc_pd> pd_;
  Handle<ibv_pd, ibv_dealloc_pd> parent_;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_DOMAIN_H_
