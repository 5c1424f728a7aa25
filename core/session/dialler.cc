#include "core/session/dialler.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace neap::core {
namespace {

// These count in timeouts.failback. A path that has failed in use must answer for one of those
// before it is used again, and for twice as long with each further strike.
constexpr int kMaxStrikes = 7;
// A path is forgiven one strike for each time that it stays in use for this many.
constexpr int kServicePerStrike = 12;
// A path that has worked is tried again after a quarter of one, doubling this often with its
// failures.
constexpr int kMaxRetryDoublings = 4;
// A path that never has is tried again after a whole one, doubling this often.
constexpr int kMaxHopefulDoublings = 8;

void Increment(uint8_t& count, int limit) {
  count = static_cast<uint8_t>(std::min(count + 1, limit));
}

}  // namespace

Dialler::Dialler(Channel::Shared& channels, PeerState& peer, Identity& identity, Client& client,
                 const Address& address, std::unique_ptr<Candidates> candidates)
    : channels_(channels),
      peer_(peer),
      identity_(identity),
      client_(client),
      candidates_(std::move(candidates)),
      jitter_(identity.dialler_id) {
  if (candidates_) return;
  const std::vector<Route> routes = FirstRoutes(channels.transports, address);
  paths_.reserve(routes.size());
  for (const Route& route : routes) paths_.push_back({.route = route});
}

Dialler::~Dialler() {
  env().memory.budget().Refund(env().memory.link_account(), charge());
  channels_.wishes.erase(identity_.dialler_id);
}

void Dialler::Stop() {
  attempt_.reset();
  for (Path& path : paths_) EndTrial(path);
}

Time Dialler::Redial() {
  if (attempt_ && env().now >= attempt_->deadline()) {
    if (candidates_) candidates_->OnSilence();
    OnAttemptLost({"no answer", env().now});
  }
  if (!attempt_ && env().now >= redial_time_) Attempt();
  return attempt_ ? attempt_->deadline() : redial_time_;
}

void Dialler::Attempt() {
  redial_time_ = kNever;
  if (candidates_ && current_ == 0 && !BeginRound()) return;
  do {
    absl::StatusOr<ChannelPtr> channel =
        Channel::Dial(channels_, current().route, identity_.dialler_id, *this);
    if (!channel.ok()) {
      NoteTrouble(std::string(channel.status().message()));
      continue;
    }
    attempt_ = *std::move(channel);
    ++identity_.generation;
    // A path that may be swallowing packets gets a short turn at first, if others wait behind it.
    if (candidates_) {
      attempt_->Shorten(env().now + candidates_->patience());
    } else if (!answered_ && current_ + 1U < paths_.size() && attempt_->can_fail_silently()) {
      attempt_->Shorten(env().now + Doubled(env().config.path_timeout, failed_rounds_));
    }
    return;
  } while (NextInRound());

  if (has_other_paths()) {
    search_time_ = env().now;
  } else {
    BackOff(env().now);
  }
}

// False, with the time to try again set, if there is no address for now.
bool Dialler::BeginRound() {
  paths_.clear();
  for (const Address& address : candidates_->NextRound()) {
    for (const Route& route : FirstRoutes(channels_.transports, address))
      paths_.push_back({.route = route});
  }
  if (!paths_.empty()) return true;
  client_.NoteTrouble("resolver", candidates_->Trouble());
  redial_time_ = candidates_->NextLook();
  if (redial_time_ == kNever) BackOff(env().now);
  return false;
}

// With the current path.
void Dialler::NoteTrouble(std::string_view cause) {
  const Route& route = current().route;
  if (!candidates_) return client_.NoteTrouble(route.transport->name(), cause);
  TryHeap([&] {
    client_.NoteTrouble(route.transport->name(),
                        absl::StrCat(route.address.ToString(), ": ", std::string(cause)));
  });
}

// Moves on to the next path of the round. At its end, it goes back to the first and returns false.
bool Dialler::NextInRound() {
  if (answered_) return false;
  current_ = (current_ + 1) % paths_.size();
  return current_ != 0;
}

