#ifndef NEAP_EXAMPLES_STORE_REPLICA_H_
#define NEAP_EXAMPLES_STORE_REPLICA_H_

#include <cstdint>
#include <exception>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "examples/store/loop.h"
#include "examples/store/protocol.h"
#include "neap.hpp"

namespace store {

// The server that has to have each change too. All changes share one connection, which is made when
// one needs it. Only the thread that polls may call.
class Replica {
 public:
  // The requests of one put or delete. They all have to travel on the same connection.
  struct Stream {
    uint64_t number = 0;  // 0 before the first.
    neap::Peer peer{};
  };

  // The address is numeric.
  Replica(Loop& loop, neap::Port port, std::string address)
      : loop_(loop), port_(port), address_(std::move(address)) {}

  // Ends with the reply. Throws Busy, or an error that names the replica. The payload is not
  // copied.
  Task Call(Stream& stream, Header request, std::span<const neap::Segment> payload);
  // Lets the replica forget the stream, and remove an upload that was not committed.
  Task End(Stream stream);

  // Fails every call, now and later.
  void Close();

  // False if the event is not about the connection to the replica.
  bool OnEvent(const neap::Event& event);

 private:
  struct Pending {
    bool over = false;
    std::exception_ptr error;
    Waiters waiter;
  };

  Task Exchange(Stream stream, Header request, std::span<const neap::Segment> payload);
  void Finish(Pending& call, std::exception_ptr error);
  std::exception_ptr Failure(const std::string& cause) const;

  Loop& loop_;
  const neap::Port port_;
  const std::string address_;
  std::optional<neap::Peer> peer_;
  std::string last_loss_;  // Why the previous connection ended.
  bool closed_ = false;
  uint64_t last_number_ = 0;           // Of a stream or a request.
  std::map<uint64_t, Pending> calls_;  // By id.
};

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_REPLICA_H_
