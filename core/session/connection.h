// The state that two nodes share. It outlives its links: the end that dialled dials again, and each
// new link takes up where the last one stopped. PeerState has the phases of its life, and this is
// the state of its link:
//
//              a handshake, or a promotion             the peer has restated its flows
//   kDown ----------------------------------> kSyncing -------------------------------> kUp
//     ^                                        |    ^                                    |
//     |    closed, or not synced in time       |    '------ a newer link replaces it ----|
//     '----------------------------------------'                                         |
//     '------------------------------- closed, or silent --------------------------------'
//
// kFailingBack is kSyncing for a link that was promoted because its path is a better one. Outside
// of kUp, the connection ends when its time to give up comes. Links that are still in their
// handshake or on trial belong to the Dialler, to Admission or to HeldTrials, and do not show here.
//
// Ownership: the PeerTable owns it, until the pass after its PEER_DOWN.
// Threading: owner thread only.
#ifndef NEAP_CORE_SESSION_CONNECTION_H_
#define NEAP_CORE_SESSION_CONNECTION_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "core/flow/peer_state.h"
#include "core/session/channel.h"
#include "core/session/dialler.h"
#include "core/session/held_trials.h"
#include "core/session/identity.h"
#include "core/session/multiplexer.h"

namespace neap::core {

class Connection final : public SlabObject, public PeerState, private Dialler::Client {
 public:
  // What all the connections of a node share.
  struct Shared {
    Env& env;
    Scheduler& scheduler;
    Batch& batch;
    Channel::Shared& channels;
    Sender::Shared& senders;
    Receiver::Shared& receivers;
  };

  // These return null if the budget is used up.
  static std::unique_ptr<Connection> Dial(Shared& shared, neap_peer handle, const Address& address,
                                          std::unique_ptr<Candidates> candidates,
                                          const Wishes& wishes);
  static std::unique_ptr<Connection> Accept(Shared& shared, neap_peer handle, const Channel& first,
                                            const Hello& theirs);
  static Connection& Of(PeerState& peer) { return static_cast<Connection&>(peer); }

  Connection(Shared& shared, neap_peer handle, const Address& address);
  ~Connection();

  Multiplexer& traffic() { return traffic_; }
  const Identity& identity() const { return identity_; }
  bool dialled() const { return dialler_ != nullptr; }
  bool linked() const override {
    return link_state_ == LinkState::kUp && channel_->loss() == nullptr;
  }
  bool was_encrypted() const override { return was_encrypted_; }
  using Client::kNeverInTheClear;
  using Client::MayUse;
  bool IsSameUser() const { return channel_ && channel_->IsSameUser(); }
  int PeerProcess() const { return channel_ ? channel_->PeerProcess() : 0; }
  void GetInfo(neap_peer_info& info) const;
  const Address& address() const { return address_; }
  // What it is called in messages: its address, or the names among which it still looks for one.
  std::string Label() const;
  const std::string* trouble() const { return trouble_.get(); }

  // Takes no more messages, flushes until `deadline`, and says goodbye.
  void Close(Time deadline);
  void CloseLink(LinkFault fault, std::string_view cause) override;
  bool TakeBack(const Body& body) override;
  DirectAccess* direct() const override { return channel_ ? channel_->direct() : nullptr; }
  // As Link::NewSharedBlock().
  BlockPtr NewSharedBlock(size_t size, size_t room) {
    return channel_ ? channel_->NewSharedBlock(size, room, shared_.senders.peer_window) : nullptr;
  }
  // While an answer is awaited, it is probed as if it had messages without an outcome.
  void set_awaited(bool awaited) {
    if (!std::exchange(awaited_, awaited) && awaited && !ended()) Schedule(env().now);
  }
  // What a reload has changed besides sizes and times.
  struct Reloaded {
    bool security = false;
    bool encryption = false;         // The value of security.encryption.
    bool fewer_authorities = false;  // So a certificate that was good may no longer be.
  };
  void OnReload(const Reloaded& reloaded);
  // For when some work on it has been cut short, and may be half done.
  void EndOutOfHeap() { End(NEAP_NO_MEMORY, kOutOfHeap); }

