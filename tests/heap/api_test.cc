// Each allocation of the library fails in its turn, from opening a node to destroying it. Without a
// progress thread every run makes them in nearly the same order.
#include <gtest/gtest.h>

#include <array>
#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "tests/conformance/harness.h"
#include "tests/heap/scenario.h"

namespace neap::testing {
namespace {

using Profile = std::unique_ptr<neap_profile, decltype(&neap_profile_free)>;
// They differ in their budget.
using Profiles = std::array<Profile, 2>;
constexpr uint64_t kFirstBudget = uint64_t{256} << 20;

Profile Load(const std::string& transport, uint64_t budget) {
  const std::string transports = "transports=[" + transport + "]";
  const std::string memory = "memory.budget=" + std::to_string(budget >> 20) + "MiB";
  const std::string window = "limits.flow_window=" + std::to_string(kFlowWindow >> 10) + "KiB";
  const std::string listen = "listen=\"" + Cluster::host() + ":0\"";
  const std::array settings = {transports.c_str(),      memory.c_str(),
                               window.c_str(),          listen.c_str(),
                               "timeouts.link=60s",     "timeouts.peer=120s",
                               "timeouts.connect=120s", "security.allow_anyone=true",
                               "verbs.ack_timeout=2s"};
  neap_profile* profile = nullptr;
  EXPECT_EQ(neap_profile_load(nullptr, settings.data(), settings.size(), &profile, nullptr),
            NEAP_OK);
  return {profile, neap_profile_free};
}

class ApiParty final : public Party {
 public:
  ApiParty(const Profiles& profiles, bool threaded, const ApiParty* server)
      : profiles_(profiles), threaded_(threaded), server_(server) {
    const neap_node_options options{.size = sizeof options, .log = [](void*, int, const char*) {}};
    EXPECT_EQ(Insist([&] { return neap_node_open(profiles[0].get(), &options, &node_, nullptr); }),
              NEAP_OK);
  }
  ~ApiParty() override {
    sim::InNeap([&] { neap_node_destroy(node_); });
  }

  neap_status Bind() override {
    uint16_t port = kOnlyPort;
    return neap_port_bind(node_, &port, nullptr, nullptr);
  }
  void Serve() override {
    if (server_ == nullptr) {
      EXPECT_EQ(Insist([&] { return neap_node_listen(node_, nullptr); }), NEAP_OK);
    }
    if (threaded_) {
      EXPECT_EQ(Insist([&] { return neap_node_start_thread(node_, kOnlyPort); }), NEAP_OK);
    }
  }
  neap_status Connect(neap_peer& peer) override {
    return neap_connect(node_, neap_node_address(server_->node_, 0), &peer, nullptr);
  }
  neap_status Send(neap_peer peer, uint16_t to, neap_segment payload,
                   const neap_send_options& options) override {
    return neap_send(node_, kOnlyPort, peer, to, &payload, 1, &options);
  }
  neap_status Cancel(neap_peer peer, uint64_t tag) override {
    return neap_cancel(node_, kOnlyPort, peer, tag);
  }
  neap_status Pause(bool paused) override {
    return neap_port_pause(node_, kOnlyPort, paused ? 1 : 0);
  }
  neap_status Keep(const neap_event& message) override {
    if (threaded_) return NEAP_OK;
    const neap_event* kept = nullptr;
    const neap_status status = neap_message_keep(node_, &message, &kept);
    neap_message_release(kept);
    return status;
  }
  neap_status AllocateBuffer(size_t size, void*& data) override {
    return neap_buffer_allocate(node_, size, &data);
  }
  neap_status ReleaseBuffer(void* data) override { return neap_buffer_release(node_, data); }
  neap_status Expose(neap_peer peer, neap_mutable_segment range, neap_cookie& cookie) override {
    return neap_expose(node_, peer, range.data, range.size, NEAP_EXPOSE_READ | NEAP_EXPOSE_WRITE,
                       &cookie);
  }
  neap_status Transfer(neap_peer peer, bool write, const neap_cookie& cookie,
                       neap_mutable_segment local, const neap_transfer_options& options) override {
    const neap_segment from{local.data, local.size};
    return write ? neap_write(node_, kOnlyPort, peer, &cookie, 0, &from, 1, &options)
                 : neap_read(node_, kOnlyPort, peer, &cookie, 0, &local, 1, &options);
  }
  neap_status ResetLink(neap_peer peer) override { return neap_peer_reset_link(node_, peer); }
  neap_status Reload() override {
    return neap_node_reload(node_, profiles_[Budget() == kFirstBudget ? 1 : 0].get(), nullptr);
  }
  uint64_t Budget() override {
    neap_node_stats stats{.size = sizeof stats};
    neap_node_get_stats(node_, &stats);
    return stats.memory_budget_bytes;
  }
  void Close(int64_t timeout_ns) override { neap_node_close(node_, timeout_ns); }

  // Returns whether there were events.
  bool Step() { return !closed_ && (threaded_ ? Receive() : Poll()); }

