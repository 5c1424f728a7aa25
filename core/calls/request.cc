#include "core/calls/request.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "core/memory/body.h"

namespace neap::core::calls {

const char* Answer::MistakeIn(Segments payload, const neap_reply_options& options) {
  const uint32_t flags = options.flags;
  if (flags != 0 && flags != NEAP_REPLY_ERROR && flags != NEAP_REPLY_BORROW &&
      flags != NEAP_REPLY_HAND_OVER) {
    return "`options->flags` is not one of the NEAP_REPLY_ flags; zero the struct, and set at most "
           "one";
  }
  if (flags == NEAP_REPLY_BORROW && options.tag == UINT64_MAX)
    return "`options->tag` is UINT64_MAX, which is Neap's own; choose another";
  if (payload.size() > NEAP_MAX_SEND_SEGMENTS)
    return "`segment_count` is above NEAP_MAX_SEND_SEGMENTS (65536); pass the number of segments";
  for (const Segment& segment : payload) {
    if (segment.size != 0 && !IsRange(segment))
      return "a segment's `data` is NULL, or its `size` negative; point it at the bytes";
  }
  return MistakeInHeader(options.header, options.header_size);
}

neap_status Request::Compose(Segments payload, const neap_reply_options& options,
                             Answer& answer) const {
  static_assert(int{NEAP_REPLY_BORROW} == NEAP_SEND_BORROW &&
                int{NEAP_REPLY_HAND_OVER} == NEAP_SEND_HAND_OVER);
  const bool error = options.flags == NEAP_REPLY_ERROR;
  if (!error) {
    size_t left = max_reply_size;
    for (const Segment& segment : payload) {
      if (segment.size > left) return NEAP_TOO_LARGE;
      left -= segment.size;
    }
  }
  answer = {error ? Kind::kError : Kind::kReply,
            error ? 0 : options.flags,
            options.tag,
            {options.header, options.header_size},
            payload};
  return NEAP_OK;
}

Ticket::Ticket(const Request& request, std::shared_ptr<Mailbox> mailbox)
    : Request(request),
      mailbox_(std::move(mailbox)),
      answered_(!request.open),
      abandoned_(request.cancelled) {
  server = nullptr;
}

void Ticket::Store(const Answer& answer) {
  const bool copy = answer.send_flags == 0;
  size_t size = copy ? SizeOf(answer.payload) : 0;
  if (answer.kind == Kind::kError) size = std::min<size_t>(size, NEAP_MAX_ERROR);
  bytes_.reserve(answer.header.size + size);
  const auto append = [&](const std::byte* data, size_t count) {
    bytes_.insert(bytes_.end(), data, data + count);
  };
  if (copy) {
    segments_.assign(size != 0 ? 1 : 0, {bytes_.data() + answer.header.size, size});
  } else {
    segments_.assign(answer.payload.begin(), answer.payload.end());
  }
  append(static_cast<const std::byte*>(answer.header.data), answer.header.size);
  ForEachPiece(answer.payload, 0, size, append);
  answer_ = {
      answer.kind, answer.send_flags, answer.tag, {bytes_.data(), answer.header.size}, segments_};
}

neap_status Ticket::Post(const Answer& answer) {
  if (answered_.exchange(true, std::memory_order_acquire)) return NEAP_NOT_FOUND;
  absl::Cleanup undo = [&] { answered_.store(false, std::memory_order_release); };
  Store(answer);
  std::move(undo).Cancel();
  return mailbox_->Post(*this) ? NEAP_OK : NEAP_CLOSED;
}

void Ticket::Release() {
  if (!answered_.exchange(true, std::memory_order_acquire)) mailbox_->Post(*this);
  Unref();
}

// The poster's reference keeps the ticket, and so this mailbox, alive until it returns.
bool Mailbox::Post(Ticket& ticket) {
  uintptr_t top = top_.load(std::memory_order_relaxed);
  do {
    if (top == kShut) return false;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    ticket.next_ = IsTicket(top) ? reinterpret_cast<Ticket*>(top) : nullptr;
  } while (!top_.compare_exchange_weak(top, reinterpret_cast<uintptr_t>(&ticket),
                                       std::memory_order_release, std::memory_order_relaxed));
  if (top == kArmed) {
    const std::scoped_lock lock(mutex_);
    if (wake_) wake_();
  }
  return true;
}

bool Mailbox::Arm() {
  uintptr_t top = kEmpty;
  return top_.compare_exchange_strong(top, kArmed, std::memory_order_relaxed) || !IsTicket(top);
}

void Mailbox::Collect(bool last, const std::function<void(Ticket&)>& visit) {
  if (last) {
    const std::scoped_lock lock(mutex_);
    wake_ = nullptr;
  } else if (!has_mail()) {
    return;
  }
  const uintptr_t top = top_.exchange(last ? kShut : kEmpty, std::memory_order_acquire);
  Ticket* oldest = nullptr;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  for (auto* ticket = IsTicket(top) ? reinterpret_cast<Ticket*>(top) : nullptr; ticket != nullptr;)
    ticket = std::exchange(ticket->next_, std::exchange(oldest, ticket));
  while (oldest != nullptr) visit(*std::exchange(oldest, oldest->next_));
}

}  // namespace neap::core::calls
