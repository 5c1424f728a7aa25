#include "examples/block/volume.h"

#include <sys/stat.h>

#include <cerrno>

#include "examples/block/testing.h"

namespace block {
namespace {

constexpr size_t kSize = 1 << 20;

class VolumeTest : public DiskTest {
 protected:
  static void Fill(const Volume& volume) {
    const std::string bytes(kSize, 'x');
    volume.Write(0, {{{bytes.data(), bytes.size()}}});
  }
  size_t Allocated() const {
    struct stat status {};
    EXPECT_EQ(stat(path_.c_str(), &status), 0);
    return status.st_blocks * 512;
  }
};

TEST_F(VolumeTest, CreatesASparseFileAndKeepsWhatOneHolds) {
  {
    const Volume volume(path_, kSize);
    EXPECT_EQ(std::filesystem::file_size(path_), kSize);
    EXPECT_LT(Allocated(), kSize / 2);
    Fill(volume);
  }
  const Volume again(path_, kSize);
  EXPECT_EQ(OnDisk(0, kSize), std::string(kSize, 'x'));
}

TEST_F(VolumeTest, LeavesAFileOfAnotherSizeAlone) {
  std::ofstream(path_) << "precious";
  for (const size_t size : {size_t{4}, kSize}) {
    EXPECT_TRUE(FailsWith("has 8 bytes", [&] { const Volume volume(path_, size); }));
  }
  EXPECT_EQ(std::filesystem::file_size(path_), 8);
}

TEST_F(VolumeTest, RefusesASecondServer) {
  const Volume first(path_, kSize);
  EXPECT_TRUE(FailsWith("in use by another server", [&] { const Volume second(path_, kSize); }));
}

TEST_F(VolumeTest, ZeroesExactlyItsRangeWithOrWithoutFallocate) {
  const Volume volume(path_, kSize);
  for (const int error : {0, EOPNOTSUPP}) {
    for (const bool may_trim : {false, true}) {
      faults.fallocate.error = error;
      Fill(volume);
      volume.Zero(3, kSize - 8, may_trim);
      EXPECT_TRUE(OnDisk(0, kSize) == "xxx" + std::string(kSize - 8, '\0') + "xxxxx");
      EXPECT_EQ(Allocated() < kSize / 2, may_trim && error == 0);
    }
  }
}

TEST_F(VolumeTest, TrimGivesSpaceBackWhereItCan) {
  const Volume volume(path_, kSize);
  Fill(volume);
  faults.fallocate.error = EOPNOTSUPP;
  volume.Trim(0, kSize);
  faults.fallocate.error = EIO;
  EXPECT_TRUE(FailsWith("cannot trim", [&] { volume.Trim(0, kSize); }));
  faults.fallocate.error = 0;
  volume.Trim(0, kSize);
  EXPECT_LT(Allocated(), kSize / 2);
  EXPECT_EQ(std::filesystem::file_size(path_), kSize);
}

TEST_F(VolumeTest, OnlyARunThatSyncedAtItsEndIsClean) {
  uint64_t run = 0;
  {
    Volume volume(path_, kSize);
    EXPECT_EQ(volume.clean_run(), 0);
    run = volume.run();
    volume.Finish();
  }
  {
    Volume volume(path_, kSize);
    EXPECT_EQ(volume.clean_run(), run);
    EXPECT_NE(volume.run(), run);
    faults.sync.error = EIO;
    EXPECT_TRUE(FailsWith("cannot sync", [&] { volume.Sync(); }));
    faults.sync.error = 0;
    EXPECT_TRUE(FailsWith("cannot sync", [&] { volume.Finish(); }));
  }
  EXPECT_EQ(Volume(path_, kSize).clean_run(), run);
}

}  // namespace
}  // namespace block
