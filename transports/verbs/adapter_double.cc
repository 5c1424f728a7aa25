#include "transports/verbs/adapter_double.h"

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <thread>
#include <utility>

#include "transports/verbs/common.h"

// With --wrap=f, calls of f go to __wrap_f, and __real_f is the library's.
#define NEAP_WRAP(name)                    \
  extern "C" decltype(name) __real_##name; \
  extern "C" decltype(name) __wrap_##name
NEAP_WRAP(epoll_ctl);
NEAP_WRAP(ibv_get_device_list);
NEAP_WRAP(ibv_open_device);
NEAP_WRAP(ibv_dealloc_pd);
NEAP_WRAP(ibv_reg_mr_iova2);
NEAP_WRAP(ibv_dereg_mr);
NEAP_WRAP(ibv_create_qp);
NEAP_WRAP(ibv_destroy_qp);
NEAP_WRAP(ibv_create_srq);
NEAP_WRAP(ibv_destroy_srq);
NEAP_WRAP(ibv_destroy_cq);
NEAP_WRAP(ibv_ack_async_event);
NEAP_WRAP(ibv_close_device);
NEAP_WRAP(ibv_get_async_event);
NEAP_WRAP(ibv_is_fork_initialized);
NEAP_WRAP(ibv_modify_qp);
NEAP_WRAP(ibv_query_ece);
NEAP_WRAP(ibv_set_ece);
NEAP_WRAP(rdma_connect);
NEAP_WRAP(rdma_destroy_id);
NEAP_WRAP(rdma_get_cm_event);

