#include "transports/verbs/verbs_transport.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/timerfd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "core/base/try_heap.h"
#include "transports/kinds.h"
#include "transports/verbs/adapter.h"
#include "transports/verbs/common.h"
#include "transports/verbs/device.h"
#include "transports/verbs/endpoint.h"
#include "transports/verbs/registry.h"

namespace neap::transports {
namespace verbs {
namespace {

using ChannelHandle = Handle<rdma_event_channel, rdma_destroy_event_channel>;

constexpr int kBacklog = 1024;
// How long a device that Neap cannot use is not opened again.
constexpr Duration kRefusalTime = 30 * core::kSecond;
// The most that connection events may take in one pass, however seldom the node is polled.
constexpr Duration kLongestEventTime = 50 * core::kMillisecond;
// Peers that outrun the node would fill every batch. So after this many, one is left to the
// transports that are served later, and another device goes first.
constexpr uint32_t kFullPassesPerRest = 8;
// The links count as busy for this many polls after a completion.
constexpr size_t kHotPolls = 1000;

// Calls `use` for each of the machine's devices. OK if that is for any; else the first reason.
template <typename Use>
absl::Status ForEachDevice(Use&& use) {
  const absl::StatusOr<DeviceList> list = ListDevices();
  if (!list.ok()) return list.status();
  absl::Status result;
  for (ibv_device* device : list->devices) {
    absl::Status status = use(device);
    if (device == list->devices.front() || status.ok()) result = std::move(status);
  }
  return result;
}

absl::Status NoDeviceFor(const core::Address& address) {
  return core::Fail(NEAP_NO_DEVICE, "no RDMA device serves " + address.ToString() +
                                        "; use an address on an interface that `rdma link` "
                                        "shows as active" +
                                        kOrAddTcp);
}

// The address that the kernel would send from. Connecting a UDP socket sends nothing.
absl::StatusOr<core::Address> SourceFor(const core::Address& address) {
  const Descriptor probe(socket(address.raw()->sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!probe.valid()) return IpSocketError(address.is_v6(), errno);
  sockaddr_storage storage{};
  auto* source = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  if (connect(probe.get(), address.raw(), address.raw_size()) != 0 ||
      getsockname(probe.get(), source, &size) != 0) {
    return core::Fail(NEAP_UNREACHABLE,
                      "there is no route to " + address.ToString() + ": " + core::ErrnoText(errno));
  }
  return core::Address::From(source).WithPort(0);
}

// The kernel reports nothing more of such an id until it has been accepted, so the thread that
// reads its channel leaves it alone. Destroying it rejects the request.
struct Request final : core::Newcomer {
  Request(IdHandle asking, const CmEvent& request)
      : Newcomer({kVerbs, core::Address::From(rdma_get_peer_addr(request.id))}),
        id(std::move(asking)),
        event(request) {}

  std::optional<uint64_t> PeekDiallerId() override { return event.greeting().dialler_id; }
  int fd() const override { return -1; }

  IdHandle id;
  const CmEvent event;
};

class VerbsTransport final : public core::Transport, private core::PostedReceives {
 public:
  VerbsTransport(core::LinkMemory memory, EventLoop& loop, core::Logger& logger,
                 const VerbsOptions& options, ChannelHandle channel)
      : registry_(memory, options.command_time),
        environment_{memory, loop, logger, registry_, options},
        channel_(std::move(channel)) {
    memory.Enroll(*this);
  }

  ~VerbsTransport() override {
    environment_.loop.Remove(channel_->fd, event_alarm_);
    if (restart_timer_.valid()) environment_.loop.Remove(restart_timer_.get(), restart_alarm_);
    environment_.memory.Withdraw(*this);
  }

  absl::Status Watch() {
    SetNonBlocking(channel_->fd);
    return environment_.loop.Add(channel_->fd, EPOLLIN, event_alarm_);
  }

  core::TransportKind kind() const override { return kVerbs; }
  const char* name() const override { return NameOf(kind()); }

  absl::StatusOr<core::Address> Listen(const core::Address& address,
                                       core::Acceptor& acceptor) override {
    Listener listener{address, &acceptor};
    if (absl::Status status = Start(listener); !status.ok()) return status;
    return listeners_.emplace_back(std::move(listener)).address;
  }

  void StopListening() override { listeners_.clear(); }

  void Adopt(std::unique_ptr<core::Newcomer> newcomer, core::Acceptor& acceptor) override {
    auto& request = static_cast<Request&>(*newcomer);
    if (rdma_migrate_id(request.id.get(), channel_.get()) != 0) return;
    OnRequest(std::move(request.id), request.event, acceptor);
    Progress();
  }

  absl::StatusOr<std::unique_ptr<core::Link>> Dial(const core::Address& address,
                                                   uint64_t dialler_id) override {
    // Binding first finds the device at once, so the caller can turn to another transport.
    const absl::StatusOr<core::Address> source = SourceFor(address);
    CountShortage(source.status(), environment_.memory.stats());
    if (!source.ok()) return source.status();
    absl::StatusOr<IdHandle> id = Bind(*source);
    if (core::CodeOf(id.status()) == NEAP_NO_DEVICE && !core::IsForbidden(id.status())) {
      return NoDeviceFor(address);
    }
    CountShortage(id.status(), environment_.memory.stats());
    if (!id.ok()) return id.status();
    const absl::StatusOr<Device*> device = Use((*id)->verbs->device);
    if (!device.ok()) {
      // Another transport may take over, and nobody would learn why it is not RDMA. The core logs
      // what is forbidden.
      if (!core::IsForbidden(device.status()) && !std::exchange(warned_, true)) {
        environment_.logger.Warn(std::string(device.status().message()));
      }
      return device.status();
    }
    return Endpoint::Dial(**device, *std::move(id), address, dialler_id);
  }

  void Recycle() override {
    registry_.BeginPass();
    bool full = false;
    for (const OpenDevice& open : devices_) full |= open.device->TakeOverflow();
    const bool rest = full && ++full_passes_ % kFullPassesPerRest == 0;
    if (rest) std::rotate(devices_.begin(), devices_.begin() + 1, devices_.end());
    for (const OpenDevice& open : devices_) {
      open.device->set_resting(rest);
      open.device->Recycle();
    }
    // Its removal waits until every process has let go of it.
    std::erase_if(devices_, [](const OpenDevice& open) {
      return open.device->failed() && !open.device->has_links();
    });
  }

  core::Polled Progress() override {
    bool any = false;
    // NOLINTNEXTLINE(modernize-loop-convert): a handler may dial, and so open another device.
    for (size_t index = 0; index < devices_.size(); ++index)
      any |= devices_[index].device->Progress();
    hot_polls_ = any ? kHotPolls : core::Less(hot_polls_, 1);
    if (any) return core::Polled::kSomething;
    return hot_polls_ != 0 ? core::Polled::kNothing : core::Polled::kNoBusyLinks;
  }

  void CatchUp() override {
    // NOLINTNEXTLINE(modernize-loop-convert): as above.
    for (size_t index = 0; index < devices_.size(); ++index) devices_[index].device->CatchUp();
  }

  bool Arm() override {
    return std::all_of(devices_.begin(), devices_.end(),
                       [](const OpenDevice& open) { return open.device->Arm(); });
  }

  Time Maintain(Time now) override {
    Time next = registry_.Maintain(now);
    for (OpenDevice& open : devices_) {
      next = std::min(next, open.device->Maintain(now));
      const bool needed = open.device->has_endpoints() || !listeners_.empty();
      open.close_at = needed ? kNever : std::min(open.close_at, now + kIdleTime);
      if (open.close_at > now) next = std::min(next, open.close_at);
    }
    std::erase_if(devices_, [&](const OpenDevice& open) { return open.close_at <= now; });
    return next;
  }

 private:
  size_t posted_bytes(core::PoolKind pool) const override {
    if (pool != kVerbsPool) return 0;
    size_t posted = 0;
    for (const OpenDevice& open : devices_) posted += open.device->posted_bytes();
    return posted;
  }

  struct Listener {
    core::Address address;
    core::Acceptor* acceptor = nullptr;
    IdHandle id;  // Null while its device is away.
  };

  struct OpenDevice {
    std::unique_ptr<Device> device;
    Time close_at = kNever;
  };

  struct Refusal {
    absl::Status status;
    Time until;
  };

  absl::StatusOr<Device*> Use(ibv_device* wanted) {
    for (const OpenDevice& open : devices_) {
      if (!open.device->failed() && open.device->domain().context()->device == wanted) {
        return open.device.get();
      }
    }
    Refusal& refusal = refusals_[ibv_get_device_name(wanted)];
    if (environment_.Now() < refusal.until) return refusal.status;
    absl::StatusOr<std::unique_ptr<Device>> device = Device::Open(environment_, wanted);
    CountShortage(device.status(), environment_.memory.stats());
    // A device that cannot be opened may only be starting.
    if (core::CodeOf(device.status()) == NEAP_NO_DEVICE && !core::IsForbidden(device.status())) {
      refusal = {device.status(), environment_.Now() + kRefusalTime};
    }
    if (!device.ok()) return device.status();
    if (const char* hazard = ForkHazard();
        hazard != nullptr && !std::exchange(warned_of_fork_, true)) {
      environment_.logger.Warn(hazard);
    }
    return devices_.emplace_back(OpenDevice{*std::move(device)}).device.get();
  }

  // Unless the address is a wildcard, the id then has a device.
  absl::StatusOr<IdHandle> Bind(const core::Address& address) {
    // rdma_cm takes loopback for a wildcard: such a listener would answer the whole network.
    if (address.is_loopback()) return NoDeviceFor(address);
    rdma_cm_id* created = nullptr;
    if (rdma_create_id(channel_.get(), &created, nullptr, RDMA_PS_TCP) != 0) {
      return Failure("create an RDMA connection id", errno);
    }
    IdHandle id(created);
    if (int only = 1; address.is_v6()) {
      rdma_set_option(created, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &only, sizeof only);
    }
    if (rdma_bind_addr(created, const_cast<sockaddr*>(address.raw())) == 0) {
      if (created->verbs == nullptr && !address.is_wildcard()) return NoDeviceFor(address);
      return id;
    }
    if (errno != ENODEV && errno != EADDRNOTAVAIL) return ListenFailure(address, errno);
    // The kernel says the same of a port that a wildcard holds as of a foreign address.
    if (address.port() != 0 && Bind(address.WithPort(0)).ok()) {
      return ListenFailure(address, EADDRINUSE);
    }
    return UnlessShortage(NoDeviceFor(address));
  }

  static absl::Status ListenFailure(const core::Address& address, int error) {
    const std::string what = "use " + address.ToString() + " for RDMA";
    if (error == EADDRINUSE) {
      return core::Fail(NEAP_ADDRESS_IN_USE, "cannot " + what + ": the address is in use; stop " +
                                                 "what listens there, or choose another port");
    }
    if (error == EACCES) {
      return core::Fail(NEAP_SYSTEM_ERROR,
                        "cannot " + what + ": a port below 1024 needs CAP_NET_BIND_SERVICE");
    }
    return Failure(what, error);
  }

  absl::Status Start(Listener& listener) {
    absl::StatusOr<IdHandle> id = Bind(listener.address);
    if (!id.ok()) return id.status();
    // Now rather than at the first request, so that too little locked memory stops a server at
    // its start. A wildcard also serves devices that come later.
    const auto use = [&](ibv_device* device) { return Use(device).status(); };
    absl::Status status = (*id)->verbs != nullptr ? use((*id)->verbs->device) : ForEachDevice(use);
    if (!status.ok()) return status;
    if (rdma_listen(id->get(), kBacklog) != 0) return ListenFailure(listener.address, errno);
    listener.address = listener.address.WithPort(ntohs(rdma_get_src_port(id->get())));
    listener.id = *std::move(id);
    return absl::OkStatus();
  }

  // It has a timer of its own, because a node without peers does no upkeep.
  void RestartListenersSoon() {
    if (!restart_timer_.valid()) {
      Descriptor timer(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
      if (!timer.valid() || !environment_.loop.Add(timer.get(), EPOLLIN, restart_alarm_).ok()) {
        return environment_.logger.Warn("cannot listen for RDMA again: no descriptor is left");
      }
      restart_timer_ = std::move(timer);
    }
    const itimerspec setting{.it_value = {.tv_sec = 1}};
    timerfd_settime(restart_timer_.get(), 0, &setting, nullptr);
  }

  void RestartListeners() {
    const itimerspec stopped{};
    timerfd_settime(restart_timer_.get(), 0, &stopped, nullptr);
    for (Listener& listener : listeners_) {
      if (listener.id) continue;
      core::TryHeap([&] {
        if (!Start(listener).ok()) return;
        environment_.logger.Info("listening for RDMA on " + listener.address.ToString() + " again");
      });
      if (!listener.id) RestartListenersSoon();
    }
  }

  std::optional<CmEvent> NextEvent() {
    rdma_cm_event* raw = nullptr;
    if (rdma_get_cm_event(channel_.get(), &raw) != 0) return std::nullopt;
    CmEvent event{raw->event, raw->status, raw->id, raw->listen_id};
    const rdma_conn_param& peer = raw->param.conn;
    event.reads = {.served = peer.responder_resources, .issued = peer.initiator_depth};
    if (peer.private_data != nullptr) {
      std::memcpy(event.data.data(), peer.private_data,
                  std::min<size_t>(peer.private_data_len, event.data.size()));
    }
    rdma_ack_cm_event(raw);
    return event;
  }

  void OnEvents() {
    // A crowd waiting on an application that seldom polls gets a third of the thread's time.
    const Time start = environment_.Now();
    const Duration away = start - std::min(start, std::exchange(left_events_at_, kNever));
    const Time enough =
        start + std::max(environment_.options.command_time, std::min(away / 2, kLongestEventTime));
    while (const std::optional<CmEvent> event = NextEvent()) {
      OnEvent(*event);
      if (const Time now = environment_.Now(); now >= enough) {
        pollfd more{.fd = channel_->fd, .events = POLLIN};
        if (poll(&more, 1, 0) == 1) left_events_at_ = now;
        break;
      }
    }
    Progress();
  }

  void OnEvent(const CmEvent& event) {
    const bool request = event.type == RDMA_CM_EVENT_CONNECT_REQUEST;
    const rdma_cm_id* id = request ? event.listen_id : event.id;
    if (id->context != nullptr) return static_cast<Endpoint*>(id->context)->OnEvent(event);
    const auto listener = std::find_if(listeners_.begin(), listeners_.end(),
                                       [&](const Listener& one) { return one.id.get() == id; });
    NEAP_ASSERT(listener != listeners_.end());
    if (!request) return OnListenerEvent(event, *listener);
    IdHandle asking(event.id);
    core::Acceptor& acceptor = *listener->acceptor;
    if (!acceptor.sorts()) return OnRequest(std::move(asking), event, acceptor);
    acceptor.Sort(std::make_unique<Request>(std::move(asking), event));
  }

  void OnRequest(IdHandle id, const CmEvent& event, core::Acceptor& acceptor) {
    const std::string from = core::Address::From(rdma_get_peer_addr(event.id)).ToString();
    std::string problem = GreetingFault(event);
    if (!problem.empty()) {
      environment_.memory.stats().protocol_errors.Add();
      Reject(id.get(), problem);
    } else if (const absl::StatusOr<Device*> device = Use(id->verbs->device); !device.ok()) {
      problem = std::string(device.status().message());
      Reject(id.get(), problem);
    } else {
      problem = std::string(Endpoint::Accept(**device, std::move(id), event, acceptor).message());
    }
    if (problem.empty()) return;
    environment_.logger.Warn("refused an RDMA connection from " + from + ": " + problem);
  }

  void OnListenerEvent(const CmEvent& event, Listener& listener) {
    // After a bond has failed over, the id stays bound to the port that no longer has the address.
    const bool removed = event.type == RDMA_CM_EVENT_DEVICE_REMOVAL;
    if (!removed && event.type != RDMA_CM_EVENT_ADDR_CHANGE) return;
    for (const OpenDevice& open : devices_) {
      const ibv_context* context = listener.id->verbs;
      if (removed && context != nullptr &&
          open.device->domain().context()->device == context->device) {
        open.device->Fail("was removed");
      }
    }
    listener.id.reset();
    RestartListenersSoon();
  }

  Registry registry_;
  const Environment environment_;
  ChannelHandle channel_;
  std::vector<OpenDevice> devices_;
  size_t hot_polls_ = 0;
  std::vector<Listener> listeners_;
  Descriptor restart_timer_;
  Alarm<&VerbsTransport::OnEvents> event_alarm_{*this};
  Alarm<&VerbsTransport::RestartListeners> restart_alarm_{*this};
  std::map<std::string, Refusal> refusals_;  // By the device's name.
  Time left_events_at_ = kNever;             // When a pass last left connection events unread.
  uint32_t full_passes_ = 0;
  bool warned_ = false;
  bool warned_of_fork_ = false;
};

}  // namespace
}  // namespace verbs

absl::StatusOr<std::unique_ptr<core::Transport>> NewVerbsTransport(core::LinkMemory memory,
                                                                   EventLoop& loop,
                                                                   core::Logger& logger,
                                                                   const VerbsOptions& options) {
  if (absl::Status status = verbs::ForEachDevice(verbs::CheckType); !status.ok()) {
    return status;
  }
  verbs::ChannelHandle channel(rdma_create_event_channel());
  // librdmacm says ENODEV when its kernel module is missing.
  if (!channel)
    return UnlessShortage(verbs::OpenFailure("open rdma_cm", errno == ENODEV ? ENOENT : errno));
  auto transport =
      std::make_unique<verbs::VerbsTransport>(memory, loop, logger, options, std::move(channel));
  if (absl::Status status = transport->Watch(); !status.ok()) return status;
  return std::unique_ptr<core::Transport>(std::move(transport));
}

}  // namespace neap::transports
