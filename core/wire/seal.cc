#include "core/wire/seal.h"

#include <gcrypt.h>
#include <openssl/core_names.h>
#include <openssl/crypto.h>
#include <openssl/kdf.h>
#include <openssl/params.h>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>

namespace neap::core {
namespace {

// A sealed header is the fields of a clear one and the payload's tag, encrypted, and then its own.
constexpr size_t kTagSize = 16;
constexpr size_t kFieldsSize = offsetof(FrameHeader, payload_crc);
constexpr size_t kHeaderTagOffset = kFieldsSize + kTagSize;
static_assert(kHeaderTagOffset + kTagSize == kSealedHeaderSize);

// Calls `step(data, size)` for each piece of the `size` bytes from `offset` on, until one fails.
template <typename Step>
bool EachPiece(Segments segments, size_t offset, size_t size, Step&& step) {
  for (const Segment& segment : segments) {
    const size_t skipped = std::min(offset, segment.size);
    const size_t piece = std::min(size, segment.size - skipped);
    auto* data = static_cast<std::byte*>(const_cast<void*>(segment.data));
    if (piece != 0 && !step(data + skipped, piece)) return false;
    offset -= skipped;
    size -= piece;
    if (size == 0) break;
  }
  return size == 0;
}

uint32_t LengthIn(const void* fields) {
  uint32_t length = 0;
  std::memcpy(&length, static_cast<const std::byte*>(fields) + offsetof(FrameHeader, length),
              sizeof length);
  return length;
}

bool ReplaceSecret(SealKey& key) {
  constexpr std::string_view kInfo = "neap key update 1";
  EVP_KDF* hkdf = EVP_KDF_fetch(nullptr, OSSL_KDF_NAME_HKDF, nullptr);
  EVP_KDF_CTX* context = EVP_KDF_CTX_new(hkdf);
  const std::array parameters = {
      OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST, const_cast<char*>("SHA256"), 0),
      OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_KEY, key.secret.data(), key.secret.size()),
      OSSL_PARAM_construct_octet_string(OSSL_KDF_PARAM_INFO, const_cast<char*>(kInfo.data()),
                                        kInfo.size()),
      OSSL_PARAM_construct_end()};
  // The context takes a copy of the old secret before the new one is written.
  const bool done = context != nullptr && EVP_KDF_CTX_set_params(context, parameters.data()) == 1 &&
                    EVP_KDF_derive(context, key.secret.data(), key.secret.size(), nullptr) == 1;
  EVP_KDF_CTX_free(context);
  EVP_KDF_free(hkdf);
  return done;
}

}  // namespace

LinkKeys::~LinkKeys() {
  OPENSSL_cleanse(&out, sizeof out);
  OPENSSL_cleanse(&in, sizeof in);
}

bool Sealer::Cipher::Holds(const SealKey& key) const {
  decltype(key_) other{};
  std::memcpy(other.data(), key.secret.data(), SealKey::kKeySize);
  // In constant time.
  return handle_ != nullptr && ((other[0] ^ key_[0]) | (other[1] ^ key_[1])) == 0;
}

void Sealer::Cipher::Clear() {
  if (handle_ != nullptr) gcry_cipher_close(std::exchange(handle_, nullptr));
  OPENSSL_cleanse(key_.data(), sizeof key_);
}

bool Sealer::Cipher::Start(const SealKey& key, Part part) {
  if (!Holds(key)) {
    // The library asks for this call before any other. It leaves the settings to the program.
    static const bool kInitialised = gcry_check_version(nullptr) != nullptr;
    if (!kInitialised ||
        (handle_ == nullptr &&
         gcry_cipher_open(&handle_, GCRY_CIPHER_AES128, GCRY_CIPHER_MODE_GCM, 0) != 0) ||
        gcry_cipher_setkey(handle_, key.secret.data(), SealKey::kKeySize) != 0) {
      Clear();
      return false;
    }
    std::memcpy(key_.data(), key.secret.data(), SealKey::kKeySize);
  }
  std::array<uint32_t, SealKey::kMaskSize / 4> nonce{};
  std::memcpy(nonce.data(), &key.secret[SealKey::kKeySize], sizeof nonce);
  nonce[0] ^= 2 * (key.frames - 1) + static_cast<uint32_t>(part);
  return gcry_cipher_setiv(handle_, nonce.data(), sizeof nonce) == 0;
}

// The count rises before a nonce is made of it, so not even a failure can leave one to be reused.
bool Sealer::Advance(SealKey& key) const {
  if (key.frames >= frames_per_key_) [[unlikely]] {
    if (!ReplaceSecret(key)) return false;
    key.frames = 0;
  }
  ++key.frames;
  return true;
}

bool Sealer::Seal(SealKey& key, Segments frame, std::byte* out) {
  if (!Advance(key)) return false;
  std::memcpy(out, frame.front().data, kFieldsSize);
  std::memset(out + kFieldsSize, 0, kTagSize);
  if (const size_t length = LengthIn(out); length != 0) {
    std::byte* next = out + kSealedHeaderSize;
    const auto encrypt = [&](const std::byte* data, size_t size) {
      return gcry_cipher_encrypt(sealing_.handle(), std::exchange(next, next + size), size, data,
                                 size) == 0;
    };
    if (!sealing_.Start(key, Part::kPayload) ||
        !EachPiece(frame, kFrameHeaderSize, length, encrypt) ||
        gcry_cipher_gettag(sealing_.handle(), out + kFieldsSize, kTagSize) != 0) {
      return false;
    }
  }
  return sealing_.Start(key, Part::kHeader) &&
         gcry_cipher_encrypt(sealing_.handle(), out, kHeaderTagOffset, nullptr, 0) == 0 &&
         gcry_cipher_gettag(sealing_.handle(), out + kHeaderTagOffset, kTagSize) == 0;
}

bool Sealer::OpenHeader(SealKey& key, SealedHeader& bytes, FrameHeader& header) {
  if (!Advance(key) || !opening_.Start(key, Part::kHeader) ||
      gcry_cipher_decrypt(opening_.handle(), bytes.data(), kHeaderTagOffset, nullptr, 0) != 0 ||
      gcry_cipher_checktag(opening_.handle(), &bytes[kHeaderTagOffset], kTagSize) != 0) {
    return false;
  }
  header = {};
  std::memcpy(static_cast<void*>(&header), bytes.data(), kFieldsSize);
  return true;
}

bool Sealer::OpenPayload(const SealKey& key, const SealedHeader& opened, Segments payload,
                         size_t offset) {
  const auto decrypt = [&](std::byte* data, size_t size) {
    return gcry_cipher_decrypt(opening_.handle(), data, size, nullptr, 0) == 0;
  };
  return opening_.Start(key, Part::kPayload) &&
         EachPiece(payload, offset, LengthIn(opened.data()), decrypt) &&
         gcry_cipher_checktag(opening_.handle(), &opened[kFieldsSize], kTagSize) == 0;
}

void Sealer::Forget(const LinkKeys& keys) {
  if (sealing_.Holds(keys.out)) sealing_.Clear();
  if (opening_.Holds(keys.in)) opening_.Clear();
}

}  // namespace neap::core
