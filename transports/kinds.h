// The transports and their pools, by number and by name. Both show in the metrics, and a
// transport's number is on the wire, so none may change.
#ifndef NEAP_TRANSPORTS_KINDS_H_
#define NEAP_TRANSPORTS_KINDS_H_

#include "core/base/kinds.h"

namespace neap::transports {

inline constexpr core::TransportKind kShm{0};
inline constexpr core::TransportKind kVerbs{1};
inline constexpr core::TransportKind kTcp{2};
inline constexpr core::TransportKind kSim{3};  // Only in tests.

constexpr const char* NameOf(core::TransportKind kind) {
  return core::ByEnum<core::TransportKind, const char*>{{"shm", "verbs", "tcp", "sim"}}[kind];
}

// Registered pages: the shared receive queue, and sends in flight.
inline constexpr core::PoolKind kVerbsPool{4};
// Rings shared with peers on this host.
inline constexpr core::PoolKind kShmPool{5};

inline constexpr core::PoolNames kPoolNames{
    {"pages", "chunks", "records", "state", "verbs", "shm"}};

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_KINDS_H_
