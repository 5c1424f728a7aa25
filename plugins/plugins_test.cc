// The loader, and the two rings as the transports see them.
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "plugins/test_arena.h"
#include "plugins/test_pools.h"

namespace neap::plugins {
namespace {

using core::kKiB;
using core::kPageSize;
using Receives = std::vector<core::Receive>;

constexpr size_t kHeader = 40;

std::string Bundled(const std::string& name) { return TestPluginDirectory() + "/" + name + ".so"; }

// A new directory, in which `name`.so is a link to `target`.
std::string DirectoryWith(const std::string& name, const std::string& target) {
  std::string directory = testing::TempDir() + "pluginsXXXXXX";
  EXPECT_NE(mkdtemp(directory.data()), nullptr);
  EXPECT_EQ(symlink(target.c_str(), (directory + "/" + name + ".so").c_str()), 0);
  return directory;
}

absl::StatusOr<std::shared_ptr<const Plugin>> LoadSpoiled(const char* fault) {
  setenv("SPOILED_PLUGIN", Bundled("hns-dca").c_str(), 1);
  setenv("SPOILED_BY", fault, 1);
  return Plugin::Load("spoiled", Role::kPages, {"plugins"});
}

std::shared_ptr<const core::PoolFactory> FactoryOf(Role role,
                                                   const std::shared_ptr<const Plugin>& plugin) {
  core::ByEnum<Role, Choice> choices;
  choices[role].plugin = plugin;
  return NewPoolFactory(choices);
}

void ExpectRefused(const absl::Status& status, const std::string& text) {
  EXPECT_EQ(core::CodeOf(status), NEAP_BAD_PLUGIN) << text;
  EXPECT_NE(status.message().find(text), std::string::npos) << status;
}

std::string Complaint(const std::string& name, Role role, const OptionValues& values) {
  std::string text;
  for (const OptionError& error :
       (*Plugin::Load(name, role, {TestPluginDirectory()}))->Check(values)) {
    text += error.option + " " + error.text + ";";
  }
  return text;
}

TEST(Loader, AMissingPluginListsWhereItWasSought) {
  const absl::Status status = Plugin::Load("absent", Role::kPages, {"/one", "/two"}).status();
  ExpectRefused(status, "there is no absent.so in [/one, /two, ");

  // This program stands for the library, and Bazel starts it through a link.
  std::array<char, PATH_MAX> real{};
  ASSERT_NE(realpath(program_invocation_name, real.data()), nullptr);
  for (const std::string file : {program_invocation_name, real.data()}) {
    ExpectRefused(status, ", " + file.substr(0, file.rfind('/')) + "/neap");
  }
}

TEST(Loader, ANameIsNeverAPath) {
  for (const std::string& name : {std::string(), std::string("../neap/nsge"), Bundled("nsge"),
                                  std::string("nsge.so"), std::string("nsge\0x", 6)}) {
    ExpectRefused(Plugin::Load(name, Role::kRing, {TestPluginDirectory()}).status(),
                  "a name is letters");
  }
}

TEST(Loader, TheFirstFileFoundDecidesEvenIfItIsWrong) {
  const std::string first = DirectoryWith("nsge", Bundled("hns-dca"));
  EXPECT_TRUE(Plugin::Load("nsge", Role::kRing, {"/absent", TestPluginDirectory(), first}).ok());
  ExpectRefused(Plugin::Load("nsge", Role::kRing, {first, TestPluginDirectory()}).status(),
                first + "/nsge.so: its role is pages, not ring");
}

TEST(Loader, AFileThatCannotBeReachedIsNotPassedOver) {
  const auto load = [](const std::string& first) {
    return Plugin::Load("nsge", Role::kRing, {first, TestPluginDirectory()}).status();
  };
  ExpectRefused(load(DirectoryWith("nsge", "/absent")), "nsge.so: No such file");
  // It stands for a directory without rights, which would not stop root.
  ExpectRefused(load(DirectoryWith("loop", "loop.so") + "/loop.so"), "nsge.so: Too many levels");
}

TEST(Loader, RefusesFilesThatAreNotPlugins) {
  Dl_info library{};
  ASSERT_NE(dladdr(stdout, &library), 0);
  const auto load = [](const std::string& target) {
    return Plugin::Load("x", Role::kPages, {DirectoryWith("x", target)}).status();
  };
  ExpectRefused(load(library.dli_fname), "does not export neap_plugin_entry");
  ExpectRefused(load(testing::TempDir()), "not a regular file");
  const std::string empty = testing::TempDir() + "empty";
  std::fclose(std::fopen(empty.c_str(), "w"));
  ExpectRefused(load(empty), "file too short");
}

TEST(Loader, NamesWhatIsWrongWithATable) {
  ExpectRefused(LoadSpoiled("no_table").status(), "returned no table");
  ExpectRefused(LoadSpoiled("wrong_abi").status(), "version 99, and this library has version 1");
  ExpectRefused(LoadSpoiled("short_table").status(), "its table has 24 bytes");
  ExpectRefused(LoadSpoiled("unknown_role").status(), "its role, 17,");
  ExpectRefused(LoadSpoiled("no_free").status(), "lacks free_pages");
  ExpectRefused(LoadSpoiled("no_detach").status(), "lacks detach");
  ExpectRefused(LoadSpoiled("no_option_size").status(), "option_size");
  ExpectRefused(LoadSpoiled("bad_default").status(), "own default: depth must be from 1 to 2");
  EXPECT_TRUE(LoadSpoiled("long_table").ok());
}

TEST(Loader, ChecksRangesAndThenThePluginsOwnRules) {
  EXPECT_EQ(Complaint("nsge", Role::kRing, {{"fragment_size", 256 * kKiB}}),
            "fragment_size must be from 4KiB to 128KiB, not 256KiB;");
  EXPECT_EQ(Complaint("nsge", Role::kRing, {{"fragment_size", 5000}}),
            "fragment_size must be a multiple of the page size, 4KiB;");
  EXPECT_EQ(Complaint("mlx5-dbr", Role::kRecords, {{"colour", 1}}),
            "colour is not an option of this plugin, which has [cache_line, shrink, hysteresis];");
  EXPECT_EQ(Complaint("hns-dca", Role::kPages, {{"idle_time", 4000 * core::kSecond.count()}}),
            "idle_time must be from 0 to 3600s, not 4000s;");
  EXPECT_EQ(Complaint("hns-dca", Role::kPages, {{"min_size", 1 << 21}, {"max_size", 1 << 20}}),
            "min_size must not be more than max_size;");
  EXPECT_EQ(Complaint("hns-dca", Role::kPages, {{"max_size", kPageSize}}),
            "max_size must be 0, or at least unit_size;");
  EXPECT_EQ(Complaint("mlx5-icm", Role::kChunks, {{"region_size", 3 << 20}}),
            "region_size must be a power of two;");
}

class Host : public testing::Test {
 protected:
  TestArena arena_;
  TestClock clock_;
  core::PoolStats stats_;
};

TEST_F(Host, APluginStaysLoadedForAsLongAsItsMemory) {
  const auto loaded = [] {
    void* handle = dlopen(Bundled("mlx5-dbr").c_str(), RTLD_NOW | RTLD_NOLOAD);
    return handle != nullptr && dlclose(handle) == 0;
  };
  auto pool = *TestPools()->NewRecordPool(arena_, clock_, stats_, {});
  EXPECT_TRUE(loaded());
  EXPECT_TRUE(pool->Free(pool->Allocate(1), 1));
  pool.reset();
  EXPECT_FALSE(loaded());
}

TEST_F(Host, UnmapsWhatAPluginLeaks) {
  const auto plugin = *LoadSpoiled("leak");
  auto pool = *FactoryOf(Role::kPages, plugin)->NewPagePool(arena_, clock_, stats_, 0);
  std::vector<std::byte*> pages(200);
  ASSERT_EQ(pool->Allocate(pages), 200);
  pool.reset();
  EXPECT_EQ(arena_.mapped, 0);
}

TEST_F(Host, RefusesAnInstanceThatDescribesItselfWrongly) {
  const auto factory = FactoryOf(Role::kPages, *LoadSpoiled("hide_unit"));
  ExpectRefused(factory->NewPagePool(arena_, clock_, stats_, 0).status(), "reports no unit_size");
}

TEST_F(Host, GivesDeviceMemoryToChunkPoolsOnly) {
  arena_.device = true;
  EXPECT_EQ((*TestPools()->NewRecordPool(arena_, clock_, stats_, {}))->Allocate(1), nullptr);
  EXPECT_EQ(arena_.mapped, 0);
}

TEST_F(Host, LendsPagesForEachPostIfAPluginDoesNotAttach) {
  const auto plugin = *Plugin::Load("simple-pages", Role::kPages, {"examples/plugin"});
  const auto pool = *FactoryOf(Role::kPages, plugin)->NewPagePool(arena_, clock_, stats_, 0);
  uint64_t status = 0;
  const auto attachment = pool->NewAttachment(2, &status);
  EXPECT_EQ(attachment->Acquire().size(), 2);
  EXPECT_EQ(pool->footprint().in_use, 2 * kPageSize);
  attachment->Release(clock_.now);
  clock_.Idle(*pool, 2 * core::kSecond);
  EXPECT_EQ(arena_.mapped, 0);
}

class Rings : public Host {
 protected:
  // The pools grow a page at a time, so that a limit can fall anywhere in a fragment.
  Rings()
      : pages_(*TestPools()->NewPagePool(arena_, clock_, stats_, kPageSize)),
        chunks_(*TestPools()->NewChunkPool(arena_, clock_, stats_, {})) {}
  ~Rings() override { EXPECT_EQ(Held(), 0); }

