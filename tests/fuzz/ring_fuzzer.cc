// Both sides of a link's rings, and a third party that writes into their memory. Until it does,
// every record arrives whole and in order. Afterwards each side still keeps to its own rings.
#include <fuzzer/FuzzedDataProvider.h>
#include <unistd.h>

#include <deque>

#include "transports/shm/duplex_rig.h"

namespace neap::transports::shm {
namespace {

class RingRig {
 public:
  explicit RingRig(FuzzedDataProvider& input)
      : input_(input), setup_(sides_[kDialler].Dial(memfd_)) {
    sides_[kAcceptor].Accept(memfd_, setup_);
    base_ = sides_[kDialler].charged();
  }

  void Step() {
    const auto side = static_cast<Side>(UpTo(3) / 3);  // Mostly one direction, so that it fills.
    DuplexRig& either = sides_[UpTo(1)];
    switch (UpTo(11)) {
      case 0:
      case 1:
      case 2:
      case 3:
        Write(side);
        break;
      case 4:
      case 5:
      case 6:
        Read(side, 1 + UpTo(3));
        break;
      case 7:
        Release(side);
        break;
      case 8:
      case 9:
        either.Shrink(UpTo(7) * 100 * core::kMillisecond,
                      UpTo(3) == 3 ? core::Urgency::kNow : core::Urgency::kRoutine);
        break;
      case 10:
        either.duplex().Await(UpTo(3));
        sides_[side].duplex().TakeBell(UpTo(3));
        break;
      default:
        Scribble(side);
    }
    NEAP_ASSERT(either.charged() <= base_ + FileSize(kMinRingSize) - kElasticStart);
  }

  void Finish() {
    // Nothing lies between the small rings and the others, so an overrun would show there.
    constexpr size_t kGap = kRecordAreaSize + 2 * kSmallRingSize;
    std::string gap(kElasticStart - kGap, 'g');
    NEAP_ASSERT(pread(memfd_.get(), gap.data(), gap.size(), kGap) > 0);
    NEAP_ASSERT(gap == std::string(gap.size(), '\0'));
    if (scribbled_) return;

    for (const Side writer : {kDialler, kAcceptor}) {
      Read(writer, unread_[writer].size());
      NEAP_ASSERT(unread_[writer].empty());
      Release(writer);
    }
    for (int round = 0; round < 3; ++round) {
      for (DuplexRig& side : sides_) side.Shrink(core::kSecond, core::Urgency::kRoutine);
    }
    for (const DuplexRig& side : sides_) NEAP_ASSERT(side.charged() == base_);
  }

 private:
  uint32_t UpTo(uint32_t most) { return input_.ConsumeIntegralInRange<uint32_t>(0, most); }

  void Write(Side writer) {
    const auto tier = static_cast<Tier>(UpTo(kLarge));
    const size_t size = UpTo(1) == 0 ? UpTo(255) : UpTo(TierSize(tier, kMinRingSize) / 2);
    std::string bytes = std::to_string(++pushes_);
    bytes.resize(kHeadSize + size, static_cast<char>(pushes_ | 1));
    if (sides_[writer].Push(tier, bytes)) unread_[writer].push_back(bytes);
    for (const Tier each : {kSmall, kMedium, kLarge}) {
      const RingWriter& ring = sides_[writer].duplex().writer(each);
      NEAP_ASSERT(ring.held() < ring.capacity());
    }
  }

  void Read(Side writer, size_t count) {
    DuplexRig& reader = sides_[Other(writer)];
    reader.duplex().Serve();
    for (; count != 0; --count) {
      Record record;
      const bool announced = reader.duplex().HasRecord();
      const RingReader::Found found = reader.duplex().Pop(record);
      NEAP_ASSERT(announced == (found != RingReader::Found::kNothing));
      NEAP_ASSERT(scribbled_ || (found == RingReader::Found::kRecord) == !unread_[writer].empty());
      if (found != RingReader::Found::kRecord) return;

      ++numbers_[writer];
      const std::span<const std::byte> ring = reader.duplex().latest_reader().bytes();
      NEAP_ASSERT(core::SizeOf(record.payload()) == record.size);
      for (const core::Segment& piece :
           {core::Segment{record.head, kHeadSize}, record.pieces[0], record.pieces[1]}) {
        const size_t offset = static_cast<const std::byte*>(piece.data) - ring.data();
        NEAP_ASSERT(offset < ring.size() && piece.size <= ring.size() - offset);
      }
      if (scribbled_) continue;
      held_[writer].emplace_back(record, std::move(unread_[writer].front()));
      unread_[writer].pop_front();
    }
  }

  void Release(Side writer) {
    for (const auto& [record, bytes] : held_[writer]) {
      NEAP_ASSERT(scribbled_ || DuplexRig::BytesOf(record) == bytes);
    }
    held_[writer].clear();
    sides_[Other(writer)].duplex().ReleaseAllRead();
  }

  // Aims at the words that matter: those of the records, and those where a record may start.
  void Scribble(Side side) {
    scribbled_ = true;
    const auto tier = static_cast<Tier>(UpTo(kLarge));
    const RingWriter& ring = sides_[side].duplex().writer(tier);
    uint64_t word = UpTo(1) == 0 ? UpTo(3) : input_.ConsumeIntegral<uint64_t>();
    size_t offset = 0;
    if (UpTo(1) == 0) {
      offset = setup_.records[side][UpTo(kRecordsPerSide - 1)] + tier * sizeof word;
    } else {
      const uint64_t position = UpTo(1) == 0
                                    ? sides_[Other(side)].duplex().latest_reader().position()
                                    : ring.position() + UpTo(255) * kLine;
      offset = TierOffset(side, tier, kMinRingSize) + position % ring.capacity();
      if (UpTo(3) != 3) word = numbers_[side] << 32 | 1U << 31 | UpTo(ring.capacity() + kLine);
    }
    NEAP_ASSERT(pwrite(memfd_.get(), &word, sizeof word, static_cast<off_t>(offset)) > 0);
  }

  FuzzedDataProvider& input_;
  Descriptor memfd_;
  std::array<DuplexRig, 2> sides_;
  const Setup setup_;
  size_t base_ = 0;
  size_t pushes_ = 0;
  bool scribbled_ = false;
  // By writer.
  std::array<uint64_t, 2> numbers_{};
  std::array<std::deque<std::string>, 2> unread_;
  std::array<std::vector<std::pair<Record, std::string>>, 2> held_;
};

}  // namespace
}  // namespace neap::transports::shm

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  neap::transports::shm::RingRig rig(input);
  while (input.remaining_bytes() != 0) rig.Step();
  rig.Finish();
  return 0;
}
