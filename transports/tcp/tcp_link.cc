#include "transports/tcp/tcp_link.h"

#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <array>
#include <bit>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstring>

#include "core/base/try_heap.h"
#include "transports/tcp/local_user.h"
#include "transports/tcp/round_trip.h"
#include "transports/users.h"

namespace neap::transports {
namespace {

using core::kFrameHeaderSize;
using core::kKiB;
using core::OutFrame;
using core::Segment;

static_assert(sizeof(Segment) == sizeof(iovec) &&
              offsetof(Segment, size) == offsetof(iovec, iov_len));

// Fragments are read straight into their message, a system call each. This size makes that cheap,
// and still gives the other flows a turn every few dozen microseconds.
constexpr size_t kFragmentSize = 256 * kKiB;
constexpr size_t kWriteSize = core::kMiB;
// Behind a fragment, just the next header is read: another fragment is likely, and whatever of it
// lands in the window has to be copied.
constexpr size_t kLookahead = 2 * kFrameHeaderSize + NEAP_MAX_HEADER;
constexpr int kReadsPerPass = 4;
// The links that are late share this much in a pass, within these bounds for each.
constexpr size_t kLateBytes = core::kMiB;
constexpr size_t kMinLateTurn = 4 * kKiB;
constexpr size_t kMaxLateTurn = 256 * kKiB;
// On a slow path a fragment takes about this long, so that acks come and other flows get a turn.
constexpr std::chrono::milliseconds kFragmentTime{50};
// With urgent traffic: the most in one write, unsent in the kernel, and (doubled by it) unread.
constexpr int kShortQueue = 2 * kFragmentSize;
// Fits that buffer even where net.core.rmem_max is the usual 208 KiB.
constexpr int kSafeWindow = 256 * kKiB;
// About half of that buffer is in flight, so up to this round trip it passes 1 GiB a second.
constexpr std::chrono::microseconds kShortPath{500};
// With only kShortQueue unsent, BBR loses a tenth of its rate on a long path.
constexpr int kLongPathUnsent = 2 * kShortQueue;

msghdr MessageOf(std::span<Segment> segments) {
  return {.msg_iov = reinterpret_cast<iovec*>(segments.data()), .msg_iovlen = segments.size()};
}

bool WouldBlock(int error) { return error == EAGAIN || error == EINTR; }

// If nothing listens on a port of this machine, the kernel may pick that very port for a dial. TCP
// then takes the socket's own SYN for a simultaneous open.
bool IsConnectedToItself(int socket) {
  sockaddr_in6 near{};
  sockaddr_in6 far{};
  socklen_t size = sizeof near;
  return getsockname(socket, reinterpret_cast<sockaddr*>(&near), &size) == 0 &&
         getpeername(socket, reinterpret_cast<sockaddr*>(&far), &size) == 0 &&
         std::memcmp(&near, &far, size) == 0;
}

}  // namespace

absl::Status TcpLink::Start() {
  awaiting_room_ = connecting_;
  if (!connecting_) SizeFragments();
  return context_.loop.Add(socket_.get(), connecting_ ? EPOLLIN | EPOLLOUT : EPOLLIN, *this);
}

core::LinkLimits TcpLink::limits() const {
  return {.frame_size = context_.window->fragment_size(), .fragment_size = kFragmentSize};
}

core::Room TcpLink::room() const {
  return {.bytes = short_queues_ ? size_t{kShortQueue} : kWriteSize,
          .fragment_size = fragment_pages_ * core::kPageSize};
}

void TcpLink::SizeFragments() {
  const size_t size = std::min(BytesSentIn(socket_.get(), kFragmentTime), kFragmentSize);
  fragment_pages_ =
      static_cast<uint8_t>(std::max<size_t>(std::bit_floor(size / core::kPageSize), 1));
}

// An urgent frame waits behind all that the kernel holds: unsent here, and unread over there.
void TcpLink::KeepQueuesShort() {
  short_queues_ = true;
  if (LeastRoundTrip(socket_.get()) > kShortPath) {
    // The receive buffer also bounds what is in flight, so it is left to the kernel, which sizes it
    // by what is read in a round trip. A size set here could not exceed net.core.rmem_max.
    SetOption(IPPROTO_TCP, TCP_NOTSENT_LOWAT, kLongPathUnsent);
    return;
  }
  SetOption(IPPROTO_TCP, TCP_NOTSENT_LOWAT, kShortQueue);
  // Only a smaller buffer bounds the unread bytes. But the kernel would then drop what it has
  // already offered the peer room for, and stall it for 200 ms. So the window shrinks first.
  int buffer = 0;
  socklen_t size = sizeof buffer;
  getsockopt(socket_.get(), SOL_SOCKET, SO_RCVBUF, &buffer, &size);
  if (buffer <= kSafeWindow) {
    SetOption(SOL_SOCKET, SO_RCVBUF, kShortQueue);
    return;
  }
  SetOption(IPPROTO_TCP, TCP_WINDOW_CLAMP, kSafeWindow);
  old_window_ = buffer;
}

void TcpLink::UseUpOldWindow(size_t read) {
  int unread = 0;
  if (read >= old_window_ && ioctl(socket_.get(), FIONREAD, &unread) == 0 &&
      unread <= kSafeWindow / 2) {
    old_window_ = 0;
    SetOption(SOL_SOCKET, SO_RCVBUF, kShortQueue);
    SetOption(IPPROTO_TCP, TCP_WINDOW_CLAMP, 2 * kShortQueue);
    return;
  }
  old_window_ -= std::min<size_t>(read, old_window_ - 1);
  // Under load, the kernel's own tuning lifts the clamp.
  if (read >= kSafeWindow / 8) SetOption(IPPROTO_TCP, TCP_WINDOW_CLAMP, kSafeWindow);
}

// These only tune, so a failure does no harm.
void TcpLink::SetOption(int level, int option, int value) {
  setsockopt(socket_.get(), level, option, &value, sizeof value);
}

bool TcpLink::IsSameUser() const {
  const std::optional<uid_t> user = LocalUserAt(socket_.get());
  return user && IsOwnUserOrRoot(*user);
}

void TcpLink::Close() {
  if (!socket_.valid()) return;
  context_.loop.Remove(socket_.get(), *this);
  HangUp(std::move(socket_));
  decoder_.Stop();
  turn_.Unlink();
  rest_.reset();
  if (context_.unfinished == this) context_.unfinished = nullptr;
  if (context_.latest == this) context_.latest = nullptr;
}

void TcpLink::Fail(int error) {
  std::string cause = "it has broken";  // This is short enough to need no heap.
  core::TryHeap([&] {
    cause = error == 0 ? "closed by the other end" : core::ErrnoText(error);
    if (decoder_.in_frame()) cause = "a frame is truncated (" + cause + ")";
  });
  if (decoder_.in_frame()) {
    handler()->OnTruncated(cause);
  } else {
    handler()->OnClosed(cause);
  }
}

void TcpLink::OnReady(uint32_t events) {
  if (connecting_) {
    OnConnected();
    return;
  }
  // Reading comes first: the peer's last frames count even if the socket takes no more.
  if ((events & ~EPOLLOUT) != 0) Read();
  if (!socket_.valid() || (events & EPOLLOUT) == 0) return;
  if (write_error_ == 0) WriteRest();
  if (write_error_ != 0) {
    if ((events & EPOLLIN) == 0) Fail(write_error_);
  } else if (!rest_) {
    AwaitRoom(false);
    handler()->OnWritable();
  }
}

void TcpLink::OnConnected() {
  int error = 0;
  socklen_t size = sizeof error;
  if (getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &error, &size) != 0) error = errno;
  if (error == 0 && IsConnectedToItself(socket_.get())) {
    // Unlike closing, this leaves nothing in TIME_WAIT on the server's port.
    const sockaddr nowhere{.sa_family = AF_UNSPEC};
    static_cast<void>(connect(socket_.get(), &nowhere, sizeof nowhere));
    error = ECONNREFUSED;
  }
  if (error != 0) {
    Fail(error);
    return;
  }
  connecting_ = false;
  SizeFragments();
  AwaitRoom(false);
  handler()->OnOpen();
}

