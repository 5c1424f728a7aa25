// What the parts of one node share. Owner thread only.
#ifndef NEAP_CORE_CONTEXT_H_
#define NEAP_CORE_CONTEXT_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "core/base/config.h"
#include "core/base/list.h"
#include "core/base/logger.h"
#include "core/batch.h"
#include "core/frame_builder.h"
#include "core/link/link.h"
#include "core/memory/memory.h"
#include "core/peer_table.h"
#include "core/ports.h"
#include "core/wire/keyring.h"

namespace neap::core {

class Channel;
class Connection;
class Sender;
struct Exposure;

using ExposureIndex = std::multimap<const void*, Exposure*>;  // By the start of the range.
using Random = std::function<uint64_t()>;

struct Context {
  Context(const Config& node_config, Memory& node_memory, Logger& logger, Random node_random)
      : keys(node_config.keys),
        memory(node_memory),
        stats(node_memory.stats()),
        log(logger),
        random(std::move(node_random)),
        incarnation(RandomId()),
        now(node_memory.clock().Now()) {
    Configure(node_config);
  }

  void Configure(const Config& node_config) {
    config = node_config;
    config.keys.clear();
    // A small budget shrinks the windows, or one peer could fill the send side.
    flow_window = std::min(config.flow_window, config.budget / 8);
    peer_window = std::min(config.peer_window, config.budget / 4);
  }

  const char* NameOf(TransportKind kind) const {
    return (*std::ranges::find(transports, kind, &Transport::kind))->name();
  }
  PoolNames pool_names{};

  uint64_t RandomId() const { return random() | 1; }  // Zero means "none" on the wire.

  // An allocation failed although the accounts had room, so nothing will announce its end: those
  // who wait for memory try again after a while.
  void NoteShortage() { shortage_until = now + 2 * kMillisecond; }

  Config config;  // Without its keys.
  size_t flow_window = 0;
  size_t peer_window = 0;
  Keyring keys;
  Memory& memory;
  Stats& stats;
  Logger& log;
  const Random random;
  const uint64_t incarnation;
  std::vector<Transport*> transports;  // Best first.
  uint32_t listening = 0;              // The BitOf() each transport that listens.
  std::vector<Address> advertised;     // With their real ports.

  Time now;  // Read once per pass.
  Time shortage_until{};
  bool active = false;   // A link has been used since the transports were last looked at.
  bool closing = false;  // The node is.

  // Connections with something to do, so that a pass never visits an idle one.
  List<Connection> to_flush;
  List<Connection> to_report;
  List<Connection> lazy_acks;
  Time lazy_acks_due = kNever;
  Time next_latency_sample{};
  std::vector<neap_peer> finished;  // Reported down in this batch, and removed in the next pass.
  List<Sender> budget_waiters;      // Oldest first.
  std::set<std::pair<Time, neap_peer>> timers;

  // These two lists own their channels.
  List<Channel> strangers;  // Accepted, and not yet part of a connection. Oldest first.
  size_t stranger_count = 0;
  List<Channel> closed_channels;  // Destroyed in the next pass, outside of their callbacks.

  ExposureIndex exposures;
  PeerTable peers;
  Ports ports{*this};
  Batch batch;
  FrameBuilder builder;
};

}  // namespace neap::core

#endif  // NEAP_CORE_CONTEXT_H_
