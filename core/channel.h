// The core's end of one link: it shakes hands, checks each frame, and passes it to its connection.
//
// Ownership: it owns its link. Its connection owns it, or until it has one, the list of strangers.
//   A dialled trial link is the pathfinder's.
// Threading: owner thread only.
#ifndef NEAP_CORE_CHANNEL_H_
#define NEAP_CORE_CHANNEL_H_

#include <cstdint>
#include <memory>
#include <string>

#include "core/context.h"
#include "core/link/link.h"
#include "core/route.h"
#include "core/wire/hello.h"

namespace neap::core {

class Channel final : public SlabObject, private LinkHandler {
 public:
  static absl::StatusOr<std::unique_ptr<Channel>> Dial(Context& context, const Route& route,
                                                       Connection& connection, bool trial);
  static bool Accept(Context& context, std::unique_ptr<Link> link, const Address& from);
  // Closes the link at once, and destroys the channel in the next pass.
  static void Discard(std::unique_ptr<Channel> channel);

  Channel(Context& context, std::unique_ptr<Link> link, const Address& address,
          Connection* connection);

  // Tells the connection, if there is one, which discards the channel.
  void Drop(const std::string& cause);
  void OnViolation(const std::string& cause) override;

  TransportKind kind() const { return kind_; }
  const Key* key() const { return key_; }
  const Address& address() const { return address_; }
  PathId path() const { return {kind_, address_number_}; }
  const Terms& terms() const { return terms_; }
  Time handshake_deadline() const { return handshake_deadline_; }
  void AnswerBy(Time deadline) { handshake_deadline_ = std::min(handshake_deadline_, deadline); }
  bool open() const { return state_ == State::kOpen || state_ == State::kSynced; }
  bool refused() const { return state_ == State::kRefused; }
  // The peer has restated its flows, so data may go.
  bool synced() const { return state_ == State::kSynced; }
  bool can_fail_silently() const { return limits_.can_fail_silently; }
  bool blocked() const { return blocked_; }

  // Urgent messages use this link.
  void Expedite() {
    if (!std::exchange(expedited_, true)) link_->KeepQueuesShort();
  }
  DirectAccess* direct() const { return open() ? link_->direct() : nullptr; }
  bool IsSameUser() const { return link_->IsSameUser(); }
  int PeerProcess() const { return link_->PeerProcess(); }
  Room room() const { return link_->room(); }
  size_t Write(std::span<const OutFrame> frames);  // Returns how many were taken.

  // For a trial link that has been answered: channel_trial.cc.
  void SendOnTrial(FrameType type);
  bool SendPromotion(uint64_t generation, bool failback);  // False if the link takes nothing now.
  void EndTrial();

  Hook<Channel> hook{this};

 private:
  enum class State : uint8_t { kAwaitingHello, kRefused, kOnTrial, kOpen, kSynced, kClosed };

  // `connection` is null for an accepted link. Null, with the link closed, if there is no memory.
  static std::unique_ptr<Channel> Create(Context& context, std::unique_ptr<Link> link,
                                         const Address& address, Connection* connection);

  void OnOpen() override;
  void OnWritable() override;
  void OnClosed(const std::string& cause) override { Drop(cause); }
  // A peer that is killed, or that moves to another link, does that without breaking any rule.
  void OnTruncated(const std::string& cause) override {
    synced() ? Drop(cause) : OnViolation(cause);
  }
  bool CanReceive() const override { return context_.batch.HasRoomForFrame(); }
  bool OnHeader(const std::byte* bytes, FrameHeader& header) override;
  Body* Target(const FrameHeader& header) override;
  void OnPayload(const FrameHeader& header, Segments payload) override;
  void OnPlaced(const FrameHeader& header) override;
  void OnDropped(const FrameHeader& header) override;
  void OnMoved(uint64_t transfer, Moved result) override;

  const char* FindFault(const FrameHeader& header) const;
  bool Verify(const FrameHeader& header, Segments segments, size_t offset);
  ReceiveFlow* StartData(const FrameHeader& header);
  void DropHandshakeForMemory();
  void OnControl(const FrameHeader& header);

  // The handshake: channel_handshake.cc.
  Hello OurHello() const;
  bool SendHandshake(FrameType type, const std::string& bytes, size_t proof_size = 0);
  void Answer(const Hello& theirs);
  void Refuse(Refusal refusal, Counter& cause, const std::string& reason);
  void OnAnswer(const Hello& theirs);
  void Agree(const Hello& theirs);
  void OnTurnedAway(neap_status cause, const std::string& details, bool by_peer);

  bool WriteControl(const FrameHeader& header);
  const char* FindTrialFault(const FrameHeader& header) const;
  void OnTrialFrame(const FrameHeader& header);

  // Keys: channel_keys.cc.
  struct Challenge;
  struct EndChallenge {
    void operator()(Challenge* challenge) const;
  };
  bool StartChallenge(const std::string& hello);
  bool MayResumeWith(const Key* key) const;
  bool SendHello(Hello hello);
  void OnHandshakeFrame(const FrameHeader& header, Segments payload);
  void OnHello(const std::string& bytes, const std::string& proof);
  void OnChallenge(const std::string& nonce);
  void OnProofs(std::string_view proofs);
  void RefuseKey(const std::string& reason);
  bool CheckListener(const Hello& theirs, const std::string& bytes, const std::string& proof);

  Context& context_;
  const std::unique_ptr<Link> link_;
  Connection* connection_;
  const bool dialled_ = connection_ != nullptr;
  const Key* key_ = nullptr;  // That the peer has proven.
  std::unique_ptr<Challenge, EndChallenge> challenge_;
  const Address address_;
  const TransportKind kind_;
  State state_ = State::kAwaitingHello;
  bool blocked_ = false;
  bool expedited_ = false;
  bool trial_ = false;
  uint8_t address_number_ = 0;
  FrameType unsent_{};  // On a trial link that was blocked.
  const LinkLimits limits_;
  Terms terms_;
  Time handshake_deadline_;  // For a trial link at the listener, that of the next probe.
};

}  // namespace neap::core

#endif  // NEAP_CORE_CHANNEL_H_
