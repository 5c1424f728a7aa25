// Asks, fragments and finishes against real exposures. A model of its own says which rights exist:
// no byte may change or be sent without one, and a write that has one must land.
#include "tests/fuzz/fuzz_rig.h"

namespace neap::core {
namespace {

class CookiesRig final : public FuzzRig {
 public:
  explicit CookiesRig(FuzzedDataProvider& input) : FuzzRig(input, SmallConfig()) {
    world_.network.conditions.split_reads = OneIn(4);
    Greet(thief_, GoodHello(2));
    Greet(link_, hello_);
    for (int n = 0; n < 2; ++n) Expose();
  }

  void Step() override {
    if (link_.closed()) {
      link_ = Dial();
      ++hello_.generation;
      Greet(link_, hello_);
    }
    switch (UpTo(11)) {
      case 0:
      case 1:
      case 2:
        Ask();
        break;
      case 3:
      case 4:
      case 5:
        Write();
        break;
      case 6:
        FinishUpTo(Near(finished_ + UpTo(3)));
        break;
      case 7:
        Expose();
        break;
      case 8:
        Revoke();
        break;
      case 9:
        link_.stalled = !link_.stalled;
        NEAP_ASSERT(link_.Read().empty());  // This makes the room.
        break;
      case 10:
        link_.Cut();
        break;
      default:
        Steal();
    }
    Settle();
  }

 private:
  static constexpr size_t kArenaSize = 32 * kKiB;

  struct Right {
    neap_cookie cookie;
    size_t start;
    size_t size;
    uint32_t flags;
    bool live = true;
    bool used = false;
  };
  // What the first ask with a number has got.
  struct Grant {
    bool Covers(bool writing, uint64_t offset, size_t length) const {
      return right != nullptr && right->live && write == writing && offset + length <= size;
    }

    Right* right = nullptr;
    bool write = false;
    size_t start = 0;
    uint32_t size = 0;
    uint32_t written = 0;
  };

  void Greet(PlayedLink& link, const Hello& hello) {
    link.Write(Frame{{.type = FrameType::kHello, .sequence = kMagic}, Encode(hello)});
    link.Write(Frame{{.type = FrameType::kSynced}});
    Settle();
  }

  Right& PickRight() { return rights_[rights_.size() - 1 - UpTo(rights_.size() - 1)]; }
  uint64_t PickId() { return Near(finished_ + UpTo(3)); }

  void Expose() {
    Right right{.start = 64 + UpTo(kArenaSize / 4), .size = 1 + UpTo(kArenaSize / 2)};
    right.flags = (3 - UpTo(2)) | (OneIn(3) ? NEAP_EXPOSE_ONCE : 0);
    NEAP_ASSERT(engine().Expose(peer_, {&arena_[right.start], right.size}, right.flags,
                                right.cookie) == NEAP_OK);
    rights_.push_back(right);
  }

  void Revoke() {
    Right& right = PickRight();
    NEAP_ASSERT((engine().Revoke(peer_, right.cookie) == NEAP_OK) == right.live);
    right.live = false;
  }

  void Ask() {
    const Right& aim = PickRight();
    AskPayload ask{aim.cookie, Near<uint64_t>(OneIn(2) ? UpTo(aim.size) : 0)};
    if (OneIn(8)) ask.cookie.bytes[UpTo(sizeof ask.cookie - 1)] ^= 1 + UpTo(254);
    const auto left = static_cast<uint32_t>(aim.size - ask.offset);
    FrameHeader header{.type = FrameType::kAsk,
                       .flags = static_cast<uint8_t>(UpTo(7)),
                       .sequence = PickId(),
                       .count = OneIn(4) ? UpTo(left) : 0,
                       .size = OneIn(2) ? UpTo(left) : Near(left)};
    const bool write = (header.flags & kOfWrite) != 0;
    const auto known = grants_.find(header.sequence);
    if (known != grants_.end() && !OneIn(4)) header.size = known->second.size;
    Feed(link_, Frame{header, BytesOf(ask)}.Sealed());

    if (known != grants_.end() || header.sequence - finished_ >= kMaxTransfers ||
        header.size > NEAP_MAX_TRANSFER || header.count >= header.size) {
      return;
    }
    Grant& grant = grants_[header.sequence] = {.write = write, .size = header.size};
    for (Right& right : rights_) {
      if (BytesOf(right.cookie) == BytesOf(ask.cookie) && right.live && !right.used &&
          (right.flags & (write ? NEAP_EXPOSE_WRITE : NEAP_EXPOSE_READ)) != 0 &&
          ask.offset < right.size && ask.offset + header.size <= right.size) {
        grant.right = &right;
        grant.start = right.start + ask.offset;
        right.used = (right.flags & NEAP_EXPOSE_ONCE) != 0;
      }
    }
  }

