// A node's transports, and where they listen.
//
// Ownership: the transports and the logger must outlive it. Threading: owner thread only.
#ifndef NEAP_CORE_SESSION_TRANSPORT_SET_H_
#define NEAP_CORE_SESSION_TRANSPORT_SET_H_

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "core/base/logger.h"
#include "core/link/link.h"

namespace neap::core {

// `cause` is a NEAP_NO_DEVICE. It makes a warning only if the host forbids the transport.
void LogPassedOver(Logger& logger, const char* transport, const absl::Status& cause);

class TransportSet {
 public:
  TransportSet(std::vector<Transport*> transports, Logger& logger)
      : all_(std::move(transports)), logger_(logger) {}

  const std::vector<Transport*>& all() const { return all_; }  // Best first.
  Transport* Find(TransportKind kind) const;                   // Null if the node has none.
  const char* NameOf(TransportKind kind) const;  // Empty if the node has no such transport.

  // Listens on every address, or on none, each with every transport that can serve it. Only those
  // that the host forbids, such as of a family that it lacks, are left out. Returns the addresses
  // with their real ports. A port of 0 in `advertise` stands for the first of those.
  absl::StatusOr<std::vector<Address>> Listen(std::span<const Address> addresses,
                                              std::span<const Address> advertise,
                                              Acceptor& acceptor);
  void StopListening();
  // For a node whose peers come through the listeners of another.
  void ListenThrough(const TransportSet& other) {
    advertised_ = other.advertised_;
    listening_ = other.listening_;
  }

  // As Transport::Dial(). The first time that the host forbids it, this logs why, since another
  // transport may take over and nobody would learn of it.
  absl::StatusOr<std::unique_ptr<Link>> Dial(Transport& transport, const Address& address,
                                             uint64_t dialler_id);

  uint32_t listening() const { return listening_; }  // The BitOf() each transport that listens.
  const std::vector<Address>& advertised() const { return advertised_; }

 private:
  absl::StatusOr<Address> ListenOn(const Address& address, Acceptor& acceptor);
  void PassOver(const Transport& transport, const absl::Status& cause);

  const std::vector<Transport*> all_;
  Logger& logger_;
  uint32_t listening_ = 0;
  uint32_t forbidden_ = 0;  // The BitOf() each transport of which the log has said so.
  std::vector<Address> advertised_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_TRANSPORT_SET_H_
