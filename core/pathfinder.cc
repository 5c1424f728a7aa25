#include "core/pathfinder.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/connection.h"

namespace neap::core {
namespace {

// All in units of timeouts.failback, and of its doublings.
constexpr int kMaxStrikes = 7;           // A path that keeps failing has to answer for 64.
constexpr int kServicePerStrike = 12;    // So long in use, and one failure is forgiven.
constexpr int kMaxRetryDoublings = 4;    // From a quarter, for a path that has worked.
constexpr int kMaxHopefulDoublings = 8;  // From one, for a path that never has.

void Raise(uint8_t& count, int limit) { count = static_cast<uint8_t>(std::min(count + 1, limit)); }

}  // namespace

std::unique_ptr<Pathfinder> Pathfinder::Create(Context& context, Connection& connection,
                                               const std::vector<Route>& routes,
                                               const Channel& first) {
  Memory& memory = context.memory;
  auto finder = memory.New<Pathfinder>(context, connection);
  if (!finder || !memory.budget().TryCharge(memory.link_account(), routes.size() * sizeof(Path))) {
    return nullptr;
  }
  finder->paths_.reserve(routes.size());
  for (const Route& route : routes) {
    Path& path = finder->paths_.emplace_back(Path{.route = route});
    path.due = finder->RetryTime(path);
    if (route.id == first.path()) finder->current_ = &path;
  }
  finder->current_->worked = true;
  finder->current_since_ = context.now;
  return finder;
}

Pathfinder::~Pathfinder() {
  for (Path& path : paths_) EndTrial(path);
  context_.memory.budget().Refund(context_.memory.link_account(), paths_.size() * sizeof(Path));
}

// The listener cannot dial, so the dialler has to notice for it: soon while a reply is likely, and
// else before the listener would give up.
Duration Pathfinder::idle_probe() const {
  const Config& config = context_.config;
  const auto is_way_out = [&](const Path& path) { return &path != current_ && !path.unusable; };
  if (std::ranges::none_of(paths_, is_way_out)) return kForever;
  return std::min(context_.now < alert_until_ ? config.path_timeout : kForever,
                  config.peer_timeout) /
         2;
}

Time Pathfinder::Run() {
  SetSearching(context_.now >= search_time_);
  if (Path* path = searching_ ? FindWayOut() : FindWayBack()) MoveTo(*path);
  Time next = searching_ ? kNever : search_time_;
  for (Path& path : paths_) {
    if (!searching_ && (&path >= current_ || owner_.closing())) {
      EndTrial(path);
      continue;
    }
    while (context_.now >= path.due) Step(path);
    next = std::min(next, path.due);
  }
  return next;
}

void Pathfinder::SetSearching(bool searching) {
  if (std::exchange(searching_, searching) == searching) return;
  for (Path& path : paths_) {
    path.answers = path.tries = 0;
    if (!searching) {
      if (path.stage == Stage::kUntried) path.due = RetryTime(path);
      continue;
    }
    if (path.stage != Stage::kAnswered) EndTrial(path);  // It may be stuck in a past outage.
    path.due = context_.now;
  }
}

void Pathfinder::Step(Path& path) {
  if (path.stage == Stage::kUntried) {
    Dial(path);
  } else if (path.stage == Stage::kAnswered) {
    path.stage = Stage::kProbing;
    path.due = context_.now + Patience(path);
    path.trial->SendOnTrial(FrameType::kProbe);
  } else {
    Fail(path, "no answer");
    if (searching_) path.due = context_.now;  // It has waited already.
  }
}

void Pathfinder::Dial(Path& path) {
  absl::StatusOr<std::unique_ptr<Channel>> trial =
      Channel::Dial(context_, path.route, owner_, /*trial=*/true);
  if (!searching_) path.unusable = !trial.ok() && !path.worked;
  if (!trial.ok()) return Fail(path, std::string(trial.status().message()));
  path.trial = *std::move(trial);
  path.stage = Stage::kDialling;
  path.due = context_.now + (searching_ ? Patience(path) : context_.config.link_timeout);
}

// It grows, so that a path which is merely slow gets its chance.
Duration Pathfinder::Patience(const Path& path) const {
  return std::min(Doubled(context_.config.path_timeout, path.tries), context_.config.link_timeout);
}

Duration Pathfinder::Probation(const Path& path) const {
  return Doubled(context_.config.failback_time, std::max(path.strikes - 1, 0));
}

Time Pathfinder::RetryTime(const Path& path) const {
  const Duration unit = context_.config.failback_time;
  const Duration most = path.worked
                            ? Doubled(unit / 4, std::min<int>(path.failures, kMaxRetryDoublings))
                            : Doubled(unit, path.failures);
  return context_.now + Jittered(owner_.jitter(), most);
}

void Pathfinder::EndTrial(Path& path) {
  Channel::Discard(std::move(path.trial));
  path.stage = Stage::kUntried;
  path.answers = 0;
  path.proven = false;
}

void Pathfinder::Fail(Path& path, const std::string& cause) {
  EndTrial(path);
  if (searching_) {
    if (&path == current_) owner_.NoteTrouble(path.route.id.kind, cause);
    path.due = context_.now + Jittered(owner_.jitter(), Doubled(kFirstBackoff, path.tries));
    Raise(path.tries, kMaxBackoffDoublings);
  } else {
    Raise(path.failures, kMaxHopefulDoublings);
    path.due = RetryTime(path);
  }
}

void Pathfinder::DropTrials() {
  for (Path& path : paths_) {
    if (path.trial) Fail(path, "the keys have changed");
  }
}

Pathfinder::Path& Pathfinder::PathOf(const Channel& trial) {
  return *std::ranges::find(paths_, &trial, [](const Path& path) { return path.trial.get(); });
}

void Pathfinder::OnAnswer(const Channel& trial) {
  Path& path = PathOf(trial);
  if (path.stage == Stage::kAnswered) return;  // Nobody asked.
  const Config& config = context_.config;
  if (path.stage == Stage::kDialling) path.since = context_.now;
  path.stage = Stage::kAnswered;
  path.worked = true;
  path.unusable = false;
  Raise(path.answers, 2);
  path.proven = context_.now - path.since >= Probation(path);
  if (path.proven || searching_) path.failures = 0;
  const Duration pause = std::min(config.path_timeout, config.link_timeout);
  path.due = context_.now + (searching_ ? pause / 8 : std::min(pause, config.failback_time) / 4);
  owner_.Schedule(context_.now);
}

void Pathfinder::OnLost(const Channel& trial, const std::string& cause) {
  Fail(PathOf(trial), cause);
  owner_.Schedule(context_.now);
}

// Most likely a mistake in `advertise`, which nothing else would show.
void Pathfinder::OnStranger(const Channel& trial, const std::string& details) {
  Path& path = PathOf(trial);
  if (!path.warned) {
    context_.log.Warn(absl::StrCat("passing over ", path.route.address.ToString(), " as a path to ",
                                   current().address.ToString(), ": ", details));
  }
  path.warned = true;
  path.worked = false;
  OnLost(trial, details);
}

// A path is taken at its second answer. By then a better one has had time for its first, and a peer
// that had only paused has been heard on the old link.
Pathfinder::Path* Pathfinder::FindWayOut() {
  // A link that broke says nothing against its path. One that is silent does.
  const bool silent = owner_.linked();
  Path* best = nullptr;
  for (Path& path : paths_) {
    if (path.answers == 0) continue;
    if (best == nullptr || (silent ? best == current_ : &path == current_)) best = &path;
  }
  if (best == nullptr || best->stage != Stage::kAnswered) return nullptr;
  return best->answers == 2 || (!silent && best == current_) ? best : nullptr;
}

Pathfinder::Path* Pathfinder::FindWayBack() {
  if (!owner_.linked() || owner_.closing()) return nullptr;
  Duration shortest = kForever;  // Of the better paths that answer. They are worth waiting for.
  for (Path& path : std::span(paths_.data(), current_)) {
    if (path.stage < Stage::kAnswered || Probation(path) >= shortest) continue;
    if (path.proven && path.stage == Stage::kAnswered) return &path;
    shortest = Probation(path);
  }
  return nullptr;
}

void Pathfinder::MoveTo(Path& path) {
  if (!owner_.Promote(path.trial, /*failback=*/!searching_)) return;
  EndTrial(path);
  if (&path != current_) {
    const int64_t forgiven =
        (context_.now - current_since_) / (kServicePerStrike * context_.config.failback_time);
    current_->strikes -= static_cast<uint8_t>(std::min<int64_t>(forgiven, current_->strikes));
    if (searching_) Raise(current_->strikes, kMaxStrikes);
    current_ = &path;
    current_since_ = context_.now;
  }
  SetSearching(false);
}

}  // namespace neap::core
