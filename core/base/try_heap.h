// How Neap lives through an exhausted heap. Code may let std::bad_alloc pass, as long as it leaks
// nothing. That is caught at the nearest of these places:
//
//   the memory layer, and a plugin   refuse, as they do when the system has no pages;
//   a log line, or other upkeep      is left out, or put off;
//   a link's calls, and a turn       end their connection, or close their pending link;
//   a call of the API                fails, and so must allocate before it changes anything.
//
// Freeing, closing a link and ending a connection work without the heap.
#ifndef NEAP_CORE_BASE_TRY_HEAP_H_
#define NEAP_CORE_BASE_TRY_HEAP_H_

#include <new>

namespace neap::core {

inline constexpr const char* kOutOfHeap = "this process has run out of memory";

// Returns false if `work` was cut short because the heap ran out.
template <typename Work>
[[gnu::always_inline]] inline bool TryHeap(Work&& work) {
  try {
    work();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_TRY_HEAP_H_
