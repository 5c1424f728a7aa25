// What the core needs from a transport: links that move frames, in order, until they break.
//
// Threading: owner thread only. A transport calls handlers only from Progress() or from the event
//   loop, never from inside a call that the core makes on a link or from Dial().
#ifndef NEAP_CORE_LINK_LINK_H_
#define NEAP_CORE_LINK_LINK_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "core/base/address.h"
#include "core/base/base.h"
#include "core/base/stats.h"
#include "core/link/link_memory.h"
#include "core/wire/frames.h"

namespace neap::core {

// The bytes are valid only during Write(), except those that lie in `body`.
struct OutFrame {
  Segments segments;  // The first starts with the whole FrameHeader.
  size_t size = 0;    // Of all segments.
  // Set for a fragment, whose payload is this body's from `offset` on. A link may go on using
  // those bytes while it holds a BodyRef.
  Body* body = nullptr;
  size_t offset = 0;
};

// The address and the key with which a peer's device reaches a range.
struct RemoteKey {
  uint64_t address = 0;  // Of the first byte, as the device knows it.
  uint32_t key = 0;
};

enum class Moved : uint8_t {
  kAll,
  kDenied,  // The peer's device refused the key, perhaps half way. OnClosed() may follow.
  kUnable,  // The local bytes could not be registered. Some may have moved, and the link is fine.
};

// Any of these may call Close() on the link, which must then make no further call. None throws.
class LinkHandler {
 public:
  virtual void OnOpen() = 0;  // Once, for a dialled link. An accepted one is open from the start.
  virtual void OnWritable() = 0;
  virtual void OnClosed(std::string_view cause) = 0;
  virtual void OnViolation(std::string_view cause) = 0;  // The peer broke the link's rules.
  // The other end has closed the link in the middle of a frame.
  virtual void OnTruncated(std::string_view cause) { OnViolation(cause); }

  // False once the batch is full. Hold the next frame back until after Transport::Recycle().
  virtual bool CanReceive() const = 0;
  // For Transport::CatchUp(), on a link that has input. True if the link is overdue for a turn. The
  // core then copies all messages for the rest of the pass, so CanReceive() holds for a while more,
  // and the bytes of a payload need stay only during the call.
  virtual bool Insist() = 0;

  // After Link::ExpectSeals(): kSealedHeaderSize bytes in which a header may be gathered.
  virtual std::byte* SealedHeaderSpace() { return nullptr; }
  // Copies the bytes of a header and checks them. False, with the link closed, if they are bad.
  // Each good header is followed by OnPayload(), OnPlaced() or OnDropped().
  [[nodiscard]] virtual bool OnHeader(const std::byte* bytes, FrameHeader& header) = 0;
  // Where a fragment's payload may be written directly, from OffsetOf(header) on; null if it is not
  // wanted. Ask again after anything else has run.
  virtual Body* Target(const FrameHeader& header) = 0;

  // The whole payload, of `header.length` bytes. Events point into it, so the bytes (not the list)
  // must stay as they are until Transport::Recycle(), even if the link is destroyed first.
  virtual void OnPayload(const FrameHeader& header, Segments payload) = 0;
  // Stands in for OnPayload() on a HandOverFrame. `block` is null if the link cannot borrow it.
  virtual void OnHandOver(const FrameHeader& header, Segments /*payload*/, BlockPtr /*block*/) {
    OnDropped(header);
  }
  // Whether the link has mapped all the blocks that the peer may lend. While it has not, the peer
  // is asked to lend none.
  virtual void OnCanBorrow(bool /*can*/) {}
  virtual void OnPlaced(const FrameHeader& header) = 0;   // It was all written to Target().
  virtual void OnDropped(const FrameHeader& header) = 0;  // It was unwanted, or had no room.

  // That many more bytes of the payload have come, but not all. That is a sign of life.
  virtual void OnPart(const FrameHeader& /*header*/, size_t /*size*/) {}

