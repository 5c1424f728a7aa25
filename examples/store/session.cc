#include "examples/store/session.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace store {
namespace {

constexpr std::chrono::seconds kMaxPatience{32};

}  // namespace

Session::Session(Shared& shared, const Origin& origin)
    : shared_(shared),
      loop_(shared.loop),
      port_(origin.port),
      peer_(origin.peer),
      from_server_(origin.is_server),
      replica_(shared.replica && !from_server_ ? &*shared.replica : nullptr) {}

Task Session::Serve(Request request, neap::Event message, Reply& reply) {
  if (!IsPiece(request.header.kind)) failure_.clear();
  ++working_;
  try {
    co_await Execute(request, message, reply);
  } catch (const Busy&) {
    reply.header.kind = Kind::kBusy;
  } catch (const std::exception& error) {
    reply.header.kind = Kind::kError;
    reply.payload = failure_.empty() ? error.what() : failure_;
    if (IsPiece(request.header.kind)) failure_ = reply.payload;
  }
  const bool failed = reply.header.kind == Kind::kError || !failure_.empty();
  if (--working_ == 0 && failed) co_await EndTransfer();
}

Task Session::Abandon() {
  failure_ = "the transfer was abandoned";
  if (working_ == 0) co_await EndTransfer();
}

Task Session::EndTransfer() {
  if (stream_.number != 0) loop_.Spawn(replica_->End(std::exchange(stream_, {})));
  if (std::holds_alternative<std::monostate>(transfer_)) co_return;
  Transfer old = std::move(transfer_);
  transfer_.emplace<std::monostate>();
  // Closing or removing a file can block too.
  co_await loop_.OnDisk([&] { old.emplace<std::monostate>(); });
}

template <typename T>
T& Session::Current() {
  if (T* transfer = std::get_if<T>(&transfer_); transfer && failure_.empty()) return *transfer;
  throw std::runtime_error("the request belongs to no transfer that is under way");
}

Task Session::Execute(const Request& request, neap::Event message, Reply& reply) {
  switch (request.header.kind) {
    case Kind::kCreate:
      return Create(Name(message.ToString()));
    case Kind::kWrite:
      return Write(request, message);
    case Kind::kCommit:
      return Commit(request.header);
    case Kind::kOpen:
      return Open(Name(message.ToString()), reply);
    case Kind::kRead:
      return Read(request);
    case Kind::kList:
      return List(request.header.number == 0, reply);
    case Kind::kDelete:
      return Delete(request.header, Name(message.ToString()));
    case Kind::kEnd:
      return EndTransfer();
    default:
      throw std::runtime_error("this server does not know that request");
  }
}

Task Session::Create(Name name) {
  co_await EndTransfer();
  const Header request{.kind = Kind::kCreate};
  if (replica_ != nullptr) co_await Forward(request, name);
  co_await loop_.OnDisk([&] {
    transfer_.emplace<Upload>(Upload{name, shared_.directory.Create(name)});
  });
}

Task Session::Write(const Request& request, neap::Event message) {
  Current<Upload>();
  if (request.bulk.size == 0) {
    co_await Store(request.header.number, message.payload());
    co_return;
  }
  const auto pull = [&](std::span<std::byte> bytes) -> Task {
    co_await Move(request, bytes);
    const neap::Segment piece{bytes.data(), bytes.size()};
    co_await Store(request.header.number, std::span(&piece, 1));
  };
  co_await WithBuffer(shared_.put_buffers, request.bulk.size, pull);
}

// The disk and the replica get the same bytes at the same time, and neither gets a copy.
Task Session::Store(uint64_t offset, std::span<const neap::Segment> piece) {
  auto& upload = Current<Upload>();
  Task local = loop_.OnDisk([&] { upload.target->file().WriteAt(offset, piece); });
  if (replica_ != nullptr) {
    const Query query{.header = {.kind = Kind::kWrite, .number = offset}, .payload = piece};
    co_await Both(std::move(local), replica_->Call(stream_, query));
  } else {
    co_await local;
  }
  for (const neap::Segment& segment : piece) upload.written += segment.size;
}

Task Session::Commit(const Header& request) {
  auto& upload = Current<Upload>();
  co_await loop_.OnDisk([&] {
    const uint64_t size = upload.target->file().Stat().st_size;
    if (upload.written != request.number || size != request.number) {
      throw std::runtime_error("the upload is incomplete");
    }
    // This is what is most likely to fail, so it comes before the replica changes anything.
    if (replica_ != nullptr) upload.target->Sync();
  });
  co_await Change(upload.name, request,
                  [&] { shared_.directory.Commit(*upload.target, upload.name); });
  co_await EndTransfer();
}