bool TcpLink::MayRead() const { return context_.unfinished == nullptr && handler()->CanReceive(); }

// epoll reports sockets that stay readable in the same order each time, so in its order the first
// could fill every pass.
void TcpLink::Read() {
  core::List<TcpLink>& waiting = context_.waiting;
  waiting.PushBack(turn_);
  while (!waiting.empty() && context_.window->room() != 0 && waiting.front()->MayRead()) {
    waiting.PopFront()->TakeTurn();
  }
  if (turn_.linked()) TakeTurn();  // The rest of a frame needs no room in the window.
}

void TcpLink::TakeTurn() {
  // After a read that was filled, the frame that it cut is finished: it would hold memory while
  // the other links have their turns.
  for (int reads = 0; reads < kReadsPerPass && MayRead(); ++reads) {
    // Short fragments are cheaper to copy than to read one by one.
    const bool looks_ahead = decoder_.fragment_length() >= kFragmentSize / 8;
    const size_t limit = looks_ahead ? kLookahead : (reads == 0 ? SIZE_MAX : 0);
    if (ReadOnce(limit, /*spill=*/false) == 0 || decoder_.missing() == 0) return;
  }
}

void TcpLink::CatchUp(TcpContext& context) {
  core::List<TcpLink>& waiting = context.waiting;
  size_t count = 0;
  for (auto each = waiting.begin(); each != waiting.end() && count < kLateBytes / kMinLateTurn;
       ++each)
    ++count;
  if (count == 0) return;
  const size_t turn = std::min(kLateBytes / count, kMaxLateTurn);

  // A handler may close any link, so the list is rotated up to a mark rather than walked.
  core::Hook<TcpLink> mark(nullptr);
  waiting.PushBack(mark);
  while (TcpLink* link = waiting.PopFront()) {
    waiting.PushBack(link->turn_);
    if (context.spill_in_use || !link->handler()->Insist()) continue;
    if (context.unfinished != nullptr) context.unfinished->Decode();
    if (link->socket_.valid() && link->MayRead()) link->TakeLateTurn(turn);
  }
}

