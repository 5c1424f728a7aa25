// A TCP proxy on loopback that cuts each link after a random number of bytes.
//
// From SIGUSR1 to SIGUSR2 it swallows all traffic, as a path that drops packets does: nothing moves
// and nobody is told, and afterwards the links that are left carry on.
//
// It prints "listening on HOST:PORT" once ready, "swallowing" and "forwarding" at each change, and
// "cuts: N" when SIGTERM or SIGINT ends it.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <cstdint>
#include <iostream>
#include <list>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

namespace {

int Check(int result, const std::string& what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), "cannot " + what);
  return result;
}

sockaddr_in ParseLoopback(const std::string& option, const std::string& text) {
  const size_t colon = text.find(':');
  const char* end = text.data() + text.size();
  sockaddr_in address{.sin_family = AF_INET};
  uint16_t port = 0;
  if (colon == std::string::npos ||
      inet_pton(AF_INET, text.substr(0, colon).c_str(), &address.sin_addr) != 1 ||
      ntohl(address.sin_addr.s_addr) >> IN_CLASSA_NSHIFT != IN_LOOPBACKNET ||
      std::from_chars(&text[colon + 1], end, port) != std::from_chars_result{end, std::errc()}) {
    throw CLI::ValidationError(option, text + " is not a loopback address such as 127.0.0.1:18700");
  }
  address.sin_port = htons(port);
  return address;
}

// One client's socket, and the socket to the server that stands in for it.
class Link {
 public:
  Link(int client, int server, uint64_t allowance)
      : sides_{{{.fd = client}, {.fd = server}}}, allowance_(allowance) {
    const int on = 1;
    for (const Side& side : sides_) setsockopt(side.fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  }
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() {
    for (const Side& side : sides_) close(side.fd);
  }

  bool spent() const { return allowance_ == 0; }
  uint64_t allowance() const { return allowance_; }

  void Watch(std::vector<pollfd>& waits) const {
    for (size_t i = 0; i < 2; ++i) {
      if (!sides_[i].unsent.empty()) {
        waits.push_back({.fd = sides_[1 - i].fd, .events = POLLOUT});
      } else if (!sides_[i].ended) {
        waits.push_back({.fd = sides_[i].fd, .events = POLLIN});
      }
    }
  }

  // Moves what can move without waiting. False once the link is over.
  bool Pump() {
    return Forward(sides_[0], sides_[1].fd) && Forward(sides_[1], sides_[0].fd) &&
           !(sides_[0].ended && sides_[1].ended);
  }

 private:
  struct Side {
    int fd;
    bool ended = false;
    std::span<char> unsent;  // Read from `fd` into `buffer`.
    std::array<char, 64 * 1024> buffer;
  };

  bool Forward(Side& from, int to) {
    if (from.ended) return true;
    if (from.unsent.empty()) {
      const ssize_t size = recv(from.fd, from.buffer.data(), from.buffer.size(), MSG_DONTWAIT);
      if (size < 0) return errno == EAGAIN;
      from.ended = size == 0;
      if (from.ended) return shutdown(to, SHUT_WR) == 0;
      from.unsent = std::span(from.buffer).first(size);
    }
    const ssize_t sent =
        send(to, from.unsent.data(), std::min<uint64_t>(from.unsent.size(), allowance_),
             MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN;
    from.unsent = from.unsent.subspan(sent);
    allowance_ -= sent;
    return !spent();
  }

  std::array<Side, 2> sides_;
  uint64_t allowance_;  // Bytes left before the cut, for both directions together.
};

struct Options {
  sockaddr_in listen;
  sockaddr_in target;
  uint64_t min_bytes = 1;
  uint64_t max_bytes = 1 << 20;
  uint64_t seed = 1;
  bool cuts = true;
  uint64_t swallow_after = UINT64_MAX;
};

// Whether traffic passes.
class Gate {
 public:
  explicit Gate(uint64_t quota) : quota_(quota) {}

  bool open() const { return open_; }
  void Set(bool open) {
    if (std::exchange(open_, open) == open) return;
    passed_ = 0;
    std::cout << (open ? "forwarding" : "swallowing") << std::endl;
  }
  void Count(uint64_t bytes) {
    passed_ += bytes;
    if (passed_ >= quota_) Set(false);
  }

 private:
  const uint64_t quota_;
  uint64_t passed_ = 0;
  bool open_ = true;
};

int Listen(sockaddr_in address) {
  const int fd = Check(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), "open a socket");
  const int on = 1;
  setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  Check(bind(fd, generic, size), "bind the listening address");
  Check(listen(fd, SOMAXCONN), "listen");
  Check(getsockname(fd, generic, &size), "read the listening address");
  std::cout << "listening on " << inet_ntoa(address.sin_addr) << ':' << ntohs(address.sin_port)
            << std::endl;
  return fd;
}

// Returns the number of cuts.
uint64_t Run(const Options& options) {
  sigset_t watched;
  sigemptyset(&watched);
  for (const int number : {SIGTERM, SIGINT, SIGUSR1, SIGUSR2}) sigaddset(&watched, number);
  sigprocmask(SIG_BLOCK, &watched, nullptr);
  const int signals = Check(signalfd(-1, &watched, 0), "watch for signals");
  const int listener = Listen(options.listen);

  std::mt19937_64 random(options.seed);
  std::uniform_int_distribution<uint64_t> allowance(options.min_bytes, options.max_bytes);
  std::list<Link> links;
  Gate gate(options.swallow_after);
  uint64_t cuts = 0;
  for (;;) {
    std::vector<pollfd> waits = {{.fd = signals, .events = POLLIN},
                                 {.fd = listener, .events = POLLIN}};
    for (const Link& link : links) link.Watch(waits);
    Check(poll(waits.data(), gate.open() ? waits.size() : 1, -1), "poll");
    if (waits[0].revents != 0) {
      signalfd_siginfo signal{};
      Check(static_cast<int>(read(signals, &signal, sizeof signal)), "read a signal");
      if (signal.ssi_signo != SIGUSR1 && signal.ssi_signo != SIGUSR2) return cuts;
      gate.Set(signal.ssi_signo == SIGUSR2);
      continue;
    }
    if (waits[1].revents != 0) {
      const int client = Check(accept(listener, nullptr, nullptr), "accept");
      const int server = Check(socket(AF_INET, SOCK_STREAM, 0), "open a socket");
      links.emplace_back(client, server, options.cuts ? allowance(random) : UINT64_MAX);
      const auto* target = reinterpret_cast<const sockaddr*>(&options.target);
      if (connect(server, target, sizeof options.target) != 0) links.pop_back();
    }
    links.remove_if([&](Link& link) {
      if (!gate.open()) return false;
      const uint64_t before = link.allowance();
      const bool alive = link.Pump();
      gate.Count(before - link.allowance());
      if (link.spent()) ++cuts;
      return !alive;
    });
  }
}

}  // namespace

