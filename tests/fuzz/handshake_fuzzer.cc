// Handshakes with a listener or a dialler, with or without keys, on several links at once. A node
// that has keys must give nothing but a handshake to a link on which none of them was used.
#include "core/wire/proof.h"
#include "tests/fuzz/fuzz_rig.h"

namespace neap::core {
namespace {

Key KeyOf(char letter) { return {{letter}, std::string(32, letter)}; }

class HandshakeRig final : public FuzzRig {
 public:
  HandshakeRig(FuzzedDataProvider& input, bool keyed)
      : FuzzRig(input, ConfigFor(keyed)), keyed_(keyed), dials_(OneIn(2)) {
    world_.network.on_stray = [this](std::shared_ptr<sim::Wire> wire) {
      links_.push_back({{world_.network, std::move(wire), 1}});
    };
    Open();
  }

  void Step() override {
    if (links_.empty() || (links_.back().link.closed() && OneIn(2))) Open();
    if (links_.empty()) return;
    Played& played = links_[links_.size() - 1 - (OneIn(4) ? UpTo(links_.size() - 1) : 0)];
    switch (UpTo(15)) {
      case 0:
        Say(played, Greeting(played));
        break;
      case 1:
        Say(played, Challenge(played));
        break;
      case 2:
        Say(played, Proofs(played));
        break;
      case 3:
        Say(played, {{.type = FrameType::kSynced}});
        Say(played,
            {{.type = FrameType::kPacked, .port = kPort, .count = 1}, BytesOf(RecordHeader())});
        break;
      case 4:
        Say(played, Replay());
        break;
      case 5:
        Say(played, {{.type = static_cast<FrameType>(UpTo(20)), .sequence = Near(kMagic)},
                     input_.ConsumeRandomLengthString(kMaxHelloSize + 1)});
        break;
      case 6:
        played.link.Cut();
        break;
      case 7:
        world_.RunFor(UpTo(OneIn(4) ? 60 : 12) * 100 * kMillisecond);
        break;
      case 8:
        Open();
        break;
      case 9:
        Send(kPort, 8, 0, 0);
        break;
      default:
        Say(played, Next(played));
    }
    Run();
  }

 private:
  struct Played {
    PlayedLink link;
    std::string hello;  // The dialler's, whichever end that is.
    std::string challenge;
    bool answered = false;
    bool trial = false;
    bool proven = false;  // One of the node's keys was used for this link.
  };

  static Config ConfigFor(bool keyed) {
    Config config = SmallConfig();
    config.failback_time = kSecond;
    if (keyed) config.keys = {KeyOf('a'), KeyOf('b')};
    return config;
  }

  void Open() {
    if (!dials_) {
      links_.push_back({Dial()});
    } else if (peer_ == 0) {
      peer_ = engine().Connect(sim::Network::AddressOf(kPeerHost)).value_or(0);
      Send(kPort, 8, 0, 0);
    } else {
      world_.RunFor(100 * kMillisecond);  // For a redial.
    }
    Run();
  }

  void Run() {
    world_.RunFor(kStep);
    for (Played& played : links_) {
      for (const Frame& frame : played.link.Read()) Hear(played, frame);
    }
  }

  void Hear(Played& played, const Frame& frame) {
    const bool stranger = keyed_ && !played.proven;
    NEAP_ASSERT(!stranger || frame.header.sequence == kMagic);
    if (frame.header.type == FrameType::kPromote) played.trial = false;
    if (frame.header.sequence != kMagic) return;
    history_.push_back(frame);
    if (frame.header.type == FrameType::kChallenge) played.challenge = frame.payload;
    if (frame.header.type != FrameType::kHello) return;

    const std::optional<Hello> hello = DecodeHello(frame.payload.substr(frame.header.size));
    NEAP_ASSERT(hello.has_value());
    if (dials_) {
      played.hello = frame.payload;
      played.trial = hello->trial;
      return;
    }
    played.answered = true;
    if (hello->refusal == Refusal::kNone) acceptor_id_ = hello->acceptor_id;
    NEAP_ASSERT(!stranger || (hello->refusal != Refusal::kNone && hello->incarnation == 0 &&
                              hello->acceptor_id == 0 && frame.header.size == 0));
  }

  void Say(Played& played, const Frame& frame) {
    history_.push_back(frame);
    std::string bytes = frame.Sealed();
    if (OneIn(32)) Spoil(bytes);
    Feed(played.link, std::move(bytes));
  }

  // What a real peer would send now.
  Frame Next(Played& played) {
    if (played.answered && played.trial) {
      if (dials_ || OneIn(2))
        return {{.type = dials_ ? FrameType::kProbeReply : FrameType::kProbe}};
      played.trial = false;
      return {{.type = FrameType::kPromote,
               .sequence = Near<uint64_t>(links_.size()),
               .detail = static_cast<uint16_t>(UpTo(1))}};
    }
    if (played.answered) return {{.type = OneIn(4) ? FrameType::kProbe : FrameType::kSynced}};
    if (dials_) return keyed_ && played.challenge.empty() ? Challenge(played) : Greeting(played);
    return played.challenge.empty() ? Greeting(played) : Proofs(played);
  }

