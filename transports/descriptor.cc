#include "transports/descriptor.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>

#include "absl/strings/cord.h"

namespace neap::transports {
namespace {

constexpr absl::string_view kShortageKey = "neap.descriptor_shortage";

// Zero for anything else: an epoll set, a timer and their like all share one inode.
ino_t InodeOfSocketOrDevice(int fd) {
  // ThreadSanitizer would take fstat() for a race with CivetWeb's close(), which waits for a flag
  // that it cannot see.
  struct statx file {};
  if (statx(fd, "", AT_EMPTY_PATH, STATX_TYPE | STATX_INO, &file) != 0) return 0;
  return S_ISSOCK(file.stx_mode) || S_ISCHR(file.stx_mode) ? file.stx_ino : 0;
}

}  // namespace

void HangUp(Descriptor socket) { shutdown(socket.get(), SHUT_RDWR); }

InheritedFd::InheritedFd(int fd) : fd_(fd), inode_(InodeOfSocketOrDevice(fd)) {}

void InheritedFd::CloseInChild() {
  if (inode_ != 0 && InodeOfSocketOrDevice(fd_) == inode_) close(fd_);
  inode_ = 0;  // A grandchild inherits this too.
}

// The last says that too many are on their way to other processes.
bool IsDescriptorShortage(int error) {
  return error == EMFILE || error == ENFILE || error == ETOOMANYREFS;
}

absl::Status SystemError(const std::string& what, int error) {
  const std::string text = "cannot " + what + ": " + core::ErrnoText(error);
  if (!IsDescriptorShortage(error)) return core::Fail(NEAP_SYSTEM_ERROR, text);
  absl::Status status =
      core::Fail(NEAP_SYSTEM_ERROR, text + "; raise the limit on descriptors (ulimit -n)");
  status.SetPayload(kShortageKey, absl::Cord());
  return status;
}

absl::Status SandboxError(const std::string& what, int error, const char* needed) {
  if (error != EPERM && error != EACCES && error != ENOSYS && error != EAFNOSUPPORT &&
      error != EPROTONOSUPPORT) {
    return SystemError(what, error);
  }
  return core::Forbidden("cannot " + what + ": " + core::ErrnoText(error) +
                         "; the kernel, and any sandbox around this process, must allow " + needed);
}

absl::Status IpSocketError(bool v6, int error) {
  return v6 ? SandboxError("create an IPv6 socket", error, "AF_INET6")
            : SandboxError("create an IPv4 socket", error, "AF_INET");
}

absl::Status UnlessShortage(absl::Status absent) {
  std::array<Descriptor, 4> probes;
  for (Descriptor& probe : probes) {
    probe = Descriptor(eventfd(0, EFD_CLOEXEC));
    if (!probe.valid() && IsDescriptorShortage(errno))
      return SystemError("look for devices", errno);
  }
  return absent;
}

void CountShortage(const absl::Status& status, core::LinkStats& stats) {
  if (status.GetPayload(kShortageKey)) stats.descriptor_shortages.Add();
}

}  // namespace neap::transports
