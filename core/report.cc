#include "core/report.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "core/connection.h"

namespace neap::core {
namespace {

// Together they keep a report within the room that links have in reserve.
constexpr size_t kMaxListed = 100;
constexpr size_t kMaxListedFlows = 8;

// Every text here is printable ASCII already.
std::string Json(const std::string& text) {
  return '"' + absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"\"", "\\\""}}) + '"';
}

// Items with a rank, of which only the highest are spelled out.
template <typename Item>
class Ranking {
 public:
  // One that holds others up ranks above all that do not.
  void Add(Item item, bool blocked, size_t bytes) { items_.push_back({{blocked, bytes}, item}); }
  size_t size() const { return items_.size(); }

  template <typename Spell>
  std::string ToJson(size_t limit, Spell&& spell) {
    std::ranges::stable_sort(items_, std::greater(), &Ranked::first);
    std::vector<std::string> texts;
    for (const Ranked& ranked : std::span(items_).first(std::min(limit, items_.size()))) {
      texts.push_back(spell(ranked.second));
    }
    return "[" + absl::StrJoin(texts, ", ") + "]";
  }

 private:
  using Ranked = std::pair<std::pair<bool, size_t>, Item>;
  std::vector<Ranked> items_;
};

struct FlowState {
  const char* direction;
  FlowId id;
  const char* state;
  size_t bytes;
};

// Calls `visit(flow, blocked)` for those that are not idle.
template <typename Visit>
void ForEachBusyFlow(Connection& connection, Visit&& visit) {
  connection.sender().ForEachFlow([&](const SendFlow& flow) {
    if (flow.queue.empty()) return;
    const char* state = flow.refused ? "refused" : flow.paused ? "paused" : "moving";
    visit(FlowState{"out", flow.id, state, flow.queue.weight()}, flow.refused || flow.paused);
  });
  connection.receiver().ForEachFlow([&](const ReceiveFlow& flow) {
    const bool refused = flow.hold == ReceiveFlow::Hold::kRefused;
    const bool paused = flow.hold == ReceiveFlow::Hold::kPaused;
    if (flow.partial == nullptr && !refused && !paused) return;
    const char* state = refused ? "refused" : paused ? "paused" : "moving";
    visit(FlowState{"in", flow.id, state, flow.partial != nullptr ? flow.partial->cost : 0},
          refused || paused);
  });
}

std::string SpellPeer(Connection* connection, bool asker) {
  Ranking<FlowState> flows;
  size_t bytes = 0;
  ForEachBusyFlow(*connection, [&](const FlowState& flow, bool blocked) {
    flows.Add(flow, blocked, flow.bytes);
    bytes += flow.bytes;
  });
  neap_peer_info info{};
  connection->GetInfo(info);
  return absl::StrFormat(
      R"({"address": %s, "name": %s, "key": %s, "transport": %s, "linked": %s, "reconnects": %d, )"
      R"("held_bytes": %d, "blocked_sends": %d, "peer": %d, "pid": %d, "asker": %s, )"
      R"("flows": %s})",
      Json(info.address), Json(info.name), Json(info.key), Json(info.transport),
      info.linked != 0 ? "true" : "false", info.reconnects, bytes,
      connection->sender().waiter_count(), connection->peer(), connection->PeerProcess(),
      asker ? "true" : "false", flows.ToJson(kMaxListedFlows, [](const FlowState& flow) {
        return absl::StrFormat(
            R"({"direction": "%s", "port": %d, "urgent": %s, "state": "%s", "bytes": %d})",
            flow.direction, flow.id.port(), flow.id.lane() == Lane::kUrgent ? "true" : "false",
            flow.state, flow.bytes);
      }));
}

std::string SpellPort(const Port* port, size_t budget) {
  const bool full = !port->paused_flows.empty() || !port->refused_flows.empty();
  const char* state = port->paused     ? "paused"
                      : port->draining ? "draining"
                      : full           ? "full"
                                       : "open";
  return absl::StrFormat(
      R"({"port": %d, "state": "%s", "held_bytes": %d, "reserve_bytes": %d, "limit_bytes": %d})",
      port->number, state, port->held(), port->account->reserve,
      std::min(port->account->limit, budget));
}

std::string SpellPools(const Stats& stats, const PoolNames& names) {
  std::vector<std::string> texts;
  for (size_t index = 0; index < stats.pools.size(); ++index) {
    const auto kind = static_cast<PoolKind>(index);
    const PoolStats& pool = stats.pools[kind];
    texts.push_back(absl::StrFormat(
        R"({"pool": "%s", "in_use_bytes": %d, "cached_bytes": %d, "posted_bytes": %d, )"
        R"("hot_bytes": %d})",
        names[kind], pool.in_use_bytes.get(), pool.cached_bytes.get(), pool.posted_bytes.get(),
        pool.hot_bytes.get()));
  }
  return "[" + absl::StrJoin(texts, ", ") + "]";
}

}  // namespace

std::string WriteReport(Context& context, const Connection& asker) {
  Ranking<const Port*> ports;
  context.ports.ForEach([&](const Port& port) {
    if (port.number != NEAP_PING_PORT) ports.Add(&port, port.holding_hook.linked(), port.held());
  });
  Ranking<Connection*> peers;
  context.peers.ForEach([&](Connection& connection) {
    if (connection.ended()) return;
    bool blocked = !connection.linked();
    size_t bytes = 0;
    ForEachBusyFlow(connection, [&](const FlowState& flow, bool flow_blocked) {
      blocked |= flow_blocked;
      bytes += flow.bytes;
    });
    peers.Add(&connection, blocked, bytes);
  });

  Memory& memory = context.memory;
  memory.pools().PublishGauges();
  const auto spell_port = [&](const Port* port) {
    return SpellPort(port, memory.budget().limit());
  };
  const auto spell_peer = [&](Connection* peer) { return SpellPeer(peer, peer == &asker); };
  return absl::StrFormat(
      R"({"name": %s, "cluster": %s, "budget_bytes": %d, "memory_bytes": %d, "sending_bytes": %d, )"
      R"("links_bytes": %d, "buffers_bytes": %d, "pools": %s, "port_count": %d, "ports": %s, )"
      R"("peer_count": %d, "peers": %s})",
      Json(context.config.name), Json(context.config.cluster), memory.budget().limit(),
      memory.budget().mapped(), memory.send_account().used, memory.link_account().used,
      memory.buffers().charged_bytes(), SpellPools(context.stats, context.pool_names), ports.size(),
      ports.ToJson(kMaxListed, spell_port), peers.size(), peers.ToJson(kMaxListed, spell_peer));
}

bool IsDueAReport(const Context& context, Connection& asker, const neap_event& message) {
  if (std::string_view(static_cast<const char*>(message.header), message.header_size) !=
      NEAP_INFO_HEADER) {
    return false;
  }
  const Key* key = asker.identity().key;
  return (key != nullptr && std::ranges::count(context.config.info_keys, key->name) != 0) ||
         asker.IsSameUser();
}

}  // namespace neap::core
