// How a connection gets a link, watches it, and gives up.
//
// Each step of giving up is timed from our own last action and not from the last frame. So a node
// that was itself not polled for a while does not blame its peers.
#include "absl/strings/str_cat.h"
#include "core/connection.h"

namespace neap::core {
namespace {

constexpr Nanos kFirstBackoff = 2 * kMillisecond;
constexpr int kMaxDoublings = 8;  // Half a second.

}  // namespace

void Connection::SetTimer(Nanos when) {
  if (timer_ != kNever) context_.timers.erase({timer_, peer_});
  timer_ = ended() ? kNever : when;
  if (timer_ != kNever) context_.timers.emplace(timer_, peer_);
}

void Connection::TryTransports() {
  while (next_transport_ < context_.transports.size()) {
    Transport& transport = *context_.transports[next_transport_++];
    absl::StatusOr<std::unique_ptr<Link>> link = transport.Dial(address_);
    const std::string cause(link.ok() ? "no memory for a link" : link.status().message());
    if (link.ok()) channel_ = Channel::Create(context_, *std::move(link), address_, this);
    if (channel_) {
      ++identity_.generation;
      Schedule(std::min(channel_->handshake_deadline(), give_up_time_));
      return;
    }
    trouble_ = absl::StrCat(NameOf(transport.kind()), ": ", cause);
  }
  BackOff();
}

// Starts a new round of dialling: at once the first time, and then ever later.
void Connection::BackOff() {
  next_transport_ = 0;
  redial_time_ = context_.now;
  if (failures_ != 0) {
    // The jitter keeps the clients of a restarted server from all coming back together.
    const Nanos half = (kFirstBackoff << (failures_ - 1)) / 2;
    redial_time_ += half + static_cast<Nanos>(context_.random() % half);
  }
  if (failures_ <= kMaxDoublings) ++failures_;
  Schedule(std::min(redial_time_, give_up_time_));
}

void Connection::Adopt(std::unique_ptr<Channel> channel, const Address& address,
                       uint64_t generation) {
  if (channel_ && channel_->synced()) {
    give_up_time_ = After(context_.now, context_.config.peer_timeout);
  }
  Channel::Discard(std::exchange(channel_, std::move(channel)));
  address_ = address;
  identity_.generation = generation;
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
    identity_.key = channel_->key();
  }
  name_ = theirs.name;
  sender_.set_max_flows(std::min(context_.config.max_flows, theirs.max_flows));
  sender_.OnNewLink();
  if (one_sided_) one_sided_->OnNewLink();
  receiver_.RestateAll();
  signals_ = phase_ == Phase::kLeaving ? kGoodbye : 0;
  Signal(kSynced);
  Schedule(std::min(channel_->handshake_deadline(), give_up_time_));
}

void Connection::OnSynced() {
  transport_ = channel_->kind();
  trouble_ = std::string();
  if (std::exchange(announced_, true)) {
    ++reconnects_;
    context_.stats.reconnects.Add();
  } else {
    context_.batch.Add({.type = NEAP_EVENT_PEER_UP, .peer = peer_});
    NoteProgress();
  }
  RequestFlush();
  Schedule(After(context_.now, context_.config.idle_probe));
}

void Connection::DropLink(const std::string& cause) {
  if (!channel_) return;
  if (phase_ == Phase::kLeaving) {
    End(NEAP_CLOSED, "this node closed the connection");
    return;
  }
  const bool was_up = channel_->synced();
  trouble_ = absl::StrCat(NameOf(channel_->kind()), ": ", cause);
  if (was_up) {
    context_.log.Info(absl::StrCat("link with ", address_.ToString(), " lost (", trouble_, ")"));
    give_up_time_ = After(context_.now, context_.config.peer_timeout);
    if (context_.now - channel_->handshake_deadline() > 0) NoteProgress();  // It has lasted.
  }
  Channel::Discard(std::move(channel_));
  Schedule(give_up_time_);
  if (closing()) RequestReport();
  if (!dialler_) return;
  if (was_up || next_transport_ == context_.transports.size()) {
    BackOff();
  } else {
    Schedule(redial_time_ = context_.now);
  }
}

// Silence counts only from a probe on. One is sent soon if an answer is owed, and else rarely.
Nanos Connection::WatchLink() {
  const Config& config = context_.config;
  const Nanos patience = config.link_timeout / 4;
  if (probe_time_ == kNever) {
    const Nanos due = After(heard_time_, busy() ? patience : config.idle_probe);
    if (context_.now < due) return due;
    probe_time_ = context_.now;
    Signal(kProbe);
  }
  const Nanos limit = After(probe_time_, config.link_timeout - patience);
  // Looking again before the limit notices an answer, after which the next probe is due.
  if (context_.now < limit) return std::min(limit, context_.now + patience);
  DropLink("it has gone silent");
  give_up_time_ = After(context_.now, config.peer_timeout - config.link_timeout);
  return give_up_time_;
}

Nanos Connection::AwaitLink() {
  if (context_.now >= give_up_time_) {
    End(NEAP_TIMED_OUT,
        absl::StrCat(
            announced_ ? "no link within timeouts.peer" : "no link within timeouts.connect", " (",
            trouble_.empty() ? "no answer" : trouble_,
            "); check that the peer runs, and can be reached at that address"));
    return kNever;
  }
  if (channel_ && context_.now >= channel_->handshake_deadline()) DropLink("no answer");
  if (!channel_ && dialler_ && !ended() && context_.now >= redial_time_) TryTransports();
  if (channel_) return std::min(give_up_time_, channel_->handshake_deadline());
  return dialler_ ? std::min(give_up_time_, redial_time_) : give_up_time_;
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
  Schedule(channel_ && channel_->synced() ? WatchLink() : AwaitLink());
}

}  // namespace neap::core