namespace neap::transports::verbs {
namespace {

struct ParentDomain {
  ibv_pd face{};
  ibv_parent_domain_init_attr attributes{};
};

struct Doorbell {
  ParentDomain* parent = nullptr;
  void* record = nullptr;
};

struct DeviceRegion {
  ibv_dm face{};
  std::byte* bytes = nullptr;
  size_t size = 0;
  ibv_mr* mr = nullptr;
};

struct Events {
  int bell = -1;  // A semaphore that counts them. Whoever watches the async_fd watches this too.
  std::deque<ibv_async_event> raised;
};

struct QueuePair {
  ibv_qp* qp = nullptr;
  uint32_t entries = 0;
  uint32_t options = 0;  // Firmware narrows them to those that are wanted at the first step.
  uint32_t wanted_options = UINT32_MAX;
  bool loopback = false;
  bool failed = false;
};

struct State {
  AdapterDouble adapter;
  verbs_context driver{};  // Soft-RoCE's own operations.
  std::map<const ibv_pd*, std::unique_ptr<ParentDomain>> parents;
  std::map<const void*, Doorbell> doorbells;  // By queue.
  std::map<const ibv_srq*, std::pair<int, size_t>> geometries;
  std::map<const ibv_dm*, std::unique_ptr<DeviceRegion>> regions;
  std::set<std::pair<uint32_t, uint64_t>> pieces;  // In flight, by queue pair and id.
  std::map<const ibv_context*, Events> events;
  bool event_is_ours = false;                 // The one that is to be acknowledged next.
  std::map<uint32_t, QueuePair> queue_pairs;  // By number.
  ibv_qp* newest = nullptr;
  std::map<const ibv_srq*, size_t> posted;
  std::multimap<const ibv_cq*, ibv_wc> late;  // For the next poll.
  const rdma_cm_id* deaf_listener = nullptr;
};

State& TheState() {
  static State state;
  return state;
}

void Require(bool condition, const char* rule) {
  if (!condition) TheAdapter().breaches.emplace_back(rule);
}

std::nullptr_t Refuse(int error) {
  errno = error;
  return nullptr;
}

void AwaitFirmware() { std::this_thread::sleep_for(TheAdapter().command_time); }

// ---- Asynchronous events ----

void Raise(ibv_qp* qp, ibv_event_type type) {
  Events& events = TheState().events.at(qp->context);
  events.raised.push_back({.element = {.qp = qp}, .event_type = type});
  eventfd_write(events.bell, 1);
}

// The kernel takes back those that have not been read.
void DropEvents(const ibv_qp* qp) {
  Events& events = TheState().events.at(qp->context);
  std::erase_if(events.raised, [&](const ibv_async_event& event) {
    eventfd_t one = 0;
    return event.element.qp == qp && eventfd_read(events.bell, &one) == 0;
  });
}

void OnFailed(QueuePair& pair) {
  if (std::exchange(pair.failed, true) || pair.qp->srq == nullptr) return;
  Require(!TheAdapter().crashes_with_shared_queue, "the provider follows a null pointer");
  if (TheAdapter().raises_last_receive) Raise(pair.qp, IBV_EVENT_QP_LAST_WQE_REACHED);
}

// ---- Parent domains, as mlx5 has them ----

ibv_pd* AllocateParent(ibv_context* context, ibv_parent_domain_init_attr* attributes) {
  Require(attributes->pd != nullptr, "a parent domain needs a real one");
  Require((attributes->comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS) != 0 &&
              attributes->alloc != nullptr && attributes->free != nullptr,
          "both callbacks must be set and announced");
  auto parent = std::make_unique<ParentDomain>(ibv_pd{.context = context}, *attributes);
  if ((attributes->comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT) == 0) {
    parent->attributes.pd_context = nullptr;
  }
  ibv_pd* face = &parent->face;
  TheState().parents[face] = std::move(parent);
  return face;
}

// Makes a queue by `create(real domain)`, with its memory asked for through `pd`.
template <typename Create>
auto CreateQueue(ibv_pd* pd, Create&& create) -> decltype(create(pd)) {
  State& state = TheState();
  if (!state.parents.contains(pd)) {
    Require(!state.adapter.parent_domains, "a queue was made outside the parent domain");
    return create(pd);
  }
  ParentDomain& parent = *state.parents[pd];
  const ibv_parent_domain_init_attr& calls = parent.attributes;
  Require(calls.alloc(pd, calls.pd_context, 8192, 4096, kRingResource) == IBV_ALLOCATOR_USE_DEFAULT,
          "a ring does not fit a record");
  void* record = calls.alloc(pd, calls.pd_context, 8, 8, kDoorbellResource);
  if (record == nullptr) return Refuse(EBADF);  // mlx5 leaves errno as it was.
  Require(*static_cast<uint64_t*>(record) == 0, "a record must be zeroed");
  Require(reinterpret_cast<uintptr_t>(record) % 64 == 0, "a record needs its own cache line");
  for (const auto& [queue, other] : state.doorbells) {
    Require(other.record != record, "a live record was handed out again");
  }
  std::memset(record, 0xdb, 8);

  auto* queue = create(calls.pd);
  if (queue == nullptr) {
    const int error = errno;
    calls.free(pd, calls.pd_context, record, kDoorbellResource);
    return Refuse(error);
  }
  state.doorbells[queue] = {&parent, record};
  ++state.adapter.doorbells;
  return queue;
}

void FreeDoorbell(const void* queue) {
  const auto found = TheState().doorbells.extract(queue);
  if (found.empty()) return;
  const auto [parent, record] = found.mapped();
  Require(*static_cast<uint8_t*>(record) == 0xdb, "a live record was overwritten");
  parent->attributes.free(&parent->face, parent->attributes.pd_context, record, kDoorbellResource);
  --TheAdapter().doorbells;
}

ibv_cq_ex* CreateExtendedCq(ibv_context* context, ibv_cq_init_attr_ex* attributes) {
  Require((attributes->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD) != 0, "the domain is not announced");
  Require((attributes->wc_flags & IBV_WC_EX_WITH_IMM) != 0, "immediate data must be asked for");
  return reinterpret_cast<ibv_cq_ex*>(CreateQueue(attributes->parent_domain, [&](ibv_pd*) {
    return ibv_create_cq(context, static_cast<int>(attributes->cqe), attributes->cq_context,
                         attributes->channel, 0);
  }));
}

// ---- Device memory: host memory that the transport is given no pointer to ----

int CopyToDevice(ibv_dm* dm, uint64_t offset, const void* bytes, size_t size) {
  DeviceRegion& region = *TheState().regions.at(dm);
  const bool valid = offset % 4 == 0 && size % 4 == 0 && offset + size <= region.size;
  Require(valid, "device memory takes whole words, in range");
  if (!valid) return EINVAL;
  std::memcpy(region.bytes + offset, bytes, size);
  ++TheAdapter().device_memory_writes;
  return 0;
}

ibv_dm* AllocateDeviceMemory(ibv_context* context, ibv_alloc_dm_attr* attributes) {
  AdapterDouble& adapter = TheAdapter();
  if (attributes->length > adapter.device_memory || attributes->log_align_req > 12) {
    return Refuse(EINVAL);
  }
  adapter.device_memory -= attributes->length;
  ++adapter.device_memory_regions;
  auto region = std::make_unique<DeviceRegion>(
      ibv_dm{.context = context, .memcpy_to_dm = CopyToDevice},
      static_cast<std::byte*>(std::aligned_alloc(4096, attributes->length)), attributes->length);
  ibv_dm* face = &region->face;
  TheState().regions[face] = std::move(region);
  return face;
}

ibv_mr* RegisterDeviceMemory(ibv_pd* pd, ibv_dm* dm, uint64_t offset, size_t size,
                             unsigned access) {
  DeviceRegion& region = *TheState().regions.at(dm);
  Require((access & IBV_ACCESS_ZERO_BASED) != 0, "device memory is registered zero-based");
  Require(offset + size <= region.size, "a registration must lie within its device memory");
  if (TheAdapter().fail_device_memory_registration) return Refuse(ENOMEM);
  return region.mr = __real_ibv_reg_mr_iova2(pd, region.bytes + offset, size, 0, 0);
}

int FreeDeviceMemory(ibv_dm* dm) {
  const auto region = std::move(TheState().regions.extract(dm).mapped());
  Require(region->mr == nullptr, "device memory is deregistered before it is freed");
  TheAdapter().device_memory += region->size;
  --TheAdapter().device_memory_regions;
  std::free(region->bytes);
  return 0;
}

// ---- Limits and faults ----

int QueryDevice(ibv_context* context, const ibv_query_device_ex_input* input,
                ibv_device_attr_ex* attributes, size_t size) {
  const int error = TheState().driver.query_device_ex(context, input, attributes, size);
  attributes->max_dm_size = TheAdapter().device_memory;
  attributes->orig_attr.max_sge_rd = TheAdapter().max_read_sge;
  attributes->orig_attr.max_qp_rd_atom = TheAdapter().max_reads;
  attributes->orig_attr.max_qp_init_rd_atom = TheAdapter().max_reads;
  if (TheAdapter().vendor != 0) attributes->orig_attr.vendor_id = TheAdapter().vendor;
  if (const int limit = TheAdapter().max_sge) {
    attributes->orig_attr.max_sge = attributes->orig_attr.max_srq_sge = limit;
  }
  if (!TheAdapter().shared_queues) {
    attributes->orig_attr.max_srq = attributes->orig_attr.max_srq_wr = 0;
    attributes->orig_attr.max_srq_sge = 0;
  }
  return error;
}

int QueryPort(ibv_context* context, uint8_t port, ibv_port_attr* attributes, size_t size) {
  ++TheAdapter().port_queries;
  return TheState().driver.query_port(context, port, attributes, size);
}

int PostReceives(ibv_srq* srq, ibv_recv_wr* chain, ibv_recv_wr** refused) {
  AdapterDouble& adapter = TheAdapter();
  for (size_t count = 0; chain != nullptr; chain = chain->next, ++count) {
    ibv_recv_wr one = *chain;
    one.next = nullptr;
    size_t size = 0;
    for (const ibv_sge& entry : std::span(one.sg_list, one.num_sge)) size += entry.length;
    const std::pair geometry(one.num_sge, size);
    Require(TheState().geometries.try_emplace(srq, geometry).first->second == geometry,
            "all receives of a queue are alike");
    const bool refuse = count == adapter.longest_receive_chain;
    adapter.refused_receive_chains += refuse ? 1 : 0;
    if (refuse || TheState().driver.context.ops.post_srq_recv(srq, &one, refused) != 0) {
      *refused = chain;
      return ENOMEM;
    }
    ++TheState().posted[srq];
    ++adapter.posted_receives;
  }
  return 0;
}

int PostSends(ibv_qp* qp, ibv_send_wr* chain, ibv_send_wr** refused) {
  AdapterDouble& adapter = TheAdapter();
  if (adapter.hide_send_failure) {
    *refused = chain;
    return 0;
  }
  ++adapter.send_chains;
  for (ibv_send_wr *send = chain, *previous = nullptr; adapter.inline_by_entries && send != nullptr;
       previous = std::exchange(send, send->next)) {
    if ((send->send_flags & IBV_SEND_INLINE) == 0 ||
        send->sg_list->length <= 16 * TheState().queue_pairs.at(qp->qp_num).entries) {
      continue;
    }
    // What comes before it is posted.
    if (previous != nullptr) {
      previous->next = nullptr;
      Require(PostSends(qp, chain, refused) == 0, "soft-RoCE takes the start of the chain");
      previous->next = send;
    }
    ++adapter.refused_inline_sends;
    *refused = send;
    return EINVAL;
  }
  for (ibv_send_wr* send = chain; send != nullptr; send = send->next) {
    send->imm_data |= htobe32(adapter.immediate_bits);
    adapter.inline_sends += (send->send_flags & IBV_SEND_INLINE) != 0 ? 1 : 0;
    const bool piece = send->opcode == IBV_WR_RDMA_READ || send->opcode == IBV_WR_RDMA_WRITE;
    if (piece) {
      ++adapter.pieces;
      TheState().pieces.emplace(qp->qp_num, send->wr_id);
    }
    for (const ibv_sge& entry : std::span(send->sg_list, send->num_sge)) {
      Require(entry.length != 0, "to mlx5, a length of 0 means 2 GiB");
      adapter.last_send_entry = entry.addr;
      adapter.piece_bytes += piece ? entry.length : 0;
    }
  }
  adapter.pieces_in_flight = TheState().pieces.size();
  return TheState().driver.context.ops.post_send(qp, chain, refused);
}

// False if the transport is not to see it now.
bool Pass(const ibv_cq* cq, ibv_wc& completion) {
  State& state = TheState();
  AdapterDouble& adapter = state.adapter;
  state.pieces.erase({completion.qp_num, completion.wr_id});
  const auto found = state.queue_pairs.find(completion.qp_num);
  if (found == state.queue_pairs.end()) return !adapter.erases_completions;
  QueuePair& pair = found->second;
  if (WorkOf(completion.wr_id) != Work::kReceive) return true;

  ibv_srq* srq = pair.qp->srq;
  if (srq != nullptr) {
    --state.posted[srq];
    --adapter.posted_receives;
  }
  if (pair.loopback && adapter.erases_completions) {
    state.late.emplace(cq, completion);
    return false;
  }
  if (std::exchange(adapter.cut_next_frame, false)) {
    ibv_qp_attr attributes{.qp_state = IBV_QPS_ERR};
    __real_ibv_modify_qp(pair.qp, &attributes, IBV_QP_STATE);
    Raise(pair.qp, IBV_EVENT_QP_FATAL);
    OnFailed(pair);
    completion.status = IBV_WC_WR_FLUSH_ERR;
  }
  return completion.status != IBV_WC_WR_FLUSH_ERR || srq == nullptr ||
         !adapter.drops_flushed_receives;
}

int Poll(ibv_cq* cq, int limit, ibv_wc* completions) {
  State& state = TheState();
  int count = 0;
  for (auto late = state.late.lower_bound(cq);
       count < limit && late != state.late.end() && late->first == cq;
       late = state.late.erase(late)) {
    completions[count++] = late->second;
  }
  // A short answer must mean that the queue is empty.
  while (count < limit) {
    const int wanted = limit - count;
    const int more = state.driver.context.ops.poll_cq(cq, wanted, completions + count);
    if (more < 0) return more;
    for (ibv_wc& one : std::span(completions + count, more)) {
      if (Pass(cq, one)) completions[count++] = one;
    }
    if (more < wanted) break;
  }
  state.adapter.pieces_in_flight = state.pieces.size();
  return count;
}

}  // namespace

AdapterDouble& TheAdapter() { return TheState().adapter; }

AdapterDouble AdapterDouble::Mlx5() {
  return {.parent_domains = true,
          .device_memory = 128 * core::kKiB,
          .vendor = 0x2c9,
          .options = 0x20000001,
          .raises_last_receive = true,
          .erases_completions = true};
}

AdapterDouble AdapterDouble::Hns() {
  return {.vendor = 0x19e5,
          .inline_by_entries = true,
          .raises_last_receive = true,
          .erases_completions = true};
}

AdapterDouble AdapterDouble::BnxtRe() {
  return {.max_sge = 6,
          .max_inline = 96,
          .vendor = 0x14e4,
          .crashes_with_shared_queue = true,
          .drops_flushed_receives = true,
          .ignores_access_flags = true};
}

AdapterDouble AdapterDouble::Irdma() {
  return {.max_sge = 13,
          .max_inline = 101,
          .vendor = 0x8086,
          .shared_queues = false,
          .ignores_access_flags = true};
}

void RaiseEvent(ibv_event_type type) { Raise(TheState().newest, type); }

extern "C" {

ibv_device** __wrap_ibv_get_device_list(int* count) {
  if (TheAdapter().absent) return Refuse(ENOSYS);
  ibv_device** list = __real_ibv_get_device_list(count);
  for (ibv_device* device : std::span(list, *count)) {
    device->transport_type = TheAdapter().iwarp ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
  }
  return list;
}

ibv_context* __wrap_ibv_open_device(ibv_device* device) {
  if (std::exchange(TheAdapter().fail_next_open, false)) return Refuse(EIO);
  ibv_context* context = __real_ibv_open_device(device);
  if (context == nullptr) return nullptr;
  ++TheAdapter().opens;
  TheState().events[context] = {eventfd(0, EFD_SEMAPHORE | EFD_NONBLOCK | EFD_CLOEXEC)};
  verbs_context& operations = *verbs_get_ctx(context);
  TheState().driver = operations;
  operations.query_device_ex = QueryDevice;
  operations.query_port = QueryPort;
  context->ops.post_srq_recv = PostReceives;
  context->ops.post_send = PostSends;
  context->ops.poll_cq = Poll;
  if (TheAdapter().parent_domains) {
    operations.alloc_parent_domain = AllocateParent;
    operations.create_cq_ex = CreateExtendedCq;
  }
  if (TheAdapter().device_memory != 0) {
    operations.alloc_dm = AllocateDeviceMemory;
    operations.reg_dm_mr = RegisterDeviceMemory;
    operations.free_dm = FreeDeviceMemory;
  }
  return context;
}

int __wrap_ibv_close_device(ibv_context* context) {
  close(TheState().events.extract(context).mapped().bell);
  return __real_ibv_close_device(context);
}

int __wrap_epoll_ctl(int set, int operation, int fd, epoll_event* event) noexcept {
  for (const auto& [context, events] : TheState().events) {
    if (context->async_fd == fd) __real_epoll_ctl(set, operation, events.bell, event);
  }
  return __real_epoll_ctl(set, operation, fd, event);
}

int __wrap_ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  Events& events = TheState().events.at(context);
  eventfd_t one = 0;
  TheState().event_is_ours = eventfd_read(events.bell, &one) == 0;
  if (!TheState().event_is_ours) return __real_ibv_get_async_event(context, event);
  *event = events.raised.front();
  events.raised.pop_front();
  return 0;
}

void __wrap_ibv_ack_async_event(ibv_async_event* event) {
  if (!TheState().event_is_ours) __real_ibv_ack_async_event(event);
}

ibv_fork_status __wrap_ibv_is_fork_initialized() {
  return TheAdapter().fork_is_unsafe ? IBV_FORK_DISABLED : __real_ibv_is_fork_initialized();
}

int __wrap_ibv_query_ece(ibv_qp* qp, ibv_ece* options) {
  if (TheAdapter().options == 0) return EOPNOTSUPP;
  *options = {.vendor_id = TheAdapter().vendor,
              .options = TheState().queue_pairs.at(qp->qp_num).options};
  return 0;
}

int __wrap_ibv_set_ece(ibv_qp* qp, ibv_ece* options) {
  if (TheAdapter().options == 0) return EOPNOTSUPP;
  Require(qp->state == IBV_QPS_RESET, "options are set before the queue pair is connected");
  TheState().queue_pairs.at(qp->qp_num).wanted_options = options->options;
  return 0;
}

int __wrap_ibv_dealloc_pd(ibv_pd* pd) {
  State& state = TheState();
  for (const auto& [queue, doorbell] : state.doorbells) {
    Require(&doorbell.parent->face != pd, "a parent domain must outlive its queues");
  }
  for (const auto& [face, parent] : state.parents) {
    Require(parent->attributes.pd != pd, "a domain must outlive its parent domain");
  }
  if (state.parents.erase(pd) != 0) return 0;
  const int error = __real_ibv_dealloc_pd(pd);
  Require(error == 0, "a domain must outlive its queues and registrations");
  return error;
}

ibv_mr* __wrap_ibv_reg_mr_iova2(ibv_pd* pd, void* data, size_t size, uint64_t address,
                                unsigned access) {
  ++TheAdapter().registrations;
  AwaitFirmware();
  const bool remote = (access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)) != 0;
  TheAdapter().strictly_ordered += (access & IBV_ACCESS_RELAXED_ORDERING) == 0 ? 1 : 0;
  Require(!remote || address != reinterpret_cast<uintptr_t>(data),
          "no peer may reach the pools, or learn an address");
  if (TheAdapter().fail_registration) return Refuse(ENOMEM);
  if (reinterpret_cast<uintptr_t>(TheAdapter().unpinnable) - reinterpret_cast<uintptr_t>(data) <
      size) {
    return Refuse(EFAULT);
  }
  return __real_ibv_reg_mr_iova2(pd, data, size, address, access);
}

