#include "transports/shm/shm_link.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "core/base/try_heap.h"
#include "transports/shm/records.h"

namespace neap::transports::shm {
namespace {

using core::FrameHeader;
using core::FrameType;
using core::kKiB;
using core::OutFrame;

// Any frame but a fragment fits its ring whole, so none is ever reassembled.
constexpr size_t kSmallFrameSize = MaxPayload(kSmallRingSize);
static_assert(kSmallFrameSize >= sizeof(core::RecordHeader) + NEAP_MAX_HEADER + 4 * kKiB);
constexpr size_t kFrameSize = 64 * kKiB;
constexpr size_t kFragmentSize = 256 * kKiB;
// A fragment crosses as smaller fragments, so that the reader copies one while the writer copies
// the next. At this size each costs a few percent of its copy.
constexpr size_t kPieceSize = 32 * kKiB;
// A write of up to this much prefers the small ring, which needs no lock and stays in the cache.
// So acks and a trickle of messages do not keep a larger ring alive.
constexpr size_t kLightWrite = 512;
// What counts as one message against the quota of a pass.
constexpr size_t kBytesPerQuota = 2 * kKiB;
// The quota of a link that is late.
constexpr size_t kLateQuota = 128;
// A block counts against the quota with one part in this many of its bytes.
constexpr size_t kBlockDiscount = 8;
// More than a socket of the usual size holds.
constexpr size_t kMostNotices = 1024;

uint32_t NameIn(core::Segments segments, size_t offset) {
  core::HandOverFrame::Name name = 0;
  const core::Segment to{&name, sizeof name};
  core::CopySegments({&to, 1}, 0, segments, offset, sizeof name);
  return name;
}

// The writer fills one share of a ring while the reader works on another.
size_t ShareOf(const RingEnd& ring) { return std::max(ring.capacity() / 4, kSmallRingSize); }

constexpr const char* kNoMemory = "no memory for a link's rings; raise memory.budget";
// Only the first release does this, and only where pages are large.
constexpr const char* kPartPages =
    "its rings are not whole pages of this machine; make its shm.ring_size a multiple of 256KiB";
constexpr const char* kNoDescriptors = "out of file descriptors; raise the limit (ulimit -n)";

}  // namespace

absl::Status ShmLink::Start(uint64_t dialler_id) {
  if (side_ == kDialler) {
    if (absl::Status status = Offer(dialler_id); !status.ok()) return status;
  }
  return context_.loop.Add(socket_.get(), EPOLLIN, *this);
}

absl::Status ShmLink::Offer(uint64_t dialler_id) {
  const core::LinkMemory memory = context_.memory;
  if (!context_.offer) {
    const absl::StatusOr<Setup> made =
        MakeOffer(context_.ring_size, memory.factory(), memory.clock());
    if (!made.ok()) return made.status();
    context_.offer = *made;
  }
  const Setup offer = *context_.offer;
  Descriptor memfd;
  absl::StatusOr<SharedFile> file = SharedFile::Create(offer, memfd);
  if (!file.ok()) return file.status();
  duplex_ = Duplex::Create(memory, context_.pool, *std::move(file), side_);
  if (duplex_) return SendSetup(socket_, offer, memfd, dialler_id);
  memory.stats().links_dropped_for_memory.Add();
  return core::Fail(NEAP_NO_MEMORY, kNoMemory);
}

void ShmLink::OnSetup() {
  Setup setup;
  Descriptor memfd;
  switch (ReceiveSetup(socket_, setup, memfd)) {
    case Arrival::kNothing:
      return;
    case Arrival::kClosed:
      return handler()->OnClosed(
          "closed by the other end during the set-up; see its shm.allowed_users and memory.budget");
    case Arrival::kMalformed:
      return handler()->OnViolation("it does not start with Neap's shared-memory set-up");
    case Arrival::kNoDescriptors:
      context_.memory.stats().descriptor_shortages.Add();
      context_.logger.Warn(absl::StrCat("cannot let a peer in: ", kNoDescriptors));
      return handler()->OnClosed(kNoDescriptors);
    case Arrival::kSetup:
      break;
  }
  if (setup.version != kLayoutVersion) {
    // So that the dialler, too, can name both versions.
    if (side_ == kAcceptor) SendSetup(socket_, {}, Descriptor()).IgnoreError();
    handler()->OnViolation(absl::StrCat("it has version ", setup.version,
                                        " of the shared-memory layout, and this node version ",
                                        kLayoutVersion, "; upgrade the older, or allow tcp"));
  } else if (side_ == kAcceptor) {
    OnOffer(setup, memfd);
  } else {
    OnAnswer(setup);
  }
}

void ShmLink::OnOffer(const Setup& offer, const Descriptor& memfd) {
  absl::StatusOr<SharedFile> file = SharedFile::Open(memfd, offer);
  if (core::CodeOf(file.status()) == NEAP_INVALID_ARGUMENT) {
    return handler()->OnViolation(std::string(file.status().message()));
  }
  if (offer.ring_size % RingSizeStepHere() != 0) return handler()->OnClosed(kPartPages);
  if (file.ok()) duplex_ = Duplex::Create(context_.memory, context_.pool, *std::move(file), side_);
  if (!duplex_) {
    context_.memory.stats().links_dropped_for_memory.Add();
    return handler()->OnClosed(kNoMemory);
  }
  const Setup answer{.ring_size = std::min<uint32_t>(offer.ring_size, context_.ring_size)};
  if (const absl::Status status = SendSetup(socket_, answer, Descriptor()); !status.ok()) {
    return handler()->OnClosed(std::string(status.message()));
  }
  duplex_->Start(answer.ring_size);
  open_ = true;
  Unpark();
}

void ShmLink::OnAnswer(const Setup& answer) {
  if (!IsRingSize(answer.ring_size) || answer.ring_size > context_.ring_size) {
    return handler()->OnViolation("it answers with a ring size that was not offered");
  }
  if (answer.ring_size % RingSizeStepHere() != 0) return handler()->OnClosed(kPartPages);
  duplex_->Start(answer.ring_size);
  open_ = true;
  Unpark();
  handler()->OnOpen();
}

ShmLink::~ShmLink() {
  Close();
  if (hold_hook.linked()) context_.orphans.PushBack(duplex_.release()->hook);
}

core::LinkLimits ShmLink::limits() const {
  return {.frame_size = kFrameSize,
          .fragment_size = kFragmentSize,
          .checksums = false,
          .can_fail_silently = false,
          .lends_blocks = true,
          .local = true};
}

core::Room ShmLink::room() const {
  return {.bytes = room_, .frame_size = room_ > kSmallRingSize ? room_ : kSmallFrameSize};
}

void ShmLink::Close() {
  if (!socket_.valid()) return;
  context_.loop.Remove(socket_.get(), *this);
  HangUp(std::move(socket_));
  open_ = false;
  poll_hook.Unlink();
  rest_.reset();
  lender_.reset();
  borrower_.reset();
}

void ShmLink::OnReady(uint32_t events) {
  if (!open_) {
    // The set-up has been read, and will not come again.
    if (!core::TryHeap([&] { OnSetup(); })) handler()->OnClosed(core::kOutOfHeap);
    return;
  }
  ReadNotice();
  hung_up_ |= (events & (EPOLLHUP | EPOLLERR)) != 0;
  Unpark();
  Poll();
}

// False if there was none.
bool ShmLink::ReadNotice() {
  BlockOffer offer;
  Descriptor memfd;
  const Notice notice = ReceiveNotice(socket_, offer, memfd);
  context_.stats.reads.Add();
  hung_up_ |= notice == Notice::kClosed;
  if (notice == Notice::kOffer) {
    if (MakeBorrower() != nullptr) borrower_->OnOffer(offer, memfd);
    handler()->OnCanBorrow(borrower_ && borrower_->has_all());
  }
  return notice == Notice::kOffer || notice == Notice::kBell;
}

Borrower* ShmLink::MakeBorrower() {
  if (!borrower_) borrower_ = context_.memory.New<Borrower>(context_.blocks, duplex_->returned());
  return borrower_.get();
}

core::BlockPtr ShmLink::NewSharedBlock(size_t size, size_t room, size_t most) {
  if (!lender_)
    lender_ = context_.memory.New<Lender>(context_.blocks, context_.loans, socket_,
                                          duplex_->peer_returned());
  return lender_ ? lender_->Take(size, room, most) : nullptr;
}

bool ShmLink::Park() {
  if (hung_up_) return false;
  duplex_->Await(blocked_ ? kData | kRoom : kData);
  if (duplex_->HasRecord() || unblocked()) {
    duplex_->StopAwaiting();
    return false;
  }
  poll_hook.Unlink();
  return true;
}

[[gnu::noinline]] void ShmLink::RingBell() {
  // If this fails, the socket is full of bells already, or its closing will be reported.
  const char bell = 0;
  send(socket_.get(), &bell, sizeof bell, MSG_NOSIGNAL);
  context_.stats.writes.Add();
}

[[gnu::hot]] bool ShmLink::Poll() {
  if (context_.quota == 0 || !handler()->CanReceive()) return false;
  Receive();
  if (!open_) return true;
  if (hung_up_) [[unlikely]] {
    // The peer's last frames count, so they come first.
    if (!duplex_->HasRecord()) handler()->OnClosed("closed by the other end");
  } else if (unblocked()) {
    blocked_ = false;
    if (rest_) Write({});
    if (!blocked_) handler()->OnWritable();
  }
  return true;
}

bool ShmLink::CatchUp() {
  if (!duplex_->HasRecord() || !handler()->Insist()) return false;
  context_.quota = kLateQuota;
  return Poll();
}

void ShmLink::Receive() {
  Record record;
  RingReader::Found found = duplex_->Pop(record);
  const bool was_caught_up = std::exchange(caught_up_, found == RingReader::Found::kNothing);
  if (caught_up_) return;
  active_ = true;
  // Looking behind a lone frame is a cache miss that can wait until its reply has left.
  const bool just_one = was_caught_up && context_.loop.spinning();
  bool released = false;
  for (; found != RingReader::Found::kNothing; found = duplex_->Pop(record)) {
    if (found == RingReader::Found::kNonsense) [[unlikely]] {
      return handler()->OnViolation("a record is longer than its ring");
    }
    if (!Deliver(record, released)) return;
    const RingReader& ring = duplex_->latest_reader();
    if (just_one || ring.held() >= ShareOf(ring) || context_.quota == 0 ||
        !handler()->CanReceive()) {
      break;
    }
  }
  duplex_->Serve();
  if (released) Notify(kRoom);
}

// False if that closed the link.
bool ShmLink::Deliver(const Record& record, bool& released) {
  FrameHeader header;
  if (!handler()->OnHeader(record.head, header)) return false;
  if (header.length != record.size) [[unlikely]] {
    handler()->OnViolation("a frame and its record differ in length");
    return false;
  }
  const bool in_place = header.type == FrameType::kPacked;
  if (in_place) context_.holding.PushBack(hold_hook);
  const size_t cost = std::max<size_t>(in_place ? core::PackedFrame::From(header).count : 0,
                                       record.size / kBytesPerQuota);
  context_.quota -= std::min(context_.quota, std::max<size_t>(cost, 1));
  if (header.type != FrameType::kHandOver) [[likely]] {
    handler()->OnPayload(header, record.payload());
  } else {
    DeliverBlock(header, record);
  }
  if (!open_) return false;
  // The core has copied any other kind of frame by now.
  RingReader& ring = duplex_->latest_reader();
  if (!in_place && ring.held() == RecordSize(record.size)) {
    ring.Release();
    released = true;
  }
  return true;
}

void ShmLink::DeliverBlock(const FrameHeader& header, const Record& record) {
  const uint32_t name = NameIn(record.payload(), 0);
  const size_t size = core::HandOverFrame::From(header).payload_size;
  // Its offer was sent first, so it is in the socket unless that has been read.
  const auto known = [&] { return borrower_ && borrower_->Has(name); };
  for (size_t reads = 0; !known() && reads < kMostNotices && ReadNotice();) ++reads;
  // The application will read those bytes, so they count against the batch. But it gets several.
  context_.quota = core::Less(context_.quota, size / kBytesPerQuota / kBlockDiscount);
  core::BlockPtr block = known() ? borrower_->Borrow(name, size) : nullptr;
  if (!block && MakeBorrower() != nullptr) borrower_->Return(name);
  handler()->OnHandOver(header, record.payload(), std::move(block));
}

void ShmLink::Recycle() {
  if (!open_) return;
  duplex_->ReleaseAllRead();
  Notify(kRoom);
}

size_t ShmLink::Write(std::span<const OutFrame> frames) {
  if (blocked_ || !open_) return 0;
  size_t total = 0;
  size_t largest = rest_ ? rest_->size() : 0;
  for (const OutFrame& frame : frames) {
    total += frame.size + kLine;
    if (frame.body != nullptr) largest = std::max(largest, frame.body->size());
  }
  const bool light = !rest_ && total <= kLightWrite && duplex_->writer(kSmall).Fits(total);
  const Tier best = largest > ShareOf(duplex_->writer(kMedium)) ? kLarge : kMedium;
  tier_ = light ? kSmall : duplex_->Acquire(best);

  RingWriter& ring = duplex_->writer(tier_);
  size_t taken = 0;
  if (PushRest(ring)) {
    while (taken < frames.size() && !blocked_ && Push(ring, frames[taken])) ++taken;
  }
  duplex_->Release(tier_);
  if (blocked_ && tier_ < best) duplex_->Ask(best);
  Notify(kData);
  if (!light) room_ = ShareOf(ring);
  Unpark();  // For the answer, or for room.
  return taken;
}

[[gnu::hot]] bool ShmLink::TryWriteShort(const FrameHeader& header, core::Segment payload) {
  if (blocked_ || !open_ || kHeadSize + payload.size + kLine > kLightWrite) return false;
  RingWriter& ring = duplex_->writer(kSmall);
  if (!ring.Fits(payload.size)) return false;
  ring.Push(duplex_->TakeNumber(), &header, payload);
  Notify(kData);
  Unpark();
  return true;
}

bool ShmLink::Fits(RingWriter& ring, size_t size) {
  if (ring.Fits(size)) [[likely]]
    return true;
  blocked_ = true;
  // A frame that was made for a larger ring is made anew.
  awaited_size_ = size <= MaxPayload(ring.capacity()) ? size : 0;
  return false;
}

// True if the frame is taken. Part of a fragment may still have to wait.
bool ShmLink::Push(RingWriter& ring, const OutFrame& frame) {
  const size_t size = frame.size - kHeadSize;
  if (frame.body == nullptr) [[likely]] {
    if (!Fits(ring, size)) return false;
    ring.Push(duplex_->TakeNumber(), frame.segments[0].data, frame.segments, kHeadSize, size);
    if (*static_cast<const FrameType*>(frame.segments[0].data) == FrameType::kHandOver) [[unlikely]]
      lender_->OnLent(NameIn(frame.segments, kHeadSize));
    return true;
  }
  std::memcpy(&rest_header_, frame.segments[0].data, sizeof rest_header_);
  rest_ = core::BodyRef(*frame.body);
  rest_base_ = 0;
  if (PushRest(ring) || rest_header_.length != size) return true;
  rest_.reset();
  return false;
}

void ShmLink::LetGo(const core::Body& body) {
  if (rest_.get() != &body) return;
  core::BodyRef copy = context_.memory.NewBuffer(rest_header_.length);
  if (!copy) return;
  rest_base_ = core::OffsetOf(rest_header_);
  core::CopySegments(copy->segments(), 0, body.segments(), rest_base_, rest_header_.length);
  rest_ = std::move(copy);
}

// True if no rest is left.
bool ShmLink::PushRest(RingWriter& ring) {
  if (!rest_) return true;
  const size_t limit = std::min(kPieceSize, ShareOf(ring) / core::kPageSize * core::kPageSize);
  while (rest_header_.length != 0) {
    const FrameHeader piece = core::FrontOf(rest_header_, limit);
    if (!Fits(ring, piece.length)) return false;
    ring.Push(duplex_->TakeNumber(), &piece, rest_->segments(), core::OffsetOf(piece) - rest_base_,
              piece.length);
    rest_header_ = core::RestOf(rest_header_, piece.length);
  }
  rest_.reset();
  return true;
}

}  // namespace neap::transports::shm
