#include "transports/verbs/survey.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/strings/str_format.h"
#include "transports/verbs/adapter.h"
#include "transports/verbs/libraries.h"

namespace neap::transports {
namespace verbs {
namespace {

using Say = core::Logger::Sink;

// On RoCE a GID is an IPv6 address, or an IPv4 address mapped to one.
core::Address AddressOfGid(const ibv_gid& gid) {
  sockaddr_in6 v6{.sin6_family = AF_INET6};
  std::memcpy(&v6.sin6_addr, gid.raw, sizeof gid.raw);
  if (!IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr))
    return core::Address::From(reinterpret_cast<sockaddr*>(&v6));
  sockaddr_in v4{.sin_family = AF_INET};
  std::memcpy(&v4.sin_addr, &gid.raw[12], sizeof v4.sin_addr);
  return core::Address::From(reinterpret_cast<sockaddr*>(&v4));
}

std::string JudgeGid(const ibv_gid_entry& entry, std::span<const ibv_gid_entry> all,
                     std::span<const core::Address> listen) {
  if (entry.gid_type == IBV_GID_TYPE_IB) return "InfiniBand: reached through its IPoIB address";
  const core::Address address = AddressOfGid(entry.gid);
  const std::string text = address.ToString();
  const std::string host = text.substr(0, text.rfind(':'));
  if (entry.gid_type == IBV_GID_TYPE_ROCE_V1 && std::ranges::any_of(all, [&](const auto& other) {
        return other.gid_type == IBV_GID_TYPE_ROCE_V2 && AddressOfGid(other.gid) == address;
      })) {
    return host + ": passed over, since it is RoCE v1 and there is a v2";
  }
  const bool taken = std::ranges::any_of(listen, [&](const core::Address& wanted) {
    return wanted.is_wildcard() ? wanted.is_v6() == address.is_v6() : wanted.WithPort(0) == address;
  });
  return host + (taken ? ": taken, since `listen` covers it"
                       : ": passed over by a server; to use it, add it to `listen`");
}

void Describe(const Adapter& adapter, const Say& say) {
  const auto tell = [&](const std::string& text) {
    say(NEAP_LOG_INFO, ("device " + adapter.name + ": " + text).c_str());
  };
  const ibv_device_attr& limits = adapter.limits();
  tell(adapter.per_link_because == nullptr
           ? "usable, with a shared receive queue"
           : std::string("usable, with a receive queue for each link, since ") +
                 adapter.per_link_because);
  tell(
      absl::StrFormat("vendor %#x, part %d, revision %d, firmware %s", limits.vendor_id,
                      limits.vendor_part_id, limits.hw_ver,
                      core::Printable({limits.fw_ver, strnlen(limits.fw_ver, sizeof limits.fw_ver)},
                                      sizeof limits.fw_ver)));
  tell(absl::StrFormat(
      "allows %d queue pairs of %d requests with %d entries, %d completions, %d shared receives, "
      "%d READs at once and %d KiB of device memory",
      limits.max_qp, limits.max_qp_wr, limits.max_sge, limits.max_cqe, limits.max_srq_wr,
      limits.max_qp_rd_atom, adapter.attributes.max_dm_size / core::kKiB));
  if (!adapter.obeys_access_flags) {
    tell("it lets any queue pair try a key, so only its secret address guards an exposed range");
  }
}

void SurveyDevice(ibv_device* device, std::span<const core::Address> listen, ReceiveMode mode,
                  const Say& say) {
  const std::string name = ibv_get_device_name(device);
  const absl::StatusOr<Adapter> adapter = OpenAdapter(device, mode);
  if (!adapter.ok()) {
    return say(
        NEAP_LOG_WARNING,
        absl::StrFormat("device %s: passed over: %s", name, adapter.status().message()).c_str());
  }
  Describe(*adapter, say);

  const ContextHandle& context = adapter->context;
  const ibv_device_attr& limits = adapter->limits();
  for (uint8_t port = 1; port != 0 && port <= limits.phys_port_cnt; ++port) {
    ibv_port_attr state{};
    const std::string title = absl::StrFormat("device %s port %d", name, port);
    if (ibv_query_port(context.get(), port, &state) != 0 || state.state != IBV_PORT_ACTIVE) {
      say(NEAP_LOG_WARNING, (title + ": passed over, since it is not active; check the cable, and "
                                     "that its interface is up (`ip link`)")
                                .c_str());
      continue;
    }
    say(NEAP_LOG_INFO,
        absl::StrFormat("%s: active, with an MTU of %d", title, 128 << state.active_mtu).c_str());
    std::vector<ibv_gid_entry> gids;
    for (int index = 0; index < state.gid_tbl_len; ++index) {
      ibv_gid_entry entry{};
      if (ibv_query_gid_ex(context.get(), port, index, &entry, 0) == 0) gids.push_back(entry);
    }
    for (const ibv_gid_entry& gid : gids) {
      say(NEAP_LOG_INFO,
          absl::StrFormat("%s GID %d, %s", title, gid.gid_index, JudgeGid(gid, gids, listen))
              .c_str());
    }
  }
}

}  // namespace
}  // namespace verbs

void SurveyRdma(std::span<const core::Address> listen, size_t budget, const VerbsOptions& options,
                const core::Logger::Sink& say) {
  const absl::StatusOr<verbs::DeviceList> list = verbs::ListDevices();
  if (!list.ok()) return;  // Listening will fail in the same way, and say so.
  say(NEAP_LOG_INFO, ("rdma-core: " + verbs::LibraryFile()).c_str());
  for (ibv_device* device : list->devices) {
    verbs::SurveyDevice(device, listen, options.receive_mode, say);
  }
  if (const char* hazard = verbs::ForkHazard()) say(NEAP_LOG_WARNING, hazard);

  const size_t limit = verbs::LockedMemoryLimit();
  if (limit >= budget) return say(NEAP_LOG_INFO, "locked memory: the limit covers the budget");
  say(NEAP_LOG_WARNING,
      absl::StrFormat("locked memory: the limit of %d KiB is below the budget, so under load RDMA "
                      "will copy and wait; raise it to %d KiB with `ulimit -l` or LimitMEMLOCK=",
                      limit / core::kKiB, budget / core::kKiB)
          .c_str());
}

}  // namespace neap::transports
