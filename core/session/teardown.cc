#include "core/session/teardown.h"

#include "core/session/channel.h"

namespace neap::core {

void ReleaseChannel::operator()(Channel* channel) const {
  channel->Stop();
  channel->shared_.teardown.AddReleased(*channel);
}

void Teardown::AddClosed(Channel& channel) { closed_.PushBack(channel.hook_); }

void Teardown::AddReleased(Channel& channel) {
  channel.hook_.Unlink();
  released_.PushBack(channel.hook_);
}

void Teardown::TellOwners() {
  while (Channel* channel = closed_.PopFront())
    channel->Guard([&] { channel->owner_->OnLost(*channel, *channel->loss_); });
}

void Teardown::DestroyReleased(size_t most) {
  for (; most != 0 && has_released(); --most) delete released_.PopFront();
}

}  // namespace neap::core
