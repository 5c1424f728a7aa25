#include "transports/users.h"

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

namespace neap::transports {
namespace {

// The kernel's fixed number for it.
constexpr ino_t kFirstUserNamespace = 0xeffffffd;

uid_t OverflowUser() {
  uid_t user = 0;
  return std::ifstream("/proc/sys/kernel/overflowuid") >> user ? user : 65534;
}

}  // namespace

bool InFirstUserNamespace() {
  struct stat space {};
  if (stat("/proc/self/ns/user", &space) == 0) return space.st_ino == kFirstUserNamespace;
  return access("/proc/self/ns", F_OK) == 0;  // The kernel has no user namespaces.
}

bool NamesOneUser(uid_t user) { return InFirstUserNamespace() || user != OverflowUser(); }

bool IsOwnUserOrRoot(uid_t user) { return (user == geteuid() || user == 0) && NamesOneUser(user); }

}  // namespace neap::transports
