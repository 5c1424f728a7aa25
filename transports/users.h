// What user ids and capabilities mean, in a process that may be in a user namespace. Any thread.
#ifndef NEAP_TRANSPORTS_USERS_H_
#define NEAP_TRANSPORTS_USERS_H_

#include <sys/types.h>

namespace neap::transports {

// Only there is every user mapped, and does a capability lift a resource limit. False also if /proc
// cannot tell.
bool InFirstUserNamespace();

// Whether the kernel reports this id for one user alone. It also reports its overflow id, usually
// 65534, for every user that this process's namespace does not map.
bool NamesOneUser(uid_t user);

// Whether this is certainly the process's effective user, or root.
bool IsOwnUserOrRoot(uid_t user);

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_USERS_H_
