// What all parts of the verbs transport share. Everything here is for the node's owner thread.
#ifndef NEAP_TRANSPORTS_VERBS_COMMON_H_
#define NEAP_TRANSPORTS_VERBS_COMMON_H_

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/base/base.h"
#include "core/base/logger.h"
#include "core/base/status.h"
#include "core/link/link_memory.h"
#include "transports/event_loop.h"
#include "transports/kinds.h"
#include "transports/verbs/options.h"

namespace neap::transports::verbs {

using core::Duration;
using core::kNever;
using core::kPageSize;
using core::Time;

// A larger frame would only hold up other links' frames, and pin more for each receive.
inline constexpr size_t kMaxFramePages = 16;
// More would widen every entry of every link's send queue.
inline constexpr uint32_t kMaxInline = 220;
// How many work requests all of a device's links may have in flight.
inline constexpr uint32_t kSendSlots = 1024;
// How long something must go unused before it is given back.
inline constexpr Duration kIdleTime = 500 * core::kMillisecond;
// How long memory is not asked for again after a refusal.
inline constexpr Duration kRetryDelay = 250 * core::kMillisecond;
// The code for 0.64 ms. A sender that finds no receive waits this long; rdma_cm's default is 655
// ms.
inline constexpr uint8_t kRnrTimer = 12;
// Soft-RoCE retries on the very cores that have to refill the queue, so a few hundred links at that
// pace would never let them. This is the code for 41 ms.
inline constexpr uint8_t kSoftRnrTimer = 24;
// The most that the field holds. For "receiver not ready" it means for ever.
inline constexpr uint8_t kRetries = 7;

class Registry;

// The node, as the transport sees it. All of it outlives the devices.
struct Environment {
  core::LinkMemory memory;
  EventLoop& loop;
  core::Logger& logger;
  Registry& registry;
  const VerbsOptions options;

  Time Now() const { return memory.clock().Now(); }
  core::TransportStats& stats() const { return memory.stats().transports[kVerbs]; }
};

template <auto Destroy>
struct Destroyer {
  template <typename T>
  void operator()(T* object) const {
    Destroy(object);
  }
};
// Owns an object of libibverbs or librdmacm.
template <typename T, auto Destroy>
using Handle = std::unique_ptr<T, Destroyer<Destroy>>;
using IdHandle = Handle<rdma_cm_id, rdma_destroy_id>;
using QpHandle = Handle<ibv_qp, ibv_destroy_qp>;

// Calls a member function when a descriptor is readable.
template <auto Handler>
class Alarm;
template <typename Owner, void (Owner::*Handler)()>
class Alarm<Handler> final : public Watcher {
 public:
  explicit Alarm(Owner& owner) : owner_(owner) {}
  void OnReady(uint32_t /*events*/) override { (owner_.*Handler)(); }

 private:
  Owner& owner_;
};

// A failed completion has no valid opcode, so the work request's id says what it was.
enum class Work : uint32_t { kReceive, kSend, kRecall };
constexpr uint64_t WorkId(Work work, uint32_t slot) {
  return uint64_t{static_cast<uint32_t>(work)} << 32 | slot;
}
constexpr Work WorkOf(uint64_t id) { return static_cast<Work>(id >> 32); }
constexpr uint32_t SlotOf(uint64_t id) { return static_cast<uint32_t>(id); }

// RLIMIT_MEMLOCK, or the largest size if this process is exempt from it.
size_t LockedMemoryLimit();

// "cannot `what`", with the cause and the fix. `error` is an errno.
absl::Status Failure(const std::string& what, int error);
// The same, for a call that opens a device. Whatever stops that leaves the other transports to
// work.
absl::Status OpenFailure(const std::string& what, int error);
// The same, for a call that pins memory, where ENOMEM means the limit on locked memory.
absl::Status PinFailure(const std::string& what, int error);

// Bytes that the device knows by the same address as the process.
inline core::Region RegionOf(core::Segment bytes) {
  return {.data = static_cast<std::byte*>(const_cast<void*>(bytes.data)),
          .address = reinterpret_cast<uintptr_t>(bytes.data),
          .size = bytes.size};
}

// Null, with errno set, on failure. It counts as registered until Unpin().
ibv_mr* Pin(ibv_pd* pd, const core::Region& region, unsigned access, core::LinkMemory memory);
// False if the device may still have the memory.
[[nodiscard]] bool Unpin(ibv_mr* mr, core::LinkMemory memory);

// The exponent that stands for at least `timeout` in a queue pair's attributes.
uint8_t AckTimeoutCode(Duration timeout);

void SetNonBlocking(int fd);

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_COMMON_H_
