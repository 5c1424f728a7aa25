// Frames of every kind after a good handshake, while the node has sends and transfers of its own.
// The peer follows what the node says, so that most of its frames are nearly right.
#include "tests/fuzz/fuzz_rig.h"

namespace neap::core {
namespace {

class FramesRig final : public FuzzRig {
 public:
  explicit FramesRig(FuzzedDataProvider& input) : FuzzRig(input, SmallConfig()) {
    world_.network.conditions.split_reads = OneIn(4);
    Bind(kPort + 1,
         {.flags = NEAP_PORT_ALIGNED, .max_message_size = 32 * kKiB, .queue_limit_bytes = 1});
    hello_.first_allowance = OneIn(4) ? 0 : Near<uint32_t>(kMinAllowance);
    Greet();
  }

  void Step() override {
    if (link_.closed()) Rejoin();
    OneIn(3) ? Act() : Say();
    if (OneIn(4)) return;  // The next frame arrives in the same pass.
    world_.RunFor(kStep);
    Listen();
  }

 private:
  struct Flow {
    uint64_t next = 0;  // Towards the node, with the message that is begun.
    uint32_t size = 0;
    uint32_t offset = 0;
    uint64_t heard = 0;  // From the node, with the weight of that on this link.
    uint32_t spent = 0;
  };

  void Greet() {
    link_.Write(Frame{{.type = FrameType::kHello, .sequence = kMagic}, Encode(hello_)});
    for (uint32_t count = OneIn(2) ? UpTo(2) : 0; count != 0; --count)
      Feed(link_, Status().Sealed());
    link_.Write(Frame{{.type = FrameType::kSynced}});
    world_.RunFor(kStep);
    Listen();
  }
  void Rejoin() {
    link_ = Dial();
    ++hello_.generation;
    for (auto& lanes : flows_) lanes[0].spent = lanes[1].spent = 0;
    Greet();
  }

  void Listen() {
    for (const auto& [header, payload] : link_.Read()) {
      NEAP_ASSERT(header.length <= kMinFrameSize);
      Flow& flow = flows_[header.port % kPorts][header.flow().lane() == Lane::kUrgent ? 1 : 0];
      if (header.type == FrameType::kStatus) {
        flow.next = header.sequence;
        flow.offset = header.size;
      } else if (header.type == FrameType::kPacked || header.type == FrameType::kSkip) {
        flow.heard = header.sequence + header.count;
        if (header.type == FrameType::kPacked) flow.spent += PackedFrame::From(header).weight();
      } else if (header.type == FrameType::kBegin) {
        flow.heard = header.sequence + 1;
        flow.spent += BeginFrame::From(header).weight();
      } else if (header.type == FrameType::kRetire && !OneIn(4)) {
        link_.Write(Frame{RetiredFrame(header.flow())});
        flow.heard = flow.spent = 0;
      } else if (header.type == FrameType::kRetired) {
        flow.next = 0;
      } else if (header.type == FrameType::kAsk) {
        asks_[header.sequence % asks_.size()] = header;
      }
    }
  }

  Flow& PickFlow(FrameHeader& header) {
    const uint32_t port = (kPort + UpTo(kPorts - 1)) % kPorts;
    const bool urgent = OneIn(8);
    header.set_flow({static_cast<uint16_t>(port), urgent ? Lane::kUrgent : Lane::kBulk});
    return flows_[port][urgent ? 1 : 0];
  }

  Frame Status() {
    FrameHeader header{.type = FrameType::kStatus, .flags = static_cast<uint8_t>(UpTo(15))};
    const Flow& flow = PickFlow(header);
    const uint64_t heard = flow.heard;
    const uint32_t behind = std::min<uint64_t>(heard, UpTo(3));
    header.sequence = Near(heard - behind);
    header.count = OneIn(4) ? Near(behind) : 0;
    header.size = OneIn(2) ? UpTo(kMaxMessage) : 0;
    header.detail = UpTo(5);
    header.ack = OneIn(4) ? UpTo(2 * kMinAllowance) : 0;
    if (hello_.first_allowance != 0) {
      header.ack += flow.spent + Near<uint32_t>(2 * kMaxMessage) / (OneIn(4) ? 64 : 1);
      header.ack_port = 3 - UpTo(3);
    }
    return {header};
  }

