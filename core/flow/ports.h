// A node's ports: their numbers, their limits, and the memory of their messages.
// Owner thread only.
#ifndef NEAP_CORE_FLOW_PORTS_H_
#define NEAP_CORE_FLOW_PORTS_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/container/btree_map.h"
#include "core/base/list.h"
#include "core/base/status.h"
#include "core/flow/batch.h"
#include "core/flow/env.h"
#include "core/flow/intake.h"
#include "core/flow/peer_state.h"
#include "core/flow/port.h"
#include "core/memory/body.h"
#include "core/memory/memory.h"
#include "core/wire/keyring.h"

namespace neap::core {

class Ports {
 public:
  // All must outlive it.
  Ports(Env& env, Batch& batch, const Intake& intake, const Keyring& keys,
        const PeerDirectory& peers)
      : env_(env), batch_(batch), intake_(intake), keys_(keys), peers_(peers) {}

  // Looks only among the results of recent calls of Find().
  Port* FindRecent(uint16_t number) {
    Port* port = recent_[number % recent_.size()];
    return Likely(port != nullptr) && Likely(port->number == number) ? port : nullptr;
  }
  [[gnu::always_inline]] Port* Find(uint16_t number) {
    Port* recent = FindRecent(number);
    return Likely(recent != nullptr) ? recent : LookUp(number);
  }

  template <typename Visit>
  void ForEach(Visit&& visit) const {
    for (const auto& [number, port] : ports_) visit(*port);
  }

  absl::Status BindPing();
  absl::Status Bind(uint16_t& number, const neap_port_options& options);
  // For a port that has just been bound for calls. The account must stay until it is unbound.
  void SetCallAccount(Port& port, Account& account);
  void Unbind(Port& port);
  void UnbindAll();
  void SetPaused(Port& port, bool paused);
  // False if there is no memory.
  bool SetPaused(Port& port, Receiver& receiver, bool paused);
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
  [[gnu::always_inline]] void ChargeBatch(Port& port, size_t cost) {
    env_.memory.budget().Charge(*port.account, cost);
    port.batch_cost += cost;
    charged_.PushBack(port.charged_hook);
  }
  // These two return null in a shortage. The first leaves the header to the caller, and the payload
  // too unless there is a block.
  Body* NewBody(Port& port, Receiver& from, const RecordHeader& record, BlockPtr block = nullptr);
  Body* Copy(Port& port, Receiver& from, const neap_event& event);
  // Takes the reference to a body from one of those.
  void Deliver(Port& port, Receiver& from, Lane lane, Body* body);
  // While there are peers that cannot retire flows, few free port numbers are used.
  void CountOldPeers(int change) { old_peers_ += change; }

  // For the engine.

  // Refunds what was charged in advance, and frees the ports that were unbound.
  void ReleaseBatch() {
    while (Port* port = charged_.PopFront()) {
      env_.memory.budget().Refund(*port->account, std::exchange(port->batch_cost, 0));
      port->grants.OnChange();
    }
    if (!unbound_.empty()) [[unlikely]]
      FreeUnbound();
  }
  // Moves queued messages to the batch.
  void Report();
  bool has_ready() const { return !ready_.empty(); }
  Grants::Shared& grants() { return grants_; }
  void PublishGauges();

 private:
  Port* LookUp(uint16_t number);
  absl::Status Add(uint16_t number, const neap_port_options& requested);
  void SetLimits(Port& port);
  uint16_t FindFreeNumber();
  void NoteQueue(Port& port);
  Body* Adopt(Port& port, Holding* holding, Body* body);
  Body* CopyFor(Port& port, Holding* holding, const neap_event& event);
  Body* TakeOver(Port& port, Holding* holding, const neap_event& event);
  void FreeUnbound();

  Env& env_;
  Batch& batch_;
  const Intake& intake_;
  const Keyring& keys_;
  const PeerDirectory& peers_;
  Grants::Shared grants_{env_};
  absl::btree_map<uint16_t, std::unique_ptr<Port>> ports_;
  List<Port> unbound_;  // Owned. The batch may still point at these.
  uint16_t next_free_ = 0;
  int old_peers_ = 0;
  bool copies_ = false;

  List<Port> charged_;  // With a batch_cost.
  List<Port> ready_;    // With a queue, and not paused.
  std::array<Port*, 256> recent_{};
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_PORTS_H_
