#include "transports/tcp/local_user.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cstring>

#include "transports/descriptor.h"

namespace neap::transports {
namespace {

// Returns the family, or AF_UNSPEC.
uint8_t ReadEnd(decltype(getsockname)* get, int socket, __be32* host, __be16& port) {
  union {
    sockaddr_in6 v6;
    sockaddr_in v4;
  } address{};
  socklen_t size = sizeof address;
  if (get(socket, reinterpret_cast<sockaddr*>(&address), &size) != 0) return AF_UNSPEC;
  port = address.v4.sin_port;
  if (address.v4.sin_family == AF_INET6) {
    std::memcpy(host, &address.v6.sin6_addr, sizeof address.v6.sin6_addr);
  } else {
    *host = address.v4.sin_addr.s_addr;
  }
  return address.v4.sin_family;
}

}  // namespace

std::optional<uid_t> LocalUserAt(int socket) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST},
            {.sdiag_protocol = IPPROTO_TCP,
             .id = {.idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
  // As the other end sees it.
  inet_diag_sockid& id = request.body.id;
  request.body.sdiag_family = ReadEnd(getpeername, socket, id.idiag_src, id.idiag_sport);
  if (ReadEnd(getsockname, socket, id.idiag_dst, id.idiag_dport) != request.body.sdiag_family) {
    return std::nullopt;
  }

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  const Descriptor kernel(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  // Without a match the kernel offers a listener on that port, which may be anyone's.
  const bool found = send(kernel.get(), &request, sizeof request, 0) == sizeof request &&
                     recv(kernel.get(), &reply, sizeof reply, MSG_DONTWAIT) == sizeof reply &&
                     reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
                     reply.body.idiag_state == TCP_ESTABLISHED;
  return found ? std::optional<uid_t>(reply.body.idiag_uid) : std::nullopt;
}

}  // namespace neap::transports
