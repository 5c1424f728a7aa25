// What the kernel may hold for a link that carries urgent messages.
#include <gtest/gtest.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "tests/conformance/harness.h"

namespace {

// In microseconds.
struct RoundTrip {
  uint32_t least;
  uint32_t mean;
};

// What the links are told of their path, if not the truth.
std::optional<RoundTrip> round_trip;
// The values that they have given to each option, by its level and name.
std::map<std::pair<int, int>, std::vector<int>> options_set;

}  // namespace

// The shared library's calls find these before those of the C library.
extern "C" [[gnu::visibility("default")]] int getsockopt(int fd, int level, int name, void* optval,
                                                         socklen_t* optlen) noexcept {
  const int result = static_cast<int>(syscall(SYS_getsockopt, fd, level, name, optval, optlen));
  if (round_trip && level == IPPROTO_TCP && name == TCP_INFO) {
    static_cast<tcp_info*>(optval)->tcpi_min_rtt = round_trip->least;
    static_cast<tcp_info*>(optval)->tcpi_rtt = round_trip->mean;
  }
  return result;
}

extern "C" [[gnu::visibility("default")]] int setsockopt(int fd, int level, int name,
                                                         const void* optval,
                                                         socklen_t optlen) noexcept {
  if (optlen == sizeof(int)) options_set[{level, name}].push_back(*static_cast<const int*>(optval));
  return static_cast<int>(syscall(SYS_setsockopt, fd, level, name, optval, optlen));
}

namespace neap::testing {
namespace {

constexpr uint16_t kService = 4000;

class ShortQueues : public ::testing::Test {
 protected:
  void TearDown() override {
    round_trip.reset();
    options_set.clear();
  }

  static std::vector<int> ValuesSet(int level, int name) { return options_set[{level, name}]; }

  // A sender that runs ahead makes the kernel enlarge the receiver's buffer.
  void SendBulk() {
    ASSERT_TRUE(bulk_.Send(peer_, kService, AsBytes(payload_), {.borrow = true}).ok());
    ASSERT_TRUE(cluster_.RunUntil([&] { return !client_.outcomes.empty(); }));
    client_.outcomes.clear();
    server_.messages.clear();
  }

  void Ping() {
    ASSERT_TRUE(urgent_.Send(peer_, NEAP_PING_PORT, Bytes()).ok());
    ASSERT_TRUE(cluster_.RunUntil([&] { return !client_.messages.empty(); }));
  }

  // The most that may wait unread at either end of the link.
  static int LargestReceiveBuffer() {
    int largest = 0;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      const auto option = [fd = std::stoi(entry.path().filename())](int name) {
        int value = 0;
        socklen_t size = sizeof value;
        getsockopt(fd, SOL_SOCKET, name, &value, &size);
        return value;
      };
      if (option(SO_PROTOCOL) != IPPROTO_TCP || option(SO_ACCEPTCONN) != 0) continue;
      largest = std::max(largest, option(SO_RCVBUF));
    }
    return largest;
  }

  const std::string payload_ = std::string(8 << 20, 'b');
  Cluster cluster_;
  TestNode& server_ = cluster_.AddServer();
  TestNode& client_ = cluster_.Add();
  Port service_ = server_.node.Bind(kService).value();
  Port bulk_ = client_.node.Bind(0).value();
  Port urgent_ = client_.node.Bind(0, {.urgent = true}).value();
  Peer peer_ = client_.node.Connect(server_.address).value();
};

TEST_F(ShortQueues, TheReceiveBufferStaysSmall) {
  Ping();
  for (int i = 0; i < 4; ++i) SendBulk();
  EXPECT_GT(LargestReceiveBuffer(), 0);
  EXPECT_LE(LargestReceiveBuffer(), 1 << 20);
}

TEST_F(ShortQueues, AGrownReceiveBufferShrinksOnceItsWindowIsUsedUp) {
  for (int i = 0; i < 4; ++i) SendBulk();
  const int grown = LargestReceiveBuffer();
  if (grown <= 1 << 20) GTEST_SKIP() << "this kernel kept the buffer small by itself";
  Ping();
  EXPECT_GE(LargestReceiveBuffer(), grown);
  for (size_t sent = 0; sent < grown + 2 * payload_.size(); sent += payload_.size()) SendBulk();
  EXPECT_LE(LargestReceiveBuffer(), 1 << 20);
}

TEST_F(ShortQueues, AQueueDoesNotMakeAShortPathLong) {
  round_trip = {.least = 500, .mean = 50'000};
  Ping();
  for (int i = 0; i < 4; ++i) SendBulk();
  EXPECT_EQ(ValuesSet(IPPROTO_TCP, TCP_NOTSENT_LOWAT), std::vector(2, 512 << 10));
  EXPECT_EQ(ValuesSet(SOL_SOCKET, SO_RCVBUF), std::vector(2, 512 << 10));
  EXPECT_LE(LargestReceiveBuffer(), 1 << 20);
}

class LongPath : public ShortQueues, public ::testing::WithParamInterface<uint32_t> {
 protected:
  void SetUp() override { round_trip = {.least = GetParam(), .mean = GetParam()}; }

  static void ExpectOnlyUnsentBytesBounded() {
    EXPECT_EQ(ValuesSet(IPPROTO_TCP, TCP_NOTSENT_LOWAT), std::vector(2, 1 << 20));
    EXPECT_TRUE(ValuesSet(SOL_SOCKET, SO_RCVBUF).empty());
    EXPECT_TRUE(ValuesSet(IPPROTO_TCP, TCP_WINDOW_CLAMP).empty());
  }
};

TEST_P(LongPath, TheKernelSizesANewReceiveBuffer) {
  Ping();
  SendBulk();
  ExpectOnlyUnsentBytesBounded();
}

TEST_P(LongPath, TheKernelSizesAGrownReceiveBuffer) {
  for (int i = 0; i < 4; ++i) SendBulk();
  Ping();
  SendBulk();
  ExpectOnlyUnsentBytesBounded();
}

// The last is what the kernel reports until it has timed a round trip.
INSTANTIATE_TEST_SUITE_P(Microseconds, LongPath, ::testing::Values(501, 50'000, UINT32_MAX));

}  // namespace
}  // namespace neap::testing
