// A node's account of itself, as JSON: who holds its memory, and who waits for whom.
// docs/operating.md describes the fields. Owner thread only.
#ifndef NEAP_CORE_ENGINE_INFO_H_
#define NEAP_CORE_ENGINE_INFO_H_

#include <string>

#include "core/flow/ports.h"
#include "core/session/peer_table.h"

namespace neap::core {

struct InfoSources {
  Env& env;
  const Ports& ports;
  const PeerTable& peers;
  PoolNames pool_names;
};

// The result is one line of bounded length: it lists the ports, peers and flows that hold the most.
std::string WriteInfo(const InfoSources& sources, const Connection& asker);

}  // namespace neap::core

#endif  // NEAP_CORE_ENGINE_INFO_H_
