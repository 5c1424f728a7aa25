#include "transports/verbs/move_queue.h"

#include <algorithm>
#include <utility>

namespace neap::transports::verbs {
namespace {

// It fits one packet on any path.
constexpr size_t kSmallestMtu = 256;

}  // namespace

void MoveQueue::Cursor::Advance(size_t size) {
  left_ -= size;
  offset_ += size;
  for (; left_ != 0 && offset_ >= segments_[0].size; segments_ = segments_.subspan(1)) {
    offset_ -= segments_[0].size;
  }
}

void MoveQueue::Cursor::Read(core::Segment bytes) {
  core::CopySegments({&bytes, 1}, 0, segments_, offset_, bytes.size);
  Advance(bytes.size);
}

void MoveQueue::Cursor::Write(core::Segment bytes) {
  core::CopySegments(segments_, offset_, {&bytes, 1}, 0, bytes.size);
  Advance(bytes.size);
}

bool MoveQueue::Add(uint64_t transfer, bool write, core::Body& local, core::RemoteKey remote) {
  NEAP_ASSERT(local.size() != 0);
  Move* move = pool_.environment().memory.New<Move>(local).release();
  if (move == nullptr) return false;
  move->remote = remote;
  move->transfer = transfer;
  move->write = write;
  unposted_.PushBack(move->hook);
  return true;
}

int MoveQueue::Post() {
  while (Move* move = unposted_.front()) {
    // The device would hold back a READ beyond the limit, and every SEND behind it.
    if (!move->write && reads_ == max_reads_) break;
    Send* send = sends_.TakeSlotForPiece();
    if (send == nullptr) break;
    ibv_send_wr request{.sg_list = pool_.scratch().entries.data(),
                        .opcode = move->write ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ};
    if (!Stage(*move, *send, request)) {
      pool_.Free(*send);
      break;
    }
    request.wr.rdma = {move->remote.address, move->remote.key};
    move->remote.address += send->size;
    if (!move->write) ++reads_;
    if (move->posted.left() == 0) {
      EndLoan();
      posted_.PushBack(unposted_.PopFront()->hook);
    }
    if (const int error = sends_.PostPiece(*send, request)) return error;
  }
  return 0;
}

bool MoveQueue::Stage(Move& move, Send& send, ibv_send_wr& request) {
  size_t size = move.posted.left();
  // Soft-RoCE can report success for a READ that stopped between two packets, and only then fail
  // the queue pair. So there a last piece of one packet vouches for those before it.
  if (!move.write && size > kSmallestMtu && pool_.domain().is_soft_roce()) size -= kSmallestMtu;
  size = std::min(size, sends_.max_piece_size());

  const core::Segment rest = move.posted.rest_of_segment();
  // Short segments are gathered, or each would take a work request.
  if (rest.size >= std::min(size, kPageSize)) send.registration = FindRegistration(move, rest);
  if (send.registration == nullptr) return StageCopy(move, size, send, request);
  ++send.registration->users;
  send.size = std::min({size, rest.size, send.registration->Covered(rest.data)});
  request.sg_list[request.num_sge++] = send.registration->Describe(rest.data, send.size);
  move.posted.Advance(send.size);
  return true;
}

bool MoveQueue::StageCopy(Move& move, size_t size, Send& send, ibv_send_wr& request) {
  const size_t max_pages = move.write ? pool_.max_entries() : pool_.max_read_entries();
  size = std::min(size, max_pages * kPageSize);
  if (!sends_.TakePages(send, core::RoundUp(size, kPageSize) / kPageSize, sends_.waiting())) {
    return false;
  }
  send.size = size;
  for (std::byte* page : pool_.PagesOf(send)) {
    const core::Segment bytes{page, std::min(size, kPageSize)};
    move.write ? move.posted.Read(bytes) : move.posted.Advance(bytes.size);
    request.sg_list[request.num_sge++] = pool_.pinned().Describe(bytes.data, bytes.size);
    size -= bytes.size;
  }
  return true;
}

Registry::Entry* MoveQueue::FindRegistration(const Move& move, core::Segment rest) {
  if (loan_ != nullptr && loan_->Covered(rest.data) != 0) return loan_;
  EndLoan();
  Registry& registry = pool_.environment().registry;
  if (Registry::Entry* entry = registry.Find(pool_.pd(), rest)) return entry;
  if (rest.size < pool_.environment().options.min_loan) return nullptr;
  return loan_ = registry.Borrow(pool_.pd(), rest, move.write ? 0 : IBV_ACCESS_LOCAL_WRITE);
}

void MoveQueue::EndLoan() {
  if (loan_ != nullptr) pool_.environment().registry.Release(*std::exchange(loan_, nullptr));
}

void MoveQueue::OnPiece(const Send& send, ibv_wc_status status) {
  if (failed_) return;
  Move& move = *(posted_.empty() ? unposted_ : posted_).front();
  if (!move.write) --reads_;
  if (status != IBV_WC_SUCCESS) {
    failed_ = true;
    EndLoan();
    // Any other failure is the link's, and the transfer may be tried again on the next.
    if (status != IBV_WC_REM_ACCESS_ERR) return;
    move.result = core::Moved::kDenied;
  } else if (move.write || send.page_count == 0) {
    move.completed.Advance(send.size);
  } else {
    size_t left = send.size;
    for (const std::byte* page : pool_.PagesOf(send)) {
      move.completed.Write({page, std::min(left, kPageSize)});
      left -= std::min(left, kPageSize);
    }
  }
  if (!failed_ && move.completed.left() != 0) return;
  move.hook.Unlink();
  ended_.PushBack(move.hook);
}

std::optional<MoveQueue::Ended> MoveQueue::TakeEnded() {
  Move* move = ended_.front();
  if (move == nullptr) return std::nullopt;
  const Ended ended{move->transfer, move->result};
  delete move;
  return ended;
}

void MoveQueue::Clear() {
  EndLoan();
  for (core::List<Move>* list : {&unposted_, &posted_, &ended_}) {
    while (Move* move = list->PopFront()) delete move;
  }
}

}  // namespace neap::transports::verbs
