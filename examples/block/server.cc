#include "examples/block/server.h"

#include <array>
#include <cerrno>
#include <chrono>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "tools/neap/cli.h"

namespace block {
namespace {

constexpr size_t kDiskThreads = 16;  // As many as nbdkit has requests under way for a connection.
constexpr size_t kShortRead = 32 << 10;
constexpr std::chrono::seconds kGoodbyeTime{2};

Verdict VerdictOf(const std::exception& error) {
  if (dynamic_cast<const std::invalid_argument*>(&error) != nullptr) return Verdict::kInvalid;
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  const int code = system != nullptr ? system->code().value() : 0;
  return code == ENOSPC || code == EDQUOT || code == EFBIG ? Verdict::kNoSpace : Verdict::kFailed;
}

// After a failure the request goes without an answer, and its client asks again.
void Respond(const neap::Event& event, const Reply& reply, neap::Bytes data = {}) {
  static_cast<void>(neap::Answer(event, data, {.header = BytesOf(reply)}));
}

// A slow disk should not fall further behind for the sake of requests that nobody awaits.
void ThrowIfAbandoned(const neap::Event& event) {
  if (neap::InfoOf(event).abandoned) {
    throw std::runtime_error("the request was still waiting for the disk at its deadline");
  }
}

}  // namespace

Server::Server(neap::Node& node, Volume& volume, uint64_t break_links_every)
    : node_(node),
      volume_(volume),
      loop_(node, kDiskThreads),
      port_(BindForLargestPiece(piece_size_,
                                [&](uint32_t size) {
                                  return node.Bind(kPort,
                                                   {.max_message_size = size, .serves = true});
                                })),
      break_links_every_(break_links_every) {}

void Server::Run(const std::function<bool()>& stop) {
  while (!stop()) Poll(neap::kForever);

  // Clients keep their new calls, and offer them to the next server at this address.
  static_cast<void>(port_.Drain());
  while (!loop_.idle()) Poll(neap::kForever);
  node_.Close(kGoodbyeTime);
  volume_.Finish();
}

void Server::Poll(neap::Duration timeout) {
  loop_.Poll(timeout, [this](const neap::Event& event) {
    if (event.type() == neap::EventType::kRequest) OnRequest(event);
  });
}

void Server::OnRequest(const neap::Event& event) {
  try {
    const std::optional<Request> request = HeaderOf<Request>(event);
    if (!request) {
      throw std::invalid_argument("this port is a block server's, and that is not its request");
    }
    if (request->kind == Kind::kHello) return Respond(event, ReplyOf(Verdict::kDone));
    if (IsStale(*request)) return Respond(event, ReplyOf(Verdict::kStale));
    Validate(*request, event);
    CountForDrill(*request, event.peer());
    if (AnswerFromCache(*request, event)) return;
    // A kept request counts against its port, so a slow disk stops the senders.
    loop_.Spawn(Serve(*request, node_.Keep(event).value()));
  } catch (const std::exception& error) {
    Refuse(event, error);
  }
}

Reply Server::ReplyOf(Verdict verdict) const {
  return {.verdict = verdict,
          .piece_size = piece_size_,
          .volume_size = volume_.size(),
          .run = volume_.run(),
          .era = era_,
          .clean_run = volume_.clean_run()};
}

bool Server::IsStale(const Request& request) const {
  if (request.kind == Kind::kFence) return false;
  return request.run != volume_.run() || (IsChange(request.kind) && request.era != era_);
}

void Server::Validate(const Request& request, const neap::Event& event) const {
  const auto require = [](bool holds, const char* complaint) {
    if (!holds) throw std::invalid_argument(complaint);
  };
  require(request.kind >= Kind::kHello && request.kind <= Kind::kFlush &&
              (request.flags & ~(kThenFlush | kMayTrim)) == 0,
          "the request has a kind or a flag that this server does not know; upgrade the server");
  require(event.size() == (request.kind == Kind::kWrite ? request.length : 0),
          "the payload does not match the request; only a write has one, of its length");
  if (request.offset > volume_.size() || request.length > volume_.size() - request.offset) {
    throw std::invalid_argument(std::to_string(request.length) + " bytes at " +
                                std::to_string(request.offset) + " lie outside the volume of " +
                                std::to_string(volume_.size()) + " bytes");
  }
  require(request.length <=
              (request.kind == Kind::kRead ? neap::InfoOf(event).max_reply_size : kMaxEmptyPiece),
          "the request is too long for one call; divide it");
}

void Server::Refuse(const neap::Event& event, const std::exception& error) const {
  static_cast<void>(neap::AnswerWithError(event, error.what(), BytesOf(ReplyOf(VerdictOf(error)))));
}

void Server::CountForDrill(const Request& request, neap::Peer peer) {
  if (break_links_every_ == 0 || (request.kind != Kind::kRead && request.kind != Kind::kWrite)) {
    return;
  }
  bytes_since_break_ += request.length;
  if (bytes_since_break_ < break_links_every_) return;
  bytes_since_break_ = 0;
  static_cast<void>(node_.ResetLink(peer));
}

store::Task Server::Serve(Request request, neap::Message kept) {
  try {
    if (request.kind == Kind::kRead) {
      co_await Read(request, *kept);
      co_return;
    }
    if (request.kind == Kind::kFence) co_await Fence();
    if (IsChange(request.kind)) co_await Change(request, *kept);
    if (request.kind == Kind::kFlush || (request.flags & kThenFlush) != 0) co_await Flush();
    Respond(*kept, ReplyOf(Verdict::kDone));
  } catch (const std::exception& error) {
    Refuse(*kept, error);
  }
}

// Two changes of thread would cost a short read far more than its bytes do.
bool Server::AnswerFromCache(const Request& request, const neap::Event& event) const {
  if (request.kind != Kind::kRead || request.length > kShortRead) return false;
  std::array<std::byte, kShortRead> buffer;
  const std::span data(buffer.data(), request.length);
  if (!volume_.ReadIfCached(request.offset, data)) return false;
  Respond(event, ReplyOf(Verdict::kDone), data);
  return true;
}

store::Task Server::Read(const Request& request, const neap::Event& event) {
  const Reply reply = ReplyOf(Verdict::kDone);
  neap::Buffer buffer;
  if (request.length > kShortRead) {
    neap::Result<neap::Buffer> fresh = node_.AllocateFor(event.peer(), request.length);
    if (fresh.ok()) buffer = std::move(fresh).value();
  }
  co_await loop_.OnDisk([&] {
    ThrowIfAbandoned(event);
    if (buffer) return volume_.Read(request.offset, buffer.bytes());
    // A busy budget has no buffers, but there is always room for a reply that is copied.
    std::vector<std::byte> data(request.length);
    volume_.Read(request.offset, data);
    Respond(event, reply, data);
  });
  if (buffer) static_cast<void>(neap::HandOver(event, buffer, request.length, BytesOf(reply)));
}

store::Task Server::Change(const Request& request, const neap::Event& event) {
  const auto entry = changing_.insert(request.era);
  std::exception_ptr failure;
  try {
    co_await loop_.OnDisk([&] {
      ThrowIfAbandoned(event);
      if (request.kind == Kind::kWrite) return volume_.Write(request.offset, event.payload());
      if (request.kind == Kind::kTrim) return volume_.Trim(request.offset, request.length);
      volume_.Zero(request.offset, request.length, (request.flags & kMayTrim) != 0);
    });
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  changing_.erase(entry);
  if (!changing_.contains(request.era)) loop_.WakeAll(fences_);
  if (failure) std::rethrow_exception(failure);
}

store::Task Server::Fence() {
  const uint64_t era = ++era_;
  while (!changing_.empty() && *changing_.begin() < era) co_await fences_;
}

// One sync runs at a time, since of two only one would hear of a failure. All flushes that come
// meanwhile share the next, and wait without taking a disk thread.
store::Task Server::Flush() {
  const uint64_t needed = syncs_begun_ + 1;
  while (syncs_ended_ < needed && !sync_failure_) {
    if (syncs_begun_ != syncs_ended_) {
      co_await flushes_;
      continue;
    }
    ++syncs_begun_;
    try {
      co_await loop_.OnDisk([this] { volume_.Sync(); });
    } catch (const std::exception& error) {
      sync_failure_ = std::current_exception();
      neap::cli::Log(error.what());
    }
    ++syncs_ended_;
    loop_.WakeAll(flushes_);
  }
  if (sync_failure_) std::rethrow_exception(sync_failure_);
}

}  // namespace block
