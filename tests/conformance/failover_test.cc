// Two paths to a server: TCP through a proxy, which is dialled, and the address that it advertises.
#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <optional>

#include "tests/conformance/fixture.h"

namespace neap::testing {
namespace {

class Proxy {
 public:
  explicit Proxy(std::string target) {
    std::array<int, 2> ends{};
    EXPECT_EQ(pipe(ends.data()), 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    std::string program = "tools/proxy/proxy";
    std::string option = "--no-cuts";
    const std::array<char*, 4> words = {program.data(), option.data(), target.data(), nullptr};
    EXPECT_EQ(posix_spawn(&pid_, program.c_str(), &actions, nullptr, words.data(), environ), 0);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    output_ = fdopen(ends[0], "r");
    address_ = LastWordOfLine();
  }
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy() {
    if (pid_ > 0 && kill(pid_, SIGKILL) == 0) waitpid(pid_, nullptr, 0);
    static_cast<void>(std::fclose(output_));
  }

  const std::string& address() const { return address_; }

  void Swallow(bool swallow) {
    ASSERT_GT(pid_, 0);
    kill(pid_, swallow ? SIGUSR1 : SIGUSR2);
    EXPECT_EQ(LastWordOfLine(), swallow ? "swallowing" : "forwarding");
  }

 private:
  std::string LastWordOfLine() {
    std::string word;
    for (int next = 0; (next = std::fgetc(output_)) != '\n' && next != EOF;) {
      next == ' ' ? word.clear() : word.push_back(static_cast<char>(next));
    }
    return word;
  }

  pid_t pid_ = 0;
  std::FILE* output_ = nullptr;
  std::string address_;
};

class Failover : public Conformance {
 protected:
  void StartWith(const std::string& failback) {
    const std::string transport = Cluster::transport();
    const std::string any_port = "'" + Cluster::host() + ":0'";
    const std::string transports =
        "transports=[" + transport + (transport == "tcp" ? "]" : ", tcp]");
    server_ = &cluster_.Add(
        {transports, "listen=[" + any_port + ", '127.0.0.1:0']", "advertise=[" + any_port + "]"});
    service_ = server_->node.Bind(kService).value();
    const std::vector<std::string> addresses = server_->node.Listen().value();
    server_->address = addresses.front();
    proxy_.emplace(addresses.back());

    client_ = &cluster_.Add({transports, "timeouts.path=500ms", "timeouts.failback=" + failback});
    port_ = client_->node.Bind(0).value();
    peer_ = client_->node.Connect(proxy_->address()).value();
    ASSERT_TRUE(Await(server_->ups, 1));
    ASSERT_TRUE(Await(client_->ups, 1));
    cookie_ = server_->node
                  .Expose(server_->ups[0].peer, std::as_writable_bytes(std::span(exposed_)),
                          {.read = true})
                  .value();
  }

  // Messages and a read are under way all the time, and are checked.
  void WorkUntil(const std::function<bool()>& done) {
    const auto limit = std::chrono::steady_clock::now() + 90s;
    do {
      ASSERT_LT(std::chrono::steady_clock::now(), limit);
      const std::array<std::string, 3> payloads = {Pattern(10, ++round_), Pattern(70000, round_),
                                                   Pattern(2000, round_)};
      std::ranges::fill(read_, '\0');
      ASSERT_TRUE(port_.Read(peer_, cookie_, 0, std::as_writable_bytes(std::span(read_))).ok());
      for (const std::string& payload : payloads) Send(payload);
      ASSERT_TRUE(Await(server_->messages, payloads.size()));
      ASSERT_TRUE(Await(client_->outcomes, 1));
      ASSERT_EQ(client_->outcomes[0].outcome, Outcome::kDelivered);
      ASSERT_TRUE(read_ == exposed_);
      ASSERT_TRUE(std::ranges::equal(server_->messages, payloads, {}, &Seen::payload));
      server_->messages.clear();
      client_->outcomes.clear();
    } while (!done());
  }

  neap_peer_info Where() { return client_->node.Info(peer_).value(); }

  void ExpectBothEndsReported(const std::string& words, const std::string& reason) {
    for (TestNode* node : {client_, server_}) {
      ASSERT_FALSE(node->moves.empty());
      EXPECT_TRUE(node->moves.back().header.starts_with(words)) << node->moves.back().header;
      EXPECT_GE(Metric(*node, "neap_path_changes_total{reason=\"" + reason + "\"}"), 1);
      EXPECT_EQ(node->ups.size(), 1);
      EXPECT_TRUE(node->downs.empty());
    }
  }

  // The nodes may use the buffers for as long as they live.
  void TearDown() override {
    cluster_.Destroy(*client_);
    cluster_.Destroy(*server_);
  }

  std::optional<Proxy> proxy_;
  std::string exposed_ = Pattern(100000, 1);
  std::string read_ = std::string(exposed_.size(), '\0');
  Cookie cookie_{};
  uint64_t round_ = 0;
};

TEST_F(Failover, ASilentPathIsLeftForTheAdvertisedAddress) {
  ASSERT_NO_FATAL_FAILURE(StartWith("1h"));
  proxy_->Swallow(true);
  WorkUntil([] { return true; });
  EXPECT_EQ(Where().address, server_->address);
  ExpectBothEndsReported("failed over from tcp", "failover");
}

TEST_F(Failover, SoIsOneThatHasGone) {
  ASSERT_NO_FATAL_FAILURE(StartWith("1h"));
  WorkUntil([] { return true; });
  proxy_.reset();
  WorkUntil([] { return true; });
  EXPECT_EQ(Where().address, server_->address);
  ExpectBothEndsReported("failed over from tcp", "failover");
}

// The transport counts first. With TCP alone, the dialled address is the better one.
TEST_F(Failover, TheBestPathIsTakenOnceItIsProven) {
  ASSERT_NO_FATAL_FAILURE(StartWith("200ms"));
  const bool tcp = Cluster::transport() == "tcp";
  if (tcp) {
    proxy_->Swallow(true);
    WorkUntil([&] { return Where().address == server_->address; });
    proxy_->Swallow(false);
  }
  WorkUntil([&] {
    return Where().transport == Cluster::transport() &&
           Where().address == (tcp ? proxy_->address() : server_->address);
  });
  WorkUntil([] { return true; });
  ExpectBothEndsReported("failed back from tcp", "failback");
}

}  // namespace
}  // namespace neap::testing
