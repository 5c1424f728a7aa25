// The end of a channel, in three steps, so that nothing vanishes under a call that is under way.
//
//   1. Channel::Close() stops the link at once, from any depth, and changes nothing else.
//   2. TellOwners() runs at one point of the pass, with no other call under way. Each owner then
//      lets go of its channel, and redials or gives up. Between passes, a call of the application
//      that closes a link takes this step last, since the next pass may be a long way off.
//   3. DestroyReleased() runs at the start of the next pass, outside of the transports' callbacks.
//
// An owner that lets go of a channel by itself skips the second step.
//
// Ownership: it owns the channels that have been let go. Threading: owner thread only.
#ifndef NEAP_CORE_SESSION_TEARDOWN_H_
#define NEAP_CORE_SESSION_TEARDOWN_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/base/list.h"

namespace neap::core {

class Channel;

// Closes the link, and hands the channel to the Teardown.
struct ReleaseChannel {
  void operator()(Channel* channel) const;
};
// The one owner of a channel.
using ChannelPtr = std::unique_ptr<Channel, ReleaseChannel>;

class Teardown {
 public:
  Teardown() = default;
  Teardown(const Teardown&) = delete;
  Teardown& operator=(const Teardown&) = delete;
  ~Teardown() { DestroyReleased(); }

  void AddClosed(Channel& channel);
  void AddReleased(Channel& channel);

  bool has_closed() const { return !closed_.empty(); }
  bool has_released() const { return !released_.empty(); }
  void TellOwners();
  void DestroyReleased(size_t most = SIZE_MAX);

 private:
  List<Channel> closed_;
  List<Channel> released_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_TEARDOWN_H_
