#include "examples/store/client.h"

#include <algorithm>
#include <chrono>
#include <sstream>
#include <utility>

namespace store {
namespace {

constexpr std::chrono::seconds kCloseTime{1};

// Urgent, so that a request does not queue behind the pieces that the server is reading.
neap::PortOptions ReplyPort() { return {.max_message_size = kInlineSize, .urgent = true}; }

}  // namespace

Client::Client(neap::Node node, const std::string& server)
    : node_(std::move(node)),
      loop_(node_, /*disk_threads=*/1),
      released_port_(node_.Bind(0, ReplyPort()).value()),
      store_(loop_, server, kClientPort, IfRoom(neap::Client::Open(node_, ReplyPort())),
             released_port_) {}

Client::~Client() { node_.Close(kCloseTime); }

uint64_t Client::Put(const File& source, const std::string& name, const Progress& progress) {
  Begin(Kind::kCreate, name);
  uint64_t size = 0;
  Transfer(SendPieces(source, progress, size));
  try {
    Ask({.header = {.kind = Kind::kCommit, .number = size}});
  } catch (const NoReply& error) {
    throw NoReply(std::string(error.what()) + "; the object may or may not have been stored");
  }
  return size;
}

uint64_t Client::Get(const std::string& name, const File& target, const Progress& progress) {
  const Reply opened = Begin(Kind::kOpen, name);
  const neap::Segment start{opened.payload.data(), opened.payload.size()};
  const uint64_t size = opened.header.number;
  Transfer(start.size == size ? loop_.OnDisk([&] {
    target.Write({&start, 1});
  })
                              : FetchPieces(target, progress, size));
  return size;
}

std::map<std::string, uint64_t> Client::List() {
  std::map<std::string, uint64_t> sizes;
  const Query more{.header = {.kind = Kind::kList, .number = 1}};
  for (Reply page = Begin(Kind::kList); !page.payload.empty(); page = Ask(more)) {
    std::istringstream lines(page.payload);
    uint64_t size = 0;
    for (std::string name; lines >> size && lines.ignore() && std::getline(lines, name);) {
      sizes[name] = size;
    }
  }
  return sizes;
}

void Client::Delete(const std::string& name) { Begin(Kind::kDelete, name); }

Task Client::SendPieces(const File& source, const Progress& progress, uint64_t& sent) {
  const uint64_t total = source.Stat().st_size;
  for (size_t size = kPieceSize; size == kPieceSize;) {
    while (pieces_.size() == kWindow || (!pieces_.empty() && pieces_.front().done())) {
      co_await OldestPiece();
    }
    const std::span<std::byte> slot = Slot(sent);
    co_await loop_.OnDisk([&] { size = source.Read(slot); });
    if (size > 0) pieces_.push_back(Piece(Kind::kWrite, sent, slot.first(size)));
    sent += size;
    progress(sent, total);
  }
}

Task Client::FetchPieces(const File& target, const Progress& progress, uint64_t total) {
  const auto piece = [&](uint64_t offset) {
    return Slot(offset).first(std::min<uint64_t>(kPieceSize, total - offset));
  };
  uint64_t asked = 0;
  for (uint64_t done = 0; done < total;) {
    for (; asked < total && pieces_.size() < kWindow; asked += kPieceSize) {
      pieces_.push_back(Piece(Kind::kRead, asked, piece(asked)));
    }
    co_await OldestPiece();
    const neap::Segment bytes{piece(done).data(), piece(done).size()};
    co_await loop_.OnDisk([&] { target.Write({&bytes, 1}); });
    done += bytes.size;
    progress(done, total);
  }
}

Task Client::Piece(Kind kind, uint64_t offset, std::span<std::byte> bytes) {
  const neap::Segment segment{bytes.data(), bytes.size()};
  Query query{.header = {.kind = kind, .number = offset}};
  if (kind == Kind::kWrite && bytes.size() <= kInlineSize) {
    query.payload = {&segment, 1};
  } else {
    query.bulk = bytes;
    if (!registered_) {
      // This only makes RDMA quicker, so it may fail.
      neap::Result<neap::Buffer> buffer = node_.Register(window_.bytes());
      if (buffer.ok()) registered_ = std::move(buffer).value();
    }
  }
  co_await Call(query, nullptr);
}

Task Client::OldestPiece() {
  Task oldest = std::move(pieces_.front());
  pieces_.pop_front();
  return oldest;
}

std::span<std::byte> Client::Slot(uint64_t offset) const {
  return window_.bytes().subspan(offset % window_.bytes().size(), kPieceSize);
}

Reply Client::Begin(Kind kind, std::string_view name) {
  stream_ = {};
  const neap::Segment text{name.data(), std::min(name.size(), kInlineSize)};  // No name is longer.
  return Ask({.header = {.kind = kind}, .payload = {&text, 1}});
}

Reply Client::Ask(const Query& query) {
  Reply reply;
  Transfer(Call(query, &reply));
  return reply;
}

Task Client::Call(Query query, Reply* reply) {
  co_await store_.Call(stream_, query, reply);
  info_ = node_.Info(stream_.peer).value_or(info_);
}

// Waits out the pieces even after a failure, since the server may still be using the window. Throws
// the first error.
void Client::Transfer(Task task) {
  PollUntilDone(task);
  for (const Task& piece : pieces_) PollUntilDone(piece);
  const std::deque<Task> last = std::exchange(pieces_, {});
  task.await_resume();
  for (const Task& piece : last) piece.await_resume();
}

void Client::PollUntilDone(const Task& task) try {
  while (!task.done()) loop_.Poll(neap::kForever, [this](auto& event) { store_.OnEvent(event); });
} catch (...) {
  loop_.Abort();  // Its thread may be using the task's bytes.
  throw;
}

}  // namespace store