// The next round starts at once the first time, and then ever later.
void Dialler::BackOff(Time from) {
  if (peer_.TakeProgress()) failed_rounds_ = 0;
  redial_time_ = from;
  if (failed_rounds_ != 0) redial_time_ += jitter_.Backoff(failed_rounds_ - 1);
  Increment(failed_rounds_, Jitter::kMaxDoublings + 1);
}

void Dialler::CloseAttempt(LinkFault fault, std::string_view cause) {
  if (attempt_) attempt_->Close(fault, cause);
}

void Dialler::OnAttemptLost(const LinkLoss& loss) {
  NoteTrouble(loss.cause);
  attempt_.reset();
  if (peer_.closing()) peer_.RequestReport();
  OnLinkLost(/*was_up=*/false, loss.time);
}

void Dialler::OnLinkLost(bool was_up, Time when) {
  if (NextInRound()) {
    redial_time_ = when;
  } else {
    BackOff(when);
  }
  peer_.Schedule(redial_time_);
  if (!has_other_paths()) return;
  // A path that was in use gets one try of its own, with a head start. The rest is left to a
  // search.
  search_time_ =
      std::min(search_time_, was_up ? redial_time_ + env().config.path_timeout / 2 : redial_time_);
  if (!was_up) redial_time_ = kNever;
}

void Dialler::OnLinkStarted() {
  if (!has_other_paths()) return;
  search_time_ = env().now + env().config.path_timeout;
  peer_.Schedule(env().now);
}

void Dialler::OnLinkUp() {
  if (has_other_paths()) peer_.Schedule(env().now);
}

void Dialler::OnLinkProbed(const Channel& link) {
  if (watches(link)) search_time_ = env().now + env().config.path_timeout / 2;
}

void Dialler::OnTraffic(const Channel& link) {
  if (!watches(link)) return;
  reply_likely_until_ = env().now + env().config.link_timeout;
  peer_.Schedule(env().now + env().config.path_timeout / 2);
}

// The listener cannot dial, so the dialler has to notice a dead path for it: soon while a reply is
// likely, and otherwise before the listener would give up.
Duration Dialler::ProbeDelay(const Channel& link, bool busy) const {
  const Config& config = env().config;
  if (!watches(link)) return kForever;
  if (busy) return config.path_timeout / 2;
  const auto is_way_out = [&](const Path& path) {
    return &path != &paths_[current_] && !path.unusable;
  };
  if (std::ranges::none_of(paths_, is_way_out)) return kForever;
  if (env().now >= reply_likely_until_) return config.peer_timeout / 2;
  return std::min(config.path_timeout, config.peer_timeout) / 2;
}

// The listener may have something to send just after a NAT has forgotten the link.
Duration Dialler::IdleProbeDelay(const Channel& link) const {
  const Config& config = env().config;
  if (!link.can_fail_silently()) return kForever;
  const Duration timeout =
      listener_timeout_ms_ != 0 ? listener_timeout_ms_ * kMillisecond : config.peer_timeout;
  return std::max(timeout - config.link_timeout, Liveness::BusyProbeDelay(config.link_timeout));
}

Hello Dialler::HelloFor(const Channel& channel) const {
  Hello hello = channel.MakeHello();
  hello.max_flows = peer_.max_flows();
  hello.dialler_id = identity_.dialler_id;
  hello.acceptor_id = identity_.acceptor_id;
  hello.generation = identity_.generation;
  hello.trial = IsTrial(channel);
  hello.address_number = channel.path().address;
  if (client_.was_encrypted() && hello.encryption != Encryption::kOff)
    hello.encryption = Encryption::kRequired;
  return hello;
}

Handshake::Purpose Dialler::purpose() const {
  const auto found = channels_.wishes.find(identity_.dialler_id);
  if (found == channels_.wishes.end()) return {peer_.key()};
  return {peer_.key(), found->second.role, found->second.expected_name};
}

