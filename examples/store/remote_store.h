#ifndef NEAP_EXAMPLES_STORE_REMOTE_STORE_H_
#define NEAP_EXAMPLES_STORE_REMOTE_STORE_H_

#include <cstdint>
#include <optional>
#include <string>

#include "examples/store/loop.h"
#include "examples/store/protocol.h"
#include "examples/store/released/caller.h"
#include "neap_calls.hpp"

namespace store {

// A server as a client sees it, or a replica as its primary does. It connects when a call needs it.
// Only the thread that polls may call.
class RemoteStore {
 public:
  // The calls of one transfer. The server keeps its state with the connection, so they share one.
  struct Stream {
    uint64_t number = 0;  // 0 before the first.
    neap::Peer peer{};
    bool released = false;
  };

  // `names` is "store.example:18700", or a list with commas. `port` is kClientPort or kReplicaPort.
  // `released_port` is for the replies of a server that serves no calls. Without `calls`, every
  // server is taken for such a one. Throws a neap::Error if the names are malformed.
  RemoteStore(Loop& loop, std::string names, uint16_t port, std::optional<neap::Client> calls,
              neap::Port released_port, const std::string& role = {});

  // Ends with a reply of kOk. Otherwise it throws Busy, NoReply or the server's error, and the last
  // two name the server. A stream's first call must end before its next starts.
  Task Call(Stream& stream, Query query, Reply* reply = nullptr);
  // Lets a replica forget the stream, and remove an upload that was not committed.
  Task End(Stream stream);

  // Fails every call, now and later.
  void Close();

  // False if the event is not about this server.
  bool OnEvent(const neap::Event& event) {
    return (calls_ && calls_->Resume(event)) || released_.OnEvent(event);
  }

 private:
  Task Begin(Stream& stream);
  Task Greet(std::optional<neap::Peer>& peer);
  Task Exchange(neap::Peer peer, Query query, Reply& reply);
  const neap::Service& service() const;
  std::string Blame(const std::string& cause) const;

  neap::Node& node_;
  const std::string names_;
  const bool is_replica_;
  std::optional<neap::Client> calls_;
  std::optional<neap::Service> service_;
  // Given a role, one of the two dials in it, and the other by the order of the profile's keys.
  // They change places if the server refuses the first, since it may limit its port to another
  // role.
  std::optional<neap::Service> spare_;
  released::Caller released_;
  uint64_t swaps_ = 0;
  uint64_t last_stream_ = 0;
  bool closed_ = false;
};

// Nothing if the budget has no room for the port's reserve, which the first release did not need.
template <typename Port>
std::optional<Port> IfRoom(neap::Result<Port> bound) {
  if (bound.error().status().code() == NEAP_BUDGET_TOO_SMALL) return {};
  return std::move(bound).value();
}

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_REMOTE_STORE_H_
