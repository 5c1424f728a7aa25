// The trial links that the listening end of a connection holds, until the dialler promotes one or
// gives them up. It owns them. Owner thread only.
#ifndef NEAP_CORE_SESSION_HELD_TRIALS_H_
#define NEAP_CORE_SESSION_HELD_TRIALS_H_

#include <cstddef>
#include <vector>

#include "core/session/channel.h"

namespace neap::core {

class HeldTrials {
 public:
  // A dialler needs one for each path. Beyond `limit` the oldest is dropped, since the dialler has
  // most likely given that one up.
  void Add(ChannelPtr trial, size_t limit);
  ChannelPtr Take(const Channel& trial);
  // Drops those that have not been probed in time. Returns when to look again.
  Time Expire(Time now);
  bool empty() const { return trials_.empty(); }

 private:
  std::vector<ChannelPtr> trials_;  // Oldest first.
};

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_HELD_TRIALS_H_