void Dialler::OnDialled(Channel& channel) { channel.SendHello(HelloFor(channel), purpose()); }

void Dialler::OnLinkFrame(Channel& channel, const FrameHeader& header, Segments payload) {
  if (header.type == FrameType::kProbeReply) return OnTrialAnswered(PathOf(channel));
  const Channel::Greeting greeting =
      channel.ContinueHandshake(header, payload, HelloFor(channel), purpose());
  if (const auto* theirs = std::get_if<Hello>(&greeting)) OnAnswer(channel, *theirs);
  if (const auto* distrust = std::get_if<Handshake::Distrust>(&greeting))
    OnDistrust(channel, *distrust);
}

void Dialler::OnLost(Channel& channel, const LinkLoss& loss) {
  if (!IsTrial(channel)) return OnAttemptLost(loss);
  Fail(PathOf(channel), loss.cause, loss.time);
  peer_.Schedule(loss.time);
}

// An answer without a proof can end only a connection that has never been made.
void Dialler::OnDistrust(Channel& channel, const Handshake::Distrust& distrust) {
  if (distrust.cause == NEAP_NOT_ALLOWED) env().stats.key_failures.Add();
  if (identity_.acceptor_id == 0) return GiveUpOn(channel, distrust.cause, distrust.reason);
  PassOver(channel, distrust.reason);
}

void Dialler::OnAnswer(Channel& channel, const Hello& theirs) {
  const bool known = identity_.acceptor_id != 0;
  if (known && identity_.incarnation != theirs.incarnation) {
    return OnWrongNode(channel, NEAP_PEER_RESTARTED,
                       "it has restarted, or another node has its address");
  }
  const std::string conflict = FindConflict(HelloFor(channel), theirs);
  if (!conflict.empty() || theirs.refusal == Refusal::kIncompatible) {
    return OnWrongNode(channel, NEAP_INCOMPATIBLE, conflict.empty() ? theirs.reason : conflict);
  }
  if (!client_.MayUse(channel))
    return OnWrongNode(channel, NEAP_NOT_ALLOWED, Client::kNeverInTheClear);
  if (theirs.refusal == Refusal::kUnknownConnection) {
    const std::string details = "it has given this connection up, after too long a silence";
    if (client_.linked()) return channel.Close(LinkFault::kNone, details);
    return client_.End(NEAP_TIMED_OUT, details);
  }
  if (theirs.refusal != Refusal::kNone)
    return channel.Close(LinkFault::kNone, "refused for now: " + theirs.reason);
  if (theirs.dialler_id != identity_.dialler_id || theirs.acceptor_id == 0 ||
      (known && theirs.acceptor_id != identity_.acceptor_id)) {
    return channel.Close(LinkFault::kViolation, "it answers for another connection");
  }

  channel.Agree(theirs);
  if (IsTrial(channel)) {
    channel.BeginTrial();
    return OnTrialAnswered(PathOf(channel));
  }
  listener_timeout_ms_ = theirs.peer_timeout_ms;
  identity_.incarnation = theirs.incarnation;
  identity_.acceptor_id = theirs.acceptor_id;
  if (!has_other_paths() && !LearnPaths(theirs))
    return channel.Close(LinkFault::kNoMemory, "a peer's paths");
  client_.Attach(std::move(attempt_), theirs);
}

// Another node at the dialled address means that the peer has gone, unless a link to it is up. At
// an advertised address it means only that the address is wrong.
void Dialler::OnWrongNode(Channel& channel, neap_status cause, const std::string& details) {
  if (channel.path().address == 0 && !client_.linked()) return GiveUpOn(channel, cause, details);
  PassOver(channel, details);
}

// One wrong node among the candidates does not end the search.
void Dialler::GiveUpOn(Channel& channel, neap_status cause, const std::string& details) {
  if (!candidates_ || !candidates_->Exclude(channel.address())) return client_.End(cause, details);
  env().log.Warn(absl::StrCat("passing over ", channel.address().ToString(), " as an address of ",
                              candidates_->text(), ": ", details));
  channel.Close(LinkFault::kNone, details);
}