int __wrap_ibv_dereg_mr(ibv_mr* mr) {
  if (TheAdapter().fail_deregistration) return EBUSY;
  for (const auto& [face, region] : TheState().regions) {
    if (region->mr == mr) region->mr = nullptr;
  }
  return __real_ibv_dereg_mr(mr);
}

ibv_qp* __wrap_ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* attributes) {
  AdapterDouble& adapter = TheAdapter();
  AwaitFirmware();
  const ibv_qp_cap asked = attributes->cap;
  if (asked.max_inline_data > adapter.max_inline ||
      (adapter.max_sge != 0 &&
       std::cmp_greater(std::max(asked.max_send_sge, asked.max_recv_sge), adapter.max_sge))) {
    ++adapter.refused_queue_pairs;
    return Refuse(EINVAL);
  }
  if (adapter.inline_by_entries) attributes->cap.max_inline_data = 256;
  ibv_qp* qp =
      CreateQueue(pd, [&](ibv_pd* real) { return __real_ibv_create_qp(real, attributes); });
  if (qp == nullptr) return nullptr;
  attributes->cap.max_inline_data = std::min(attributes->cap.max_inline_data, adapter.max_inline);
  TheState().queue_pairs[qp->qp_num] = {qp, asked.max_send_sge, adapter.options};
  ++adapter.queue_pairs;
  return TheState().newest = qp;
}

