#include "metrics/definitions.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <map>
#include <sstream>
#include <string_view>
#include <utility>
#include <variant>

#include "core/base/base.h"
#include "prometheus/text_serializer.h"
#include "transports/kinds.h"

namespace neap::metrics {
namespace {

using core::Counter;
using core::LatencyStats;
using core::PoolStats;
using core::Stats;
using core::TransportStats;
using Labels = std::vector<prometheus::ClientMetric::Label>;

constexpr auto kCounter = prometheus::MetricType::Counter;
constexpr auto kGauge = prometheus::MetricType::Gauge;
constexpr auto kHistogram = prometheus::MetricType::Histogram;

// A moment, or 0 for none, that is exported as the time since then.
struct Age {
  Counter Stats::*since;
};

struct PortReading {
  uint64_t held_bytes;
  uint64_t limit_bytes;
  uint64_t state;
};

// A node's ports are read once for each scrape, so that all families list the same ones.
struct NodeReading {
  const Source& source;
  core::Time now;
  std::map<uint64_t, PortReading> ports;  // By number.
};

// A field of PoolStats gives a series for each `pool`, one of TransportStats for each `transport`,
// and one of PortReading for each `port`.
struct Field {
  std::variant<Counter Stats::*, Counter PoolStats::*, Counter TransportStats::*,
               LatencyStats Stats::*, Age, uint64_t PortReading::*>
      member;
  const char* label_value = nullptr;
};

struct Definition {
  const char* name;  // One with "_seconds" in it is counted in nanoseconds.
  prometheus::MetricType type;
  const char* help;
  std::vector<Field> fields;
  const char* label = nullptr;  // Tells several fields apart.
};

std::vector<Definition> MemoryDefinitions() {
  // clang-format off
  return {
    {"neap_memory_budget_bytes", kGauge, "The hard limit on the node's memory.",
     {{&Stats::budget_bytes}}},
    {"neap_memory_bytes", kGauge, "Memory really held. The series add up to the whole.",
     {{&PoolStats::in_use_bytes, "in_use"}, {&PoolStats::cached_bytes, "cached"},
      {&PoolStats::posted_bytes, "posted"}, {&PoolStats::hot_bytes, "hot"}}, "state"},
    {"neap_memory_held_bytes", kGauge, "All the memory held, as charged to the budget.",
     {{&Stats::memory_bytes}}},
    {"neap_memory_peak_bytes", kGauge, "The most memory held since the node opened.",
     {{&Stats::peak_bytes}}},
    {"neap_memory_registered_bytes", kGauge, "Memory pinned for an RDMA device.",
     {{&Stats::registered_bytes}}},
    {"neap_memory_stranded_bytes", kGauge, "Cached memory in regions that are still partly in use.",
     {{&PoolStats::stranded_bytes}}},
    {"neap_memory_padding_bytes", kGauge, "Memory in use that is lost to alignment.",
     {{&PoolStats::padding_bytes}}},
    {"neap_memory_grown_bytes_total", kCounter, "Memory taken from the system.",
     {{&PoolStats::grown_bytes}}},
    {"neap_memory_regrown_bytes_total", kCounter, "Memory taken again soon after a shrink.",
     {{&PoolStats::regrown_bytes}}},
    {"neap_memory_grow_failures_total", kCounter, "Times that a pool could not grow.",
     {{&PoolStats::grow_failures}}},
    {"neap_memory_attaches_total", kCounter, "Times that a poster took up its pages.",
     {{&PoolStats::fast_attaches, "fast"}, {&PoolStats::slow_attaches, "slow"},
      {&PoolStats::forced_attaches, "forced"}}, "path"},
    {"neap_memory_alignment_fallbacks_total", kCounter,
     "Regions requested again, larger, because they came back misaligned.",
     {{&PoolStats::alignment_fallbacks}}},

    {"neap_shrink_runs_total", kCounter, "Shrink steps that released memory.",
     {{&PoolStats::shrink_runs}}},
    {"neap_shrink_released_bytes_total", kCounter, "Memory given back to the system.",
     {{&PoolStats::shrink_released_bytes}}},
    {"neap_shrink_seconds_total", kCounter, "Time spent shrinking.",
     {{&PoolStats::shrink_nanos}}},
    {"neap_shrink_pressure_total", kCounter,
     "Times that all cached memory was given back because the kernel reported memory pressure.",
     {{&Stats::pressure_releases}}},
  };
  // clang-format on
}

std::vector<Definition> TrafficDefinitions() {
  // clang-format off
  return {
    {"neap_peers", kGauge, "Open connections.",
     {{&Stats::peers}}},
    {"neap_links", kGauge, "Links that connections use.",
     {{&Stats::encrypted_links, "encrypted"}, {&Stats::clear_links, "clear"},
      {&Stats::local_links, "local"}}, "protection"},
    {"neap_unencrypted_links_total", kCounter,
     "Links that connections have used without encryption, those in shared memory included.",
     {{&Stats::unencrypted_links}}},
    {"neap_certificate_expiry_timestamp_seconds", kGauge,
     "When the first of the node's certificates and authorities expires, or 0 if it has none.",
     {{&Stats::certificate_expiry}}},
    {"neap_reload_refused", kGauge, "1 if the latest reload was refused.",
     {{&Stats::reload_refused}}},
    {"neap_reconnects_total", kCounter, "Times that a connection carried on over a new link.",
     {{&Stats::reconnects}}},
    {"neap_path_changes_total", kCounter, "Times that a connection moved to another path or transport.",
     {{&Stats::failovers, "failover"},
      {&Stats::failbacks, "failback"}}, "reason"},
    {"neap_link_failures_total", kCounter, "Links that this node closed, turned away or could not make.",
     {{&Stats::protocol_errors, "protocol"}, {&Stats::links_dropped_for_memory, "memory"},
      {&Stats::descriptor_shortages, "descriptors"}}, "reason"},
    {"neap_handshake_failures_total", kCounter, "Handshakes that this node refused or gave up.",
     {{&Stats::key_failures, "key"}, {&Stats::handshakes_incompatible, "incompatible"},
      {&Stats::handshakes_unknown, "unknown_connection"},
      {&Stats::handshakes_superseded, "superseded"}, {&Stats::handshakes_while_closing, "closing"},
      {&Stats::handshakes_without_memory, "memory"}, {&Stats::handshakes_timed_out, "timeout"},
      {&Stats::handshakes_displaced, "displaced"},
      {&Stats::handshakes_misdirected, "misdirected"}}, "reason"},

    {"neap_transport_sent_bytes_total", kCounter, "Bytes sent, with their headers.",
     {{&TransportStats::sent_bytes}}},
    {"neap_transport_received_bytes_total", kCounter, "Bytes received, with their headers.",
     {{&TransportStats::received_bytes}}},
    {"neap_transport_writes_total", kCounter, "System calls, doorbells or work requests that sent.",
     {{&TransportStats::writes}}},
    {"neap_transport_reads_total", kCounter, "System calls or completions that received.",
     {{&TransportStats::reads}}},

    {"neap_messages_sent_total", kCounter, "Messages accepted for sending.",
     {{&Stats::messages_sent}}},
    {"neap_message_outcomes_total", kCounter, "Sent messages that have come to an outcome.",
     {{&Stats::messages_acknowledged, "delivered"}, {&Stats::messages_failed, "failed"},
      {&Stats::messages_unknown, "unknown"}}, "outcome"},
    {"neap_messages_resent_total", kCounter, "Messages sent again, after a broken link or a refusal.",
     {{&Stats::messages_resent}}},
    {"neap_messages_received_total", kCounter, "Messages queued on a port.",
     {{&Stats::messages_received}}},
    {"neap_messages_rejected_total", kCounter, "Messages that arrived and were failed.",
     {{&Stats::rejected_no_such_port, "no_such_port"}, {&Stats::rejected_too_large, "too_large"},
      {&Stats::rejected_draining, "draining"}, {&Stats::rejected_not_allowed, "not_allowed"}},
     "reason"},
    {"neap_ack_latency_seconds", kHistogram, "From a sampled message's first transmission to its ack.",
     {{&Stats::ack_latency}}},

    {"neap_sends_blocked_total", kCounter, "Sends, reads and writes that were told to wait.",
     {{&Stats::blocked_by_flow, "flow_full"}, {&Stats::blocked_by_peer, "peer_full"},
      {&Stats::blocked_by_budget, "budget_full"}, {&Stats::blocked_by_transfers, "transfers_full"}},
     "reason"},
    {"neap_flow_stops_total", kCounter, "Times that this node held a sender back.",
     {{&Stats::pauses, "high_mark"}, {&Stats::refusals, "memory"}}, "reason"},
    {"neap_oldest_blocked_send_seconds", kGauge, "How long the oldest blocked send has waited, or 0.",
     {{Age{&Stats::blocked_send_since}}}},
    {"neap_oldest_held_flow_seconds", kGauge,
     "How long the oldest flow that this node holds back has waited for a turn, or 0.",
     {{Age{&Stats::held_flow_since}}}},

    {"neap_port_held_bytes", kGauge, "Memory that a port's messages hold.",
     {{&PortReading::held_bytes}}},
    {"neap_port_limit_bytes", kGauge, "The most memory that a port's messages may hold.",
     {{&PortReading::limit_bytes}}},
    {"neap_port_state", kGauge, "1 for the state that a port is in, and 0 for the others.",
     {{&PortReading::state}}},

    {"neap_calls_total", kCounter, "This node's calls that have ended.",
     {{&Stats::calls_replied, "ok"}, {&Stats::calls_with_errors, "error"},
      {&Stats::calls_failed, "failed"}, {&Stats::calls_unknown, "unknown"}}, "result"},
    {"neap_calls_open", kGauge, "This node's calls that are under way, or wait for their turn.",
     {{&Stats::calls_open}}},
    {"neap_call_latency_seconds", kHistogram, "From the start of a call to its end.",
     {{&Stats::call_time}}},
    {"neap_call_retries_total", kCounter, "Times that a call was made again.",
     {{&Stats::call_retries}}},
    {"neap_call_late_replies_total", kCounter, "Replies that were dropped because their call had ended.",
     {{&Stats::late_replies}}},
    {"neap_requests_total", kCounter, "Requests that this node is done with.",
     {{&Stats::requests_answered, "answered"}, {&Stats::requests_unanswered, "unanswered"},
      {&Stats::requests_abandoned, "abandoned"}}, "result"},
    {"neap_requests_open", kGauge, "Requests that wait for the application, or for room.",
     {{&Stats::requests_open}}},

    {"neap_exposures", kGauge, "Ranges that are open to a peer.",
     {{&Stats::exposures}}},
    {"neap_cookies_refused_total", kCounter, "Reads and writes of peers that had no right to their range.",
     {{&Stats::cookies_refused}}},
    {"neap_transferred_bytes_total", kCounter, "Bytes of this node's completed reads and writes.",
     {{&Stats::transferred_direct_bytes, "rdma"},
      {&Stats::transferred_framed_bytes, "frames"}}, "method"},
  };
  // clang-format on
}

std::vector<Definition> Definitions() {
  std::vector<Definition> all = MemoryDefinitions();
  std::ranges::move(TrafficDefinitions(), std::back_inserter(all));
  return all;
}

double Seconds(uint64_t nanos) { return static_cast<double>(nanos) / core::kSecond.count(); }

// The count comes from the buckets, so that they agree although the node goes on counting.
prometheus::ClientMetric::Histogram HistogramOf(const LatencyStats& stats) {
  prometheus::ClientMetric::Histogram histogram{.sample_sum = Seconds(stats.sum_nanos.get())};
  for (size_t i = 0; i < stats.buckets.size(); ++i) {
    histogram.sample_count += stats.buckets[i].get();
    histogram.bucket.push_back(
        {histogram.sample_count, i < LatencyStats::kBounds.size()
                                     ? Seconds(LatencyStats::kBounds[i])
                                     : std::numeric_limits<double>::infinity()});
  }
  return histogram;
}

// The node may have set the moment after the scrape read the clock.
uint64_t NanosSince(const Counter& counter, core::Time now) {
  const core::Time since = core::DeadlineOf(static_cast<int64_t>(counter.get()));
  return since < now ? (now - since).count() : 0;
}

// While the node reorders its list, a port can be seen twice, and Prometheus refuses duplicates.
std::map<uint64_t, PortReading> ReadPorts(const Stats& stats) {
  std::map<uint64_t, PortReading> ports;
  for (const core::PortStats& port : stats.ports) {
    if (const uint64_t number = port.number.get(); number != 0) {
      ports.insert({number, {port.held_bytes.get(), port.limit_bytes.get(), port.state.get()}});
    }
  }
  return ports;
}

void AddSeries(const Definition& definition, const Field& field, const NodeReading& node,
               prometheus::MetricFamily& family) {
  const Stats& stats = *node.source.stats;
  Labels of_node;
  if (!node.source.name.empty()) of_node.push_back({"name", node.source.name});
  const bool is_time = std::string_view(definition.name).find("_seconds") != std::string_view::npos;
  const auto add = [&](uint64_t count, Labels labels) {
    labels.insert(labels.begin(), of_node.begin(), of_node.end());
    if (definition.label != nullptr) labels.push_back({definition.label, field.label_value});
    const double value = is_time ? Seconds(count) : static_cast<double>(count);
    family.metric.push_back({.label = std::move(labels), .counter = {value}, .gauge = {value}});
  };

  if (const auto* of_pool = std::get_if<Counter PoolStats::*>(&field.member)) {
    for (size_t i = 0; i < stats.pools.size(); ++i) {
      add((stats.pools.at(i).**of_pool).get(), {{"pool", transports::kPoolNames.at(i)}});
    }
  } else if (const auto* of_transport = std::get_if<Counter TransportStats::*>(&field.member)) {
    for (const auto kind : {transports::kShm, transports::kVerbs, transports::kTcp}) {
      add((stats.transports[kind].**of_transport).get(), {{"transport", transports::NameOf(kind)}});
    }
  } else if (const auto* of_port = std::get_if<uint64_t PortReading::*>(&field.member)) {
    for (const auto& [number, port] : node.ports) {
      const Labels::value_type label{"port", std::to_string(number)};
      if (*of_port != &PortReading::state) {
        add(port.**of_port, {label});
        continue;
      }
      for (size_t i = 0; i < core::kPortStateNames.size(); ++i) {
        add(port.state == i ? 1 : 0, {label, {"state", core::kPortStateNames.at(i)}});
      }
    }
  } else if (const auto* latency = std::get_if<LatencyStats Stats::*>(&field.member)) {
    family.metric.push_back({.label = of_node, .histogram = HistogramOf(stats.**latency)});
  } else if (const auto* age = std::get_if<Age>(&field.member)) {
    add(NanosSince(stats.*age->since, node.now), {});
  } else {
    add((stats.*std::get<Counter Stats::*>(field.member)).get(), {});
  }
}

}  // namespace

std::vector<prometheus::MetricFamily> Collect(std::span<const Source> sources, core::Time now) {
  std::vector<prometheus::MetricFamily> families;
  if (sources.empty()) return families;
  std::vector<NodeReading> nodes;
  nodes.reserve(sources.size());
  for (const Source& source : sources) nodes.push_back({source, now, ReadPorts(*source.stats)});
  for (const Definition& definition : Definitions()) {
    families.push_back({definition.name, definition.help, definition.type});
    for (const NodeReading& node : nodes) {
      for (const Field& field : definition.fields) {
        AddSeries(definition, field, node, families.back());
      }
    }
  }
  return families;
}

std::string Render(const std::vector<prometheus::MetricFamily>& families) {
  std::ostringstream text;
  text.exceptions(std::ios::badbit);  // Or it would be cut short if the heap ran out.
  prometheus::TextSerializer().Serialize(text, families);
  return text.str();
}

}  // namespace neap::metrics
