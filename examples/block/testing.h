// What the block device's unit tests share. They are linked so that Faults sees their system calls.
#ifndef NEAP_EXAMPLES_BLOCK_TESTING_H_
#define NEAP_EXAMPLES_BLOCK_TESTING_H_

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <thread>

#include "examples/store/fails_with.h"

namespace block {

using store::FailsWith;

inline void Await(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::milliseconds(2));
}

// What befalls one kind of system call. Any thread.
struct Fault {
  // Returns the errno value to fail with, or 0.
  int Strike() {
    ++calls;
    if (hold_next.exchange(false)) {
      holding = true;
      Await([this] { return !holding; });
    }
    return error;
  }
  void AwaitHeld() const {
    Await([this] { return holding.load(); });
  }
  void Clear() { calls = error = 0, hold_next = holding = false; }

  std::atomic<int> calls;
  std::atomic<int> error;
  std::atomic<bool> hold_next;
  std::atomic<bool> holding;  // Clear it to let the call go on.
};

inline struct Faults {
  Fault sync, write, fallocate;
} faults;

// Gives each test a file name of its own, and a disk that works.
class DiskTest : public testing::Test {
 protected:
  DiskTest() {
    for (Fault* fault : {&faults.sync, &faults.write, &faults.fallocate}) fault->Clear();
  }
  ~DiskTest() override { std::filesystem::remove(path_); }

  std::string OnDisk(size_t offset, size_t length) const {
    std::string bytes(length, '?');
    std::ifstream(path_)
        .seekg(static_cast<std::streamoff>(offset))
        .read(bytes.data(), static_cast<std::streamsize>(length));
    return bytes;
  }

  const std::string path_ =
      testing::TempDir() + testing::UnitTest::GetInstance()->current_test_info()->name();
};

}  // namespace block

#endif  // NEAP_EXAMPLES_BLOCK_TESTING_H_
