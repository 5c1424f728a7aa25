// Answers the messages to port 0: a ping with its own header, and a request for `neap info` with
// the node's state as well.
//
// Ownership: all that it is given must outlive it. Threading: owner thread only.
#ifndef NEAP_CORE_ENGINE_PING_SERVICE_H_
#define NEAP_CORE_ENGINE_PING_SERVICE_H_

#include "core/engine/info.h"
#include "core/flow/receiver.h"
#include "core/session/connection.h"

namespace neap::core {

class PingService final : public PortZero {
 public:
  explicit PingService(const InfoSources& sources) : sources_(sources) {}

  void OnMessage(PeerState& from, const neap_event& ping, Lane lane) override;

 private:
  void Answer(Connection& asker, const neap_event& ping, Lane lane);
  bool MayHaveInfo(const Connection& asker) const;

  const InfoSources sources_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_ENGINE_PING_SERVICE_H_
