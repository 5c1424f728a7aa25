// For tests: makes soft-RoCE pass for an adapter of another family, with the habits that its driver
// and provider have, and makes its calls fail on request. The linker routes the transport's calls
// here, and the traffic still goes through the real driver. What breaks a documented contract, or
// would crash that family's provider, is listed in `breaches`.
#ifndef NEAP_TRANSPORTS_VERBS_ADAPTER_DOUBLE_H_
#define NEAP_TRANSPORTS_VERBS_ADAPTER_DOUBLE_H_

#include <infiniband/verbs.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace neap::transports::verbs {

// mlx5's codes.
inline constexpr uint64_t kRingResource = uint64_t{1} << 32 | 1;
inline constexpr uint64_t kDoorbellResource = uint64_t{1} << 32 | 3;

struct AdapterDouble {
  // The personalities, after rdma-core 44 and Linux 6.1.
  static AdapterDouble Mlx5();
  static AdapterDouble Hns();
  static AdapterDouble BnxtRe();
  static AdapterDouble Irdma();

  // What devices that are opened from now on are like.
  bool absent = false;
  bool iwarp = false;
  bool parent_domains = false;
  size_t device_memory = 0;  // What is left of it.
  int max_sge = 0;           // For sends and receives, if not 0.
  int max_read_sge = 32;
  int max_reads = 128;  // At once, either way.
  uint32_t max_inline = 512;
  uint32_t vendor = 0;  // Soft-RoCE's, if 0.
  bool shared_queues = true;
  uint32_t options = 0;  // Those that it can agree on through rdma_cm.

  // Habits.
  bool inline_by_entries = false;  // Promises 256 bytes, but posts only 16 for each gather entry.
  bool raises_last_receive = false;
  bool erases_completions = false;  // With their queue pair. A loopback's receives come late.
  bool crashes_with_shared_queue = false;  // Once a queue pair on it has failed.
  bool drops_flushed_receives = false;     // Those of a shared queue.
  bool ignores_access_flags = false;
  bool fork_is_unsafe = false;
  std::chrono::milliseconds command_time{};  // For each registration, and queue pair made or ended.

  // Faults.
  bool fail_next_open = false;
  bool fail_registration = false;
  const void* unpinnable = nullptr;  // A registration that covers it fails with EFAULT.
  bool fail_deregistration = false;
  bool fail_device_memory_registration = false;
  size_t longest_receive_chain = SIZE_MAX;  // The rest of a longer one is refused.
  bool hide_send_failure = false;           // Refuses the chain, but returns 0.
  bool corrupt_greeting = false;
  uint32_t immediate_bits = 0;              // Set in the immediate data of every SEND.
  bool report_removal = false;              // In place of the next disconnection.
  bool report_removal_to_listener = false;  // In place of the next request.
  bool fail_over_bond = false;  // At the next request, whose listener hears no more of them.
  bool cut_next_frame = false;  // Its queue pair fails while it arrives.
  bool first_release = false;   // Dials with its greeting.
  bool removed = false;         // Destroying a queue pair then fails, and keeps its doorbell.

  // What was seen.
  size_t doorbells = 0;  // Live, from the parent domain's allocator.
  size_t device_memory_regions = 0;
  size_t device_memory_writes = 0;
  size_t registrations = 0;  // Attempts.
  size_t refused_receive_chains = 0;
  size_t send_chains = 0;
  size_t inline_sends = 0;
  size_t pieces = 0;  // RDMA READs and WRITEs.
  size_t piece_bytes = 0;
  size_t pieces_in_flight = 0;   // Their completions have not been polled.
  uint64_t last_send_entry = 0;  // The address of the last piece of the last SEND.
  int srq_entries = 0;           // As asked for.
  size_t opens = 0;
  size_t requests = 0;  // For a connection.
  size_t port_queries = 0;
  size_t queue_pairs = 0;         // Live.
  size_t shared_queue_count = 0;  // Live.
  size_t refused_queue_pairs = 0;
  size_t refused_inline_sends = 0;
  size_t posted_receives = 0;   // On shared queues, and neither completed, dropped nor erased.
  size_t strictly_ordered = 0;  // Registrations without relaxed ordering.
  std::vector<uint32_t> agreed_options;  // As set on each queue pair.
  std::vector<std::string> breaches;
};

AdapterDouble& TheAdapter();

// Raises an asynchronous event on the queue pair that was made last, or on its device.
void RaiseEvent(ibv_event_type type);

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_ADAPTER_DOUBLE_H_