int __wrap_ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attributes, int fields) {
  QueuePair& pair = TheState().queue_pairs.at(qp->qp_num);
  ibv_qp_attr changed = *attributes;
  if (TheAdapter().ignores_access_flags) {
    changed.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  }
  if ((fields & IBV_QP_STATE) != 0 && changed.qp_state == IBV_QPS_INIT) {
    TheAdapter().agreed_options.push_back(pair.options &= pair.wanted_options);
  }
  if ((fields & IBV_QP_DEST_QPN) != 0) pair.loopback = changed.dest_qp_num == qp->qp_num;
  if ((fields & IBV_QP_STATE) != 0 && changed.qp_state == IBV_QPS_ERR) {
    Require(qp->state != IBV_QPS_RESET, "no step leads from the reset state to the error state");
    OnFailed(pair);
  }
  return __real_ibv_modify_qp(qp, &changed, fields);
}

int __wrap_ibv_destroy_qp(ibv_qp* qp) {
  State& state = TheState();
  AwaitFirmware();
  DropEvents(qp);
  std::erase_if(state.late, [&](const auto& late) { return late.second.qp_num == qp->qp_num; });
  state.queue_pairs.erase(qp->qp_num);
  --state.adapter.queue_pairs;
  if (!state.adapter.removed) {
    FreeDoorbell(qp);
    return __real_ibv_destroy_qp(qp);
  }
  state.adapter.doorbells -= state.doorbells.erase(qp);
  __real_ibv_destroy_qp(qp);
  return EIO;
}

