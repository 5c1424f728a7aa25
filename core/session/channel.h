// The core's end of one link. It checks every frame against the link's state, and passes it on:
// those about the link itself to its owner, and the rest to a connection's Multiplexer.
//
//   kHandshake --> kRefused      a listener has said no, and waits for the dialler to hang up
//      |   '-----> kTrial        it carries only probes, until the dialler promotes it
//      v             |
//   kSyncing <-------'           the peer restates its flows
//      v
//   kSynced                      data may go
//
// Any state can lead to kClosed. The link then makes no more calls, and the steps of the handshake
// and of a trial do nothing, so a caller need not check between them.
//
// Ownership: it owns its link, and one ChannelPtr owns it at a time. During the handshake that is
//   Admission's or the Dialler's, on trial the Dialler's or HeldTrials', and then the Connection's.
// Threading: owner thread only.
#ifndef NEAP_CORE_SESSION_CHANNEL_H_
#define NEAP_CORE_SESSION_CHANNEL_H_

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "core/base/try_heap.h"
#include "core/flow/intake.h"
#include "core/link/link.h"
#include "core/session/liveness.h"
#include "core/session/multiplexer.h"
#include "core/session/route.h"
#include "core/session/sealed_link.h"
#include "core/session/target.h"
#include "core/session/teardown.h"
#include "core/session/tls_turns.h"
#include "core/session/transport_set.h"
#include "core/wire/handshake.h"

namespace neap::core {

struct LinkLoss {
  std::string cause;
  Time time;
};

// The owner may let go of the channel in any of these calls.
class ChannelOwner {
 public:
  virtual void OnDialled(Channel& /*channel*/) {}  // A dialled link can now take the first hello.
  // A handshake frame or Channel::kTurn, a probe's reply, a promotion on a trial link, kSynced or
  // kGoodbye.
  virtual void OnLinkFrame(Channel& channel, const FrameHeader& header, Segments payload) = 0;
  // The channel was closed earlier, and the owner has to let go of it now. Only Teardown calls
  // this.
  virtual void OnLost(Channel& channel, const LinkLoss& loss) = 0;
  // The heap ran out in one of the channel's calls, which may have left anything half done. The
  // owner has to give up whatever depends on the channel, and must not throw.
  virtual void OnOutOfHeap(Channel& channel) = 0;

 protected:
  ~ChannelOwner() = default;
};

class Channel final : public SlabObject, private LinkHandler {
 public:
  // What all the channels of a node share.
  struct Shared {
    Env& env;
    Intake& intake;
    FrameBuilder& builder;
    OneSided::Shared& one_sided;
    TransportSet& transports;
    const Keyring& keys;
    const Random& random;
    const uint64_t incarnation;
    SealedLink::Shared seals{env};
    TlsTurns tls_turns{env};
    // By the dialler's half of the id. Few have any, so the others do not pay for a pointer.
    std::map<uint64_t, Wishes> wishes;
    Teardown teardown;
    // Set when a link is made, closed, or used for more than a probe. The transports then have
    // upkeep to do.
    bool link_activity = false;
    // Stands in for a loss that the heap had no room for.
    LinkLoss bare_loss{"out of memory"};
  };

  // Stands in for a frame when the handshake may take a costly step. No peer can send it.
  static constexpr FrameHeader kTurn{};

  static absl::StatusOr<ChannelPtr> Dial(Shared& shared, const Route& route, uint64_t dialler_id,
                                         ChannelOwner& owner);
  // Returns null, with the link closed, if there is no memory.
  static ChannelPtr Accept(Shared& shared, std::unique_ptr<Link> link, const Address& from,
                           ChannelOwner& owner);

  Channel(Shared& shared, std::unique_ptr<Link> link, const Address& address, Handshake::Role role,
          bool sealable, ChannelOwner& owner);
  ~Channel();

  // Call it with each move of the ChannelPtr.
  void set_owner(ChannelOwner& owner) { owner_ = &owner; }
  // Stops the link at once. The owner hears of it later in the pass. With LinkFault::kNoMemory,
  // `cause` says what the memory was for. It does not throw.
  void Close(LinkFault fault, std::string_view cause);
  const LinkLoss* loss() const { return loss_; }  // Null before Close().

  bool handshaking() const { return state_ == State::kHandshake; }
  bool open() const { return state_ == State::kSyncing || state_ == State::kSynced; }
  bool synced() const { return state_ == State::kSynced; }