  // Each payload is a piece of the pattern, so that a mixed-up message shows.
  Frame Data(FrameType type) {
    Frame frame{{.type = type, .flags = static_cast<uint8_t>(OneIn(2) ? kAckWanted : 0)}};
    FrameHeader& header = frame.header;
    Flow& flow = PickFlow(header);
    header.sequence = Near(flow.next);
    if (OneIn(8)) header.set_ack({kPort, Lane::kBulk}, Near(flows_[kPort][0].heard));
    if (type == FrameType::kPacked) {
      header.count = OneIn(8) ? UpTo(kMaxPackedCount) : 1 + UpTo(2);
      const RecordHeader record{kPort, static_cast<uint16_t>(OneIn(2) ? UpTo(NEAP_MAX_HEADER) : 0),
                                UpTo(15 * kKiB / std::max(header.count, 1U))};
      const std::string one = BytesOf(record) + std::string(record.header_size, 'h') +
                              PatternAt(0, record.payload_size);
      for (uint32_t n = 0; n < header.count; ++n) frame.payload += one;
      flow.next += header.count;
      header.size = Backlog();
    } else if (type == FrameType::kBegin) {
      flow.size = header.size = Near(UpTo(kMaxMessage - 1));
      flow.offset = 0;
      header.count = Backlog();
      frame.payload.assign(UpTo(NEAP_MAX_HEADER + 1), 'h');
    } else if (type == FrameType::kFragment) {
      header.size = Near(flow.offset);
      frame.payload =
          PatternAt(header.sequence % 100 + header.size, Length(flow.size - flow.offset));
      flow.offset += frame.payload.size();
    } else if (type == FrameType::kWant) {
      header.size = Near(UpTo(kMaxMessage - 1));
      header.detail = Near<uint16_t>(0);
      header.count = Backlog();
    } else {
      header.count = Near(1U);
    }
    return frame;
  }
  uint32_t Backlog() { return OneIn(2) ? Near(UpTo(4 * kMaxMessage - 1)) : 0; }
  size_t Length(uint32_t left) {
    return std::min<size_t>(OneIn(2) ? UpTo(left) : Near(left), kMaxMessage + 1);
  }

  Frame Reply() {
    FrameHeader& ask = asks_[UpTo(asks_.size() - 1)];
    if (OneIn(2)) {
      return {{.type = FrameType::kAnswer,
               .sequence = Near(ask.sequence),
               .count = OneIn(2) ? UpTo(ask.size) : Near(ask.size),
               .detail = static_cast<uint16_t>(OneIn(2) ? UpTo(5) : 0)},
              std::string(OneIn(4) ? sizeof(KeyPayload) : 0, 'k')};
    }
    Frame frame{{.type = FrameType::kFragment,
                 .flags = kOfRead,
                 .sequence = Near(ask.sequence),
                 .size = Near(ask.count)},
                PatternAt(0, Length(ask.size - ask.count))};
    ask.count += frame.payload.size();
    return frame;
  }

  Frame Anything() {
    patterned_ = false;
    Frame frame = OneIn(2) ? Data(FrameType::kPacked) : Frame();
    if (!frame.payload.empty()) {
      Spoil(frame.payload);
      frame.payload.resize(UpTo(frame.payload.size()));
      return frame;
    }
    frame.header = {.type = static_cast<FrameType>(UpTo(20)),
                    .flags = Near<uint8_t>(0),
                    .port = Near(kPort),
                    .sequence = Near<uint64_t>(0),
                    .count = Near(0U),
                    .size = Near(1U),
                    .ack = Near(0U)};
    frame.payload = input_.ConsumeRandomLengthString(OneIn(2) ? kMaxTransferPayload + 1 : 0);
    return frame;
  }

