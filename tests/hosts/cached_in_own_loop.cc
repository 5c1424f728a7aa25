// A node with memory in its cache, whose application sleeps on its descriptor until that is gone.
#include <poll.h>

#include <iostream>
#include <vector>

#include "neap.hpp"

int main() {
  constexpr size_t kMiB = size_t{1} << 20;
  neap::Node node =
      neap::Node::Open(neap::Profile::Load({}, {"transports=tcp", "allocators.chunks.shrink=false",
                                                "memory.budget=50%"})
                           .value())
          .value();
  {
    std::vector<neap::Buffer> buffers;
    while (buffers.size() < 16) buffers.push_back(node.Allocate(kMiB).value());
  }
  node.Poll({});
  std::cout << "cached" << std::endl;
  for (pollfd entry{node.fd(), POLLIN, 0}; node.stats().memory_bytes >= kMiB; node.Poll({})) {
    if (poll(&entry, 1, 120'000) != 1) return 1;
  }
  std::cout << "given back" << std::endl;
}
