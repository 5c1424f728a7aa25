#include "core/engine/info.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <utility>
#include <vector>

#include "yaml-cpp/emitter.h"

namespace neap::core {
namespace {

// Together they keep the answer within the room that links have in reserve.
constexpr size_t kMaxListed = 100;
constexpr size_t kMaxListedFlows = 8;

// YAML in flow style with quoted strings is JSON. Protobuf's printer will not do: it quotes 64-bit
// integers, and as doubles large peer handles would be rounded.
class JsonObject {
 public:
  explicit JsonObject(YAML::Emitter& out) : out_(out) { out_ << YAML::Flow << YAML::BeginMap; }
  // This allocates, so no destructor may do it.
  void End() { out_ << YAML::EndMap; }

  // Every text here is printable ASCII already.
  void Text(const char* name, const std::string& text) {
    Field(name) << YAML::DoubleQuoted << text;
  }
  // As digits, because the emitter would format a number by the application's locale.
  void Number(const char* name, uint64_t number) { Field(name) << std::to_string(number); }
  void Flag(const char* name, bool flag) { Field(name) << flag; }

  // Calls `write(object, item)` for each item.
  template <typename Items, typename Write>
  void Objects(const char* name, const Items& items, Write&& write) {
    Field(name) << YAML::Flow << YAML::BeginSeq;
    for (const auto& item : items) {
      JsonObject object(out_);
      write(object, item);
      object.End();
    }
    out_ << YAML::EndSeq;
  }

 private:
  YAML::Emitter& Field(const char* name) { return out_ << YAML::DoubleQuoted << name; }

  YAML::Emitter& out_;
};

// Items with a rank, of which only the highest are listed.
template <typename Item>
class Ranking {
 public:
  // One that holds others up ranks above all that do not.
  void Add(Item item, bool blocked, size_t bytes) { items_.push_back({{blocked, bytes}, item}); }
  size_t size() const { return items_.size(); }

  std::vector<Item> Top(size_t limit) {
    std::ranges::stable_sort(items_, std::greater(), &Ranked::first);
    std::vector<Item> top;
    for (const Ranked& ranked : std::span(items_).first(std::min(limit, items_.size())))
      top.push_back(ranked.second);
    return top;
  }

 private:
  using Ranked = std::pair<std::pair<bool, size_t>, Item>;
  std::vector<Ranked> items_;
};

struct BusyFlow {
  const char* state() const { return refused ? "refused" : paused ? "paused" : "moving"; }
  bool blocked() const { return refused || paused; }