 private:
  void Deliver(const neap_event& event) {
    closed_ = event.type == NEAP_EVENT_CLOSED;
    on_event(event);
  }
  bool Poll() {
    neap_batch batch{};
    EXPECT_EQ(sim::InNeap([&] { return neap_poll(node_, 0, &batch); }), NEAP_OK);
    for (size_t index = 0; index < batch.count; ++index) Deliver(*neap_batch_event(&batch, index));
    return batch.count != 0;
  }
  bool Receive() {
    const neap_event* event = nullptr;
    const neap_status status = Insist([&] { return neap_receive(node_, kOnlyPort, 0, &event); });
    if (status == NEAP_NO_EVENT) return false;
    EXPECT_TRUE(status == NEAP_OK || status == NEAP_CLOSED) << neap_status_text(status);
    Deliver(status == NEAP_OK ? *event : neap_event{.type = NEAP_EVENT_CLOSED});
    sim::InNeap([&] { neap_message_release(event); });
    return true;
  }

  const Profiles& profiles_;
  const bool threaded_;
  const ApiParty* const server_;  // Null at the server.
  neap_node* node_ = nullptr;
  bool closed_ = false;
};

class ApiStage final : public Stage {
 public:
  ApiStage(const Profiles& profiles, bool threaded)
      : server_(profiles, threaded, nullptr), client_(profiles, threaded, &server_) {}

  Party& client() override { return client_; }
  Party& server() override { return server_; }
  bool RunUntil(const std::function<bool()>& done) override {
    const auto start = std::chrono::steady_clock::now();
    while (!done()) {
      const auto waited = std::chrono::steady_clock::now() - start;
      if (waited > std::chrono::seconds(30)) return false;
      // Redials back off, and would take seconds to use a long outage up.
      if (waited > std::chrono::milliseconds(10) && HeapHasFailed()) MendHeap();
      const bool busy = client_.Step();
      if (!server_.Step() && !busy) std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    return true;
  }

 private:
  ApiParty server_;
  ApiParty client_;
};

ptrdiff_t CountDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

class Heap : public ::testing::TestWithParam<std::tuple<std::string, bool, int64_t>> {};

TEST_P(Heap, FailsAtEachAllocation) {
  const std::string transport = std::get<std::string>(GetParam());
  const Profiles profiles = {Load(transport, kFirstBudget), Load(transport, 2 * kFirstBudget)};
  std::optional<ptrdiff_t> descriptors;
  const int64_t runs = FailEachAllocation(std::get<int64_t>(GetParam()), [&] {
    Play(*std::make_unique<ApiStage>(profiles, std::get<bool>(GetParam())));
    if (!descriptors) descriptors = CountDescriptors();  // librdmacm keeps its devices open.
    EXPECT_EQ(CountDescriptors(), descriptors);
  });
  RecordProperty("runs", static_cast<int>(runs));
  EXPECT_GT(runs, 200);
}

std::vector<std::string> Transports() {
  if (Cluster::transport() == "verbs") return {"verbs"};
  return {"tcp", "shm"};
}

std::vector<bool> Threaded() {
#ifdef __SANITIZE_THREAD__
  return {true};  // A polled run has one thread, and so no race to find.
#else
  return {false, true};
#endif
}

INSTANTIATE_TEST_SUITE_P(, Heap,
                         ::testing::Combine(::testing::ValuesIn(Transports()),
                                            ::testing::ValuesIn(Threaded()),
                                            ::testing::Values(1, kLongOutage)),
                         [](const auto& test) {
                           return std::get<std::string>(test.param) +
                                  (std::get<bool>(test.param) ? "_thread" : "_polled") +
                                  (std::get<int64_t>(test.param) == 1 ? "_once" : "_for_a_while");
                         });

// Only the thread is refused here, since the calls are made outside of Neap's realm.
TEST(StarvedThread, DropsTheUnsortedMessagesOfAnUnboundPort) {
  const Profile profile = Load("tcp", kFirstBudget);
  int stranded = 0;
  FailEachAllocation(INT32_MAX, [&] {
    neap_node* node = nullptr;
    uint16_t port = kOnlyPort;
    neap_peer self = 0;
    ASSERT_EQ(neap_node_open(profile.get(), nullptr, &node, nullptr), NEAP_OK);
    ASSERT_EQ(neap_port_bind(node, &port, nullptr, nullptr), NEAP_OK);
    ASSERT_EQ(neap_node_listen(node, nullptr), NEAP_OK);
    ASSERT_EQ(neap_connect(node, neap_node_address(node, 0), &self, nullptr), NEAP_OK);
    ASSERT_EQ(neap_send(node, port, self, port, nullptr, 0, nullptr), NEAP_OK);
    ASSERT_EQ(neap_node_start_thread(node, 0), NEAP_OK);
    neap_node_stats stats{.size = sizeof stats};
    for (bool failed = false; !failed && stats.messages_acknowledged == 0;) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      failed = HeapHasFailed();
      neap_node_get_stats(node, &stats);
    }

    EXPECT_EQ(neap_port_unbind(node, port), NEAP_OK);
    EXPECT_EQ(neap_port_bind(node, &port, nullptr, nullptr), NEAP_OK);
    if (stats.messages_received != 0 && stats.messages_acknowledged == 0) ++stranded;
    MendHeap();
    neap_node_close(node, 0);
    for (const neap_event* event = nullptr; neap_receive(node, port, -1, &event) == NEAP_OK;) {
      EXPECT_FALSE(event->type == NEAP_EVENT_MESSAGE && stats.messages_received != 0);
      neap_message_release(event);
    }
    neap_node_destroy(node);
  });
  EXPECT_GT(stranded, 0);
}

}  // namespace
}  // namespace neap::testing
