// Decides whether an ack may wait for the application's next call. Riding on a reply saves it a
// system call, but if the application goes away to compute, the sender has to wait for the keeper.
// So acks are delayed only once the application has come straight back many times in a row.
#ifndef NEAP_BINDINGS_LIBFABRIC_DELAYED_ACK_H_
#define NEAP_BINDINGS_LIBFABRIC_DELAYED_ACK_H_

#include <algorithm>
#include <chrono>

namespace neap::fabric {

// One thread at a time.
class DelayedAck {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // A poll has made an ack due. False if that must be sent now.
  bool MayDelay(Time now) {
    due_ = now;
    return streak_ >= required_;
  }

  bool is_timing() const { return due_ != Time(); }
  // For the first poll or flush after that.
  void OnReturn(Time now) {
    if (now - due_ <= kPrompt) {
      streak_ = std::min(streak_ + 1, required_);
    } else {
      if (streak_ >= required_) required_ = std::min(4 * required_, kMaxRequired);
      streak_ = 0;
    }
    due_ = {};
  }

 private:
  static constexpr std::chrono::microseconds kPrompt{200};
  static constexpr unsigned kMaxRequired = 4096;

  Time due_;
  unsigned streak_ = 0;
  unsigned required_ = 16;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_DELAYED_ACK_H_
