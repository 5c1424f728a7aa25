#ifndef NEAP_EXAMPLES_STORE_SESSION_H_
#define NEAP_EXAMPLES_STORE_SESSION_H_

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <variant>

#include "examples/store/directory.h"
#include "examples/store/loop.h"
#include "examples/store/name_lock.h"
#include "examples/store/piece_pool.h"
#include "examples/store/protocol.h"
#include "examples/store/remote_store.h"
#include "neap.hpp"

namespace store {

// What all of a server's sessions use.
struct Shared {
  Loop& loop;
  const Directory& directory;
  std::optional<RemoteStore> replica;
  // Apart, so that puts which wait for the replica do not hold up gets.
  PiecePool put_buffers{loop};
  PiecePool get_buffers{loop};
  NameLock::Table locks;
  std::random_device random;
};

struct Origin {
  neap::Port port;  // On this node.
  neap::Peer peer{};
  bool is_server = false;
};

// A request as the server has it, but for its payload.
struct Request {
  // The client's memory, unless the size is 0.
  struct Bulk {
    neap::Cookie cookie{};
    uint64_t offset = 0;
    uint64_t size = 0;
  };

  Header header;
  Origin origin;
  Bulk bulk;
};

// Carries out the requests of one client, or of one stream from another server. Only the thread
// that polls may call, and the caller sees to it that only pieces overlap.
class Session {
 public:
  Session(Shared& shared, const Origin& origin);

  // A failure ends the transfer, and its cause goes into the reply. A `message` that holds a piece
  // has to last until the task ends, and any other until this returns.
  Task Serve(Request request, neap::Event message, Reply& reply);

  // Fails the transfer. It is cleared away now, or by the last request that is working on it.
  Task Abandon();

 private:
  struct Upload {
    Name name;
    std::unique_ptr<NewFile> target;
    uint64_t written = 0;
  };
  using Transfer = std::variant<std::monostate, Upload, File, Scan>;

  Task Execute(const Request& request, neap::Event message, Reply& reply);
  Task Create(Name name);
  Task Write(const Request& request, neap::Event message);
  Task Store(uint64_t offset, std::span<const neap::Segment> piece);
  Task Commit(const Header& request);
  Task Open(Name name, Reply& reply);
  Task Read(const Request& request);
  Task List(bool from_start, Reply& reply);
  Task Delete(const Header& request, Name name);

  Task WithBuffer(PiecePool& pool, size_t size, std::function<Task(std::span<std::byte>)> use);
  Task Move(const Request& request, std::span<std::byte> bytes);
  Task Change(const Name& name, Header request, std::function<void()> apply);
  Task Forward(Header request, const Name& name);
  Task EndTransfer();

  template <typename T>
  T& Current();

  Shared& shared_;
  Loop& loop_;
  const neap::Port port_;
  const neap::Peer peer_;
  const bool from_server_;
  RemoteStore* const replica_;  // Null if changes are not passed on.
  RemoteStore::Stream stream_;
  Transfer transfer_;
  std::string failure_;  // Why the transfer's remaining pieces fail.
  size_t working_ = 0;
  std::chrono::seconds patience_{2};  // For which a piece may hold a buffer while it moves.
};

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_SESSION_H_
