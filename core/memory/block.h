// Contiguous memory for one payload, which passes from holder to holder without a copy: from the
// application to a body, or from another process to a body here.
//
// Ownership: one BlockPtr has it at a time, and gives it back to where it came from.
// Threading: owner thread only. Once the node is gone, it goes on the thread of the last release.
#ifndef NEAP_CORE_MEMORY_BLOCK_H_
#define NEAP_CORE_MEMORY_BLOCK_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "core/memory/pools.h"

namespace neap::core {

class Block {
 public:
  struct Releaser {
    void operator()(Block* block) const { block->Release(); }
  };

  std::span<std::byte> bytes;  // Whole pages.
  // Unless 0, the peer's current link can lend it to the peer by this name. That works once, so a
  // message that is sent again goes as a copy.
  uint32_t name = 0;
  // False if its memory would be unmapped at once, even under a device that still reads it.
  bool heeds_fence = true;
  uint64_t fence = kNoFence;

 protected:
  ~Block() = default;
  virtual void Release() = 0;
};

using BlockPtr = std::unique_ptr<Block, Block::Releaser>;

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_BLOCK_H_
