#include "core/wire/proof.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <initializer_list>

namespace neap::core {
namespace {

// With their lengths, so that no byte can move from one part to the next.
std::string Labelled(std::string text, std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    const auto size = static_cast<uint32_t>(part.size());
    text.append(reinterpret_cast<const char*>(&size), sizeof size).append(part);
  }
  return text;
}

std::string Hmac(const Key& key, const std::string& text) {
  std::string proof(kProofSize, '\0');
  const unsigned char* result =
      HMAC(EVP_sha256(), key.secret.data(), static_cast<int>(key.secret.size()),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(),
           reinterpret_cast<unsigned char*>(proof.data()), nullptr);
  return result != nullptr ? proof : std::string();
}

}  // namespace

std::string Prove(const Key& key, Prover prover, const Transcript& transcript) {
  return Hmac(key, Labelled(prover == Prover::kDialler ? "neap dialler 1" : "neap listener 1",
                            {transcript.hello, transcript.challenge, transcript.answer}));
}

std::string BindingOf(std::string_view hello, std::string_view challenge,
                      std::string_view selection) {
  const std::string text = Labelled("neap binding 1", {hello, challenge, selection});
  std::string digest(kProofSize, '\0');
  const int result =
      EVP_Digest(text.data(), text.size(), reinterpret_cast<unsigned char*>(digest.data()), nullptr,
                 EVP_sha256(), nullptr);
  return result == 1 ? digest : std::string();
}

std::string SharedKeyOf(const Key& key, std::string_view binding) {
  return Hmac(key, Labelled("neap shared key 1", {binding}));
}

bool Proves(std::string_view proof, const Key& key, Prover prover, const Transcript& transcript) {
  if (proof.size() != kProofSize) return false;
  const std::string expected = Prove(key, prover, transcript);
  return !expected.empty() && CRYPTO_memcmp(proof.data(), expected.data(), kProofSize) == 0;
}

}  // namespace neap::core
