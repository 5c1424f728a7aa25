// A connection's life, its writes and its reports.
#include "core/connection.h"

#include "absl/strings/str_cat.h"

namespace neap::core {
namespace {

// What a connection holds outside of the pools: entries in tables, its timer and its texts.
constexpr size_t kHeapCost = 512;
// How long an ack that nobody waits for looks out for a ride.
constexpr Duration kLazyAckDelay = kMillisecond;

void CopyText(const std::string& text, std::span<char> out) {
  out[text.copy(out.data(), out.size() - 1)] = '\0';
}

bool IsSignal(FrameType type) { return type >= FrameType::kSynced && type <= FrameType::kGoodbye; }

}  // namespace

Connection::Connection(Context& context, const Address& address, bool dialler)
    : context_(context),
      peer_(context.peers.NextHandle()),
      dialler_(dialler),
      give_up_time_(After(context.now, context.config.connect_timeout)),
      address_(address) {}

Connection::~Connection() {
  phase_ = Phase::kEnded;
  DropAllLinks();
  one_sided_.reset();
  SetTimer(kNever);
  context_.memory.budget().Refund(context_.memory.link_account(), kHeapCost);
}

Connection* Connection::Create(Context& context, const Address& address, bool dialler) {
  Memory& memory = context.memory;
  if (!memory.budget().TryCharge(memory.link_account(), kHeapCost)) return nullptr;
  auto connection = memory.New<Connection>(context, address, dialler);
  if (!connection) {
    memory.budget().Refund(memory.link_account(), kHeapCost);
    return nullptr;
  }
  context.stats.peers.Add();
  return &context.peers.Add(std::move(connection));
}

Connection* Connection::Dial(Context& context, const Address& address) {
  Connection* connection = Create(context, address, /*dialler=*/true);
  if (connection == nullptr) return nullptr;
  connection->identity_.dialler_id = context.RandomId();
  connection->jitter_.seed(connection->identity_.dialler_id);
  connection->TryTransports();
  return connection;
}

Connection* Connection::Accept(Context& context, const Address& address, const Hello& theirs,
                               const Key* key) {
  Connection* connection = Create(context, address, /*dialler=*/false);
  if (connection == nullptr) return nullptr;
  connection->identity_ = {theirs.incarnation, theirs.dialler_id, context.RandomId(), 0, key};
  // The dialler may have its answer, and then takes the connection for made.
  connection->give_up_time_ = After(context.now, context.config.peer_timeout);
  return context.peers.accepted[theirs.dialler_id] = connection;
}

void Connection::GetInfo(neap_peer_info& info) const {
  info.linked = linked() ? 1 : 0;
  info.reconnects = reconnects_;
  CopyText(address_.ToString(), info.address);
  CopyText(path_.kind == TransportKind::kCount ? "" : context_.NameOf(path_.kind), info.transport);
  CopyText(name_, info.name);
  CopyText(identity_.key != nullptr ? identity_.key->name : "", info.key);
}

OneSided* Connection::MakeOneSided() {
  if (!one_sided_) one_sided_ = context_.memory.New<OneSided>(context_, *this);
  return one_sided_.get();
}

void Connection::DropLinkForMemory(const char* purpose) {
  context_.stats.links_dropped_for_memory.Add();
  DropLink(absl::StrCat("no memory for ", purpose, "; raise memory.budget"));
}

void Connection::RequestLazyAck() {
  if (context_.lazy_acks.empty()) context_.lazy_acks_due = context_.now + kLazyAckDelay;
  context_.lazy_acks.PushBack(lazy_hook_);
}

void Connection::OnLazyAckDue() {
  lazy_hook_.Unlink();
  lazy_acks_due_ = true;
  RequestFlush();
}

// False if there is more than the builder takes.
bool Connection::Build(FrameBuilder& builder) {
  // Statuses go first: the signals vouch for them.
  if (!receiver_.BuildStatuses(builder)) return false;
  if (signals_ != 0) [[unlikely]] {
    for (const auto& [signal, type] : kSignalFrames) {
      if ((signals_ & signal) == 0) continue;
      if (!builder.HasRoom()) return false;
      builder.Open();
      builder.Finish({.type = type});
    }
  }
  if (phase_ == Phase::kLeaving) return true;
  auto acks = receiver_.owed();
  if (channel_->synced() &&
      !(one_sided_ ? one_sided_->Build(builder, sender_, acks) : sender_.Build(builder, acks))) {
    return false;
  }
  return receiver_.BuildAcks(acks, builder, lazy_acks_due_ || !builder.empty());
}

void Connection::OnTaken(const Receipt& receipt, const OutFrame& frame) {
  if (receipt.one_sided) {
    one_sided_->OnTaken(frame, sender_);
    return;
  }
  if (receipt.acked != nullptr) Receiver::OnTold(*receipt.acked);
  if (receipt.flow != nullptr) {
    if (receipt.flow->id.lane() == Lane::kUrgent) {
      channel_->Expedite();
    } else if (one_sided_) {
      one_sided_->OnBulkMessageTaken();
    }
    sender_.OnTransmitted(*receipt.flow, receipt.cursor, receipt.type);
    return;
  }
  for (const auto& [signal, type] : kSignalFrames) {
    if (receipt.type == type) signals_ &= ~signal;
  }
}

size_t Connection::Flush() {
  if (!channel_ || !channel_->open()) return 0;
  size_t continued = 0;
  bool traffic = busy();
  if (!channel_->blocked()) {
    FrameBuilder& builder = context_.builder;
    builder.Reset(channel_->terms(), channel_->room());
    const bool complete = Build(builder);
    const size_t taken = builder.empty() ? 0 : channel_->Write(builder.frames());
    for (size_t index = 0; index < taken; ++index) {
      OnTaken(builder.receipts()[index], builder.frames()[index]);
    }
    if (!complete && !channel_->blocked()) {
      RequestFlush();
      for (const OutFrame& frame : builder.frames()) continued += frame.size;
    }
    // Whatever arrives is acknowledged or answered, so this sees both directions.
    if (taken != 0) traffic |= !IsSignal(builder.receipts()[taken - 1].type);
  }
  if (receiver_.owes_nothing()) {
    lazy_hook_.Unlink();
    lazy_acks_due_ = false;
  }
  context_.active = true;
  if (busy()) Schedule(context_.now + context_.config.link_timeout / 4);
  if (traffic && watches_path()) {
    pathfinder_->NoteTraffic();
    Schedule(context_.now + context_.config.path_timeout / 2);
  }
  return continued;
}

bool Connection::Report() {
  if ((one_sided_ && !one_sided_->transfers.Report()) || !sender_.Report()) return false;
  if (phase_ == Phase::kFlushing) LeaveIfFlushed();
  if (!ended() || queued_messages_ != 0 || reported_down_) return true;
  if (context_.batch.full()) return false;
  // The application has no handle for an accepted connection that never came up.
  if (announced_ || dialler_) {
    context_.batch.Add({.type = NEAP_EVENT_PEER_DOWN,
                        .cause = end_cause_,
                        .peer = peer_,
                        .header_size = static_cast<uint32_t>(trouble_.size()),
                        .header = trouble_.c_str()});
  }
  reported_down_ = true;
  context_.finished.push_back(peer_);
  return true;
}

void Connection::Close(Time deadline) {
  if (ended()) return;
  close_time_ = std::min(close_time_, deadline);
  Schedule(close_time_);
  if (closing()) return;
  phase_ = Phase::kFlushing;
  ForgetWaiters();
  receiver_.Stop();
  receiver_.RestateAll();
  RequestReport();
}

void Connection::ForgetWaiters() {
  sender_.ForgetWaiters();
  if (one_sided_) one_sided_->transfers.ForgetWaiters();
}

void Connection::GiveUpAll(neap_status cause, bool final_acks) {
  if (one_sided_) one_sided_->transfers.GiveUpAll(cause);
  sender_.GiveUpAll(cause, final_acks);
}

void Connection::LeaveIfFlushed() {
  if (busy()) return;
  if (channel_ && channel_->open()) {
    Leave();
  } else {
    End(NEAP_CLOSED, "this node closed the connection");
  }
}

// The peer closes the link once it has the goodbye. Closing it first could destroy unread frames.
void Connection::Leave() {
  phase_ = Phase::kLeaving;
  receiver_.RestateAll();
  Signal(kGoodbye);
  close_time_ = std::min(close_time_, context_.now + context_.config.link_timeout / 4);
  Schedule(close_time_);
}

void Connection::End(neap_status cause, const std::string& details, bool final_acks) {
  if (ended()) return;
  phase_ = Phase::kEnded;
  end_cause_ = cause;
  trouble_ = absl::StrCat(address_.ToString(), ": ", details);
  if (cause != NEAP_CLOSED && cause != NEAP_PEER_CLOSED) {
    context_.log.Warn("connection ended with " + trouble_);
  }
  DropAllLinks();
  SetTimer(kNever);
  if (!dialler_) context_.peers.accepted.erase(identity_.dialler_id);
  context_.stats.peers.Set(context_.stats.peers.get() - 1);

  receiver_.Stop();
  if (one_sided_) one_sided_->exposures.Stop();
  ForgetWaiters();
  GiveUpAll(final_acks ? NEAP_DRAINING : NEAP_UNREACHABLE, final_acks);
  RequestReport();
}

}  // namespace neap::core
