// Loads libibverbs and librdmacm when they are first wanted, so that a machine without them can use
// the other transports. libraries.cc defines their functions, each of which passes its call on.
// Any thread.
#ifndef NEAP_TRANSPORTS_VERBS_LIBRARIES_H_
#define NEAP_TRANSPORTS_VERBS_LIBRARIES_H_

#include <string>

#include "core/base/status.h"

namespace neap::transports::verbs {

// No function of either library may be called until this has succeeded. They then stay for good.
// It fails with NEAP_NO_DEVICE.
absl::Status LoadLibraries();

// The real name of libibverbs' file, which ends in the release of rdma-core.
std::string LibraryFile();

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_LIBRARIES_H_