  // A DirectAccess::Move() has ended, and the link has let go of its body.
  virtual void OnMoved(uint64_t /*transfer*/, Moved /*result*/) {}

 protected:
  ~LinkHandler() = default;
};

// What a link can do. The handshake tells the sender its sizes.
struct LinkLimits {
  size_t frame_size = 0;     // The payload of any frame: kMinFrameSize to kMaxFrameSize.
  size_t fragment_size = 0;  // That of a fragment: at least frame_size, and whole pages.
  bool checksums = true;     // False where bytes cannot be damaged on the way.
  // False where nothing lies between the two ends, so that silence can only mean a silent peer.
  bool can_fail_silently = true;
  bool lends_blocks = false;
  bool local = false;  // Its bytes cross no network, so it is never sealed.
  // Its buffers have room for these sizes only behind a header in the clear.
  bool sizes_are_tight = false;
};

// How much is worth preparing for the next Write().
struct Room {
  size_t bytes = 0;                   // An estimate. The core offers at least one frame anyway.
  size_t frame_size = kMaxFrameSize;  // May lower the agreed size for this write, to kMinFrameSize.
  size_t fragment_size = SIZE_MAX;    // Likewise.
  size_t frames = SIZE_MAX;           // An estimate too.
};

// The part of a link that moves bytes between two nodes' memory without frames. Whatever it cannot
// do, the core does with frames.
class DirectAccess {
 public:
  // Gives the peer access to exactly these bytes, with the rights in `flags` (NEAP_EXPOSE_READ and
  // _WRITE), until Withdraw() or Close(). Asked again for the same `exposure`, it gives the same
  // key.
  virtual std::optional<RemoteKey> Grant(uint64_t exposure, Segment range, uint32_t flags) = 0;
  // No device can touch the range through that key afterwards. Harmless if there is none.
  virtual void Withdraw(uint64_t exposure) = 0;

  // Starts to write all of `local`'s payload to `remote`, or to read it from there. The link holds
  // a reference until OnMoved() or Close(). At most kMaxTransfers are under way. False if it
  // cannot.
  [[nodiscard]] virtual bool Move(uint64_t transfer, bool write, Body& local, RemoteKey remote) = 0;

 protected:
  ~DirectAccess() = default;
};

// Made by LinkMemory::New(). The core owns it, and destroys it outside of any callback.
class Link : public SlabObject {
 public:
  virtual ~Link() = default;

  void set_handler(LinkHandler* handler) { handler_ = handler; }

  virtual TransportKind kind() const = 0;
  virtual LinkLimits limits() const = 0;

  virtual Room room() const = 0;
  // Takes a prefix of the frames, each whole, and starts to transmit them. If that is not all,
  // OnWritable() or OnClosed() follows.
  virtual size_t Write(std::span<const OutFrame> frames) = 0;

  // A quicker Write() of one frame without checksums, for a link that has such. It does not throw.
  // If it returns false, nothing has happened.
  virtual bool TryWriteShort(const FrameHeader& /*header*/, Segment /*payload*/) { return false; }

  // From the next frame that arrives, and for all that are written, headers have kSealedHeaderSize
  // bytes that only the handler can read. The handler decrypts payloads where they lie, so those of
  // transfers, whose targets the application sees, must go to OnPayload(). Not for a local link.
  virtual void ExpectSeals() {}

  // The owner of a borrowed body wants it back. The link lets go of it if it can, by copying what
  // it has yet to send.
  virtual void LetGo(const Body& /*body*/) {}

  // Takes memory for `size` bytes that the peer can map, of at most `room`. Null if the link has no
  // such thing, or if its blocks that are in use or lent would then take more than `most`.
  virtual BlockPtr NewSharedBlock(size_t /*size*/, size_t /*room*/, size_t /*most*/) {
    return nullptr;
  }

  // Urgent frames use this link, one way or the other. A link that can queue more than a
  // millisecond's worth of bytes should stop doing so.
  virtual void KeepQueuesShort() {}

