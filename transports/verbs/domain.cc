#include "transports/verbs/domain.h"

#include <cerrno>

#include "core/base/try_heap.h"

namespace neap::transports::verbs {

Domain::~Domain() {
  parent_.reset();
  pd_.reset();
  adapter_.context.reset();
  // Once a device has been removed, destroying a queue fails and its record is not freed.
  for (const auto& [record, resource] : lent_) records_.Free(record, resource);
}

absl::Status Domain::Open() {
  pd_.reset(ibv_alloc_pd(context()));
  if (!pd_) return Failure("create a protection domain on " + name(), errno);

  // Under ibv_fork_init(), on kernels before 5.12, records must be kept from children. The pool's
  // pages are not, so the provider is left to use its own.
  if (ibv_is_fork_initialized() == IBV_FORK_ENABLED) return absl::OkStatus();
  ibv_parent_domain_init_attr parent{
      .pd = pd_.get(),
      .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
      .alloc = Allocate,
      .free = Free,
      .pd_context = this};
  parent_.reset(ibv_alloc_parent_domain(context(), &parent));  // Most providers refuse.
  return absl::OkStatus();
}

ibv_cq* Domain::NewCompletionQueue(uint32_t entries, ibv_comp_channel* channel) const {
  if (parent_) {
    // Only the extended call takes a domain.
    ibv_cq_init_attr_ex attributes{
        .cqe = entries,
        .channel = channel,
        .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_QP_NUM,
        .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD,
        .parent_domain = parent_.get()};
    if (ibv_cq_ex* queue = ibv_create_cq_ex(context(), &attributes)) return ibv_cq_ex_to_cq(queue);
    if (refused_record_ || (errno != EOPNOTSUPP && errno != EINVAL)) return nullptr;
  }
  return ibv_create_cq(context(), static_cast<int>(entries), nullptr, channel, 0);
}

absl::Status Domain::QueueFailure(const char* queue, int error) const {
  const bool refused = std::exchange(refused_record_, false);
  const std::string what = std::string("create ") + queue + " on " + name();
  if (!refused) return PinFailure(what, error);
  return core::Fail(NEAP_NO_MEMORY, "cannot " + what +
                                        ": there is no doorbell record for it; raise "
                                        "memory.budget, or have allocate_record give one");
}

void* Domain::Allocate(ibv_pd* /*pd*/, void* self, size_t size, size_t alignment,
                       uint64_t resource) {
  // Type codes differ between providers, but only a doorbell is this small. Rings stay theirs.
  if (size == 0 || size > core::kRecordSize || alignment > core::kRecordSize) {
    return IBV_ALLOCATOR_USE_DEFAULT;
  }
  auto& domain = *static_cast<Domain*>(self);
  void* record = domain.records_.Allocate(resource);
  if (record != nullptr && !core::TryHeap([&] { domain.lent_[record] = resource; })) {
    domain.records_.Free(std::exchange(record, nullptr), resource);
  }
  domain.refused_record_ = record == nullptr;
  return record;
}

void Domain::Free(ibv_pd* /*pd*/, void* self, void* record, uint64_t resource) {
  auto& domain = *static_cast<Domain*>(self);
  if (domain.lent_.erase(record) != 0) domain.records_.Free(record, resource);
}

}  // namespace neap::transports::verbs
