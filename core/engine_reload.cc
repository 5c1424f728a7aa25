// A new profile for a running node, and memory back on request.
#include "core/connection.h"
#include "core/engine.h"

namespace neap::core {

absl::Status Engine::Reload(const Config& config, std::shared_ptr<const PoolFactory> factory) {
  // All that can fail comes first.
  const absl::StatusOr<size_t> port_reserves = context_.ports.ReservesUnder(config);
  if (!port_reserves.ok()) return port_reserves.status();
  if (absl::Status status = context_.memory.Reload(config, *port_reserves, std::move(factory));
      !status.ok()) {
    return status;
  }

  UpdateTime();
  context_.Configure(config);
  context_.ports.Reload();
  const bool new_keys = context_.keys.Replace(config.keys);
  if (new_keys) {
    for (Channel& channel : context_.strangers) channel.Drop({});
  }
  context_.peers.ForEach([&](Connection& connection) { connection.OnReload(new_keys); });
  maintain_time_ = context_.now;
  return absl::OkStatus();
}

void Engine::Trim() {
  context_.memory.CollectReleased();
  context_.memory.pools().ReleaseCached();
  context_.memory.pools().PublishGauges();
}

}  // namespace neap::core
