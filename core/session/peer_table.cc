#include "core/session/peer_table.h"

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

neap_peer PeerTable::NextHandle() const {
  return free_.empty() ? kOneUse + slots_.size() : free_.back();
}

Connection* PeerTable::Add(std::unique_ptr<Connection> connection) {
  if (!connection) return nullptr;
  const neap_peer peer = NextHandle();
  NEAP_ASSERT(connection->handle() == peer);
  if (free_.empty()) {
    slots_.emplace_back();
  } else {
    free_.pop_back();
  }
  ++size_;
  Slot& slot = slots_[static_cast<uint32_t>(peer)];
  slot = {peer, std::move(connection)};
  Connection* added = slot.connection.get();
  if (!added->dialled()) accepted_[added->identity().dialler_id] = added;
  return added;
}

void PeerTable::RemoveDown(size_t most) {
  for (; most != 0 && has_down(); --most, down_.pop_back()) {
    const neap_peer peer = down_.back();
    const std::unique_ptr<Connection> connection =
        std::move(slots_[static_cast<uint32_t>(peer)].connection);
    // A newer connection may have come with the same id.
    const auto indexed = accepted_.find(connection->identity().dialler_id);
    if (indexed != accepted_.end() && indexed->second == connection.get()) accepted_.erase(indexed);
    --size_;
    // A slot whose count would wrap is never used again.
    if (peer + kOneUse > peer) free_.push_back(peer + kOneUse);
  }
}

void PeerTable::Clear() {
  accepted_.clear();
  slots_.clear();
  free_.clear();
  down_.clear();
  size_ = 0;
}

}  // namespace neap::core
