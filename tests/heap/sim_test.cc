// Each allocation of the core fails in its turn, on the simulated network: with keys, with a device
// that moves the bytes of transfers, and with a second path to fail over to.
#include <gtest/gtest.h>

#include <array>
#include <optional>

#include "core/base/try_heap.h"
#include "plugins/test_pools.h"
#include "tests/heap/scenario.h"
#include "tests/sim/world.h"

namespace neap::testing {
namespace {

using core::Engine;

constexpr uint16_t kServerHost = 1;
constexpr uint16_t kClientHost = 2;

core::Config SimConfig() {
  return {.name = "a name too long to lie in its string",
          .keys = {{"first", std::string(32, 'k')}},
          .info_keys = {"first"},
          .flow_window = kFlowWindow};
}

// As the C API does it.
template <typename Call>
neap_status Guarded(Call&& call) {
  neap_status status = NEAP_NO_MEMORY;
  core::TryHeap([&] { status = call(); });
  return status;
}

class SimParty final : public Party {
 public:
  SimParty(sim::World& world, uint16_t host)
      : node_(world.Start(host, {.config = config_,
                                 .pools = pools_,
                                 .transports = {transports::kVerbs, transports::kTcp}})),
        engine_(node_.engine()) {
    node_.on_event = [this](const neap_event& event) { on_event(event); };
    config_.keys.push_back({"second", std::string(32, 's')});
  }

  neap_status Bind() override {
    uint16_t port = kOnlyPort;
    return Guarded([&] { return core::CodeOf(engine_.Bind(port, {})); });
  }
  neap_status Connect(neap_peer& peer) override {
    return Guarded([&] {
      const absl::StatusOr<neap_peer> handle = engine_.Connect(server_);
      peer = handle.value_or(0);
      return core::CodeOf(handle.status());
    });
  }
  neap_status Send(neap_peer peer, uint16_t to, neap_segment payload,
                   const neap_send_options& options) override {
    return Guarded([&] { return engine_.Send(kOnlyPort, peer, to, {&payload, 1}, options); });
  }
  neap_status Cancel(neap_peer peer, uint64_t tag) override {
    return engine_.Cancel(kOnlyPort, peer, tag);
  }
  neap_status Pause(bool paused) override { return engine_.Pause(kOnlyPort, paused); }
  neap_status Keep(const neap_event& message) override {
    const neap_event* kept = nullptr;
    const neap_status status = engine_.Keep(&message, kept);
    if (status == NEAP_OK) core::Memory::Release(static_cast<core::Body*>(kept->internal));
    return status;
  }
  neap_status AllocateBuffer(size_t size, void*& data) override {
    return engine_.AllocateBuffer(size, data);
  }
  neap_status ReleaseBuffer(void* data) override {
    return Guarded([&] { return engine_.ReleaseBuffer(data); });
  }
  neap_status Expose(neap_peer peer, neap_mutable_segment range, neap_cookie& cookie) override {
    return Guarded([&] {
      return engine_.Expose(peer, {range.data, range.size}, NEAP_EXPOSE_READ | NEAP_EXPOSE_WRITE,
                            cookie);
    });
  }
  neap_status Transfer(neap_peer peer, bool write, const neap_cookie& cookie,
                       neap_mutable_segment local, const neap_transfer_options& options) override {
    const core::Segment bytes{local.data, local.size};
    return Guarded([&] {
      return engine_.Transfer(kOnlyPort, peer, write, {cookie, 0}, {&bytes, 1}, options);
    });
  }
  neap_status ResetLink(neap_peer peer) override { return engine_.ResetLink(peer); }
  neap_status Reload() override {
    config_.budget = Budget() + core::kMiB;
    return Guarded([&] { return core::CodeOf(engine_.Reload(config_, pools_)); });
  }
  uint64_t Budget() override { return node_.stats().budget_bytes.get(); }
  void Close(int64_t timeout_ns) override { engine_.Close(core::Duration(timeout_ns)); }

  core::TransportKind TransportOf(neap_peer peer) const {
    neap_peer_info info{};
    engine_.GetPeerInfo(peer, info);
    return std::string_view(info.transport) == "tcp" ? transports::kTcp : transports::kVerbs;
  }
  // What a closed node still has charged or mapped.
  std::array<size_t, 4> Remains() {
    engine_.pass().EndBatch();
    neap_port_stats port{};
    engine_.GetPortStats(kOnlyPort, port);
    engine_.Trim();
    core::Memory& memory = node_.memory();
    return {memory.send_account().used + memory.buffers().charged_bytes(),
            memory.link_account().used, port.held_bytes, node_.mapper->mapped};
  }

 private:
  core::Config config_ = SimConfig();
  const std::shared_ptr<const core::PoolFactory> pools_ = plugins::TestPools();
  const core::Address server_ = sim::Network::AddressOf(kServerHost);
  sim::Node& node_;
  Engine& engine_;
};

class SimStage final : public Stage {
 public:
  SimParty& client() override { return client_; }
  SimParty& server() override { return server_; }
  bool RunUntil(const std::function<bool()>& done) override { return world_.RunUntil(done); }
  bool BreakPath(neap_peer peer) override {
    world_.network.Heal();
    world_.network.SetBroken({kServerHost, 0, client_.TransportOf(peer)}, true);
    return true;
  }

 private:
  sim::World world_;
  SimParty server_{world_, kServerHost};
  SimParty client_{world_, kClientHost};
};

void FailEach(int64_t outage) {
  std::optional<std::array<size_t, 4>> unharmed;
  const int64_t runs = FailEachAllocation(outage, [&] {
    SimStage stage;
    Play(stage);
    if (!unharmed) unharmed = stage.client().Remains();
    EXPECT_EQ(stage.client().Remains(), *unharmed);
    EXPECT_EQ(stage.server().Remains(), *unharmed);
  });
  ::testing::Test::RecordProperty("runs", static_cast<int>(runs));
  EXPECT_GT(runs, 200);
}

TEST(SimulatedHeap, FailsOnce) { FailEach(1); }
TEST(SimulatedHeap, FailsForAWhile) { FailEach(kLongOutage); }

}  // namespace
}  // namespace neap::testing
