#ifndef NEAP_EXAMPLES_STORE_CLIENT_H_
#define NEAP_EXAMPLES_STORE_CLIENT_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "examples/store/file.h"
#include "examples/store/loop.h"
#include "examples/store/protocol.h"
#include "examples/store/remote_store.h"
#include "neap.hpp"

namespace store {

// A client of one store. Each call blocks until it is done, and throws on failure.
// Only the thread that owns the node may call.
class Client {
 public:
  // Told the bytes done so far, and the total, or 0 if that is not known.
  using Progress = std::function<void(uint64_t done, uint64_t total)>;

  // Takes the node for itself, and closes it at the end.
  Client(neap::Node node, const std::string& server);
  ~Client();

  // Both return the size. Put() returns once the object is on the server's disk, and on its
  // replica's.
  uint64_t Put(const File& source, const std::string& name, const Progress& progress);
  uint64_t Get(const std::string& name, const File& target, const Progress& progress);

  std::map<std::string, uint64_t> List();  // Sizes by name.
  void Delete(const std::string& name);

  // As of the latest reply.
  const neap_peer_info& server() const { return info_; }

 private:
  Task SendPieces(const File& source, const Progress& progress, uint64_t& sent);
  Task FetchPieces(const File& target, const Progress& progress, uint64_t total);
  Task Piece(Kind kind, uint64_t offset, std::span<std::byte> bytes);
  Task OldestPiece();
  std::span<std::byte> Slot(uint64_t offset) const;

  Reply Begin(Kind kind, std::string_view name = {});
  Reply Ask(const Query& query);
  Task Call(Query query, Reply* reply);
  void Transfer(Task task);
  void PollUntilDone(const Task& task);

  const Pages window_{kWindow * kPieceSize};  // The pieces that are under way.
  neap::Node node_;
  neap::Buffer registered_;
  Loop loop_;  // Files are read and written on its thread: a slow pipe must not stop the polling.
  const neap::Port released_port_;
  RemoteStore store_;
  RemoteStore::Stream stream_;
  std::deque<Task> pieces_;
  neap_peer_info info_{};
};

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_CLIENT_H_
