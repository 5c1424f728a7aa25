#include "core/session/connection.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/try_heap.h"

namespace neap::core {
namespace {

// What a connection holds outside of the pools: entries in tables, its timer and its texts.
constexpr size_t kHeapCost = 512;
constexpr const char* kClosedHere = "this node closed the connection";

void CopyText(const std::string& text, std::span<char> out) {
  out[text.copy(out.data(), out.size() - 1)] = '\0';
}

}  // namespace

Connection::Connection(Shared& shared, neap_peer handle, const Address& address)
    : PeerState(shared.scheduler, handle, shared.env.config.max_flows),
      shared_(shared),
      traffic_(shared.senders, shared.receivers, *this),
      address_(address) {}

Connection::~Connection() {
  if (!ended()) env().stats.peers.Subtract();
  set_phase(Phase::kEnded);
  ReleaseLinks();
  if (old_peer_) shared_.receivers.ports.CountOldPeers(-1);
  env().memory.budget().Refund(env().memory.link_account(), kHeapCost);
  env().memory.budget().CountConnections(-1);
}

std::unique_ptr<Connection> Connection::Create(Shared& shared, neap_peer handle,
                                               const Address& address) {
  Memory& memory = shared.env.memory;
  if (!memory.budget().TryCharge(memory.link_account(), kHeapCost)) return nullptr;
  auto connection = memory.New<Connection>(shared, handle, address);
  if (connection) {
    shared.env.stats.peers.Add();
    memory.budget().CountConnections(1);
  } else {
    memory.budget().Refund(memory.link_account(), kHeapCost);
  }
  return connection;
}

std::unique_ptr<Connection> Connection::Dial(Shared& shared, neap_peer handle,
                                             const Address& address,
                                             std::unique_ptr<Candidates> candidates,
                                             const Wishes& wishes) {
  std::unique_ptr<Connection> connection = Create(shared, handle, address);
  if (!connection) return nullptr;
  connection->identity_.dialler_id = RandomId(shared.channels.random);
  Client& client = *connection;
  connection->dialler_ = shared.env.memory.New<Dialler>(
      shared.channels, *connection, connection->identity_, client, address, std::move(candidates));
  if (!connection->dialler_) return nullptr;
  if (!wishes.empty()) shared.channels.wishes[connection->identity_.dialler_id] = wishes;
  connection->give_up_time_ = After(shared.env.now, shared.env.config.connect_timeout);
  connection->Schedule(std::min(connection->give_up_time_, connection->dialler_->Redial()));
  return connection;
}

std::unique_ptr<Connection> Connection::Accept(Shared& shared, neap_peer handle,
                                               const Channel& first, const Hello& theirs) {
  std::unique_ptr<Connection> connection = Create(shared, handle, first.address());
  if (!connection) return nullptr;
  connection->identity_ = {theirs.incarnation, theirs.dialler_id, RandomId(shared.channels.random)};
  // Not timeouts.connect: once the dialler has its answer, it takes the connection for made.
  connection->give_up_time_ = After(shared.env.now, shared.env.config.peer_timeout);
  return connection;
}

std::string Connection::Label() const {
  return dialler_ && dialler_->candidates() != nullptr ? dialler_->candidates()->text()
                                                       : address_.ToString();
}

void Connection::GetInfo(neap_peer_info& info) const {
  info.linked = linked() ? 1 : 0;
  info.encrypted = channel_ && channel_->protection() == Protection::kEncrypted ? 1 : 0;
  info.reconnects = links_up_ == 0 ? 0 : links_up_ - 1;
  CopyText(Label(), info.address);
  CopyText(shared_.channels.transports.NameOf(path_.kind), info.transport);
  CopyText(name_, info.name);
  CopyText(key() != nullptr ? key()->name : "", info.key);
}

void Connection::Attach(ChannelPtr channel, const Hello& theirs) {
  Sender& sender = traffic_.sender();
  if (links_up_ == 0) address_ = channel->address();
  if (links_up_ == 0 && sender.flow_count() > theirs.max_flows) {
    return End(NEAP_INCOMPATIBLE, absl::StrCat("messages are queued for ", sender.flow_count(),
                                               " of its ports, but it takes ", theirs.max_flows,
                                               "; raise limits.flows_per_peer there"));
  }
  if (!dialled()) identity_.generation = theirs.generation;
  name_ = theirs.name;
  if (links_up_ == 0) set_has_credit(channel->has_credit());
  if (!has_credit() && !std::exchange(old_peer_, true)) shared_.receivers.ports.CountOldPeers(1);
  sender.Agree(std::min(max_flows(), theirs.max_flows),
               has_credit() ? std::min<size_t>(theirs.first_allowance, kMaxCredit) : 0);
  StartLink(std::move(channel), LinkState::kSyncing);
}

void Connection::HoldTrial(ChannelPtr trial) {
  const TransportSet& transports = shared_.channels.transports;
  const size_t paths = std::popcount(transports.listening()) * (1 + transports.advertised().size());
  trial->set_owner(*this);
  Schedule(trial->deadline());
  trial->BeginTrial();
  if (!held_trials_) held_trials_ = std::make_unique<HeldTrials>();
  held_trials_->Add(std::move(trial), paths);
}

void Connection::TakeOver(ChannelPtr trial, const PromoteFrame& promotion) {
  if (promotion.generation <= identity_.generation) return;  // A later link has come first.
  identity_.generation = promotion.generation;
  StartLink(std::move(trial), promotion.failback ? LinkState::kFailingBack : LinkState::kSyncing);
}

// The old link is closed before anything is read from the new one.
void Connection::StartLink(ChannelPtr channel, LinkState state) {
  if (!MayUse(*channel)) return;  // It was on trial from before the first that was encrypted.
  if (channel->has_credit() != has_credit())
    return End(NEAP_INCOMPATIBLE, "its links disagree on whether it has credit");
  if (link_state_ == LinkState::kUp) {
    if (CarriesNoData()) return;
    const LinkLoss* loss = channel_->loss();
    if (loss != nullptr) LogLoss(*loss);
    give_up_time_ = After(loss != nullptr ? loss->time : env().now, env().config.peer_timeout);
  }
  channel_ = std::move(channel);
  link_state_ = state;
  channel_->set_owner(*this);
  channel_->Open(traffic_);
  if (channel_->protection() == Protection::kEncrypted) was_encrypted_ = true;
  TakeKey(channel_->handshake().key());
  if (dialler_) dialler_->OnLinkStarted();
  traffic_.OnNewLink();
  Schedule(std::min(channel_->deadline(), give_up_time_));
}

void Connection::TakeKey(const Key* next) {
  const Key* last = key();
  set_key(next);
  if (last == nullptr || next == nullptr || last->name == next->name) return;
  TryHeap([&] {
    env().log.Warn(absl::StrCat("the connection with ", address_.ToString(), " had the role \"",
                                last->name, "\", and goes on as \"", next->name,
                                "\"; if that is not meant, give both ends a key of the first, and "
                                "connect anew"));
  });
}

void Connection::OnLinkFrame(Channel& channel, const FrameHeader& header, Segments /*payload*/) {
  if (header.type == FrameType::kSynced) return OnSynced();
  if (header.type == FrameType::kProbeReply) return OnProbeReply();
  if (header.type == FrameType::kGoodbye) return End(NEAP_PEER_CLOSED, "it said goodbye");
  TakeOver(held_trials_->Take(channel), PromoteFrame::From(header));
}

// The frame that says so has left room in the batch for an event.
void Connection::OnSynced() {
  if (links_up_ == 0) {
    shared_.batch.Add({.type = NEAP_EVENT_PEER_UP, .peer = handle()});
    NoteProgress();
  } else {
    if (path_ != channel_->path()) ReportMove();
    env().stats.reconnects.Add();
  }
  link_state_ = LinkState::kUp;
  ++links_up_;
  path_ = channel_->path();
  address_ = channel_->address();
  trouble_.reset();
  ForgetRoundTrip();
  OnRoundTrip(channel_->SinceHello());
  traffic_.sender().OnLinkUp();
  ConfirmAcks();
  RequestFlush();
  Schedule(After(env().now, IdleProbeDelay()));
  if (dialler_) dialler_->OnLinkUp();
}

void Connection::ReportMove() {
  const bool back = link_state_ == LinkState::kFailingBack;
  const std::string text =
      absl::StrCat(back ? "failed back" : "failed over", " from ",
                   shared_.channels.transports.NameOf(path_.kind), " ", address_.ToString(), " to ",
                   channel_->transport_name(), " ", channel_->address().ToString());
  const std::string line =
      absl::StrCat("connection ", name_.empty() ? "" : "with " + name_ + " ", text);
  if (back) {
    env().stats.failbacks.Add();
    env().log.Info(line);
  } else {
    env().stats.failovers.Add();
    env().log.Warn(line);
  }
  std::byte* details = shared_.batch.AddScratch(text.size() + 1);
  std::memcpy(details, text.c_str(), text.size() + 1);
  shared_.batch.Add({.type = NEAP_EVENT_PEER_MOVED,
                     .peer = handle(),
                     .header_size = static_cast<uint32_t>(text.size()),
                     .header = details});
}

void Connection::CloseLink(LinkFault fault, std::string_view cause) {
  if (channel_) {
    channel_->Close(fault, cause);
  } else if (dialler_) {
    dialler_->CloseAttempt(fault, cause);
  }
}

void Connection::OnLost(Channel& channel, const LinkLoss& loss) {
  if (&channel == channel_.get()) {
    LoseLink(loss);
  } else {
    held_trials_->Take(channel);
  }
}

void Connection::LoseLink(const LinkLoss& loss) {
  if (phase() == Phase::kLeaving) return End(NEAP_CLOSED, kClosedHere);
  const bool was_up = link_state_ == LinkState::kUp;
  NoteTrouble(channel_->transport_name(), loss.cause);
  if (was_up) {
    LogLoss(loss);
    give_up_time_ = After(loss.time, env().config.peer_timeout);
    // A link that outlived the time allowed for setting it up was no failure of the dialling.
    if (loss.time > channel_->deadline()) NoteProgress();
    if (CarriesNoData()) return;
  }
  channel_.reset();
  link_state_ = LinkState::kDown;
  Schedule(give_up_time_);
  if (closing()) RequestReport();
  if (dialler_) dialler_->OnLinkLost(was_up, loss.time);
}

// Judges the link that is being lost. A handshake is not progress, so this ends the connection if
// links come up and no data gets through any of them. It then returns true.
bool Connection::CarriesNoData() {
  constexpr int kBarrenLinks = 3;
  const bool delivered = TakeDelivery();
  if (delivered || barren_links_ == 0) barren_since_ = env().now;
  if (delivered || !traffic_.busy()) {
    barren_links_ = 0;
  } else if (channel_->in_doubt() && barren_links_ < kBarrenLinks) {
    ++barren_links_;
  }
  if (barren_links_ < kBarrenLinks || !channel_->in_doubt() ||
      env().now - barren_since_ < env().config.peer_timeout) {
    return false;
  }
  End(NEAP_TIMED_OUT,
      "links come up, but no data has got through within timeouts.peer; check the MTU along the "
      "path, and whatever filters it");
  return true;
}

bool Connection::TakeBack(const Body& body) {
  if (channel_) channel_->LetGo(body);
  return !body.shared();
}

Duration Connection::IdleProbeDelay() const {
  return std::min(env().config.idle_probe,
                  dialler_ ? dialler_->IdleProbeDelay(*channel_) : kForever);
}

void Connection::LogLoss(const LinkLoss& loss) const {
  TryHeap([&] {
    env().log.Info(absl::StrCat("link with ", address_.ToString(), " lost (",
                                channel_->transport_name(), ": ", loss.cause, ")"));
  });
}

void Connection::NoteTrouble(const char* transport, std::string_view cause) {
  if (ended()) return;
  TryHeap([&] {
    trouble_ = std::make_unique<std::string>(absl::StrCat(transport, ": ", std::string(cause)));
  });
}

Channel::Flushed Connection::Flush() {
  if (!has_open_link()) return {};
  const bool was_busy = traffic_.busy();
  Channel::Flushed flushed;
  if (!TryHeap([&] { flushed = channel_->Flush(); })) {
    EndOutOfHeap();
    return {};
  }
  OnFlushed(was_busy, flushed.traffic);
  return flushed;
}

[[gnu::hot]] bool Connection::TryFlushLone() {
  if (!channel_ || !channel_->TryFlushLone()) return false;
  WithdrawFlush();
  OnFlushed(/*was_busy=*/true, /*traffic=*/true);
  return true;
}

void Connection::OnFlushed(bool was_busy, bool traffic) {
  if (traffic_.receiver().owes_nothing()) OnNoAcksOwed();
  if (was_busy) Schedule(env().now + Liveness::BusyProbeDelay(env().config.link_timeout));
  // Whatever arrives is acknowledged or answered, so this sees the traffic of both directions.
  if (dialler_ && (was_busy || traffic)) dialler_->OnTraffic(*channel_);
}

Connection::Reported Connection::Report() {
  bool complete = false;
  if (!TryHeap([&] { complete = traffic_.Report(); })) EndOutOfHeap();
  if (!complete) return Reported::kBatchFull;
  if (phase() == Phase::kFlushing) LeaveIfFlushed();
  if (!ended() || has_queued_messages() || reported_down_) return Reported::kAll;
  if (shared_.batch.full()) return Reported::kBatchFull;
  // The application has no handle for an accepted connection that never came up.
  if (links_up_ != 0 || dialled()) {
    const char* bare = end_cause_ == NEAP_NO_MEMORY ? kOutOfHeap : "no memory for the details";
    const char* details = trouble_ ? trouble_->c_str() : bare;
    shared_.batch.Add({.type = NEAP_EVENT_PEER_DOWN,
                       .cause = end_cause_,
                       .peer = handle(),
                       .header_size = static_cast<uint32_t>(std::strlen(details)),
                       .header = details});
  }
  reported_down_ = true;
  return Reported::kDown;
}

void Connection::OnTimer() {
  if (!TryHeap([&] { RunTimer(); })) EndOutOfHeap();
}

void Connection::RunTimer() {
  ClearTimer();
  if (env().now >= close_time_) {
    traffic_.GiveUpAll(NEAP_DEADLINE, /*certain=*/false);
    if (phase() == Phase::kFlushing && has_open_link()) Leave();
    Flush();  // This sends the goodbye, if the link happens to take it.
    return End(NEAP_CLOSED, kClosedHere);
  }
  Schedule(close_time_);
  if (acks_in_doubt_) RequestReport();
  Schedule(traffic_.Expire());
  Schedule(link_state_ == LinkState::kUp ? WatchLink() : AwaitLink());
  if (!ended()) Schedule(WatchTrials());
}

// Probes a link that is up, and gives it up if it stays silent. Returns when to look again.
Time Connection::WatchLink() {
  const Config& config = env().config;
  const Time now = env().now;
  const Duration busy_delay = Liveness::BusyProbeDelay(config.link_timeout);
  Liveness& liveness = channel_->liveness();
  if (!liveness.probing()) {
    const bool busy = traffic_.busy() || awaited_;
    Duration delay = busy ? busy_delay : IdleProbeDelay();
    if (dialler_) {
      dialler_->OnLinkHeard();
      delay = std::min(delay, dialler_->ProbeDelay(*channel_, busy));
    }
    if (now < liveness.ProbeTime(delay)) return liveness.ProbeTime(delay);
    liveness.OnProbeSent(now);
    traffic_.Raise(Multiplexer::Signal::kProbe);
    if (dialler_) dialler_->OnLinkProbed(*channel_);
  }
  const Time limit = liveness.SilenceLimit(config.link_timeout);
  // It looks again before the limit, since an answer would make the next probe due.
  if (now < limit) return std::min(limit, now + busy_delay);
  LoseLink({"it has gone silent", now});
  give_up_time_ = After(now, config.peer_timeout - config.link_timeout);
  return give_up_time_;
}

// Waits for a link to come up, and ends the connection if none does. Returns when to look again.
Time Connection::AwaitLink() {
  const Time now = env().now;
  if (now >= give_up_time_) {
    End(NEAP_TIMED_OUT,
        absl::StrCat(
            links_up_ != 0 ? "no link within timeouts.peer" : "no link within timeouts.connect",
            " (", trouble_ ? *trouble_ : "no answer",
            "); check that the peer runs, and can be reached at that address"));
    return kNever;
  }
  if (channel_ && now >= channel_->deadline()) LoseLink({"no answer", now});
  if (channel_) return std::min(give_up_time_, channel_->deadline());
  return dialler_ && !ended() ? std::min(give_up_time_, dialler_->Redial()) : give_up_time_;
}

Time Connection::WatchTrials() {
  if (dialler_) return dialler_->TryPaths();
  if (!held_trials_) return kNever;
  const Time next = held_trials_->Expire(env().now);
  if (held_trials_->empty()) held_trials_.reset();
  return next;
}

void Connection::OnReload(const Reloaded& reloaded) {
  if (ended()) return;
  traffic_.sender().RetryWaiters();
  Schedule(env().now);
  if (!reloaded.security) return;
  if (dialler_) dialler_->DropTrials();
  held_trials_.reset();
  const Keyring& keys = shared_.channels.keys;
  if (const Key* renamed = keys.Successor(key())) TakeKey(renamed);
  // A peer's certificate is not kept, so it has to be shown again.
  if (!linked() || !keys.Accepts(key()) ||
      (reloaded.fewer_authorities && key() != nullptr && key()->of_certificate())) {
    CloseLink(LinkFault::kNone, "the keys have changed");
  } else if (reloaded.encryption && env().config.encryption != Encryption::kOff &&
             channel_->protection() == Protection::kClear) {
    CloseLink(LinkFault::kNone, "encryption has been turned on");
  }
}

void Connection::Close(Time deadline) {
  if (ended()) return;
  close_time_ = std::min(close_time_, deadline);
  Schedule(close_time_);
  if (closing()) return;
  set_phase(Phase::kFlushing);
  traffic_.StopTaking();
  traffic_.receiver().RestateAll();
  acks_in_doubt_ = traffic_.receiver().has_flows();
  ConfirmAcks();
  RequestReport();
}

// A link that breaks after the goodbye looks like one that the peer has closed in answer, so the
// goodbye could be lost with the last acks. A probe follows them, and its reply vouches for them.
void Connection::ConfirmAcks() {
  if (acks_in_doubt_ && linked()) traffic_.Raise(Multiplexer::Signal::kProbe);
}

void Connection::OnProbeReply() {
  if (!acks_in_doubt_ || !linked()) return;
  acks_in_doubt_ = false;
  RequestReport();
}

void Connection::LeaveIfFlushed() {
  if (traffic_.busy()) return;
  if (acks_in_doubt_) {
    // A peer whose link was lost long ago is not worth waiting for.
    LimitLeaving(has_open_link() ? env().now : give_up_time_ - env().config.peer_timeout);
    // The goodbye needs some of that time, to reach a peer that is not polling.
    const Time limit = close_time_ - std::min(env().config.link_timeout / 8, 250 * kMillisecond);
    if (env().now < limit) return Schedule(limit);
    acks_in_doubt_ = false;
  }
  if (has_open_link()) {
    Leave();
  } else {
    End(NEAP_CLOSED, kClosedHere);
  }
}

void Connection::LimitLeaving(Time start) {
  close_time_ = std::min(close_time_, start + env().config.link_timeout / 4);
  Schedule(close_time_);
}

// The peer closes the link once it has the goodbye. Closing it first could destroy unread frames.
void Connection::Leave() {
  set_phase(Phase::kLeaving);
  traffic_.receiver().RestateAll();
  traffic_.Raise(Multiplexer::Signal::kGoodbye);
  LimitLeaving(env().now);
}

void Connection::End(neap_status cause, std::string_view details) {
  if (ended()) return;
  set_phase(Phase::kEnded);
  end_cause_ = static_cast<uint8_t>(cause);
  if (dialler_ && dialler_->candidates() != nullptr) address_ = dialler_->address();
  trouble_.reset();
  TryHeap([&] {
    trouble_ = std::make_unique<std::string>(absl::StrCat(Label(), ": ", std::string(details)));
    if (cause != NEAP_CLOSED && cause != NEAP_PEER_CLOSED)
      env().log.Warn("connection ended with " + *trouble_);
  });
  ReleaseLinks();
  ClearTimer();
  env().stats.peers.Subtract();

  traffic_.StopTaking();
  traffic_.receiver().UnpauseAll();
  if (OneSided* one_sided = traffic_.one_sided()) one_sided->exposures.Stop();
  // The statuses before a goodbye are final, so what they do not acknowledge was not delivered.
  const bool certain = cause == NEAP_PEER_CLOSED;
  traffic_.GiveUpAll(certain ? NEAP_DRAINING : NEAP_UNREACHABLE, certain);
  RequestReport();
}

void Connection::ReleaseLinks() {
  channel_.reset();
  link_state_ = LinkState::kDown;
  if (dialler_) dialler_->Stop();
  held_trials_.reset();
}

}  // namespace neap::core
