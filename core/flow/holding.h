// What one peer holds at one port: its queued, kept and partly received messages. It exists only
// while there are any, or while the application holds the peer back.
//
// Ownership: the peer's Receiver has it. It outlives that, and the port, while messages are kept.
// Threading: owner thread only. Once the node is gone, it goes on the thread of the last release.
#ifndef NEAP_CORE_FLOW_HOLDING_H_
#define NEAP_CORE_FLOW_HOLDING_H_

#include <array>
#include <cstddef>

#include "core/base/list.h"
#include "core/flow/turns.h"
#include "core/memory/body.h"
#include "core/memory/slab.h"
#include "core/wire/wire.h"

namespace neap::core {

class Receiver;
struct Port;

class Holding final : public SlabObject, public Turn, private AccountWatcher {
 public:
  // The deleter of the Receiver's table.
  struct Disown {
    void operator()(Holding* holding) const;
  };

  Holding(Receiver& receiver, Port& port);

  Receiver* receiver() const { return receiver_; }  // Null once the connection is gone.
  size_t held() const { return part_.used; }
  void Count(Body& body);

  // Its queue of messages that are delivered and not yet reported. Only a PortQueue changes it.
  size_t queued() const { return queued_; }  // In weight.
  void Push(Body* body, Lane lane);
  Body* Pop();  // The lanes take turns. Null if there is none.

  // The application holds the peer back. Clearing it, with nothing held, destroys this.
  bool paused() const { return paused_; }
  void SetPaused(bool paused);
  // One of its flows is parked, and has to be looked at when it holds less.
  void NoteParkedFlow() { has_parked_flow_ = true; }
  void WakeFlows();

  // Its port is being unbound. This may destroy it.
  void Abandon();
  void DestroyIfUnused();

  const FlowId id;  // That of the port's bulk flow.
  Hook<Holding> port_hook{this};

 private:
  void OnFreed(size_t cost) override;

  Receiver* receiver_;
  Port* port_;
  Account part_;
  std::array<BodyQueue, 2> lanes_;
  size_t queued_ = 0;
  bool paused_ = false;
  bool has_parked_flow_ = false;
  bool urgent_next_ = true;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_HOLDING_H_
