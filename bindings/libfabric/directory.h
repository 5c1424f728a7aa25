// Which connection leads to which endpoint. Two endpoints that dial each other at once have two
// connections, and agree to keep one: acks then ride on replies, and the memory is half.
#ifndef NEAP_BINDINGS_LIBFABRIC_DIRECTORY_H_
#define NEAP_BINDINGS_LIBFABRIC_DIRECTORY_H_

#include <cstdint>
#include <memory>
#include <unordered_map>

#include "bindings/libfabric/address.h"
#include "bindings/libfabric/connection.h"
#include "bindings/libfabric/receiver.h"

namespace neap::fabric {

// For one endpoint. It needs the domain's lock. A connection is valid until OnDown().
class Directory {
 public:
  Directory(Carrier& carrier, Reporter& reporter, Backlog& backlog, Receiver& receiver,
            const Address& name);

  // The one to send on, which is dialled if need be. Null if Neap refuses, which is logged.
  Connection* Reach(const Address& name) {
    const auto route = routes_.find(name);
    return route != routes_.end() ? route->second : Dial(name);
  }
  Connection* Find(Peer peer) const {
    const auto found = connections_.find(peer);
    return found != connections_.end() ? found->second.get() : nullptr;
  }
  template <typename Visit>
  void ForEach(Visit&& visit) const {
    for (const auto& [peer, connection] : connections_) visit(*connection);
  }

  void OnUp(Peer peer);
  // For a kHello or a kWelcome.
  void OnGreeting(Connection& connection, const Header& header, const Event& datagram);
  void OnDown(Connection& connection, neap_status cause);

 private:
  Connection& Add(Peer peer);
  Connection* Dial(const Address& name);
  void Greet(Connection& connection, Kind kind) const;
  void OnHello(Connection& connection, const Greeting& hello);
  void Adopt(Connection& connection);
  void Open(Connection& connection);
  Connection* TakeParked(const Address& name);

  Carrier& carrier_;
  Reporter& reporter_;
  Backlog& backlog_;
  Receiver& receiver_;
  Address name_;
  uint64_t incarnation_;

  std::unordered_map<Peer, std::shared_ptr<Connection>> connections_;
  std::unordered_map<Address, Connection*, Address::Hash> routes_;
  std::unordered_multimap<Address, Connection*, Address::Hash> parked_;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_DIRECTORY_H_
