#include "bindings/libfabric/info.h"

#include <strings.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>

#include "bindings/libfabric/boundary.h"
#include "bindings/libfabric/protocol.h"
#include "bindings/libfabric/settings.h"

namespace neap::fabric {
namespace {

constexpr uint64_t kMessageModifiers = FI_SEND | FI_RECV;
constexpr uint64_t kAccessModifiers = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
constexpr uint64_t kKinds = FI_MSG | FI_TAGGED | FI_RMA;
constexpr uint64_t kDomainCaps = FI_LOCAL_COMM | FI_REMOTE_COMM;
constexpr uint64_t kTransmitCaps = kKinds | FI_SEND | FI_READ | FI_WRITE;
constexpr uint64_t kReceiveCaps = kKinds | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE |
                                  FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE | FI_RMA_EVENT;
constexpr uint64_t kAllCaps = kTransmitCaps | kReceiveCaps | kDomainCaps;

constexpr uint64_t kOperationFlags = FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE |
                                     FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE |
                                     FI_MATCH_COMPLETE | FI_MULTI_RECV;
constexpr uint64_t kOrder = FI_ORDER_SAS;

constexpr uint32_t kProtocol = FI_PROV_SPECIFIC | 0x6e6561;
constexpr size_t kMaxMessage = SIZE_MAX / 2;
constexpr size_t kDefaultQueueSize = 1024;
constexpr size_t kMaxQueueSize = 65536;
constexpr size_t kMaxObjects = 65536;  // Only memory and descriptors really limit them.
constexpr const char* kName = "neap";

bool IsWithin(uint64_t wanted, uint64_t offered) { return (wanted & ~offered) == 0; }
bool IsOurName(const char* name) { return name == nullptr || strcasecmp(name, kName) == 0; }

// Each of these names the first thing that is asked for and not offered, or returns null.

template <typename Attributes>
const char* UnmetInContext(const Attributes& wanted) {
  if (!IsWithin(wanted.caps, kAllCaps)) return "caps";
  if (!IsWithin(wanted.op_flags, kOperationFlags)) return "op_flags";
  if (!IsWithin(wanted.msg_order, kOrder)) return "msg_order";
  if (wanted.comp_order != FI_ORDER_NONE) return "comp_order";
  if (wanted.size > kMaxQueueSize) return "size";
  return wanted.iov_limit > Buffers::kMaxParts ? "iov_limit" : nullptr;
}

const char* Unmet(const fi_tx_attr& wanted) {
  if (wanted.inject_size > kMaxInline) return "inject_size";
  return wanted.rma_iov_limit > 1 ? "rma_iov_limit" : UnmetInContext(wanted);
}

const char* Unmet(const fi_rx_attr& wanted) { return UnmetInContext(wanted); }

const char* Unmet(const fi_ep_attr& wanted) {
  if (wanted.type != FI_EP_UNSPEC && wanted.type != FI_EP_RDM) return "type";
  if (wanted.protocol != FI_PROTO_UNSPEC && wanted.protocol != kProtocol) return "protocol";
  if (wanted.protocol_version > kProtocolVersion) return "protocol_version";
  if (wanted.max_msg_size > kMaxMessage) return "max_msg_size";
  if ((wanted.max_order_raw_size | wanted.max_order_war_size | wanted.max_order_waw_size) != 0)
    return "max_order_raw_size, max_order_war_size or max_order_waw_size";
  if (wanted.tx_ctx_cnt > 1 || wanted.rx_ctx_cnt > 1) return "tx_ctx_cnt or rx_ctx_cnt";
  return wanted.auth_key_size != 0 ? "auth_key" : nullptr;
}

const char* Unmet(const fi_domain_attr& wanted) {
  if (!IsOurName(wanted.name)) return "domain name";
  if (!IsWithin(wanted.caps, kDomainCaps)) return "domain caps";
  if (wanted.av_type > FI_AV_TABLE) return "av_type";
  if (wanted.mr_key_size > sizeof(uint64_t)) return "mr_key_size";
  if (wanted.cq_data_size > sizeof(uint64_t)) return "cq_data_size";
  if (wanted.mr_iov_limit > Buffers::kMaxParts) return "mr_iov_limit";
  if (wanted.max_ep_tx_ctx > 1 || wanted.max_ep_rx_ctx > 1) return "scalable endpoints";
  if (wanted.max_ep_stx_ctx != 0 || wanted.max_ep_srx_ctx != 0) return "shared contexts";
  if (std::max({wanted.cq_cnt, wanted.ep_cnt, wanted.tx_ctx_cnt, wanted.rx_ctx_cnt, wanted.cntr_cnt,
                wanted.mr_cnt}) > kMaxObjects)
    return "that many objects";
  return wanted.auth_key_size != 0 ? "auth_key" : nullptr;
}

const char* Unmet(const fi_fabric_attr& wanted) {
  return IsOurName(wanted.name) ? nullptr : "fabric name";
}

const char* Unmet(const fi_info& wanted) {
  const uint32_t format = wanted.addr_format;
  const char* unmet = nullptr;
  if (!IsWithin(wanted.caps, kAllCaps)) unmet = "caps";
  if (format != FI_FORMAT_UNSPEC && format != FI_SOCKADDR && FamilyOf(format) == AF_UNSPEC)
    unmet = "addr_format";
  const auto check = [&](const auto* part) {
    if (unmet == nullptr && part != nullptr) unmet = Unmet(*part);
  };
  check(wanted.ep_attr);
  check(wanted.tx_attr);
  check(wanted.rx_attr);
  check(wanted.domain_attr);
  check(wanted.fabric_attr);
  return unmet;
}

// A part that is absent asks for nothing.
template <typename Attributes>
Attributes OrZero(const Attributes* attributes) {
  return attributes != nullptr ? *attributes : Attributes{};
}

template <typename Value>
Value OrElse(Value wanted, Value otherwise) {
  return wanted != Value{} ? wanted : otherwise;
}

// Libfabric frees what these return.
void* Allocated(void* memory) {
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
char* CopyOfName() { return static_cast<char*>(Allocated(strdup(kName))); }
void Store(const Address& address, void*& into, size_t& size) {
  size = address.socket_size();
  into = Allocated(std::malloc(size));
  address.CopyTo(into, &size);
}

// Fields are set one by one, since the structs of a newer libfabric are longer.
template <typename Attributes>
void OfferContext(Attributes& offer, const Attributes& wanted, uint64_t caps) {
  offer.caps = caps;
  offer.op_flags = wanted.op_flags;
  offer.msg_order = kOrder;
  offer.size = std::max(wanted.size, kDefaultQueueSize);
  offer.iov_limit = Buffers::kMaxParts;
}

void OfferEndpoint(fi_ep_attr& offer, const fi_ep_attr& wanted) {
  offer.type = FI_EP_RDM;
  offer.protocol = kProtocol;
  offer.protocol_version = kProtocolVersion;
  offer.max_msg_size = kMaxMessage;
  offer.mem_tag_format = OrElse<uint64_t>(wanted.mem_tag_format, 0xaaaa'aaaa'aaaa'aaaa);
  offer.tx_ctx_cnt = offer.rx_ctx_cnt = 1;
}

void OfferDomain(fi_domain_attr& offer, const fi_domain_attr& wanted, uint32_t version) {
  offer.domain = wanted.domain;
  offer.name = CopyOfName();
  offer.threading = OrElse(wanted.threading, FI_THREAD_SAFE);
  offer.control_progress = OrElse(wanted.control_progress, FI_PROGRESS_AUTO);
  offer.data_progress = OrElse(wanted.data_progress, FI_PROGRESS_MANUAL);
  offer.resource_mgmt = OrElse(wanted.resource_mgmt, FI_RM_ENABLED);
  offer.av_type = OrElse(wanted.av_type, FI_AV_TABLE);
  // The first two values are older than the bits, and stand alone.
  const bool old_mode = wanted.mr_mode == FI_MR_BASIC || wanted.mr_mode == FI_MR_SCALABLE;
  offer.mr_mode = old_mode ? wanted.mr_mode : version < FI_VERSION(1, 5) ? FI_MR_SCALABLE : 0;
  offer.mr_key_size = offer.cq_data_size = sizeof(uint64_t);
  offer.cq_cnt = offer.ep_cnt = offer.tx_ctx_cnt = offer.rx_ctx_cnt = kMaxObjects;
  offer.cntr_cnt = offer.mr_cnt = kMaxObjects;
  offer.max_ep_tx_ctx = offer.max_ep_rx_ctx = 1;
  offer.mr_iov_limit = Buffers::kMaxParts;
  offer.caps = kDomainCaps;
}

void Offer(fi_info& offer, const fi_info& wanted, uint32_t version) {
  const fi_tx_attr transmit = OrZero(wanted.tx_attr);
  const fi_rx_attr receive = OrZero(wanted.rx_attr);
  offer.caps = CapabilitiesFor(wanted.caps | transmit.caps | receive.caps);
  OfferContext(*offer.tx_attr, transmit, offer.caps & kTransmitCaps);
  offer.tx_attr->inject_size = std::max(transmit.inject_size, kDefaultInjectSize);
  offer.tx_attr->rma_iov_limit = 1;
  OfferContext(*offer.rx_attr, receive, offer.caps & kReceiveCaps);
  OfferEndpoint(*offer.ep_attr, OrZero(wanted.ep_attr));
  OfferDomain(*offer.domain_attr, OrZero(wanted.domain_attr), version);
  offer.fabric_attr->fabric = OrZero(wanted.fabric_attr).fabric;
  offer.fabric_attr->name = CopyOfName();
}

}  // namespace

int GetInfo(uint32_t version, const char* node, const char* service, uint64_t flags,
            const fi_info* hints, fi_info** info) {
  return Guard([&] {
    // Without hints the caller is shown all that there is.
    const fi_info wanted = hints != nullptr ? *hints : fi_info{.caps = kAllCaps};
    if (const char* unmet = Unmet(wanted)) {
      Log(FI_LOG_INFO, (std::string("the hints ask for what is not offered: ") + unmet).c_str());
      return -FI_ENODATA;
    }
    int family = FamilyOf(wanted.addr_format);
    std::optional<Address> source = Address::From(wanted.src_addr, wanted.src_addrlen);
    std::optional<Address> destination = Address::From(wanted.dest_addr, wanted.dest_addrlen);
    if (node != nullptr || service != nullptr) {
      const bool local = (flags & FI_SOURCE) != 0;
      std::optional<Address>& named = local ? source : destination;
      named = Address::Resolve(node == nullptr && !local ? "localhost" : node, service, family,
                               (flags & FI_NUMERICHOST) != 0);
      if (!named) return -FI_ENODATA;
    }
    for (const std::optional<Address>& address : {source, destination}) {
      if (address && family != AF_UNSPEC && address->family() != family) return -FI_ENODATA;
      if (address) family = address->family();
    }
    source = SourceFor(family, source, destination);
    if (!source) return -FI_ENODATA;

    std::unique_ptr<fi_info, void (*)(fi_info*)> offer(
        static_cast<fi_info*>(Allocated(fi_allocinfo())), fi_freeinfo);
    Offer(*offer, wanted, version);
    offer->addr_format = OrElse<uint32_t>(
        wanted.addr_format, source->family() == AF_INET ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6);
    Store(*source, offer->src_addr, offer->src_addrlen);
    if (destination) Store(*destination, offer->dest_addr, offer->dest_addrlen);
    *info = offer.release();
    return 0;
  });
}

int CheckInfo(const fi_info* info) {
  if (info == nullptr || info->tx_attr == nullptr || info->rx_attr == nullptr ||
      info->domain_attr == nullptr)
    return Refuse(FI_EINVAL, "pass a whole fi_info, from fi_getinfo()");
  const char* unmet = Unmet(*info);
  return unmet == nullptr
             ? 0
             : Refuse(FI_EINVAL, std::string("the fi_info asks for what is not offered: ") + unmet);
}

uint64_t CapabilitiesFor(uint64_t wanted) {
  uint64_t caps = wanted | kDomainCaps;
  if ((caps & kKinds) == 0) caps |= kKinds;
  if ((caps & (FI_MSG | FI_TAGGED)) != 0 && (caps & kMessageModifiers) == 0)
    caps |= kMessageModifiers;
  if ((caps & FI_RMA) != 0 && (caps & kAccessModifiers) == 0) caps |= kAccessModifiers;
  if ((caps & FI_MSG) != 0 && (caps & FI_RECV) != 0) caps |= FI_MULTI_RECV;
  return caps;
}

int FamilyOf(uint32_t format) {
  return format == FI_SOCKADDR_IN ? AF_INET : format == FI_SOCKADDR_IN6 ? AF_INET6 : AF_UNSPEC;
}

std::optional<Address> SourceFor(int family, const std::optional<Address>& wanted,
                                 const std::optional<Address>& destination) {
  if (wanted && !wanted->is_wildcard()) return wanted;
  std::optional<Address> source = DefaultAddress(family, destination);
  if (source && wanted) source->port = wanted->port;
  return source;
}

}  // namespace neap::fabric
