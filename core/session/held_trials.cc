#include "core/session/held_trials.h"

#include <algorithm>
#include <utility>

namespace neap::core {

void HeldTrials::Add(ChannelPtr trial, size_t limit) {
  std::erase_if(trials_, [](const ChannelPtr& each) { return each->loss() != nullptr; });
  if (!trials_.empty() && trials_.size() >= limit) trials_.erase(trials_.begin());
  trials_.push_back(std::move(trial));
}

ChannelPtr HeldTrials::Take(const Channel& trial) {
  const auto found = std::ranges::find(trials_, &trial, &ChannelPtr::get);
  ChannelPtr taken = std::move(*found);
  trials_.erase(found);
  return taken;
}

Time HeldTrials::Expire(Time now) {
  std::erase_if(trials_, [now](const ChannelPtr& trial) { return now >= trial->deadline(); });
  Time next = kNever;
  for (const ChannelPtr& trial : trials_) next = std::min(next, trial->deadline());
  return next;
}

}  // namespace neap::core
