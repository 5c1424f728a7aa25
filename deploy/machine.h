// What the kernel says of the memory that this process may use. Any thread.
//
// `root` is put before every path, for tests.
#ifndef NEAP_DEPLOY_MACHINE_H_
#define NEAP_DEPLOY_MACHINE_H_

#include <cstddef>
#include <string>

namespace neap::deploy {

struct MemoryLimit {
  // A line for the log and the doctor, with the fix if the budget is above it.
  std::string Judge(size_t budget) const;

  size_t bytes = 0;
  std::string cgroup;  // The directory of the one that sets it, or empty if it is the machine's.
  std::string doubt;   // If not empty, why there may be a lower limit.
};

// The lowest limit of the process's cgroup and those above it, of version 2 or 1, or else the
// machine's memory.
MemoryLimit ReadMemoryLimit(const std::string& root = {});

// 0 if the system gives no transparent huge pages.
size_t ReadHugePageSize(const std::string& root = {});

}  // namespace neap::deploy

#endif  // NEAP_DEPLOY_MACHINE_H_
