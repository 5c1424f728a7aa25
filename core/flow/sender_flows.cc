#include "core/flow/sender.h"

namespace neap::core {

// Retires idle flows ahead of the limit, so that a new one seldom has to wait for a place. Returns
// false if all that the peer takes are in use.
bool Sender::MakePlaceForFlow() {
  const auto staying = [&] { return flows_.size() - (turnover_ ? turnover_->leaving : 0); };
  if (peer_.has_credit() && staying() >= max_flows_ - max_flows_ / 8) {
    if (!turnover_) turnover_ = std::make_unique<Turnover>();
    constexpr size_t kFewLooks = 8;
    RetireAFlow(staying() < max_flows_ ? kFewLooks : flows_.size());
  }
  return staying() < max_flows_;
}

void Sender::RetireAFlow(size_t most_looks) {
  for (; most_looks != 0; --most_looks) {
    SendFlow& flow = *flows_.After(turnover_->hand);
    turnover_->hand = flow.id;
    if (flow.stage != SendFlow::Stage::kOpen || !flow.queue.empty() ||
        (waiters_ && waiters_->Has(flow.id))) {
      continue;
    }
    // It takes no more statuses from now on, so it can be numbered anew at once.
    const uint64_t first = env().config.first_sequence;
    flow.queue.Restart(first);
    flow.cursor = {.at = flow.queue.head(), .announced = first, .asked = flow.queue.head().weight};
    flow.acked = flow.transmitted = first;
    flow.paused = flow.refused = flow.leased = false;
    flow.stage = SendFlow::Stage::kRetireDue;
    flow.leaving = true;
    ++turnover_->leaving;
    tags_.reset();  // It would take the new numbers for the old.
    Activate(flow);
    return;
  }
}

SendFlow* Sender::KeepFlow(SendFlow& flow) {
  flow.leaving = false;
  --turnover_->leaving;
  return &flow;
}

// Returns null if there is no memory.
SendFlow* Sender::NewFlow(FlowId id) {
  SendFlow* flow = flows_.Add(env().memory.New<SendFlow>(id, env().config.first_sequence));
  if (flow == nullptr) return nullptr;
  flow->limit = first_allowance_;
  if (!turnover_) {
    flow->stage = SendFlow::Stage::kOpen;
  } else {
    ++turnover_->unopened;
    turnover_->to_open.PushBack(flow->active_hook);
    OpenFlows();
  }
  return flow;
}

void Sender::OpenFlows() {
  while (turnover_->unopened != 0 && flows_.size() - turnover_->unopened < max_flows_) {
    SendFlow& flow = *turnover_->to_open.PopFront();
    --turnover_->unopened;
    flow.stage = SendFlow::Stage::kOpen;
    Activate(flow);
  }
}

void Sender::OnRetired(FlowId id) {
  SendFlow* flow = flows_.Find(id);
  if (flow == nullptr || flow->stage != SendFlow::Stage::kRetiring)
    return peer_.OnViolation("it confirms the end of a flow that was not retired");
  if (flow->leaving) {
    --turnover_->leaving;
    flows_.Erase(*flow);
    OpenFlows();
  } else {
    flow->stage = SendFlow::Stage::kOpen;
    flow->limit = first_allowance_;
    Activate(*flow);
  }
}

}  // namespace neap::core
