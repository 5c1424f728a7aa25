// Links over InfiniBand and RoCE. docs/rdma.md describes how they work.
#ifndef NEAP_TRANSPORTS_VERBS_VERBS_TRANSPORT_H_
#define NEAP_TRANSPORTS_VERBS_VERBS_TRANSPORT_H_

#include <memory>

#include "core/base/logger.h"
#include "core/base/status.h"
#include "core/link/link.h"
#include "core/link/link_memory.h"
#include "transports/event_loop.h"
#include "transports/verbs/options.h"

namespace neap::transports {

// How the texts of NEAP_NO_DEVICE end.
inline constexpr const char* kOrAddTcp = ", or use tcp";

// Fails with NEAP_NO_DEVICE, and logs nothing, if the machine has no usable device. A device is
// opened, and memory pinned, only when a listener or a link needs it; Listen() and Dial() may then
// fail with NEAP_LOCKED_MEMORY. They fail with NEAP_NO_DEVICE for an address that no usable device
// serves, which includes loopback.
//
// Ownership: the references must outlive the transport. A node has at most one.
absl::StatusOr<std::unique_ptr<core::Transport>> NewVerbsTransport(
    core::LinkMemory memory, EventLoop& loop, core::Logger& logger,
    const VerbsOptions& options = {});

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_VERBS_VERBS_TRANSPORT_H_
