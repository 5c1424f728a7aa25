#include "tools/bench/overload/bare_tcp.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <vector>

#include "tools/bench/overload/party.h"
#include "tools/bench/overload/shared.h"
#include "tools/bench/overload/tally.h"

namespace neap::bench {
namespace {

// Any port is free in a new namespace.
sockaddr_in BareAddress() {
  return {.sin_family = AF_INET,
          .sin_port = htons(kOpenPort),
          .sin_addr = {inet_addr(ShapedPath::kHosts[ShapedPath::kReceiver])}};
}

int BareSocket() {
  return static_cast<int>(Check(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), "open a socket"));
}

[[noreturn]] void ReadBare(const ShapedPath& path, std::atomic<uint64_t>& bytes) {
  path.Enter(ShapedPath::kReceiver);
  const int listener = BareSocket();
  const sockaddr_in address = BareAddress();
  Check(bind(listener, reinterpret_cast<const sockaddr*>(&address), sizeof address), "bind");
  Check(listen(listener, SOMAXCONN), "listen");
  Say("ready");
  std::vector<pollfd> sockets = {{.fd = listener, .events = POLLIN}};
  std::vector<char> buffer(kMiB);
  for (;;) {
    Check(poll(sockets.data(), sockets.size(), -1), "poll");
    for (pollfd& socket : std::span(sockets).subspan(1)) {
      if (socket.revents == 0) continue;
      const ssize_t size = read(socket.fd, buffer.data(), buffer.size());
      if (size > 0) {
        bytes += size;
      } else {
        socket.fd = -1;
      }
    }
    if (sockets[0].revents != 0) sockets.push_back({.fd = Accept(listener), .events = POLLIN});
  }
}

[[noreturn]] void WriteBare(const ShapedPath& path, size_t senders, size_t size) {
  path.Enter(ShapedPath::kSender);
  const sockaddr_in address = BareAddress();
  std::vector<pollfd> sockets(senders);
  for (pollfd& socket : sockets) {
    socket = {.fd = BareSocket(), .events = POLLOUT};
    const int result =
        connect(socket.fd, reinterpret_cast<const sockaddr*>(&address), sizeof address);
    if (errno != EINPROGRESS) Check(result, "connect");
  }
  const std::vector<char> payload(size);
  for (;;) {
    Check(poll(sockets.data(), sockets.size(), -1), "poll");
    for (pollfd& socket : sockets) {
      if (socket.revents == 0) continue;
      // The others take up the share of a socket that fails.
      if (send(socket.fd, payload.data(), size, MSG_NOSIGNAL) < 0 && errno != EAGAIN)
        socket.fd = -1;
    }
  }
}

}  // namespace

double BareTcpRate(const ShapedPath& path, size_t senders, size_t size, double warm_up_seconds,
                   double seconds) {
  const Shared<std::atomic<uint64_t>> bytes;
  Process reader("the bare receiver", [&] { ReadBare(path, *bytes); });
  reader.Read("ready");
  const Process writer("the bare senders", [&] { WriteBare(path, senders, size); });
  Sleep(warm_up_seconds);
  const double rate = RateOver(seconds, [&] { return static_cast<double>(*bytes); });
  reader.CheckAlive();
  writer.CheckAlive();
  path.CheckAlive();
  return rate;
}

}  // namespace neap::bench
