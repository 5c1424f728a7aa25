// The length of a TCP socket's path, as the kernel has timed it. Any thread may call.
#ifndef NEAP_TRANSPORTS_TCP_ROUND_TRIP_H_
#define NEAP_TRANSPORTS_TCP_ROUND_TRIP_H_

#include <chrono>

namespace neap::transports {

// Unlike the mean, the least round trip leaves out the time spent in queues. It is over an hour
// if the kernel does not know it.
std::chrono::microseconds LeastRoundTrip(int socket);

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_TCP_ROUND_TRIP_H_
