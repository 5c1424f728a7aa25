#ifndef NEAP_EXAMPLES_STORE_PIECE_POOL_H_
#define NEAP_EXAMPLES_STORE_PIECE_POOL_H_

#include <cstddef>
#include <span>
#include <utility>

#include "examples/store/file.h"
#include "examples/store/loop.h"
#include "examples/store/protocol.h"
#include "neap.hpp"

namespace store {

// A bounded number of buffers for one piece each. They come from the node, so they count against
// its budget and go back to the system with the load. A buffer has no reserve, and a small or busy
// node may have none to give: one spare of the server's own keeps things moving then.
class PiecePool {
 public:
  static constexpr size_t kMaxBuffers = 32;

  explicit PiecePool(Loop& loop) : loop_(loop) {}

  // Holds a buffer from the end of Take() until it is destroyed.
  class Lease {
   public:
    explicit Lease(PiecePool& pool) : pool_(pool) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() {
      if (bytes_.empty()) return;
      --pool_.lent_;
      if (!buffer_) pool_.spare_lent_ = false;
      pool_.loop_.WakeOne(pool_.waiters_);
    }

    Task Take() {
      // Clients take turns, so a newcomer does not pass those who wait.
      for (bool first = pool_.waiting_++ == 0; !first || !TryTake(); first = true) {
        co_await pool_.waiters_;
      }
      --pool_.waiting_;
      if (++pool_.lent_ < kMaxBuffers && buffer_) pool_.loop_.WakeOne(pool_.waiters_);
    }

    std::span<std::byte> bytes() const { return bytes_; }  // Any thread may use them.

   private:
    bool TryTake() {
      if (pool_.lent_ == kMaxBuffers) return false;
      if (neap::Result<neap::Buffer> fresh = pool_.loop_.node().Allocate(kPieceSize); fresh.ok()) {
        buffer_ = std::move(fresh).value();
        bytes_ = buffer_.bytes();
      } else if (!std::exchange(pool_.spare_lent_, true)) {
        bytes_ = pool_.spare_.bytes();
      }
      return !bytes_.empty();
    }

    PiecePool& pool_;
    neap::Buffer buffer_;
    std::span<std::byte> bytes_;
  };

 private:
  Loop& loop_;
  const Pages spare_{kPieceSize};
  bool spare_lent_ = false;
  size_t lent_ = 0;
  size_t waiting_ = 0;  // In `waiters_`, or just woken.
  Waiters waiters_;
};

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_PIECE_POOL_H_
