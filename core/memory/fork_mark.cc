#include "core/memory/fork_mark.h"

#include <sys/mman.h>

#include <cerrno>

#include "core/base/base.h"

namespace neap::core {

ForkMark::~ForkMark() {
  if (page_ != nullptr) munmap(page_, kPageSize);
}

absl::Status ForkMark::Set() {
  void* page = mmap(nullptr, kPageSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr)
    return Fail(NEAP_NO_MEMORY, "cannot map a page: " + ErrnoText(errno));
  }
  page_ = static_cast<bool*>(page);
  if (madvise(page, kPageSize, MADV_WIPEONFORK) != 0) {
    return Fail(NEAP_SYSTEM_ERROR, "cannot guard against fork() with MADV_WIPEONFORK: " +
                                       ErrnoText(errno) + "; Neap needs Linux 4.14 or later");
  }
  page_[kPlace] = true;
  return absl::OkStatus();
}

}  // namespace neap::core
