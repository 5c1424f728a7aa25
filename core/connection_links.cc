// How a connection gets a link, watches it, and gives up.
//
// Each step of giving up is timed from our own last action and not from the last frame. So a node
// that was itself not polled for a while does not blame its peers.
#include "absl/strings/str_cat.h"
#include "core/connection.h"

namespace neap::core {

void Connection::SetTimer(Time when) {
  if (timer_ != kNever) context_.timers.erase({timer_, peer_});
  timer_ = ended() ? kNever : when;
  if (timer_ != kNever) context_.timers.emplace(timer_, peer_);
}

void Connection::NoteTrouble(TransportKind kind, const std::string& cause) {
  trouble_ = absl::StrCat(context_.NameOf(kind), ": ", cause);
}

bool Connection::DialOn(const Route& route) {
  absl::StatusOr<std::unique_ptr<Channel>> channel =
      Channel::Dial(context_, route, *this, /*trial=*/false);
  if (!channel.ok()) {
    NoteTrouble(route.id.kind, std::string(channel.status().message()));
    return false;
  }
  channel_ = *std::move(channel);
  ++identity_.generation;
  return true;
}

// Without trial links, which need a connection, transports take turns. One that may be swallowing
// packets gets a short turn at first.
void Connection::TryTransports() {
  while (next_transport_ < context_.transports.size()) {
    Transport* transport = context_.transports[next_transport_++];
    if (!DialOn({transport, address_, {transport->kind()}})) continue;
    if (identity_.acceptor_id == 0 && next_transport_ < context_.transports.size() &&
        channel_->can_fail_silently()) {
      channel_->AnswerBy(context_.now + Doubled(context_.config.path_timeout, failures_));
    }
    Schedule(std::min(channel_->handshake_deadline(), give_up_time_));
    return;
  }
  BackOff();
}

// With a choice of paths, the last one gets a single try of its own. The rest is a search.
void Connection::Redial() {
  if (!pathfinder_) return TryTransports();
  redial_time_ = kNever;
  if (!DialOn(pathfinder_->current())) pathfinder_->SearchFrom(context_.now);
}

// Starts a new round of dialling: at once the first time, and then ever later.
void Connection::BackOff() {
  next_transport_ = 0;
  redial_time_ = context_.now;
  if (failures_ != 0) redial_time_ += Jittered(jitter_, Doubled(kFirstBackoff, failures_ - 1));
  if (failures_ <= kMaxBackoffDoublings) ++failures_;
  Schedule(std::min(redial_time_, give_up_time_));
}

// The old link is closed before anything is read from the new one.
void Connection::Adopt(std::unique_ptr<Channel> channel, uint64_t generation) {
  if (linked()) give_up_time_ = After(context_.now, context_.config.peer_timeout);
  Channel::Discard(std::exchange(channel_, std::move(channel)));
  identity_.generation = generation;
  failing_back_ = false;
}

void Connection::OnHandshake(const Hello& theirs) {
  if (sender_.flow_count() > theirs.max_flows) {
    End(NEAP_INCOMPATIBLE, absl::StrCat("messages are queued for ", sender_.flow_count(),
                                        " of its ports, but it takes ", theirs.max_flows,
                                        "; raise limits.flows_per_peer there"));
    return;
  }
  if (dialler_) {
    identity_.incarnation = theirs.incarnation;
    identity_.acceptor_id = theirs.acceptor_id;
    if (!pathfinder_ && !LearnPaths(theirs)) return;
  }
  name_ = theirs.name;
  sender_.set_max_flows(std::min(max_flows_, theirs.max_flows));
  StartLink();
}

void Connection::StartLink() {
  identity_.key = channel_->key();
  if (pathfinder_) {
    pathfinder_->SearchFrom(context_.now + context_.config.path_timeout);
    Schedule(context_.now);
  }
  sender_.OnNewLink();
  if (one_sided_) one_sided_->OnNewLink();
  receiver_.RestateAll();
  signals_ = phase_ == Phase::kLeaving ? kGoodbye : 0;
  Signal(kSynced);
  Schedule(std::min(channel_->handshake_deadline(), give_up_time_));
}

void Connection::OnSynced() {
  if (announced_ && path_ != channel_->path()) ReportMove();
  path_ = channel_->path();
  address_ = channel_->address();
  trouble_ = std::string();
  if (std::exchange(announced_, true)) {
    ++reconnects_;
    context_.stats.reconnects.Add();
  } else {
    context_.batch.Add({.type = NEAP_EVENT_PEER_UP, .peer = peer_});
    NoteProgress();
  }
  RequestFlush();
  Schedule(pathfinder_ ? context_.now : After(context_.now, context_.config.idle_probe));
}

void Connection::DropLink(const std::string& cause) {
  if (!channel_) return;
  if (phase_ == Phase::kLeaving) {
    End(NEAP_CLOSED, "this node closed the connection");
    return;
  }
  const bool was_up = channel_->synced();
  NoteTrouble(channel_->kind(), cause);
  failing_back_ = false;
  if (was_up) {
    context_.log.Info(absl::StrCat("link with ", address_.ToString(), " lost (", trouble_, ")"));
    give_up_time_ = After(context_.now, context_.config.peer_timeout);
    if (context_.now > channel_->handshake_deadline()) NoteProgress();  // It has lasted.
  }
  Channel::Discard(std::move(channel_));
  Schedule(give_up_time_);
  if (closing()) RequestReport();
  if (!dialler_) return;
  if (pathfinder_) {
    BackOff();
    const Time search_time = was_up ? redial_time_ + context_.config.path_timeout / 2
                                    : std::exchange(redial_time_, kNever);
    pathfinder_->SearchFrom(std::min(pathfinder_->search_time(), search_time));
  } else if (was_up || next_transport_ == context_.transports.size()) {
    BackOff();
  } else {
    Schedule(redial_time_ = context_.now);
  }
}

// Short if an answer is owed, and else long.
Duration Connection::ProbeDelay() const {
  const Config& config = context_.config;
  const Duration delay = busy() ? config.link_timeout / 4 : config.idle_probe;
  if (!watches_path()) return delay;
  return std::min(delay, busy() ? config.path_timeout / 2 : pathfinder_->idle_probe());
}

// Silence counts only from a probe on.
Time Connection::WatchLink() {
  const Config& config = context_.config;
  const Duration patience = config.link_timeout / 4;
  if (probe_time_ == kNever) {
    if (pathfinder_) pathfinder_->SearchFrom(kNever);
    const Time due = After(heard_time_, ProbeDelay());
    if (context_.now < due) return due;
    probe_time_ = context_.now;
    Signal(kProbe);
    if (watches_path()) pathfinder_->SearchFrom(probe_time_ + config.path_timeout / 2);
  }
  const Time limit = After(probe_time_, config.link_timeout - patience);
  // Looking again before the limit notices an answer, after which the next probe is due.
  if (context_.now < limit) return std::min(limit, context_.now + patience);
  DropLink("it has gone silent");
  give_up_time_ = After(context_.now, config.peer_timeout - config.link_timeout);
  return give_up_time_;
}

Time Connection::AwaitLink() {
  if (context_.now >= give_up_time_) {
    End(NEAP_TIMED_OUT,
        absl::StrCat(
            announced_ ? "no link within timeouts.peer" : "no link within timeouts.connect", " (",
            trouble_.empty() ? "no answer" : trouble_,
            "); check that the peer runs, and can be reached at that address"));
    return kNever;
  }
  if (channel_ && context_.now >= channel_->handshake_deadline()) DropLink("no answer");
  if (!channel_ && dialler_ && !ended() && context_.now >= redial_time_) Redial();
  if (channel_) return std::min(give_up_time_, channel_->handshake_deadline());
  return dialler_ ? std::min(give_up_time_, redial_time_) : give_up_time_;
}

void Connection::OnReload(bool new_keys) {
  if (ended()) return;
  sender_.RetryWaiters();
  Schedule(context_.now);
  if (!new_keys) return;
  if (pathfinder_) pathfinder_->DropTrials();
  while (Channel* trial = held_trials_.front()) trial->Drop({});
  if (!linked() || !context_.keys.Accepts(identity_.key)) DropLink("the keys have changed");
}

void Connection::OnTimer() {
  SetTimer(kNever);
  if (context_.now >= close_time_) {
    GiveUpAll(NEAP_DEADLINE, /*final_acks=*/false);
    if (phase_ == Phase::kFlushing && channel_ && channel_->open()) Leave();
    Flush();  // The goodbye, if the link happens to take it.
    End(NEAP_CLOSED, "this node closed the connection");
    return;
  }
  Schedule(close_time_);
  Schedule(sender_.Expire());
  Schedule(receiver_.Expire());
  if (one_sided_) Schedule(one_sided_->transfers.Expire());
  Schedule(linked() ? WatchLink() : AwaitLink());
  Schedule(WatchPaths());
}

}  // namespace neap::core
