#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <set>
#include <span>
#include <sstream>

#include "gtest/gtest.h"
#include "metrics/definitions.h"
#include "metrics/endpoint.h"
#include "metrics/registry.h"
#include "transports/kinds.h"

namespace neap::metrics {
namespace {

std::span<core::Counter> CountersOf(auto& part) {
  return {reinterpret_cast<core::Counter*>(&part), sizeof part / sizeof(core::Counter)};
}

std::vector<prometheus::MetricFamily> FamiliesOf(const core::Stats& stats, core::Time now = {}) {
  const Source source{"", &stats};
  return Collect({&source, 1}, now);
}

// With a port, so that no family is empty.
std::vector<prometheus::MetricFamily> AllFamilies() {
  core::Stats stats;
  stats.ports[0].number.Set(4000);
  return FamiliesOf(stats);
}

bool Has(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

core::Address Loopback() { return core::Address::Parse("127.0.0.1:0").value(); }

int Request(const core::Address& address, const std::string& path) {
  const int fd = socket(address.raw()->sa_family, SOCK_STREAM, 0);
  EXPECT_EQ(connect(fd, address.raw(), address.raw_size()), 0);
  const std::string request = "GET " + path + " HTTP/1.0\r\n\r\n";
  EXPECT_EQ(write(fd, request.data(), request.size()), static_cast<ssize_t>(request.size()));
  return fd;
}

std::string Get(const core::Address& address, const std::string& path) {
  const int fd = Request(address, path);
  std::string reply;
  char buffer[4096];
  for (ssize_t size = 0; (size = read(fd, buffer, sizeof buffer)) > 0;) reply.append(buffer, size);
  close(fd);
  return reply;
}

TEST(Metrics, EveryCounterIsExactlyOneSeries) {
  core::Stats stats;
  uint64_t next = 0;
  for (core::Counter& counter : CountersOf(stats)) counter.Set(++next);
  for (core::Counter& counter : CountersOf(stats.transports[transports::kSim])) {
    counter.Set(0);
  }
  for (core::LatencyStats* histogram : {&stats.ack_latency, &stats.call_time}) {
    for (core::Counter& counter : CountersOf(*histogram)) counter.Set(0);
  }
  std::multiset<double> expected;
  for (const core::Counter& counter : CountersOf(stats)) {
    if (counter.get() != 0) expected.insert(static_cast<double>(counter.get()));
  }
  // A port's number and state become labels.
  for (core::PortStats& port : stats.ports) {
    expected.erase(static_cast<double>(port.number.get()));
    expected.erase(static_cast<double>(port.state.get()));
    port.state.Set(0);
    expected.insert({1, 0, 0, 0});
  }
  const core::Time now = core::Time() + std::chrono::hours(1);
  for (core::Counter* since : {&stats.blocked_send_since, &stats.held_flow_since}) {
    since->Set(core::NanosOf(now - static_cast<int64_t>(since->get()) * core::kSecond));
  }
  for (core::PoolStats& pool : stats.pools) {
    pool.shrink_nanos.Set(pool.shrink_nanos.get() * 1'000'000'000);
  }

  stats.certificate_expiry.Set(stats.certificate_expiry.get() * 1'000'000'000);

  std::multiset<double> exported;
  for (const prometheus::MetricFamily& family : FamiliesOf(stats, now)) {
    EXPECT_EQ(family.name.ends_with("_total"), family.type == prometheus::MetricType::Counter)
        << family.name;
    if (family.type == prometheus::MetricType::Histogram) continue;
    for (const prometheus::ClientMetric& series : family.metric)
      exported.insert(series.gauge.value);
  }
  EXPECT_EQ(exported, expected);
}

TEST(Metrics, RendersExactValuesUnderTheirLabels) {
  core::Stats stats;
  stats.budget_bytes.Set(68'719'476'737);
  stats.peers.Set(3);
  stats.pools[core::PoolKind::kChunks].hot_bytes.Set(4096);
  stats.pools[core::PoolKind::kPages].shrink_runs.Set(2);
  stats.pools[transports::kShmPool].shrink_released_bytes.Set(8192);
  stats.pools[transports::kVerbsPool].shrink_nanos.Set(250'000'000);
  stats.transports[transports::kTcp].writes.Set(7);
  for (const int64_t nanos : {250'000'000L, 250'000'001L, 499'999'999L, 60'000'000'000L}) {
    stats.ack_latency.Observe(nanos);
  }
  const std::string text = Render(FamiliesOf(stats));
  for (const char* line : {
           "neap_memory_budget_bytes 68719476737",
           "neap_peers 3",
           R"(neap_memory_bytes{pool="chunks",state="hot"} 4096)",
           R"(neap_shrink_runs_total{pool="pages"} 2)",
           R"(neap_shrink_released_bytes_total{pool="shm"} 8192)",
           R"(neap_shrink_seconds_total{pool="verbs"} 0.25)",
           R"(neap_transport_writes_total{transport="tcp"} 7)",
           R"(neap_ack_latency_seconds_bucket{le="0.1"} 0)",
           R"(neap_ack_latency_seconds_bucket{le="0.25"} 1)",
           R"(neap_ack_latency_seconds_bucket{le="10"} 3)",
           R"(neap_ack_latency_seconds_bucket{le="+Inf"} 4)",
           "neap_ack_latency_seconds_count 4",
           "neap_ack_latency_seconds_sum 61",
       }) {
    EXPECT_TRUE(Has(text, std::string("\n") + line + "\n")) << line << " is not in\n" << text;
  }
}

TEST(Metrics, AnAgeGrowsWithoutTheNodeAndIsNeverNegative) {
  core::Stats stats;
  stats.held_flow_since.Set(2'000'000'000);
  for (const auto& [nanos, age] : {std::pair(1'999'999'999L, "0"), std::pair(2'500'000'000L, "0.5"),
                                   std::pair(62'000'000'000L, "60")}) {
    const std::string text = Render(FamiliesOf(stats, core::TimeAt(nanos)));
    EXPECT_TRUE(Has(text, std::string("\nneap_oldest_held_flow_seconds ") + age + "\n")) << text;
    EXPECT_TRUE(Has(text, "\nneap_oldest_blocked_send_seconds 0\n")) << text;
  }
}

TEST(Metrics, APortIsListedOnceAndAnUnusedPlaceNever) {
  core::Stats stats;
  stats.ports[0].held_bytes.Set(1);  // What a port that has left the list once held.
  for (const size_t place : {1, 15}) {
    stats.ports.at(place).number.Set(4000);
    stats.ports.at(place).held_bytes.Set(300);
    stats.ports.at(place).limit_bytes.Set(400);
    stats.ports.at(place).state.Set(static_cast<uint64_t>(core::PortState::kPaused));
  }
  std::istringstream text(Render(FamiliesOf(stats)));
  std::string listed;
  for (std::string line; std::getline(text, line);) {
    if (line.starts_with("neap_port_")) listed += line + "\n";
  }
  EXPECT_EQ(listed, R"(neap_port_held_bytes{port="4000"} 300
neap_port_limit_bytes{port="4000"} 400
neap_port_state{port="4000",state="open"} 0
neap_port_state{port="4000",state="full"} 0
neap_port_state{port="4000",state="paused"} 1
neap_port_state{port="4000",state="draining"} 0
)");
}

TEST(Metrics, TheManualListsExactlyTheDefinitions) {
  std::vector<std::string> defined;
  for (const prometheus::MetricFamily& family : AllFamilies()) {
    std::string labels;
    for (const auto& label : family.metric.front().label) {
      labels += (labels.empty() ? "`" : ", `") + label.name + "`";
    }
    const char* type = family.type == prometheus::MetricType::Counter ? "counter" : "gauge";
    if (family.type == prometheus::MetricType::Histogram) type = "histogram";
    defined.push_back("| `" + family.name + "` | " + type + " | " + labels + " | " + family.help +
                      " |");
  }
  std::ifstream manual("docs/metrics.md");
  std::string listed;
  for (std::string line; std::getline(manual, line);) {
    if (line.starts_with("| `neap_")) listed += line + "\n";
  }
  std::string table;
  for (const std::string& row : defined) table += row + "\n";
  EXPECT_TRUE(listed == table) << "The table in docs/metrics.md should be:\n" << table;
}

TEST(Metrics, TheManualExplainsEveryLabelValue) {
  std::ostringstream manual;
  manual << std::ifstream("docs/metrics.md").rdbuf();
  for (const prometheus::MetricFamily& family : AllFamilies()) {
    for (const prometheus::ClientMetric& series : family.metric) {
      for (const auto& label : series.label) {
        const std::string& word = label.name == "port" ? label.name : label.value;
        EXPECT_TRUE(Has(manual.str(), "`" + word + "`")) << word;
      }
    }
  }
}

TEST(Endpoint, ServesLiveValuesAsAGoodGuest) {
  ASSERT_NE(std::signal(SIGPIPE, SIG_DFL), SIG_ERR);
  core::Stats stats;
  const auto registry = std::make_shared<Registry>();
  const auto membership = Registry::Join(registry, {"", &stats});
  const auto endpoint = Endpoint::Start(Loopback(), registry);
  ASSERT_TRUE(endpoint.ok()) << endpoint.status();
  const core::Address& address = (*endpoint)->address();

  // Scrapers that hang up before the answer would raise SIGPIPE, which now kills.
  for (int i = 0; i < 20; ++i) close(Request(address, "/metrics"));
  stats.peers.Set(42);
  EXPECT_TRUE(Has(Get(address, "/metrics"), "\nneap_peers 42\n"));
  EXPECT_TRUE(Has(Get(address, "/BUILD.bazel"), " 404 "));
  EXPECT_EQ(std::signal(SIGPIPE, SIG_DFL), SIG_DFL);

  int server_threads = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream status(task.path() / "status");
    std::string name;
    std::getline(status, name);
    std::string line;
    while (std::getline(status, line) && !line.starts_with("SigBlk:")) {
    }
    const uint64_t blocked = std::stoull(line.substr(7), nullptr, 16);
    const uint64_t wanted = 1 << (SIGPIPE - 1) | 1 << (SIGTERM - 1) | 1 << (SIGINT - 1);
    if (task.path().filename() == std::to_string(getpid())) {
      EXPECT_EQ(blocked & wanted, 0U);
    } else if (Has(name, "civetweb")) {
      EXPECT_EQ(blocked & wanted, wanted) << name;
      ++server_threads;
    }
  }
  EXPECT_GE(server_threads, 3);

  const auto second = Endpoint::Start(address, registry);
  EXPECT_EQ(core::CodeOf(second.status()), NEAP_ADDRESS_IN_USE);
  EXPECT_TRUE(Has(std::string(second.status().message()), address.ToString()));
}

TEST(Endpoint, ServesOnIpv6OrSaysWhyNot) {
  const core::Stats stats;
  const auto registry = std::make_shared<Registry>();
  const auto membership = Registry::Join(registry, {"", &stats});
  const auto endpoint = Endpoint::Start(core::Address::Parse("[::1]:0").value(), registry);
  if (endpoint.ok()) {
    EXPECT_TRUE(Has(Get((*endpoint)->address(), "/metrics"), "\nneap_peers 0\n"));
  } else {
    EXPECT_TRUE(Has(endpoint.status().ToString(), "without IPv6")) << endpoint.status();
  }
}

}  // namespace
}  // namespace neap::metrics
