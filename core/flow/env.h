// What every layer from here up needs of its node. Do not add peers, ports or links here, but pass
// them to the class that needs them. Owner thread only.
#ifndef NEAP_CORE_FLOW_ENV_H_
#define NEAP_CORE_FLOW_ENV_H_

#include <utility>

#include "core/base/config.h"
#include "core/base/logger.h"
#include "core/base/stats.h"
#include "core/flow/credit.h"
#include "core/memory/memory.h"

namespace neap::core {

struct Env {
  Env(const Config& node_config, Memory& node_memory, Logger& logger)
      : now(node_memory.clock().Now()),
        memory(node_memory),
        stats(node_memory.stats()),
        log(logger) {
    Configure(node_config);
  }

  void Configure(Config node_config) {
    config = std::move(node_config);
    config.keys.clear();
  }

  // Call it when an allocation fails although the accounts have room. Nothing announces the end of
  // such a shortage, so those who wait for memory try again after a while.
  void NoteShortage() { shortage_until = now + 2 * kMillisecond; }
  bool in_shortage() const { return now < shortage_until; }
  // A clock that nearly stops while the application works on a batch. Senders are judged by it, so
  // that they are not taken for slow when it is this node that does not read.
  Time attentive() const { return now - absence; }
  size_t first_allowance() const { return FirstAllowance(config.budget, stats.peers.get()); }

  Time now;                  // The clock is read once in a pass.
  Duration absence{};        // What the attentive clock has left out.
  Duration usual_absence{};  // The lesser of what the last two batches added to it.
  Duration batch_time{};     // By how much it advances for a batch, if the application is slow.
  Memory& memory;
  Stats& stats;
  Logger& log;
  Time shortage_until;
  bool closing = false;  // The application has closed the node.
  Config config;         // Without the keys, which only the Keyring has.
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_ENV_H_