void TcpLink::TakeLateTurn(size_t size) {
  turn_.Unlink();
  for (size_t read = 1; size != 0 && read != 0 && MayRead(); size = core::Less(size, read)) {
    read = ReadOnce(std::min(size, context_.spill.size()), /*spill=*/true);
    context_.spill_in_use = context_.unfinished != nullptr;
  }
}

// Reads up to `limit` bytes beyond those that go straight to their place. Returns the size of the
// read if it filled all that it offered and the link is still open, and otherwise 0.
size_t TcpLink::ReadOnce(size_t limit, bool spill) {
  constexpr size_t kMaxDirect = kFragmentSize / core::kPageSize + 1;
  std::array<Segment, kMaxDirect + ReceiveWindow::kMaxSegments> segments;  // NOLINT(*-member-init)
  size_t count = decoder_.Destination(*handler(), std::span(segments).first(kMaxDirect));
  const size_t direct = core::SizeOf({segments.data(), count});
  if (count == 0 && !spill) limit = std::max(limit, decoder_.missing());
  if (count == 0 || direct == decoder_.missing()) {
    if (spill) segments[count++] = context_.spilt = {context_.spill.data(), limit};
    if (!spill) count += context_.window->Offer(limit, std::span(segments).subspan(count));
  }
  if (count == 0) return 0;

  msghdr message = MessageOf({segments.data(), count});
  const ssize_t result =
      count == 1 ? recv(socket_.get(), const_cast<void*>(segments[0].data), segments[0].size, 0)
                 : recvmsg(socket_.get(), &message, 0);
  if (result <= 0) {
    if (result == 0 || !WouldBlock(errno)) Fail(result == 0 ? 0 : errno);
    return 0;
  }
  context_.stats.reads.Add();
  context_.streak = context_.latest == this ? context_.streak + 1 : 0;
  context_.latest = this;

  const auto size = static_cast<size_t>(result);
  if (old_window_ != 0) UseUpOldWindow(size);
  decoder_.OnPlaced(std::min(size, direct));
  const size_t rest = core::Less(size, direct);
  context_.input = spill ? Input(&context_.spilt, 0, rest) : context_.window->Claim(rest);
  Decode();
  return socket_.valid() && size == core::SizeOf({segments.data(), count}) ? size : 0;
}

