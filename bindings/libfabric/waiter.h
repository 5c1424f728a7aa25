// Lets a thread drive the endpoints that fill a queue or a counter, and sleep until they have.
#ifndef NEAP_BINDINGS_LIBFABRIC_WAITER_H_
#define NEAP_BINDINGS_LIBFABRIC_WAITER_H_

#include <rdma/fi_eq.h>

#include <chrono>
#include <cstdint>
#include <mutex>
#include <vector>

namespace neap::fabric {

using Lock = std::unique_lock<std::mutex>;
using Clock = std::chrono::steady_clock;

// An endpoint, as seen by those who drive it.
class Source {
 public:
  // False if nothing happened.
  virtual bool Progress() = 0;
  // Readable when Progress() has work. Asking for it makes every later Progress() slower.
  virtual int Descriptor() = 0;

 protected:
  ~Source() = default;
};

// Every call needs the lock of the object that has it. A shortage of descriptors throws.
class Waiter {
 public:
  // 0, or the error for a kind of wait object that there is not.
  static int Check(fi_wait_obj kind);

  explicit Waiter(fi_wait_obj kind) : kind_(kind) {}
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter();

  bool can_wait() const { return kind_ != FI_WAIT_NONE; }

  // A source stays until it is removed. Adding it again changes nothing.
  void Add(Source& source);
  void Remove(Source& source);

  // If nothing has happened for a while, it lets go of the lock and the processor for a moment.
  void Progress(Lock& lock);

  // Says that there is something new, and that all of it has been seen.
  void Raise() {
    if (signal_ >= 0) Signal();
  }
  void Lower() {
    if (raised_) Clear();
  }

  // Returns whether `ready` came true within `timeout_ms`, which is no limit if it is negative.
  // A POSIX signal ends a wait that is `interruptible`.
  template <typename Ready>
  bool Await(Lock& lock, int timeout_ms, Ready&& ready, bool interruptible = false) {
    const Clock::time_point deadline = timeout_ms < 0
                                           ? Clock::time_point::max()
                                           : Clock::now() + std::chrono::milliseconds(timeout_ms);
    while (!ready()) {
      Progress(lock);
      if (ready()) break;
      if (Clock::now() >= deadline) return false;
      if (!Sleep(lock, deadline) && interruptible) return false;
    }
    return true;
  }

  // Answers FI_GETWAIT and FI_GETWAITOBJ.
  int Control(int command, void* argument);

 private:
  void Open();
  void Watch(int descriptor) const;
  void Signal();
  void Clear();
  // False if a signal handler has run.
  bool Sleep(Lock& lock, Clock::time_point deadline);

  fi_wait_obj kind_;
  std::vector<Source*> sources_;
  unsigned idle_polls_ = 0;

  // These are opened when somebody first waits, since an endpoint that only spins is quicker.
  int epoll_ = -1;
  int signal_ = -1;
  bool raised_ = false;

  // The signal stays up until every thread that it was raised for has woken.
  uint64_t raises_ = 0;
  int asleep_ = 0;
  int unwoken_ = 0;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_WAITER_H_
