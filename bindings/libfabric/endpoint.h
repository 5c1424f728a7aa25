// A reliable datagram endpoint. Each has a node of its own, and so its own budget.
#ifndef NEAP_BINDINGS_LIBFABRIC_ENDPOINT_H_
#define NEAP_BINDINGS_LIBFABRIC_ENDPOINT_H_

#include <rdma/fi_endpoint.h>

#include <cstdint>
#include <optional>

#include "bindings/libfabric/domain.h"
#include "bindings/libfabric/messenger.h"
#include "bindings/libfabric/reporter.h"

namespace neap::fabric {

// Any thread may call. Each call takes the domain's lock.
class Endpoint : public fid_ep {
 public:
  using Handle = fid_ep;
  static int Open(fid_domain* domain, fi_info* info, fid_ep** endpoint, void* context);

  // Where an operation's flags come from.
  enum class Flags : uint8_t {
    kGiven,
    kPlusDefaults,  // Those of FI_SETOPSFLAG are added.
    kSilent,        // As for fi_inject(): success is not reported, whatever the queue is bound for.
  };

  // These two check a call of the application's, and return what that returns.
  ssize_t Transmit(fi_addr_t destination, Transmission&& transmission, Flags origin);
  ssize_t Post(fi_addr_t source, Receive&& receive, Flags origin);

 private:
  Endpoint(Domain& domain, const fi_info& info, const Address& name, void* context);

  int Listen();
  int Enable();
  int AccessFlags(bool set, uint64_t* flags);

  static int Close(struct fid* handle);
  static int Bind(struct fid* handle, struct fid* other, uint64_t flags);
  static int Control(struct fid* handle, int command, void* argument);
  static ssize_t Cancel(struct fid* handle, void* context);
  static int GetOption(struct fid* handle, int level, int name, void* value, size_t* size);
  static int SetOption(struct fid* handle, int level, int name, const void* value, size_t size);
  static int GetName(struct fid* handle, void* address, size_t* size);
  static int SetName(struct fid* handle, void* address, size_t size);

  Use<Domain> domain_;
  uint64_t capabilities_;
  uint64_t transmit_flags_;
  uint64_t receive_flags_;

  size_t min_multi_receive_ = 64;
  Address name_;
  Reporter reporter_;
  std::optional<Messenger> messenger_;  // From when its name is first needed.
  bool enabled_ = false;
};

// Fills in the tables of messages, tags, reads and writes, and of what there is not.
void SetDataCalls(fid_ep& endpoint);

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_ENDPOINT_H_
