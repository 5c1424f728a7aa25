#include "transports/verbs/common.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <cerrno>
#include <limits>

#include "absl/strings/str_format.h"
#include "transports/users.h"

namespace neap::transports::verbs {
namespace {

constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

size_t ResourceLimit() {
  rlimit limit{};
  const bool known = getrlimit(RLIMIT_MEMLOCK, &limit) == 0;
  return known && limit.rlim_cur != RLIM_INFINITY ? limit.rlim_cur : kUnlimited;
}

}  // namespace

size_t LockedMemoryLimit() {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {};
  // In a rootless container the process may have the capability, but the kernel does not count it.
  const bool exempt = InFirstUserNamespace() && syscall(SYS_capget, &header, sets) == 0 &&
                      (sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0;
  return exempt ? kUnlimited : ResourceLimit();
}

absl::Status Failure(const std::string& what, int error) {
  const std::string text = "cannot " + what + ": " + core::ErrnoText(error);
  switch (error) {
    case ENOENT:
    case EACCES:
    case EPERM:
      return core::Forbidden(text + "; this user needs access to /dev/infiniband, and " +
                             "the modules ib_uverbs and rdma_ucm must be loaded");
    default:
      return SystemError(what, error);
  }
}

absl::Status OpenFailure(const std::string& what, int error) {
  absl::Status status = Failure(what, error);
  if (core::IsForbidden(status) || IsDescriptorShortage(error) || error == ENOMEM) return status;
  return core::Forbidden(std::string(status.message()) +
                         "; see the kernel's log, and check that no sandbox forbids it");
}

absl::Status PinFailure(const std::string& what, int error) {
  // With a limit of 0 the kernel says EPERM. In a container the capability may not count.
  const size_t limit = ResourceLimit();
  if ((error != ENOMEM && error != EPERM) || limit == kUnlimited) return Failure(what, error);
  return core::Fail(
      NEAP_LOCKED_MEMORY,
      absl::StrFormat("cannot %s: this process may lock only %d KiB of memory (RLIMIT_MEMLOCK); "
                      "raise that with `ulimit -l`, or with LimitMEMLOCK= in a systemd unit",
                      what, limit / core::kKiB));
}

ibv_mr* Pin(ibv_pd* pd, const core::Region& region, unsigned access, core::LinkMemory memory) {
  // Local buffers are read only after their completion, so the order of the writes does not matter.
  if ((access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)) == 0) {
    access |= IBV_ACCESS_RELAXED_ORDERING;
  }
  ibv_mr* mr = ibv_reg_mr_iova2(pd, region.data, region.size, region.address, access);
  if (mr != nullptr) memory.OnPinned(region.size);
  return mr;
}

bool Unpin(ibv_mr* mr, core::LinkMemory memory) {
  const size_t size = mr->length;
  // EIO says that the device was removed, and the kernel has let go of everything already.
  if (const int error = ibv_dereg_mr(mr); error != 0 && error != EIO) return false;
  memory.OnUnpinned(size);
  return true;
}

uint8_t AckTimeoutCode(Duration timeout) {
  constexpr Duration kUnit{4096};
  uint8_t code = 1;  // 0 would wait for ever.
  while (code < 31 && core::Doubled(kUnit, code) < timeout) ++code;
  return code;
}

void SetNonBlocking(int fd) { fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK); }

}  // namespace neap::transports::verbs
