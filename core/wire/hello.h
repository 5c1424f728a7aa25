// The Hello message as a plain struct, and the rules for which two of them go together.
#ifndef NEAP_CORE_WIRE_HELLO_H_
#define NEAP_CORE_WIRE_HELLO_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/base/address.h"
#include "core/base/config.h"
#include "core/base/stats.h"
#include "core/wire/wire.h"

namespace neap::core {

enum class Refusal : uint8_t { kNone, kIncompatible, kUnknownConnection, kNotNow, kNotAllowed };

// hello.proto explains the fields.
struct Hello {
  uint32_t min_version = kWireVersion;
  uint32_t max_version = kWireVersion;
  std::string cluster;
  std::string name;
  uint64_t incarnation = 0;
  uint64_t dialler_id = 0;
  uint64_t acceptor_id = 0;
  uint64_t generation = 0;
  uint32_t frame_size = 0;
  uint32_t fragment_size = 0;
  uint32_t max_flows = 0;
  bool checksums = false;
  Refusal refusal = Refusal::kNone;
  std::string reason;
  std::string nonce;

  bool trial = false;
  uint8_t address_number = 0;
  std::vector<Address> advertised;  // At most kMaxAdvertised.
  uint32_t transports = 0;

  uint32_t first_allowance = 0;
  uint32_t peer_timeout_ms = 0;

  Encryption encryption = Encryption::kOff;
  bool local = false;
  bool certificate = false;
};

constexpr uint32_t BitOf(TransportKind kind) { return 1U << static_cast<int>(kind); }

std::string Encode(const Hello& hello);
// The texts of the result are printable and of bounded length, whatever the bytes were.
std::optional<Hello> DecodeHello(const std::string& bytes);

// Keeps only what explains a refusal to someone who has proven no key.
Hello Redacted(const Hello& hello);

// Why the two cannot talk, with both sides' values; empty if they can.
std::string FindConflict(const Hello& dialler, const Hello& acceptor);

}  // namespace neap::core

#endif  // NEAP_CORE_WIRE_HELLO_H_
