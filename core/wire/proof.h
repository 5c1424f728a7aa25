// Proof that one end of a link holds a key: HMAC-SHA256 over all that the handshake has said.
#ifndef NEAP_CORE_WIRE_PROOF_H_
#define NEAP_CORE_WIRE_PROOF_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/base/config.h"

namespace neap::core {

inline constexpr size_t kNonceSize = 16;
inline constexpr size_t kProofSize = 32;

// Part of every proof, so that one end's cannot be played back as the other's.
enum class Prover : uint8_t { kDialler, kListener };

struct Transcript {
  std::string_view hello;      // The dialler's, as it was sent. It holds the dialler's nonce.
  std::string_view challenge;  // The listener's nonce.
  std::string_view answer;     // The listener's hello. Empty in the dialler's proof.
};

// Empty if OpenSSL fails.
std::string Prove(const Key& key, Prover prover, const Transcript& transcript);
// In constant time.
bool Proves(std::string_view proof, const Key& key, Prover prover, const Transcript& transcript);

// For TLS. `selection` is the dialler's proofs and then the listener's choice. Both are 32 bytes,
// or empty if OpenSSL fails.
std::string BindingOf(std::string_view hello, std::string_view challenge,
                      std::string_view selection);
std::string SharedKeyOf(const Key& key, std::string_view binding);

}  // namespace neap::core

#endif  // NEAP_CORE_WIRE_PROOF_H_
