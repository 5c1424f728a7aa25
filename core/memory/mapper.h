// The system's calls for private memory. Tests override them, to count it and to refuse it.
// Sizes are rounded up to the system's pages. Any thread.
#ifndef NEAP_CORE_MEMORY_MAPPER_H_
#define NEAP_CORE_MEMORY_MAPPER_H_

#include <cstddef>

namespace neap::core {

class Mapper {
 public:
  virtual ~Mapper() = default;

  virtual std::byte* Map(size_t size, size_t alignment);  // Resident and zeroed, or null.
  virtual void Unmap(std::byte* data, size_t size);

  // Address space alone, or null. MapAt() makes a part of it as Map() would, or leaves it reserved.
  virtual std::byte* Reserve(size_t size);
  virtual bool MapAt(std::byte* data, size_t size, bool huge);
  static void Unreserve(std::byte* data, size_t size);

  // For whole pages of a mapping. False if the system refuses.
  virtual bool Discard(std::byte* data, size_t size);
  virtual bool Populate(std::byte* data, size_t size);
  // For a mapping on huge pages, before any part of it is discarded.
  static void Split(std::byte* data, size_t size, size_t huge_page_size);
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_MAPPER_H_
