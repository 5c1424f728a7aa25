#include "core/flow/scheduler.h"

namespace neap::core {

void Scheduler::MoveTimer(neap_peer peer, Time from, Time to) {
  if (from != kNever) timers_.erase({from, peer});
  if (to != kNever) timers_.emplace(to, peer);
  first_timer_ = timers_.empty() ? kNever : timers_.begin()->first;
}

}  // namespace neap::core
