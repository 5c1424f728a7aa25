// The buffers that the application has taken for its peers, and has yet to hand over or release.
// Owner thread only.
#ifndef NEAP_CORE_MEMORY_PEER_BUFFERS_H_
#define NEAP_CORE_MEMORY_PEER_BUFFERS_H_

#include <cstddef>
#include <map>

#include "core/memory/block.h"
#include "core/memory/budget.h"
#include "core/memory/pool_set.h"

namespace neap::core {

class PeerBuffers {
 public:
  struct Buffer {
    neap_peer peer = 0;
    size_t size = 0;  // As it was asked for.
    size_t cost = 0;
    BlockPtr block;  // A send may take it. The buffer must then be released.
  };

  PeerBuffers(Budget& budget, PoolSet& pools) : budget_(budget), pools_(pools) {}

  // The most that a block may take, for its buffer to fit the budget.
  size_t room() const { return Less(budget_.Room(account_), kOverhead); }
  // `shared` is memory that the peer can map, within room(). If it is null, the node's own is used.
  neap_status Allocate(neap_peer peer, size_t size, BlockPtr shared, void*& data);
  // The one that starts at `data`, or null.
  Buffer* Find(const void* data);
  void Release(const void* data);
  void ReleaseAll();

 private:
  static constexpr size_t kOverhead = 256;  // Its entry here, and its block's own object.

  Budget& budget_;
  PoolSet& pools_;
  Account account_;  // It has no reserve, so buffers cannot take what messages depend on.
  std::map<const void*, Buffer> buffers_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_PEER_BUFFERS_H_
