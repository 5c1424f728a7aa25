// The order in which a port reports the messages that have had to wait: its peers take turns by
// bytes, and one that had nothing queued goes first. Owner thread only.
#ifndef NEAP_CORE_FLOW_PORT_QUEUE_H_
#define NEAP_CORE_FLOW_PORT_QUEUE_H_

#include <algorithm>
#include <cstddef>

#include "core/flow/holding.h"
#include "core/flow/shares.h"
#include "core/flow/turns.h"

namespace neap::core {

class PortQueue {
 public:
  // Those of peers that are held back do not count.
  bool empty() const { return peers_.empty(); }
  bool has_paused_peers() const { return paused_ != 0; }
  // The weight that a peer should have queued at most. Together they keep the application busy for
  // a few batches, and the rest of a backlog is better off at its sender.
  size_t share() const { return std::max(kBacklog / std::max<size_t>(waiting_, 1), kMinTurn); }

  // Takes the reference.
  void Push(Holding& holding, Body* body, Lane lane) {
    holding.Push(body, lane);
    if (!holding.paused() && !holding.in_heap()) Join(holding);
  }
  // The queue must not be empty.
  Body* Pop() {
    if (current_ == nullptr) current_ = peers_.front();
    Holding& holding = *current_;
    const size_t before = holding.queued();
    Body* body = holding.Pop();
    taken_ += before - holding.queued();
    // A turn goes on for a few small messages, which makes them cheaper. A fresh peer's does not,
    // since at the onset of a flood all are fresh, and a light one would wait for all their turns.
    if (Turns<Holding>::IsFresh(holding) || taken_ >= Turns<Holding>::kLightDebt ||
        holding.queued() == 0) {
      EndTurn();
      if (holding.queued() != 0) Join(holding);
      if (holding.queued() <= share()) holding.WakeFlows();
    }
    return body;
  }

  void OnPauseChanged(Holding& holding) {
    if (!holding.paused()) {
      --paused_;
      if (holding.queued() != 0) Join(holding);
      return;
    }
    ++paused_;
    if (current_ == &holding) return EndTurn();
    if (holding.in_heap()) --waiting_;
    holding.LeaveHeap();
  }

 private:
  static constexpr size_t kBacklog = 2 * kMiB;

  void Join(Holding& holding) {
    ++waiting_;
    peers_.Join(holding);
  }
  void EndTurn() {
    --waiting_;
    peers_.Charge(*std::exchange(current_, nullptr), std::exchange(taken_, 0));
  }

  Turns<Holding> peers_;
  Holding* current_ = nullptr;
  size_t taken_ = 0;  // In the current turn.
  size_t waiting_ = 0;
  size_t paused_ = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_PORT_QUEUE_H_
