// File descriptors: owning them, sharing them with a child of fork(), and running out of them.
#ifndef NEAP_TRANSPORTS_DESCRIPTOR_H_
#define NEAP_TRANSPORTS_DESCRIPTOR_H_

#include <sys/types.h>
#include <unistd.h>

#include <string>
#include <utility>

#include "core/base/stats.h"
#include "core/base/status.h"

namespace neap::transports {

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (valid()) close(fd_);
  }

  bool valid() const { return fd_ >= 0; }
  int get() const { return fd_; }

 private:
  int fd_ = -1;
};

// Closes a socket so that the other end notices, even if a child of fork() has a copy.
void HangUp(Descriptor socket);

// Remembers a descriptor that it does not own, so that a child of fork() can close its copy.
class InheritedFd {
 public:
  InheritedFd() = default;
  explicit InheritedFd(int fd);

  // Only a socket or a device, and only if the child has not put the number to another use.
  void CloseInChild();

 private:
  int fd_ = -1;
  ino_t inode_ = 0;
};

// These take an errno.
bool IsDescriptorShortage(int error);
// "cannot `what`", with the cause, and for a shortage the fix.
absl::Status SystemError(const std::string& what, int error);
// The same for a call that a transport cannot do without, such as making its kind of socket. If the
// host refuses such calls altogether, the result is core::Forbidden(), and asks for `needed`.
absl::Status SandboxError(const std::string& what, int error, const char* needed);
// For a failure to make an IP socket of this family.
absl::Status IpSocketError(bool v6, int error);

// For libraries that take a shortage for the absence of a device: `absent`, unless so few
// descriptors are left that it cannot be believed.
absl::Status UnlessShortage(absl::Status absent);

// Counts `status` if SystemError() made it of a shortage.
void CountShortage(const absl::Status& status, core::LinkStats& stats);

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_DESCRIPTOR_H_
