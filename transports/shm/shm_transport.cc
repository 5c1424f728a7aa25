#include "transports/shm/shm_transport.h"

#include "absl/strings/str_cat.h"
#include "transports/kinds.h"
#include "transports/listener.h"
#include "transports/shm/rendezvous.h"
#include "transports/shm/shm_link.h"
#include "transports/socket_newcomer.h"

namespace neap::transports {
namespace shm {
namespace {

using core::Address;
using core::Duration;
using core::Time;

// Half a batch, so that the transports that are served after this one always find room.
constexpr size_t kMessagesPerPass = 512;
// While the owner spins, a link that has been silent for this long leaves the poll set.
constexpr Duration kPollTime = 50 * core::kMillisecond;

class ShmTransport final : public core::Transport {
 public:
  ShmTransport(ShmOptions options, core::LinkMemory memory, EventLoop& loop, core::Logger& logger)
      : context_{memory, loop, logger, memory.stats().transports[kind()],
                 std::max<size_t>(options.ring_size / RingSizeStepHere(), 1) * RingSizeStepHere()},
        allowed_users_(std::move(options.allowed_users)) {
    NEAP_ASSERT(IsRingSize(context_.ring_size));
  }
  ~ShmTransport() override { FreeOrphans(); }

  absl::Status Open() { return context_.pool.Open(); }

  core::TransportKind kind() const override { return kShm; }
  const char* name() const override { return NameOf(kind()); }

  absl::StatusOr<Address> Listen(const Address& address, core::Acceptor& acceptor) override {
    absl::StatusOr<Binding> binding = Bind(address);
    if (!binding.ok()) return binding.status();
    // A peer has this host's address, and no port.
    const Address from = Concrete(address).WithPort(0);
    auto listener = Listener::Start(std::move(binding->socket), context_.loop, context_.logger,
                                    context_.memory.stats(),
                                    [this, &acceptor, from](Descriptor socket, const sockaddr*) {
                                      OnAccepted(std::move(socket), from, acceptor);
                                    });
    if (!listener.ok()) return listener.status();
    listening_.push_back({*std::move(listener), std::move(binding->port_claim)});
    return binding->address;
  }

  void StopListening() override { listening_.clear(); }

  void Adopt(std::unique_ptr<core::Newcomer> newcomer, core::Acceptor& acceptor) override {
    OnAccepted(SocketNewcomer::TakeSocket(*newcomer), newcomer->origin().address, acceptor);
  }

  absl::StatusOr<std::unique_ptr<core::Link>> Dial(const Address& address,
                                                   uint64_t dialler_id) override {
    absl::StatusOr<Descriptor> socket = Connect(address);
    auto link =
        socket.ok() ? NewLink(*std::move(socket), kDialler, address, dialler_id) : socket.status();
    CountShortage(link.status(), context_.memory.stats());
    return link;
  }

  [[gnu::hot]] void Recycle() override {
    while (ShmLink* link = context_.holding.PopFront()) link->Recycle();
    if (!context_.orphans.empty()) [[unlikely]]
      FreeOrphans();
    context_.quota = kMessagesPerPass;
    context_.pool.BeginPass();
  }

  [[gnu::hot]] core::Polled Progress() override {
    ShmLink* link = context_.polled.only();
    if (link == nullptr) return PollInTurn();
    if (link->IsIdle()) return core::Polled::kNothing;
    link->Poll();
    return core::Polled::kSomething;
  }

  void CatchUp() override {
    core::List<ShmLink>& polled = context_.polled;
    // Those that get no turn keep their places, ahead of those that do.
    core::List<ShmLink> served;
    polled.PushBack(mark_);
    while (ShmLink* link = polled.PopFront()) {
      polled.PushBack(link->poll_hook);
      if (!link->CatchUp() || !link->poll_hook.linked()) continue;
      link->poll_hook.Unlink();
      served.PushBack(link->poll_hook);
    }
    while (ShmLink* link = served.PopFront()) polled.PushBack(link->poll_hook);
  }

