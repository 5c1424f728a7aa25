// Nodes on a simulated network with a fake clock, for the core's tests.
#ifndef NEAP_TESTS_SIM_ENGINE_FIXTURE_H_
#define NEAP_TESTS_SIM_ENGINE_FIXTURE_H_

#include <gtest/gtest.h>

#include <deque>

#include "core/wire/hello.h"
#include "plugins/test_pools.h"
#include "tests/sim/world.h"

namespace neap::core {

inline constexpr uint16_t kServer = 1;
inline constexpr uint16_t kClient = 2;
inline constexpr uint16_t kPort = 4000;

struct Seen : neap_event {
  std::string text;  // The payload, or the details.
};

// A node, with a record of its events.
struct App {
  App(sim::World& world, uint16_t host, const sim::NodeOptions& options, neap_port_options port)
      : node(world.Start(host, options)), engine(node.engine()) {
    Bind(kPort, port);
    node.on_event = [this](const neap_event& event) {
      Seen seen{event};
      for (const Segment& part : Segments(event.payload, event.segment_count)) {
        seen.text.append(static_cast<const char*>(part.data), part.size);
      }
      if (event.type == NEAP_EVENT_PEER_DOWN) seen.text = static_cast<const char*>(event.header);
      order.push_back(event.type);
      by_type[event.type].push_back(seen);
      if (keeps && event.type == NEAP_EVENT_MESSAGE) {
        EXPECT_EQ(engine.Keep(&event, kept.emplace_back()), NEAP_OK);
      }
    };
  }
  ~App() { Release(kept.size()); }

  void Bind(uint16_t port, neap_port_options options = {}) {
    ASSERT_TRUE(engine.Bind(port, options).ok());
  }
  neap_peer Connect(uint16_t host) { return peer = *engine.Connect(sim::Network::AddressOf(host)); }
  neap_status Send(const std::string& payload, neap_send_options options = {},
                   uint16_t to = kPort) {
    const Segment segment{payload.data(), payload.size()};
    return engine.Send(kPort, peer, to, {&segment, 1}, options);
  }
  // Sends until it would block, and returns the count.
  size_t Flood(size_t size, uint16_t to = kPort) {
    const std::string payload(size, 'f');
    size_t count = 0;
    while (Send(payload, {}, to) == NEAP_OK) ++count;
    return count;
  }
  void Release(size_t count) {
    for (; count != 0; --count, kept.pop_front()) {
      Memory::Release(static_cast<Body*>(kept.front()->internal));
    }
  }
  neap_port_stats PortStats(uint16_t port = kPort) {
    neap_port_stats stats{};
    engine.GetPortStats(port, stats);
    return stats;
  }

  sim::Node& node;
  Engine& engine;
  neap_peer peer = 0;
  bool keeps = false;
  std::deque<const neap_event*> kept;
  std::vector<uint16_t> order;
  std::array<std::vector<Seen>, NEAP_EVENT_PEER_MOVED + 1> by_type;
  std::vector<Seen>& messages = by_type[NEAP_EVENT_MESSAGE];
  std::vector<Seen>& outcomes = by_type[NEAP_EVENT_OUTCOME];
  std::vector<Seen>& writables = by_type[NEAP_EVENT_WRITABLE];
  std::vector<Seen>& ups = by_type[NEAP_EVENT_PEER_UP];
  std::vector<Seen>& downs = by_type[NEAP_EVENT_PEER_DOWN];
};

class EngineTest : public ::testing::Test {
 protected:
  App& Add(uint16_t host, const Config& config = {}, neap_port_options port = {}) {
    return apps_.emplace_back(world_, host, sim::NodeOptions{config, 16 * kKiB, pools_}, port);
  }
  App& AddClient(uint16_t host = kClient, const Config& config = {}) {
    App& client = Add(host, config);
    client.Connect(kServer);
    EXPECT_TRUE(Await(client.ups, 1));
    world_.RunFor(kMillisecond);
    return client;
  }
  bool Await(const std::vector<Seen>& events, size_t count, Duration limit = 600 * kSecond) {
    return world_.RunUntil([&] { return events.size() >= count; }, limit);
  }
  Time now() const { return world_.network.now(); }
  void Partition(bool partitioned) {
    world_.network.SetPartition(kClient, kServer, partitioned);
    world_.network.SetPartition(kServer, kClient, partitioned);
  }

  std::shared_ptr<const PoolFactory> pools_ = plugins::TestPools();
  sim::World world_;
  std::deque<App> apps_;
};

// A peer played by hand, frame by frame.
class RawPeerTest : public EngineTest {
 protected:
  explicit RawPeerTest(const Config& config = {.max_flows = 2}) : server_(Add(kServer, config)) {}

  void Write(FrameHeader header, const std::string& payload = {}) {
    Crc crc;
    crc.Add(payload.data(), payload.size());
    header.length = header.length != 0 ? header.length : payload.size();
    header.payload_crc = header.payload_crc != 0 ? header.payload_crc : crc.value();
    header.header_crc = HeaderCrc(header);
    world_.network.Send(*wire_, 0, std::string(reinterpret_cast<char*>(&header), sizeof header));
    if (!payload.empty()) world_.network.Send(*wire_, 0, payload);
    world_.RunFor(kMillisecond);
  }
  void Greet(Hello hello = {}, const std::string& extra = {}) {
    hello.cluster = "neap";
    hello.incarnation = hello.generation = hello.max_flows = 1;
    hello.dialler_id = world_.network.Random();
    hello.frame_size = hello.fragment_size = kMinFrameSize;
    wire_ = world_.network.Connect(kClient + 1, kServer);
    Write({.type = FrameType::kHello, .sequence = kMagic}, Encode(hello) + extra);
  }
  void Join() {
    Greet();
    Write({.type = FrameType::kSynced});
  }
  static std::string Record(RecordHeader record, size_t size) {
    return std::string(reinterpret_cast<char*>(&record), sizeof record) + std::string(size, 'r');
  }
  bool hung_up() const { return wire_->pipes[1].closed; }

  App& server_;
  std::shared_ptr<sim::Wire> wire_;
};

}  // namespace neap::core

#endif  // NEAP_TESTS_SIM_ENGINE_FIXTURE_H_