  void Write() {
    const uint64_t id = PickId();
    Grant none;
    Grant& grant = grants_.contains(id) ? grants_[id] : none;
    const uint32_t left = grant.size - grant.written;
    const uint32_t offset = Near(grant.written);
    const size_t length = std::clamp<size_t>(OneIn(2) ? UpTo(left) : Near(left), 1, kArenaSize);
    const Frame frame{
        {.type = FrameType::kFragment, .flags = kOfWrite, .sequence = id, .size = offset},
        std::string(length, ++ink_)};
    const auto allowed = [&] {
      return offset == grant.written && grant.Covers(true, offset, length);
    };
    const auto expect = [&](size_t size) {
      if (allowed()) expected_.replace(grant.start + offset, size, size, ink_);
    };

    std::string bytes = frame.Sealed();
    if (OneIn(4)) {
      // The right may end in mid-frame.
      const size_t first = UpTo(length - 1);
      link_.Write(bytes.substr(0, kFrameHeaderSize + first));
      bytes.erase(0, kFrameHeaderSize + first);
      expect(first);
      Settle();
      OneIn(4) ? link_.Cut() : Revoke();
      if (link_.closed()) return;
    }
    expect(length);
    if (allowed()) grant.written += length;
    Feed(link_, std::move(bytes));
  }

  void FinishUpTo(uint64_t end) {
    Feed(link_, Frame{{.type = FrameType::kFinish, .sequence = end}}.Sealed());
    std::erase_if(grants_, [&](const auto& entry) {
      Right* right = entry.second.right;
      const bool over = entry.first >= finished_ && entry.first < end;
      if (over && right != nullptr && right->used) right->live = false;
      return over;
    });
    finished_ = std::max(finished_, end);
  }

  // A true cookie, on a connection that it was not made for.
  void Steal() {
    const uint8_t flags = OneIn(2) ? kOfWrite : 0;
    thief_.Write(Frame{{.type = FrameType::kAsk, .flags = flags, .sequence = thefts_, .size = 1},
                       BytesOf(AskPayload{PickRight().cookie})});
    thief_.Write(
        Frame{{.type = FrameType::kFragment, .flags = kOfWrite, .sequence = thefts_}, {++ink_}});
    Settle();
    thief_.Write(Frame{{.type = FrameType::kFinish, .sequence = ++thefts_}});
  }

  // Runs until the node has no more to say, so that the model is never ahead of it.
  void Settle() {
    for (bool heard = true; heard;) {
      heard = false;
      world_.RunFor(kStep);
      for (const auto& [header, payload] : link_.Read()) {
        heard = true;
        if (header.type != FrameType::kFragment) continue;
        NEAP_ASSERT(grants_.contains(header.sequence));
        const Grant& grant = grants_[header.sequence];
        NEAP_ASSERT(grant.Covers(false, header.size, payload.size()));
        NEAP_ASSERT(payload == expected_.substr(grant.start + header.size, payload.size()));
      }
    }
    for (const Frame& frame : thief_.Read()) NEAP_ASSERT(frame.header.type != FrameType::kFragment);
    NEAP_ASSERT(arena_ == expected_);
  }

  std::string arena_ = PatternAt(0, kArenaSize);
  std::string expected_ = arena_;
  std::deque<Right> rights_;
  std::map<uint64_t, Grant> grants_;
  uint64_t finished_ = 0;
  uint64_t thefts_ = 0;
  char ink_ = 0;
  Hello hello_ = GoodHello(1);
  PlayedLink link_ = Dial();
  PlayedLink thief_ = Dial();
};

}  // namespace
}  // namespace neap::core

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  neap::core::CookiesRig(input).Play();
  return 0;
}
