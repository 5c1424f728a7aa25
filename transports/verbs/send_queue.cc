#include "transports/verbs/send_queue.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace neap::transports::verbs {
namespace {

constexpr size_t kCacheLine = 64;

// What a link's moves may have in flight: 80 microseconds at 100 Gbit/s.
constexpr size_t kMoveBytes = core::kMiB;
// What an urgent frame may find ahead of it: 0.2 ms at 10 Gbit/s, and 20 microseconds at 100.
// Frames and moves get half each if there are both.
constexpr size_t kShortQueueBytes = 256 * core::kKiB;

// From a fragment's payload to the end of the segment that it starts in.
core::Segment RestOfSegment(const core::OutFrame& frame) {
  size_t offset = frame.offset;
  const core::Segment* segment = frame.body->segments().data();
  for (; offset >= segment->size; ++segment) offset -= segment->size;
  return {static_cast<const std::byte*>(segment->data) + offset, segment->size - offset};
}

// The peer may say that it has these bytes, and the application revoke them, before the SEND
// completes. So they are copied.
bool IsOfExposure(const core::OutFrame& frame) {
  core::FrameHeader header;
  std::memcpy(static_cast<void*>(&header), frame.segments[0].data, sizeof header);
  return core::IsOfRead(header);
}

}  // namespace

SendQueue::~SendQueue() {
  Abandon();
  attachment_.reset();
  if (status_ != nullptr) {
    pool_.environment().memory.records().Free(status_, NEAP_RECORD_CONNECTION_STATUS);
  }
}

void SendQueue::Bind(ibv_qp* qp, const ibv_qp_cap& capacity) {
  qp_ = qp;
  depth_ = std::min(capacity.max_send_wr, pool_.environment().options.sends_in_flight);
  pool_.LimitInline(capacity.max_inline_data);
}

bool SendQueue::reads_bodies() const {
  for (const Send* send = oldest_; send != nullptr; send = send->next) {
    if (send->body) return true;
  }
  return false;
}

bool SendQueue::uses_application_bytes() const {
  for (const Send* send = oldest_; send != nullptr; send = send->next) {
    if (send->body && send->body->storage == core::Body::Storage::kBorrowed) return true;
  }
  return piece_count_ != 0;
}

size_t SendQueue::frame_room() const {
  if (!short_) return SIZE_MAX;
  const size_t limit = kShortQueueBytes / (piece_count_ != 0 ? 2 : 1);
  return limit - std::min<size_t>(limit, frame_bytes_);
}

// Signalling within a long chain lets the link refill before it has run dry.
bool SendQueue::signal_due() const {
  return unsignalled_ + 1 >= depth_ / 2 || count_ + 1 == depth_ ||
         (short_ && unsignalled_bytes_ >= kShortQueueBytes / 4);
}

core::Room SendQueue::room(size_t frame_size) const {
  const size_t pages = pool_.page_share() - std::min<size_t>(pool_.page_share(), page_count_);
  const size_t frames = std::min(depth_ - count_, window_.room());
  return {.bytes = std::min(
              {frames * frame_size, std::max(pages * kPageSize, frame_size), frame_room()}),
          .frames = frames};
}