ibv_srq* __wrap_ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* attributes) {
  if (!TheAdapter().shared_queues) return Refuse(EOPNOTSUPP);
  TheAdapter().srq_entries = static_cast<int>(attributes->attr.max_sge);
  ibv_srq* srq =
      CreateQueue(pd, [&](ibv_pd* real) { return __real_ibv_create_srq(real, attributes); });
  TheAdapter().shared_queue_count += srq != nullptr ? 1 : 0;
  return srq;
}

int __wrap_ibv_destroy_srq(ibv_srq* srq) {
  FreeDoorbell(srq);
  TheState().geometries.erase(srq);
  TheAdapter().posted_receives -= TheState().posted[srq];
  TheState().posted.erase(srq);
  --TheAdapter().shared_queue_count;
  const int error = __real_ibv_destroy_srq(srq);
  Require(error == 0, "a shared receive queue must outlive its queue pairs");
  return error;
}

int __wrap_ibv_destroy_cq(ibv_cq* cq) {
  FreeDoorbell(cq);
  const int error = __real_ibv_destroy_cq(cq);
  Require(error == 0, "a completion queue must outlive its queue pairs");
  return error;
}

int __wrap_rdma_connect(rdma_cm_id* id, rdma_conn_param* parameters) {
  std::array<uint32_t, 14> words{};
  Require(parameters->private_data_len <= sizeof words, "a request carries at most 56 bytes");
  std::memcpy(words.data(), parameters->private_data, parameters->private_data_len);
  ++TheAdapter().requests;
  if (TheAdapter().corrupt_greeting) words[1] = 99;
  if (TheAdapter().first_release) words[2] = 0;
  rdma_conn_param changed = *parameters;
  changed.private_data = words.data();
  return __real_rdma_connect(id, &changed);
}

