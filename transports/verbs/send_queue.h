#ifndef NEAP_TRANSPORTS_VERBS_SEND_QUEUE_H_
#define NEAP_TRANSPORTS_VERBS_SEND_QUEUE_H_

#include <cstdint>
#include <memory>
#include <span>

#include "core/link/link.h"
#include "core/memory/pools.h"
#include "transports/verbs/common.h"
#include "transports/verbs/send_pool.h"
#include "transports/verbs/window.h"

namespace neap::transports::verbs {

// One link's SENDs, a frame to each. In order of preference, a frame goes
//   - inside the work request, if it is that short;
//   - from the adapter's own memory;
//   - from the chunk or the borrowed buffer where its payload lies, behind a copy of its header;
//   - as a copy: whole pages from the pool, and what is left over in a page of the link's own.
// The pool's pages are held only in flight. The link's page is attached while the link is active.
//
// The pieces of the link's moves share the queue, and get at most half of it.
class SendQueue {
 public:
  struct Result {
    size_t taken = 0;
    int error = 0;  // If set, the queue pair is of no more use.
  };

  SendQueue(SendPool& pool, Window& window) : pool_(pool), window_(window) {}
  SendQueue(const SendQueue&) = delete;
  SendQueue& operator=(const SendQueue&) = delete;
  // The queue pair must be gone, and its completions polled.
  ~SendQueue();

  void Bind(ibv_qp* qp, const ibv_qp_cap& capacity);

  // A completion is still to come.
  bool waiting() const { return count_ > unsignalled_; }
  // A SEND reads from a message's own memory.
  bool reads_bodies() const;
  // SENDs that are posted keep their references until they complete.
  void LetGo(const core::Body& body) {
    if (lender_.get() == &body) EndLoan();
  }
  // A work request may be using the application's bytes, which no fence can keep.
  bool uses_application_bytes() const;
  // A post has failed, so some completions will never come.
  bool stuck() const { return stuck_; }
  uint32_t depth() const { return depth_; }
  core::Room room(size_t frame_size) const;

  void KeepShort() { short_ = true; }

  // Posts a prefix of the frames as one chain. Each SEND grants the peer a window of `grant`.
  Result Post(std::span<const core::OutFrame> frames, uint8_t grant);
  // Posts a SEND with nothing but an update, if there is a place for it.
  Result PostUpdate(uint8_t grant);
  // Makes sure that the last SEND is followed by a completion. False if it cannot.
  bool SignalEnd();
  // `send` has completed, and so have all before it.
  void Complete(const Send& send);
  // No completion will come for what is left.
  void Abandon();
  // Gives up its references to messages. Their chunks stay hot until the SENDs are over.
  void FenceBodies();

  // For moves. A slot is null if a piece has to wait.
  Send* TakeSlotForPiece();
  size_t max_piece_size() const;
  [[nodiscard]] bool TakePages(Send& send, size_t count, bool waiting);
  int PostPiece(Send& send, ibv_send_wr& request);  // Returns an errno.

 private:
  bool Stage(const core::OutFrame& frame, bool waiting, Send& send, ibv_send_wr& request);
  bool Copy(const core::OutFrame& frame, size_t size, bool waiting, Send& send,
            ibv_send_wr& request);
  Registry::Entry* FindLoan(core::Body& body, core::Segment rest, size_t size);
  void EndLoan();
  std::byte* TakeFromOwnPage(size_t size);
  void ReleaseOwnPage();
  size_t frame_room() const;
  bool signal_due() const;
  void AddUpdate(ibv_send_wr& request, uint8_t grant, bool asks);
  void Append(Send& send, ibv_send_wr& request, bool signalled);
  bool MoveInlineToPages(std::span<ibv_send_wr> requests);
  int Ring(ibv_send_wr* chain, size_t length);

  SendPool& pool_;
  Window& window_;
  ibv_qp* qp_ = nullptr;
  uint32_t depth_ = 0;

  Send* oldest_ = nullptr;
  Send* newest_ = nullptr;
  uint32_t count_ = 0;
  uint32_t unsignalled_ = 0;  // At the end of the queue.
  uint32_t page_count_ = 0;   // From the pool.
  uint32_t frame_bytes_ = 0;
  uint32_t unsignalled_bytes_ = 0;
  uint32_t piece_count_ = 0;
  uint32_t piece_bytes_ = 0;
  bool short_ = false;
  bool stuck_ = false;
  Registry::Fence fence_;

  // The part of a borrowed message that is registered and not yet all posted. Both are counted.
  Registry::Entry* loan_ = nullptr;
  core::BodyRef lender_;

  void* status_ = nullptr;  // The attachment's record.
  std::unique_ptr<core::Attachment> attachment_;
  std::byte* own_page_ = nullptr;  // Used as a ring, while it is acquired.
  uint32_t ring_head_ = 0;         // Both only rise, and wrap with their type.
  uint32_t ring_tail_ = 0;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_SEND_QUEUE_H_