SendQueue::Result SendQueue::Post(std::span<const core::OutFrame> frames, uint8_t grant) {
  SendPool::Scratch& scratch = pool_.scratch();
  size_t taken = 0;
  bool holds = false;  // The chain's unsignalled end holds more than slots.
  for (; taken < frames.size() && count_ < depth_ && window_.room() != 0; ++taken) {
    const bool busy = waiting() || holds;
    if ((busy || taken != 0) && count_ >= pool_.slot_share()) break;
    // Short frames are what the queue is kept short for.
    if (frame_room() == 0 && frames[taken].size > kPageSize) break;
    Send* send = pool_.TakeSlot(*this);
    if (send == nullptr) break;
    ibv_send_wr& request = scratch.requests[taken];
    request = {.sg_list = &scratch.entries[taken * pool_.max_entries()]};
    if (!Stage(frames[taken], busy, *send, request)) {
      pool_.Free(*send);
      break;
    }
    if (const core::OutFrame& frame = frames[taken];
        lender_ && frame.body == lender_.get() &&
        frame.offset + frame.size - core::kFrameHeaderSize == lender_->size()) {
      EndLoan();
    }
    if ((request.send_flags & IBV_SEND_INLINE) == 0) send->size = frames[taken].size;
    frame_bytes_ += send->size;
    unsignalled_bytes_ += send->size;
    Append(*send, request, signal_due());
    AddUpdate(request, grant, window_.Spend());
    holds = unsignalled_ != 0 && (holds || (request.send_flags & IBV_SEND_INLINE) == 0);
  }
  if (ring_head_ == ring_tail_) ReleaseOwnPage();
  if (taken == 0) return {};

  if (holds || taken < frames.size() || !pool_.slots_plentiful()) {
    scratch.requests[taken - 1].send_flags |= IBV_SEND_SIGNALED;
    unsignalled_ = unsignalled_bytes_ = 0;
  }
  return {taken, Ring(scratch.requests.data(), taken)};
}

SendQueue::Result SendQueue::PostUpdate(uint8_t grant) {
  // A peer can ask for many, and then take none.
  const bool has_room = count_ < depth_ && (!waiting() || count_ < pool_.slot_share());
  Send* send = has_room ? pool_.TakeSlot(*this) : nullptr;
  if (send == nullptr) return {};
  ibv_send_wr request{};
  Append(*send, request, signal_due() || !pool_.slots_plentiful());
  AddUpdate(request, grant, false);
  return {1, Ring(&request, 1)};
}

bool SendQueue::SignalEnd() {
  if (unsignalled_ == 0) return true;
  // There is room, since a SEND that fills the queue is signalled. Receivers ignore empty ones.
  Send* send = pool_.TakeSlot(*this);
  if (send == nullptr) return false;
  ibv_send_wr request{.opcode = IBV_WR_SEND};
  Append(*send, request, true);
  return Ring(&request, 1) == 0;
}

size_t SendQueue::max_piece_size() const { return (short_ ? kShortQueueBytes : kMoveBytes) / 4; }

Send* SendQueue::TakeSlotForPiece() {
  const size_t limit = short_ ? kShortQueueBytes / (frame_bytes_ != 0 ? 2 : 1) : kMoveBytes;
  if (count_ == depth_ || piece_count_ >= depth_ / 2 || piece_bytes_ >= limit ||
      (waiting() && count_ >= pool_.slot_share())) {
    return nullptr;
  }
  return pool_.TakeSlot(*this);
}

// Each is signalled, so that a refusal names its own piece.
int SendQueue::PostPiece(Send& send, ibv_send_wr& request) {
  send.piece = true;
  ++piece_count_;
  piece_bytes_ += send.size;
  Append(send, request, true);
  return Ring(&request, 1);
}

bool SendQueue::TakePages(Send& send, size_t count, bool waiting) {
  if ((waiting && page_count_ + count > pool_.page_share()) ||
      !pool_.TakePages(send, count, !waiting)) {
    return false;
  }
  page_count_ += count;
  return true;
}