int __wrap_rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
  const int result = __real_rdma_get_cm_event(channel, event);
  if (result == 0 && (*event)->event == RDMA_CM_EVENT_DISCONNECTED &&
      std::exchange(TheAdapter().report_removal, false)) {
    (*event)->event = RDMA_CM_EVENT_DEVICE_REMOVAL;
  }
  if (result == 0 && (*event)->event == RDMA_CM_EVENT_CONNECT_REQUEST &&
      std::exchange(TheAdapter().report_removal_to_listener, false)) {
    // librdmacm counts the event against the listener either way.
    rdma_destroy_id(std::exchange((*event)->id, (*event)->listen_id));
    (*event)->event = RDMA_CM_EVENT_DEVICE_REMOVAL;
  }
  if (result != 0 || (*event)->event != RDMA_CM_EVENT_CONNECT_REQUEST) return result;
  if (std::exchange(TheAdapter().fail_over_bond, false)) {
    TheState().deaf_listener = (*event)->listen_id;
    rdma_destroy_id(std::exchange((*event)->id, (*event)->listen_id));
    (*event)->event = RDMA_CM_EVENT_ADDR_CHANGE;
  } else if ((*event)->listen_id == TheState().deaf_listener) {
    rdma_cm_id* id = (*event)->id;
    rdma_ack_cm_event(*event);
    rdma_destroy_id(id);
    return __wrap_rdma_get_cm_event(channel, event);
  }
  return result;
}

int __wrap_rdma_destroy_id(rdma_cm_id* id) {
  if (id == TheState().deaf_listener) TheState().deaf_listener = nullptr;
  return __real_rdma_destroy_id(id);
}

}  // extern "C"

}  // namespace neap::transports::verbs
