// A node's ports: their accounts, their queues, and backpressure on the flows that feed them.
// Owner thread only.
#ifndef NEAP_CORE_FLOW_PORTS_H_
#define NEAP_CORE_FLOW_PORTS_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/btree_map.h"
#include "core/base/list.h"
#include "core/base/status.h"
#include "core/flow/batch.h"
#include "core/flow/env.h"
#include "core/flow/peer_state.h"
#include "core/flow/receive_flow.h"
#include "core/memory/body.h"
#include "core/memory/memory.h"
#include "core/wire/keyring.h"

namespace neap::core {

struct Port : SlabObject {
  // Whether its messages can be reported where they lie, without overtaking any.
  bool direct() const { return !paused && queue.empty() && !copies; }
  bool MustAlign(size_t payload_size) const { return aligned && payload_size >= kPageSize; }
  bool Admits(const Key* key) const {
    return keys.front() == nullptr || std::ranges::any_of(keys, [key](const Key* allowed) {
             return allowed != nullptr && key != nullptr && allowed->name == key->name;
           });
  }
  size_t held() const { return account->used - batch_cost; }

  uint16_t number = 0;
  Lane lane = Lane::kBulk;  // The lane of the messages that it sends.
  bool aligned = false;
  bool copies = false;  // Every message gets memory of its own.
  bool paused = false;
  bool draining = false;
  bool congested = false;
  size_t max_message_size = 0;
  Time congested_time{};  // When it was last congested.
  // If there are any, only a sender whose key has one of their names is admitted.
  std::array<const Key*, kMaxKeys> keys{};
  // Its sizes as they were asked for, since defaults follow a reload.
  neap_port_options requested{};

  std::unique_ptr<PortAccount> account;
  // What it would cost to keep the messages that the batch shows in place. That is charged in
  // advance, because they have been acknowledged and a keep must not fail.
  size_t batch_cost = 0;
  BodyQueue queue;  // Delivered, and not yet reported.

  List<ReceiveFlow> paused_flows;
  List<ReceiveFlow> refused_flows;  // Oldest first.
  List<ReceiveFlow> granted_flows;

  Hook<Port> charged_hook{this};
  Hook<Port> ready_hook{this};
  Hook<Port> holding_hook{this};
};

class Ports {
 public:
  // All must outlive it.
  Ports(Env& env, Batch& batch, const Keyring& keys, const PeerDirectory& peers)
      : env_(env), batch_(batch), keys_(keys), peers_(peers) {}

  // Looks only at the result of the last Find(), and returns null if that is another.
  Port* FindLatest(uint16_t number) {
    return Likely(last_ != nullptr) && Likely(last_->number == number) ? last_ : nullptr;
  }
  Port* Find(uint16_t number) {
    if (Port* latest = FindLatest(number)) [[likely]]
      return latest;
    const auto found = ports_.find(number);
    return found == ports_.end() ? nullptr : last_ = found->second.get();
  }

  template <typename Visit>
  void ForEach(Visit&& visit) const {
    for (const auto& [number, port] : ports_) visit(*port);
  }

  absl::Status BindPing();
  absl::Status Bind(uint16_t& number, const neap_port_options& options);
  void Unbind(Port& port);
  void UnbindAll();
  void SetPaused(Port& port, bool paused);
  void UnpauseAll();
  void CopyEveryMessage();
  // The sum of the ports' reserves under `config`. It fails if a port could not stay as it was
  // bound.
  absl::StatusOr<size_t> ReservesUnder(const Config& config) const;
  void Reload();

  // `event` is a message of the current batch.
  neap_status Keep(neap_event& event, const neap_event*& kept);

  // For receivers.

  // Marks a batch's event as lying in the transport's buffers.
  static void* InPlaceMark(Port& port) { return reinterpret_cast<std::byte*>(&port) + 1; }
  void ChargeBatch(Port& port, size_t cost);
  Body* Copy(Port& port, const neap_event& event);  // Null in a shortage.
  void Deliver(Port& port, Body* body);             // Takes the reference.
  // After a flow has fed the port: pauses it if the port is at its high mark.
  void Regulate(Port& port, ReceiveFlow& flow);
  void Refuse(Port& port, ReceiveFlow& flow, size_t claim);
  // Ends the flow's pause, refusal or grant, without telling its sender.
  void LetGo(ReceiveFlow& flow);

  // For the engine.

  // Refunds what was charged in advance, and frees the ports that were unbound.
  void ReleaseBatch() {
    if (!charged_.empty() || !unbound_.empty()) ReleaseBatchSlowly();
  }
  // Moves queued messages to the batch, and resumes the flows for which there is room.
  void Report() {
    if (!ready_.empty() || !holding_.empty()) ReportSlowly();
  }
  bool has_ready() const { return !ready_.empty(); }
  bool has_held_flows() const { return !holding_.empty(); }
  bool HasRefusedFlows() const;
  bool IsHoldingBack(Port& port);

 private:
  absl::Status Add(uint16_t number, const neap_port_options& requested);
  static void ResumeAll(Port& port);
  void Restrain(Port& port, ReceiveFlow& flow, ReceiveFlow::Hold hold, List<ReceiveFlow>& list);
  bool UpdateCongestion(Port& port);
  void Resume(Port& port);
  void ReleaseBatchSlowly();
  void ReportSlowly();
  Body* Dequeue(Port& port);

  Env& env_;
  Batch& batch_;
  const Keyring& keys_;
  const PeerDirectory& peers_;
  absl::btree_map<uint16_t, std::unique_ptr<Port>> ports_;
  std::vector<std::unique_ptr<Port>> unbound_;  // The batch may still point at these.
  Port* last_ = nullptr;
  uint16_t next_free_ = 0;
  bool copies_ = false;

  List<Port> charged_;  // With a batch_cost.
  List<Port> ready_;    // With a queue, and not paused.
  List<Port> holding_;  // With paused or refused flows.
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_PORTS_H_
