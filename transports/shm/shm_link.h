// A link over shared memory. Its socket carries the set-up, wake-ups and the news of a death.
// Owner thread only.
#ifndef NEAP_TRANSPORTS_SHM_SHM_LINK_H_
#define NEAP_TRANSPORTS_SHM_SHM_LINK_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "core/base/list.h"
#include "core/base/logger.h"
#include "core/link/link.h"
#include "transports/event_loop.h"
#include "transports/kinds.h"
#include "transports/shm/duplex.h"
#include "transports/shm/exchange.h"
#include "transports/shm/rendezvous.h"
#include "transports/shm/ring_pool.h"

namespace neap::transports::shm {

class ShmLink;

// What a node's shared-memory links share.
struct ShmContext {
  core::LinkMemory memory;
  EventLoop& loop;
  core::Logger& logger;
  core::TransportStats& stats;
  const size_t ring_size;
  RingPool pool{memory};
  BlockPool blocks{memory};
  Loans loans;
  std::optional<Setup> offer;  // From the first dial on.

  core::List<ShmLink> polled;   // The others have asked their peers to wake them.
  core::List<ShmLink> holding;  // The batch points into their rings...
  core::List<Duplex> orphans;   // ...and into these, whose links are gone. Owned.
  size_t quota = 0;             // How many more messages this pass may take.
};

class ShmLink final : public core::Link, private Watcher {
 public:
  ShmLink(ShmContext& context, Descriptor socket, Side side)
      : context_(context), socket_(std::move(socket)), side_(side) {}
  ~ShmLink() override;

  // A dialler makes the memory and offers it. An acceptor waits for that.
  absl::Status Start(uint64_t dialler_id);

  core::TransportKind kind() const override { return kShm; }
  core::LinkLimits limits() const override;
  core::Room room() const override;
  size_t Write(std::span<const core::OutFrame> frames) override;
  bool TryWriteShort(const core::FrameHeader& header, core::Segment payload) override;
  void LetGo(const core::Body& body) override;
  core::BlockPtr NewSharedBlock(size_t size, size_t room, size_t most) override;
  bool IsSameUser() const override { return CheckUser(socket_, {}).ok(); }
  int PeerProcess() const override { return ProcessOf(socket_); }
  void Close() override;

  // Whether Poll() would find nothing to do.
  bool IsIdle() {
    if (blocked_ || hung_up_ || duplex_->HasRecord()) return false;
    return caught_up_ = true;
  }
  // Receives, and goes on with a blocked write. False if the pass can take no more.
  bool Poll();
  // Polls it beyond the quota, if it has input and the core lets it insist. True if so.
  bool CatchUp();
  // The batch is over.
  void Recycle();
  // Leaves the poll set, unless there is work.
  bool Park();
  // Whether anything has happened since the last call.
  bool TakeActivity() { return std::exchange(active_, false); }

  core::Hook<ShmLink> poll_hook{this};
  core::Hook<ShmLink> hold_hook{this};

 private:
  // Setting up: the dialler offers a memfd, and the acceptor answers.
  absl::Status Offer(uint64_t dialler_id);
  void OnSetup();
  void OnOffer(const Setup& offer, const Descriptor& memfd);
  void OnAnswer(const Setup& answer);

  void OnReady(uint32_t events) override;
  void Unpark() {
    active_ = true;
    if (poll_hook.linked()) return;
    duplex_->StopAwaiting();
    context_.polled.PushBack(poll_hook);
  }
  void Notify(uint64_t done) {
    if (duplex_->TakeBell(done)) RingBell();
  }
  void RingBell();
  bool ReadNotice();
  Borrower* MakeBorrower();

  [[gnu::always_inline]] inline void Receive();
  [[gnu::always_inline]] inline bool Deliver(const Record& record, bool& released);
  [[gnu::noinline]] void DeliverBlock(const core::FrameHeader& header, const Record& record);

  bool Push(RingWriter& ring, const core::OutFrame& frame);
  bool PushRest(RingWriter& ring);
  [[gnu::always_inline]] inline bool Fits(RingWriter& ring, size_t size);
  bool unblocked() { return blocked_ && duplex_->writer(tier_).Fits(awaited_size_); }

  ShmContext& context_;
  Descriptor socket_;
  std::unique_ptr<Duplex> duplex_;
  // Null until a block goes that way.
  std::unique_ptr<Lender> lender_;
  std::unique_ptr<Borrower> borrower_;
  const Side side_;
  bool open_ = false;  // Set up, and not yet closed.
  bool hung_up_ = false;
  bool active_ = false;
  bool caught_up_ = false;  // The last poll found nothing.

  bool blocked_ = false;
  Tier tier_ = kSmall;         // That of the last write...
  uint32_t awaited_size_ = 0;  // ...and the payload that did not fit it.
  uint32_t room_ = kSmallRingSize;

  // What is left of a fragment that is going out in pieces, as the header of a fragment.
  core::BodyRef rest_;
  core::FrameHeader rest_header_;
  uint32_t rest_base_ = 0;  // Where in its message the bytes of `rest_` begin.
};

}  // namespace neap::transports::shm

#endif  // NEAP_TRANSPORTS_SHM_SHM_LINK_H_
