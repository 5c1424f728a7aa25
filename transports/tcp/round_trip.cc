#include "transports/tcp/round_trip.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cstddef>
#include <cstdint>

namespace neap::transports {

std::chrono::microseconds LeastRoundTrip(int socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  const bool known = getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
                     size > offsetof(tcp_info, tcpi_min_rtt);
  return std::chrono::microseconds(known ? info.tcpi_min_rtt : UINT32_MAX);
}

}  // namespace neap::transports
