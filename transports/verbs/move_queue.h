#ifndef NEAP_TRANSPORTS_VERBS_MOVE_QUEUE_H_
#define NEAP_TRANSPORTS_VERBS_MOVE_QUEUE_H_

#include <cstdint>
#include <optional>

#include "core/base/list.h"
#include "core/link/link.h"
#include "transports/verbs/common.h"
#include "transports/verbs/send_pool.h"
#include "transports/verbs/send_queue.h"

namespace neap::transports::verbs {

// One link's RDMA READs and WRITEs. Moves go in order, each cut into pieces that take turns with
// the link's SENDs. In order of preference, a piece's local bytes are
//   - where they lie, in a region of chunks or in a buffer;
//   - where they lie, on a loan;
//   - copied through the pool's pages. So a move needs no locked memory of its own.
class MoveQueue {
 public:
  struct Ended {
    uint64_t transfer = 0;
    core::Moved result{};
  };

  MoveQueue(SendPool& pool, SendQueue& sends) : pool_(pool), sends_(sends) {}
  MoveQueue(const MoveQueue&) = delete;
  MoveQueue& operator=(const MoveQueue&) = delete;
  ~MoveQueue() { NEAP_ASSERT(empty()); }

  // How many READs the two devices allow at once.
  void set_max_reads(uint8_t count) { max_reads_ = count; }

  bool empty() const { return unposted_.empty() && posted_.empty() && ended_.empty(); }
  bool has_unposted() const { return !unposted_.empty(); }

  // False if there is no memory.
  [[nodiscard]] bool Add(uint64_t transfer, bool write, core::Body& local, core::RemoteKey remote);
  // Posts the pieces that there is room for. Returns an errno.
  int Post();
  // The oldest piece has completed, and still has its pages.
  void OnPiece(const Send& send, ibv_wc_status status);

  // These let go of bodies. After a failure, the send queue must have been emptied first.
  std::optional<Ended> TakeEnded();
  void Clear();

 private:
  // A place in a body's payload.
  class Cursor {
   public:
    explicit Cursor(const core::Body& body) : segments_(body.segments()), left_(body.size()) {
      Advance(0);
    }

    size_t left() const { return left_; }
    core::Segment rest_of_segment() const {
      return {static_cast<const std::byte*>(segments_[0].data) + offset_,
              segments_[0].size - offset_};
    }
    void Advance(size_t size);
    // These copy all of `bytes`, and advance.
    void Read(core::Segment bytes);
    void Write(core::Segment bytes);

   private:
    core::Segments segments_;
    size_t offset_ = 0;  // In the first.
    size_t left_;
  };

  struct Move : core::SlabObject {
    explicit Move(core::Body& local) : body(local), posted(local), completed(local) {}

    core::BodyRef body;
    Cursor posted;
    Cursor completed;
    core::RemoteKey remote;  // Of the next piece.
    uint64_t transfer = 0;
    bool write = false;
    core::Moved result = core::Moved::kAll;
    core::Hook<Move> hook{this};
  };

  bool Stage(Move& move, Send& send, ibv_send_wr& request);
  bool StageCopy(Move& move, size_t size, Send& send, ibv_send_wr& request);
  Registry::Entry* FindRegistration(const Move& move, core::Segment rest);
  void EndLoan();

  SendPool& pool_;
  SendQueue& sends_;
  // They own their moves.
  core::List<Move> unposted_;  // The first may have pieces in flight.
  core::List<Move> posted_;
  core::List<Move> ended_;
  Registry::Entry* loan_ = nullptr;  // For the first of the unposted.
  uint8_t max_reads_ = 0;
  uint8_t reads_ = 0;
  bool failed_ = false;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_MOVE_QUEUE_H_
