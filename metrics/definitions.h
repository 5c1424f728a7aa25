// Every metric that Neap exports. Reading them never waits for a node, nor holds it up.
#ifndef NEAP_METRICS_DEFINITIONS_H_
#define NEAP_METRICS_DEFINITIONS_H_

#include <chrono>
#include <span>
#include <string>
#include <vector>

#include "core/base/clock.h"
#include "core/base/stats.h"
#include "prometheus/metric_family.h"

namespace neap::metrics {

// One node.
struct Source {
  std::string name;  // The label `name` of its series, unless it is empty.
  const core::Stats* stats;
};

// Each family once. Every source has the same series, whatever it has done, except for those of its
// listed ports. Ages count up to `now`, on the nodes' clock. Any thread.
std::vector<prometheus::MetricFamily> Collect(std::span<const Source> sources,
                                              core::Time now = std::chrono::steady_clock::now());

// In the Prometheus text format.
std::string Render(const std::vector<prometheus::MetricFamily>& families);

}  // namespace neap::metrics

#endif  // NEAP_METRICS_DEFINITIONS_H_