int main(int argc, char** argv) {
  Options options{};
  std::string listen = "127.0.0.1:0";
  std::string target;
  CLI::App app("A TCP proxy on loopback that cuts each link after a random number of bytes.");
  app.option_defaults()->always_capture_default();
  app.add_option("target", target, "The server, as 127.0.0.1:PORT")->required();
  app.add_option("--listen", listen, "Where to accept clients; port 0 picks a free one");
  app.add_option("--min-bytes", options.min_bytes, "The least that a link carries, both ways added")
      ->check(CLI::PositiveNumber);
  app.add_option("--max-bytes", options.max_bytes, "The most")->check(CLI::PositiveNumber);
  app.add_option("--seed", options.seed, "Decides the series of cuts");
  app.add_flag("!--no-cuts", options.cuts, "Let links last");
  app.add_option("--swallow-after", options.swallow_after,
                 "Act as on SIGUSR1 whenever this many more bytes have passed")
      ->check(CLI::PositiveNumber)
      ->default_str("");
  app.footer("SIGUSR1 makes it swallow all traffic silently, and SIGUSR2 ends that.");
  try {
    app.parse(argc, argv);
    options.listen = ParseLoopback("--listen", listen);
    options.target = ParseLoopback("target", target);
    if (options.min_bytes > options.max_bytes) {
      throw CLI::ValidationError("--min-bytes", "must not be above --max-bytes");
    }
    const uint64_t cuts = Run(options);
    std::cout << "cuts: " << cuts << '\n';
  } catch (const CLI::Error& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::system_error& error) {
    std::cerr << "proxy: " << error.what() << '\n';
    return 1;
  }
}
