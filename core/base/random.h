#ifndef NEAP_CORE_BASE_RANDOM_H_
#define NEAP_CORE_BASE_RANDOM_H_

#include <cstdint>
#include <functional>

namespace neap::core {

// The source of ids, nonces and secrets. Outside of tests it must be unguessable.
using Random = std::function<uint64_t()>;

// Never zero, which means "none" on the wire.
inline uint64_t RandomId(const Random& random) { return random() | 1; }

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_RANDOM_H_
