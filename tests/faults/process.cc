#include "tests/faults/process.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <stdexcept>

namespace neap::testing {
namespace {

int CountFailures() {
  return ::testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count();
}

pid_t Fork() {
  std::fflush(stdout);
  const pid_t pid = fork();
  Require(pid >= 0, "a child is forked");
  return pid;
}

}  // namespace

void Require(bool condition, std::string_view what) {
  if (!condition) throw std::runtime_error("it is not so that " + std::string(what));
}

Child::Child(const std::function<void()>& body) : pid_(Fork()) {
  if (pid_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const int inherited = CountFailures();
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << "in a child: " << error.what();
  }
  _exit(CountFailures() == inherited ? 0 : 1);
}

void Child::Reap(int options) {
  int status = 0;
  if (pid_ == 0 || waitpid(pid_, &status, options) != pid_ || WIFSTOPPED(status)) return;
  pid_ = 0;
  EXPECT_TRUE(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL))
      << "a child has failed, with the wait status " << status;
}

bool Child::done() {
  Reap(WNOHANG);
  return pid_ == 0;
}

void Child::Freeze() {
  Require(pid_ != 0 && kill(pid_, SIGSTOP) == 0, "the child can be stopped");
  Reap(WUNTRACED);
}

void Child::Thaw() const { Require(pid_ != 0 && kill(pid_, SIGCONT) == 0, "the child goes on"); }

void Child::Kill() {
  if (pid_ != 0) kill(pid_, SIGKILL);
  Reap(0);
}

void SleepUntilKilled() {
  for (;;) pause();
}

Limit::Limit(int resource, rlim_t value) : resource_(resource) {
  getrlimit(resource, &before_);
  const rlimit limit{value, before_.rlim_max};
  Require(setrlimit(resource, &limit) == 0, "the hard limit allows " + std::to_string(value));
}

std::vector<int> OpenDescriptors() {
  std::vector<int> fds;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    fds.push_back(std::stoi(entry.path().filename()));
  }
  std::erase_if(fds, [](int fd) { return fcntl(fd, F_GETFD) < 0; });  // The listing's own.
  return fds;
}

size_t ProcNumber(const std::string& file, std::string_view label) {
  std::ifstream lines("/proc/self/" + file);
  Require(lines.is_open(), file + " can be read");
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(label)) return std::stoull(line.substr(label.size()));
  }
  return 0;
}

size_t CountLinkMappings() {
  std::ifstream lines("/proc/self/maps");
  size_t count = 0;
  for (std::string line; std::getline(lines, line);) {
    if (line.find("memfd:neap") != std::string::npos ||
        line.find("infiniband/uverbs") != std::string::npos) {
      ++count;
    }
  }
  return count;
}

size_t HeapBytes() {
  const struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

}  // namespace neap::testing
