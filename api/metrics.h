// What stands behind neap_metrics, and behind a node's own `metrics.listen`. Any thread.
#ifndef NEAP_API_METRICS_H_
#define NEAP_API_METRICS_H_

#include <memory>
#include <optional>
#include <string>

#include "core/memory/fork_mark.h"
#include "metrics/endpoint.h"
#include "metrics/registry.h"

namespace neap::api {

class Metrics {
 public:
  // Serves on `address`, if there is one.
  static absl::StatusOr<std::unique_ptr<Metrics>> Open(const std::optional<core::Address>& address);
  // Unlike the destructor, this may be called on inherited metrics.
  static void Destroy(Metrics* metrics);

  // True in a child of fork(), where nothing else may be called.
  bool inherited() const { return fork_mark_.in_child(); }

  // The membership may outlive this object.
  absl::StatusOr<metrics::Registry::Membership> Add(const metrics::Source& source) {
    return metrics::Registry::Join(registry_, source);
  }
  std::string Text() const { return metrics::Render(registry_->Collect()); }
  const char* address() const { return endpoint_ ? address_.c_str() : nullptr; }

 private:
  Metrics() = default;

  core::ForkMark fork_mark_;
  const std::shared_ptr<metrics::Registry> registry_ = std::make_shared<metrics::Registry>();
  std::unique_ptr<metrics::Endpoint> endpoint_;
  std::string address_;
};

}  // namespace neap::api

#endif  // NEAP_API_METRICS_H_
