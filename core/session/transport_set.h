// A node's transports, and where they listen.
//
// Ownership: the transports must outlive it. Threading: owner thread only.
#ifndef NEAP_CORE_SESSION_TRANSPORT_SET_H_
#define NEAP_CORE_SESSION_TRANSPORT_SET_H_

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "core/link/link.h"

namespace neap::core {

class TransportSet {
 public:
  explicit TransportSet(std::vector<Transport*> transports) : all_(std::move(transports)) {}

  const std::vector<Transport*>& all() const { return all_; }  // Best first.
  const char* NameOf(TransportKind kind) const;  // Empty if the node has no such transport.

  // Listens on every address, or on none, each with every transport that can serve it. Returns the
  // addresses with their real ports. A port of 0 in `advertise` stands for the first of those.
  absl::StatusOr<std::vector<Address>> Listen(std::span<const Address> addresses,
                                              std::span<const Address> advertise,
                                              Acceptor& acceptor);
  void StopListening();

  uint32_t listening() const { return listening_; }  // The BitOf() each transport that listens.
  const std::vector<Address>& advertised() const { return advertised_; }

 private:
  absl::StatusOr<Address> ListenOn(const Address& address, Acceptor& acceptor);

  const std::vector<Transport*> all_;
  uint32_t listening_ = 0;
  std::vector<Address> advertised_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_TRANSPORT_SET_H_