  const char* direction;
  FlowId id;
  bool refused;
  bool paused;
  size_t bytes;
  Time held_since = kNever;
};

template <typename Visit>
void ForEachBusyFlow(Connection& connection, Visit&& visit) {
  connection.traffic().sender().ForEachFlow([&](const SendFlow& flow) {
    if (!flow.queue.empty() || flow.wants_credit)
      visit(BusyFlow{"out", flow.id, flow.refused, flow.paused, flow.queue.weight()});
  });
  Receiver& receiver = connection.traffic().receiver();
  receiver.ForEachFlow([&](const ReceiveFlow& flow) {
    // What a peer holds at a port is shown with one of its two flows there.
    const bool first =
        flow.id.lane() == Lane::kBulk || !receiver.FindFlow({flow.id.port(), Lane::kBulk});
    const Holding* holding = first ? receiver.FindHolding(flow.id.port()) : nullptr;
    const BusyFlow busy{"in",
                        flow.id,
                        flow.refused,
                        flow.stopped,
                        holding != nullptr ? holding->held() : 0,
                        flow.counted.held ? flow.since : kNever};
    if (busy.bytes != 0 || busy.blocked()) visit(busy);
  });
}

uint64_t MillisSince(Time since, Time now) {
  return since < now ? (now - since) / kMillisecond : 0;
}

void WriteFlow(JsonObject& json, const BusyFlow& flow, Time now) {
  json.Text("direction", flow.direction);
  json.Number("port", flow.id.port());
  json.Flag("urgent", flow.id.lane() == Lane::kUrgent);
  json.Text("state", flow.state());
  json.Number("bytes", flow.bytes);
  json.Number("held_ms", MillisSince(flow.held_since, now));
}

void WritePeer(JsonObject& json, Connection& connection, bool asker, Time now) {
  Ranking<BusyFlow> flows;
  size_t bytes = 0;
  ForEachBusyFlow(connection, [&](const BusyFlow& flow) {
    flows.Add(flow, flow.blocked(), flow.bytes);
    bytes += flow.bytes;
  });
  neap_peer_info info{};
  connection.GetInfo(info);
  json.Text("address", info.address);
  json.Text("name", info.name);
  json.Text("key", info.key);
  json.Text("transport", info.transport);
  json.Flag("linked", info.linked != 0);
  json.Number("reconnects", info.reconnects);
  json.Number("held_bytes", bytes);
  json.Number("blocked_sends", connection.traffic().sender().waiter_count());
  json.Number("peer", connection.handle());
  json.Number("pid", connection.PeerProcess());
  json.Flag("asker", asker);
  json.Flag("encrypted", info.encrypted != 0);
  json.Objects("flows", flows.Top(kMaxListedFlows),
               [&](JsonObject& item, const BusyFlow& flow) { WriteFlow(item, flow, now); });
}

void WritePort(JsonObject& json, const Port& port, size_t budget) {
  json.Number("port", port.number);
  json.Text("state", kPortStateNames.at(static_cast<size_t>(port.state())));
  json.Number("held_bytes", port.held());
  json.Number("peer_limit_bytes", port.peer_limit);
  json.Number("waiting_flows", port.grants.waiting_flows());
  json.Number("reserve_bytes", port.account->reserve);
  json.Number("limit_bytes", std::min(port.account->limit, budget));
}

void WritePool(JsonObject& json, const char* name, const PoolStats& pool) {
  json.Text("pool", name);
  json.Number("in_use_bytes", pool.in_use_bytes.get());
  json.Number("cached_bytes", pool.cached_bytes.get());
  json.Number("posted_bytes", pool.posted_bytes.get());
  json.Number("hot_bytes", pool.hot_bytes.get());
}

void WriteNode(JsonObject& json, const InfoSources& sources, const Connection& asker) {
  Ranking<const Port*> ports;
  sources.ports.ForEach([&](const Port& port) {
    if (port.number != NEAP_PING_PORT)
      ports.Add(&port, port.grants.waiting_flows() != 0, port.held());
  });
  Ranking<Connection*> peers;
  sources.peers.ForEach([&](Connection& connection) {
    if (connection.ended()) return;
    bool blocked = !connection.linked() || connection.traffic().sender().waiter_count() != 0;
    size_t bytes = 0;
    ForEachBusyFlow(connection, [&](const BusyFlow& flow) {
      blocked |= flow.blocked();
      bytes += flow.bytes;
    });
    peers.Add(&connection, blocked, bytes);
  });

  const Env& env = sources.env;
  Memory& memory = env.memory;
  memory.pools().PublishGauges();
  json.Text("name", env.config.name);
  json.Text("cluster", env.config.cluster);
  json.Number("budget_bytes", memory.budget().limit());
  json.Number("memory_bytes", memory.budget().mapped());
  json.Number("sending_bytes", memory.send_account().used);
  json.Number("links_bytes", memory.link_account().used);
  json.Number("buffers_bytes", memory.buffers().charged_bytes());
  const auto age = [&](const Counter& since) {
    return MillisSince(DeadlineOf(static_cast<int64_t>(since.get())), env.now);
  };
  json.Number("oldest_blocked_send_ms", age(env.stats.blocked_send_since));
  json.Number("oldest_held_flow_ms", age(env.stats.held_flow_since));
  json.Objects("pools", std::views::iota(size_t{0}, env.stats.pools.size()),
               [&](JsonObject& item, size_t index) {
                 WritePool(item, sources.pool_names.at(index), env.stats.pools.at(index));
               });
  json.Number("port_count", ports.size());
  json.Objects("ports", ports.Top(kMaxListed), [&](JsonObject& item, const Port* port) {
    WritePort(item, *port, memory.budget().limit());
  });
  json.Number("peer_count", peers.size());
  json.Objects("peers", peers.Top(kMaxListed), [&](JsonObject& item, Connection* peer) {
    WritePeer(item, *peer, peer == &asker, env.now);
  });
}

}  // namespace

std::string WriteInfo(const InfoSources& sources, const Connection& asker) {
  YAML::Emitter out;
  JsonObject node(out);
  WriteNode(node, sources, asker);
  node.End();
  return out.c_str();
}

}  // namespace neap::core
