// One bound port. Ports owns it. Owner thread only.
#ifndef NEAP_CORE_FLOW_PORT_H_
#define NEAP_CORE_FLOW_PORT_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/base/list.h"
#include "core/flow/grants.h"
#include "core/flow/port_queue.h"
#include "core/memory/body_store.h"

namespace neap::core {

struct Port : SlabObject {
  explicit Port(Grants::Shared& shared) : grants(shared, *this) {}

  // Whether a message could be reported at once, without overtaking any.
  bool clear() const { return !paused && queue.empty(); }
  bool MustAlign(size_t payload_size) const { return aligned && payload_size >= kPageSize; }
  bool Admits(const Key* key) const {
    return keys.front() == nullptr || std::ranges::any_of(keys, [key](const Key* allowed) {
             return allowed != nullptr && key != nullptr && allowed->name == key->name;
           });
  }
  size_t held() const { return account->used - batch_cost; }
  PortState state() const {
    if (paused) return PortState::kPaused;
    if (draining) return PortState::kDraining;
    return grants.full() ? PortState::kFull : PortState::kOpen;
  }

  uint16_t number = 0;
  Lane lane = Lane::kBulk;  // The lane of the messages that it sends.
  bool aligned = false;
  bool takes_blocks = false;  // Its messages may lie in their senders' memory.
  bool copies = false;        // Every message gets memory of its own.
  bool paused = false;
  bool draining = false;
  size_t max_message_size = 0;
  size_t peer_limit = 0;  // 0 for none.
  // If there are any, only a sender whose key has one of their names is admitted.
  std::array<const Key*, kMaxKeys> keys{};
  // Its sizes as they were asked for, since defaults follow a reload.
  neap_port_options requested{};

  std::unique_ptr<PortAccount> account;
  // On a port for calls: what its waiting calls or its replies are charged to. The calls own it.
  Account* call_account = nullptr;
  // What it would cost to keep the messages that the batch shows in place. That is charged in
  // advance, because they have been acknowledged and a keep must not fail.
  size_t batch_cost = 0;

  List<Holding> holdings;
  PortQueue queue;
  Grants grants;

  Hook<Port> charged_hook{this};
  Hook<Port> ready_hook{this};
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_PORT_H_