  void Say() {
    const uint32_t choice = UpTo(13);
    constexpr std::array kData = {FrameType::kPacked,   FrameType::kPacked,   FrameType::kBegin,
                                  FrameType::kFragment, FrameType::kFragment, FrameType::kSkip,
                                  FrameType::kWant,     FrameType::kRetire};
    Frame frame;
    if (choice < kData.size()) {
      frame = Data(kData[choice]);
    } else if (choice < 10) {
      frame = Status();
    } else {
      frame = choice < 13 ? Reply() : Anything();
    }
    std::string bytes = frame.Sealed();
    if (OneIn(32)) Spoil(bytes);
    if (OneIn(8)) {
      // The application acts in mid-frame.
      const size_t split = UpTo(bytes.size());
      link_.Write(bytes.substr(0, split));
      bytes.erase(0, split);
      world_.RunFor(kStep);
      Act();
    }
    Feed(link_, std::move(bytes));
  }

  void Act() {
    const int64_t deadline = OneIn(8) ? NanosOf(world_.network.now() + UpTo(8) * kStep) : 0;
    const auto port = static_cast<uint16_t>(kPort + UpTo(1));
    switch (UpTo(15)) {
      case 0:
      case 1:
        for (uint32_t count = 1 + UpTo(3); count != 0; --count) Send(port, UpTo(255), 0, deadline);
        // More ports than the peer takes flows.
        if (OneIn(4)) Send(UpTo(2 * kPorts - 1), 1, 0, deadline);
        return;
      case 2:
      case 3:
        return Send(port, UpTo(kMaxMessage - 1), OneIn(2) ? NEAP_SEND_BORROW : 0, deadline);
      case 4:
      case 5:
      case 6: {
        const bool write = OneIn(2);
        const uint32_t size = 1 + UpTo(32 * kKiB);
        return Transfer(write, size, OneIn(3) ? NEAP_TRANSFER_ATTACH : 0, deadline);
      }
      case 7:
        engine().Cancel(kPort, peer_, tag_ - UpTo(3));
        return;
      case 8:
        if (OneIn(2)) {
          engine().PausePeer(port, peer_, !OneIn(3));
        } else {
          engine().Pause(port, !OneIn(3));
        }
        return;
      case 9:
        if (OneIn(2)) {
          engine().Drain(port, OneIn(2));
        } else if (engine().Unbind(kPort + 1) != NEAP_OK) {
          Bind(kPort + 1, {});
        }
        return;
      case 10:
        keeps_ = !keeps_;
        if (OneIn(2)) ReleaseKept();
        return;
      case 11:
        link_.stalled = !link_.stalled;
        return;
      case 12:
        return world_.RunFor(OneIn(4) ? UpTo(16) * kSecond : 2 * kMillisecond);
      case 13:
        return link_.Cut();
      case 14:
        node_.mapper->refuses = [refuses = OneIn(2)] { return refuses; };
        return;
      default:
        if (OneIn(8)) engine().Disconnect(peer_, UpTo(1) * kSecond);
    }
  }

  void OnEvent(const neap_event& event) override {
    if (event.type == NEAP_EVENT_PEER_DOWN) {
      ++hello_.dialler_id;
      hello_.generation = 1;
      flows_ = {};
      asks_ = {};
    } else if (event.type == NEAP_EVENT_MESSAGE && patterned_ && event.payload_size != 0) {
      std::string text;
      for (const Segment& part : Segments(event.payload, event.segment_count)) {
        text.append(static_cast<const char*>(part.data), part.size);
      }
      NEAP_ASSERT(text == PatternAt(static_cast<uint8_t>(text[0]), text.size()));
    }
  }

  static constexpr uint32_t kPorts = 4;  // For pings, two that are bound, and one that is not.

  Hello hello_ = GoodHello(1);
  PlayedLink link_ = Dial();
  std::array<std::array<Flow, 2>, kPorts> flows_{};
  std::array<FrameHeader, 2> asks_{};  // The node's latest, with `count` as the bytes sent.
  bool patterned_ = true;
};

}  // namespace
}  // namespace neap::core

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  neap::core::FramesRig(input).Play();
  return 0;
}
