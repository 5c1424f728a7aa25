#ifndef NEAP_EXAMPLES_STORE_LOOP_H_
#define NEAP_EXAMPLES_STORE_LOOP_H_

#include <coroutine>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <vector>

#include "examples/store/task.h"
#include "examples/store/workers.h"
#include "neap.hpp"

namespace store {

// Tasks that wait for the same thing. `co_await waiters` joins them.
class Waiters {
 public:
  auto operator co_await() { return Join{{}, this}; }

 private:
  friend class Loop;
  struct Join : std::suspend_always {
    void await_suspend(std::coroutine_handle<> task) const { waiters->tasks_.push_back(task); }
    Waiters* waiters;
  };

  std::list<std::coroutine_handle<>> tasks_;
};

// Runs tasks on the thread that owns the node, and turns Neap's events into things to await.
class Loop {
 public:
  Loop(neap::Node& node, size_t disk_threads) : node_(node), workers_(node, disk_threads) {}

  // Polls once, shows `on_event` all but the outcomes that tasks await, and runs the tasks that can
  // go on.
  void Poll(neap::Duration timeout, const std::function<void(const neap::Event&)>& on_event);

  // Keeps a task that nobody awaits until it ends, and ignores what it throws.
  void Spawn(Task task);
  bool idle() const { return spawned_.empty(); }
  bool disk_idle() const { return workers_.jobs() == 0; }

  // Destroys the tasks that an exception from Poll() has left. Nothing may be called afterwards.
  void Abort();

  // They go on later in this poll, oldest first.
  void WakeOne(Waiters& waiters);
  void WakeAll(Waiters& waiters);
  // Awaiting this lets the tasks that are awake go first.
  Waiters& others() { return ready_; }

  // Runs `work` on a disk thread, and throws what it throws.
  Task OnDisk(std::function<void()> work);

  // Repeats a send, read or write while it would block. Throws a neap::Error if it is refused.
  Task Queue(neap::Peer peer, std::function<neap::Status()> call);
  // The same for one that reports under `tag`. Ends with its outcome, and throws unless delivered.
  Task Deliver(neap::Peer peer, std::function<neap::Status(uint64_t tag)> call);

  neap::Node& node() const { return node_; }

 private:
  struct Delivery {
    Waiters waiter;
    neap::Status cause;
  };

  Task Watch(Task task, uint64_t number);

  neap::Node& node_;
  Waiters ready_;
  std::map<neap::Peer, Waiters> blocked_;
  uint64_t last_tag_ = 0;
  std::map<uint64_t, Delivery> deliveries_;  // By tag.
  uint64_t last_task_ = 0;
  std::map<uint64_t, Task> spawned_;
  std::vector<uint64_t> ended_;
  Workers workers_;
};

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_LOOP_H_
