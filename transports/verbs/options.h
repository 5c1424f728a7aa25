#ifndef NEAP_TRANSPORTS_VERBS_OPTIONS_H_
#define NEAP_TRANSPORTS_VERBS_OPTIONS_H_

#include <cstdint>

#include "core/base/base.h"

namespace neap::transports {

// What the verbs transport takes from a profile. Each comment starts with the profile's key.
struct VerbsOptions {
  uint32_t min_receives = 16;     // verbs.min_receives: always posted, per device; 4 to 4096
  uint32_t max_receives = 256;    // verbs.max_receives: under load; from min_receives to 16384
  uint32_t sends_in_flight = 32;  // verbs.sends_in_flight: per link; 4 to 128
  core::Duration ack_timeout = 100 * core::kMillisecond;  // verbs.ack_timeout: 1 ms to 10 s
  uint32_t traffic_class = 0;  // verbs.traffic_class: the IP header's byte, on RoCE; 0 to 255

  bool operator==(const VerbsOptions&) const = default;
};

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_VERBS_OPTIONS_H_
