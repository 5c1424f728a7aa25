#ifndef NEAP_CORE_BASE_CONFIG_H_
#define NEAP_CORE_BASE_CONFIG_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/base/address.h"
#include "core/base/base.h"

namespace neap::core {

inline constexpr size_t kMaxAdvertised = 8;
inline constexpr size_t kMaxKeys = 8;

struct Key {
  bool operator==(const Key&) const = default;
  // One without a secret stands for the role that a peer's certificate gives.
  bool of_certificate() const { return secret.empty(); }

  std::string name;  // Only this node's: it never crosses the wire. Several keys may share one.
  std::string secret;
};

// The contents of three files, in PEM format.
struct Certificates {
  bool operator==(const Certificates&) const = default;

  std::string chain;
  std::string private_key;
  std::string authorities;
};

enum class Encryption : uint8_t { kOff, kPreferred, kRequired };

// A key seals this many frames. With kMaxFrameSize that is 2^33 blocks, and RFC 8446 allows AES-GCM
// 2^34.5.
inline constexpr uint32_t kFramesPerKey = 1U << 20;

// What a profile says of one port. It overrides the port's options, except where it is 0.
struct PortLimits {
  bool operator==(const PortLimits&) const = default;

  size_t queue_limit = 0;
  size_t peer_limit = 0;
};

// What the core takes from a profile. Each comment starts with the profile's key.
struct Config {
  std::string name;              // name: shown to peers; at most 63 printable characters
  std::string cluster = "neap";  // cluster: has the same limits, and must equal the peer's

  std::vector<Address> advertise;  // advertise: more paths to this node; port 0 is the first bound
  std::vector<Key> keys;           // security.key_file: best first; with none, anyone gets in
  std::vector<std::string> info_keys;  // security.info_keys: the keys that may ask for `neap info`
  Encryption encryption = Encryption::kOff;  // security.encryption: needs keys or certificates
  // security.certificate_file, private_key_file and ca_file: only with encryption
  std::optional<Certificates> certificates;

  size_t budget = 256 * kMiB;  // memory.budget

  size_t max_message_size = 16 * kMiB;   // limits.message_size: 1 KiB to 1 GiB
  size_t flow_window = 4 * kMiB;         // limits.flow_window: unacknowledged; 64 KiB to 1 GiB
  size_t peer_window = 16 * kMiB;        // limits.peer_window: over all flows; at least flow_window
  uint32_t max_flows = 256;              // limits.flows_per_peer: each way; 1 to 65536
  std::map<uint16_t, PortLimits> ports;  // ports: by number

  Duration connect_timeout = 10 * kSecond;  // timeouts.connect: until the first link is up
  Duration link_timeout = 5 * kSecond;      // timeouts.link: silence or a handshake, until a redial
  Duration peer_timeout = 15 * kSecond;     // timeouts.peer: silence until the end; at least `link`
  Duration idle_probe = 30 * kSecond;       // timeouts.idle_probe: between probes of an idle peer
  Duration path_timeout = kSecond;          // timeouts.path: silence until other paths are tried
  Duration failback_time = 5 * kSecond;  // timeouts.failback: for which a better path must answer

  bool checksums = true;  // checksums: of payloads; on unless both ends turn them off

  // Accepted links that await their handshake. Beyond this the oldest makes way, so that silent
  // sockets cannot keep a real client out. A node lowers it where descriptors are few.
  size_t max_pending_links = 2048;

  // No profile sets this: it lets a simulation start its flows where their numbers soon wrap.
  uint64_t first_sequence = 0;
  // Nor this: without it a simulated node stands for a peer of the first release.
  bool offers_credit = true;
  // Nor this, in which all nodes must agree: it lets a simulation see keys change.
  uint32_t frames_per_key = kFramesPerKey;
};

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_CONFIG_H_