Task Session::Open(Name name, Reply& reply) {
  co_await EndTransfer();
  co_await loop_.OnDisk([&] {
    File& file = transfer_.emplace<File>(shared_.directory.Open(name));
    reply.header.number = file.Stat().st_size;
    if (reply.header.number <= kInlineSize) {
      reply.payload = file.Read(reply.header.number);
    } else {
      file.AllowDirect();
    }
  });
}

Task Session::Read(const Request& request) {
  const auto push = [&](std::span<std::byte> bytes) -> Task {
    const File& file = Current<File>();
    co_await loop_.OnDisk([&] { file.ReadAt(request.header.number, bytes); });
    co_await Move(request, bytes);
  };
  Current<File>();
  co_await WithBuffer(shared_.get_buffers, request.bulk.size, push);
}

Task Session::List(bool from_start, Reply& reply) {
  if (from_start) {
    co_await EndTransfer();
    co_await loop_.OnDisk([&] { transfer_.emplace<Scan>(shared_.directory.StartList()); });
  }
  auto& scan = Current<Scan>();
  co_await loop_.OnDisk([&] { reply.payload = shared_.directory.List(scan); });
}

Task Session::Delete(const Header& request, Name name) {
  co_await EndTransfer();
  bool existed = false;
  co_await Change(name, request, [&] { existed = shared_.directory.Delete(name); });
  co_await EndTransfer();
  if (!existed && !from_server_) {
    throw std::runtime_error("there is no " + name.label());
  }
}

// A client that is dead or frozen must not keep a buffer from the others until its connection times
// out. So a piece that is late gives its buffer back, and starts again with twice the time once the
// client shows signs of life.
Task Session::WithBuffer(PiecePool& pool, size_t size,
                         std::function<Task(std::span<std::byte>)> use) {
  if (size == 0 || size > kPieceSize) throw std::runtime_error("a piece has 1 byte to 256 KiB");
  for (std::chrono::seconds next = 2 * patience_;; next *= 2) {
    try {
      PiecePool::Lease buffer(pool);
      co_await buffer.Take();
      co_await use(buffer.bytes().first(size));
      co_return;
    } catch (const neap::Error& error) {
      if (error.status().code() != NEAP_DEADLINE) throw;
    }
    if (next > kMaxPatience) throw std::runtime_error("the client takes too long over a piece");
    patience_ = std::max(patience_, next);
    co_await loop_.Deliver(peer_, [&](uint64_t tag) {
      return port_.Send(peer_, NEAP_PING_PORT, neap::Bytes(), {.tag = tag, .report = true});
    });
  }
}

Task Session::Move(const Request& request, std::span<std::byte> bytes) {
  const auto deadline = std::chrono::steady_clock::now() + patience_;
  co_await loop_.Deliver(peer_, [&](uint64_t tag) {
    const neap::TransferOptions options{.tag = tag, .deadline = deadline};
    const Request::Bulk& bulk = request.bulk;
    return request.header.kind == Kind::kWrite
               ? port_.Read(peer_, bulk.cookie, bulk.offset, bytes, options)
               : port_.Write(peer_, bulk.cookie, bulk.offset, bytes, options);
  });
}

// Applies a commit or a delete, on the replica first.
Task Session::Change(const Name& name, Header request, std::function<void()> apply) {
  const uint64_t rival = from_server_ ? request.ticket : 0;
  for (;; co_await loop_.others()) {
    NameLock lock(loop_, shared_.locks, name.text());
    co_await lock.Take(rival);
    // Whoever has given up on this may have made a later change since.
    if (!failure_.empty()) throw std::runtime_error(failure_);
    if (replica_ == nullptr) {
      co_await loop_.OnDisk(apply);
      co_return;
    }
    request.ticket = std::uniform_int_distribution<uint64_t>(1)(shared_.random);
    lock.set_ticket(request.ticket);
    try {
      co_await Forward(request, name);
      lock.set_ticket(0);
      co_await loop_.OnDisk(apply);
      co_return;
    } catch (const Busy&) {
      continue;
    } catch (const std::exception& error) {
      throw std::runtime_error(error.what() + ("; the two servers may now differ in " +
                                               name.label() + ", so put or delete it again"));
    }
  }
}

Task Session::Forward(Header request, const Name& name) {
  const neap::Segment text{name.text().data(), name.text().size()};
  const Query query{.header = request, .payload = {&text, 1}};
  co_await replica_->Call(stream_, query);
}

}  // namespace store
