// For tests: makes soft-RoCE pass for an adapter with parent domains and device memory, and makes
// its calls fail on request. The linker routes the transport's calls here, and the traffic still
// goes through the real driver. What breaks a documented contract is listed in `breaches`.
#ifndef NEAP_TRANSPORTS_VERBS_ADAPTER_DOUBLE_H_
#define NEAP_TRANSPORTS_VERBS_ADAPTER_DOUBLE_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace neap::transports::verbs {

// mlx5's codes.
inline constexpr uint64_t kRingResource = uint64_t{1} << 32 | 1;
inline constexpr uint64_t kDoorbellResource = uint64_t{1} << 32 | 3;

struct Adapter {
  // What devices that are opened from now on are like.
  bool absent = false;
  bool iwarp = false;
  bool parent_domains = false;
  size_t device_memory = 0;  // What is left of it.
  int max_sge = 0;           // For sends and receives, if not 0.
  int max_read_sge = 32;
  int max_reads = 128;  // At once, either way.
  uint32_t max_inline = 512;

  // Faults.
  bool fail_registration = false;
  bool fail_deregistration = false;
  bool fail_device_memory_registration = false;
  size_t longest_receive_chain = SIZE_MAX;  // The rest of a longer one is refused.
  bool hide_send_failure = false;           // Refuses the chain, but returns 0.
  bool corrupt_greeting = false;
  uint32_t immediate_bits = 0;              // Set in the immediate data of every SEND.
  bool report_removal = false;              // In place of the next disconnection.
  bool report_removal_to_listener = false;  // In place of the next request.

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
  std::vector<std::string> breaches;
};

Adapter& TheAdapter();

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_ADAPTER_DOUBLE_H_
