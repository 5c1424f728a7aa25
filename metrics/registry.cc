#include "metrics/registry.h"

#include <algorithm>
#include <utility>

namespace neap::metrics {

absl::StatusOr<Registry::Membership> Registry::Join(const std::shared_ptr<Registry>& registry,
                                                    Source source) {
  const std::lock_guard lock(registry->mutex_);
  std::vector<Source>& sources = registry->sources_;
  if (std::ranges::find(sources, source.name, &Source::name) != sources.end()) {
    return core::Fail(NEAP_INVALID_ARGUMENT,
                      "these metrics already have a node named \"" + source.name +
                          "\"; give each node's profile a `name` of its own");
  }
  sources.push_back(std::move(source));
  return Membership(sources.back().stats, {registry});
}

void Registry::Leave::operator()(const core::Stats* stats) const {
  const std::lock_guard lock(registry->mutex_);
  std::erase_if(registry->sources_, [&](const Source& source) { return source.stats == stats; });
}

std::vector<prometheus::MetricFamily> Registry::Collect() const {
  const std::lock_guard lock(mutex_);
  return metrics::Collect(sources_);
}

}  // namespace neap::metrics
