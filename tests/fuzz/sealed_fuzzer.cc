// A peer that holds the key sends sealed frames, good and bad, and the path spoils some of them.
// Neither those nor what follows a frame that was refused may reach the application.
#include "core/wire/handshake.h"
#include "core/wire/tls_context.h"
#include "tests/fuzz/fuzz_rig.h"

namespace neap::core {
namespace {

constexpr uint32_t kFewFramesPerKey = 7;

Config Encrypting() {
  Config config = FuzzRig::SmallConfig();
  config.keys = {{"key", "the secret"}};
  config.encryption = Encryption::kRequired;
  config.frames_per_key = kFewFramesPerKey;
  return config;
}

class SealedRig final : public FuzzRig {
 public:
  explicit SealedRig(FuzzedDataProvider& input) : FuzzRig(input, Encrypting()) {
    ShakeHands();
    Write({{.type = FrameType::kSynced}});
    world_.RunFor(kStep);
    NEAP_ASSERT(peer_ != 0);
  }

 private:
  void ShakeHands() {
    static const auto kTls = TlsContext::Create(std::nullopt).value();
    Keyring keys;
    keys.Adopt({.keys = keys.Enter(Encrypting().keys), .tls = kTls, .guarded = true});
    Hello hello = GoodHello(1);
    hello.encryption = Encryption::kRequired;
    const Random random = [] { return 1; };
    const Handshake::Purpose purpose;
    const Handshake::Self self{keys, random, hello, purpose, keys_};
    Handshake handshake(Handshake::Role::kDialler);
    Handshake::Result result = handshake.Greet(self);
    while (!keys_) {
      const auto* reply = std::get_if<Handshake::Message>(&result);
      if (reply == nullptr) handshake.TakeTurn(self);
      const Handshake::Message message =
          reply != nullptr ? *reply : handshake.NextOfFlight().value();
      if (reply == nullptr) handshake.OnSent(message);
      link_.Write(Frame{message.frame.ToHeader(), message.payload});
      world_.RunFor(kStep);
      auto& packets = wire_->pipes[1].packets;
      const Frame frame = Frame::Parse(packets.front().bytes);
      packets.pop_front();
      result = handshake.Receive({HandshakeFrame::From(frame.header), frame.payload}, self);
    }
  }

  // The bytes of a message are 'g' if it may arrive.
  void Write(Frame frame, bool spoil = false) {
    frame.header.length = frame.payload.size();
    const std::array<Segment, 2> parts = {
        {{&frame.header, kFrameHeaderSize}, {frame.payload.data(), frame.payload.size()}}};
    std::string bytes(kSealedHeaderSize + frame.payload.size(), '\0');
    NEAP_ASSERT(sealer_.Seal(keys_->out, parts, reinterpret_cast<std::byte*>(bytes.data())));
    if (spoil && OneIn(4)) {
      if (!last_.empty() && OneIn(2)) link_.Write(last_);
      return;
    }
    if (spoil) Spoil(bytes);
    Feed(link_, last_ = bytes);
  }

  void Step() override {
    const uint32_t choice = UpTo(7);
    const bool spoil = OneIn(24);
    const char filler = spoilt_ || spoil ? 'b' : 'g';
    // A fragment that is not wanted is skipped unopened, and the link may then go on.
    spoilt_ |= spoil && (choice < 3 || choice == 5);
    const FlowId flow(kPort, Lane::kBulk);
    if (choice < 3) {
      const RecordHeader record{1, 0, UpTo(2000)};
      Write({PackedFrame{flow, next_++, 1}.ToHeader(),
             BytesOf(record) + std::string(record.payload_size, filler)},
            spoil);
    } else if (choice < 5) {
      const uint32_t half = 600 + UpTo(9000);
      Write({BeginFrame{flow, next_, 1, 2 * half}.ToHeader()});
      Write({FragmentFrame{flow, next_, 0}.ToHeader(), std::string(half, filler)}, spoil);
      Write({FragmentFrame{flow, next_++, half}.ToHeader(), std::string(half, filler)});
    } else if (choice == 5) {
      // It has no flow, so that it cannot make a message. Its header always counts.
      Write({{.type = FrameType{static_cast<uint8_t>(UpTo(23))},
              .flags = static_cast<uint8_t>(UpTo(255))},
             std::string(spoil || OneIn(2) ? 0 : UpTo(kMaxFrameSize + 100), filler)},
            spoil);
    } else if (choice == 6) {
      Send(kPort, UpTo(kMaxMessage), 0, 0);
    } else {
      wire_->pipes[1].packets.clear();
      wire_->pipes[1].size = 0;
    }
    world_.RunFor(kStep);
  }

  void OnEvent(const neap_event& event) override {
    if (event.type != NEAP_EVENT_MESSAGE) return;
    for (const Segment& part : Segments(event.payload, event.segment_count)) {
      const std::string_view bytes(static_cast<const char*>(part.data), part.size);
      NEAP_ASSERT(bytes.find_first_not_of('g') == std::string_view::npos);
    }
  }

  const std::shared_ptr<sim::Wire> wire_ = world_.network.Connect(kPeerHost, kHost);
  PlayedLink link_{world_.network, wire_, 0};
  Sealer sealer_{kFewFramesPerKey};
  std::optional<LinkKeys> keys_;
  std::string last_;
  uint64_t next_ = 0;
  bool spoilt_ = false;
};

}  // namespace
}  // namespace neap::core

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  neap::core::SealedRig(input).Play();
  return 0;
}
