#include "core/memory/mapper.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cerrno>

#include "core/base/base.h"

namespace neap::core {
namespace {

std::byte* MapAnywhere(size_t size, int rights) {
  void* data = mmap(nullptr, size, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return data == MAP_FAILED ? nullptr  // NOLINT(performance-no-int-to-ptr)
                            : static_cast<std::byte*>(data);
}

}  // namespace

// A plugin that knows nothing of Reserve() would have to pad with real memory, so this aligns.
std::byte* Mapper::Map(size_t size, size_t alignment) {
  size = RoundUp(size, SystemPageSize());
  const size_t spare = Less(alignment, SystemPageSize());
  std::byte* mapping = MapAnywhere(size + spare, PROT_READ | PROT_WRITE);
  if (mapping == nullptr) return nullptr;
  const auto start = reinterpret_cast<uintptr_t>(mapping);
  const size_t head = RoundUp(start, alignment) - start;
  std::byte* data = mapping + head;
  Unreserve(mapping, head);
  Unreserve(data + size, spare - head);

  // Otherwise the kernel could merge neighbours into huge pages, and hold more than was charged.
  madvise(data, size, MADV_NOHUGEPAGE);
  if (Mapper::Populate(data, size)) return data;
  munmap(data, size);
  return nullptr;
}

void Mapper::Unmap(std::byte* data, size_t size) {
  ASAN_UNPOISON_MEMORY_REGION(data, size);
  munmap(data, RoundUp(size, SystemPageSize()));
}

std::byte* Mapper::Reserve(size_t size) { return MapAnywhere(size, PROT_NONE); }

bool Mapper::MapAt(std::byte* data, size_t size, bool huge) {
  size = RoundUp(size, SystemPageSize());
  madvise(data, size, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  return mprotect(data, size, PROT_READ | PROT_WRITE) == 0 && Mapper::Populate(data, size);
}

void Mapper::Unreserve(std::byte* data, size_t size) {
  if (size != 0) munmap(data, size);
}

bool Mapper::Discard(std::byte* data, size_t size) {
  // The second is for an application that has locked all its memory, and needs Linux 5.18.
  return madvise(data, size, MADV_DONTNEED) == 0 || madvise(data, size, MADV_DONTNEED_LOCKED) == 0;
}

bool Mapper::Populate(std::byte* data, size_t size) {
  // One call is cheaper than a fault per page. Kernels before 5.14 lack it, and fault instead.
  return madvise(data, size, MADV_POPULATE_WRITE) == 0 || errno != ENOMEM;
}

// The kernel would fill the holes again to make a huge page whole. And it frees none of one that is
// partly discarded until memory is short, but splits it at once if a part is called cold.
void Mapper::Split(std::byte* data, size_t size, size_t huge_page_size) {
  madvise(data, size, MADV_NOHUGEPAGE);
  for (size_t offset = 0; offset < size; offset += huge_page_size)
    madvise(data + offset, SystemPageSize(), MADV_COLD);
}

}  // namespace neap::core
