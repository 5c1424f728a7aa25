#include "core/wire/proof.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

namespace neap::core {

std::string Prove(const Key& key, Prover prover, const Transcript& transcript) {
  std::string text = prover == Prover::kDialler ? "neap dialler 1" : "neap listener 1";
  // With their lengths, so that no byte can move from one part to the next.
  for (const std::string_view part : {transcript.hello, transcript.challenge, transcript.answer}) {
    const auto size = static_cast<uint32_t>(part.size());
    text.append(reinterpret_cast<const char*>(&size), sizeof size).append(part);
  }
  std::string proof(kProofSize, '\0');
  const unsigned char* result =
      HMAC(EVP_sha256(), key.secret.data(), static_cast<int>(key.secret.size()),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(),
           reinterpret_cast<unsigned char*>(proof.data()), nullptr);
  return result != nullptr ? proof : std::string();
}

bool Proves(std::string_view proof, const Key& key, Prover prover, const Transcript& transcript) {
  if (proof.size() != kProofSize) return false;
  const std::string expected = Prove(key, prover, transcript);
  return !expected.empty() && CRYPTO_memcmp(proof.data(), expected.data(), kProofSize) == 0;
}

}  // namespace neap::core
