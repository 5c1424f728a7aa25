// The pages of a receive ring that kept messages have taken with them.
//
// Only a payload of more than a page does that. So a page is shared by two messages at most, one
// that ends in it and one that begins there, and those point at each other in place of a count.
//
// Ownership: the last message in a page frees it. Threading: owner thread only.
#ifndef NEAP_CORE_MEMORY_TAKEN_PAGES_H_
#define NEAP_CORE_MEMORY_TAKEN_PAGES_H_

#include <cstddef>

#include "core/memory/pool_set.h"

namespace neap::core {

class TakenPages {
 public:
  // Lies with a message, and does not move.
  struct Neighbours {
    Neighbours* before = nullptr;
    Neighbours* after = nullptr;
  };

  explicit TakenPages(PoolSet& pools) : pools_(pools) {}

  // Takes the pages under `payload`, unless that is more than a copy would need, and returns how
  // many bytes that is, or 0. Only messages of the same `owner` share a page.
  size_t Take(Segments payload, const void* owner, Neighbours& neighbours);
  // Returns how many bytes that frees.
  size_t Give(Segments payload, Neighbours& neighbours);

 private:
  PoolSet& pools_;
  // The message that was taken last, if it is still there.
  Neighbours* latest_ = nullptr;
  const void* latest_owner_ = nullptr;
  const std::byte* latest_page_ = nullptr;
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_TAKEN_PAGES_H_
