#include "examples/block/remote_volume.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <thread>
#include <utility>

namespace block {
namespace {

constexpr std::chrono::seconds kGoodbyeTime{1};
// Keeps a call that fails at once, again and again, from spinning.
constexpr std::chrono::milliseconds kRetryPause{2};

int ErrorNumberOf(Verdict verdict) {
  if (verdict == Verdict::kInvalid) return EINVAL;
  return verdict == Verdict::kNoSpace ? ENOSPC : EIO;
}

}  // namespace

RemoteVolume::RemoteVolume(neap::Node node, const std::string& address, neap::Duration timeout)
    : address_(address),
      timeout_(timeout),
      node_(std::move(node)),
      client_(BindForLargestPiece(
          own_piece_size_,
          [this](uint32_t size) { return neap::Client::Open(node_, {.max_message_size = size}); })),
      service_(client_.Find(address, kPort).value()) {
  if (const neap::Status status = node_.StartThread(); !status.ok()) throw neap::Error(status);
}

RemoteVolume::~RemoteVolume() { node_.Close(kGoodbyeTime); }

RemoteVolume::User::User(RemoteVolume& volume) : volume_(volume) {
  volume.Complete({.kind = Kind::kHello}, nullptr, volume.NewDeadline());
  const std::scoped_lock lock(volume.mutex_);
  volume_size_ = volume.volume_size_;
  entry_ = volume.ledger_.AddUser();
}

RemoteVolume::User::~User() {
  const std::scoped_lock lock(volume_.mutex_);
  volume_.ledger_.RemoveUser(entry_);
}

void RemoteVolume::Read(uint64_t offset, std::span<std::byte> into) {
  while (!into.empty()) {
    const Exchange piece = Complete({.kind = Kind::kRead, .offset = offset, .length = into.size()},
                                    nullptr, NewDeadline());
    if (piece.reply->size() != piece.request.length) {
      throw IoError(EIO, address_ + " answered a read with another length than was asked for");
    }
    for (const neap::Segment& segment : piece.reply->payload()) {
      std::memcpy(into.data(), segment.data, segment.size);
      into = into.subspan(segment.size);
    }
    offset += piece.request.length;
  }
}

void RemoteVolume::Write(uint64_t offset, neap::Bytes from, uint32_t flags) {
  Change({Kind::kWrite, flags, offset, from.size()}, from.data());
}

void RemoteVolume::Trim(uint64_t offset, uint64_t length, uint32_t flags) {
  Change({Kind::kTrim, flags, offset, length}, nullptr);
}

void RemoteVolume::Zero(uint64_t offset, uint64_t length, uint32_t flags) {
  Change({Kind::kZero, flags, offset, length}, nullptr);
}

void RemoteVolume::Flush() {
  Complete({.kind = Kind::kFlush}, nullptr, NewDeadline());
  const std::scoped_lock lock(mutex_);
  if (ledger_.MayVouch()) return;
  throw IoError(EIO, address_ +
                         " restarted while it had writes that were not flushed, and they may be "
                         "lost; close every NBD connection, connect again, and check the data");
}

void RemoteVolume::Change(Request whole, const std::byte* data) {
  uint64_t run = 0;
  for (uint64_t done = 0; done < whole.length;) {
    const Request rest{whole.kind, whole.flags, whole.offset + done, whole.length - done};
    const Request piece =
        Complete(rest, data != nullptr ? data + done : nullptr, NewDeadline()).request;
    // The last piece's flush would not cover those that an earlier run took, so it starts again.
    const bool restarted = std::exchange(run, piece.run) != piece.run && done != 0;
    done = restarted ? 0 : done + piece.length;
  }
}

// Has the first piece of a request carried out.
RemoteVolume::Exchange RemoteVolume::Complete(const Request& wanted, const std::byte* data,
                                              Clock::time_point deadline) {
  const auto needs_fence = [&] {
    const std::scoped_lock lock(mutex_);
    return ledger_.needs_fence() && (IsChange(wanted.kind) || wanted.kind == Kind::kHello);
  };
  for (;;) {
    if (needs_fence()) {
      Attempt({.kind = Kind::kFence}, nullptr, deadline);
    } else if (std::optional<Exchange> exchange = Attempt(wanted, data, deadline)) {
      return std::move(*exchange);
    }
  }
}

// Makes one call. Nothing if another may fare better.
std::optional<RemoteVolume::Exchange> RemoteVolume::Attempt(Request request, const std::byte* data,
                                                            Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  const Ledger::Stamp stamp = ledger_.Now();
  const bool has_data = request.kind == Kind::kRead || request.kind == Kind::kWrite;
  const uint32_t limit = has_data ? piece_size_ : kMaxEmptyPiece;
  lock.unlock();

  request.run = stamp.run;
  request.era = stamp.era;
  if (request.length > limit) {
    request.length = limit;
    request.flags &= ~kThenFlush;
  }
  // It is not repeatable, since Neap would make it again without a fence.
  const neap::CallOptions options{
      .header = BytesOf(request),
      .deadline = deadline,
      .max_reply_size = request.kind == Kind::kRead ? request.length : uint64_t{NEAP_MAX_ERROR},
      .borrow = true,
      .fail_fast = true};
  const neap::Bytes payload(data, data != nullptr ? request.length : 0);
  Exchange exchange{request, service_.Call(payload, options)};

  if (exchange.reply.ok() || exchange.reply.cause().code() == NEAP_SERVER_ERROR) {
    if (OnAnswer(exchange, stamp)) return exchange;
  } else {
    OnSilence(exchange, deadline);
  }
  return {};
}

// True if the request is done. Throws if the server has refused it.
bool RemoteVolume::OnAnswer(const Exchange& exchange, const Ledger::Stamp& stamp) {
  const std::optional<Reply> reply = HeaderOf<Reply>(*exchange.reply);
  if (!reply || reply->piece_size == 0) {
    throw IoError(EIO, address_ + " is not a block server; check what runs at that address");
  }
  if (!exchange.reply.ok()) {
    throw IoError(ErrorNumberOf(reply->verdict), address_ + ": " + exchange.reply.error());
  }
  const std::scoped_lock lock(mutex_);
  if (reply->volume_size != volume_size_ && ledger_.has_users()) {
    throw IoError(EIO, address_ + " now has a volume of " + std::to_string(reply->volume_size) +
                           " bytes, and not of " + std::to_string(volume_size_) +
                           "; serve the old one again, or close every NBD connection");
  }
  const bool done = ledger_.OnReply(exchange.request, stamp, *reply);
  if (reply->run == ledger_.Now().run) {
    volume_size_ = reply->volume_size;
    piece_size_ = std::min(own_piece_size_, reply->piece_size);
  }
  return done;
}

// For a call that has ended without an answer. Throws unless it is worth another try.
void RemoteVolume::OnSilence(const Exchange& exchange, Clock::time_point deadline) {
  const neap::Reply& reply = exchange.reply;
  const neap_status cause = reply.cause().code();
  const bool may_have_run = reply.outcome() != neap::Outcome::kFailed;
  if (may_have_run && IsChange(exchange.request.kind)) {
    const std::scoped_lock lock(mutex_);
    ledger_.OnDoubt();
  }
  if (cause == NEAP_DEADLINE || Clock::now() >= deadline) {
    throw IoError(EIO, "a request timed out: " + reply.error() +
                           "; if the server's disk is that slow, raise timeout=");
  }
  if (cause == NEAP_TOO_LARGE && exchange.request.kind == Kind::kWrite) {
    // A server that has restarted with a lower limit says so when it is asked.
    Complete({.kind = Kind::kHello}, nullptr, deadline);
    const std::scoped_lock lock(mutex_);
    if (piece_size_ < exchange.request.length) return;
  }
  if (cause == NEAP_NO_SUCH_PORT) {
    throw IoError(EIO, address_ + " is not a block server; check what runs at that address");
  }
  if (!may_have_run && cause != NEAP_NO_MEMORY) {
    throw IoError(EIO, "cannot call the block server: " + reply.error());
  }
  std::this_thread::sleep_for(kRetryPause);
}

}  // namespace block
