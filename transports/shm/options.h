#ifndef NEAP_TRANSPORTS_SHM_OPTIONS_H_
#define NEAP_TRANSPORTS_SHM_OPTIONS_H_

#include <sys/types.h>

#include <cstddef>
#include <vector>

#include "core/base/base.h"

namespace neap::transports {

// The profile's `shm` keys.
struct ShmOptions {
  size_t ring_size = core::kMiB;  // 128 KiB to 16 MiB.
  std::vector<uid_t> allowed_users;

  bool operator==(const ShmOptions&) const = default;
};

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_SHM_OPTIONS_H_