bool SendQueue::Stage(const core::OutFrame& frame, bool waiting, Send& send, ibv_send_wr& request) {
  if (frame.size <= pool_.max_inline()) {
    SendPool::Scratch& scratch = pool_.scratch();
    const size_t position = &request - scratch.requests.data();
    const core::Segment bytes{&scratch.inline_bytes[position * kMaxInline], frame.size};
    core::CopySegments({&bytes, 1}, 0, frame.segments, 0, frame.size);
    request.sg_list[request.num_sge++] = {.addr = reinterpret_cast<uintptr_t>(bytes.data),
                                          .length = static_cast<uint32_t>(frame.size)};
    request.send_flags = IBV_SEND_INLINE;
    return true;
  }

  send.block = pool_.device_memory().Stage(frame, request.sg_list[0]);
  if (send.block.size != 0) {
    request.num_sge = 1;
    return true;
  }

  const size_t size = frame.size - core::kFrameHeaderSize;
  const core::Segment rest = frame.body != nullptr ? RestOfSegment(frame) : core::Segment{};
  if (rest.size != 0 && rest.size >= size && !IsOfExposure(frame)) {
    send.registration = pool_.environment().registry.Find(pool_.pd(), {rest.data, size});
    if (send.registration == nullptr && frame.body->storage == core::Body::Storage::kBorrowed) {
      send.registration = FindLoan(*frame.body, rest, size);
    }
    if (send.registration != nullptr) {
      ++send.registration->users;  // Before Copy(), which may evict what has none.
      if (!Copy(frame, core::kFrameHeaderSize, waiting, send, request)) return false;
      send.body = core::BodyRef(*frame.body);
      request.sg_list[request.num_sge++] = send.registration->Describe(rest.data, size);
      return true;
    }
  }
  return Copy(frame, frame.size, waiting, send, request);
}

// One message at a time has a loan: two that took turns would be registered for each fragment.
Registry::Entry* SendQueue::FindLoan(core::Body& body, core::Segment rest, size_t size) {
  if (lender_.get() == &body && loan_->Covered(rest.data) < size) EndLoan();
  if (loan_ == nullptr && rest.size >= pool_.environment().options.min_loan) {
    loan_ = pool_.environment().registry.Borrow(pool_.pd(), rest, 0);
    if (loan_ == nullptr) return nullptr;
    lender_ = core::BodyRef(body);
  }
  return lender_.get() == &body ? loan_ : nullptr;
}

void SendQueue::EndLoan() {
  if (loan_ == nullptr) return;
  pool_.environment().registry.Release(*std::exchange(loan_, nullptr));
  lender_.reset();
}

// Copies the first `size` bytes of the frame to registered memory.
bool SendQueue::Copy(const core::OutFrame& frame, size_t size, bool waiting, Send& send,
                     ibv_send_wr& request) {
  std::array<core::Segment, kMaxFramePages + 1> pieces;
  size_t count = 0;
  size_t left = size;
  const uint32_t ring_head = ring_head_;
  if (std::byte* place = TakeFromOwnPage(size % kPageSize)) {
    pieces[count++] = {place, size % kPageSize};
    left -= size % kPageSize;
  }
  if (const size_t pages = core::RoundUp(left, kPageSize) / kPageSize; pages != 0) {
    if (!TakePages(send, pages, waiting)) {
      ring_head_ = ring_head;
      return false;
    }
    for (std::byte* page : pool_.PagesOf(send)) {
      pieces[count] = {page, std::min(left, kPageSize)};
      left -= pieces[count++].size;
    }
  }
  const core::Segments copy(pieces.data(), count);
  core::CopySegments(copy, 0, frame.segments, 0, size);
  for (const core::Segment& piece : copy) {
    request.sg_list[request.num_sge++] = pool_.pinned().Describe(piece.data, piece.size);
  }
  return true;
}

std::byte* SendQueue::TakeFromOwnPage(size_t size) {
  if (size == 0) return nullptr;
  if (own_page_ == nullptr) {
    if (status_ == nullptr) {
      status_ = pool_.environment().memory.records().Allocate(NEAP_RECORD_CONNECTION_STATUS);
      if (status_ == nullptr) return nullptr;
      attachment_ = pool_.pinned().pages().NewAttachment(1, static_cast<uint64_t*>(status_));
    }
    if (!attachment_) return nullptr;
    const std::span pages = attachment_->Acquire();
    if (pages.empty()) return nullptr;
    own_page_ = pages[0];
  }
  size = core::RoundUp(size, kCacheLine);
  const size_t until_wrap = kPageSize - ring_head_ % kPageSize;
  const uint32_t start = ring_head_ + (size > until_wrap ? until_wrap : 0);
  const uint32_t end = start + size;
  if (end - ring_tail_ > kPageSize) return nullptr;
  ring_head_ = end;
  return own_page_ + start % kPageSize;
}

