// Private memory from the system, within the budget. Owner thread only.
#ifndef NEAP_CORE_MEMORY_HOST_ARENA_H_
#define NEAP_CORE_MEMORY_HOST_ARENA_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "core/base/list.h"
#include "core/memory/budget.h"
#include "core/memory/mapper.h"
#include "core/memory/pools.h"

namespace neap::core {

// A device that reads or writes an arena's memory.
class Registrar {
 public:
  // After each mapping, which an error undoes. It may set the region's handle.
  virtual neap_status Register(Region& region) = 0;
  // Before each unmapping, which an error prevents.
  virtual neap_status Deregister(const Region& region) = 0;
  virtual bool FencePassed(uint64_t fence) = 0;
  // Whether the device has the region's pages now, and so would not see new ones in their place.
  virtual bool Pins(const Region& /*region*/) const { return true; }

 protected:
  ~Registrar() = default;
};

class HostArena final : public Arena {
 public:
  // With an `account`, whole regions are charged to it. Without, users are charged for what they
  // take from the pool. All arguments must outlive the arena.
  HostArena(Budget& budget, Account* account, Mapper& mapper)
      : budget_(budget), account_(account), mapper_(mapper) {}
  HostArena(const HostArena&) = delete;
  HostArena& operator=(const HostArena&) = delete;
  ~HostArena() override { Unreserve(); }

  // Not owned. Null means that no device has any of the memory, and so every fence has passed.
  void set_registrar(Registrar* registrar) { registrar_ = registrar; }
  void set_huge_page_size(size_t size) { huge_page_size_ = size; }

  neap_status Map(size_t size, size_t alignment, Region& region) override;
  neap_status Unmap(const Region& region) override;
  bool FencePassed(uint64_t fence) override;
  // A pinned region keeps its pages, and their charge, until a Loosen() finds that it is no longer.
  bool Discard(const Region& region, size_t offset, size_t size) override;
  bool Populate(const Region& region, size_t offset, size_t size) override;
  uint64_t Reserve(size_t size) override;
  neap_status MapAt(uint64_t address, size_t size, bool huge, Region& region) override;

  // Comes before a region is pinned, which would otherwise fill its holes past the budget.
  [[nodiscard]] bool MakeWhole(const Region& region);
  // Carries out the discards that have waited for a device. With kNow, the device is asked to let
  // go.
  void Loosen(Urgency urgency);

  // The region that holds `data`, or null. Valid until that region is unmapped.
  const Region* Find(const void* data) const;

 private:
  struct Mapping {
    Region region;
    std::vector<bool> unwanted;  // For each of the system's pages: the pool has discarded it.
    size_t absent = 0;           // The bytes of those, unless they have had to stay.
    bool huge = false;
    Hook<Mapping> whole_hook{this};
  };
  // Of the system's pages in a mapping.
  struct Run {
    size_t first;
    size_t end;
  };

  template <typename Make>
  neap_status Add(size_t size, Region& region, Make make);
  Mapping* MappingOf(const Region& region, size_t offset, size_t size);
  void Unreserve();

  template <typename Visit>
  static void ForEachRun(Mapping& mapping, Run within, bool unwanted, Visit visit);
  void Empty(Mapping& mapping, Run run);
  bool Fill(Mapping& mapping, Run within);
  void SetAbsent(Mapping& mapping, size_t bytes);

  bool TryCharge(size_t bytes);
  void Refund(size_t bytes);

  Budget& budget_;
  Account* const account_;
  Mapper& mapper_;
  const size_t page_size_ = SystemPageSize();
  size_t huge_page_size_ = 0;
  Registrar* registrar_ = nullptr;
  List<Mapping> whole_;                  // Those whose unwanted pages have had to stay.
  std::map<uint64_t, Mapping> regions_;  // By address.
  std::span<std::byte> reserved_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_HOST_ARENA_H_
