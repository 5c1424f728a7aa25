// The length and the rate of a TCP socket's path, as the kernel has timed them. Any thread may
// call.
#ifndef NEAP_TRANSPORTS_TCP_ROUND_TRIP_H_
#define NEAP_TRANSPORTS_TCP_ROUND_TRIP_H_

#include <chrono>
#include <cstddef>

namespace neap::transports {

// Unlike the mean, the least round trip leaves out the time spent in queues. It is over an hour
// if the kernel does not know it.
std::chrono::microseconds LeastRoundTrip(int socket);

// What the path takes in that time, by the congestion window. So a slow reader makes no difference.
size_t BytesSentIn(int socket, std::chrono::microseconds time);

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_TCP_ROUND_TRIP_H_
