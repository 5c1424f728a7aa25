// Brings an endpoint's receives and its peers' messages together. A message that has no receive is
// stored, against its sender's credit. When there is no more, the rest wait at their sender, and
// the receiver looks through them there for those that it has receives for.
#ifndef NEAP_BINDINGS_LIBFABRIC_RECEIVER_H_
#define NEAP_BINDINGS_LIBFABRIC_RECEIVER_H_

#include <array>
#include <list>
#include <memory>
#include <unordered_map>
#include <unordered_set>

#include "bindings/libfabric/connection.h"
#include "bindings/libfabric/posted.h"
#include "bindings/libfabric/room.h"

namespace neap::fabric {

// It needs the domain's lock.
class Receiver {
 public:
  Receiver(Carrier& carrier, Reporter& reporter, size_t room)
      : carrier_(carrier), room_(room), posted_(reporter) {}

  // 0 if it will be reported, and otherwise a negative error.
  int Post(Receive&& receive);
  bool Cancel(const void* context);
  void CancelAll();

  // Whether a receive is posted for that sender alone, and the end of all such.
  bool Awaits(const Address& sender) const { return posted_.Awaits(sender); }
  void GiveUpOn(const Address& sender, Failure failure);

  // If it returns true, call Recall() for each of the others.
  bool OnOpen(Connection& connection);
  void Recall(Connection& connection) const;
  void OnReturn(Connection& connection, const Header& returned);
  // For a kMessage or a kOffer.
  void OnMessage(Connection& connection, const Header& header, const Event& datagram);
  void OnStuck(Connection& connection, const Header& stuck);
  void OnListing(Connection& connection, const Header& header, const Event& datagram);
  void OnDown(Connection& connection);

 private:
  struct Stored {
    Header header;
    std::shared_ptr<Connection> connection;
    Message datagram{};  // Empty for a claimed message that waits at its sender.
  };
  using Store = std::list<Stored>;

  Store& StoreFor(bool tagged) { return unexpected_[tagged ? 1 : 0]; }
  Stored Keep(Connection& connection, const Header& header, const Event& datagram);
  int PostClaim(const Receive& receive);
  bool ServeFromStore(Posted::Entry entry);
  void Deliver(const Receive& receive, Stored stored);
  void Deliver(const Receive& receive, Connection& connection, const Header& header,
               const Event& datagram);

  bool Grant(Connection& connection, size_t need);
  void TopUp(Connection& connection);
  void ServeAllStuck();
  void ServeStuck(Connection& connection);
  void Take(Receive receive, Connection& connection, const Header& message);
  void EndPeeks();

  Carrier& carrier_;
  Room room_;
  Posted posted_;
  std::array<Store, 2> unexpected_;
  std::unordered_map<const void*, Stored> claimed_;  // By the context of the peek.
  std::unordered_set<Connection*> stuck_;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_RECEIVER_H_
