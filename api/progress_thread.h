// Polls a node from a thread of its own, and sorts the events into a queue for each port, where
// other threads wait for them. neap.h gives each call's contract.
//
// Waking a thread costs more than a round trip on shared memory. So while one thread takes a few
// messages at a time, this one stands by, and that thread polls for itself when it waits. This one
// takes over again as soon as there is more to do, or when nobody has polled for a millisecond.
//
// Ownership: its node owns it, and destroys it first.
// Threading: every use of the node, and of all here but Start(), holds the lock from TakeLock().
#ifndef NEAP_API_PROGRESS_THREAD_H_
#define NEAP_API_PROGRESS_THREAD_H_

#include <bitset>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <thread>
#include <utility>

#include "absl/functional/function_ref.h"
#include "core/base/base.h"
#include "core/flow/batch.h"

namespace neap::api {

class Node;

class ProgressThread {
 public:
  using Lock = std::unique_lock<std::mutex>;

  ProgressThread(Node& node, uint16_t peer_port) : node_(node), peer_port_(peer_port) {}
  ~ProgressThread();

  [[nodiscard]] neap_status Start();  // It needs descriptors, a thread and a little memory.
  Lock TakeLock() { return Lock(mutex_); }

  neap_status Receive(Lock& lock, uint16_t port, core::Duration timeout, const neap_event*& event);
  // Has `start` make a blocking call with that tag, and sleeps until it ends. While other blocking
  // calls have the memory for it, it waits for them, until `deadline`.
  neap_status Call(Lock& lock, core::Time deadline,
                   absl::FunctionRef<neap_status(uint64_t tag)> start, const neap_event*& reply);
  // Sleeps until a send that would have blocked is worth another try. False at the deadline.
  bool AwaitRoom(Lock& lock, core::Time deadline);
  void OnUnbind(uint16_t port);
  // Sends that wait get another try, which may now fail for good.
  void WakeSenders() { room_.notify_all(); }

  // After any call that may have made work. True if the caller is to flush it, since nobody polls.
  bool LeavesFlushToCaller();

  // For any event that Receive() has given, or a kept message. Any thread, without the lock.
  static void Release(const neap_event* event);

 private:
  // A port's number, or above those the tag of a blocking call.
  using InboxKey = uint64_t;

  struct Inbox {
    std::deque<const neap_event*> events;
    std::set<std::pair<neap_peer, uint16_t>> writable;  // Those that are among the events.
    std::condition_variable filled;
    int waiting = 0;
  };

  void Run();
  bool MakePass();
  void AwaitWork(Lock& lock, core::Time deadline);
  bool IsLightlyLoaded() const;
  void StandBy(Lock& lock);
  void Recall();
  bool Await(Lock& lock, InboxKey key, Inbox& inbox, core::Time deadline);
  void PollFor(Lock& lock, InboxKey key, const Inbox& inbox, core::Time deadline);
  bool Follow(std::condition_variable& condition, Lock& lock, core::Time deadline);
  void SortBatch();
  void Sort(const neap_event& event);
  void AddNotice(Inbox& inbox, const neap_event& event);
  const std::shared_ptr<Inbox>& InboxOf(InboxKey key);
  InboxKey KeyOf(const neap_event& event) const {
    if (event.type == NEAP_EVENT_REPLY && event.remote_port == 0) return event.tag;
    return event.port != NEAP_PING_PORT ? event.port : peer_port_;
  }
  const neap_event* Pop(Inbox& inbox);
  bool ReplaceUnreadMove(const neap_event& move);
  void RegulatePeers();
  void Stop(neap_status cause);

  Node& node_;
  const uint16_t peer_port_;
  std::mutex mutex_;
  std::condition_variable room_;
  // Shared with its receivers, who may still sleep on it when its port is unbound.
  std::map<InboxKey, std::shared_ptr<Inbox>> inboxes_;
  InboxKey last_call_ = UINT16_MAX;
  size_t calls_under_way_ = 0;
  size_t peer_event_bytes_ = 0;  // What the unread events about peers cost.
  bool peers_paused_ = false;
  std::map<neap_peer, neap_event*> unread_moves_;  // The latest of each peer.
  // The rest of the batch, which waits here while the heap is exhausted.
  std::span<const neap_event> unsorted_;
  // Those whose port has been unbound, from the back.
  std::bitset<core::Batch::kCapacity> dropped_;
  int fd_ = -1;
  int followers_ = 0;           // Threads that sleep while another polls.
  bool woke_follower_ = false;  // The latest pass has.
  size_t batch_size_ = 0;       // Of that pass.
  std::condition_variable recalled_;
  bool standing_by_ = false;
  bool dozing_ = false;   // It stands by without a timer, until `leader_` leaves.
  bool leader_ = false;   // Another thread polls, or sleeps on the descriptor.
  bool polled_ = false;   // Such a thread has made a pass since this one last looked.
  bool flushed_ = false;  // A caller has flushed since the latest pass.
  neap_status stopped_ = NEAP_OK;
  std::thread thread_;
};

}  // namespace neap::api

#endif  // NEAP_API_PROGRESS_THREAD_H_
