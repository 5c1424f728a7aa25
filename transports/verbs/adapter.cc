#include "transports/verbs/adapter.h"

#include <glob.h>

#include <algorithm>
#include <cerrno>

#include "transports/verbs/libraries.h"
#include "transports/verbs/verbs_transport.h"

namespace neap::transports::verbs {
namespace {

// PCI vendors.
constexpr uint32_t kBroadcom = 0x14e4;
constexpr uint32_t kHuawei = 0x19e5;
constexpr uint32_t kIntel = 0x8086;

constexpr int kMinDepth = 4;

// The name of the first file that matches, or nothing.
std::string FirstMatch(const char* pattern) {
  glob_t matches{};
  const Handle<glob_t, globfree> owner(&matches);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): only its expansion of ~ is.
  if (glob(pattern, 0, nullptr, &matches) != 0) return {};
  const std::string path = matches.gl_pathv[0];
  return path.substr(path.rfind('/') + 1);
}

// libibverbs leaves out, without a word, each device that it cannot use. The kernel lists all.
absl::Status WhyNoDevice(const absl::Status& libraries) {
  const std::string name = FirstMatch("/sys/class/infiniband/*");
  if (name.empty()) {
    return core::Fail(NEAP_NO_DEVICE,
                      std::string("this machine has no RDMA device (`rdma link` lists them); to "
                                  "use one, load its driver") +
                          kOrAddTcp);
  }
  const std::string start = "this machine has the RDMA device " + name + ", but ";
  if (!libraries.ok()) return core::Forbidden(start + std::string(libraries.message()));
  if (FirstMatch("/dev/infiniband/uverbs*").empty()) {
    return core::Forbidden(start +
                           "no file for it in /dev/infiniband; pass that directory into the "
                           "container, or load the module ib_uverbs");
  }
  return core::Forbidden(start +
                         "libibverbs cannot use it; install ibverbs-providers, and let this "
                         "process use /dev/infiniband and read /sys/class/infiniband_verbs");
}

absl::Status Unusable(const std::string& name, const std::string& problem) {
  return core::Fail(NEAP_NO_DEVICE, "the RDMA device " + name + " " + problem +
                                        "; use an InfiniBand or RoCE device, or allow tcp");
}

bool CanShareReceives(const ibv_device_attr& limits) {
  return limits.max_srq != 0 && limits.max_srq_wr >= kMinDepth && limits.max_srq_sge >= 2;
}

const char* WhyPerLink(const ibv_device_attr& limits, ReceiveMode mode) {
  if (mode == ReceiveMode::kShared) return nullptr;
  if (mode == ReceiveMode::kPerLink) return "verbs.receive_queue says so";
  if (!CanShareReceives(limits)) return "it has no shared one";
  // No call tells the provider's release, and those that are mended still drop flushed receives.
  if (limits.vendor_id == kBroadcom) return "with a shared one, bnxt_re before release 64 crashes";
  return nullptr;
}

}  // namespace

absl::StatusOr<DeviceList> ListDevices() {
  const absl::Status libraries = LoadLibraries();
  int count = 0;
  DeviceList list;
  if (libraries.ok()) list.owner.reset(ibv_get_device_list(&count));
  if (!list.owner || count == 0) return UnlessShortage(WhyNoDevice(libraries));
  list.devices.assign(list.owner.get(), list.owner.get() + count);
  return list;
}

absl::Status CheckType(ibv_device* device) {
  if (device->transport_type == IBV_TRANSPORT_IB) return absl::OkStatus();
  // On iWARP, a SEND that finds no receive ends the connection instead of waiting.
  return Unusable(ibv_get_device_name(device), device->transport_type == IBV_TRANSPORT_IWARP
                                                   ? "is iWARP, which Neap does not support"
                                                   : "has no reliable connections");
}

// The hns driver grants more than its provider has room for. That is 16 bytes for each gather entry
// beyond the two in the request itself.
uint32_t Adapter::MaxInline(uint32_t entries) const {
  return limits().vendor_id == kHuawei ? std::min(16 * (entries - 2), kMaxInline) : kMaxInline;
}

absl::StatusOr<Adapter> OpenAdapter(ibv_device* device, ReceiveMode mode) {
  if (absl::Status status = CheckType(device); !status.ok()) return status;
  Adapter adapter{.name = ibv_get_device_name(device)};
  adapter.context.reset(ibv_open_device(device));
  if (const int error = errno; !adapter.context) {
    return OpenFailure("open the RDMA device " + adapter.name, error);
  }
  if (const int error = ibv_query_device_ex(adapter.context.get(), nullptr, &adapter.attributes)) {
    return OpenFailure("query the RDMA device " + adapter.name, error);
  }

  const ibv_device_attr& limits = adapter.limits();
  if (limits.max_sge < 2) {
    return Unusable(adapter.name, "cannot keep a header apart from its payload");
  }
  if (limits.max_qp_wr < kMinDepth || limits.max_cqe < 2 * static_cast<int>(kSendSlots)) {
    return Unusable(adapter.name, "has queues that are too short");
  }
  if (mode == ReceiveMode::kShared && !CanShareReceives(limits)) {
    return core::Fail(NEAP_NO_DEVICE, "the RDMA device " + adapter.name +
                                          " has no shared receive queues; set "
                                          "verbs.receive_queue to auto");
  }
  adapter.per_link_because = WhyPerLink(limits, mode);
  adapter.obeys_access_flags = limits.vendor_id != kBroadcom && limits.vendor_id != kIntel;
  return adapter;
}

const char* ForkHazard() {
  if (ibv_is_fork_initialized() != IBV_FORK_DISABLED) return nullptr;
  return "this kernel does not copy pinned pages at fork(), so a child can take RDMA buffers away "
         "from this process; if it ever forks, set RDMAV_FORK_SAFE=1 in its environment";
}

}  // namespace neap::transports::verbs
