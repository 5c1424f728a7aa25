// Which RDMA devices there are, and whether and how Neap uses each. Opening a node and `neap
// doctor` both ask here. Any thread.
#ifndef NEAP_TRANSPORTS_VERBS_ADAPTER_H_
#define NEAP_TRANSPORTS_VERBS_ADAPTER_H_

#include <cstdint>
#include <string>
#include <vector>

#include "transports/verbs/common.h"

namespace neap::transports::verbs {

struct DeviceList {
  Handle<ibv_device*, ibv_free_device_list> owner;
  std::vector<ibv_device*> devices;  // At least one.
};
// Loads the libraries. If there is no device that this process can see, it says why.
absl::StatusOr<DeviceList> ListDevices();

// Why Neap cannot use a device of this type, or OK. It needs no open device.
absl::Status CheckType(ibv_device* device);

using ContextHandle = Handle<ibv_context, ibv_close_device>;

// A device that is open and usable.
struct Adapter {
  // The most bytes to send inline from a queue pair with that many gather entries.
  uint32_t MaxInline(uint32_t entries) const;
  const ibv_device_attr& limits() const { return attributes.orig_attr; }

  ContextHandle context;
  std::string name;
  ibv_device_attr_ex attributes{};
  // Why each link has a receive queue of its own, or null if they share one.
  const char* per_link_because = nullptr;
  // Whether a queue pair refuses READs and WRITEs for which it has not been given the rights.
  bool obeys_access_flags = true;
};
// Fails with NEAP_NO_DEVICE if Neap cannot use the device, or not as `mode` demands.
absl::StatusOr<Adapter> OpenAdapter(ibv_device* device, ReceiveMode mode);

// A warning if fork() can take this process's pinned pages away from it, or else null.
const char* ForkHazard();

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_ADAPTER_H_