void Dialler::PassOver(Channel& channel, const std::string& details) {
  channel.Close(LinkFault::kNone, details);
  if (!IsTrial(channel)) return;
  // It is most likely a mistake in `advertise`, which nothing else would show.
  Path& path = PathOf(channel);
  if (!path.warned) {
    env().log.Warn(absl::StrCat("passing over ", path.route.address.ToString(), " as a path to ",
                                current().route.address.ToString(), ": ", details));
  }
  path.warned = true;
  path.worked = false;
}

// Returns false, and changes nothing, if there is no memory.
bool Dialler::LearnPaths(const Hello& theirs) {
  const Route first = current().route;
  const std::vector<Route> routes = AgreedRoutes(channels_.transports, first, theirs);
  Memory& memory = env().memory;
  decltype(paths_) paths;
  paths.reserve(routes.size());  // Nothing may throw once they are charged.
  // A single path lies in this object.
  if (routes.size() > 1 &&
      !memory.budget().TryCharge(memory.link_account(), routes.size() * sizeof(Path)))
    return false;
  answered_ = true;
  candidates_.reset();
  paths_ = std::move(paths);
  for (const Route& route : routes) {
    if (route.id == first.id) current_ = paths_.size();
    Path& path = paths_.emplace_back(Path{.route = route});
    if (routes.size() > 1) path.due = env().now + RetryDelay(path);
  }
  current().worked = true;
  current_since_ = env().now;
  return true;
}

Time Dialler::TryPaths() {
  if (!has_other_paths()) return kNever;
  SetSearching(env().now >= search_time_);
  if (Path* path = searching_ ? FindWayOut() : FindWayBack()) MoveTo(*path);
  Time next = searching_ ? kNever : search_time_;
  for (Path& path : paths_) {
    if (!searching_ && (&path >= &current() || peer_.closing())) {
      EndTrial(path);
      continue;
    }
    while (env().now >= path.due) Step(path);
    next = std::min(next, path.due);
  }
  return next;
}

void Dialler::SetSearching(bool searching) {
  if (searching_ == searching) return;
  searching_ = searching;
  for (Path& path : paths_) {
    path.answers = path.tries = 0;
    if (!searching) {
      if (path.stage == Stage::kUntried) path.due = env().now + RetryDelay(path);
      continue;
    }
    if (path.stage != Stage::kAnswered) EndTrial(path);  // It may be stuck in a past outage.
    path.due = env().now;
  }
}

void Dialler::Step(Path& path) {
  if (path.stage == Stage::kUntried) {
    DialTrial(path);
  } else if (path.stage == Stage::kAnswered) {
    path.stage = Stage::kProbing;
    path.due = env().now + Patience(path);
    path.trial->ProbeTrial();
  } else {
    Fail(path, "no answer", env().now);
    if (searching_) path.due = env().now;  // It has waited already.
  }
}

void Dialler::DialTrial(Path& path) {
  absl::StatusOr<ChannelPtr> trial =
      Channel::Dial(channels_, path.route, identity_.dialler_id, *this);
  if (!searching_) path.unusable = !trial.ok() && !path.worked;
  if (!trial.ok()) return Fail(path, std::string(trial.status().message()), env().now);
  path.trial = *std::move(trial);
  path.stage = Stage::kDialling;
  path.due = env().now + (searching_ ? Patience(path) : env().config.link_timeout);
}

// How long a trial may take to answer. It grows, so that a path which is merely slow gets its
// chance.
Duration Dialler::Patience(const Path& path) const {
  return std::min(Doubled(env().config.path_timeout, path.tries), env().config.link_timeout);
}

// How long a better path has to answer before the connection goes back to it.
Duration Dialler::Probation(const Path& path) const {
  return Doubled(env().config.failback_time, std::max(path.strikes - 1, 0));
}

