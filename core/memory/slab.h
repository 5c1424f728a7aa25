// Small objects in pages from a pool, so that they too are charged and go back to the system.
//
// Threading: one thread at a time. A slab must outlive its objects.
#ifndef NEAP_CORE_MEMORY_SLAB_H_
#define NEAP_CORE_MEMORY_SLAB_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/base/base.h"
#include "core/base/list.h"

namespace neap::core {

class PageSource {
 public:
  virtual std::byte* TakePage() = 0;  // Null if there is none.
  virtual void GivePage(std::byte* page) = 0;

 protected:
  ~PageSource() = default;
};

class Slab {
 public:
  static constexpr size_t kPageHeaderSize = 64;
  static constexpr size_t kMaxSize = kPageSize - kPageHeaderSize;

  explicit Slab(PageSource& source) : source_(source) {}

  // The result is aligned to 16 bytes. It is null if there is no page.
  void* Allocate(size_t size);
  static void Free(void* object);

  // An object's share of its page.
  static size_t Cost(size_t size) { return kClasses[ClassOf(size)].cost; }
  // What the pages hold beyond the costs of their objects.
  size_t waste() const { return waste_; }

 private:
  struct Page;
  struct SizeClass {
    // NOLINTNEXTLINE(google-explicit-constructor): for the table below.
    constexpr SizeClass(size_t per_page)
        : size(kMaxSize / per_page / 16 * 16), slots(per_page), cost(kPageSize / per_page) {}
    size_t size;
    size_t slots;
    size_t cost;
  };
  static constexpr size_t kClassCount = 12;
  static const std::array<SizeClass, kClassCount> kClasses;

  static const std::array<uint8_t, kMaxSize / 16 + 1> kClassBySize;  // In steps of 16.

  static size_t ClassOf(size_t size) { return kClassBySize[(size + 15) / 16]; }

  PageSource& source_;
  std::array<List<Page>, kClassCount> partial_;
  size_t waste_ = 0;
};

inline constexpr std::array<Slab::SizeClass, Slab::kClassCount> Slab::kClasses = {
    31, 21, 15, 12, 9, 7, 6, 5, 4, 3, 2, 1};

inline constexpr std::array<uint8_t, Slab::kMaxSize / 16 + 1> Slab::kClassBySize = [] {
  std::array<uint8_t, kMaxSize / 16 + 1> table{};
  for (size_t step = 1; step < table.size(); ++step) {
    table[step] = table[step - 1] + (step * 16 > kClasses[table[step - 1]].size ? 1 : 0);
  }
  return table;
}();

// A base for objects made by Memory::New(), which a plain std::unique_ptr can then own.
struct SlabObject {
  static void* operator new(size_t /*size*/, void* slot) { return slot; }
  // For a constructor that throws.
  static void operator delete(void* object, void* /*slot*/) { Slab::Free(object); }
  static void operator delete(void* object) { Slab::Free(object); }  // NOLINT(*-new-delete-*)
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_SLAB_H_
