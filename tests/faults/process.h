// Child processes, and what the kernel says of this one. A failure is an exception, so that it
// works in a child too. One thread only.
#ifndef NEAP_TESTS_FAULTS_PROCESS_H_
#define NEAP_TESTS_FAULTS_PROCESS_H_

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/types.h>
#include <unistd.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace neap::testing {

void Require(bool condition, std::string_view what);

// Runs `body` in a fork of this process, and at the latest ends with it. The test fails if the body
// throws, or if an expectation in it does.
class Child {
 public:
  explicit Child(const std::function<void()>& body);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() { Kill(); }

  // Whether the body has returned.
  bool done();
  void Freeze();
  void Thaw() const;
  void Kill();

 private:
  void Reap(int options);

  pid_t pid_;
};

[[noreturn]] void SleepUntilKilled();

// A value that later children share with this process. Its fields should be atomic.
template <typename T>
std::shared_ptr<T> Share() {
  void* page = mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Require(page != MAP_FAILED, "a shared page is mapped");  // NOLINT(performance-no-int-to-ptr)
  return {new (page) T{}, [](T* value) { munmap(value, sizeof(T)); }};
}

class File {
 public:
  explicit File(int fd) : fd_(fd) {}
  File(File&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  ~File() {
    if (fd_ >= 0) close(fd_);
  }

  int fd() const { return fd_; }

 private:
  int fd_;
};

// Sets the soft limit on a resource, for as long as it lives.
class Limit {
 public:
  Limit(int resource, rlim_t value);
  Limit(const Limit&) = delete;
  Limit& operator=(const Limit&) = delete;
  ~Limit() { setrlimit(resource_, &before_); }

 private:
  const int resource_;
  rlimit before_{};
};

std::vector<int> OpenDescriptors();
// The number after `label` in a file under /proc/self, or 0.
size_t ProcNumber(const std::string& file, std::string_view label);
inline size_t StatusBytes(std::string_view label) { return ProcNumber("status", label) * 1024; }
inline size_t CountThreads() { return ProcNumber("status", "Threads:"); }
// Mappings of shared-memory links and of RDMA queues.
size_t CountLinkMappings();
size_t HeapBytes();  // Allocated, and not yet freed.

}  // namespace neap::testing

#endif  // NEAP_TESTS_FAULTS_PROCESS_H_
