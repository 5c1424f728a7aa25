#ifndef NEAP_TRANSPORTS_TCP_TCP_TRANSPORT_H_
#define NEAP_TRANSPORTS_TCP_TCP_TRANSPORT_H_

#include <memory>

#include "core/base/logger.h"
#include "core/link/link.h"
#include "core/link/link_memory.h"
#include "transports/event_loop.h"

namespace neap::transports {

// Links over non-blocking TCP sockets. The arguments must outlive it. Owner thread only.
absl::StatusOr<std::unique_ptr<core::Transport>> NewTcpTransport(core::LinkMemory memory,
                                                                 EventLoop& loop,
                                                                 core::Logger& logger);

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_TCP_TCP_TRANSPORT_H_
