#include "core/session/peer_table.h"

#include <bit>
#include <utility>

namespace neap::core {
namespace {

constexpr neap_peer kOneUse = neap_peer{1} << 32;

}  // namespace

Connection* PeerTable::FindLive(neap_peer peer) const {
  Connection* connection = Find(peer);
  return connection != nullptr && !connection->ended() ? connection : nullptr;
}

Connection* PeerTable::FindAccepted(uint64_t dialler_id) const {
  const auto found = accepted_.find(dialler_id);
  return found != accepted_.end() && !found->second->ended() ? found->second : nullptr;
}

neap_peer PeerTable::NextHandle() const { return free_ == 0 ? kOneUse + slots_.size() : free_; }

Connection* PeerTable::Add(std::unique_ptr<Connection> connection) {
  if (!connection) return nullptr;
  const neap_peer peer = NextHandle();
  NEAP_ASSERT(connection->handle() == peer);
  // All that can throw comes first.
  if (free_ == 0) {
    down_.reserve(std::bit_ceil(slots_.size() + 1));
    slots_.emplace_back();
    free_ = peer;
  }
  Connection* added = connection.get();
  if (!added->dialled()) accepted_[added->identity().dialler_id] = added;

  ++size_;
  Slot& slot = slots_[static_cast<uint32_t>(peer)];
  free_ = slot.peer;
  slot = {peer, std::move(connection)};
  return added;
}

void PeerTable::RemoveDown(size_t most) {
  for (; most != 0 && has_down(); --most, down_.pop_back()) {
    Slot& slot = slots_[down_.back()];
    const neap_peer peer = slot.peer;
    const std::unique_ptr<Connection> connection = std::move(slot.connection);
    // A newer connection may have come with the same id.
    const auto indexed = accepted_.find(connection->identity().dialler_id);
    if (indexed != accepted_.end() && indexed->second == connection.get()) {
      accepted_.erase(indexed);
      ReleaseUnlessUsed(connection->identity().dialler_id);
    }
    --size_;
    // A slot whose count would wrap is never used again.
    if (peer + kOneUse > peer) slot.peer = std::exchange(free_, peer + kOneUse);
  }
}

void PeerTable::Clear() {
  accepted_.clear();
  slots_.clear();
  free_ = 0;
  down_.clear();
  size_ = 0;
}

}  // namespace neap::core
