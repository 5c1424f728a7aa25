// What a child of fork() gets of its parent's nodes.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <thread>

#include "tests/faults/actor.h"

namespace neap::testing {
namespace {

// A server with metrics, and a client of it, both in this process.
class Fork : public ::testing::Test {
 protected:
  void SetUp() override {
    server_.emplace(ServerRole());
    server_->keep = true;
    connection_ = &client_.Connect(place_);
    Exchange();
  }

  Role ServerRole() const {
    return {.listen = &place_, .settings = {"metrics.listen=" + metrics_.address()}};
  }

  void Exchange() {
    const uint64_t count = connection_->flow().wanted += 10;
    Await("the server is reached", Both(), [&] { return server_->ups != 0; });
    server_->connections.begin()->second.flow().wanted = count;
    Await("messages cross", Both(), [&] { return connection_->Exchanged(count); });
  }

  // The scraper's socket stays open.
  File Scrape() const {
    File scraper = metrics_.Knock("tcp");
    const std::string_view request = "GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n";
    std::string answer(12, '\0');
    send(scraper.fd(), request.data(), request.size(), MSG_NOSIGNAL);
    recv(scraper.fd(), answer.data(), answer.size(), MSG_WAITALL);
    EXPECT_EQ(answer, "HTTP/1.1 200");
    return scraper;
  }

  std::vector<Actor*> Both() { return {&*server_, &client_}; }

