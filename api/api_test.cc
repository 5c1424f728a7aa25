// The rules of the public API that do not depend on the transport.
#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <set>
#include <thread>

#include "tests/conformance/harness.h"

namespace neap::testing {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

constexpr uint16_t kService = 4000;

size_t CountEntries(const char* directory) {
  const std::filesystem::directory_iterator entries(directory);
  return std::distance(begin(entries), end(entries));
}

bool Readable(Node& node) {
  pollfd entry{node.fd(), POLLIN, 0};
  return poll(&entry, 1, 0) == 1;
}

class Api : public ::testing::Test {
 protected:
  void Deliver(const std::string& text) {
    const size_t count = server_.messages.size();
    ASSERT_TRUE(port_.Send(peer_, kService, AsBytes(text)).ok());
    ASSERT_TRUE(cluster_.RunUntil([&] { return server_.messages.size() > count; }));
  }

  // Writes to the server's socket as a stranger would, and hangs up.
  void WriteRaw(const std::string& bytes) const {
    const int fd = socket(AF_INET, SOCK_STREAM, 0);
    const sockaddr_in address{
        AF_INET,
        htons(std::stoi(server_.address.substr(server_.address.rfind(':') + 1))),
        {htonl(INADDR_LOOPBACK)}};
    ASSERT_EQ(connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
    ASSERT_EQ(write(fd, bytes.data(), bytes.size()), bytes.size());
    close(fd);
  }

  Cluster cluster_;
  TestNode& server_ = cluster_.AddServer();
  TestNode& client_ = cluster_.Add();
  Port service_ = server_.node.Bind(kService).value();
  Port port_ = client_.node.Bind(0).value();
  Peer peer_ = client_.node.Connect(server_.address).value();
};

TEST_F(Api, TheDescriptorIsReadableOnlyWhileThereIsWork) {
  Deliver("settles the handshake");
  // A timer may fall due at any one look, but not at all of them.
  const auto quiet_after = [&](const std::function<void()>& work) {
    for (int tries = 0; tries < 100; ++tries) {
      work();
      if (!Readable(client_.node)) return true;
      client_.Poll();
    }
    return false;
  };
  EXPECT_TRUE(quiet_after([&] {
    client_.node.Wake();
    EXPECT_TRUE(Readable(client_.node));
    client_.Poll();
  }));
  EXPECT_TRUE(quiet_after([&] {
    EXPECT_TRUE(port_.Send(peer_, kService, AsBytes("unflushed")).ok());
    EXPECT_TRUE(Readable(client_.node));
    client_.node.Flush();
  }));
}

TEST_F(Api, APollThatLeavesInputUnreadMakesANewEdge) {
  Deliver("settles the handshake");
  const int loop = epoll_create1(EPOLL_CLOEXEC);
  epoll_event event{EPOLLIN | EPOLLET};
  ASSERT_EQ(epoll_ctl(loop, EPOLL_CTL_ADD, server_.node.fd(), &event), 0);
  const auto take_edge = [&] { return epoll_wait(loop, &event, 1, 0) == 1; };

  const std::string payload(8 << 20, 'e');
  ASSERT_TRUE(port_.Send(peer_, kService, AsBytes(payload)).ok());
  int left_unread = 0;
  for (int rounds = 0; rounds < 1'000'000 && server_.messages.size() == 1; ++rounds) {
    client_.node.Flush();
    client_.Poll();
    take_edge();
    // The client stands still meanwhile, so that it makes no edges.
    for (server_.Poll(); Readable(server_.node); server_.Poll()) {
      ASSERT_TRUE(take_edge());
      ++left_unread;
    }
  }
  EXPECT_EQ(server_.messages.size(), 2U);
  EXPECT_GT(left_unread, 0);
  close(loop);
}

TEST_F(Api, AnotherThreadCanWakeAPoll) {
  TestNode& idle = cluster_.Add();
  std::thread waker([&] { idle.node.Wake(); });
  EXPECT_EQ(idle.Poll(kForever), 0);
  waker.join();
}

TEST_F(Api, OtherThreadsMayReleaseWakeAndReadWhileTheOwnerPolls) {
  server_.keep = true;
  const std::jthread watcher([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(1ms)) {
      EXPECT_LE(server_.node.stats().messages_received, 100);
      EXPECT_FALSE(server_.node.metrics_text().empty());
      server_.node.Wake();
    }
  });
  std::vector<std::jthread> readers;
  for (size_t round = 0; round < 20; ++round) {
    for (const size_t size : {10, 100, 1000, 5000, 100000}) Deliver(Pattern(size, size));
    readers.emplace_back([kept = std::exchange(server_.kept, {})]() mutable {
      for (; !kept.empty(); kept.pop_back()) {
        EXPECT_TRUE(kept.back()->ToString() == Pattern(kept.back()->size(), kept.back()->size()));
      }
    });
  }
  EXPECT_TRUE(cluster_.RunUntil([&] { return service_.stats().held_bytes == 0; }));
}

TEST_F(Api, SendingLeavesTheBatchValidAndAMessageIsKeptOnce) {
  Deliver("first");
  ASSERT_TRUE(port_.Send(peer_, kService, AsBytes("second")).ok());
  client_.node.Flush();
  const Batch batch = server_.node.Poll(kForever);
  ASSERT_EQ(batch.size(), 1);
  const Event event = *batch.begin();
  ASSERT_TRUE(service_.Send(event.peer(), event.remote_port(), event.payload()).ok());
  server_.node.Flush();
  ASSERT_TRUE(service_.Unbind().ok());
  EXPECT_EQ(event.ToString(), "second");

  const Message kept = server_.node.Keep(event).value();
  EXPECT_EQ(server_.node.Keep(event).error().status().code(), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(server_.node.Keep(*kept).error().status().code(), NEAP_INVALID_ARGUMENT);
  server_.Poll();
  EXPECT_EQ(kept->ToString(), "second");
}

TEST_F(Api, GarbageAndTruncatedFramesCloseOnlyTheirOwnLink) {
  Deliver("before");
  WriteRaw("GET / HTTP/1.1\r\nHost: this is not the metrics port\r\n\r\n");
  WriteRaw("half a header");
  ASSERT_TRUE(cluster_.RunUntil([&] { return server_.node.stats().protocol_errors == 2; }));
  Deliver("after");
  EXPECT_EQ(server_.node.stats().reconnects, 0);
  EXPECT_EQ(server_.ups.size(), 1);
}

TEST_F(Api, StructsOfOtherReleasesAreUnderstood) {
  neap_node* node = client_.node.get();
  struct {
    neap_port_options options;
    uint64_t added_later;
  } newer{{.size = sizeof newer, .max_message_size = 100}, 0};
  uint16_t number = 0;
  EXPECT_EQ(neap_port_bind(node, &number, &newer.options, nullptr), NEAP_OK);
  newer.added_later = 1;  // A wish that this release cannot honour.
  number = 0;
  EXPECT_EQ(neap_port_bind(node, &number, &newer.options, nullptr), NEAP_INVALID_ARGUMENT);

  neap_node_stats older{.size = offsetof(neap_node_stats, memory_bytes), .memory_bytes = 7};
  EXPECT_EQ(neap_node_get_stats(node, &older), NEAP_OK);
  EXPECT_EQ(older.memory_budget_bytes, 256 << 20);
  EXPECT_EQ(older.memory_bytes, 7);

  const neap_send_options shorter{.size = offsetof(neap_send_options, header), .header_size = 999};
  EXPECT_EQ(neap_send(node, port_.number(), static_cast<neap_peer>(peer_), kService, nullptr, 0,
                      &shorter),
            NEAP_OK);
}

TEST_F(Api, MistakesGetACauseAndAFix) {
  const auto expect = [](const auto& result, neap_status code, const std::string& part) {
    ASSERT_FALSE(result.ok());
    EXPECT_EQ(result.error().status().code(), code);
    EXPECT_NE(std::string(result.error().what()).find(part), std::string::npos)
        << result.error().what();
  };
  expect(server_.node.Bind(kService), NEAP_PORT_IN_USE, "4000");
  expect(server_.node.Bind(1, {.max_message_size = 1 << 30}), NEAP_TOO_LARGE, "message_size");
  expect(server_.node.Bind(1, {.reserve_bytes = 1 << 30}), NEAP_BUDGET_TOO_SMALL, "memory.budget");
  expect(server_.node.Listen(), NEAP_INVALID_ARGUMENT, "already");
  expect(client_.node.Connect("localhost:1"), NEAP_INVALID_ARGUMENT, "not resolved");
  expect(client_.node.Connect("127.0.0.1"), NEAP_INVALID_ARGUMENT, "no port");
  expect(client_.node.Connect("127.0.0.1:65536"), NEAP_INVALID_ARGUMENT, "65535");
  expect(client_.node.Connect("127.0.0.1:0"), NEAP_INVALID_ARGUMENT, "name the port");
  expect(client_.node.Connect("[::g]:1"), NEAP_INVALID_ARGUMENT, "IPv6");
  EXPECT_EQ(Resolve("localhost:80").value(), "127.0.0.1:80");
  EXPECT_EQ(Resolve("[fe80::1%2]:80").value(), "[fe80::1%2]:80");
  EXPECT_EQ(neap_poll(nullptr, 0, nullptr), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(neap_send(client_.node.get(), 1, 1, 1, nullptr, 1, nullptr), NEAP_INVALID_ARGUMENT);
}

TEST_F(Api, APollAfterTheEndSaysSo) {
  TestNode& node = cluster_.Add();
  node.node.Close(1s);
  EXPECT_EQ(node.node.Poll(kForever).status().code(), NEAP_CLOSED);
  EXPECT_EQ(node.node.Connect(server_.address).error().status().code(), NEAP_CLOSED);
}

TEST_F(Api, ANodeLeavesNoThreadDescriptorOrSignalSettingBehind) {
  Deliver("so that the fixture's nodes have all their descriptors");
  const size_t threads = CountEntries("/proc/self/task");
  const size_t descriptors = CountEntries("/proc/self/fd");
  {
    Node node = Cluster::Open({}).value();
    const std::string address = node.Listen().value().front();
    const Peer self = node.Connect(address).value();
    while (node.Info(self)->linked == 0) node.Poll(kForever);
    EXPECT_EQ(CountEntries("/proc/self/task"), threads);
    node.Close(60s);
  }
  EXPECT_EQ(CountEntries("/proc/self/fd"), descriptors);
  struct sigaction action {};
  sigaction(SIGPIPE, nullptr, &action);
  EXPECT_EQ(action.sa_handler, SIG_DFL);
}

TEST_F(Api, RecordsGoBackToWhereTheyCameFrom) {
  struct Records {
    alignas(64) std::array<char, 64> own;
    int asked = 0;
    std::vector<void*> freed;
  } records{};
  records.own.fill('x');
  const auto allocate = [&](size_t, size_t, uint64_t resource) {
    EXPECT_EQ(resource, NEAP_RECORD_CONNECTION_STATUS);
    const std::array<void*, 3> answers = {&records.own, NEAP_RECORD_USE_DEFAULT, nullptr};
    return answers.at(records.asked++);
  };
  TestNode& node = cluster_.Add(
      {}, {.allocate_record = allocate,
           .free_record = [&](void* record, uint64_t) { records.freed.push_back(record); }});
  const Port port = node.node.Bind(0).value();
  for (int n = 0; n < 3; ++n) {
    ASSERT_TRUE(port.Send(node.node.Connect(server_.address).value(), kService, AsBytes("a")).ok());
  }
  ASSERT_TRUE(cluster_.RunUntil([&] { return server_.messages.size() == 3; }));
  EXPECT_EQ(records.asked, 3);
  EXPECT_EQ(records.own.back(), 0);
  node.node = Cluster::Open({}).value();  // The old node's callbacks last for as long as it does.
  EXPECT_EQ(records.freed, std::vector<void*>{&records.own});
}

TEST(Results, ThrowTheirErrorOnlyFromValue) {
  Node node = Cluster::Open({}).value();
  const Result<void> reloaded = node.Reload(Cluster::Load({"memory.budget=1GiB"}));
  EXPECT_NO_THROW(reloaded.value());
  EXPECT_TRUE(reloaded.error().status().ok());
  EXPECT_EQ(node.stats().memory_budget_bytes, uint64_t{1} << 30);

  const Result<void> refused = node.Reload(Cluster::Load({"name=another"}));
  EXPECT_THROW(refused.value(), Error);
  EXPECT_EQ(refused.error().status().code(), NEAP_NEEDS_RESTART);
  EXPECT_NE(std::string_view(refused.error().what()).find("name"), std::string_view::npos);

  const Result<Buffer> plain = node.Allocate(0);
  EXPECT_THROW(plain.value(), Error);
  EXPECT_STREQ(plain.error().what(), neap_status_text(NEAP_INVALID_ARGUMENT));
}

TEST(Ports, ADefaultOneRefusesCalls) {
  EXPECT_EQ(Port().Send(Peer{1}, 1, AsBytes("a")).code(), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(Port().Receive(0s).error().status().code(), NEAP_INVALID_ARGUMENT);
}

TEST(Statuses, EachHasItsOwnTextAndItsClass) {
  std::set<std::string> texts;
  const auto check = [&](neap_status first, neap_status last, neap_error_class error_class) {
    for (neap_status status = first; status <= last; ++status) {
      EXPECT_EQ(neap_status_class(status), error_class) << status;
      EXPECT_TRUE(texts.insert(neap_status_text(status)).second) << status;
    }
  };
  check(-1, -1, NEAP_CLASS_PERMANENT);
  check(NEAP_OK, NEAP_OK, NEAP_CLASS_OK);
  check(NEAP_FLOW_FULL, NEAP_BUDGET_FULL, NEAP_CLASS_WAIT);
  check(NEAP_NO_MEMORY, NEAP_SYSTEM_ERROR, NEAP_CLASS_RETRY);
  check(NEAP_UNREACHABLE, NEAP_NO_SUCH_PEER, NEAP_CLASS_RECONNECT);
  check(NEAP_INVALID_ARGUMENT, NEAP_INTERNAL, NEAP_CLASS_PERMANENT);
}

}  // namespace
}  // namespace neap::testing
