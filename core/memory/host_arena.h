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
  virtual size_t most_pinned() const { return SIZE_MAX; }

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
  // This only notes the pages, and Flush() frees them. So a pool that gives up everything at once
  // does not make a poll long, and takes back for nothing what has not gone yet. Where the system's
  // pages are larger than the pools', regions stay whole.
  bool Discard(const Region& region, size_t offset, size_t size) override;
  bool Populate(const Region& region, size_t offset, size_t size) override;
  bool has_put_off() const override { return !put_off_.empty(); }
  // A pinned region has to wait, but with kNow its device is asked to let go if nothing else can.
  bool Flush(Urgency urgency) override;
  uint64_t Reserve(size_t size) override;
  neap_status MapAt(uint64_t address, size_t size, bool huge, Region& region) override;

  // Comes straight before a region is pinned, which would otherwise fill its holes past the budget.
  // Anything but a whole region of this arena is left alone.
  [[nodiscard]] bool MakeWhole(const Region& region);

  // The region that holds `data`, or null. Valid until that region is unmapped.
  const Region* Find(const void* data) const;

 private:
  enum class Page : uint8_t { kWanted, kUnwanted, kAbsent };
  struct Mapping {
    Region region;
    std::vector<Page> pages;
    size_t absent = 0;  // In bytes.
    bool huge = false;
    Hook<Mapping> hook{this};
  };

  template <typename Make>
  neap_status Add(size_t size, Region& region, Make make);
  Mapping* MappingOf(const Region& region, size_t offset, size_t size);
  void Unreserve();

  static std::span<Page> PagesOf(Mapping& mapping, size_t first, size_t end);
  template <typename Visit>
  static void ForEachRun(Mapping& mapping, std::span<Page> within, Page kind, Visit visit);
  size_t Empty(Mapping& mapping);
  bool Fill(Mapping& mapping, std::span<Page> within);
  void SetAbsent(Mapping& mapping, size_t bytes);

  bool TryCharge(size_t bytes);
  void Refund(size_t bytes);

  Budget& budget_;
  Account* const account_;
  Mapper& mapper_;
  const size_t page_size_ = SystemPageSize();
  size_t huge_page_size_ = 0;
  Registrar* registrar_ = nullptr;
  List<Mapping> put_off_;                // Those that may have unwanted pages.
  std::map<uint64_t, Mapping> regions_;  // By address.
  std::span<std::byte> reserved_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_HOST_ARENA_H_