  PathId path() const { return path_; }
  const char* transport_name() const { return shared_.transports.NameOf(path_.kind); }
  const Address& address() const { return address_; }
  const Handshake& handshake() const { return handshake_; }
  bool can_fail_silently() const { return can_fail_silently_; }
  Protection protection() const { return protection_; }
  // A listener asks this before its answer, behind which sealing begins.
  bool stays_clear() const { return protection_ == Protection::kClear && !handshake_.in_tls(); }
  bool IsSameUser() const { return link_->IsSameUser(); }
  int PeerProcess() const { return link_->PeerProcess(); }
  Origin origin() const { return {path_.kind, address_, PeerProcess()}; }
  DirectAccess* direct() const { return open() ? link_->direct() : nullptr; }
  void LetGo(const Body& body) {
    if (state_ != State::kClosed) link_->LetGo(body);
  }
  BlockPtr NewSharedBlock(size_t size, size_t room, size_t most) {
    return open() && has_credit() ? link_->NewSharedBlock(size, room, most) : nullptr;
  }
  bool has_credit() const { return terms_.credit; }
  // Since this end's hello. Until the link is synced, that is one round trip.
  Duration SinceHello() const { return env().now - unanswered_since_; }
  // Whether it has carried payloads, of which nothing has shown that they arrived.
  bool in_doubt() const { return in_doubt_; }
  Liveness& liveness() { return liveness_; }

  // When the peer must have taken the next step: finished the handshake, restated its flows, or on
  // a trial link sent another probe. The owner enforces it.
  Time deadline() const { return deadline_; }
  void Shorten(Time deadline) { deadline_ = std::min(deadline_, deadline); }

  // The handshake, which the owner leads.

  // This end's hello, without what it says of a connection.
  Hello MakeHello() const;
  // Sends the dialler's first hello, or the listener's answer.
  void SendHello(const Hello& ours, const Handshake::Purpose& purpose = {});
  // Takes a frame of the handshake, and deals with it if it can. Otherwise it returns the peer's
  // hello, or why the peer is not believed.
  using Greeting = std::variant<std::monostate, Hello, Handshake::Distrust>;
  Greeting ContinueHandshake(const FrameHeader& header, Segments payload, const Hello& ours,
                             const Handshake::Purpose& purpose);
  // Settles the sizes of frames, once both ends have accepted. BeginTrial() or Open() follows.
  void Agree(const Hello& theirs);

  void BeginTrial();
  void ProbeTrial() { SendOnTrial(FrameType::kProbe); }
  // Returns false if the link takes nothing now.
  [[nodiscard]] bool SendPromotion(const PromoteFrame& promotion) {
    return WriteOne(promotion.ToHeader());
  }

  // Makes it a connection's link. `traffic` must stay until the channel is closed.
  void Open(Multiplexer& traffic);
  struct Flushed {
    bool traffic = false;    // The write ended in something other than a signal.
    bool continued = false;  // There is more, and the link would take it.
    size_t bytes = 0;
  };
  // Makes one write of what the Multiplexer has. The channel must be open.
  Flushed Flush();
  // The same, if all that it has is a lone message, and the link takes it. Otherwise it returns
  // false.
  [[gnu::always_inline]] inline bool TryFlushLone();

 private:
  friend class Teardown;
  friend class TlsTurns;
  friend struct ReleaseChannel;

  enum class State : uint8_t { kHandshake, kRefused, kTrial, kSyncing, kSynced, kClosed };

  static ChannelPtr Create(Shared& shared, std::unique_ptr<Link> link, const Address& address,
                           Handshake::Role role, ChannelOwner& owner);