  // Whether the other end is known to be on this machine, and to run as this user or as root.
  virtual bool IsSameUser() const { return false; }
  // The id of the process at the other end, or 0 if that is not known.
  virtual int PeerProcess() const { return 0; }

  // Null unless both ends have it. It is good until Close().
  virtual DirectAccess* direct() { return nullptr; }

  // Stops at once. Neither the link nor a device touches a body or a granted range afterwards.
  virtual void Close() = 0;

 protected:
  LinkHandler* handler() const { return handler_; }

 private:
  LinkHandler* handler_ = nullptr;
};

// Where a link comes from, as far as that stays the same when its dialler dials again.
struct Origin {
  TransportKind kind = TransportKind::kCount;
  Address address;
  int process = 0;  // As Link::PeerProcess().
};

// A peer that has reached a listener, and has no link yet. It may pass to another thread and node,
// and turns the peer away if it is destroyed. The transport that made it must outlive it.
class Newcomer {
 public:
  explicit Newcomer(const Origin& origin) : origin_(origin) {}
  virtual ~Newcomer() = default;

  const Origin& origin() const { return origin_; }
  // The dialler's half of the connection's id, or 0 if it does not say. It consumes no input. If
  // the result is empty, ask again when fd() has more.
  virtual std::optional<uint64_t> PeekDiallerId() = 0;
  virtual int fd() const = 0;

 private:
  const Origin origin_;
};

class Acceptor {
 public:
  // Sets the link's handler, or closes and destroys the link and returns false.
  virtual bool Accept(std::unique_ptr<Link> link, const Address& from) = 0;

  // One that listens for other nodes gets each peer through Sort(), and never a link.
  virtual bool sorts() const { return false; }
  virtual void Sort(std::unique_ptr<Newcomer> /*newcomer*/) {}

 protected:
  ~Acceptor() = default;
};

enum class Polled : uint8_t {
  kNoBusyLinks,  // Whatever it has done, its next input will make a descriptor ready, or can wait.
  kNothing,      // It has busy links, which it polls itself, and found nothing to do.
  kSomething,
};

// A transport outlives its links.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual TransportKind kind() const = 0;
  virtual const char* name() const = 0;  // For the application and the log.

  // Returns the address with its real port. NEAP_NO_DEVICE says that this transport cannot serve
  // that address on this machine, which is no failure if another one can.
  virtual absl::StatusOr<Address> Listen(const Address& address, Acceptor& acceptor) = 0;
  virtual void StopListening() = 0;  // On every address.
  // Goes on as if its own listener had had the newcomer, which is from a transport of this kind.
  virtual void Adopt(std::unique_ptr<Newcomer> /*newcomer*/, Acceptor& /*acceptor*/) {}
  // Does not block. The handler gets OnOpen() or OnClosed(). `dialler_id` is for the other end's
  // Newcomer::PeekDiallerId().
  virtual absl::StatusOr<std::unique_ptr<Link>> Dial(const Address& address,
                                                     uint64_t dialler_id) = 0;

  // A pass is Recycle(), Progress(), the event loop's callbacks, and the core's writes. For an
  // owner that spins, most passes involve only the transport that has busy links, and leave out
  // Recycle() if nothing has happened.

  // The previous batch is over: the buffers that its events pointed into are free again.
  virtual void Recycle() = 0;
  // Does the work that no descriptor announces, without blocking.
  virtual Polled Progress() = 0;
  // Comes after the callbacks in some passes. Gives each link that still has input a short turn, if
  // its handler's Insist() allows it.
  virtual void CatchUp() = 0;
  // The owner may now sleep: make sure that new work makes the event loop readable. False if there
  // is work already. Not called while the owner spins.
  virtual bool Arm() = 0;
  // Gives back what has been idle. It runs straight after a Recycle(), soon after any traffic but
  // probes, and at the time that it returns, which may be kNever.
  virtual Time Maintain(Time now) = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_LINK_LINK_H_
