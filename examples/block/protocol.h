// What the block server and its clients say to each other: calls, each with a Request as its header
// and a Reply as that of its answer. Data is the payload.
//
// Neap hides broken links. What is left for the protocol is a server that restarts, and a change
// that is still on its way to the disk when its client has given up on it:
//
// - Each start of the server is a *run*, with a random number. A request names the run that its
//   client knows, so no client overlooks a restart.
// - A run is divided into *eras* by fences. A change names its era, and is turned back if that has
//   ended. A client that still waits for it sends it again, and any other change is gone for good.
#ifndef NEAP_EXAMPLES_BLOCK_PROTOCOL_H_
#define NEAP_EXAMPLES_BLOCK_PROTOCOL_H_

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>

#include "neap.hpp"

namespace block {

inline constexpr uint16_t kPort = 4010;

// A client divides longer requests into pieces. Each end may have a lower limit for data.
inline constexpr uint32_t kMaxDataPiece = 1 << 20;
// For trim and zero, which may have to write every byte before the call's deadline.
inline constexpr uint32_t kMaxEmptyPiece = 64 << 20;

enum class Kind : uint32_t {
  kHello = 1,  // Only asks for a Reply.
  kFence = 2,  // Starts an era, and is answered once the changes of earlier ones have ended.
  kRead = 3,
  kWrite = 4,
  kTrim = 5,
  kZero = 6,
  kFlush = 7,
};

inline bool IsChange(Kind kind) {
  return kind == Kind::kWrite || kind == Kind::kTrim || kind == Kind::kZero;
}

inline constexpr uint32_t kThenFlush = 1;  // For a change: this is FUA.
inline constexpr uint32_t kMayTrim = 2;    // For kZero: it may leave a hole.

struct Request {
  Kind kind = Kind::kHello;
  uint32_t flags = 0;
  uint64_t offset = 0;
  uint64_t length = 0;
  uint64_t run = 0;
  uint64_t era = 0;
};

// The last three come as the call's error, with a text.
enum class Verdict : uint32_t {
  kDone = 0,
  kStale = 1,  // Nothing was done, since the run or the era is over.
  kInvalid = 2,
  kNoSpace = 3,
  kFailed = 4,
};

struct Reply {
  Verdict verdict = Verdict::kDone;
  uint32_t piece_size = 0;  // The most data that the server takes or gives in one call.
  uint64_t volume_size = 0;
  uint64_t run = 0;
  uint64_t era = 0;
  uint64_t clean_run = 0;  // An earlier run that ended with all its changes on the disk, or 0.
};

// Both go on the wire as they are. A later release may add to their ends, and changes nothing else.
static_assert(offsetof(Request, era) == 32 && offsetof(Reply, clean_run) == 32);
template <typename Header>
concept WireHeader =
    std::has_unique_object_representations_v<Header> && std::endian::native == std::endian::little;

template <WireHeader Header>
neap::Bytes BytesOf(const Header& header) {
  return std::as_bytes(std::span(&header, 1));
}

// Nothing if the event is of another protocol.
template <WireHeader Header>
std::optional<Header> HeaderOf(const neap::Event& event) {
  Header header;
  if (event.header().size() < sizeof header) return {};
  std::memcpy(&header, event.header().data(), sizeof header);
  return header;
}

// Calls `bind` with ever smaller `piece_size`, until the profile's limits.message_size and budget
// allow it. Throws the neap::Error of the smallest.
template <typename Bind>
auto BindForLargestPiece(uint32_t& piece_size, Bind bind) {
  for (piece_size = kMaxDataPiece;; piece_size /= 2) {
    auto port = bind(piece_size);
    if (port.ok() || piece_size == NEAP_MAX_ERROR) return std::move(port).value();
  }
}

}  // namespace block

#endif  // NEAP_EXAMPLES_BLOCK_PROTOCOL_H_
