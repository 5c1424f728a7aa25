// Private memory from the system, within the budget. Owner thread only.
#ifndef NEAP_CORE_MEMORY_HOST_ARENA_H_
#define NEAP_CORE_MEMORY_HOST_ARENA_H_

#include <cstddef>
#include <cstdint>
#include <map>

#include "core/memory/budget.h"
#include "core/memory/pools.h"

namespace neap::core {

// mmap() and munmap(). Tests override them to make allocation fail.
class Mapper {
 public:
  virtual ~Mapper() = default;
  virtual std::byte* Map(size_t size, size_t alignment);  // Resident and zeroed, or null.
  virtual void Unmap(std::byte* data, size_t size);
};

// A device that reads or writes an arena's memory.
class Registrar {
 public:
  // After each mapping, which an error undoes. It may set the region's handle.
  virtual neap_status Register(Region& region) = 0;
  // Before each unmapping, which an error prevents.
  virtual neap_status Deregister(const Region& region) = 0;
  virtual bool FencePassed(uint64_t fence) = 0;

 protected:
  ~Registrar() = default;
};

class HostArena final : public Arena {
 public:
  // With an `account`, whole regions are charged to it. Without, users are charged for what they
  // take from the pool. All arguments must outlive the arena.
  HostArena(Budget& budget, Account* account, Mapper& mapper)
      : budget_(budget), account_(account), mapper_(mapper) {}

  // Not owned. Null means that no device has any of the memory, and so every fence has passed.
  void set_registrar(Registrar* registrar) { registrar_ = registrar; }

  neap_status Map(size_t size, size_t alignment, Region& region) override;
  neap_status Unmap(const Region& region) override;
  bool FencePassed(uint64_t fence) override;

  // The region that holds `data`, or null. Valid until that region is unmapped.
  const Region* Find(const void* data) const;

 private:
  void Forget(size_t size);

  Budget& budget_;
  Account* const account_;
  Mapper& mapper_;
  Registrar* registrar_ = nullptr;
  std::map<uint64_t, Region> regions_;  // By address.
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_HOST_ARENA_H_
