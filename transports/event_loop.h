// The one epoll set that a node's transports share. Owner thread only, except Wake().
#ifndef NEAP_TRANSPORTS_EVENT_LOOP_H_
#define NEAP_TRANSPORTS_EVENT_LOOP_H_

#include <sys/epoll.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <ctime>
#include <memory>
#include <utility>

#include "core/base/base.h"
#include "core/base/status.h"
#include "transports/descriptor.h"

namespace neap::transports {

timespec ToTimespec(core::Duration time);

class SystemClock final : public core::Clock {
 public:
  core::Time Now() const override;
};

class Watcher {
 public:
  // Level-triggered: whatever is left undone is reported again.
  virtual void OnReady(uint32_t events) = 0;

 protected:
  ~Watcher() = default;

 private:
  friend class EventLoop;

  // Not a core::List: another thread may fork at any moment, and the child then walks forwards.
  std::atomic<Watcher*> next_ = nullptr;
  std::atomic<Watcher*>* place_ = nullptr;  // What points here.
  InheritedFd watched_;
};

class EventLoop {
 public:
  static absl::StatusOr<std::unique_ptr<EventLoop>> Create();

  // A watcher watches one descriptor, and must be removed before either goes. That may happen
  // inside any callback.
  absl::Status Add(int fd, uint32_t events, Watcher& watcher);
  void Modify(int fd, uint32_t events, Watcher& watcher);
  void Remove(int fd, Watcher& watcher);

  // Whether the owner polls again at once, so that transports may poll their busy links themselves.
  bool spinning() const { return spinning_; }
  void set_spinning(bool spinning) { spinning_ = spinning; }

  // Waits for up to `timeout`, which may be zero or kForever. True if a signal ended it. Each
  // ready descriptor costs time, so it takes only some unless `all` is set, and then up to 512.
  bool Wait(core::Duration timeout, bool all = false);
  bool found_input() const { return found_input_; }  // In the latest Wait(), or perhaps so.
  // Calls the watchers that Wait() found ready.
  void Dispatch();

  // Makes fd() readable until the next Wait(). Any thread, or a signal handler.
  void Wake();
  void ClearWake();
  // An edge-triggered watcher of fd() hears nothing of input that a pass has left unread. This
  // makes a new edge if there is any.
  void RenewEdge();
  // Makes fd() readable from `when` on. For owners that wait outside of Wait().
  absl::Status SetAlarm(core::Time when);
  int fd() const { return epoll_.get(); }

  // The only call that a child of fork() may make. Closes its copies of the watched sockets.
  void CloseInherited();

 private:
  EventLoop() = default;

  Descriptor epoll_;
  Descriptor wake_;
  Descriptor alarm_;  // Made on first use.
  std::atomic<Watcher*> watchers_ = nullptr;
  core::Time alarm_time_ = core::kNever;
  bool found_input_ = false;
  bool spinning_ = false;
  bool has_fine_wait_ = true;
  std::array<epoll_event, 512> ready_{};
  int ready_count_ = 0;
};

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_EVENT_LOOP_H_
