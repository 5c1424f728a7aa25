// What the kernel says of private memory.
#ifndef NEAP_CORE_MEMORY_TEST_SUPPORT_H_
#define NEAP_CORE_MEMORY_TEST_SUPPORT_H_

#include <sys/mman.h>

#include <algorithm>
#include <vector>

#include "core/base/base.h"

namespace neap::core {

// Of whole pages. What is not mapped is not resident.
inline size_t ResidentBytes(std::byte* data, size_t size) {
  std::vector<unsigned char> present(size / SystemPageSize());
  return mincore(data, size, present.data()) == 0
             ? std::ranges::count(present, 1) * SystemPageSize()
             : 0;
}

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_TEST_SUPPORT_H_
