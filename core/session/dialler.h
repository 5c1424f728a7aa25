// Gets the dialling end of a connection its links. docs/failover.md gives the rules.
//
// It has a list of paths, best first. Until the listener has answered, they are the node's
// transports at the dialled address, or at each of its Candidates, and a round of dialling tries
// each in turn. From then on they are those that both ends allow, which may be just one, and a
// round is one try of the current path. Rounds that fail are ever further apart.
//
// If there are other paths, a search takes over once the current one is in doubt. It judges each
// path by a trial link, which the listener answers but does not use. So all can be tried at once,
// at no cost to the current link. Outside of a search it tries only the better paths, to fail back.
// The trial of a path goes through these stages:
//
//   kUntried --> kDialling --> kAnswered <--> kProbing
//      ^             |             |             |
//      '-------------'-------------'-------------'   it fails, is promoted, or is no longer needed
//
// Ownership: its connection owns it. It owns each link until that is ready for the connection.
// Threading: owner thread only.
#ifndef NEAP_CORE_SESSION_DIALLER_H_
#define NEAP_CORE_SESSION_DIALLER_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "core/base/jitter.h"
#include "core/session/candidates.h"
#include "core/session/channel.h"
#include "core/session/identity.h"
#include "core/session/route.h"

namespace neap::core {

class Dialler final : public SlabObject, private ChannelOwner {
 public:
  // The connection, which becomes the owner of the links that it is given.
  class Client : public ChannelOwner {
   public:
    static constexpr const char* kNeverInTheClear =
        "the connection was encrypted, and cannot go on in the clear; turn security.encryption on "
        "again, or connect anew";

    bool MayUse(const Channel& link) const { return !was_encrypted() || !link.stays_clear(); }

    virtual bool linked() const = 0;
    virtual bool was_encrypted() const = 0;  // On any of its links so far.
    // The link has finished its handshake.
    virtual void Attach(ChannelPtr channel, const Hello& theirs) = 0;
    // The link was on trial, and has been promoted.
    virtual void TakeOver(ChannelPtr trial, const PromoteFrame& promotion) = 0;
    // Says why there is no link, in case the connection has to give up.
    virtual void NoteTrouble(const char* transport, std::string_view cause) = 0;
    virtual void End(neap_status cause, std::string_view details) = 0;

   protected:
    ~Client() = default;
  };

  // All the references must outlive it. The address counts only if there are no candidates.
  Dialler(Channel::Shared& channels, PeerState& peer, Identity& identity, Client& client,
          const Address& address, std::unique_ptr<Candidates> candidates);
  ~Dialler();

  const Candidates* candidates() const { return candidates_.get(); }  // Null once one has answered.

  // The one that it dials or has last dialled, if any.
  Address address() const { return paths_.empty() ? Address() : paths_[current_].route.address; }

  // While the connection has no link: dials if that is due. Returns when to call again.
  Time Redial();
  // Dials and probes trial links, and may give the connection one. Returns when to call again.
  Time TryPaths();

  // News of the connection's link.
  void OnLinkStarted();
  void OnLinkUp();
  void OnLinkLost(bool was_up, Time when);
  void OnLinkHeard() { search_time_ = kNever; }
  void OnLinkProbed(const Channel& link);
  void OnTraffic(const Channel& link);
  // The longest that the link may be silent before a probe, for the sake of failing over in time.
  Duration ProbeDelay(const Channel& link, bool busy) const;
  // The same for an idle link, so that a redial comes before the listener gives up.
  Duration IdleProbeDelay(const Channel& link) const;

  // Closes the link that is being dialled for the connection, if there is one.
  void CloseAttempt(LinkFault fault, std::string_view cause);
  void DropTrials();
  // Lets go of every link. Redial() and TryPaths() must not be called afterwards.
  void Stop();

 private:
  enum class Stage : uint8_t { kUntried, kDialling, kAnswered, kProbing };

  struct Path {
    Route route;
    ChannelPtr trial;
    Time due;    // The end of its stage.
    Time since;  // When the trial first answered.
    Stage stage = Stage::kUntried;
    uint8_t answers = 0;   // How often the trial has answered since the search began.
    uint8_t tries = 0;     // How many trials have failed in this search.
    uint8_t failures = 0;  // How many have failed outside of a search, since one was answered.
    uint8_t strikes = 0;   // How often it has lately failed while it was in use.
    bool worked : 1 = false;
    bool proven : 1 = false;    // The trial has answered for long enough to fail back to.
    bool unusable : 1 = false;  // This machine cannot dial it, and never could.
    bool warned : 1 = false;
  };

  void OnDialled(Channel& channel) override;
  void OnLinkFrame(Channel& channel, const FrameHeader& header, Segments payload) override;
  void OnLost(Channel& channel, const LinkLoss& loss) override;
  void OnOutOfHeap(Channel& channel) override { client_.OnOutOfHeap(channel); }

  Env& env() const { return channels_.env; }
  Path& current() { return paths_[current_]; }
  bool has_other_paths() const { return answered_ && paths_.size() > 1; }
  // A silent link is a reason to look for another path only if it can be the path's fault.
  bool watches(const Channel& link) const { return has_other_paths() && link.can_fail_silently(); }
  bool IsTrial(const Channel& channel) const { return &channel != attempt_.get(); }

  // The connection's own link.
  void Attempt();
  bool BeginRound();
  void NoteTrouble(std::string_view cause);
  void OnAttemptLost(const LinkLoss& loss);
  bool NextInRound();
  void BackOff(Time from);
  bool LearnPaths(const Hello& theirs);
  size_t charge() const { return has_other_paths() ? paths_.size() * sizeof(Path) : 0; }

  // The handshake of any link.
  Hello HelloFor(const Channel& channel) const;
  Handshake::Purpose purpose() const;
  void OnAnswer(Channel& channel, const Hello& theirs);
  void OnDistrust(Channel& channel, const Handshake::Distrust& distrust);
  void OnWrongNode(Channel& channel, neap_status cause, const std::string& details);
  void GiveUpOn(Channel& channel, neap_status cause, const std::string& details);
  void PassOver(Channel& channel, const std::string& details);

  // Trials.
  Path& PathOf(const Channel& trial);
  void SetSearching(bool searching);
  void Step(Path& path);
  void DialTrial(Path& path);
  void OnTrialAnswered(Path& path);
  void Fail(Path& path, const std::string& cause, Time when);
  static void EndTrial(Path& path);
  Duration Patience(const Path& path) const;
  Duration Probation(const Path& path) const;
  Duration RetryDelay(const Path& path);
  Path* FindWayOut();
  Path* FindWayBack();
  void MoveTo(Path& path);

  Channel::Shared& channels_;
  PeerState& peer_;
  Identity& identity_;
  Client& client_;
  absl::InlinedVector<Path, 1> paths_;
  ChannelPtr attempt_;  // The link that is being dialled for the connection, on the current path.
  std::unique_ptr<Candidates> candidates_;
  Time redial_time_;
  Time search_time_ = kNever;  // The current path is in doubt from then on.
  Time current_since_;
  Time reply_likely_until_;
  Jitter jitter_;
  uint32_t listener_timeout_ms_ = 0;  // 0 if it has not said.
  uint8_t current_ = 0;
  uint8_t failed_rounds_ = 0;  // Since data last got through.
  bool answered_ = false;      // The listener has said which paths it has.
  bool searching_ = false;
};

static_assert(sizeof(Dialler) <= 192, "every idle peer pays for one");

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_DIALLER_H_
