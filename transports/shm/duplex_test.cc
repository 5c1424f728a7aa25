// One side of a link's shared memory against the other: a recorded one, and one on another thread.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <fstream>
#include <random>
#include <thread>

#include "absl/strings/escaping.h"
#include "transports/shm/duplex_rig.h"
#include "transports/shm/rendezvous.h"

// ThreadSanitizer goes by addresses, so it sees no race between two mappings of a file. Here all
// who map a link's file at the same time get the same mapping.
namespace {
void* shared_mapping = nullptr;
int shared_users = 0;
}  // namespace

extern "C" {
void* __real_mmap(void* at, size_t size, int rights, int flags, int fd, off_t offset);
int __real_munmap(void* at, size_t size);

void* __wrap_mmap(void* at, size_t size, int rights, int flags, int fd, off_t offset) {
  if (fd < 0) return __real_mmap(at, size, rights, flags, fd, offset);
  if (shared_users++ == 0) shared_mapping = __real_mmap(at, size, rights, flags, fd, offset);
  return shared_mapping;
}
int __wrap_munmap(void* at, size_t size) {
  if (shared_users == 0 || at != shared_mapping) return __real_munmap(at, size);
  return --shared_users != 0 ? 0 : __real_munmap(at, size);
}
}

namespace neap::transports::shm {
namespace {

using Found = RingReader::Found;
using Texts = std::vector<std::string>;

// A head and a payload. Its middle is zeroes, which a recording leaves out.
std::string Marked(const std::string& name, size_t size) {
  std::string bytes = "head of " + name;
  bytes.resize(kHeadSize, '.');
  if (size == 0) return bytes;
  return bytes + "<" + name + std::string(size - 2 * name.size() - 2, '\0') + name + ">";
}

Arrival PassThroughSocket(const std::string& packet, shm::Setup& setup) {
  std::array<int, 2> ends{};
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
  const Descriptor from(ends[0]);
  const Descriptor to(ends[1]);
  EXPECT_GT(write(from.get(), packet.data(), packet.size()), 0);
  Descriptor memfd;
  return ReceiveSetup(to, setup, memfd);
}

// Offsets are spelled out, since the constants of layout.h are under test.
class VersionOne : public ::testing::Test {
 protected:
  // Makes the recorded dialler's stores of the next step, and returns what the acceptor then reads.
  Texts Step() {
    for (std::string line; std::getline(recording_, line) && !line.empty();) {
      const std::string bytes = absl::HexStringToBytes(line.substr(line.find(' ') + 1));
      EXPECT_GT(pwrite(memfd_.get(), bytes.data(), bytes.size(), std::stol(line, nullptr, 16)), 0);
    }
    Duplex& duplex = acceptor_.duplex();
    duplex.Serve();
    Texts texts;
    for (Record record; duplex.Pop(record) == Found::kRecord;) {
      texts.push_back(DuplexRig::BytesOf(record));
    }
    duplex.ReleaseAllRead();
    return texts;
  }
  uint64_t WordAt(off_t offset) const {
    uint64_t word = 0;
    EXPECT_GT(pread(memfd_.get(), &word, sizeof word, offset), 0);
    return word;
  }

