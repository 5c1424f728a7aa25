// The state that two nodes share. It outlives its links: the end that dialled dials again, and
// each new link takes up where the last one stopped.
//
// Ownership: the peer table owns it, until the pass after its PEER_DOWN.
// Threading: owner thread only.
#ifndef NEAP_CORE_CONNECTION_H_
#define NEAP_CORE_CONNECTION_H_

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "core/channel.h"
#include "core/context.h"
#include "core/one_sided.h"
#include "core/pathfinder.h"
#include "core/receiver.h"
#include "core/sender.h"
#include "core/wire/hello.h"

namespace neap::core {

// hello.proto explains the fields.
struct Identity {
  uint64_t incarnation = 0;  // The peer's.
  uint64_t dialler_id = 0;
  uint64_t acceptor_id = 0;
  uint64_t generation = 0;
  const Key* key = nullptr;  // That both ends have proven on the latest link.
};

class Connection final : public SlabObject {
 public:
  // Null if the budget is used up.
  static Connection* Dial(Context& context, const Address& address);
  static Connection* Accept(Context& context, const Address& address, const Hello& theirs,
                            const Key* key);

  Connection(Context& context, const Address& address, bool dialler);
  ~Connection();

  neap_peer peer() const { return peer_; }
  const Identity& identity() const { return identity_; }
  uint32_t max_flows() const { return max_flows_; }
  Sender& sender() { return sender_; }
  Receiver& receiver() { return receiver_; }
  OneSided* one_sided() { return one_sided_.get(); }
  OneSided* MakeOneSided();  // Null if there is no memory.
  DirectAccess* direct() const { return channel_ ? channel_->direct() : nullptr; }
  std::minstd_rand& jitter() { return jitter_; }
  Pathfinder* pathfinder() { return pathfinder_.get(); }
  bool IsSameUser() const { return channel_ && channel_->IsSameUser(); }
  int PeerProcess() const { return channel_ ? channel_->PeerProcess() : 0; }
  bool linked() const { return channel_ && channel_->synced(); }
  bool closing() const { return phase_ != Phase::kLive; }
  bool ended() const { return phase_ == Phase::kEnded; }
  void GetInfo(neap_peer_info& info) const;

  // Admits nothing more, flushes until `deadline`, and says goodbye.
  void Close(Time deadline);
  // At once. `final_acks` says that all the peer has not acknowledged is certainly undelivered.
  void End(neap_status cause, const std::string& details, bool final_acks = false);
  // Loses nothing. Harmless if there is no link.
  void DropLink(const std::string& cause);
  void DropLinkForMemory(const char* purpose);
  void OnViolation(const std::string& cause) { channel_->OnViolation(cause); }

  // For its channel.
  void Adopt(std::unique_ptr<Channel> channel, uint64_t generation);
  void OnHandshake(const Hello& theirs);
  void OnSynced();
  void OnHeard() {
    heard_time_ = context_.now;
    probe_time_ = kNever;
  }
  void OnProbe() { Signal(kProbeReply); }
  void OnGoodbye() { End(NEAP_PEER_CLOSED, "it said goodbye", /*final_acks=*/true); }

  // For trial links and the pathfinder: connection_paths.cc.
  void HoldTrial(std::unique_ptr<Channel> trial);
  void OnTrialLost(Channel& trial, const std::string& cause);
  // Takes the link, unless it returns false.
  bool Promote(std::unique_ptr<Channel>& trial, bool failback);
  void OnPromoted(Channel& trial, uint64_t generation, bool failback);
  void NoteTrouble(TransportKind kind, const std::string& cause);

  // For its parts and the ports.
  void NoteProgress() { failures_ = 0; }
  void OnMessageQueued() { ++queued_messages_; }
  void OnMessageDequeued() {
    if (--queued_messages_ == 0 && ended()) RequestReport();
  }
  void RequestFlush() { context_.to_flush.PushBack(flush_hook_); }
  void RequestReport() { context_.to_report.PushBack(report_hook_); }
  void RequestLazyAck();
  // OnTimer() runs no later than this. It may run earlier, and then finds nothing to do.
  void Schedule(Time when) {
    if (when < timer_) SetTimer(when);
  }

