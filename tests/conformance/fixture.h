// A client with a port and a connection to a server with another: where most cases start.
#ifndef NEAP_TESTS_CONFORMANCE_FIXTURE_H_
#define NEAP_TESTS_CONFORMANCE_FIXTURE_H_

#include <gtest/gtest.h>

#include <stdexcept>

#include "tests/conformance/harness.h"

namespace neap::testing {

using namespace std::
    chrono_literals;  // NOLINT(google-*-using-namespace,google-global-names-in-headers)

inline constexpr uint16_t kService = 4000;
inline constexpr size_t kKiB = 1024;

inline uint64_t Metric(const TestNode& node, const std::string& series) {
  const std::string text = node.node.metrics_text();
  const size_t at = text.find("\n" + series + " ");
  if (at == std::string::npos) throw std::runtime_error("there is no series " + series);
  return std::stoull(text.substr(at + series.size() + 2));
}

class Conformance : public ::testing::Test {
 protected:
  void Start(const std::vector<std::string>& server_settings = {},
             const std::vector<std::string>& client_settings = {},
             const PortOptions& options = {}) {
    server_ = &cluster_.AddServer(server_settings);
    client_ = &cluster_.Add(client_settings);
    service_ = server_->node.Bind(kService, options).value();
    port_ = client_->node.Bind(0).value();
    peer_ = client_->node.Connect(server_->address).value();
  }

  // Waits for room if it has to.
  void Send(const std::string& payload, const SendOptions& options = {}, uint16_t to = kService) {
    for (;;) {
      const size_t writables = client_->writables.size();
      const Status status = port_.Send(peer_, to, AsBytes(payload), options);
      if (status.ok()) return;
      ASSERT_TRUE(status.would_block()) << status.text();
      ASSERT_TRUE(cluster_.RunUntil([&] { return client_->writables.size() > writables; }));
    }
  }

  bool Await(const std::vector<Seen>& events, size_t count) {
    return cluster_.RunUntil([&] { return events.size() >= count; });
  }

  void ExpectEverySizeArrives() {
    const std::vector<size_t> sizes = {0,    1,     64,    1024,  1025,  3900,   4088,   4089,
                                       4096, 16000, 16384, 16385, 65537, 300000, 1048577};
    for (const size_t size : sizes) {
      Send(Pattern(size, size), {.header = AsBytes(Pattern(size % 257, ~size))});
    }
    ASSERT_TRUE(Await(server_->messages, sizes.size()));
    for (size_t index = 0; index < sizes.size(); ++index) {
      const size_t size = sizes[index];
      EXPECT_TRUE(server_->messages[index].payload == Pattern(size, size)) << size;
      EXPECT_EQ(server_->messages[index].header, Pattern(size % 257, ~size)) << size;
    }
    EXPECT_EQ(server_->node.stats().reconnects, 0);
    EXPECT_EQ(client_->node.stats().messages_resent, 0);
  }

  Cluster cluster_;
  TestNode* server_ = nullptr;
  TestNode* client_ = nullptr;
  Port service_;
  Port port_;
  Peer peer_{};
};

}  // namespace neap::testing

#endif  // NEAP_TESTS_CONFORMANCE_FIXTURE_H_
