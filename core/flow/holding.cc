#include "core/flow/holding.h"

#include "core/flow/port.h"
#include "core/flow/receiver.h"

namespace neap::core {

void Holding::Disown::operator()(Holding* holding) const {
  holding->LeaveHeap();
  holding->receiver_ = nullptr;
  holding->DestroyIfUnused();
}

Holding::Holding(Receiver& receiver, Port& port)
    : id(port.number, Lane::kBulk),
      receiver_(&receiver),
      port_(&port),
      part_{.whole = port.account.get(), .watcher = this} {
  port.holdings.PushBack(port_hook);
}

void Holding::Count(Body& body) { BodyStore::Attribute(body, part_); }

void Holding::Push(Body* body, Lane lane) {
  lanes_[static_cast<size_t>(lane)].Push(body);
  queued_ += Weight(body->event.header_size + body->size());
  receiver_->peer().OnMessageQueued();
}

Body* Holding::Pop() {
  const bool urgent = lanes_[0].empty() || (urgent_next_ && !lanes_[1].empty());
  Body* body = lanes_[urgent ? 1 : 0].Pop();
  if (body == nullptr) return nullptr;
  urgent_next_ = !urgent;
  queued_ -= Weight(body->event.header_size + body->size());
  // The connection is gone only if the whole node is going.
  if (receiver_ != nullptr) receiver_->peer().OnMessageDequeued();
  return body;
}

void Holding::SetPaused(bool paused) {
  if (paused_ == paused) return;
  paused_ = paused;
  port_->queue.OnPauseChanged(*this);
  WakeFlows();
  DestroyIfUnused();
}

void Holding::WakeFlows() {
  if (!has_parked_flow_ || receiver_ == nullptr || port_ == nullptr) return;
  has_parked_flow_ = false;
  for (const Lane lane : {Lane::kBulk, Lane::kUrgent}) {
    if (ReceiveFlow* flow = receiver_->FindFlow({id.port(), lane})) port_->grants.Wake(*flow);
  }
}

void Holding::Abandon() {
  port_ = nullptr;
  port_hook.Unlink();
  if (receiver_ != nullptr) receiver_->Forget(*this);
}

void Holding::OnFreed(size_t /*cost*/) {
  WakeFlows();
  DestroyIfUnused();
}

void Holding::DestroyIfUnused() {
  if (held() != 0) return;
  if (receiver_ == nullptr) {
    delete this;
  } else if (!paused_) {
    receiver_->Forget(*this);
  }
}

}  // namespace neap::core
