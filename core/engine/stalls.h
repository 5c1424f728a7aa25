// Writes to the log when a stall begins and when it ends. A stall is a send that has been blocked,
// or a flow that has been held back, for timeouts.link without a turn. Owner thread only.
#ifndef NEAP_CORE_ENGINE_STALLS_H_
#define NEAP_CORE_ENGINE_STALLS_H_

#include "core/flow/grants.h"
#include "core/flow/send_budget.h"
#include "core/session/peer_table.h"

namespace neap::core {

class Stalls {
 public:
  // All must outlive it.
  Stalls(Env& env, const SendBudget& sends, const Grants::Shared& grants, const PeerTable& peers)
      : env_(env), sends_(sends), grants_(grants), peers_(peers) {}

  // Returns when to call again, unless something happens before.
  Time Review();

 private:
  // Returns true if the stall has just begun.
  bool Update(Time& stalled_since, Time waiting_since, const char* ended, Time& next);
  std::string AddressOf(neap_peer peer) const;

  Env& env_;
  const SendBudget& sends_;
  const Grants::Shared& grants_;
  const PeerTable& peers_;
  Time sends_stalled_since_ = kNever;
  Time flows_stalled_since_ = kNever;
};

}  // namespace neap::core

#endif  // NEAP_CORE_ENGINE_STALLS_H_