  std::ifstream recording_{"tests/compatibility/testdata/layout_v1.txt"};
  Descriptor memfd_{memfd_create("neap-link", MFD_CLOEXEC | MFD_ALLOW_SEALING)};
  DuplexRig acceptor_;
};

TEST_F(VersionOne, ARecordedDiallerIsUnderstood) {
  std::string line;
  while (std::getline(recording_, line) && line.starts_with('#')) {
  }
  shm::Setup offer;
  ASSERT_EQ(PassThroughSocket(absl::HexStringToBytes(line), offer), Arrival::kSetup);
  ASSERT_EQ(ftruncate(memfd_.get(), 393216), 0);
  ASSERT_EQ(fcntl(memfd_.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), 0);
  acceptor_.Accept(memfd_, offer);
  std::getline(recording_, line);
  const off_t status = offer.records[0][2];
  const off_t released = offer.records[1][1];

  // It wants the medium ring, and sleeps.
  EXPECT_EQ(Step(), (Texts{Marked("empty", 0), Marked("short", 16), Marked("longer", 1023),
                           Marked("aligned", 1024), Marked("page", 3000)}));
  EXPECT_EQ(WordAt(released), 5376);
  EXPECT_EQ(WordAt(status + 8), 2);
  EXPECT_FALSE(acceptor_.duplex().TakeBell(kRoom));
  EXPECT_TRUE(acceptor_.duplex().TakeBell(kData));

  // It changes rings, and wants the large one.
  EXPECT_EQ(Step(), (Texts{Marked("wrapped", 2000), Marked("medium", 20000), Marked("small", 20),
                           Marked("instead", 100)}));
  EXPECT_EQ(WordAt(released + 8), 20288);
  EXPECT_EQ(WordAt(status + 16), 2);
  EXPECT_EQ(Step(), Texts{Marked("large", 100000)});
  EXPECT_EQ(WordAt(released + 16), 100096);

  // The other direction is where that dialler looks for it.
  ASSERT_TRUE(acceptor_.Push(kSmall, Marked("answer", 0)));
  ASSERT_TRUE(acceptor_.Push(kSmall, Marked("answer", 16)));
  EXPECT_EQ(WordAt(38912 + 64), 0x1'80000010);
}

TEST(SetupPacket, OneOfAnotherVersionMayHaveAnyLength) {
  for (const size_t size : {12, 40, 4000}) {
    std::string packet = "neap-shm\x02";
    packet.resize(size);
    shm::Setup setup;
    EXPECT_EQ(PassThroughSocket(packet, setup), Arrival::kSetup) << size;
    EXPECT_EQ(setup.version, 2);
  }
}

// A rig whose room for larger rings is taken by other links.
class Crowd : public ::testing::Test {
 protected:
  static constexpr size_t kRing = TierSize(kMedium, kMinRingSize);
  struct Other final : RingHolder {
    core::Time Review(core::Time, core::Urgency) override { return core::kNever; }
    bool has_rings() const override { return false; }
  };

  Crowd() { reader_.Accept(memfd_, writer_.Dial(memfd_)); }

  void Carry(size_t bytes) {
    for (size_t carried = 0; carried < bytes; carried += 2 * core::kKiB) {
      ASSERT_TRUE(writer_.Push(kMedium, Marked("text", 2 * core::kKiB)));
      reader_.duplex().Serve();
      Record record;
      ASSERT_EQ(reader_.duplex().Pop(record), Found::kRecord);
      reader_.duplex().ReleaseAllRead();
    }
  }
  // Leaves the first of the others in line.
  void Fill() {
    while (writer_.pool().Promise(others_[0], kRing)) {
    }
  }
  void Pass(core::Duration time) {
    writer_.Shrink({}, core::Urgency::kRoutine);
    writer_.Shrink(time, core::Urgency::kRoutine);
  }

  Descriptor memfd_;
  DuplexRig writer_;
  DuplexRig reader_;
  std::array<Other, 3> others_;
};

TEST_F(Crowd, ARingThatHasPaidForItselfMakesWaySoon) {
  const size_t idle = writer_.charged();
  Carry(kRing / 2);
  Fill();
  Pass(10 * core::kMillisecond);
  EXPECT_EQ(writer_.charged(), idle + kRing);
  Carry(kRing);
  Pass(10 * core::kMillisecond);
  EXPECT_EQ(writer_.charged(), idle);
}

TEST_F(Crowd, WithoutOneARingStays) {
  const size_t idle = writer_.charged();
  Carry(2 * kRing);
  Pass(100 * core::kMillisecond);
  EXPECT_EQ(writer_.charged(), idle + kRing);
}

TEST_F(Crowd, RoomGoesToTheLinkThatAskedFirst) {
  RingPool& pool = writer_.pool();
  Fill();
  EXPECT_FALSE(pool.Promise(others_[1], kRing));
  pool.EndPromise(kRing);
  EXPECT_FALSE(pool.Promise(others_[2], kRing));
  writer_.Shrink({}, core::Urgency::kRoutine);
  EXPECT_FALSE(pool.Promise(others_[1], kRing));
  EXPECT_TRUE(pool.Promise(others_[0], kRing));
}

// How long a ring that has carried a record keeps its pages, to the next tenth of a second.
core::Duration RingLifetime(const std::shared_ptr<const core::PoolFactory>& pools) {
  constexpr core::Duration kStep = 100 * core::kMillisecond;
  Descriptor memfd;
  DuplexRig writer(8 * core::kMiB, pools);
  DuplexRig reader(8 * core::kMiB, pools);
  reader.Accept(memfd, writer.Dial(memfd));
  const size_t idle = reader.charged();
  for (int count = 0; count < 2; ++count) {
    EXPECT_TRUE(writer.Push(kMedium, Marked("text", 100)));
    reader.duplex().Serve();
  }
  // A record that is unread or in use holds it, however long that takes.
  Record record;
  for (int count = 0; count < 3; ++count) {
    reader.Shrink(100 * core::kSecond, core::Urgency::kRoutine);
    reader.Shrink(100 * core::kSecond, core::Urgency::kNow);
    EXPECT_GT(reader.charged(), idle);
    EXPECT_EQ(reader.duplex().Pop(record), count < 2 ? Found::kRecord : Found::kNothing);
    if (count == 1) continue;
    EXPECT_EQ(DuplexRig::BytesOf(record), Marked("text", 100));
  }
  reader.duplex().ReleaseAllRead();
  EXPECT_TRUE(writer.Push(kMedium, Marked("last", 100)));
  EXPECT_EQ(reader.duplex().Pop(record), Found::kRecord);
  reader.duplex().ReleaseAllRead();

  reader.Shrink({}, core::Urgency::kRoutine);
  core::Duration time{};
  for (; reader.charged() != idle && time < 10 * core::kSecond; time += kStep)
    reader.Shrink(kStep, core::Urgency::kRoutine);
  reader.Shrink({}, core::Urgency::kNow);
  EXPECT_EQ(reader.charged(), idle);
  return time;
}

TEST(RingPool, ThePagesPluginDecidesWhenARingGoes) {
  const auto with = [](const plugins::OptionValues& options) {
    return RingLifetime(plugins::TestPools("nsge", {{plugins::Role::kPages, options}}));
  };
  EXPECT_EQ(with({}), 500 * core::kMillisecond);
  EXPECT_EQ(with({{"idle_time", 100'000'000}}), 100 * core::kMillisecond);
  EXPECT_EQ(with({{"idle_time", 3'000'000'000}}), 3 * core::kSecond);
  EXPECT_EQ(with({{"shrink", 0}}), 10 * core::kSecond);
}

class RingsThatStay : public ::testing::Test {
 protected:
  RingsThatStay() {
    reader_.Accept(memfd_, writer_.Dial(memfd_));
    idle_ = reader_.charged();
    for (int count = 0; count < 2; ++count) {
      EXPECT_TRUE(writer_.Push(kMedium, Marked("text", 100)));
      reader_.duplex().Serve();
      Record record;
      EXPECT_EQ(reader_.duplex().Pop(record), Found::kRecord);
      reader_.duplex().ReleaseAllRead();
    }
    reader_.Shrink({}, core::Urgency::kRoutine);
    reader_.Shrink(core::kSecond, core::Urgency::kRoutine);
    EXPECT_GT(reader_.charged(), idle_);
  }

  Descriptor memfd_;
  DuplexRig writer_;
  DuplexRig reader_{8 * core::kMiB,
                    plugins::TestPools("nsge", {{plugins::Role::kPages, {{"shrink", 0}}}})};
  size_t idle_ = 0;
};

TEST_F(RingsThatStay, AreRefundedOnceThePeerHasFreedThem) {
  writer_.Shrink({}, core::Urgency::kNow);
  reader_.Shrink({}, core::Urgency::kRoutine);
  EXPECT_EQ(reader_.charged(), idle_);
}

TEST_F(RingsThatStay, GoWhenAnotherLinkIsRefusedOne) {
  ASSERT_FALSE(reader_.pool().Want(core::kMiB));
  reader_.Shrink({}, core::Urgency::kRoutine);
  EXPECT_EQ(reader_.charged(), idle_);
}

TEST(RingPool, APluginWithoutSharedRegionsGetsHalfASecond) {
  EXPECT_EQ(RingLifetime(plugins::TestPools("nsge", {}, "simple-pages")), 500 * core::kMillisecond);
}

TEST(RingPool, OneVeryLargeRingIsNoCrowd) {
  constexpr size_t kLargest = 16 * core::kMiB;
  DuplexRig rig(1024 * core::kMiB);
  ASSERT_TRUE(rig.pool().ChargeElastic(kLargest));
  EXPECT_TRUE(rig.pool().Affords(TierSize(kMedium, kLargest)));
  rig.pool().RefundElastic(kLargest);
}

TEST(Duplex, TwoThreadsLoseNothingWhileBothTakeRingsAway) {
  constexpr size_t kCount = 1500;
  const auto nth = [](size_t n) { return Marked(std::to_string(n), 16 + n * 37 % 3000); };
  const auto run = [&](DuplexRig& rig, unsigned seed) {
    std::minstd_rand random(seed);
    Duplex& duplex = rig.duplex();
    for (size_t written = 0, read = 0; written < kCount || read < kCount;) {
      while (written < kCount && random() % 8 != 0 &&
             rig.Push(static_cast<Tier>(random() % kTierCount), nth(written))) {
        ++written;
      }
      duplex.TakeBell(kData);
      duplex.Serve();
      for (Record record; duplex.Pop(record) == Found::kRecord; ++read) {
        EXPECT_TRUE(DuplexRig::BytesOf(record) == nth(read)) << read;
      }
      duplex.ReleaseAllRead();
      rig.Shrink(static_cast<int>(random() % 400) * core::kMillisecond, core::Urgency::kRoutine);
      duplex.Await(kData);
      if (!duplex.HasRecord()) std::this_thread::yield();
      duplex.StopAwaiting();
    }
  };
  Descriptor memfd;
  DuplexRig dialler;
  DuplexRig acceptor;
  acceptor.Accept(memfd, dialler.Dial(memfd));
  ASSERT_EQ(shared_users, 2);
  std::thread other([&] { run(acceptor, 1); });
  run(dialler, 2);
  other.join();
}

}  // namespace
}  // namespace neap::transports::shm