  // For the engine.
  // One write. If there is more, it asks for another and returns the size of this one.
  size_t Flush();
  bool Report();  // False if the batch is full first.
  void OnTimer();
  void OnLazyAckDue();
  void OnReload(bool new_keys);

 private:
  enum class Phase : uint8_t { kLive, kFlushing, kLeaving, kEnded };
  // Control frames that are due.
  enum Signals : uint8_t { kSynced = 1, kProbe = 2, kProbeReply = 4, kGoodbye = 8 };
  static constexpr std::array<std::pair<Signals, FrameType>, 4> kSignalFrames = {{
      {kSynced, FrameType::kSynced},
      {kProbe, FrameType::kProbe},
      {kProbeReply, FrameType::kProbeReply},
      {kGoodbye, FrameType::kGoodbye},
  }};

  static Connection* Create(Context& context, const Address& address, bool dialler);

  void Signal(Signals signal) {
    signals_ |= signal;
    RequestFlush();
  }
  bool Build(FrameBuilder& builder);
  void OnTaken(const Receipt& receipt, const OutFrame& frame);
  // Whether the peer owes an answer to something that the application has started.
  bool busy() const { return !sender_.empty() || (one_sided_ && !one_sided_->transfers.empty()); }
  void GiveUpAll(neap_status cause, bool final_acks);
  void ForgetWaiters();
  void LeaveIfFlushed();
  void Leave();

  // Links and time: connection_links.cc.
  void SetTimer(Time when);
  void TryTransports();
  bool DialOn(const Route& route);
  void Redial();
  void BackOff();
  void StartLink();
  Duration ProbeDelay() const;
  Time WatchLink();
  Time AwaitLink();

  // Paths: connection_paths.cc.
  bool LearnPaths(const Hello& theirs);
  // Shared memory is silent only while the peer is, and no other path helps with that.
  bool watches_path() const { return pathfinder_ && channel_->can_fail_silently(); }
  void TakeOver(std::unique_ptr<Channel> trial, uint64_t generation, bool failback);
  Time WatchPaths();
  void DropAllLinks();
  void ReportMove();

  Context& context_;
  const neap_peer peer_;
  const bool dialler_;
  const uint32_t max_flows_ =
      context_.config.max_flows;  // A reload cannot take back what it has said.
  Phase phase_ = Phase::kLive;
  uint8_t signals_ = 0;
  bool lazy_acks_due_ = false;
  bool announced_ = false;  // PEER_UP has been reported.
  bool reported_down_ = false;
  bool failing_back_ = false;  // That is what the link which is coming up is for.
  PathId path_;                // Of the latest link that was up.
  uint8_t next_transport_ = 0;
  uint8_t failures_ = 0;  // Rounds of dialling since anything got through.
  std::unique_ptr<Channel> channel_;
  std::unique_ptr<Pathfinder> pathfinder_;  // Only at a dialler that has a choice.
  List<Channel> held_trials_;               // Owned. Only at the listener, and oldest first.

  Hook<Connection> flush_hook_{this};
  Hook<Connection> report_hook_{this};
  Hook<Connection> lazy_hook_{this};
  Sender sender_{context_, *this};
  Receiver receiver_{context_, *this};
  std::unique_ptr<OneSided> one_sided_;

  Time timer_ = kNever;
  Time heard_time_{};
  Time probe_time_ = kNever;  // Of a probe that has had no answer.
  Time give_up_time_;         // Unless a link is up by then.
  Time redial_time_{};
  Time close_time_ = kNever;

  Identity identity_;
  std::minstd_rand jitter_;
  Address address_;             // Of the latest link that was up, and before that of the first.
  size_t queued_messages_ = 0;  // On ports. PEER_DOWN waits for them.
  uint64_t reconnects_ = 0;
  neap_status end_cause_ = NEAP_OK;
  std::string name_;
  std::string trouble_;  // Why there is no link, or in the end why it is down.
};

}  // namespace neap::core

#endif  // NEAP_CORE_CONNECTION_H_
