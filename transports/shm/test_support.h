// What the kernel says of this process, and a server in another one.
#ifndef NEAP_TRANSPORTS_SHM_TEST_SUPPORT_H_
#define NEAP_TRANSPORTS_SHM_TEST_SUPPORT_H_

#include <dirent.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <fstream>
#include <span>
#include <string>
#include <vector>

#include "core/base/base.h"
#include "tests/conformance/harness.h"

namespace neap::testing {

inline constexpr uint16_t kService = 4000;

struct LinkFile {
  uint64_t inode;
  std::span<std::byte> bytes;
};

// Each memfd of a link once, even if both its ends are in this process.
inline std::vector<LinkFile> LinkFiles() {
  std::vector<LinkFile> files;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:neap-link") == std::string::npos) continue;
    const uint64_t start = std::stoull(line, nullptr, 16);
    const uint64_t end = std::stoull(line.substr(line.find('-') + 1), nullptr, 16);
    const uint64_t inode = std::stoull(line.substr(line.find(' ', line.find(':'))));
    if (std::ranges::count(files, inode, &LinkFile::inode) != 0) continue;
    files.push_back({inode, {reinterpret_cast<std::byte*>(start), end - start}});
  }
  return files;
}

// What those files hold, whichever process touched it. This is their block count, which cannot be
// asked for without a descriptor or a privilege.
inline size_t LinkBytes() {
  size_t pages = 0;
  for (const LinkFile& file : LinkFiles()) {
    std::vector<unsigned char> present(file.bytes.size() / core::kPageSize);
    NEAP_ASSERT(mincore(file.bytes.data(), file.bytes.size(), present.data()) == 0);
    pages += std::ranges::count(present, 1);
  }
  return pages * core::kPageSize;
}

inline size_t CountDescriptors() {
  size_t count = 0;
  DIR* directory = opendir("/proc/self/fd");
  while (readdir(directory) != nullptr) ++count;
  closedir(directory);
  return count;
}

// The value of one series in a node's metrics.
inline uint64_t Metric(const Node& node, const std::string& series) {
  const std::string text = node.metrics_text();
  const size_t at = text.find("\n" + series + " ");
  NEAP_ASSERT(at != std::string::npos);
  return static_cast<uint64_t>(std::stod(text.substr(at + series.size() + 2)));
}

// Echoes each message that has a header. Start it before any node, which it would inherit.
class ServerProcess {
 public:
  ServerProcess() {
    std::array<int, 2> ends{};
    NEAP_ASSERT(pipe(ends.data()) == 0);
    pid_ = fork();
    NEAP_ASSERT(pid_ >= 0);
    if (pid_ == 0) Serve(ends[1]);
    close(ends[1]);
    std::array<char, 64> text{};
    NEAP_ASSERT(read(ends[0], text.data(), text.size() - 1) > 0);
    close(ends[0]);
    address_ = text.data();
  }
  ~ServerProcess() { Kill(); }

  const std::string& address() const { return address_; }
  void Stop() const {
    kill(pid_, SIGSTOP);
    waitpid(pid_, nullptr, WUNTRACED);
  }
  void Continue() const { kill(pid_, SIGCONT); }
  void Kill() {
    if (pid_ == 0) return;
    kill(pid_, SIGKILL);
    waitpid(std::exchange(pid_, 0), nullptr, 0);
  }

 private:
  [[noreturn]] static void Serve(int report) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    Node node = Cluster::Open({}).value();
    const Port port = node.Bind(kService).value();
    const std::string address = node.Listen().value().front();
    NEAP_ASSERT(write(report, address.data(), address.size()) > 0);
    for (;;) {
      for (Event& event : node.Poll(kForever)) {
        if (event.type() != EventType::kMessage || event.details().empty()) continue;
        NEAP_ASSERT(port.Send(event.peer(), event.remote_port(), AsBytes(event.ToString())).ok());
      }
    }
  }

  pid_t pid_ = 0;
  std::string address_;
};

}  // namespace neap::testing

#endif  // NEAP_TRANSPORTS_SHM_TEST_SUPPORT_H_