void TcpLink::Decode() {
  decoder_.Feed(context_.input, *handler());
  const bool more = socket_.valid() && (context_.input.size() != 0 || decoder_.wants_feed());
  context_.unfinished = more ? this : nullptr;
  context_.window->set_undecoded(more);
}

// Returns the number of bytes that the socket took. An error is left for OnReady() to report.
size_t TcpLink::Transmit(std::span<Segment> segments) {
  const msghdr message = MessageOf(segments);
  const ssize_t result = segments.size() == 1
                             ? send(socket_.get(), segments[0].data, segments[0].size, MSG_NOSIGNAL)
                             : sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
  context_.stats.writes.Add();
  if (result < 0 && !WouldBlock(errno)) write_error_ = errno;
  return result < 0 ? 0 : result;
}

size_t TcpLink::Write(std::span<const OutFrame> frames) {
  if (awaiting_room_) return 0;
  auto& segments = context_.gathered;
  size_t count = 0;
  for (const OutFrame& frame : frames) {
    for (const Segment& segment : frame.segments) {
      if (count != 0 && core::Extend(segments[count - 1], segment)) continue;
      NEAP_ASSERT(count < segments.size());
      segments[count++] = segment;
    }
  }
  size_t written = Transmit({segments.data(), count});
  size_t taken = 0;
  for (; taken < frames.size() && written >= frames[taken].size; ++taken) {
    written -= frames[taken].size;
  }
  const bool shrunk = fragment_pages_ * core::kPageSize < kFragmentSize;
  // A sealed frame does not say whether it is a fragment.
  const bool fragment =
      frames.back().body != nullptr || (decoder_.sealed() && frames.back().size > core::kPageSize);
  if (fragment && (shrunk || taken < frames.size())) SizeFragments();
  if (taken == frames.size()) return taken;
  AwaitRoom(true);
  if (written == 0) return taken;
  KeepRest(frames[taken], written);
  return taken + 1;
}

void TcpLink::KeepRest(const OutFrame& frame, size_t written) {
  rest_size_ = frame.size - written;
  // A fragment is copied only in the rare case that the socket stopped inside its header.
  if (frame.body != nullptr && written >= kFrameHeaderSize) {
    rest_ = core::BodyRef(*frame.body);
    rest_offset_ = frame.offset + written - kFrameHeaderSize;
    return;
  }
  CopyRest(frame.segments, written);
}

void TcpLink::LetGo(const core::Body& body) {
  if (rest_.get() != &body) return;
  const core::BodyRef old = std::move(rest_);
  CopyRest(old->segments(), rest_offset_);
}

void TcpLink::CopyRest(core::Segments from, size_t offset) {
  rest_offset_ = 0;
  rest_ = context_.memory.NewBuffer(rest_size_);
  if (rest_) return core::CopySegments(rest_->segments(), 0, from, offset, rest_size_);
  // The stream cannot go on without those bytes. A new link loses nothing.
  context_.memory.stats().links_dropped_for_memory.Add();
  write_error_ = ENOMEM;
  shutdown(socket_.get(), SHUT_RDWR);
}

void TcpLink::WriteRest() {
  if (!rest_) return;
  std::array<Segment, 128> segments;  // NOLINT(*-member-init)
  size_t count = 0;
  core::ForEachPiece(rest_->segments(), rest_offset_, rest_size_,
                     [&](const std::byte* data, size_t size) {
                       if (count < segments.size()) segments[count++] = {data, size};
                     });
  const size_t written = Transmit({segments.data(), count});
  rest_offset_ += written;
  rest_size_ -= written;
  if (rest_size_ == 0) rest_.reset();
}

void TcpLink::AwaitRoom(bool wanted) {
  awaiting_room_ = wanted;
  context_.loop.Modify(socket_.get(), wanted ? EPOLLIN | EPOLLOUT : EPOLLIN, *this);
}

}  // namespace neap::transports
