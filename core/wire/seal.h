// Seals and opens frames with AES-128-GCM. docs/wire.md gives the construction.
//
// A link holds only the bytes of its keys. The cipher's state is the node's, and is keyed anew when
// another link uses it.
//
// Threading: one thread at a time.
#ifndef NEAP_CORE_WIRE_SEAL_H_
#define NEAP_CORE_WIRE_SEAL_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/base/config.h"
#include "core/wire/wire.h"

struct gcry_cipher_handle;

namespace neap::core {

// One direction of one link. A copy that is used too would repeat its nonces.
struct SealKey {
  static constexpr size_t kKeySize = 16;
  static constexpr size_t kMaskSize = 12;

  std::array<uint8_t, kKeySize + kMaskSize> secret{};  // The key, and then the nonce mask.
  uint32_t frames = 0;                                 // How many it has been used for.
};

struct LinkKeys {
  ~LinkKeys();  // Wipes them.

  SealKey out;
  SealKey in;
};

using SealedHeader = std::array<std::byte, kSealedHeaderSize>;

class Sealer {
 public:
  // Only tests change keys more often, and then at both ends.
  explicit Sealer(uint32_t frames_per_key = kFramesPerKey) : frames_per_key_(frames_per_key) {}

  // Each of these returns false if the bytes are not authentic or a library fails. The key must
  // not be used again then, and what was written is garbage.

  // `frame` is in the clear, and its first segment holds its whole header. `out` takes kSealGrowth
  // more bytes.
  [[nodiscard]] bool Seal(SealKey& key, Segments frame, std::byte* out);
  // Opens the next frame's header where it lies. The result has no checksums.
  [[nodiscard]] bool OpenHeader(SealKey& key, SealedHeader& bytes, FrameHeader& header);
  // Opens that frame's payload where it lies, from `offset` on. `opened` is as OpenHeader() left
  // it. An empty payload needs no call, and an unwanted one may be left out.
  [[nodiscard]] bool OpenPayload(const SealKey& key, const SealedHeader& opened, Segments payload,
                                 size_t offset);

  // Wipes what is left here of a link's keys.
  void Forget(const LinkKeys& keys);

 private:
  // The two halves of a frame have a nonce each.
  enum class Part : uint8_t { kHeader, kPayload };

  class Cipher {
   public:
    Cipher() = default;
    Cipher(const Cipher&) = delete;
    Cipher& operator=(const Cipher&) = delete;
    ~Cipher() { Clear(); }

    // Begins a part of the latest frame of `key`.
    [[nodiscard]] bool Start(const SealKey& key, Part part);
    gcry_cipher_handle* handle() const { return handle_; }
    bool Holds(const SealKey& key) const;
    void Clear();

   private:
    gcry_cipher_handle* handle_ = nullptr;  // Null unless it has been given `key_`.
    std::array<uint64_t, 2> key_{};
  };

  [[nodiscard]] bool Advance(SealKey& key) const;

  const uint32_t frames_per_key_;
  Cipher sealing_;
  Cipher opening_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_WIRE_SEAL_H_
