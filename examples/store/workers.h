#ifndef NEAP_EXAMPLES_STORE_WORKERS_H_
#define NEAP_EXAMPLES_STORE_WORKERS_H_

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "neap.hpp"

namespace store {

// Threads for whatever can block. A node that is not polled looks dead to its peers, so the thread
// that polls never touches a disk. Only that thread may call; the node must outlive this.
class Workers {
 public:
  Workers(neap::Node& node, size_t count) : node_(node) {
    while (threads_.size() < count) {
      threads_.emplace_back([this](const std::stop_token& stop) { Work(stop); });
    }
  }

  // Runs `work` on a worker. Then the poll returns, and Collect() gives `then` what it threw.
  void Start(std::function<void()> work, std::function<void(std::exception_ptr)> then) {
    const std::scoped_lock lock(mutex_);
    waiting_.push_back({std::move(work), std::move(then)});
    changed_.notify_one();
    ++jobs_;
  }

  void Collect() {
    std::unique_lock lock(mutex_);
    const std::vector<Job> finished = std::exchange(finished_, {});
    lock.unlock();
    jobs_ -= finished.size();
    for (const Job& job : finished) job.then(job.error);
  }

  // Waits for the threads to end. No job may be started afterwards.
  void Join() { threads_.clear(); }

  // Those started and not yet collected.
  size_t jobs() const { return jobs_; }

 private:
  struct Job {
    std::function<void()> work;
    std::function<void(std::exception_ptr)> then;
    std::exception_ptr error;
  };

  void Work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [this] { return !waiting_.empty(); })) {
      Job job = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      try {
        job.work();
      } catch (...) {
        job.error = std::current_exception();
      }
      lock.lock();
      finished_.push_back(std::move(job));
      node_.Wake();
    }
  }

  neap::Node& node_;
  size_t jobs_ = 0;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Job> waiting_;    // Under mutex_.
  std::vector<Job> finished_;  // Under mutex_.

  std::vector<std::jthread> threads_;  // Last, so that they end first.
};

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_WORKERS_H_
