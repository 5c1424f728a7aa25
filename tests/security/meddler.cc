#include "tests/security/meddler.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace neap::testing {
namespace {

sockaddr_in Loopback(uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

void Require(bool done) {
  if (!done) throw std::system_error(errno, std::generic_category(), "the test's relay");
}

int WithoutDelay(int socket) {
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return socket;
}

}  // namespace

Meddler::Meddler(const std::string& server)
    : server_port_(std::stoi(server.substr(server.rfind(':') + 1))),
      listener_(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) {
  sockaddr_in own = Loopback(0);
  auto* raw = reinterpret_cast<sockaddr*>(&own);
  socklen_t size = sizeof own;
  Require(bind(listener_, raw, size) == 0 && listen(listener_, SOMAXCONN) == 0 &&
          getsockname(listener_, raw, &size) == 0);
  address_ = "127.0.0.1:" + std::to_string(ntohs(own.sin_port));
}

Meddler::~Meddler() {
  CutAll();
  close(listener_);
}

int Meddler::DialServer() const {
  const int server = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const sockaddr_in address = Loopback(server_port_);
  Require(connect(server, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
  return WithoutDelay(server);
}

void Meddler::CutAll() {
  for (const Pair& pair : pairs_) {
    for (const int socket : pair.from) close(socket);
  }
  pairs_.clear();
}

void Meddler::Replay(const std::string& bytes) { pairs_.push_back({{-1, DialServer()}, {bytes}}); }

// False once the socket that it reads is closed.
bool Meddler::Forward(Pair& pair, Direction direction) {
  std::string& unsent = pair.unsent[direction];
  bool open = true;
  if (pair.from[direction] >= 0 && unsent.empty()) {
    unsent.resize(size_t{64} * 1024);
    const ssize_t size = recv(pair.from[direction], unsent.data(), unsent.size(), MSG_DONTWAIT);
    open = size > 0 || (size < 0 && errno == EAGAIN);
    unsent.resize(size > 0 ? size : 0);
    recorded[direction] += unsent;
    // A copy, since it may replace itself.
    if (const auto change = tamper[direction]; change && size > 0) change(unsent);
  }
  const ssize_t sent =
      send(pair.from[1 - direction], unsent.data(), unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent >= 0 || errno != EAGAIN) unsent.erase(0, sent >= 0 ? sent : unsent.size());
  return open;
}

void Meddler::Step() {
  if (const int client = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC); client >= 0)
    pairs_.push_back({{WithoutDelay(client), DialServer()}});
  for (auto pair = pairs_.begin(); pair != pairs_.end();) {
    if (Forward(*pair, kToListener) && Forward(*pair, kToDialler)) {
      ++pair;
      continue;
    }
    for (const int socket : pair->from) close(socket);
    pair = pairs_.erase(pair);
  }
}

}  // namespace neap::testing