  // Anything that either end has said, on any link, perhaps as another kind of frame.
  Frame Replay() {
    if (history_.empty()) return {};
    Frame frame = history_[UpTo(history_.size() - 1)];
    if (OneIn(4)) {
      frame.header.type =
          input_.PickValueInArray({FrameType::kHello, FrameType::kChallenge, FrameType::kProof});
    }
    return frame;
  }

  std::string Proof(Played& played, Prover prover, const std::string& answer) {
    const Transcript transcript{played.hello, played.challenge, answer};
    switch (UpTo(7)) {
      case 4:
        return Prove(KeyOf('x'), prover, transcript);
      case 5:
        return Prove(KeyOf('a'), prover == Prover::kDialler ? Prover::kListener : Prover::kDialler,
                     transcript);
      case 6:
        return Replay().payload.substr(0, kProofSize);
      case 7:
        return input_.ConsumeBytesAsString(UpTo(kProofSize + 1));
      default:
        // Only the end that is played may prove, or the node's own proofs would be made for it.
        played.proven |= dials_ == (prover == Prover::kListener);
        return Prove(KeyOf(OneIn(4) ? 'b' : 'a'), prover, transcript);
    }
  }

  Frame Greeting(Played& played) {
    Hello hello = GoodHello(1);
    hello.generation = links_.size();
    if (dials_) {
      hello.dialler_id = DecodeHello(played.hello).value_or(Hello()).dialler_id;
      hello.acceptor_id = 1;
      for (uint32_t rail = OneIn(2) ? UpTo(kMaxAdvertised + 1) : 0; rail != 0; --rail) {
        hello.advertised.push_back(sim::Network::AddressOf(Near(kPeerHost), rail));
      }
      hello.transports = Near(BitOf(transports::kSim));
    } else {
      if (OneIn(2)) hello.acceptor_id = acceptor_id_;
      if (keyed_ != OneIn(16)) hello.nonce.assign(kNonceSize, 'n');
      hello.trial = acceptor_id_ != 0 && OneIn(2);
      hello.address_number = Near<uint8_t>(0);
    }
    if (OneIn(3)) {
      for (uint32_t* field : {&hello.min_version, &hello.max_version, &hello.frame_size,
                              &hello.fragment_size, &hello.max_flows}) {
        *field = Near(*field);
      }
      for (uint64_t* field :
           {&hello.incarnation, &hello.dialler_id, &hello.acceptor_id, &hello.generation}) {
        *field = Near(*field);
      }
      if (OneIn(2)) hello.refusal = static_cast<Refusal>(UpTo(5));
    }
    std::string bytes = Encode(hello);
    // In Protocol Buffers a later field replaces an earlier one, so this can set any of them.
    if (OneIn(3)) bytes += input_.ConsumeRandomLengthString(kMaxHelloSize);

    std::string proof;
    if (dials_) {
      if (keyed_) proof = Proof(played, Prover::kListener, bytes);
      played.answered = true;
    } else if (played.hello.empty()) {
      played.hello = bytes;
      played.trial = hello.trial;
    }
    return {{.type = FrameType::kHello, .sequence = kMagic, .size = Near<uint32_t>(proof.size())},
            proof + bytes};
  }

  Frame Challenge(Played& played) {
    const std::string nonce(Near<uint8_t>(kNonceSize), 'c');
    if (dials_) played.challenge = nonce;
    return {{.type = FrameType::kChallenge, .sequence = kMagic}, nonce};
  }

  Frame Proofs(Played& played) {
    Frame frame{{.type = FrameType::kProof, .sequence = kMagic}};
    for (uint32_t count = OneIn(4) ? UpTo(kMaxKeys + 1) : 1; count != 0; --count) {
      frame.payload += Proof(played, Prover::kDialler, {});
    }
    return frame;
  }

  void OnEvent(const neap_event& event) override {
    if (event.type == NEAP_EVENT_PEER_UP && keyed_) {
      NEAP_ASSERT(++ups_ <= std::ranges::count(links_, true, &Played::proven));
    }
    if (event.type == NEAP_EVENT_PEER_DOWN && event.peer == peer_) peer_ = 0;
  }

  const bool keyed_;
  const bool dials_;  // The node does.
  std::deque<Played> links_;
  std::vector<Frame> history_;
  uint64_t acceptor_id_ = 0;
  ptrdiff_t ups_ = 0;
};

}  // namespace
}  // namespace neap::core

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  neap::core::HandshakeRig(input, input.ConsumeBool()).Play();
  return 0;
}
