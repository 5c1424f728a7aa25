#include "transports/verbs/common.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

namespace neap::transports::verbs {
namespace {

// Its creator has every capability there, as root of a rootless container has.
[[noreturn]] void ExitWithLimitInUserNamespace() {
  const rlimit limit{16 * core::kKiB, 16 * core::kKiB};
  if (setrlimit(RLIMIT_MEMLOCK, &limit) != 0 || unshare(CLONE_NEWUSER) != 0) _exit(1);
  _exit(static_cast<int>(LockedMemoryLimit() / core::kKiB));
}

TEST(LockedMemoryLimit, HoldsInAUserNamespaceDespiteTheCapability) {
  EXPECT_EXIT(ExitWithLimitInUserNamespace(), testing::ExitedWithCode(16), "");
}

}  // namespace
}  // namespace neap::transports::verbs
