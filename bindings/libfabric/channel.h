// One Neap connection, as a stream of the provider's datagrams.
#ifndef NEAP_BINDINGS_LIBFABRIC_CHANNEL_H_
#define NEAP_BINDINGS_LIBFABRIC_CHANNEL_H_

#include <cstdint>
#include <list>
#include <span>
#include <vector>

#include "bindings/libfabric/completion_queue.h"
#include "bindings/libfabric/protocol.h"
#include "neap.hpp"

namespace neap::fabric {

// An endpoint's node, which all its channels share.
struct Carrier {
  Node node;
  Port port;
  bool must_flush = false;  // Somebody waits for what is queued.
  bool must_retry = false;  // A call lacked memory, and no event will say when there is more.
};

// Whose outcome it is. That is the low bits of a Neap tag, and the rest is the owner's.
enum class Owner : uint8_t { kChannel, kInjection, kOperation, kTransfer };
constexpr uint64_t TagFor(Owner owner, uint64_t id) {
  return id << 2 | static_cast<uint8_t>(owner);
}
constexpr Owner OwnerOf(uint64_t tag) { return static_cast<Owner>(tag & 3); }
constexpr uint64_t IdOf(uint64_t tag) { return tag >> 2; }

// It needs the domain's lock.
class Channel {
 public:
  Channel(Carrier& carrier, Peer peer) : carrier_(carrier), peer_(peer) {}

  Carrier& carrier() const { return carrier_; }
  Peer peer() const { return peer_; }
  // Why the connection is over, or is about to be. Nothing more is sent then.
  Failure failure() const { return failure_; }

  // False if it has to be tried again, after Resume() or never. It does not flush.
  bool TrySend(const Header& header, std::span<const Segment> payload, SendOptions options = {});
  // Sends a copy, now or later, but ahead of whatever is sent after it.
  void Post(const Header& header, const Buffers& payload = {}, bool flush = true);
  void Resume();

  // Judges what a call on the connection has returned.
  bool Accepts(Status status) { return status.ok() || Decline(status); }

  // Ends the connection at once, and logs `why` unless that is null. Its *down* event follows.
  void Abort(Failure failure, const char* why);
  void AbortForProtocol(const char* why) { Abort({FI_EIO, NEAP_INCOMPATIBLE}, why); }
  void OnDown(Failure failure);

 private:
  struct Postponed {
    Header header;
    std::vector<std::byte> payload;
  };

  bool Send(const Header& header, std::span<const Segment> payload, SendOptions options);
  bool Decline(Status status);

  Carrier& carrier_;
  Peer peer_;
  Failure failure_;
  std::list<Postponed> postponed_;  // Each stands for something that credit or a window bounds.
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_CHANNEL_H_
