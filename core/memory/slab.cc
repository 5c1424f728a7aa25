#include "core/memory/slab.h"

#include <sanitizer/asan_interface.h>

#include <cstring>
#include <new>

namespace neap::core {

struct Slab::Page {
  Slab* slab;
  size_t size_class;
  size_t used = 0;
  size_t carved = 0;  // Slots from here on have never been handed out.
  void* free = nullptr;
  Hook<Page> hook{this};
};

void* Slab::Allocate(size_t size) {
  static_assert(sizeof(Page) <= kPageHeaderSize);
  NEAP_ASSERT(size <= kMaxSize);
  const size_t index = ClassOf(size);
  const SizeClass& size_class = kClasses[index];
  Page* page = partial_[index].front();
  if (page == nullptr) {
    std::byte* memory = source_.TakePage();
    if (memory == nullptr) return nullptr;
    page = new (memory) Page{.slab = this, .size_class = index};
    ASAN_POISON_MEMORY_REGION(memory + kPageHeaderSize, kMaxSize);
    partial_[index].PushBack(page->hook);
    waste_ += kPageSize;
  }
  void* object = page->free;
  if (object == nullptr) {
    object =
        reinterpret_cast<std::byte*>(page) + kPageHeaderSize + page->carved++ * size_class.size;
    ASAN_UNPOISON_MEMORY_REGION(object, size_class.size);
  } else {
    ASAN_UNPOISON_MEMORY_REGION(object, size_class.size);
    std::memcpy(&page->free, object, sizeof page->free);
  }
  if (++page->used == size_class.slots) page->hook.Unlink();
  waste_ -= size_class.cost;
  return object;
}

void Slab::Free(void* object) {
  std::byte* memory =
      static_cast<std::byte*>(object) - reinterpret_cast<uintptr_t>(object) % kPageSize;
  auto* page = reinterpret_cast<Page*>(memory);
  Slab& slab = *page->slab;
  const SizeClass& size_class = kClasses[page->size_class];
  slab.waste_ += size_class.cost;
  if (--page->used == 0) {
    page->~Page();
    ASAN_UNPOISON_MEMORY_REGION(memory, kPageSize);
    slab.waste_ -= kPageSize;
    slab.source_.GivePage(memory);
    return;
  }
  std::memcpy(object, &page->free, sizeof page->free);
  page->free = object;
  ASAN_POISON_MEMORY_REGION(object, size_class.size);
  // A page that was full is the best one to fill again: the emptier ones can then drain.
  slab.partial_[page->size_class].PushFront(page->hook);
}

}  // namespace neap::core
