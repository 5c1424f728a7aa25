// An endpoint's node at work: it polls, and hands each event to whoever it is for.
#ifndef NEAP_BINDINGS_LIBFABRIC_MESSENGER_H_
#define NEAP_BINDINGS_LIBFABRIC_MESSENGER_H_

#include <rdma/fabric.h>

#include "bindings/libfabric/directory.h"
#include "bindings/libfabric/keeper.h"
#include "bindings/libfabric/receiver.h"
#include "bindings/libfabric/sender.h"
#include "bindings/libfabric/target.h"

namespace neap::fabric {

// It needs the domain's lock.
class Messenger final : public Keeper::Ward {
 public:
  // `remote_access` is as for a Target.
  Messenger(Carrier carrier, const Address& name, const Domain& domain, Reporter& reporter,
            uint64_t remote_access);

  // These two return 0 if the operation will be reported, and otherwise a negative error.
  int Submit(const Address& destination, Transmission& transmission);
  int Post(Receive&& receive);
  bool Cancel(const void* context);
  // Cancels the transfers that use the region.
  void Withdraw(const Region& region);

  bool Progress() override;
  int Descriptor() override { return carrier_.node.fd(); }

  // Sends what has been injected, says goodbye to the peers, and gives up on both after a while. It
  // lets go of the lock between polls, since a peer may be in this very domain.
  void Close(Lock& lock);

 private:
  void Flush();
  void Dispatch(const Event& event);
  void OnDatagram(Connection& connection, const Event& datagram);
  static void OnOutcome(Connection& connection, const Event& outcome);
  static void Resume(Connection& connection);

  Carrier carrier_;
  Backlog backlog_;
  Receiver receiver_;
  Target target_;
  Directory directory_;
  bool closed_ = false;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_MESSENGER_H_
