// What the kernel may hold for a link that carries urgent messages.
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <filesystem>

#include "tests/conformance/harness.h"

namespace neap::testing {
namespace {

constexpr uint16_t kService = 4000;

class ShortQueues : public ::testing::Test {
 protected:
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

}  // namespace
}  // namespace neap::testing