Duration Dialler::RetryDelay(const Path& path) {
  const Duration unit = env().config.failback_time;
  return jitter_.UpTo(path.worked
                          ? Doubled(unit / 4, std::min<int>(path.failures, kMaxRetryDoublings))
                          : Doubled(unit, path.failures));
}

void Dialler::EndTrial(Path& path) {
  path.trial.reset();
  path.stage = Stage::kUntried;
  path.answers = 0;
  path.proven = false;
}

void Dialler::Fail(Path& path, const std::string& cause, Time when) {
  EndTrial(path);
  if (searching_) {
    if (&path == &current()) NoteTrouble(cause);
    path.due = when + jitter_.Backoff(path.tries);
    Increment(path.tries, Jitter::kMaxDoublings);
  } else {
    Increment(path.failures, kMaxHopefulDoublings);
    path.due = when + RetryDelay(path);
  }
}

void Dialler::DropTrials() {
  for (Path& path : paths_) {
    if (path.trial) path.trial->Close(LinkFault::kNone, "the keys have changed");
  }
}

Dialler::Path& Dialler::PathOf(const Channel& trial) {
  return *std::ranges::find(paths_, &trial, [](const Path& path) { return path.trial.get(); });
}

void Dialler::OnTrialAnswered(Path& path) {
  if (path.stage == Stage::kAnswered) return;  // No probe asked for this reply.
  const Config& config = env().config;
  const Time now = env().now;
  if (path.stage == Stage::kDialling) path.since = now;
  path.stage = Stage::kAnswered;
  path.worked = true;
  path.unusable = false;
  Increment(path.answers, 2);
  path.proven = now - path.since >= Probation(path);
  if (path.proven || searching_) path.failures = 0;
  const Duration pause = std::min(config.path_timeout, config.link_timeout);
  path.due = now + (searching_ ? pause / 8 : std::min(pause, config.failback_time) / 4);
  peer_.Schedule(now);
}

// A path is taken at its second answer. By then a better one has had time for its first, and a peer
// that had only paused has been heard on the old link.
Dialler::Path* Dialler::FindWayOut() {
  // A link that broke says nothing against its path, which is then preferred. A link that is still
  // up has gone silent, so any other path is preferred.
  const bool silent = client_.linked();
  const Path* in_use = &current();
  Path* best = nullptr;
  for (Path& path : paths_) {
    if (path.answers == 0) continue;
    if (best == nullptr || (silent ? best == in_use : &path == in_use)) best = &path;
  }
  if (best == nullptr || best->stage != Stage::kAnswered) return nullptr;
  return best->answers == 2 || (!silent && best == in_use) ? best : nullptr;
}

Dialler::Path* Dialler::FindWayBack() {
  if (!client_.linked() || peer_.closing()) return nullptr;
  // A better path that answers is worth waiting for, unless its probation is the longer one.
  Duration shortest = kForever;
  for (Path& path : std::span(paths_.data(), current_)) {
    if (path.stage < Stage::kAnswered || Probation(path) >= shortest) continue;
    if (path.proven && path.stage == Stage::kAnswered) return &path;
    shortest = Probation(path);
  }
  return nullptr;
}

void Dialler::MoveTo(Path& path) {
  const PromoteFrame promotion{.generation = identity_.generation + 1, .failback = !searching_};
  if (peer_.phase() == PeerState::Phase::kLeaving || !path.trial->SendPromotion(promotion)) return;
  attempt_.reset();
  client_.TakeOver(std::move(path.trial), promotion);
  EndTrial(path);
  if (Path& left = current(); &path != &left) {
    const int64_t forgiven =
        (env().now - current_since_) / (kServicePerStrike * env().config.failback_time);
    left.strikes -= static_cast<uint8_t>(std::min<int64_t>(forgiven, left.strikes));
    if (searching_) Increment(left.strikes, kMaxStrikes);
    current_ = &path - paths_.data();
    current_since_ = env().now;
  }
  SetSearching(false);
}

}  // namespace neap::core
