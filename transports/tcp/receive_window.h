// The ring's pages that all of a node's sockets are read into, one read behind the other.
//
// Every pass starts at the front again, so the pages stay in the cache. The window deepens while
// passes fill it, and goes back to one receive once they have stopped to. A message that is kept
// may take its pages with it, if the ring can replace them singly. Owner thread only.
#ifndef NEAP_TRANSPORTS_TCP_RECEIVE_WINDOW_H_
#define NEAP_TRANSPORTS_TCP_RECEIVE_WINDOW_H_

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "core/link/link_memory.h"
#include "core/memory/pools.h"
#include "transports/stream_decoder.h"

namespace neap::transports {

class ReceiveWindow final : private core::PostedReceives {
 public:
  // The most entries that Offer() fills.
  static constexpr size_t kMaxSegments = 128;

  // Takes the first receive, which it keeps, so that a socket can always be read.
  static absl::StatusOr<std::unique_ptr<ReceiveWindow>> Create(core::LinkMemory memory);
  ~ReceiveWindow();

  size_t fragment_size() const { return ring_->geometry().fragment_size; }
  size_t room() const { return capacity_ - used_; }

  // Lists up to `limit` free bytes, and returns the number of entries.
  size_t Offer(size_t limit, std::span<core::Segment> out) const;
  // The first `size` of the offered bytes were written. They stay as they are until Rewind().
  Input Claim(size_t size);

  // While some of the bytes are still to be decoded, no page may go.
  void set_undecoded(bool undecoded) { undecoded_ = undecoded; }

  void Rewind();
  // Only after Rewind(). Returns when to call again.
  core::Time Maintain(core::Time now);

 private:
  ReceiveWindow(core::LinkMemory memory, std::unique_ptr<core::Ring> ring)
      : memory_(memory), ring_(std::move(ring)) {}

  size_t posted_bytes(core::PoolKind pool) const override;
  bool CanSpare(std::span<std::byte* const> pages) const override;
  void Swap(std::byte* page, std::byte* replacement) override;
  // Counts through all the receives. It is past their end if the page is not in them.
  size_t IndexOf(const std::byte* page) const;
  void Resize(size_t depth);
  void ListSegments();

  core::LinkMemory memory_;
  const std::unique_ptr<core::Ring> ring_;
  std::vector<core::Receive> receives_;
  std::vector<core::Segment> segments_;  // Theirs, with neighbours merged.
  size_t capacity_ = 0;
  size_t used_ = 0;
  size_t most_used_ = 0;  // In one pass, since `period_end_` was set.
  core::Time period_end_;
  bool undecoded_ = false;
  bool swapped_ = false;  // So `segments_` is out of date.
};

}  // namespace neap::transports

#endif  // NEAP_TRANSPORTS_TCP_RECEIVE_WINDOW_H_
