#ifndef NEAP_TOOLS_BENCH_RELAY_H_
#define NEAP_TOOLS_BENCH_RELAY_H_

#include <cstdint>

namespace neap::bench {

// Makes Neap's senders ignore flow control, by hiding pauses from them and raising their credit.
// Listens on loopback, prints its address, and for ever relays each client to that port on
// loopback.
[[noreturn]] void RelayWithoutFlowControl(uint16_t server_port);

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_RELAY_H_
