// What an endpoint sends on one connection: messages, and requests to read and write.
#ifndef NEAP_BINDINGS_LIBFABRIC_SENDER_H_
#define NEAP_BINDINGS_LIBFABRIC_SENDER_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "bindings/libfabric/buffers.h"
#include "bindings/libfabric/channel.h"
#include "bindings/libfabric/protocol.h"
#include "bindings/libfabric/reporter.h"

namespace neap::fabric {

// One of the application's calls. Unless it has FI_INJECT, its buffers are in use until it is
// reported.
struct Transmission {
  Header header;  // Of a kMessage, a kWrite or a kRead. The sender adds the rest.
  Buffers buffers;
  void* context = nullptr;
  uint64_t flags = 0;
};

// An endpoint's unfinished operations. What is injected or exposed counts against the budget. The
// record of any other stands for a request that the application holds, and does not.
struct Backlog {
  size_t limit = 0;
  size_t bytes = 0;
  size_t count = 0;
  size_t injections = 0;  // Of those, the ones that the application takes for done.
  uint64_t next_id = 1;
};

// It needs the domain's lock.
class Sender {
 public:
  Sender(Channel& channel, Reporter& reporter, Backlog& backlog)
      : channel_(channel), reporter_(reporter), backlog_(backlog) {}

  // False if the backlog is full. Otherwise it will be reported exactly once. It fills in the
  // header.
  bool Submit(Transmission& transmission);
  // Only an operation that the peer has not heard of can be cancelled.
  bool Cancel(const void* context);

  // Whether an operation waits for credit, for its window or for Neap.
  bool is_waiting() const { return !held_.empty() || !taken_.empty() || !accesses_.empty(); }

  // Nothing is sent before this.
  void Start();
  // Takes over from one that has never started.
  void TakeOver(Sender& other);
  void Resume();

  // A message has come from the peer.
  void NoteMessage() { last_heard_ = Clock::now(); }
  void OnGrant(const Header& grant);
  void OnLook(const Header& look);
  void OnRecall(const Header& recall);
  // For a kTake or a kReserve.
  void OnTake(const Header& take);
  void OnDone(const Header& done, const Event& datagram);
  void OnOutcome(uint64_t tag, Failure failure);
  void OnDown();

 private:
  struct Operation : Transmission {
    std::vector<std::byte> copy;
    std::vector<Piece> exposed;
    Failure failure{};
    uint32_t charge = 0;
    bool awaits_outcome = false;
    bool awaits_done = false;
  };
  // By id, and so in the order of posting. An operation moves between these without allocating.
  using Queue = std::map<uint64_t, Operation>;

  bool HasCreditFor(const Header& header) const {
    return !stuck_ && CostOf(header) <= granted_ - spent_;
  }
  void Classify(Header& header, uint64_t flags) const;
  bool TrySendAndForget(const Transmission& transmission);
  bool TrySendFirst(Queue& queue);
  bool Expose(Operation& operation);
  void FinishIfOver(Queue& queue, Queue::iterator entry);
  void Fail(Queue& queue, Queue::iterator entry, Failure failure);
  void Report(const Transmission& transmission, Failure failure);

  Channel& channel_;
  Reporter& reporter_;
  Backlog& backlog_;

  Queue held_;      // Messages that wait for credit.
  Queue taken_;     // Those that the peer has asked for out of turn.
  Queue reserved_;  // Those that it has claimed, and will ask for.
  Queue accesses_;  // Reads and writes that wait for their window.
  Queue sent_;

  Clock::time_point last_heard_;
  uint64_t granted_ = 0;
  uint64_t spent_ = 0;
  size_t accesses_sent_ = 0;
  bool started_ = false;
  // The peer may be looking through `held_`, so nothing leaves that unasked before the next grant.
  bool stuck_ = false;
  bool listed_all_ = false;
  uint64_t listed_below_ = 0;  // The peer may ask for any with a lower id.
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_SENDER_H_