  // Each takes a link whose handshake is over.
  void Attach(ChannelPtr channel, const Hello& theirs) override;
  void HoldTrial(ChannelPtr trial);

  // Its turns in a pass. They do not throw: if the heap runs out, the connection ends.

  // Makes one write. If there is more, it asks for another turn.
  Channel::Flushed Flush();
  // Takes that turn if all that there is to write is a lone message. Otherwise it returns false.
  bool TryFlushLone();
  enum class Reported : uint8_t {
    kAll,
    kBatchFull,
    kDown,  // Its last event is out, and it is to be removed once the batch is over.
  };
  Reported Report();
  void OnTimer();

 private:
  enum class LinkState : uint8_t { kDown, kSyncing, kFailingBack, kUp };

  static std::unique_ptr<Connection> Create(Shared& shared, neap_peer handle,
                                            const Address& address);

  void OnLinkFrame(Channel& channel, const FrameHeader& header, Segments payload) override;
  void OnLost(Channel& channel, const LinkLoss& loss) override;
  void OnOutOfHeap(Channel& /*channel*/) override { EndOutOfHeap(); }
  void TakeOver(ChannelPtr trial, const PromoteFrame& promotion) override;
  void NoteTrouble(const char* transport, std::string_view cause) override;
  void End(neap_status cause, std::string_view details) override;

  Env& env() const { return shared_.env; }
  bool has_open_link() const { return channel_ && channel_->open(); }

  // The transitions of the link's state.
  void StartLink(ChannelPtr channel, LinkState state);
  void TakeKey(const Key* next);
  void OnSynced();
  void LoseLink(const LinkLoss& loss);

  [[gnu::always_inline]] inline void OnFlushed(bool was_busy, bool traffic);
  void RunTimer();
  bool CarriesNoData();
  void LogLoss(const LinkLoss& loss) const;
  void ReportMove();
  Duration IdleProbeDelay() const;
  Time WatchLink();
  Time AwaitLink();
  Time WatchTrials();
  void ConfirmAcks();
  void OnProbeReply();
  void LeaveIfFlushed();
  void LimitLeaving(Time start);
  void Leave();
  void ReleaseLinks();

  Shared& shared_;
  ChannelPtr channel_;                       // Null exactly in kDown.
  std::unique_ptr<Dialler> dialler_;         // Only at the end that dialled.
  std::unique_ptr<HeldTrials> held_trials_;  // Only at the other end, while it has any.
  // Why there is no link, or in the end why it is down. Null too if the heap had no room for it.
  std::unique_ptr<std::string> trouble_;
  [[no_unique_address]] Multiplexer traffic_;

  LinkState link_state_ = LinkState::kDown;
  // These two are of the latest link that was up. Before the first, the address is the one dialled.
  PathId path_;
  // How many links in a row have been given data, and were lost before any of it had arrived.
  uint8_t barren_links_ = 0;
  bool old_peer_ = false;  // It is counted among those that cannot retire flows.
  bool awaited_ = false;
  bool reported_down_ : 1 = false;
  bool was_encrypted_ : 1 = false;
  bool acks_in_doubt_ : 1 = false;  // It is closing, and the peer may not have its last acks.
  uint8_t end_cause_ = NEAP_OK;
  Address address_;
  Identity identity_;
  uint64_t links_up_ = 0;  // The application has been told of the connection once this is not 0.
  Time give_up_time_;      // Applies unless the link is up.
  Time close_time_ = kNever;
  Time barren_since_;
  std::string name_;
};

static_assert(sizeof(Connection) <= 576, "every idle peer pays for one");

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_CONNECTION_H_