  const std::vector<int> descriptors_ = OpenDescriptors();
  const Place place_;
  const Place metrics_;
  std::optional<Actor> server_;
  Actor client_{{}};
  Connection* connection_ = nullptr;
};

// Each wake changes the count of a node's eventfd.
std::string WakeCounts() {
  std::string counts;
  for (const int fd : OpenDescriptors()) {
    std::ifstream lines("/proc/self/fdinfo/" + std::to_string(fd));
    for (std::string line; std::getline(lines, line);)
      counts += line.starts_with("eventfd-count:") ? line : "";
  }
  return counts;
}

bool IsQuiet(Actor* actor) {
  pollfd entry{actor->node.fd(), POLLIN, 0};
  return poll(&entry, 1, 0) == 0;
}

void ExpectEveryCallRefused(Node& node, const Port& port, Peer peer, const Message& message,
                            std::span<std::byte> bytes) {
  neap_node* raw = node.get();
  const Cookie cookie{};
  neap_node_stats node_stats{.size = sizeof node_stats};
  neap_port_stats port_stats{.size = sizeof port_stats};
  neap_peer_info info{.size = sizeof info};
  char* text = nullptr;
  const std::map<std::string, neap_status> answers = {
      {"listen", node.Listen().error().status().code()},
      {"stats", neap_node_get_stats(raw, &node_stats)},
      {"metrics", neap_node_metrics_text(raw, &text)},
      {"reload", node.Reload(Profile::Load().value()).error().status().code()},
      {"trim", node.Trim().code()},
      {"thread", node.StartThread().code()},
      {"receive", port.Receive(kForever).error().status().code()},
      {"bind", node.Bind(0).error().status().code()},
      {"unbind", port.Unbind().code()},
      {"pause", port.Pause().code()},
      {"drain", port.Drain().code()},
      {"port stats", neap_port_get_stats(raw, kService, &port_stats)},
      {"connect", node.Connect("127.0.0.1:0").error().status().code()},
      {"disconnect", node.Disconnect(peer, 1s).code()},
      {"reset", node.ResetLink(peer).code()},
      {"info", neap_peer_get_info(raw, static_cast<neap_peer>(peer), &info)},
      {"send", port.Send(peer, kService, AsBytes("stray")).code()},
      {"cancel", port.Cancel(peer, 0).code()},
      {"allocate", node.Allocate(kKiB).error().status().code()},
      {"register", node.Register(bytes).error().status().code()},
      {"release", neap_buffer_release(raw, bytes.data())},
      {"expose", node.Expose(peer, bytes, {.read = true}).error().status().code()},
      {"revoke", node.Revoke(peer, cookie).code()},
      {"read", port.Read(peer, cookie, 0, bytes).code()},
      {"write", port.Write(peer, cookie, 0, Bytes(bytes)).code()},
      {"poll", node.Poll(kForever).status().code()},
      {"keep", node.Keep(*message).error().status().code()}};
  for (const auto& [call, answer] : answers) EXPECT_EQ(answer, NEAP_FORKED) << call;
  EXPECT_EQ(neap_node_address(raw, 0), nullptr);
  EXPECT_EQ(neap_node_metrics_address(raw), nullptr);
  EXPECT_EQ(node.fd(), -1);
  node.Flush();
  node.Wake();
  node.Close(kForever);
}

TEST_F(Fork, AChildGetsErrorsAndCannotHarmItsParent) {
  Buffer buffer = server_->node.Allocate(kKiB).value();
  // Only a node that is about to sleep asks to be woken by a release.
  Await("the nodes are quiet", Both(), [&] { return std::ranges::all_of(Both(), IsQuiet); });
  const std::string wakes = WakeCounts();
  ASSERT_NE(wakes, "");
  const std::string payload = server_->kept.front()->ToString();
  Child child([&] {
    EXPECT_EQ(server_->kept.front()->ToString(), payload);
    ExpectEveryCallRefused(server_->node, server_->port(), server_->latest->peer,
                           server_->kept.front(), buffer.bytes());
    buffer = {};
    server_.reset();
    const Node destroyed = std::move(client_.node);
  });
  Await("the child is done", {}, [&] { return child.done(); });

  EXPECT_EQ(WakeCounts(), wakes);
  Exchange();
  Scrape();
  EXPECT_EQ(client_.node.stats().reconnects, 0);
  const Connection& another = client_.Connect(place_);
  Await("the parent still listens", Both(), [&] { return another.up; });
}

TEST_F(Fork, AChildOpensNodesOfItsOwn) {
  const Place place;
  Child child([&] {
    Actor own({.listen = &place, .greeting = 10});
    Connection& dialled = own.Connect(place_);
    server_.reset();
    Await("both its connections work", {&own},
          [&] { return dialled.flow().delivered == 10 && own.downs == 1; });
  });
  Connection& dialled = client_.Connect(place);
  Await("the child is reached", Both(), [&] { return dialled.flow().received == 10; });
  ASSERT_TRUE(client_.node.Disconnect(dialled.peer, 60s).ok());
  Await("the child is done", Both(), [&] { return child.done(); });
  Exchange();
}

TEST_F(Fork, DestroyingInAChildSparesDescriptorsThatItHasReused) {
  Child child([&] {
    const File own(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    const std::vector<int> all = OpenDescriptors();
    for (const int fd : all) {
      if (std::ranges::count(descriptors_, fd) == 0) dup2(own.fd(), fd);
    }
    server_.reset();
    EXPECT_EQ(OpenDescriptors(), all);
  });
  Await("the child is done", {}, [&] { return child.done(); });
}

TEST_F(Fork, AnotherThreadMayBeAnywhereInTheNodeAtTheFork) {
  Message message = std::move(server_->kept.front());
  neap_node* const node = server_->node.get();
  const std::jthread owner([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      Exchange();
      server_->kept.clear();
      EXPECT_TRUE(client_.node.ResetLink(connection_->peer).ok());
    }
  });
  for (size_t count = 0; count < Scale(100, 10); ++count) {
    Child child([&] {
      message = {};
      neap_node_wake(node);
      neap_node_destroy(node);
    });
    Await("the child is done", {}, [&] { return child.done(); });
  }
}

TEST_F(Fork, AChildThatLivesOnHidesNoCloseFromThePeers) {
  Child child(SleepUntilKilled);
  const auto linked = [&] { return client_.node.Info(connection_->peer)->linked != 0; };
  ASSERT_TRUE(server_->node.ResetLink(server_->latest->peer).ok());
  Await("the link is replaced", Both(), [&] { return client_.node.stats().reconnects == 1; });
  Exchange();
  EXPECT_LT(CountWakes(*server_), 100) << "the child's copy of the old link is still watched";

  Child second(SleepUntilKilled);
  server_.reset();
  Await("the client notices", {&client_}, [&] { return !linked(); });
  if (Cluster::transport() == "shm") {
    // Nothing but closing frees an abstract name.
    EXPECT_THROW(server_.emplace(ServerRole()), Error);
    child.Kill();
    second.Kill();
  }
  server_.emplace(ServerRole());
  Scrape();
  Await("the client finds the new server", Both(), [&] { return connection_->down; });
  EXPECT_EQ(connection_->cause, NEAP_PEER_RESTARTED);
}

TEST(Orphan, ThatHasDestroyedItsCopyDoesNotStopARestart) {
  struct Signals {
    std::atomic<bool> destroyed;
    std::atomic<bool> leave;
  };
  const Place place;
  const Place metrics;
  const Role role{.listen = &place, .settings = {"metrics.listen=" + metrics.address()}};
  const auto signals = Share<Signals>();
  Child parent([&] {
    std::optional<Actor> server(role);
    Await("the client has come", {&*server}, [&] { return server->ups == 1; });
    if (fork() != 0) RunUntilKilled(*server);
    server.reset();
    signals->destroyed = true;
    Await("the test is over", {}, [&] { return signals->leave.load(); });
  });
  Actor client({});
  const Connection& connection = client.Connect(place);
  Await("the server has forked", {&client}, [&] { return connection.up && signals->destroyed; });
  parent.Kill();
  Actor server(role);
  Await("the client finds the new server", {&client, &server}, [&] { return connection.down; });
  EXPECT_EQ(connection.cause, NEAP_PEER_RESTARTED);
  signals->leave = true;
}

TEST_F(Fork, EveryDescriptorClosesOnExec) {
  const File scraper = Scrape();
  const std::vector<int> all = OpenDescriptors();
  EXPECT_GE(all.size(), descriptors_.size() + 12);
  for (const int fd : all) {
    if (std::ranges::count(descriptors_, fd) != 0) continue;
    std::string target(256, '\0');
    const ssize_t size =
        readlink(("/proc/self/fd/" + std::to_string(fd)).c_str(), target.data(), 256);
    // The metrics server may have closed its end by now.
    EXPECT_TRUE(size < 0 || (fcntl(fd, F_GETFD) & FD_CLOEXEC) != 0) << target.c_str();
  }
}

}  // namespace
}  // namespace neap::testing