  std::unique_ptr<core::Ring> Make(const std::string& name, const OptionValues& options,
                                   size_t header_size, uint32_t max_segments = 64) {
    return *TestPools(name, {{Role::kRing, options}})
                ->NewRing(*pages_, *chunks_, header_size, max_segments);
  }

  static Receives Take(core::Ring& ring, size_t count) {
    Receives receives(count);
    receives.resize(ring.Acquire(receives));
    return receives;
  }

  static std::vector<size_t> Sizes(const core::Receive& receive) {
    std::vector<size_t> sizes(receive.segment_count);
    for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = receive.segments[i].size;
    return sizes;
  }

  size_t Held() const { return pages_->footprint().in_use + chunks_->footprint().in_use; }

  std::unique_ptr<core::PagePool> pages_;
  std::unique_ptr<core::ChunkPool> chunks_;
};

TEST_F(Rings, AReceiveIsAHeaderAndItsPagesOrOneBlock) {
  const auto nsge = Make("nsge", {}, kHeader, 5);
  EXPECT_EQ(Sizes(Take(*nsge, 1)[0]), (std::vector<size_t>{kHeader, 4096, 4096, 4096, 4096}));
  EXPECT_EQ(nsge->geometry().max_segments, 5);
  const auto contiguous = Make("contiguous", {}, kHeader);
  EXPECT_EQ(Sizes(Take(*contiguous, 1)[0]), (std::vector<size_t>{kHeader, 16384}));
  EXPECT_EQ(contiguous->geometry().max_segments, 2);
}

TEST_F(Rings, TheFragmentShrinksToFitTheDeviceOrIsRefused) {
  EXPECT_EQ(Make("nsge", {}, kHeader, 3)->geometry().fragment_size, 8 * kKiB);
  EXPECT_EQ(Make("nsge", {}, 0, 3)->geometry().fragment_size, 12 * kKiB);
  EXPECT_EQ(Make("contiguous", {}, kHeader, 2)->geometry().fragment_size, 16 * kKiB);
  ExpectRefused(TestPools()->NewRing(*pages_, *chunks_, kHeader, 1).status(), "too few segments");
}

TEST_F(Rings, HeadersArePackedManyToAPage) {
  const auto ring = Make("contiguous", {}, kHeader);
  Take(*ring, kPageSize / kHeader);
  EXPECT_EQ(pages_->footprint().in_use, kPageSize);
  Take(*ring, 1);
  EXPECT_EQ(pages_->footprint().in_use, 2 * kPageSize);
}

TEST_F(Rings, FailureAtAnyPageKeepsOnlyWholeReceivesWithinTheCap) {
  const auto ring = Make("nsge", {}, kHeader);
  for (size_t cap = 0; cap <= 13; ++cap) {
    arena_.limit = cap * kPageSize;
    const Receives receives = Take(*ring, 8);
    const size_t whole = cap == 0 ? 0 : (cap - 1) / 4;
    EXPECT_EQ(receives.size(), whole) << cap;
    EXPECT_EQ(Held(), whole == 0 ? 0 : (1 + 4 * whole) * kPageSize) << cap;
    ring->Release(receives);
    ring->DropCache();
    EXPECT_EQ(Held(), 0) << cap;
  }
}

TEST_F(Rings, AShortMessageReturnsItsUntouchedPagesAtOnceAndComesBackWhole) {
  const auto ring = Make("nsge", {}, kHeader);
  Receives receives = Take(*ring, 1);
  ring->Trim(receives[0], kHeader + kPageSize + 1);
  EXPECT_EQ(Sizes(receives[0]), (std::vector<size_t>{kHeader, kPageSize, 1}));
  EXPECT_EQ(Held(), 3 * kPageSize);
  ring->Trim(receives[0], SIZE_MAX);  // A length from the wire can never lengthen it.
  EXPECT_EQ(Sizes(receives[0]), (std::vector<size_t>{kHeader, kPageSize, 1}));
  ring->Release(receives);
  EXPECT_EQ(Sizes(Take(*ring, 1)[0]), (std::vector<size_t>{kHeader, 4096, 4096, 4096, 4096}));
  EXPECT_EQ(Held(), 5 * kPageSize);
}

TEST_F(Rings, OneByteHoldsAWholeBlockButOnlyOnePage) {
  for (const auto& [name, held] : {std::pair{"nsge", kPageSize}, {"contiguous", 16 * kKiB}}) {
    const auto ring = Make(name, {}, 0);
    Receives receives = Take(*ring, 1);
    ring->Trim(receives[0], 1);
    EXPECT_EQ(Held(), held) << name;
    ring->Release(receives);
    EXPECT_EQ(Sizes(Take(*ring, 1)[0])[0], held) << name;
  }
}

TEST_F(Rings, ReceivesOfEveryFragmentSizeKeepTheirOwnGeometryAndBytes) {
  std::vector<std::unique_ptr<core::Ring>> rings;
  Receives receives;
  for (size_t pages = 1; pages <= 32; ++pages) {
    rings.push_back(Make("nsge", {{"fragment_size", pages * kPageSize}}, 0));
    const core::Receive& receive = receives.emplace_back(Take(*rings.back(), 1)[0]);
    for (const core::Segment& page : std::span(receive.segments, receive.segment_count)) {
      std::memset(const_cast<void*>(page.data), static_cast<int>(pages), page.size);
    }
  }
  for (size_t pages = 1; pages <= 32; ++pages) {
    std::string bytes;
    const core::Receive& receive = receives[pages - 1];
    for (const core::Segment& page : std::span(receive.segments, receive.segment_count)) {
      bytes.append(static_cast<const char*>(page.data), page.size);
    }
    EXPECT_TRUE(bytes == std::string(pages * kPageSize, static_cast<char>(pages))) << pages;
  }
}

TEST_F(Rings, TheCacheIsBoundedAndServesTheNextRefill) {
  for (const char* name : {"nsge", "contiguous"}) {
    const auto ring = Make(name, {{"cache_size", 70 * kKiB}}, 0);
    ring->Release(Take(*ring, 100));
    EXPECT_EQ(Held(), 64 * kKiB) << name;
    const Receives again = Take(*ring, 4);
    ring->DropCache();
    EXPECT_EQ(Held(), 64 * kKiB) << name;
    ring->Release(again);
    ring->DropCache();
    EXPECT_EQ(Held(), 0) << name;
  }
}

TEST_F(Rings, TeardownReturnsPostedTrimmedAndCachedReceivesOfAnOddSize) {
  for (const char* name : {"nsge", "contiguous"}) {
    auto ring = Make(name, {{"fragment_size", 12 * kKiB}}, kHeader);
    Receives receives = Take(*ring, 4);
    ring->Trim(receives[0], 0);
    ring->Trim(receives[1], 5000);
    ring->Release(std::span(receives).last(1));
    ring.reset();
    EXPECT_EQ(Held(), 0) << name;
  }
}

TEST_F(Rings, RefillsToTheTopOnceAtTheWatermark) {
  const auto ring = Make("nsge", {{"refill_percent", 50}}, 0);
  EXPECT_EQ(ring->RefillCount(33, 64), 0);
  EXPECT_EQ(ring->RefillCount(32, 64), 32);
  EXPECT_EQ(ring->RefillCount(0, 1), 1);
  EXPECT_EQ(ring->RefillCount(80, 64), 0);
}

}  // namespace
}  // namespace neap::plugins
