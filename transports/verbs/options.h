#ifndef NEAP_TRANSPORTS_VERBS_OPTIONS_H_
#define NEAP_TRANSPORTS_VERBS_OPTIONS_H_

#include <cstdint>

#include "core/base/base.h"

namespace neap::transports {

enum class ReceiveMode : uint8_t { kAuto, kShared, kPerLink };

// What the verbs transport takes from a profile. Each comment starts with the profile's key.
struct VerbsOptions {
  uint32_t min_receives = 16;     // verbs.min_receives: always posted, per device; 4 to 4096
  uint32_t max_receives = 256;    // verbs.max_receives: under load; from min_receives to 16384
  uint32_t sends_in_flight = 32;  // verbs.sends_in_flight: per link; 4 to 128
  core::Duration ack_timeout = 100 * core::kMillisecond;  // verbs.ack_timeout: 1 ms to 10 s
  uint32_t traffic_class = 0;  // verbs.traffic_class: the IP header's byte, on RoCE; 0 to 255
  ReceiveMode receive_mode = ReceiveMode::kAuto;  // verbs.receive_queue
  size_t min_loan = 256 * core::kKiB;  // verbs.register_from: below this, copying costs less
  // No key. On an adapter, each registration and each step in making or ending a queue pair waits
  // for firmware. A pass starts no more of one kind once they have taken this long.
  core::Duration command_time = 3 * core::kMillisecond;

  bool operator==(const VerbsOptions&) const = default;
};

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_VERBS_OPTIONS_H_
