#ifndef NEAP_EXAMPLES_STORE_CLIENT_H_
#define NEAP_EXAMPLES_STORE_CLIENT_H_

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "examples/store/file.h"
#include "examples/store/protocol.h"
#include "examples/store/workers.h"
#include "neap.hpp"

namespace store {

// One connection to a store. Each call blocks until it is done, and throws on failure.
// Only the thread that owns the node may call.
class Client {
 public:
  // Told the bytes done so far, and the total, or 0 if that is not known.
  using Progress = std::function<void(uint64_t done, uint64_t total)>;

  // Takes the node for itself, and closes it at the end. The address is numeric.
  Client(neap::Node node, const std::string& address);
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
  std::span<std::byte> Slot(uint64_t offset) const;
  Remote Expose(neap::Access access, std::span<std::byte> bytes);
  void EndTransfer();

  void Send(Header request, neap::Bytes payload = {});
  neap::Message Receive();  // The reply to the oldest request.
  neap::Message Call(const Header& request, std::string_view payload = {});
  uint64_t unanswered() const { return sent_ - received_; }

  // Runs `work` on the worker, and polls meanwhile: a slow disk or pipe must not cost the
  // connection.
  void WhilePolling(const std::function<void()>& work);
  void Poll();

  const Pages window_{kWindow * kPieceSize};  // The pieces that are under way.
  neap::Node node_;
  neap::Buffer registered_;
  std::optional<neap::Cookie> cookie_;
  const std::string address_;
  const neap::Port port_;
  const neap::Peer peer_;
  neap_peer_info info_{};
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  std::map<uint64_t, neap::Message> replies_;  // By id.
  std::string failure_;                        // Why no more replies will come.
  Workers worker_;
};

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_CLIENT_H_
