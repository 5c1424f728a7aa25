#include "tools/bench/overload/shaped_path.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <future>
#include <vector>

namespace neap::bench {
namespace {

Clock::duration FromSeconds(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

// One direction of a path. Like a router, it drops what would wait too long in its queue.
class Direction {
 public:
  Direction(int from, int to, const ShapedPath::Shape& shape)
      : from_(from), to_(to), shape_(shape), buffer_(shape.mtu) {}

  // Returns when it is next needed, unless a packet comes first.
  Clock::time_point Carry() {
    constexpr auto kLongestQueue = std::chrono::milliseconds(200);
    constexpr int kReadsAtOnce = 64;
    const Clock::time_point now = Clock::now();
    for (int reads = 0; reads < kReadsAtOnce; ++reads) {
      const ssize_t size = read(from_, buffer_.data(), buffer_.size());
      if (size <= 0) break;
      if (free_at_ > now + kLongestQueue) continue;
      free_at_ = std::max(free_at_, now) +
                 FromSeconds(static_cast<double>(size) * 8 / shape_.bits_per_second);
      packets_.push_back({free_at_ + FromSeconds(shape_.round_trip_seconds / 2),
                          {buffer_.begin(), buffer_.begin() + size}});
    }
    for (; !packets_.empty() && packets_.front().due <= now; packets_.pop_front()) {
      const std::vector<char>& bytes = packets_.front().bytes;
      Check(write(to_, bytes.data(), bytes.size()), "pass a packet on");
    }
    return packets_.empty() ? now + std::chrono::seconds(1) : packets_.front().due;
  }

 private:
  struct Packet {
    Clock::time_point due;
    std::vector<char> bytes;
  };

  const int from_;
  const int to_;
  const ShapedPath::Shape shape_;
  std::vector<char> buffer_;
  std::deque<Packet> packets_;
  Clock::time_point free_at_;
};

[[noreturn]] void CarryBothWays(int one, int other, const ShapedPath::Shape& shape) {
  Direction there(one, other, shape);
  Direction back(other, one, shape);
  std::array<pollfd, 2> devices = {
      {{.fd = one, .events = POLLIN}, {.fd = other, .events = POLLIN}}};
  for (;;) {
    const Clock::time_point next = std::min(there.Carry(), back.Carry());
    const int64_t wait =
        std::max<int64_t>(std::chrono::nanoseconds(next - Clock::now()).count(), 0);
    const timespec timeout = {.tv_sec = wait / 1'000'000'000, .tv_nsec = wait % 1'000'000'000};
    ppoll(devices.data(), devices.size(), &timeout, nullptr);
  }
}

int Require(int result, const std::string& what) {
  if (result >= 0) return result;
  throw ShapedPath::Unavailable("it needs root and tun devices: cannot " + what + ": " +
                                std::strerror(errno));
}

}  // namespace

ShapedPath::Descriptor::~Descriptor() {
  if (fd >= 0) close(fd);
}

ShapedPath::ShapedPath(const Shape& shape) {
  // A namespace is entered by one thread, so the caller's stays where it is.
  for (const End end : {kReceiver, kSender}) {
    std::async(std::launch::async, [&] { MakeEnd(end, shape.mtu); }).get();
  }
  carrier_.emplace("the path", [&] { CarryBothWays(devices_[0].fd, devices_[1].fd, shape); });
}

void ShapedPath::Enter(End end) const {
  Check(setns(namespaces_[end].fd, CLONE_NEWNET), "enter a network namespace");
}

void ShapedPath::MakeEnd(End end, int mtu) {
  Require(unshare(CLONE_NEWNET), "make a network namespace");
  namespaces_[end].fd = Require(open("/proc/thread-self/ns/net", O_RDONLY), "open a namespace");
  devices_[end].fd = Require(open("/dev/net/tun", O_RDWR | O_NONBLOCK), "open /dev/net/tun");
  ifreq request{};
  request.ifr_flags = IFF_TUN | IFF_NO_PI;
  Require(ioctl(devices_[end].fd, TUNSETIFF, &request), "make a tun device");

  Descriptor control;
  control.fd = static_cast<int>(Check(socket(AF_INET, SOCK_DGRAM, 0), "open a socket"));
  const auto set = [&](unsigned long what) {
    Check(ioctl(control.fd, what, &request), "set up a tun device");
  };
  const auto set_address = [&](unsigned long what, const char* host) {
    const sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {inet_addr(host)}};
    std::memcpy(&request.ifr_addr, &address, sizeof address);
    set(what);
  };
  set_address(SIOCSIFADDR, kHosts[end]);
  set_address(SIOCSIFDSTADDR, kHosts[end == kReceiver ? kSender : kReceiver]);
  request.ifr_mtu = mtu;
  set(SIOCSIFMTU);
  request.ifr_qlen = 10000;  // Only the carrier's queue is to drop packets.
  set(SIOCSIFTXQLEN);
  request.ifr_flags = IFF_UP;
  set(SIOCSIFFLAGS);
}

}  // namespace neap::bench
