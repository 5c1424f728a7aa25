// The blocks that a simulated link lends. The peer gets a copy, which is made as the frame leaves.
// A block's bytes are spoilt when it is released, so that a use after that shows.
#ifndef NEAP_TESTS_SIM_BLOCKS_H_
#define NEAP_TESTS_SIM_BLOCKS_H_

#include <algorithm>
#include <new>

#include "core/base/list.h"
#include "core/memory/block.h"
#include "tests/sim/realm.h"

namespace neap::sim {

class HeapBlock final : public core::Block {
 public:
  static HeapBlock* Make(size_t size) {
    const Realm realm(Realm::kTest);
    return new HeapBlock(core::RoundUp(size, core::kPageSize));
  }

  core::Hook<HeapBlock> hook{this};

 private:
  static constexpr std::align_val_t kAlignment{core::kPageSize};

  explicit HeapBlock(size_t size) {
    bytes = {static_cast<std::byte*>(operator new(size, kAlignment)), size};
  }
  ~HeapBlock() { operator delete(bytes.data(), kAlignment); }

  void Release() override {
    const Realm realm(Realm::kTest);
    std::ranges::fill(bytes, std::byte{0xdd});
    delete this;
  }
};

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_BLOCKS_H_
