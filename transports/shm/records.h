// Where a link's doorbells and other records lie in its file. Any thread.
#ifndef NEAP_TRANSPORTS_SHM_RECORDS_H_
#define NEAP_TRANSPORTS_SHM_RECORDS_H_

#include <cstddef>

#include "core/memory/pools.h"
#include "transports/shm/layout.h"

namespace neap::transports::shm {

// What a dialler offers. Each link's records have to be in its own file, which starts empty, so the
// records plugin places them once for all links. The application's allocator cannot serve there.
absl::StatusOr<Setup> MakeOffer(size_t ring_size, const core::PoolFactory& factory,
                                const core::Clock& clock);

// Whether each record has a cache line of its own in the record area.
bool HasPlacedRecords(const Setup& setup);

}  // namespace neap::transports::shm

#endif  // NEAP_TRANSPORTS_SHM_RECORDS_H_
