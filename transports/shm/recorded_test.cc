// Blocks and the dialler's id, against a node of the second release. Today's node takes one end of
// a real socket and a real file. Offsets are spelled out, since those of layout.h are under test.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <map>

#include "tests/compatibility/recording.h"
#include "transports/shm/rendezvous.h"
#include "transports/shm/test_support.h"

namespace neap::testing {
namespace {

namespace shm = transports::shm;
using transports::Descriptor;

constexpr size_t kBlockSize = 32768;
constexpr char kHello = 1;
constexpr char kStatus = 6;
constexpr char kHandOver = 20;

uint32_t NumberAt(const std::string& bytes, size_t offset) {
  uint32_t number = 0;
  bytes.copy(reinterpret_cast<char*>(&number), sizeof number, offset);
  return number;
}

std::string ReadAt(const Descriptor& file, off_t offset, size_t size) {
  std::string bytes(size, '\0');
  EXPECT_EQ(pread(file.get(), bytes.data(), size, offset), size);
  return bytes;
}

void WriteAt(const Descriptor& file, off_t offset, const std::string& bytes) {
  EXPECT_EQ(pwrite(file.get(), bytes.data(), bytes.size(), offset), bytes.size());
}

Descriptor SealedFile(const char* name, off_t size) {
  Descriptor file(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  EXPECT_EQ(ftruncate(file.get(), size), 0);
  EXPECT_EQ(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), 0);
  return file;
}

void SendPacket(const Descriptor& socket, std::string bytes, const Descriptor& file = {}) {
  iovec content{bytes.data(), bytes.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  const cmsghdr header{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  const int fd = file.get();
  std::memcpy(control.data(), &header, sizeof header);
  std::memcpy(&control[CMSG_LEN(0)], &fd, sizeof fd);
  const msghdr message{.msg_iov = &content,
                       .msg_iovlen = 1,
                       .msg_control = control.data(),
                       .msg_controllen = file.valid() ? control.size() : 0};
  EXPECT_EQ(sendmsg(socket.get(), &message, MSG_NOSIGNAL), bytes.size());
}

// Empty if there is none.
std::string ReceivePacket(const Descriptor& socket, Descriptor& file) {
  std::string bytes(256, '\0');
  iovec content{bytes.data(), bytes.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_iov = &content,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  bytes.resize(std::max<ssize_t>(recvmsg(socket.get(), &message, MSG_DONTWAIT), 0));
  int fd = -1;
  if (!bytes.empty() && message.msg_controllen != 0)
    std::memcpy(&fd, &control[CMSG_LEN(0)], sizeof fd);
  file = Descriptor(fd);
  return bytes;
}

// Of a record in a ring.
char TypeOf(const std::string& record) { return record.at(8); }
uint32_t BlockOf(const std::string& record) { return NumberAt(record, 48); }

// Where a side, 0 for the dialler, returns blocks.
int ReturnsOf(const std::string& setup, int side) {
  return static_cast<int>(NumberAt(setup, 20 + 12 * side)) + 24;
}

// Message 0 is short. Each of the next three lies in a block, and the last does not fill it.
std::string PayloadOf(uint32_t number) { return Pattern(number == 3 ? 20000 : kBlockSize, number); }

class RecordedBlocks : public ::testing::Test {
 protected:
  // Two blocks take the window, so a third can be lent only once one has been returned.
  static std::vector<std::string> Settings(const std::string& name) {
    return {"name=" + name,
            "transports=[shm]",
            "shm.ring_size=128KiB",
            "limits.flow_window=64KiB",
            "limits.peer_window=64KiB",
            "timeouts.idle_probe=600s",  // A link that fell silent would let go of its blocks too.
            "memory.heed_pressure=false"};
  }

  // What the two applications did.
  static void ActAsDialler(TestNode& self, const Port& port, Peer peer, const std::string& scene) {
    if (scene == "first message") {
      ASSERT_TRUE(port.Send(peer, kService, AsBytes("short"), {.report = true}).ok());
    } else if (scene.starts_with("loan ")) {
      const std::string payload = PayloadOf(std::stoi(scene.substr(5)));
      Buffer buffer = self.node.AllocateFor(peer, kBlockSize).value();
      std::ranges::copy(AsBytes(payload), buffer.bytes().begin());
      const SendOptions options{.header = AsBytes(scene), .report = true};
      ASSERT_TRUE(port.HandOver(peer, kService, buffer, payload.size(), options).ok());
    } else if (scene == "withdrawal") {
      ASSERT_TRUE(self.node.Trim().ok());
    }
  }
  static void ActAsAcceptor(TestNode& self, const std::string& scene) {
    if (scene == "return of loan 2") self.kept.pop_back();
    if (scene == "return of the rest") self.kept.clear();
  }

  // Waits for the next record in today's small ring, statuses aside, since those come by the clock.
  std::string AwaitRecord(int ring) {
    for (;;) {
      const auto word = [&] { return NumberAt(ReadAt(file_, ring + read_, 4), 0); };
      if (!cluster_.RunUntil([&] { return word() != 0; })) return std::string(64, '\0');
      const size_t size = word() & INT32_MAX;
      std::string record = ReadAt(file_, ring + read_, 48 + size);
      read_ += static_cast<int>(core::RoundUp(record.size(), 64));
      if (TypeOf(record) != kStatus) return record;
    }
  }
  void Store(int offset, const std::string& bytes) {
    WriteAt(file_, offset, bytes);
    SendPacket(socket_, {'\0'});
  }
  static bool IsRecord(const Recorded& recorded) { return recorded.offset >= 0x8000; }
  static size_t MappedBlocks() {
    size_t count = 0;
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);)
      count += line.find("recorded-block") != std::string::npos ? 1 : 0;
    return count;
  }

  const std::vector<Recorded> recording_ = ReadRecording("layout_v1_blocks.txt");
  Cluster cluster_;
  Descriptor socket_;
  Descriptor file_;
  int read_ = 0;
  std::map<uint32_t, Descriptor> blocks_;  // By name.
};

TEST_F(RecordedBlocks, ASharedListenerFindsTheDiallersId) {
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
  const Descriptor from(ends[0]);
  const Descriptor to(ends[1]);
  SendPacket(from, recording_.at(0).bytes);
  EXPECT_EQ(shm::PeekSetup(to), 0xb2d087e7b297aaa5);
}

TEST_F(RecordedBlocks, ALendersBlocksAreReadReturnedAndLetGo) {
  TestNode& server = cluster_.AddServer(Settings("listener"));
  ASSERT_TRUE(server.node.Bind(kService, {.shared = true}).ok());
  server.keep = true;
  socket_ = shm::Connect(core::Address::Parse(server.address).value()).value();
  file_ = SealedFile("neap-link", 393216);
  const std::string& setup = recording_.at(0).bytes;
  SendPacket(socket_, setup, file_);

  std::string scene;
  for (const Recorded& recorded : std::span(recording_).subspan(1)) {
    if (scene != recorded.scene) ActAsAcceptor(server, scene = recorded.scene);
    const std::string& bytes = recorded.bytes;
    if (recorded.from_dialler && !recorded.offset) {
      const uint32_t size = NumberAt(bytes, 12);
      Descriptor& block = blocks_[NumberAt(bytes, 8)];
      block = size != 0 ? SealedFile("recorded-block", size) : Descriptor();
      SendPacket(socket_, bytes, block);
    } else if (recorded.from_dialler) {
      if (TypeOf(bytes) == kHandOver)
        WriteAt(blocks_.at(BlockOf(bytes)), 0, PayloadOf(NumberAt(bytes, 16)));
      Store(*recorded.offset, bytes);
    } else if (IsRecord(recorded) && TypeOf(bytes) == kStatus) {
      ASSERT_TRUE(cluster_.RunUntil([&] { return server.messages.size() >= NumberAt(bytes, 16); }));
    } else if (IsRecord(recorded)) {
      ASSERT_EQ(TypeOf(AwaitRecord(0x9800)), TypeOf(bytes));
    } else if (recorded.offset) {
      // The lender writes to a block again as soon as its bit has flipped.
      const auto returned = [&] { return ReadAt(file_, ReturnsOf(setup, 1), 8) == bytes; };
      ASSERT_TRUE(cluster_.RunUntil(returned)) << scene;
      EXPECT_EQ(MappedBlocks(), 2);
    }
  }
  EXPECT_TRUE(cluster_.RunUntil([] { return MappedBlocks() == 0; }));

  ASSERT_EQ(server.messages.size(), 4);
  for (const uint32_t number : {1, 2, 3}) {
    EXPECT_EQ(server.messages[number].header, "loan " + std::to_string(number));
    EXPECT_TRUE(server.messages[number].payload == PayloadOf(number)) << number;
  }
  EXPECT_EQ(server.node.stats().protocol_errors, 0);
}

TEST_F(RecordedBlocks, ABorrowerIsLentBlocksAndItsReturnsAreSeen) {
  const shm::Binding binding = shm::Bind(core::Address::Parse("127.0.0.1:0").value()).value();
  ASSERT_EQ(listen(binding.socket.get(), 1), 0);
  TestNode& client = cluster_.Add(Settings("dialler"));
  const Port port = client.node.Bind(kService).value();
  const Peer peer = client.node.Connect(binding.address.ToString()).value();
  socket_ = Descriptor(accept4(binding.socket.get(), nullptr, nullptr, SOCK_CLOEXEC));
  const std::string setup = ReceivePacket(socket_, file_);
  ASSERT_GE(setup.size(), 48);

  // The dialler chooses its id, its blocks' names and where the records lie.
  const std::string recorded_id = recording_.at(0).bytes.substr(40, 8);
  std::map<uint32_t, uint32_t> slots;  // Today's, by the recorded ones.
  std::vector<uint32_t> loans;
  uint32_t recorded_returns = 0;
  uint64_t returns = 0;
  std::string scene;
  for (const Recorded& recorded : recording_) {
    if (scene != recorded.scene) ActAsDialler(client, port, peer, scene = recorded.scene);
    std::string bytes = recorded.bytes;
    if (recorded.from_dialler) {
      if (!IsRecord(recorded) || TypeOf(bytes) == kStatus) continue;
      const std::string record = AwaitRecord(0x8000);
      ASSERT_EQ(TypeOf(record), TypeOf(bytes)) << scene;
      if (TypeOf(record) != kHandOver) continue;
      Descriptor block;
      for (std::string packet; !(packet = ReceivePacket(socket_, block)).empty();) {
        if (packet.size() == 16 && packet.starts_with("neap-blk") && block.valid())
          blocks_[NumberAt(packet, 8)] = std::move(block);
      }
      slots[BlockOf(bytes) % 64] = loans.emplace_back(BlockOf(record)) % 64;
      const std::string payload = ReadAt(blocks_.at(loans.back()), 0, NumberAt(record, 28));
      EXPECT_TRUE(payload == PayloadOf(loans.size())) << scene;
      // The first block is still kept when the second has come back.
      EXPECT_TRUE(ReadAt(blocks_.at(loans[0]), 0, kBlockSize) == PayloadOf(1)) << scene;
    } else if (!recorded.offset) {
      SendPacket(socket_, bytes);
    } else if (IsRecord(recorded)) {
      if (TypeOf(bytes) == kHello) bytes.replace(bytes.find(recorded_id), 8, setup, 40, 8);
      Store(*recorded.offset, bytes);
      if (TypeOf(bytes) != kStatus) continue;
      ASSERT_TRUE(cluster_.RunUntil([&] { return client.outcomes.size() >= NumberAt(bytes, 16); }));
    } else {
      const uint32_t flips =
          NumberAt(bytes, 0) ^ std::exchange(recorded_returns, NumberAt(bytes, 0));
      for (const auto& [then, today] : slots) returns ^= uint64_t{flips >> then & 1} << today;
      std::memcpy(bytes.data(), &returns, sizeof returns);
      Store(ReturnsOf(setup, 1), bytes);
    }
  }
  EXPECT_EQ(loans.size(), 3);
  EXPECT_EQ(std::ranges::count(client.outcomes, Outcome::kDelivered, &Seen::outcome), 4);
  EXPECT_EQ(client.node.stats().protocol_errors, 0);
}

}  // namespace
}  // namespace neap::testing
