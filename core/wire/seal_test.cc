#include "core/wire/seal.h"

#include <gtest/gtest.h>

#include <cstring>
#include <set>
#include <vector>

#include "absl/strings/escaping.h"

namespace neap::core {
namespace {

using absl::HexStringToBytes;

SealKey KeyOf(const std::string& secret) {
  SealKey key;
  std::memcpy(key.secret.data(), secret.data(), std::min(secret.size(), key.secret.size()));
  return key;
}

// In pieces of `step` bytes.
std::vector<Segment> Cut(const std::string& bytes, size_t step) {
  std::vector<Segment> pieces;
  for (size_t at = 0; at < bytes.size(); at += step)
    pieces.push_back({&bytes[at], std::min(step, bytes.size() - at)});
  return pieces;
}

std::string Sealed(Sealer& sealer, SealKey& key, const std::string& payload, size_t step = 4096) {
  const FrameHeader header{.type = FrameType::kPacked,
                           .length = static_cast<uint32_t>(payload.size())};
  std::vector<Segment> frame = Cut(payload, step);
  frame.insert(frame.begin(), {&header, sizeof header});
  std::string out(kSealedHeaderSize + payload.size(), '\0');
  EXPECT_TRUE(sealer.Seal(key, frame, reinterpret_cast<std::byte*>(out.data())));
  return out;
}

// The payload, or "refused".
std::string Opened(Sealer& sealer, SealKey& key, std::string bytes, size_t step = 4096) {
  SealedHeader sealed;
  std::memcpy(sealed.data(), bytes.data(), sealed.size());
  FrameHeader header;
  const bool good =
      sealer.OpenHeader(key, sealed, header) &&
      (header.length == 0 || sealer.OpenPayload(key, sealed, Cut(bytes, step), sealed.size()));
  return good ? bytes.substr(sealed.size()) : "refused";
}

// Test case 3 of the specification of GCM. The mask is its nonce with the payload's bit flipped.
TEST(Sealer, APayloadIsPlainAes128Gcm) {
  const SealKey start =
      KeyOf(HexStringToBytes("feffe9928665731c6d6a8f9467308308cbfebabefacedbaddecaf888"));
  const std::string plain = HexStringToBytes(
      "d9313225f88406e5a55909c5aff5269a86a7a9531534f7da2e4c303d8a318a72"
      "1c3c0c95956809532fcf0e2449a6b525b16aedf5aa0de657ba637b391aafd255");
  Sealer sealer;
  SealKey key = start;
  const std::string bytes = Sealed(sealer, key, plain);
  EXPECT_EQ(absl::BytesToHexString(bytes.substr(kSealedHeaderSize)),
            "42831ec2217774244b7221b784d0d49ce3aa212f2c02a4e035c17e2329aca12e"
            "21d514b25466931c7d8f6a5aac84aa051ba30b396a0aac973d58e091473f5985");
  SealedHeader sealed;
  std::memcpy(sealed.data(), bytes.data(), sealed.size());
  FrameHeader header;
  key = start;
  ASSERT_TRUE(sealer.OpenHeader(key, sealed, header));
  EXPECT_EQ(absl::BytesToHexString({reinterpret_cast<const char*>(&sealed[32]), 16}),
            "4d5c2af327cd64a62cf35abd2ba6fab4");
}

TEST(Sealer, HowAPayloadIsCutMakesNoDifference) {
  std::string payload(5000, '\0');
  for (size_t index = 0; index < payload.size(); ++index)
    payload[index] = static_cast<char>(index % 251);
  Sealer sealer;
  SealKey whole = KeyOf("key");
  const std::string expected = Sealed(sealer, whole, payload, payload.size());
  for (const size_t step : {1, 7, 16, 17, 255, 1031, 4096}) {
    SealKey out = KeyOf("key");
    SealKey in = out;
    EXPECT_TRUE(Sealed(sealer, out, payload, step) == expected) << step;
    EXPECT_TRUE(Opened(sealer, in, expected, step) == payload) << step;
  }
}

TEST(Sealer, EveryBitCounts) {
  Sealer sealer;
  for (const std::string payload : {"", "a short payload"}) {
    SealKey out = KeyOf("key");
    const std::string bytes = Sealed(sealer, out, payload);
    for (size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
      std::string spoilt = bytes;
      spoilt[bit / 8] = static_cast<char>(spoilt[bit / 8] ^ 1 << bit % 8);
      SealKey in = KeyOf("key");
      EXPECT_EQ(Opened(sealer, in, spoilt), "refused") << bit;
    }
  }
}

TEST(Sealer, NoKeyStreamComesTwiceWhileLinksTakeTurnsAndKeysChange) {
  Sealer sealer(/*frames_per_key=*/5);
  std::array out = {KeyOf("one link"), KeyOf("another")};
  std::array in = out;
  const std::string zeros(48, '\0');
  std::set<std::string> streams;
  std::set<decltype(SealKey::secret)> secrets;
  for (size_t frame = 0; frame < 100; ++frame) {
    const std::string bytes = Sealed(sealer, out[frame % 2], zeros);
    // The second block of the header is zeros too.
    EXPECT_TRUE(streams.insert(bytes.substr(16, 16)).second);
    EXPECT_TRUE(streams.insert(bytes.substr(kSealedHeaderSize + 16, 16)).second);
    EXPECT_EQ(Opened(sealer, in[frame % 2], bytes), zeros);
    secrets.insert(out[frame % 2].secret);
  }
  EXPECT_EQ(secrets.size(), 20);
}

}  // namespace
}  // namespace neap::core
