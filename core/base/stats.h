// What a node counts. The owner thread writes; any thread may read.
#ifndef NEAP_CORE_BASE_STATS_H_
#define NEAP_CORE_BASE_STATS_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "core/base/kinds.h"

namespace neap::core {

// With a single writer, an update needs no locked instruction.
class Counter {
 public:
  [[gnu::always_inline]] void Add(uint64_t amount = 1) { Set(get() + amount); }
  void Subtract(uint64_t amount = 1) { Set(get() - amount); }
  void Set(uint64_t value) { value_.store(value, std::memory_order_relaxed); }
  uint64_t get() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<uint64_t> value_ = 0;
};

// What a pool counts by itself.
struct PoolCounters {
  Counter grown_bytes;
  Counter regrown_bytes;  // The part that was grown soon after a shrink, which was thus a mistake.
  Counter grow_failures;
  Counter shrink_runs;  // Only those that released something.
  Counter shrink_released_bytes;
  Counter shrink_nanos;
  Counter fast_attaches;
  Counter slow_attaches;
  Counter forced_attaches;
  Counter alignment_fallbacks;
};

// With the gauges, which the core works out from each pool's footprint.
struct PoolStats : PoolCounters {
  // These four add up to what the pool really holds.
  Counter in_use_bytes;
  Counter cached_bytes;  // Free, and returned to the system if it stays so.
  Counter posted_bytes;  // Waiting for data in a receive ring.
  Counter hot_bytes;     // Freed, but a device may still touch them.

  Counter stranded_bytes;  // The cached bytes in regions that something else keeps alive.
  Counter padding_bytes;   // The bytes in use that are lost to alignment.
};

struct TransportStats {
  Counter sent_bytes;  // Whole frames, headers included.
  Counter received_bytes;
  Counter writes;  // System calls, doorbells or posted work requests.
  Counter reads;   // System calls or completions.
};

struct LatencyStats {
  // In nanoseconds: from a round trip in shared memory to one that waits for a new link.
  static constexpr auto kBounds = std::to_array<int64_t>(
      {2'500,         5'000,         10'000,        25'000,      50'000,      100'000,
       250'000,       500'000,       1'000'000,     2'500'000,   5'000'000,   10'000'000,
       25'000'000,    50'000'000,    100'000'000,   250'000'000, 500'000'000, 1'000'000'000,
       2'500'000'000, 5'000'000'000, 10'000'000'000});

  void Observe(int64_t nanos) {
    size_t index = 0;
    while (index < kBounds.size() && nanos > kBounds[index]) ++index;
    buckets[index].Add();
    sum_nanos.Add(nanos);
  }

  std::array<Counter, kBounds.size() + 1> buckets;  // Not cumulative. The last has no bound.
  Counter sum_nanos;
};

enum class PortState : uint8_t { kOpen, kFull, kPaused, kDraining };
inline constexpr std::array kPortStateNames = {"open", "full", "paused", "draining"};

// One of the ports that hold the most. A reader may catch it in the middle of a change, and so see
// one port in two places.
struct PortStats {
  Counter number;  // 0 if the place is unused.
  Counter held_bytes;
  Counter limit_bytes;
  Counter state;  // A PortState.
};

// What transports count too.
struct LinkStats {
  Counter protocol_errors;
  Counter descriptor_shortages;
  Counter links_dropped_for_memory;
  ByEnum<TransportKind, TransportStats> transports;
};

struct Stats : LinkStats {
  Counter budget_bytes;
  Counter memory_bytes;
  Counter peak_bytes;
  Counter registered_bytes;
  Counter pressure_releases;
  ByEnum<PoolKind, PoolStats> pools;

  Counter peers;
  Counter reconnects;
  Counter failovers;
  Counter failbacks;
  // The links that connections use now.
  Counter& links(Protection protection) {
    if (protection == Protection::kEncrypted) return encrypted_links;
    return protection == Protection::kLocal ? local_links : clear_links;
  }
  Counter clear_links;
  Counter local_links;
  Counter encrypted_links;
  Counter unencrypted_links;   // All that they have ever used, in shared memory too.
  Counter certificate_expiry;  // In nanoseconds since 1970, or 0 without certificates.
  Counter reload_refused;      // 1 if the latest reload was.

  // Handshakes that failed. The first is counted at both ends, the others where they were accepted.
  Counter key_failures;
  Counter handshakes_incompatible;
  Counter handshakes_unknown;  // For a connection that this node does not have.
  Counter handshakes_superseded;
  Counter handshakes_while_closing;
  Counter handshakes_without_memory;
  Counter handshakes_misdirected;  // For a connection that another node of its group has.
  Counter handshakes_timed_out;
  Counter handshakes_displaced;  // By newer ones, when there were too many.

  Counter messages_sent;
  Counter messages_acknowledged;
  Counter messages_failed;
  Counter messages_unknown;
  Counter messages_resent;
  Counter messages_received;
  LatencyStats ack_latency;

  Counter rejected_no_such_port;
  Counter rejected_too_large;
  Counter rejected_draining;
  Counter rejected_not_allowed;

  Counter blocked_by_flow;
  Counter blocked_by_peer;
  Counter blocked_by_budget;
  Counter blocked_by_transfers;  // Too many are open.
  Counter pauses;
  Counter refusals;
  // Since when the oldest of each has waited, in nanoseconds on the node's clock, or 0 for none. A
  // reader works out the age, so it grows even if the node is no longer polled.
  Counter blocked_send_since;
  Counter held_flow_since;
  std::array<PortStats, 16> ports;

  Counter exposures;
  Counter cookies_refused;
  // Of this node's reads and writes that have moved all their bytes.
  Counter transferred_direct_bytes;
  Counter transferred_framed_bytes;

  Counter calls_open;
  Counter calls_replied;
  Counter calls_with_errors;
  Counter calls_failed;
  Counter calls_unknown;
  Counter call_retries;
  Counter late_replies;
  LatencyStats call_time;
  Counter requests_open;
  Counter requests_answered;
  Counter requests_unanswered;
  Counter requests_abandoned;
};

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_STATS_H_
