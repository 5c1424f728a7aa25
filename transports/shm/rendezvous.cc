#include "transports/shm/rendezvous.h"

#include <ifaddrs.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "transports/users.h"

namespace neap::transports::shm {
namespace {

using core::Address;

Address Wildcard(const Address& like) {
  return Address::Parse(like.is_v6() ? "[::]:0" : "0.0.0.0:0")->WithPort(like.port());
}

Descriptor OpenSocket() {
  return Descriptor(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

absl::Status SocketError(int error) {
  return SandboxError("use a Unix socket", error, "AF_UNIX, with abstract names");
}

// `call` is bind() or connect().
bool AtName(decltype(connect) call, const Descriptor& socket, const Address& address) {
  const std::string text = "neap/" + address.ToString();
  sockaddr_un name{.sun_family = AF_UNIX};
  const size_t size = text.copy(name.sun_path + 1, sizeof name.sun_path - 1);
  return socket.valid() && call(socket.get(), reinterpret_cast<const sockaddr*>(&name),
                                offsetof(sockaddr_un, sun_path) + 1 + size) == 0;
}

// Whether bind() takes an address says nothing: a host may be set to take any.
absl::StatusOr<bool> IsLocal(const Address& address) {
  if (address.is_loopback()) return true;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) {
    const int error = errno;
    absl::Status status = SandboxError("list this machine's addresses", error, "AF_NETLINK");
    if (core::IsForbidden(status) || IsDescriptorShortage(error)) return status;
    return false;
  }
  const std::string wanted = address.WithPort(0).ToString();
  bool found = false;
  for (const ifaddrs* entry = list; entry != nullptr && !found; entry = entry->ifa_next) {
    found = entry->ifa_addr != nullptr && Address::From(entry->ifa_addr).ToString() == wanted;
  }
  freeifaddrs(list);
  return found;
}

absl::Status ListenError(const Address& address, int error) {
  if (IsDescriptorShortage(error)) return SystemError("listen on " + address.ToString(), error);
  const std::string what =
      "cannot listen on " + address.ToString() + " over shm: " + core::ErrnoText(error);
  if (error == EADDRINUSE) {
    return core::Fail(NEAP_ADDRESS_IN_USE,
                      what +
                          "; stop the program that has it, which may be a forked child of an "
                          "earlier node, or choose another `listen`");
  }
  return core::Fail(error == EADDRNOTAVAIL ? NEAP_NO_DEVICE : NEAP_SYSTEM_ERROR,
                    what + "; `listen` must name an address of this machine");
}

// The socket never listens, so this node's own TCP transport can still have the port.
absl::Status ClaimPort(Binding& binding) {
  const Address& address = binding.address;
  binding.port_claim = Descriptor(socket(address.raw()->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int fd = binding.port_claim.get();
  if (fd < 0) return IpSocketError(address.is_v6(), errno);
  const int on = 1;
  sockaddr_in6 storage{};
  auto* bound = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      bind(fd, address.raw(), address.raw_size()) != 0 || getsockname(fd, bound, &size) != 0) {
    return ListenError(address, errno);
  }
  binding.address = Address::From(bound);
  return absl::OkStatus();
}

struct Packet {
  explicit Packet(auto& content) : bytes{&content, sizeof content} {}

  bool Send(const Descriptor& socket, const Descriptor& memfd) {
    if (memfd.valid()) {
      const cmsghdr header{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
      const int fd = memfd.get();
      std::memcpy(control.data(), &header, sizeof header);
      std::memcpy(control.data() + CMSG_LEN(0), &fd, sizeof fd);
    } else {
      message.msg_controllen = 0;
    }
    return sendmsg(socket.get(), &message, MSG_NOSIGNAL) >= 0;
  }
  // As recvmsg().
  ssize_t Receive(const Descriptor& socket, Descriptor& memfd) {
    const ssize_t size = recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC);
    const cmsghdr* header = size < 0 ? nullptr : CMSG_FIRSTHDR(&message);
    if (header != nullptr && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
      int fd = -1;
      std::memcpy(&fd, control.data() + CMSG_LEN(0), sizeof fd);
      memfd = Descriptor(fd);
    }
    return size;
  }

  iovec bytes;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  // With room for just one descriptor, the kernel closes any others.
  msghdr message{.msg_iov = &bytes,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

Address Concrete(const Address& address) {
  if (!address.is_wildcard()) return address;
  return Address::Parse(address.is_v6() ? "[::1]:0" : "127.0.0.1:0")->WithPort(address.port());
}

absl::StatusOr<Binding> Bind(const Address& address) {
  const absl::StatusOr<bool> local = IsLocal(Concrete(address));
  if (!local.ok()) return local.status();
  if (!*local) return ListenError(address, EADDRNOTAVAIL);
  Binding binding{.socket = OpenSocket(), .port_claim = Descriptor(), .address = address};
  if (!binding.socket.valid()) return SocketError(errno);
  if (address.port() == 0) {
    if (absl::Status status = ClaimPort(binding); !status.ok()) return status;
  }
  // As with TCP, a wildcard and an address of its family exclude each other. Names cannot be
  // listed, so a new wildcard looks only for loopback.
  const Address rival =
      address.is_wildcard() ? Concrete(binding.address) : Wildcard(binding.address);
  const Descriptor probe = OpenSocket();
  if (!AtName(bind, probe, rival) || !AtName(bind, binding.socket, binding.address)) {
    return errno == EADDRINUSE ? ListenError(address, errno) : SocketError(errno);
  }
  return binding;
}

absl::StatusOr<Descriptor> Connect(const Address& address) {
  const Address target = Concrete(address);
  const absl::StatusOr<bool> local = IsLocal(target);
  if (!local.ok()) return local.status();
  if (!*local) return core::Fail(NEAP_NO_DEVICE, "the address is not of this machine");
  Descriptor socket = OpenSocket();
  if (!socket.valid()) return SocketError(errno);
  if (AtName(connect, socket, target) ||
      (errno == ECONNREFUSED && AtName(connect, socket, Wildcard(target)))) {
    return socket;
  }
  return core::Fail(NEAP_SYSTEM_ERROR, core::ErrnoText(errno));
}

absl::Status CheckUser(const Descriptor& socket, std::span<const uid_t> allowed) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    return core::Fail(NEAP_SYSTEM_ERROR, "cannot tell its user: " + core::ErrnoText(errno));
  }
  if (!NamesOneUser(peer.uid)) {
    return core::Fail(NEAP_INCOMPATIBLE,
                      absl::StrCat("it shows as user ", peer.uid, ", as does everyone whom this ",
                                   "user namespace does not map; to share memory with it, map it ",
                                   "to another id"));
  }
  if (peer.uid == geteuid() || peer.uid == 0 || std::ranges::count(allowed, peer.uid) != 0) {
    return absl::OkStatus();
  }
  return core::Fail(
      NEAP_INCOMPATIBLE,
      absl::StrCat("it runs as user ", peer.uid, " and this node as user ", geteuid(),
                   "; to share memory with it, add ", peer.uid, " to shm.allowed_users"));
}

pid_t ProcessOf(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer.pid : 0;
}

absl::Status SendSetup(const Descriptor& socket, const Setup& setup, const Descriptor& memfd,
                       uint64_t dialler_id) {
  NamedSetup named{setup, dialler_id};
  if (Packet(named).Send(socket, memfd)) return absl::OkStatus();
  return SandboxError("send the set-up", errno, "sendmsg() with descriptors");
}

// The memfd stays in the socket.
std::optional<uint64_t> PeekSetup(const Descriptor& socket) {
  NamedSetup named;
  const ssize_t size = recv(socket.get(), &named, sizeof named, MSG_PEEK);
  if (size < 0 && errno == EAGAIN) return std::nullopt;
  return size == sizeof named ? named.dialler_id : 0;
}

Arrival ReceiveSetup(const Descriptor& socket, Setup& setup, Descriptor& memfd) {
  Packet packet(setup);
  const ssize_t size = packet.Receive(socket, memfd);
  if (size < 0) return errno == EAGAIN || errno == EINTR ? Arrival::kNothing : Arrival::kClosed;
  if (size == 0) return Arrival::kClosed;
  if (static_cast<size_t>(size) < offsetof(Setup, ring_size) || setup.magic != kSetupMagic) {
    return Arrival::kMalformed;
  }
  if (setup.version != kLayoutVersion) return Arrival::kSetup;
  if ((packet.message.msg_flags & MSG_CTRUNC) != 0) {
    return memfd.valid() ? Arrival::kMalformed : Arrival::kNoDescriptors;
  }
  return size == sizeof setup ? Arrival::kSetup : Arrival::kMalformed;
}

bool SendOffer(const Descriptor& socket, BlockOffer offer, const Descriptor& memfd) {
  return Packet(offer).Send(socket, memfd);
}

Notice ReceiveNotice(const Descriptor& socket, BlockOffer& offer, Descriptor& memfd) {
  const ssize_t size = Packet(offer).Receive(socket, memfd);
  if (size <= 0) return size == 0 ? Notice::kClosed : Notice::kNothing;
  return size == sizeof offer && offer.magic == kBlockMagic ? Notice::kOffer : Notice::kBell;
}

}  // namespace neap::transports::shm
