// The nodes whose metrics are offered together. No lock here is on any node's data path.
#ifndef NEAP_METRICS_REGISTRY_H_
#define NEAP_METRICS_REGISTRY_H_

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/base/stats.h"
#include "core/base/status.h"
#include "metrics/definitions.h"
#include "prometheus/collectable.h"

namespace neap::metrics {

// Any thread.
class Registry final : public prometheus::Collectable {
 public:
  // Ends a membership, and waits for a scrape that is reading the stats, but not for a scraper.
  struct Leave {
    void operator()(const core::Stats* stats) const;
    std::shared_ptr<Registry> registry;
  };
  using Membership = std::unique_ptr<const core::Stats, Leave>;

  // The stats must outlive the membership, which keeps the registry alive. Names must differ.
  static absl::StatusOr<Membership> Join(const std::shared_ptr<Registry>& registry, Source source);

  std::vector<prometheus::MetricFamily> Collect() const override;

 private:
  mutable std::mutex mutex_;
  std::vector<Source> sources_;
};

}  // namespace neap::metrics

#endif  // NEAP_METRICS_REGISTRY_H_
