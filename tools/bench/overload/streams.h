#ifndef NEAP_TOOLS_BENCH_OVERLOAD_STREAMS_H_
#define NEAP_TOOLS_BENCH_OVERLOAD_STREAMS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "neap.hpp"
#include "tools/bench/overload/party.h"

namespace neap::bench {

// Sends as an application should: on each stream until that would block, and again once it is
// writable. Streams are numbered from 0, and a message's header is that number.
class Streams {
 public:
  using Number = uint32_t;
  enum Payload { kCopied, kBorrowed };

  // With kBorrowed, the party may not be polled once this is gone.
  Streams(Party& party, Payload payload, size_t largest);

  Number Add(Peer peer, uint16_t port, size_t size);
  void AddAll(const std::vector<Peer>& peers, uint16_t port, size_t size);
  // A size of 0 rests the stream.
  void Resize(Number number, size_t size);
  // No stream sends more messages than this in all.
  void Allow(uint64_t count) { allowed_ = count; }

  // Gives a turn to each stream that is not blocked, and polls. It waits only if none can go on.
  // Returns whether a send was accepted.
  bool Pass(Duration wait, const std::function<void(const Event&)>& on_event = {});
  // Passes until nothing has been accepted or transmitted for a while, or time is up. Returns false
  // for the latter.
  bool Fill();

 private:
  struct Stream {
    Peer peer;
    uint16_t port;
    size_t size;
    uint64_t sent = 0;
    bool ready = false;
  };

  void MakeReady(Number number);
  bool Wants(const Stream& stream) const { return stream.size != 0 && stream.sent < allowed_; }
  bool Turn(Number number);

  Party& party_;
  const bool borrow_;
  const std::vector<std::byte> payload_;
  std::vector<Stream> streams_;
  std::map<std::pair<Peer, uint16_t>, Number> numbers_;
  std::vector<Number> ready_;
  uint64_t allowed_ = uint64_t{1} << 32;
};

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_OVERLOAD_STREAMS_H_
