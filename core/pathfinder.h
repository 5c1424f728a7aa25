// The dialler's choice among several paths to a peer. docs/failover.md gives the rules.
//
// It judges a path by a trial link, which the listener answers but does not use. So trying costs
// the current link nothing, and all paths can be tried at once.
//
// Ownership: a connection that was dialled has one if there is a choice. It owns its trial links.
// Threading: owner thread only.
#ifndef NEAP_CORE_PATHFINDER_H_
#define NEAP_CORE_PATHFINDER_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/channel.h"
#include "core/context.h"
#include "core/route.h"

namespace neap::core {

class Pathfinder final : public SlabObject {
 public:
  // `routes` come best first, and include that of `first`. Null if the budget is used up.
  static std::unique_ptr<Pathfinder> Create(Context& context, Connection& connection,
                                            const std::vector<Route>& routes, const Channel& first);

  Pathfinder(Context& context, Connection& connection) : context_(context), owner_(connection) {}
  ~Pathfinder();

  // That of the connection's link, or of its last one.
  const Route& current() const { return current_->route; }
  // The longest that a link on it may be silent before a probe, although nothing is queued.
  Duration idle_probe() const;
  void NoteTraffic() { alert_until_ = context_.now + context_.config.link_timeout; }

  // The current path is in doubt from then on, unless this is called again.
  void SearchFrom(Time when) { search_time_ = when; }
  Time search_time() const { return search_time_; }
  // Dials, probes, and may give the connection a new link. Returns when to run again.
  Time Run();

  void DropTrials();

  // For trial links.
  void OnAnswer(const Channel& trial);
  void OnLost(const Channel& trial, const std::string& cause);
  void OnStranger(const Channel& trial, const std::string& details);

 private:
  enum class Stage : uint8_t { kUntried, kDialling, kAnswered, kProbing };

  struct Path {
    Route route;
    std::unique_ptr<Channel> trial;
    Time due{};    // The end of its stage.
    Time since{};  // The trial's first answer.
    Stage stage = Stage::kUntried;
    uint8_t answers = 0;   // Of the trial, since the search began.
    uint8_t tries = 0;     // That have failed in this search.
    uint8_t failures = 0;  // Of trials outside a search, since one was answered.
    uint8_t strikes = 0;   // Times that it has lately failed in service.
    bool worked : 1 = false;
    bool proven : 1 = false;    // The trial has answered for long enough.
    bool unusable : 1 = false;  // This machine cannot dial it, and never could.
    bool warned : 1 = false;
  };

  Path& PathOf(const Channel& trial);
  void SetSearching(bool searching);
  void Step(Path& path);
  void Dial(Path& path);
  void Fail(Path& path, const std::string& cause);
  static void EndTrial(Path& path);
  Duration Patience(const Path& path) const;
  Duration Probation(const Path& path) const;
  Time RetryTime(const Path& path) const;
  Path* FindWayOut();
  Path* FindWayBack();
  void MoveTo(Path& path);

  Context& context_;
  Connection& owner_;
  std::vector<Path> paths_;  // Best first.
  Path* current_ = nullptr;
  Time current_since_{};
  Time alert_until_{};
  Time search_time_ = kNever;
  bool searching_ = false;
};

}  // namespace neap::core

#endif  // NEAP_CORE_PATHFINDER_H_
