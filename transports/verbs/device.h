#ifndef NEAP_TRANSPORTS_VERBS_DEVICE_H_
#define NEAP_TRANSPORTS_VERBS_DEVICE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/list.h"
#include "transports/event_loop.h"
#include "transports/verbs/common.h"
#include "transports/verbs/domain.h"
#include "transports/verbs/endpoint.h"
#include "transports/verbs/link_queue.h"
#include "transports/verbs/pinned_memory.h"
#include "transports/verbs/queue_memory.h"
#include "transports/verbs/receive_pool.h"
#include "transports/verbs/send_pool.h"
#include "transports/verbs/shared_queue.h"
#include "transports/verbs/window.h"

namespace neap::transports::verbs {

// A node's share of one RDMA device: one completion queue, the receives, and the endpoints
// on them. Recycle(), Progress(), Arm() and Maintain() are those of core::Transport.
//
// Ownership: it may go once it has no links, and no batch of events points into its receives.
class Device {
 public:
  static absl::StatusOr<std::unique_ptr<Device>> Open(const Environment& environment,
                                                      ibv_device* device);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  // Waits a moment for frames that closed links have left on their way.
  ~Device();

  void Recycle();
  bool Progress();
  void CatchUp();
  bool Arm();
  Time Maintain(Time now);

  // Whether a frame has found the batch full since the last call.
  bool TakeOverflow() { return std::exchange(overflowed_, false); }
  // While it rests, it delivers no frames.
  void set_resting(bool resting) { resting_ = resting; }

  // Breaks every link. `how` completes "the RDMA device ...".
  void Fail(const char* how, const char* detail = "");
  bool failed() const { return failed_; }
  bool has_links() const;
  bool has_endpoints() const { return !endpoints_.empty(); }

  const Environment& environment() const { return environment_; }
  const Domain& domain() const { return domain_; }
  ibv_cq* cq() const { return cq_.get(); }
  size_t posted_bytes() const { return receives_.posted_bytes(); }
  // One of these two is null.
  SharedQueue* shared_queue() { return shared_queue_ ? &*shared_queue_ : nullptr; }
  LinkQueues* link_queues() { return link_queues_ ? &*link_queues_ : nullptr; }
  uint32_t receive_entries() const { return receives_.entries(); }
  QueueMemory& queue_memory() { return queue_memory_; }
  SendPool& sends() { return *sends_; }
  const Shares& shares() const { return shares_; }
  // The largest payload that it can both send and receive.
  uint32_t frame_size() const { return frame_size_; }

  // For endpoints.
  Endpoint& Adopt(std::unique_ptr<Endpoint> endpoint);
  void Schedule(Endpoint& endpoint);  // Its Notify() is called in the next Progress().
  void Starve(Endpoint& endpoint);    // Likewise, once others have given something back.
  void Retire(Endpoint& endpoint);    // It has entered a state that lasts only a moment.
  void Owe(Endpoint& endpoint);       // Its Answer() is called once the batch is over.
  void DropArrivals(const Endpoint& endpoint);
  bool IsDown(uint8_t port);
  // Takes completions until `done`, but for no more than a moment. It calls no handler.
  void Await(absl::FunctionRef<bool()> done);

 private:
  struct Arrival {
    Endpoint* endpoint = nullptr;  // Null if its link has been closed since.
    ReceiveSlot* slot = nullptr;
    uint32_t size = 0;
    bool asks = false;  // For an update.
  };

  Device(const Environment& environment, Adapter adapter);
  absl::Status OpenQueues();
  absl::Status OpenSharedQueue();
  absl::Status OpenLinkQueues();
  absl::Status OpenCompletionQueue(uint32_t receives);

  void OnCompletionEvent();
  void OnAsyncEvents();
  void OnAsyncEvent(const ibv_async_event& event);
  bool Reap();
  void OnCompletion(const ibv_wc& completion, Time now);
  void OnArrival(Endpoint& endpoint, ReceiveSlot& slot, const ibv_wc& completion, Time now);
  void Answer();
  void Refill();
  void WakeStarved();
  void Destroy(Endpoint& endpoint);
  void EndLinks(Time now);
  Time MaintainSharedQueue(Time now);
  bool has_work() const { return delivered_ < arrivals_.size() || !ready_.empty(); }

  // Members go in reverse, which is the order that verbs require.
  const Environment& environment_;
  Domain domain_;
  PinnedMemory pinned_;
  // Links' reserves are taken at any time and stay. Among extras, they would keep their units
  // pinned.
  std::optional<PinnedMemory> pinned_for_links_;
  Handle<ibv_comp_channel, ibv_destroy_comp_channel> channel_;
  Handle<ibv_cq, ibv_destroy_cq> cq_;
  ReceivePool receives_{environment_};
  std::optional<SharedQueue> shared_queue_;
  std::optional<LinkQueues> link_queues_;
  std::optional<SendPool> sends_;
  QueueMemory queue_memory_{environment_.memory, domain_};
  Shares shares_;
  core::List<Endpoint> owing_;
  core::List<Endpoint> ready_;
  core::List<Endpoint> starved_;
  core::List<Endpoint> ending_;                                        // By deadline.
  std::unordered_map<uint32_t, std::unique_ptr<Endpoint>> endpoints_;  // By queue pair number.

  // In order. The first `delivered_` belong to the current batch of events.
  std::vector<Arrival> arrivals_;
  size_t delivered_ = 0;

  Alarm<&Device::OnCompletionEvent> completion_alarm_{*this};
  Alarm<&Device::OnAsyncEvents> async_alarm_{*this};
  uint32_t frame_size_ = 0;
  Time retry_at_;  // For the starved.
  // The last answer about a port, which stands for a while because asking is slow.
  struct {
    uint8_t number = 0;
    bool down = false;
    Time until;
  } port_;
  bool link_ended_ = false;  // Since the shared queue was built.
  bool armed_ = false;
  bool failed_ = false;
  bool overflowed_ = false;
  bool resting_ = false;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_DEVICE_H_
