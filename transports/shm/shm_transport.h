#ifndef NEAP_TRANSPORTS_SHM_SHM_TRANSPORT_H_
#define NEAP_TRANSPORTS_SHM_SHM_TRANSPORT_H_

#include <memory>

#include "core/base/logger.h"
#include "core/link/link.h"
#include "core/link/link_memory.h"
#include "transports/event_loop.h"
#include "transports/shm/options.h"

namespace neap::transports {

// Links through shared memory, to nodes on this host. `memory`, `loop` and `logger` must outlive
// it. Owner thread only.
std::unique_ptr<core::Transport> NewShmTransport(ShmOptions options, core::LinkMemory memory,
                                                 EventLoop& loop, core::Logger& logger);

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_SHM_SHM_TRANSPORT_H_
