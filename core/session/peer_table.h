// Owns a node's connections, and finds them by handle or by id. Owner thread only.
#ifndef NEAP_CORE_SESSION_PEER_TABLE_H_
#define NEAP_CORE_SESSION_PEER_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/btree_map.h"
#include "core/session/connection.h"
#include "core/session/siblings.h"

namespace neap::core {

// A handle is a slot's index in its low half and the count of that slot's uses in its high half, so
// no handle is used twice.
class PeerTable final : public PeerDirectory {
 public:
  explicit PeerTable(Siblings* siblings) : siblings_(siblings) {}  // Null if there are none.

  Connection* Find(neap_peer peer) const {
    const auto index = static_cast<uint32_t>(peer);
    return Likely(index < slots_.size()) && Likely(slots_[index].peer == peer)
               ? slots_[index].connection.get()
               : nullptr;
  }
  Receiver* FindReceiver(neap_peer handle) const override {
    Connection* connection = Find(handle);
    return connection != nullptr ? &connection->traffic().receiver() : nullptr;
  }
  // These two pass over a connection that has ended.
  Connection* FindLive(neap_peer peer) const;
  Connection* FindAccepted(uint64_t dialler_id) const;

  // As Siblings::Claim(). The claim lasts while there is a connection with that id, so follow it
  // with ReleaseUnlessUsed().
  bool Claim(uint64_t dialler_id, const Origin& origin) {
    return siblings_ == nullptr || siblings_->Claim(dialler_id, origin);
  }
  void ReleaseUnlessUsed(uint64_t dialler_id) {
    if (siblings_ != nullptr && !accepted_.contains(dialler_id)) siblings_->Release(dialler_id);
  }

  template <typename Visit>
  void ForEach(Visit&& visit) const {
    for (const Slot& slot : slots_) {
      if (slot.connection) visit(*slot.connection);
    }
  }

  // The handle that the next connection must be made with.
  neap_peer NextHandle() const;
  Connection* Add(std::unique_ptr<Connection> connection);  // Passes null through.

  // A connection that has been reported down stays while the batch points into it.
  void MarkDown(neap_peer peer) { down_.push_back(static_cast<uint32_t>(peer)); }
  bool has_down() const { return !down_.empty(); }
  bool all_down() const { return size_ == down_.size(); }
  void RemoveDown(size_t most);
  void Clear();

 private:
  struct Slot {
    neap_peer peer;  // In a free slot, the next handle of the free slot after it, or 0.
    std::unique_ptr<Connection> connection;
  };

  std::vector<Slot> slots_;
  Siblings* const siblings_;
  neap_peer free_ = 0;  // The next handle of the first free slot, or 0.
  size_t size_ = 0;
  std::vector<uint32_t> down_;  // Slots. It has room for all, so that no end needs the heap.
  // By the dialler's half of the id. Unlike a hash table, a tree shrinks after a crowd has gone.
  absl::btree_map<uint64_t, Connection*> accepted_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_PEER_TABLE_H_
