// Owns a node's connections, and finds them by handle or by id. Owner thread only.
#ifndef NEAP_CORE_PEER_TABLE_H_
#define NEAP_CORE_PEER_TABLE_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "core/base/base.h"

namespace neap::core {

class Connection;

// A handle is a slot's index below the count of its uses, so it is never reused.
class PeerTable {
 public:
  PeerTable();
  ~PeerTable();

  Connection* Find(neap_peer peer) const {
    const auto index = static_cast<uint32_t>(peer);
    return Likely(index < slots_.size()) && Likely(slots_[index].peer == peer)
               ? slots_[index].connection.get()
               : nullptr;
  }
  size_t size() const { return size_; }

  neap_peer NextHandle() const;  // The one that Add() will use.
  Connection& Add(std::unique_ptr<Connection> connection);
  void Remove(neap_peer peer);
  void Clear();

  template <typename Visit>
  void ForEach(Visit&& visit) {
    for (Slot& slot : slots_) {
      if (slot.connection) visit(*slot.connection);
    }
  }

  // Accepted connections that have not ended, by the dialler's half of their id.
  std::map<uint64_t, Connection*> accepted;

 private:
  struct Slot {
    neap_peer peer;
    std::unique_ptr<Connection> connection;
  };

  std::vector<Slot> slots_;
  std::vector<neap_peer> free_;  // The next handle of each free slot.
  size_t size_ = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_PEER_TABLE_H_
