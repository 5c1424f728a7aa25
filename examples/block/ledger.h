#ifndef NEAP_EXAMPLES_BLOCK_LEDGER_H_
#define NEAP_EXAMPLES_BLOCK_LEDGER_H_

#include <algorithm>
#include <cstdint>
#include <set>

#include "examples/block/protocol.h"

namespace block {

// A client's record of its changes: which may still be on their way, which are not yet on the disk,
// and which may be lost. It does no I/O, and one thread at a time may call.
class Ledger {
 public:
  // How things stood just before a request was sent.
  struct Stamp {
    uint64_t run = 0;
    uint64_t era = 0;
    uint64_t changes = 0;
    uint64_t doubts = 0;
  };
  Stamp Now() const { return {run_, era_, changes_, doubts_}; }

  // Takes note of a reply. True if the request was carried out by the latest run. Otherwise it
  // counts for nothing, and has to be made again.
  bool OnReply(const Request& request, const Stamp& stamp, const Reply& reply) {
    if (reply.run != run_) {
      // Only a request that was sent after this run was known can have met a later one.
      if (stamp.run != run_) return false;
      if (flushed_ < changes_ && reply.clean_run != run_) ++losses_;
      flushed_ = changes_;
      run_ = reply.run;
      era_ = 0;
    }
    era_ = std::max(era_, reply.era);
    if (reply.verdict != Verdict::kDone) return false;

    if (request.kind == Kind::kFence) fenced_ = std::max(fenced_, stamp.doubts);
    if (request.kind == Kind::kFlush || (request.flags & kThenFlush) != 0) {
      flushed_ = std::max(flushed_, stamp.changes);
    } else if (IsChange(request.kind)) {
      ++changes_;
    }
    return true;
  }

  // A change has ended without an answer, so it could yet overwrite a later one.
  void OnDoubt() { ++doubts_; }
  bool needs_fence() const { return fenced_ < doubts_; }

  // A user is one NBD connection. It shares in every loss that nobody had been told of when it
  // came.
  uint64_t AddUser() { return *users_.insert(losses_told_); }
  void RemoveUser(uint64_t user) { users_.erase(users_.find(user)); }
  bool has_users() const { return !users_.empty(); }

  // A flush speaks for all users, so none may succeed while one of them shares in a loss. If this
  // is false, the caller has to report that.
  bool MayVouch() {
    losses_told_ = losses_;
    return users_.empty() || *users_.begin() == losses_;
  }

 private:
  uint64_t run_ = 0;
  uint64_t era_ = 0;

  // Each pair counts what has happened, and how many of those are dealt with.
  uint64_t changes_ = 0;
  uint64_t flushed_ = 0;
  uint64_t doubts_ = 1;  // A client that was killed may have left changes on their way.
  uint64_t fenced_ = 0;
  uint64_t losses_ = 0;
  uint64_t losses_told_ = 0;

  std::multiset<uint64_t> users_;
};

}  // namespace block

#endif  // NEAP_EXAMPLES_BLOCK_LEDGER_H_
