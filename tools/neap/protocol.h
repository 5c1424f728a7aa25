// What `neap perf` and `neap serve` say to each other.
//
// Each client node sends kStart, its messages, and kFinish. All go to one port, so they stay in
// order. A control message is told from the others by the size of its header.
//
// To read or write, a client sends kBorrow and waits for kLent or kRefused; the loan ends with
// kReturn or kFinish. A verified transfer has its Stamp attached, which the server answers with
// kChecked once the slot may be used again.
//
// For calls, the server binds a port for the run, and names it in kReady. It echoes each request.
#ifndef NEAP_TOOLS_NEAP_PROTOCOL_H_
#define NEAP_TOOLS_NEAP_PROTOCOL_H_

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "neap.hpp"
#include "tools/neap/verify.h"

namespace neap::perf {

inline constexpr uint16_t kPort = 18700;
inline constexpr uint32_t kVersion = 2;
inline constexpr size_t kMaxControlPayload = 256;

enum class Mode : uint8_t { kLatency, kStream, kBurst, kRead, kWrite, kCall };
inline constexpr std::array kModeNames = {"latency", "stream", "burst", "read", "write", "call"};

constexpr bool IsOneSided(Mode mode) { return mode == Mode::kRead || mode == Mode::kWrite; }

// Its size and its first two fields are the same in every version.
struct Control {
  enum class Type : uint16_t {
    kStart,
    kReady,
    kFinish,
    kResult,
    kBorrow,
    kLent,     // The payload is the cookie.
    kRefused,  // The payload is the reason.
    kChecked,
    kReturn,
  };

  static bool IsIn(const Event& message) { return message.header().size() == sizeof(Control); }
  static Control From(const Event& message) {
    Control control;
    std::memcpy(&control, message.header().data(), sizeof control);
    return control;
  }

  uint32_t version = kVersion;
  Type type = Type::kStart;

  // Of kStart and kBorrow.
  Mode mode = Mode::kStream;
  uint8_t verify = 0;
  uint64_t run = 0;    // Random, and shared by the nodes of one command.
  uint64_t peers = 0;  // How many those are.
  uint64_t seed = 0;
  uint64_t size = 0;
  uint64_t warmup = 0;
  uint64_t count = 0;  // After the warm-up.

  // Of kResult: messages received. Of kBorrow and kChecked: the number of the next transfer. Of
  // kReady: the port for calls.
  uint64_t position = 0;
  Faults faults;  // Of kResult.
};

// The header of a verified call. Calls have a connection of their own, so it names its session.
struct CallStamp {
  Stamp stamp;
  uint64_t seed;
};

static_assert(std::endian::native == std::endian::little);
static_assert(std::has_unique_object_representations_v<Control>, "padding would be sent");
static_assert(sizeof(Control) != sizeof(Stamp) && sizeof(Control) <= NEAP_MAX_HEADER);

template <typename Header>
Bytes BytesOf(const Header& header) {
  return std::as_bytes(std::span(&header, 1));
}

}  // namespace neap::perf

#endif  // NEAP_TOOLS_NEAP_PROTOCOL_H_
