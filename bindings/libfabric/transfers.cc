#include "bindings/libfabric/transfers.h"

#include <algorithm>
#include <utility>

namespace neap::fabric {

bool Transfers::AddUpTo(const std::vector<Piece>& pieces, uint64_t size) {
  for (const Piece& piece : pieces) {
    if (piece.size > size) return false;
    size -= piece.size;
  }
  return size == 0 && pieces.size() <= Buffers::kMaxParts;
}

void Transfers::Start(Request request) {
  transfers_.emplace_hint(transfers_.end(), next_id_++, Transfer{std::move(request)});
  Resume();
}

void Transfers::Resume() {
  for (auto entry = transfers_.lower_bound(first_unissued_); entry != transfers_.end();) {
    if (!Issue(entry->first, entry->second)) return;
    first_unissued_ = entry->first + 1;
    FinishIfOver(entry++);
  }
}

// False if Neap would block.
bool Transfers::Issue(uint64_t id, Transfer& transfer) {
  Carrier& carrier = channel_.carrier();
  while (transfer.issued < transfer.local.size() && !transfer.failure) {
    uint64_t offset = transfer.issued;
    const Piece* piece = transfer.remote.data();
    for (; offset >= piece->size; ++piece) offset -= piece->size;
    const Buffers slice = transfer.local.Slice(
        transfer.issued, std::min<uint64_t>(piece->size - offset, NEAP_MAX_TRANSFER));
    const TransferOptions options{.tag = TagFor(Owner::kTransfer, id)};
    const Peer peer = channel_.peer();
    if (!channel_.Accepts(
            transfer.read
                ? carrier.port.Read(peer, piece->cookie, offset, slice.parts(), options)
                : carrier.port.Write(peer, piece->cookie, offset, slice.segments(), options)))
      return false;
    transfer.issued += slice.size();
    ++transfer.under_way;
    carrier.must_flush = true;
  }
  return true;
}

void Transfers::FinishIfOver(Map::iterator entry) {
  const Transfer& transfer = entry->second;
  if (transfer.under_way != 0 || (transfer.issued < transfer.local.size() && !transfer.failure))
    return;
  const Map::node_type over = transfers_.extract(entry);
  over.mapped().done(over.mapped().failure);
}

void Transfers::OnOutcome(uint64_t id, Failure failure) {
  const auto entry = transfers_.find(id);
  --entry->second.under_way;
  if (!entry->second.failure) entry->second.failure = failure;
  FinishIfOver(entry);
}

void Transfers::Cancel(const void* owner) {
  for (auto next = transfers_.begin(); next != transfers_.end();) {
    const auto entry = next++;
    if (entry->second.owner != owner) continue;
    entry->second.failure = {FI_EACCES, NEAP_CANCELLED};
    // Their outcomes may be on their way already.
    static_cast<void>(
        channel_.carrier().port.Cancel(channel_.peer(), TagFor(Owner::kTransfer, entry->first)));
    FinishIfOver(entry);
  }
}

// Neap has reported every outcome by now.
void Transfers::OnDown() {
  while (!transfers_.empty()) {
    transfers_.begin()->second.failure = channel_.failure();
    FinishIfOver(transfers_.begin());
  }
}

}  // namespace neap::fabric
