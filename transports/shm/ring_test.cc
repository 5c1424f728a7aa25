#include "transports/shm/ring.h"

#include <gtest/gtest.h>

#include <cstring>
#include <memory>
#include <random>
#include <string>
#include <thread>

namespace neap::transports::shm {
namespace {

using Found = RingReader::Found;

constexpr size_t kCapacity = 6 * core::kKiB;

std::string Bytes(size_t size, uint32_t seed) {
  std::string text(size, '\0');
  for (char& byte : text) byte = static_cast<char>((seed = seed * 1664525 + 1013904223) >> 24);
  return text;
}

std::string TextOf(const Record& record) {
  std::string text(reinterpret_cast<const char*>(record.head), kHeadSize);
  for (const core::Segment& piece : record.payload()) {
    text.append(static_cast<const char*>(piece.data), piece.size);
  }
  return text;
}

class Ring : public ::testing::Test {
 protected:
  struct alignas(kLine) Memory : std::array<std::byte, kCapacity> {};

  // The record is Bytes(kHeadSize + size, number), passed in two segments.
  bool Push(uint32_t number, size_t size) {
    if (!writer_.Fits(size)) return false;
    const std::string text = Bytes(kHeadSize + size, number);
    const size_t cut = text.size() * 2 / 3;
    const std::array<core::Segment, 2> segments = {
        {{text.data(), cut}, {text.data() + cut, text.size() - cut}}};
    writer_.Push(number, text.data(), segments, kHeadSize, size);
    return true;
  }

  bool Inside(const void* data, size_t size) const {
    const size_t offset = static_cast<const std::byte*>(data) - memory_->data();
    return offset <= kCapacity && size <= kCapacity - offset;
  }

  // On the heap and of the exact size, so that AddressSanitizer sees a step outside it.
  std::unique_ptr<Memory> memory_ = std::make_unique<Memory>();
  Word released_ = 0;
  RingWriter writer_{*memory_, released_};
  RingReader reader_{*memory_, released_};
  Record record_;
};

TEST_F(Ring, TheBytesAreThoseOfLayoutVersionOne) {
  ASSERT_TRUE(Push(7, 72));  // A frame with one message of 64 bytes: two lines.
  ASSERT_TRUE(Push(8, 1024));
  const std::string bytes(reinterpret_cast<const char*>(memory_->data()), kCapacity);
  EXPECT_EQ(bytes.substr(0, 120), std::string("\x48\0\0\x80\x07\0\0\0", 8) + Bytes(112, 7));
  EXPECT_EQ(bytes.substr(128, 48), std::string("\0\x04\0\x80\x08\0\0\0", 8) + Bytes(40, 8));
  EXPECT_EQ(bytes.substr(192, 1024), Bytes(1064, 8).substr(40));
  EXPECT_EQ(writer_.position(), 192 + 1024);
}

TEST_F(Ring, RecordsOfEverySizeSurviveTheWrap) {
  size_t wrapped = 0;
  for (uint32_t size = 0; size <= MaxPayload(kCapacity); ++size) {
    const uint32_t number = size - 100;  // Numbers wrap too.
    ASSERT_TRUE(Push(number, size)) << size;
    ASSERT_EQ(reader_.Pop(number, record_), Found::kRecord);
    ASSERT_TRUE(TextOf(record_) == Bytes(kHeadSize + size, number)) << size;
    ASSERT_TRUE(reader_.empty()) << "an old payload passes for a record";
    wrapped += record_.payload().size() - 1;
    reader_.Release();
  }
  EXPECT_GT(wrapped, 1000);
  EXPECT_FALSE(writer_.Fits(MaxPayload(kCapacity) + 1));
}

TEST_F(Ring, ARecordStaysUntilItIsReleased) {
  ASSERT_TRUE(Push(0, 2000));
  ASSERT_EQ(reader_.Pop(0, record_), Found::kRecord);
  uint32_t count = 1;
  while (Push(count, 0)) ++count;
  EXPECT_EQ(writer_.held(), kCapacity - kLine);
  EXPECT_EQ(TextOf(record_), Bytes(kHeadSize + 2000, 0));
  reader_.Release();
  EXPECT_TRUE(Push(count, 2000));
  EXPECT_FALSE(Push(count + 1, 0));
}

TEST_F(Ring, ARecordWaitsForItsTurn) {
  ASSERT_TRUE(Push(5, 10));
  EXPECT_FALSE(reader_.empty());
  EXPECT_EQ(reader_.Pop(4, record_), Found::kNothing);
  EXPECT_EQ(reader_.Pop(5, record_), Found::kRecord);
}

TEST_F(Ring, AnEmptyRingMayLoseItsPagesAtAnyPosition) {
  for (uint32_t number = 0; number < 50; ++number) {
    ASSERT_TRUE(Push(number, 700));
    ASSERT_EQ(reader_.Pop(number, record_), Found::kRecord);
    ASSERT_EQ(TextOf(record_), Bytes(kHeadSize + 700, number));
    reader_.Release();
    memory_->fill({});
  }
}

TEST_F(Ring, SpaceThatWasNeverUsedCannotBeReleased) {
  ASSERT_TRUE(Push(0, 4000));
  for (const uint64_t claim : {writer_.position() + 1, UINT64_MAX, uint64_t{1} << 63}) {
    released_ = claim;
    EXPECT_FALSE(writer_.Fits(4000)) << claim;
  }
}

TEST_F(Ring, BothEndsStayInsideWhateverTheMemoryHolds) {
  std::mt19937_64 random(1);
  std::array<size_t, 3> counts{};
  for (uint32_t number = 0; number < 50'000; ++number) {
    Push(number, random() % 300);
    // Noise alone would never carry the right number, so half of it does.
    uint64_t word = random() >> random() % 64;
    if (random() % 2 == 0) word = uint64_t{number} << 32 | 1U << 31 | (word & INT32_MAX);
    std::memcpy(memory_->data() + reader_.position() % kCapacity, &word, sizeof word);
    const Found found = reader_.Pop(number, record_);
    ++counts[static_cast<size_t>(found)];
    if (found == Found::kRecord) {
      ASSERT_TRUE(Inside(record_.head, kHeadSize));
      for (const core::Segment& piece : record_.payload()) {
        ASSERT_TRUE(Inside(piece.data, piece.size));
      }
      ASSERT_EQ(core::SizeOf(record_.payload()), record_.size);
    }
    released_ = writer_.position() + kCapacity - random() % (3 * kCapacity);
    ASSERT_LT(writer_.Refresh(), kCapacity);
  }
  for (const size_t count : counts) EXPECT_GT(count, 1000);
}

TEST_F(Ring, TwoThreadsSeeWholeRecordsInOrder) {
  constexpr uint32_t kCount = 5000;
  const auto size_of = [](uint32_t number) {
    return number * 37 % (number % 50 == 0 ? 6000 : 200);
  };
  std::thread writer([&] {
    for (uint32_t number = 0; number < kCount; ++number) {
      while (!Push(number, size_of(number))) std::this_thread::yield();
    }
  });
  size_t intact = 0;
  for (uint32_t number = 0; number < kCount; ++number) {
    while (reader_.Pop(number, record_) != Found::kRecord) {
      reader_.Release();
      std::this_thread::yield();
    }
    intact += TextOf(record_) == Bytes(kHeadSize + size_of(number), number) ? 1 : 0;
  }
  writer.join();
  EXPECT_EQ(intact, kCount);
}

}  // namespace
}  // namespace neap::transports::shm
