#ifndef NEAP_EXAMPLES_STORE_TASK_H_
#define NEAP_EXAMPLES_STORE_TASK_H_

#include <coroutine>
#include <exception>
#include <utility>

namespace store {

// A coroutine that starts when it is called. Awaiting it throws what it threw. It has to be awaited
// or given to Loop::Spawn(), and what it takes by reference has to last until it ends.
class [[nodiscard]] Task {
 public:
  struct promise_type;
  using Handle = std::coroutine_handle<promise_type>;

  struct ResumeCaller : std::suspend_always {
    std::coroutine_handle<> await_suspend(Handle self) const noexcept {
      return self.promise().caller;
    }
  };

  struct promise_type {
    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_never initial_suspend() const { return {}; }
    ResumeCaller final_suspend() const noexcept { return {}; }
    void return_void() const {}
    void unhandled_exception() { error = std::current_exception(); }

    std::coroutine_handle<> caller = std::noop_coroutine();
    std::exception_ptr error;
  };

  bool done() const { return handle_.done(); }

  bool await_ready() const { return done(); }
  void await_suspend(std::coroutine_handle<> caller) const { handle_.promise().caller = caller; }
  void await_resume() const {
    if (handle_.promise().error) std::rethrow_exception(handle_.promise().error);
  }

  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Task& operator=(Task&&) = delete;
  ~Task() {
    if (handle_) handle_.destroy();
  }

 private:
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

// Waits for both even if one fails, since the other may still be using the caller's bytes.
inline Task Both(Task first, Task second) {
  std::exception_ptr error;
  try {
    co_await first;
  } catch (...) {
    error = std::current_exception();
  }
  co_await second;
  if (error) std::rethrow_exception(error);
}

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_TASK_H_
