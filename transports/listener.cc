#include "transports/listener.h"

#include <fcntl.h>

#include <cerrno>

namespace neap::transports {
namespace {

// The limit keeps a burst of new connections from holding up the established ones.
constexpr int kAcceptsPerPass = 32;

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(Descriptor socket, EventLoop& loop,
                                                          core::Logger& logger,
                                                          core::LinkStats& stats,
                                                          OnAccept on_accept) {
  if (listen(socket.get(), SOMAXCONN) != 0) {
    if (errno != EADDRINUSE) return SandboxError("listen", errno, "listen()");
    return core::Fail(NEAP_ADDRESS_IN_USE, "cannot listen: " + core::ErrnoText(EADDRINUSE));
  }
  std::unique_ptr<Listener> listener(
      new Listener(std::move(socket), loop, logger, stats, std::move(on_accept)));
  absl::Status status = loop.Add(listener->socket_.get(), EPOLLIN, *listener);
  if (!status.ok()) return status;
  listener->KeepSpare();
  return listener;
}

// A child of fork() may have a copy of the socket, on which peers would wait in vain.
Listener::~Listener() {
  loop_.Remove(socket_.get(), *this);
  shutdown(socket_.get(), SHUT_RDWR);
  // That resets those in TCP's backlog, but not those in a Unix socket's.
  while (TurnAway() == 0) {
  }
}

void Listener::OnReady(uint32_t /*events*/) {
  KeepSpare();
  int error = 0;
  for (int count = 0; count < kAcceptsPerPass && (error == 0 || error == ECONNABORTED); ++count) {
    sockaddr_storage storage{};
    auto* from = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof storage;
    Descriptor socket(accept4(socket_.get(), from, &size, SOCK_NONBLOCK | SOCK_CLOEXEC));
    error = socket.valid() ? 0 : errno;
    if (socket.valid()) {
      on_accept_(std::move(socket), from);
    } else if (IsDescriptorShortage(error)) {
      // Told at once, a peer backs off and redials, or tries its next transport.
      error = TurnAway();
      KeepSpare();
      if (error == EAGAIN) break;
      stats_.descriptor_shortages.Add();
      logger_.Warn("cannot let a peer in: out of file descriptors; raise the limit (ulimit -n)");
    }
  }
  SetStuck(IsDescriptorShortage(error) || error == ENOMEM || error == ENOBUFS);
}

// Returns 0, or the errno.
int Listener::TurnAway() {
  spare_ = Descriptor();
  const Descriptor socket(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  return socket.valid() ? 0 : errno;
}

void Listener::KeepSpare() {
  if (!spare_.valid()) spare_ = Descriptor(fcntl(loop_.fd(), F_DUPFD_CLOEXEC, 0));
}

// A peer that can be neither let in nor turned away would keep the loop spinning. So then only a
// new arrival is reported, which at the latest is that peer's next dial.
void Listener::SetStuck(bool stuck) {
  if (stuck == std::exchange(stuck_, stuck)) return;
  loop_.Modify(socket_.get(), stuck ? EPOLLIN | EPOLLET : EPOLLIN, *this);
}

}  // namespace neap::transports
