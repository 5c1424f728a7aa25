#ifndef NEAP_TRANSPORTS_TCP_LOCAL_USER_H_
#define NEAP_TRANSPORTS_TCP_LOCAL_USER_H_

#include <sys/types.h>

#include <optional>

namespace neap::transports {

// Who owns the other end of a connected TCP socket, if that is in this network namespace. It asks
// the kernel, and does not block. Any thread.
std::optional<uid_t> LocalUserAt(int socket);

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_TCP_LOCAL_USER_H_
