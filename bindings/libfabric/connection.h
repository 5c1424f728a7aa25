// All that an endpoint keeps for one Neap connection.
#ifndef NEAP_BINDINGS_LIBFABRIC_CONNECTION_H_
#define NEAP_BINDINGS_LIBFABRIC_CONNECTION_H_

#include <cstdint>
#include <map>
#include <memory>

#include "bindings/libfabric/address.h"
#include "bindings/libfabric/channel.h"
#include "bindings/libfabric/posted.h"
#include "bindings/libfabric/room.h"
#include "bindings/libfabric/sender.h"
#include "bindings/libfabric/transfers.h"

namespace neap::fabric {

// The receiver's search through the messages that wait at a sender that it has no room for.
struct Search {
  size_t need = 0;  // The credit that the sender is stuck for. 0 if it is not stuck.
  // A pass serves only the receives before `horizon`. A later one has missed its first listings.
  uint64_t horizon = 0;
  uint64_t searched = 0;  // No receive before this matches anything that waits.
  bool listing_due = false;
  bool listing_stale = false;  // A grant has overtaken it.
  bool more_waits = false;     // The sender has said so since this pass began.
};

// It needs the domain's lock. Its unexpected messages keep it alive beyond its end.
struct Connection : std::enable_shared_from_this<Connection> {
  enum class State : uint8_t {
    kAccepted,  // Its hello has not come.
    kParked,    // There is another to the same endpoint, which goes first.
    kDialled,   // The welcome has not come.
    kOpen,
  };

  Connection(Carrier& carrier, Peer peer, Reporter& reporter, Backlog& backlog)
      : channel(carrier, peer), sender(channel, reporter, backlog), transfers(channel) {}

  State state = State::kAccepted;
  Address name;  // The other endpoint's.
  uint64_t incarnation = 0;

  Channel channel;
  Sender sender;
  Transfers transfers;

  Room::Account account;
  Search search;
  std::map<uint64_t, Receive> takers;  // By the id of the message that each has asked for.
  size_t accesses_served = 0;          // Reads and writes that are under way here.
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_CONNECTION_H_
