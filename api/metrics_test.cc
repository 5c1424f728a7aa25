// Metrics as an application sees them: of several nodes, and beside the data path.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <new>
#include <sstream>
#include <thread>

#include "tests/conformance/harness.h"

namespace {

// Runs before each allocation, which lets a test stop a scrape at any point of its work.
thread_local const std::function<void()>* before_allocation = nullptr;

}  // namespace

// NOLINTBEGIN(*-no-malloc,*-inconsistent-declaration-parameter-name)
void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  if (const auto* hook = std::exchange(before_allocation, nullptr)) {
    (*hook)();
    before_allocation = hook;
  }
  return std::malloc(size);
}
void* operator new(size_t size) {
  if (void* memory = operator new(size, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }
// NOLINTEND(*-no-malloc,*-inconsistent-declaration-parameter-name)

namespace neap::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

// Each line without its value.
std::vector<std::string> SeriesOf(const std::string& text) {
  std::vector<std::string> series;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    series.push_back(line.substr(0, line.rfind(' ')));
  }
  return series;
}

class SharedMetrics : public ::testing::Test {
 protected:
  Result<Node> Open(const std::string& name) {
    return Cluster::Open({"name=" + name}, {.metrics = &metrics_});
  }
  TestNode& Add(const std::string& name, NodeOptions options = {}) {
    options.metrics = &metrics_;
    TestNode& added = cluster_.Add({"name=" + name, "metrics.listen=127.0.0.1:0"}, options);
    added.address = added.node.Listen().value().front();
    return added;
  }

  Metrics metrics_ = Metrics::Open().value();
  Cluster cluster_;
};

TEST_F(SharedMetrics, HaveEachFamilyOnceAndEachNodeWhileItLives) {
  EXPECT_EQ(metrics_.address(), "");
  EXPECT_EQ(metrics_.text(), "");
  TestNode& first = Add("first");
  Add(R"('a"b\')");
  EXPECT_EQ(first.node.metrics_address(), "");
  EXPECT_THAT(metrics_.text(), HasSubstr(R"(
# TYPE neap_peers gauge
neap_peers{name="first"} 0
neap_peers{name="a\"b\\"} 0
#)"));
  std::vector<std::string> series = SeriesOf(metrics_.text());
  std::ranges::sort(series);
  EXPECT_EQ(std::ranges::adjacent_find(series), series.end());
  EXPECT_THAT(first.node.metrics_text(), HasSubstr("\nneap_peers{name=\"first\"} 0\n#"));

  const Result<Node> twin = Open("first");
  ASSERT_FALSE(twin.ok());
  EXPECT_THAT(twin.error().what(), HasSubstr(R"(already have a node named "first")"));
  EXPECT_THAT(metrics_.text(), HasSubstr(R"(name="first")"));
  cluster_.Destroy(first);
  EXPECT_THAT(metrics_.text(), Not(HasSubstr(R"(name="first")")));
  EXPECT_TRUE(Open("first").ok());
}

TEST_F(SharedMetrics, OutliveTheirNodesDuringScrapesAndTheOtherWayRound) {
  const Node survivor = Open("survivor").value();
  {
    std::atomic<int> scrapes = 0;
    const std::jthread scraper([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++scrapes) {
        EXPECT_THAT(metrics_.text(), HasSubstr(R"(neap_peers{name="survivor"})"));
      }
    });
    for (int round = 0; round < 20 || scrapes < 20; ++round) {
      std::optional<Node> nodes[] = {Open("a").value(), Open("b").value()};
      nodes[round % 2].reset();
    }
  }
  metrics_ = Metrics::Open().value();
  EXPECT_THAT(survivor.metrics_text(), HasSubstr("neap_peers"));
}

TEST_F(SharedMetrics, SeriesDoNotGrowWithPeers) {
  TestNode& server = Add("server");
  TestNode& client = Add("client");
  const std::vector<std::string> before = SeriesOf(metrics_.text());
  const Port port = client.node.Bind(0).value();
  for (uint16_t n = 1; n <= 100; ++n) {
    ASSERT_TRUE(port.Send(client.node.Connect(server.address).value(), n, AsBytes("x")).ok());
  }
  ASSERT_TRUE(cluster_.RunUntil([&] { return client.outcomes.size() == 100; }));
  EXPECT_THAT(metrics_.text(), HasSubstr("\nneap_peers{name=\"server\"} 100\n"));
  EXPECT_EQ(SeriesOf(metrics_.text()), before);
}

// In the next two, anything that a scrape and the data path both had to hold would be a deadlock.
TEST_F(SharedMetrics, MessagesFlowInTheMiddleOfAScrape) {
  TestNode& server = Add("server");
  TestNode& client = Add("client");
  const Port inbox = server.node.Bind(0).value();
  const Port port = client.node.Bind(0).value();
  const Peer peer = client.node.Connect(server.address).value();
  size_t allocations = 0;
  const std::function<void()> round_trip = [&] {
    if (allocations++ % 16 != 0) return;
    const size_t done = client.outcomes.size();
    ASSERT_TRUE(port.Send(peer, inbox.number(), AsBytes("x"), {.report = true}).ok());
    ASSERT_TRUE(cluster_.RunUntil([&] { return client.outcomes.size() > done; }));
  };
  before_allocation = &round_trip;
  const std::string text = metrics_.text();
  before_allocation = nullptr;
  EXPECT_GT(server.messages.size(), 20);
  EXPECT_THAT(text, HasSubstr("neap_peers"));
}

TEST_F(SharedMetrics, AScrapeSucceedsInTheMiddleOfSendsAndPolls) {
  TestNode& server = Add("server");
  TestNode& client = Add("client");
  const Port inbox = server.node.Bind(0).value();
  const Port port = client.node.Bind(0).value();
  size_t scrapes = 0;
  const std::function<void()> scrape = [&] { scrapes += metrics_.text().empty() ? 0 : 1; };
  before_allocation = &scrape;
  const Peer peer = client.node.Connect(server.address).value();
  EXPECT_TRUE(port.Send(peer, inbox.number(), AsBytes("x"), {.report = true}).ok());
  EXPECT_TRUE(cluster_.RunUntil([&] { return !client.outcomes.empty(); }));
  before_allocation = nullptr;
  EXPECT_GT(scrapes, 20);
}

TEST_F(SharedMetrics, AChildOfForkIsRefusedAndLeavesTheParentServing) {
  const Profile profile = Profile::Load({}, {"metrics.listen=127.0.0.1:0"}).value();
  metrics_ = Metrics::Open(profile).value();
  const pid_t child = fork();
  if (child == 0) {
    char* text = nullptr;
    neap_node* node = nullptr;
    const neap_node_options options{.size = sizeof options, .metrics = metrics_.get()};
    const bool refused = neap_metrics_text(metrics_.get(), &text) == NEAP_FORKED &&
                         neap_metrics_address(metrics_.get()) == nullptr &&
                         neap_node_open(profile.get(), &options, &node, nullptr) == NEAP_FORKED;
    neap_metrics_destroy(metrics_.get());
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  const Result<Metrics> second = Metrics::Open(
      Profile::Load({}, {"metrics.listen=" + std::string(metrics_.address())}).value());
  ASSERT_FALSE(second.ok());
  EXPECT_EQ(second.error().status().code(), NEAP_ADDRESS_IN_USE);
}

}  // namespace
}  // namespace neap::testing