  void OnOpen() override {
    Guard([&] { owner_->OnDialled(*this); });
  }
  void OnWritable() override;
  void OnClosed(std::string_view cause) override { Close(LinkFault::kNone, cause); }
  void OnViolation(std::string_view cause) override { Close(LinkFault::kViolation, cause); }
  // A peer that is killed, or that moves to another link, cuts a frame short without breaking a
  // rule.
  void OnTruncated(std::string_view cause) override {
    Close(synced() ? LinkFault::kNone : LinkFault::kViolation, cause);
  }
  bool CanReceive() const override { return shared_.intake.CanReceive(); }
  bool Insist() override { return shared_.intake.Insist(last_turn_); }
  bool OnHeader(const std::byte* bytes, FrameHeader& header) override;
  Body* Target(const FrameHeader& header) override {
    return synced() ? traffic_->Target(header) : nullptr;
  }
  void OnPayload(const FrameHeader& header, Segments payload) override;
  void OnHandOver(const FrameHeader& header, Segments payload, BlockPtr block) override;
  void OnCanBorrow(bool can) override { terms_.takes_blocks = can && terms_.credit; }
  void OnPlaced(const FrameHeader& header) override {
    Guard([&] { TakePlaced(header); });
  }
  void OnDropped(const FrameHeader& header) override {
    Guard([&] { TakeDropped(header); });
  }
  void OnPart(const FrameHeader& header, size_t size) override;
  void OnMoved(uint64_t transfer, Moved result) override;

  // For each call from the link that can reach the heap.
  template <typename Work>
  [[gnu::always_inline]] void Guard(Work&& work) {
    if (!TryHeap(work)) owner_->OnOutOfHeap(*this);
  }

  Env& env() const { return shared_.env; }
  bool dialled() const { return handshake_.role() == Handshake::Role::kDialler; }
  void Stop();
  void Enter(State state, Duration limit);

  bool HeaderIsIntact(const FrameHeader& header) const;
  [[gnu::always_inline]] inline bool IsPlainData(const FrameHeader& header) const;
  const char* FindFault(const FrameHeader& header) const;
  const char* FindFaultBeforeOpen(const FrameHeader& header) const;
  [[gnu::noinline]] bool TakeOtherHeader(const FrameHeader& header);
  bool Verify(const FrameHeader& header, Segments segments, size_t offset);
  [[gnu::noinline]] void TakePayload(const FrameHeader& header, Segments payload);
  void TakePlaced(const FrameHeader& header);
  void TakeDropped(const FrameHeader& header);
  void OnOtherFrame(const FrameHeader& header, Segments payload);
  void ShowLife();
  void NoteLane(Lane lane);

  size_t Write(std::span<const OutFrame> frames);
  bool WriteOne(const FrameHeader& header, Segment payload = {});
  void SendOnTrial(FrameType type);
  void Send(const Handshake::Message& message);
  void SendFlight();
  void StartSealing(const std::optional<LinkKeys>& keys);
  template <typename Step>
  bool StepHandshake(Step&& step);

  Shared& shared_;
  const std::unique_ptr<Link> link_;
  ChannelOwner* owner_;
  Multiplexer* traffic_ = nullptr;
  State state_ = State::kHandshake;
  bool blocked_ = false;  // The link has left frames untaken, and OnWritable() has not come yet.
  bool short_queues_ = false;
  bool can_fail_silently_;
  FrameType unsent_{};  // The probe or reply that a blocked trial link still has to send.
  bool in_doubt_ = false;
  PathId path_;
  Intake::Round last_turn_ = 0;
  Protection protection_;
  const bool sealable_;      // The link is a SealedLink.
  Terms terms_;              // For what this end sends.
  uint32_t max_frame_size_;  // For what it receives.
  uint32_t max_fragment_size_;
  const Address address_;
  bool tls_open_ = false;  // TlsTurns counts it among the open handshakes.
  Liveness liveness_;
  Time deadline_;
  // When the input began that this end has not answered. Before the link is synced, when this end
  // last spoke in the handshake.
  Time unanswered_since_;
  Handshake handshake_;
  const LinkLoss* loss_ = nullptr;  // Owned, unless it is the shared one.
  Hook<Channel> hook_{this};        // For TlsTurns until it stops, and then for the Teardown.
};

bool Channel::TryFlushLone() {
  LoneFrame lone;  // NOLINT(*-member-init)
  if (!synced() || blocked_ || !traffic_->BuildLone(lone)) return false;
  shared_.link_activity = true;
  if (!terms_.header_checksums && link_->TryWriteShort(lone.header, lone.record)) {
    env().stats.transports[path_.kind].sent_bytes.Add(kFrameHeaderSize + lone.record.size);
  } else if (!WriteOne(lone.header, lone.record)) {
    return false;
  }
  in_doubt_ = true;
  traffic_->OnLoneTaken(lone);
  return true;
}

static_assert(sizeof(Channel) <= 192, "every idle peer pays for one");

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_CHANNEL_H_