void SendQueue::ReleaseOwnPage() {
  if (std::exchange(own_page_, nullptr) != nullptr) attachment_->Release(pool_.environment().Now());
}

void SendQueue::AddUpdate(ibv_send_wr& request, uint8_t grant, bool asks) {
  request.opcode = IBV_WR_SEND_WITH_IMM;
  request.imm_data = window_.TakeUpdate(grant, asks).Encode();
}

void SendQueue::Append(Send& send, ibv_send_wr& request, bool signalled) {
  request.wr_id = WorkId(Work::kSend, pool_.NumberOf(send));
  if (signalled) {
    request.send_flags |= IBV_SEND_SIGNALED;
    unsignalled_bytes_ = 0;
  }
  unsignalled_ = signalled ? 0 : unsignalled_ + 1;
  send.ring_end = ring_head_;
  (newest_ == nullptr ? oldest_ : newest_->next) = &send;
  newest_ = &send;
  ++count_;
}

// For the end of the queue, which is not posted yet. False if there are too few pages.
bool SendQueue::MoveInlineToPages(std::span<ibv_send_wr> requests) {
  for (ibv_send_wr& request : requests) {
    if ((request.send_flags & IBV_SEND_INLINE) == 0) continue;
    Send& send = pool_.at(SlotOf(request.wr_id));
    if (!TakePages(send, 1, /*waiting=*/false)) return false;
    const size_t position = &request - pool_.scratch().requests.data();
    std::byte* page = pool_.PagesOf(send)[0];
    std::memcpy(page, &pool_.scratch().inline_bytes[position * kMaxInline],
                request.sg_list->length);
    *request.sg_list = pool_.pinned().Describe(page, request.sg_list->length);
    request.send_flags &= ~unsigned{IBV_SEND_INLINE};
  }
  requests.back().send_flags |= IBV_SEND_SIGNALED;
  unsignalled_ = unsignalled_bytes_ = 0;
  return true;
}

// Returns an errno. Requests that were refused stay in the queue, and go with it.
int SendQueue::Ring(ibv_send_wr* chain, size_t length) {
  for (size_t index = 1; index < length; ++index) chain[index - 1].next = &chain[index];
  pool_.environment().stats().writes.Add(length);
  ibv_send_wr* refused = nullptr;
  int error = std::abs(ibv_post_send(qp_, chain, &refused));
  if (error == EINVAL && refused != nullptr && (refused->send_flags & IBV_SEND_INLINE) != 0) {
    // The provider takes less than its driver has promised, so neither can be believed.
    pool_.LimitInline(0);
    if (MoveInlineToPages({refused, chain + length})) {
      ibv_send_wr* rest = std::exchange(refused, nullptr);
      error = std::abs(ibv_post_send(qp_, rest, &refused));
    }
  }
  stuck_ = stuck_ || error != 0 || refused != nullptr;
  return error == 0 && refused != nullptr ? EIO : error;
}

void SendQueue::Complete(const Send& send) {
  for (bool last = false; !last;) {
    Send& done = *oldest_;
    last = &done == &send;
    oldest_ = done.next;
    ring_tail_ = done.ring_end;
    page_count_ -= done.page_count;
    (done.piece ? piece_bytes_ : frame_bytes_) -= done.size;
    if (done.piece) --piece_count_;
    --count_;
    pool_.Free(done);
  }
  unsignalled_ = std::min(unsignalled_, count_);  // Failed SENDs complete even if unsignalled.
  if (ring_head_ == ring_tail_) ReleaseOwnPage();
  if (oldest_ != nullptr) return;
  newest_ = nullptr;
  ring_head_ = ring_tail_ = 0;
  fence_.Pass();
}

void SendQueue::Abandon() {
  if (newest_ != nullptr) Complete(*newest_);
}

void SendQueue::FenceBodies() {
  EndLoan();
  for (Send* send = oldest_; send != nullptr; send = send->next) {
    if (send->body) send->body.ResetBehind(pool_.environment().registry.Raise(fence_));
  }
}

}  // namespace neap::transports::verbs
