#include "deploy/machine.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "core/base/base.h"

namespace neap::deploy {
namespace {

using core::kMiB;

class Machine : public ::testing::Test {
 protected:
  void Write(const std::string& path, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root_ + path).parent_path());
    std::ofstream(root_ + path) << text << "\n";
  }
  void Limit(const std::string& path, size_t bytes) { Write(path, std::to_string(bytes)); }
  void ExpectLimit(size_t bytes, const std::string& cgroup) {
    const MemoryLimit limit = ReadMemoryLimit(root_);
    EXPECT_EQ(limit.bytes, bytes);
    EXPECT_EQ(limit.doubt, "");
    EXPECT_EQ(limit.cgroup, cgroup.empty() ? "" : root_ + cgroup);
  }

  const std::string root_ =
      ::testing::TempDir() + ::testing::UnitTest::GetInstance()->current_test_info()->name();
  const size_t whole_ = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * core::SystemPageSize();
};

TEST_F(Machine, WithoutCgroupsTheLimitIsItsMemory) {
  Write("/proc/self/mountinfo", "21 1 8:1 / / rw - ext4 /dev/sda1 rw");
  ExpectLimit(whole_, "");
}

TEST_F(Machine, AFileThatCannotBeReadIsNotTakenForNoLimit) {
  EXPECT_EQ(ReadMemoryLimit(root_).doubt,
            "cannot read /proc/self/mountinfo: No such file or directory");
  Write("/proc/self/cgroup", "0::/");
  Write("/proc/self/mountinfo", "30 21 0:26 / /cgroup rw - cgroup2 cgroup2 rw");
  Write("/cgroup/memory.max/other", "");
  EXPECT_EQ(ReadMemoryLimit(root_).doubt, "cannot read /cgroup/memory.max: Is a directory");
}

TEST_F(Machine, TheLowestLimitOnTheWayUpCounts) {
  Write("/proc/self/cgroup", "0::/pods/one:a/server");
  Write("/proc/self/mountinfo",
        "21 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        "30 21 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate");
  Write("/sys/fs/cgroup/pods/one:a/server/memory.max", "max");
  ExpectLimit(whole_, "");
  Limit("/sys/fs/cgroup/pods/memory.max", 200 * kMiB);
  Limit("/sys/fs/cgroup/pods/one:a/memory.max", 100 * kMiB);
  Limit("/sys/fs/cgroup/pods/other/memory.max", 50 * kMiB);
  ExpectLimit(100 * kMiB, "/sys/fs/cgroup/pods/one:a");
}

TEST_F(Machine, AContainerWithANamespaceFindsItsLimitAtTheTop) {
  Write("/proc/self/cgroup", "0::/");
  Write("/proc/self/mountinfo", R"(30 21 0:26 / /my\040cgroup ro - cgroup2 cgroup rw)");
  Limit("/my cgroup/memory.max", 128 * kMiB);
  ExpectLimit(128 * kMiB, "/my cgroup");
  Write("/proc/self/cgroup", "0::/../elsewhere");
  ExpectLimit(whole_, "");
}

TEST_F(Machine, VersionOneIsFoundWhereOnlyAPartIsMounted) {
  Write("/proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/");
  Write("/proc/self/mountinfo",
        "31 21 0:27 /docker/ab /near ro - cgroup cgroup rw,memory\n"
        "32 21 0:28 /other /cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
        "33 21 0:27 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory");
  Limit("/near/memory.limit_in_bytes", kMiB);
  Write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  ExpectLimit(whole_, "");
  Limit("/sys/fs/cgroup/memory/memory.limit_in_bytes", 64 * kMiB);
  ExpectLimit(64 * kMiB, "/sys/fs/cgroup/memory");
}

TEST_F(Machine, HugePagesCountUnlessTheyAreTurnedOff) {
  const std::string directory = "/sys/kernel/mm/transparent_hugepage";
  EXPECT_EQ(ReadHugePageSize(root_), 0);
  Limit(directory + "/hpage_pmd_size", 2 * kMiB);
  Write(directory + "/enabled", "always [madvise] never");
  EXPECT_EQ(ReadHugePageSize(root_), 2 * kMiB);
  Write(directory + "/enabled", "always madvise [never]");
  EXPECT_EQ(ReadHugePageSize(root_), 0);
}

}  // namespace
}  // namespace neap::deploy
