// What two endpoints say to each other, in datagrams of one Neap port. docs/libfabric.md gives the
// rules. These structs are the wire, so a released field never changes.
#ifndef NEAP_BINDINGS_LIBFABRIC_PROTOCOL_H_
#define NEAP_BINDINGS_LIBFABRIC_PROTOCOL_H_

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

#include "bindings/libfabric/address.h"
#include "bindings/libfabric/buffers.h"
#include "neap.hpp"

namespace neap::fabric {

static_assert(std::endian::native == std::endian::little);

inline constexpr uint16_t kPort = 1;
inline constexpr uint32_t kProtocolVersion = 1;

// The largest payload of a datagram. A larger message waits at its sender until it has a receive.
inline constexpr size_t kMaxEager = 128 << 10;
// The most that may be injected, and the most that a read or a write carries in its datagrams.
inline constexpr size_t kMaxInline = 16 << 10;
// Unless the caller asks for more. An injected message that has to wait takes a copy, and MPICH
// injects whatever it may, so a higher figure would block its awaited message sooner.
inline constexpr size_t kDefaultInjectSize = 256;
// Far more unfinished sends, or receives, than an endpoint promises to take. It only stops a caller
// that would post for ever.
inline constexpr size_t kMaxOperations = 1 << 20;
// How many reads and writes one connection has under way each way.
inline constexpr size_t kMaxAccesses = 64;

enum class Kind : uint8_t {
  kHello = 1,  // The dialler's first: a Greeting.
  kWelcome,    // The answer, once the other end has chosen this connection: a Greeting.
  kMessage,    // id, tag, data, size; the bytes.
  kOffer,      // The same, with Pieces to read them from.
  kDone,       // id, error; the bytes of a short read.
  kGrant,      // size: all the credit so far.
  kStuck,      // size: all the credit seen so far; data: what the next message costs.
  kLook,       // id: list the waiting messages from this one on.
  kListing,    // Their Headers.
  kTake,       // id: send this waiting message now, without credit.
  kWrite,      // id, tag (the key), offset, data, size; the bytes or, beyond kMaxInline, Pieces.
  kRead,       // The same, with Pieces or nothing.
  kReserve,    // id: set this waiting message aside for a later kTake.
  kRecall,     // size: return the credit beyond this.
  kReturn,     // size: this much credit will not be used.
};

// The bits of Header::flags.
inline constexpr uint8_t kTagged = 1;
inline constexpr uint8_t kHasData = 2;
inline constexpr uint8_t kAwaitsAck = 4;   // The sender waits for Neap's ack, so send it at once.
inline constexpr uint8_t kAwaitsDone = 8;  // Answer a kMessage once it is placed or stored.
inline constexpr uint8_t kTaken = 16;      // It answers a kTake.
inline constexpr uint8_t kLast = 32;       // Nothing waits beyond this listing.

struct Header {
  Kind kind{};
  uint8_t flags = 0;
  uint16_t unused = 0;
  int32_t error = 0;  // One of libfabric's numbers.
  uint64_t id = 0;    // They rise in the order of posting.
  uint64_t tag = 0;
  uint64_t data = 0;
  uint64_t size = 0;
  uint64_t offset = 0;
};
static_assert(sizeof(Header) == 48);

struct Greeting {
  uint32_t version = kProtocolVersion;
  uint32_t unused = 0;
  uint64_t incarnation = 0;  // Tells an endpoint from an earlier one at its address.
  Address from;
  Address to;
};
static_assert(sizeof(Greeting) == 64);

// One exposed buffer.
struct Piece {
  Cookie cookie;
  uint64_t size;
};
static_assert(sizeof(Piece) == 40);

// The credit that a message takes: at most what it holds while it waits for its receive. A slot can
// be twice its payload. An offer costs more than it holds, to bound what its sender has to expose.
inline size_t CostOf(const Header& header) {
  return header.kind == Kind::kOffer ? 4096 : 2 * header.size + 512;
}

template <typename Record>
Bytes BytesOf(const Record& record) {
  return std::as_bytes(std::span(&record, 1));
}

// A later version may add fields at the end.
inline std::optional<Header> HeaderOf(const Event& datagram) {
  if (datagram.header().size() < sizeof(Header)) return {};
  Header header;
  std::memcpy(&header, datagram.header().data(), sizeof header);
  return header;
}

template <typename Record>
std::vector<Record> RecordsOf(const Event& datagram) {
  std::vector<Record> records(datagram.size() / sizeof(Record));
  Buffers(records.data(), records.size() * sizeof(Record)).Fill(datagram.payload());
  return records;
}

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_PROTOCOL_H_
