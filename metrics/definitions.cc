#include "metrics/definitions.h"

#include <sstream>
#include <string_view>
#include <utility>
#include <variant>

#include "core/base.h"
#include "metrics/metrics.h"
#include "prometheus/text_serializer.h"

namespace neap::metrics {
namespace {

using core::Counter;
using core::PoolKind;
using core::PoolStats;
using core::Stats;
using core::TransportKind;
using core::TransportStats;
using Labels = std::vector<prometheus::ClientMetric::Label>;

constexpr auto kCounter = prometheus::MetricType::Counter;
constexpr auto kGauge = prometheus::MetricType::Gauge;

// A field of PoolStats gives a series for each `pool`, and one of TransportStats for each
// `transport`.
struct Field {
  std::variant<Counter Stats::*, Counter PoolStats::*, Counter TransportStats::*> member;
  const char* label_value = nullptr;
};

struct Definition {
  const char* name;  // One that ends in "_seconds_total" is counted in nanoseconds.
  prometheus::MetricType type;
  const char* help;
  std::vector<Field> fields;
  const char* label = nullptr;  // Tells several fields apart.
};

std::vector<Definition> Definitions() {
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

    {"neap_peers", kGauge, "Open connections.",
     {{&Stats::peers}}},
    {"neap_reconnects_total", kCounter, "Times that a connection carried on over a new link.",
     {{&Stats::reconnects}}},
    {"neap_path_changes_total", kCounter, "Times that a connection moved to another path or transport.",
     {{&Stats::failovers, "failover"},
      {&Stats::failbacks, "failback"}}, "reason"},
    {"neap_protocol_errors_total", kCounter, "Links closed because of what arrived on them.",
     {{&Stats::protocol_errors}}},
    {"neap_key_failures_total", kCounter, "Handshakes in which the two ends proved no common key.",
     {{&Stats::key_failures}}},
    {"neap_handshakes_abandoned_total", kCounter, "Accepted links closed before their handshake was done, for their silence or their number.",
     {{&Stats::handshakes_abandoned}}},
    {"neap_descriptor_shortages_total", kCounter, "Links turned away or not made for lack of file descriptors.",
     {{&Stats::descriptor_shortages}}},
    {"neap_links_dropped_for_memory_total", kCounter, "Links closed for lack of memory.",
     {{&Stats::links_dropped_for_memory}}},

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
    {"neap_messages_rejected_total", kCounter,
     "Messages for a port that is unbound, draining or limited to other keys, or too large for it.",
     {{&Stats::messages_rejected}}},

    {"neap_sends_blocked_total", kCounter, "Sends that were told to wait.",
     {{&Stats::sends_blocked}}},
    {"neap_flow_pauses_total", kCounter, "Times that a sender was told to pause, at a port's high mark.",
     {{&Stats::pauses}}},
    {"neap_flow_refusals_total", kCounter, "Times that a sender was turned away for lack of memory.",
     {{&Stats::refusals}}},
    {"neap_exposures", kGauge, "Ranges that are open to a peer.",
     {{&Stats::exposures}}},
    {"neap_cookies_refused_total", kCounter, "Reads and writes of peers that had no right to their range.",
     {{&Stats::cookies_refused}}},
    {"neap_transferred_bytes_total", kCounter, "Bytes of this node's completed reads and writes.",
     {{&Stats::transferred_direct_bytes, "rdma"},
      {&Stats::transferred_framed_bytes, "frames"}}, "by"},
  };
  // clang-format on
}

constexpr auto kPoolNames = std::to_array({"pages", "chunks", "records", "state", "verbs", "shm"});
static_assert(kPoolNames.size() == static_cast<size_t>(PoolKind::kCount));

void AddSeries(const Definition& definition, const Field& field, const Stats& stats,
               prometheus::MetricFamily& family) {
  const bool is_time = std::string_view(definition.name).ends_with("_seconds_total");
  const auto add = [&](const Counter& counter, Labels labels) {
    if (definition.label != nullptr) labels.push_back({definition.label, field.label_value});
    const double value = static_cast<double>(counter.get()) / (is_time ? core::kSecond : 1.0);
    family.metric.push_back({.label = std::move(labels), .counter = {value}, .gauge = {value}});
  };

  if (const auto* of_pool = std::get_if<Counter PoolStats::*>(&field.member)) {
    for (size_t i = 0; i < kPoolNames.size(); ++i) {
      add(stats.pools.at(i).**of_pool, {{"pool", kPoolNames[i]}});
    }
  } else if (const auto* of_transport = std::get_if<Counter TransportStats::*>(&field.member)) {
    for (const auto kind : {TransportKind::kShm, TransportKind::kVerbs, TransportKind::kTcp}) {
      add(stats.transports[kind].**of_transport, {{"transport", core::NameOf(kind)}});
    }
  } else {
    add(stats.*std::get<Counter Stats::*>(field.member), {});
  }
}

}  // namespace

std::vector<prometheus::MetricFamily> Collect(const Stats& stats) {
  std::vector<prometheus::MetricFamily> families;
  for (const Definition& definition : Definitions()) {
    families.push_back({definition.name, definition.help, definition.type});
    for (const Field& field : definition.fields) {
      AddSeries(definition, field, stats, families.back());
    }
  }
  return families;
}

std::string Render(const Stats& stats) {
  std::ostringstream text;
  prometheus::TextSerializer().Serialize(text, Collect(stats));
  return text.str();
}

}  // namespace neap::metrics
