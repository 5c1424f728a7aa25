#include "transports/tcp/tcp_transport.h"

#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <utility>
#include <vector>

#include "core/wire/hello.h"
#include "transports/kinds.h"
#include "transports/listener.h"
#include "transports/socket_newcomer.h"
#include "transports/tcp/tcp_link.h"

namespace neap::transports {
namespace {

using core::Address;

// A link that was read this many times in a row is read without asking epoll first.
constexpr uint32_t kHotStreak = 4;
// That ends once it has been silent for this long.
constexpr core::Duration kHotTime = 50 * core::kMillisecond;

void Enable(const Descriptor& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.get(), level, option, &on, sizeof on);
}

absl::StatusOr<Descriptor> OpenSocket(const Address& address) {
  if (address.lacks_scope()) {
    return core::Fail(NEAP_SYSTEM_ERROR, address.ToString() +
                                             " is link-local; name its interface, as in "
                                             "[fe80::1%eth0]:18700");
  }
  Descriptor opened(
      socket(address.raw()->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!opened.valid()) return IpSocketError(address.is_v6(), errno);
  // A server can take a port from sockets that do not listen only if all have this: its own old
  // links, and any dial to which the kernel has given that port while the server was away.
  Enable(opened, SOL_SOCKET, SO_REUSEADDR);
  return opened;
}

absl::Status ListenError(const Address& address, int error) {
  const std::string what = "cannot listen on " + address.ToString() + ": " + core::ErrnoText(error);
  if (error == EADDRINUSE) {
    return core::Fail(NEAP_ADDRESS_IN_USE,
                      what + "; stop the program that has it, or choose another `listen`");
  }
  if (error == EPERM || (error == EACCES && (address.port() == 0 || address.port() >= 1024))) {
    return SandboxError("listen on " + address.ToString(), error, "binding that TCP port");
  }
  if (error == EADDRNOTAVAIL && address.is_v6() && address.is_loopback()) {
    return core::Forbidden(what + "; IPv6 is turned off, so see net.ipv6.conf.lo.disable_ipv6");
  }
  return core::Fail(NEAP_SYSTEM_ERROR, what +
                                           "; `listen` must name an address of this machine, "
                                           "and a port that this user may open");
}

// Whatever is wrong with the stream is left for a node to find and to report.
std::optional<uint64_t> PeekHello(const Descriptor& socket) {
  std::array<char, core::kFrameHeaderSize + core::kMaxHelloSize> bytes{};
  const ssize_t size = recv(socket.get(), bytes.data(), bytes.size(), MSG_PEEK);
  if (size == 0 || (size < 0 && errno != EAGAIN)) return 0;
  if (size < static_cast<ssize_t>(core::kFrameHeaderSize)) return std::nullopt;
  core::FrameHeader header;
  std::memcpy(&header, bytes.data(), sizeof header);
  if (!core::HandshakeFrame::Matches(header) || header.length > core::kMaxHelloSize) return 0;
  if (size - sizeof header < header.length) return std::nullopt;
  const auto hello = core::DecodeHello({&bytes[sizeof header], header.length});
  return hello ? hello->dialler_id : 0;
}

class TcpTransport final : public core::Transport {
 public:
  TcpTransport(core::LinkMemory memory, EventLoop& loop, core::Logger& logger,
               std::unique_ptr<ReceiveWindow> window)
      : context_(memory, loop, std::move(window)), logger_(logger) {}
  ~TcpTransport() override { FreeSpent(); }

  core::TransportKind kind() const override { return kTcp; }
  const char* name() const override { return NameOf(kind()); }

  absl::StatusOr<Address> Listen(const Address& address, core::Acceptor& acceptor) override {
    absl::StatusOr<Descriptor> opened = OpenSocket(address);
    if (!opened.ok()) return opened.status();
    Descriptor socket = *std::move(opened);
    if (address.is_v6()) Enable(socket, IPPROTO_IPV6, IPV6_V6ONLY);
    sockaddr_in6 storage{};
    auto* bound = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof storage;
    if (bind(socket.get(), address.raw(), address.raw_size()) != 0 ||
        getsockname(socket.get(), bound, &size) != 0) {
      return ListenError(address, errno);
    }
    auto listener =
        Listener::Start(std::move(socket), context_.loop, logger_, context_.memory.stats(),
                        [this, &acceptor](Descriptor accepted, const sockaddr* from) {
                          OnAccepted(std::move(accepted), Address::From(from), acceptor);
                        });
    if (!listener.ok()) return listener.status();
    listeners_.push_back(*std::move(listener));
    return Address::From(bound);
  }

  void StopListening() override { listeners_.clear(); }

  void Adopt(std::unique_ptr<core::Newcomer> newcomer, core::Acceptor& acceptor) override {
    OnAccepted(SocketNewcomer::TakeSocket(*newcomer), newcomer->origin().address, acceptor);
  }

  // The hello is the first thing in the stream, and has the id.
  absl::StatusOr<std::unique_ptr<core::Link>> Dial(const Address& address,
                                                   uint64_t /*dialler_id*/) override {
    absl::StatusOr<Descriptor> socket = OpenSocket(address);
    CountShortage(socket.status(), context_.memory.stats());
    if (!socket.ok()) return socket.status();
    if (connect(socket->get(), address.raw(), address.raw_size()) != 0 && errno != EINPROGRESS) {
      return core::Fail(NEAP_SYSTEM_ERROR, core::ErrnoText(errno));
    }
    return NewLink(*std::move(socket), /*connecting=*/true);
  }

  void Recycle() override {
    FreeSpent();
    if (context_.unfinished != nullptr) return;
    context_.window->Rewind();
    context_.spill_in_use = false;
  }

  core::Polled Progress() override {
    const bool hot =
        context_.latest != nullptr && context_.streak >= kHotStreak && context_.loop.spinning();
    const uint64_t reads = context_.stats.reads.get();
    TcpLink* unfinished = context_.unfinished;
    if (unfinished != nullptr) {
      unfinished->Decode();
    } else if (hot) {
      context_.latest->Read();
    }
    if (!hot || context_.latest == nullptr) return core::Polled::kNoBusyLinks;
    return unfinished != nullptr || context_.stats.reads.get() != reads ? core::Polled::kSomething
                                                                        : core::Polled::kNothing;
  }

  void CatchUp() override { TcpLink::CatchUp(context_); }

  bool Arm() override { return context_.unfinished == nullptr; }

  core::Time Maintain(core::Time now) override {
    if (context_.unfinished != nullptr) return now + core::kMillisecond;
    const core::Time next = context_.window->Maintain(now);
    if (context_.streak < kHotStreak || !context_.loop.spinning()) return next;
    if (now >= next_sweep_) {
      const uint64_t reads = context_.stats.reads.get();
      if (std::exchange(reads_at_sweep_, reads) == reads) context_.streak = 0;
      next_sweep_ = now + kHotTime;
    }
    return std::min(next, next_sweep_);
  }

 private:
  void OnAccepted(Descriptor socket, const Address& from, core::Acceptor& acceptor) {
    if (acceptor.sorts()) {
      return acceptor.Sort(
          std::make_unique<SocketNewcomer>(std::move(socket), core::Origin{kTcp, from}, PeekHello));
    }
    auto link = NewLink(std::move(socket), /*connecting=*/false);
    if (link.ok()) acceptor.Accept(*std::move(link), from);
  }

  absl::StatusOr<std::unique_ptr<core::Link>> NewLink(Descriptor socket, bool connecting) {
    Enable(socket, IPPROTO_TCP, TCP_NODELAY);  // Batching is done above, where it costs no delay.
    std::unique_ptr<TcpLink> link =
        context_.memory.New<TcpLink>(context_, std::move(socket), connecting);
    if (!link) {
      context_.memory.stats().links_dropped_for_memory.Add();
      return core::Fail(NEAP_NO_MEMORY, "no memory for a link; raise memory.budget");
    }
    if (absl::Status status = link->Start(); !status.ok()) return status;
    return link;
  }

  void FreeSpent() { context_.buffers.spent.Clear(); }

  TcpContext context_;
  core::Logger& logger_;
  std::vector<std::unique_ptr<Listener>> listeners_;
  core::Time next_sweep_;
  uint64_t reads_at_sweep_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<core::Transport>> NewTcpTransport(core::LinkMemory memory,
                                                                 EventLoop& loop,
                                                                 core::Logger& logger) {
  absl::StatusOr<std::unique_ptr<ReceiveWindow>> window = ReceiveWindow::Create(memory);
  if (!window.ok()) return window.status();
  return std::make_unique<TcpTransport>(memory, loop, logger, *std::move(window));
}

}  // namespace neap::transports