  bool Arm() override {
    // A peer may be waiting for the space that the batch holds.
    if (!context_.holding.empty()) return false;
    for (ShmLink& link : context_.polled) {
      if (!link.Park()) return false;
    }
    return true;
  }

  Time Maintain(Time now) override {
    if (now >= next_sweep_) {
      for (ShmLink& link : context_.polled) {
        if (!link.TakeActivity()) link.Park();
      }
      next_sweep_ = now + kPollTime;
    }
    return context_.polled.empty() ? core::kNever : next_sweep_;
  }

 private:
  struct Listening {
    std::unique_ptr<Listener> listener;
    Descriptor port_claim;
  };

  void OnAccepted(Descriptor socket, const Address& from, core::Acceptor& acceptor) {
    if (acceptor.sorts()) {
      const core::Origin origin{kShm, from, ProcessOf(socket)};
      return acceptor.Sort(std::make_unique<SocketNewcomer>(std::move(socket), origin, PeekSetup));
    }
    auto link = NewLink(std::move(socket), kAcceptor, from, /*dialler_id=*/0);
    if (link.ok()) acceptor.Accept(*std::move(link), from);
  }

  absl::StatusOr<std::unique_ptr<core::Link>> NewLink(Descriptor socket, Side side,
                                                      const Address& peer, uint64_t dialler_id) {
    if (absl::Status status = CheckUser(socket, allowed_users_); !status.ok()) {
      context_.logger.Warn(
          absl::StrCat("not sharing memory with ", peer.ToString(), ": ", status.message()));
      return status;
    }
    auto link = context_.memory.New<ShmLink>(context_, std::move(socket), side);
    if (!link) {
      context_.memory.stats().links_dropped_for_memory.Add();
      return core::Fail(NEAP_NO_MEMORY, "no memory for a link; raise memory.budget");
    }
    if (absl::Status status = link->Start(dialler_id); !status.ok()) return status;
    return link;
  }

  // A handler may close any link, so the list is rotated up to a mark rather than walked. The first
  // link that finds the pass full is the first of the next.
  [[gnu::noinline]] core::Polled PollInTurn() {
    core::List<ShmLink>& polled = context_.polled;
    if (polled.empty()) return core::Polled::kNoBusyLinks;
    auto first = polled.begin();
    while (first != polled.end() && (*first).IsIdle()) ++first;
    if (first == polled.end()) return core::Polled::kNothing;
    polled.PushBack(mark_);
    while (ShmLink* link = polled.PopFront()) {
      polled.PushBack(link->poll_hook);
      if (link->Poll()) continue;
      link->poll_hook.Unlink();
      polled.PushFront(link->poll_hook);
      mark_.Unlink();
      break;
    }
    return core::Polled::kSomething;
  }

  [[gnu::noinline]] void FreeOrphans() {
    while (Duplex* duplex = context_.orphans.PopFront()) delete duplex;
  }

  ShmContext context_;
  const std::vector<uid_t> allowed_users_;
  std::vector<Listening> listening_;
  core::Hook<ShmLink> mark_{nullptr};
  Time next_sweep_;
};

}  // namespace
}  // namespace shm

absl::Status CheckShmDial(const ShmOptions& options) {
  return shm::NewMemfd("neap-link", shm::FileSize(options.ring_size)).status();
}

absl::StatusOr<std::unique_ptr<core::Transport>> NewShmTransport(ShmOptions options,
                                                                 core::LinkMemory memory,
                                                                 EventLoop& loop,
                                                                 core::Logger& logger) {
  if (core::SystemPageSize() > shm::kMaxPageSize) {
    return core::Fail(NEAP_NO_DEVICE, "this machine's pages are larger than 64 KiB; use tcp");
  }
  auto transport = std::make_unique<shm::ShmTransport>(std::move(options), memory, loop, logger);
  if (absl::Status status = transport->Open(); !status.ok()) return status;
  return transport;
}

}  // namespace neap::transports
