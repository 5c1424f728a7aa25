#ifndef NEAP_TOOLS_BENCH_OVERLOAD_BARE_TCP_H_
#define NEAP_TOOLS_BENCH_OVERLOAD_BARE_TCP_H_

#include <cstddef>

#include "tools/bench/overload/shaped_path.h"

namespace neap::bench {

// The bytes a second that so many plain sockets deliver over the path, in writes of `size`.
double BareTcpRate(const ShapedPath& path, size_t senders, size_t size, double warm_up_seconds,
                   double seconds);

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_OVERLOAD_BARE_TCP_H_
