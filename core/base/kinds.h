// The numbers by which a node tells its transports, its links and its pools apart.
#ifndef NEAP_CORE_BASE_KINDS_H_
#define NEAP_CORE_BASE_KINDS_H_

#include <array>
#include <cstddef>
#include <cstdint>

namespace neap::core {

// An array indexed by an enum that ends with kCount.
template <typename Enum, typename T>
struct ByEnum : std::array<T, static_cast<size_t>(Enum::kCount)> {
  constexpr T& operator[](Enum index) { return this->data()[static_cast<size_t>(index)]; }
  constexpr const T& operator[](Enum index) const {
    return this->data()[static_cast<size_t>(index)];
  }
};

// The core knows a transport only by this number, which the wire and the metrics use too.
// transports/kinds.h assigns them.
enum class TransportKind : uint8_t { kCount = 4 };

// What keeps others from a link's bytes. Those in shared memory are local: they cross no network.
enum class Protection : uint8_t { kClear, kLocal, kEncrypted };

enum class PoolKind : uint8_t {
  kPages,    // Send queues, small and medium messages, and receive rings that need no device.
  kChunks,   // Large messages.
  kRecords,  // Doorbell and status records.
  kState,    // Connections, flows and links.
  // The rest are for the transports' own pools.
  kCount = 6,
};

using PoolNames = ByEnum<PoolKind, const char*>;

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_KINDS_H_
