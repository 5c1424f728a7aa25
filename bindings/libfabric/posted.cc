#include "bindings/libfabric/posted.h"

#include <algorithm>
#include <utility>

namespace neap::fabric {
namespace {

constexpr size_t kMaxSpare = 64;

Completion CompletionOf(const Receive& receive, Failure failure) {
  return {{receive.context, FI_RECV | (receive.flags & (FI_TAGGED | FI_MSG))}, failure};
}

// The last completion of a multi-receive buffer gives it back.
uint64_t ReleaseFlag(const MultiBuffer& multi) {
  return multi.retired && multi.landing == 0 ? FI_MULTI_RECV : 0;
}

}  // namespace

bool Posted::HasAnyFor(const Address& sender, uint64_t first, uint64_t end) const {
  for (auto each = receives_.rbegin(); each != receives_.rend() && each->serial >= first; ++each) {
    if (each->serial < end && each->IsOpenTo(sender)) return true;
  }
  return false;
}

bool Posted::Awaits(const Address& sender) const {
  return std::ranges::any_of(receives_, [&](const Receive& each) { return each.from == sender; });
}

Posted::Entry Posted::Add(Receive&& receive) {
  if (spare_.empty()) spare_.emplace_back();
  const auto entry = spare_.begin();
  receives_.splice(receives_.end(), spare_, entry);
  *entry = std::move(receive);
  entry->serial = next_serial_++;
  peeks_ += entry->has(FI_PEEK) ? 1 : 0;
  return entry;
}

Receive Posted::Take(Entry entry) {
  Receive receive = std::move(*entry);
  if (spare_.size() < kMaxSpare) {
    spare_.splice(spare_.begin(), receives_, entry);
  } else {
    receives_.erase(entry);
  }
  peeks_ -= receive.has(FI_PEEK) ? 1 : 0;
  if (receive.multi) receive.multi->retired = true;
  return receive;
}

std::optional<Receive> Posted::Match(const Header& message, const Address& sender,
                                     uint64_t horizon) {
  for (auto next = receives_.begin(); next != receives_.end() && next->serial < horizon;) {
    const auto entry = next++;
    if (!entry->Matches(message, sender)) continue;
    bool stays = false;
    if (std::optional<Receive> receive = Offer(entry, message, sender, stays)) return receive;
  }
  return {};
}

std::optional<Receive> Posted::Offer(Entry entry, const Header& message, const Address& sender,
                                     bool& stays) {
  stays = false;
  if (entry->only_looks()) {
    Complete(Take(entry), message, sender);
    return {};
  }
  if (!entry->multi) return Take(entry);

  MultiBuffer& multi = *entry->multi;
  // A message that the rest of the buffer would truncate goes to the next receive.
  if (multi.used != 0 && message.size > entry->buffers.size() - multi.used) {
    const Receive full = Take(entry);
    if (ReleaseFlag(multi) != 0) reporter_.Queue({{full.context, FI_MULTI_RECV}});
    return {};
  }
  Receive part = *entry;
  part.buffers = entry->buffers.Slice(multi.used, message.size);
  part.position = static_cast<std::byte*>(entry->buffers.start()) + multi.used;
  multi.used += part.buffers.size();
  ++multi.landing;
  // Empty messages use it up too, or a peer could fill the completion queue without end.
  stays = entry->buffers.size() - multi.used >= std::max<size_t>(multi.minimum, 1) &&
          ++multi.messages < entry->buffers.size();
  if (!stays) Take(entry);
  return part;
}

void Posted::Complete(const Receive& receive, const Header& message, const Address& sender,
                      Failure failure) {
  Completion completion = CompletionOf(receive, failure);
  fi_cq_tagged_entry& entry = completion.entry;
  entry.tag = message.tag;
  entry.len = message.size;
  if ((message.flags & kHasData) != 0) {
    entry.flags |= FI_REMOTE_CQ_DATA;
    entry.data = message.data;
  }
  // A peek moves no bytes, and so counts for nothing. It would be of no use without its entry.
  if (receive.has(FI_PEEK | FI_DISCARD)) return reporter_.Queue(completion, &sender);

  entry.len = failure ? 0 : std::min<uint64_t>(message.size, receive.buffers.size());
  entry.buf = receive.multi ? receive.position : receive.buffers.start();
  if (!failure && entry.len < message.size) {
    completion.failure = {FI_ETRUNC};
    completion.overflow = message.size - entry.len;
  }
  if (receive.multi) {
    --receive.multi->landing;
    entry.flags |= ReleaseFlag(*receive.multi);
  }
  reporter_.Report(completion, receive.has(FI_COMPLETION) || (entry.flags & FI_MULTI_RECV) != 0,
                   &sender);
}

void Posted::Abandon(const Receive& receive, Failure failure) {
  Completion completion = CompletionOf(receive, failure);
  completion.entry.tag = receive.tag;
  if (receive.has(FI_PEEK)) return reporter_.Queue(completion);
  if (receive.multi) completion.entry.flags |= ReleaseFlag(*receive.multi);
  reporter_.Report(completion, /*wanted=*/true);
}

}  // namespace neap::fabric
