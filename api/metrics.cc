#include "api/metrics.h"

namespace neap::api {

absl::StatusOr<std::unique_ptr<Metrics>> Metrics::Open(
    const std::optional<core::Address>& address) {
  std::unique_ptr<Metrics> opened(new Metrics);
  if (absl::Status status = opened->fork_mark_.Set(); !status.ok()) return status;
  if (!address) return opened;
  auto endpoint = metrics::Endpoint::Start(*address, opened->registry_);
  if (!endpoint.ok()) return endpoint.status();
  opened->endpoint_ = *std::move(endpoint);
  opened->address_ = opened->endpoint_->address().ToString();
  return opened;
}

void Metrics::Destroy(Metrics* metrics) {
  if (!metrics->inherited()) {
    delete metrics;
  } else if (metrics->endpoint_) {
    // The destructor would wait for threads that the child lacks. So the memory stays.
    metrics->endpoint_->CloseInherited();
  }
}

}  // namespace neap::api
