#ifndef NEAP_TRANSPORTS_SHM_SHM_TRANSPORT_H_
#define NEAP_TRANSPORTS_SHM_SHM_TRANSPORT_H_

#include <memory>

#include "core/base/logger.h"
#include "core/link/link.h"
#include "core/link/link_memory.h"
#include "transports/event_loop.h"
#include "transports/shm/options.h"

namespace neap::transports {

// Links through shared memory, to nodes on this host. It fails with NEAP_NO_DEVICE if the machine's
// pages are too large. `memory`, `loop` and `logger` must outlive it. Owner thread only.
absl::StatusOr<std::unique_ptr<core::Transport>> NewShmTransport(ShmOptions options,
                                                                 core::LinkMemory memory,
                                                                 EventLoop& loop,
                                                                 core::Logger& logger);

// Whether the host allows what a dial needs beyond what listening does. Any thread.
absl::Status CheckShmDial(const ShmOptions& options);

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_SHM_SHM_TRANSPORT_H_
