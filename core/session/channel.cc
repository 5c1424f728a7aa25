#include "core/session/channel.h"

#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"

namespace neap::core {

Channel::Channel(Shared& shared, std::unique_ptr<Link> link, const Address& address,
                 Handshake::Role role, bool sealable, ChannelOwner& owner)
    : shared_(shared),
      link_(std::move(link)),
      owner_(&owner),
      path_{link_->kind()},
      sealable_(sealable),
      address_(address),
      deadline_(After(env().now, env().config.link_timeout)),
      handshake_(role) {
  const LinkLimits limits = link_->limits();
  can_fail_silently_ = limits.can_fail_silently;
  protection_ = limits.local ? Protection::kLocal : Protection::kClear;
  terms_ = {.checksums = limits.checksums, .header_checksums = limits.checksums};
  max_frame_size_ = limits.frame_size;
  max_fragment_size_ = limits.fragment_size;
  link_->set_handler(this);
}

Channel::~Channel() {
  if (loss_ != &shared_.bare_loss) delete loss_;
  env().memory.budget().Refund(env().memory.link_account(), handshake_.heap_bytes());
}

ChannelPtr Channel::Create(Shared& shared, std::unique_ptr<Link> link, const Address& address,
                           Handshake::Role role, ChannelOwner& owner) {
  shared.link_activity = true;
  Memory& memory = shared.env.memory;
  Link& raw = *link;  // New() leaves its arguments alone if it fails.
  // It is in place from the start, so that no frame behind the handshake can get past it.
  const bool sealable = shared.env.config.encryption != Encryption::kOff && !raw.limits().local;
  std::unique_ptr<Link> outer =
      sealable ? memory.New<SealedLink>(shared.seals, std::move(link)) : std::move(link);
  ChannelPtr channel(
      outer
          ? memory.New<Channel>(shared, std::move(outer), address, role, sealable, owner).release()
          : nullptr);
  if (!channel) {
    shared.env.stats.links_dropped_for_memory.Add();
    raw.Close();
  }
  return channel;
}

absl::StatusOr<ChannelPtr> Channel::Dial(Shared& shared, const Route& route, uint64_t dialler_id,
                                         ChannelOwner& owner) {
  absl::StatusOr<std::unique_ptr<Link>> link =
      shared.transports.Dial(*route.transport, route.address, dialler_id);
  if (!link.ok()) return link.status();
  ChannelPtr channel =
      Create(shared, *std::move(link), route.address, Handshake::Role::kDialler, owner);
  if (!channel) return Fail(NEAP_NO_MEMORY, "no memory for a link");
  channel->path_ = route.id;
  return channel;
}

ChannelPtr Channel::Accept(Shared& shared, std::unique_ptr<Link> link, const Address& from,
                           ChannelOwner& owner) {
  return Create(shared, std::move(link), from, Handshake::Role::kListener, owner);
}

void Channel::Stop() {
  shared_.link_activity = true;
  if (state_ == State::kClosed) return;
  if (open()) env().stats.links(protection_).Subtract();
  state_ = State::kClosed;
  shared_.tls_turns.Remove(*this);
  link_->Close();
}

void Channel::Close(LinkFault fault, std::string_view cause) {
  if (state_ == State::kClosed) return;
  shared_.bare_loss.time = env().now;
  loss_ = &shared_.bare_loss;
  TryHeap([&] {
    std::string text(cause);
    if (fault == LinkFault::kNoMemory) text = "no memory for " + text + "; raise memory.budget";
    loss_ = new LinkLoss{std::move(text), env().now};
  });
  Stop();
  shared_.teardown.AddClosed(*this);
  if (fault == LinkFault::kViolation) {
    env().stats.protocol_errors.Add();
    TryHeap([&] {
      env().log.Warn(absl::StrCat("closing the ", transport_name(), " link with ",
                                  address_.ToString(), ": ", loss_->cause));
    });
  } else if (fault == LinkFault::kNoMemory) {
    env().stats.links_dropped_for_memory.Add();
  }
}

void Channel::Enter(State state, Duration limit) {
  if (state_ == State::kClosed) return;
  state_ = state;
  deadline_ = After(env().now, limit);
}

Hello Channel::MakeHello() const {
  const Config& config = env().config;
  const bool local = protection_ == Protection::kLocal;
  const Encryption encryption = sealable_ || local ? config.encryption : Encryption::kOff;
  return {
      .cluster = config.cluster,
      .name = config.name,
      .incarnation = shared_.incarnation,
      .frame_size = max_frame_size_,
      .fragment_size = max_fragment_size_,
      .max_flows = config.max_flows,
      .checksums = config.checksums,
      .first_allowance = config.offers_credit ? static_cast<uint32_t>(env().first_allowance()) : 0,
      .peer_timeout_ms =
          static_cast<uint32_t>(std::min<int64_t>(config.peer_timeout / kMillisecond, UINT32_MAX)),
      .encryption = encryption,
      .local = local && encryption != Encryption::kOff};
}

// Keeps the charge equal to what the handshake holds, even if the step is cut short. If that has
// happened, or it has outgrown the room, the link is closed, the result is false, and the charge
// goes with the channel.
template <typename Step>
bool Channel::StepHandshake(Step&& step) {
  Budget& budget = env().memory.budget();
  Account& account = env().memory.link_account();
  const size_t before = handshake_.heap_bytes();
  const bool whole = TryHeap(step);
  const size_t after = handshake_.heap_bytes();
  const bool fits = after <= before + budget.Room(account);
  budget.Refund(account, before);
  budget.Charge(account, after);
  if (!whole) Close(LinkFault::kNone, kOutOfHeap);
  if (!fits) Close(LinkFault::kNoMemory, "the handshake");
  shared_.tls_turns.Update(*this);
  return whole && fits;
}

void Channel::SendHello(const Hello& ours, const Handshake::Purpose& purpose) {
  std::optional<LinkKeys> link_keys;
  const Handshake::Self self{shared_.keys, shared_.random, ours, purpose, link_keys};
  Handshake::Message message;
  if (!StepHandshake(
          [&] { message = dialled() ? handshake_.Greet(self) : handshake_.Answer(self); }))
    return;
  // The link stays until the dialler has read a refusal and closes it, or the deadline passes.
  if (ours.refusal != Refusal::kNone && handshaking()) state_ = State::kRefused;
  Send(message);
  StartSealing(link_keys);
}

Channel::Greeting Channel::ContinueHandshake(const FrameHeader& header, Segments payload,
                                             const Hello& ours, const Handshake::Purpose& purpose) {
  Handshake::Message message{HandshakeFrame::From(header), std::string(header.length, '\0')};
  const Segment to{message.payload.data(), header.length};
  CopySegments({&to, 1}, 0, payload, 0, header.length);

  std::optional<LinkKeys> link_keys;
  const Handshake::Self self{shared_.keys, shared_.random, ours, purpose, link_keys};
  Handshake::Result result;
  const auto step = [&] {
    result =
        header.type == kTurn.type ? handshake_.TakeTurn(self) : handshake_.Receive(message, self);
  };
  if (!StepHandshake(step)) return {};
  StartSealing(link_keys);
  if (auto* theirs = std::get_if<Hello>(&result)) return std::move(*theirs);
  if (auto* distrust = std::get_if<Handshake::Distrust>(&result)) return std::move(*distrust);
  if (const auto* violation = std::get_if<Handshake::Violation>(&result)) {
    OnViolation(violation->cause);
  } else if (const auto* reply = std::get_if<Handshake::Message>(&result)) {
    Send(*reply);
  } else {
    SendFlight();
  }
  return {};
}

void Channel::Send(const Handshake::Message& message) {
  unanswered_since_ = env().now;
  if (!WriteOne(message.frame.ToHeader(), {message.payload.data(), message.payload.size()}))
    Close(LinkFault::kNone, "the link takes no handshake");
}

void Channel::SendFlight() {
  while (const std::optional<Handshake::Message> next = handshake_.NextOfFlight()) {
    unanswered_since_ = env().now;
    if (!WriteOne(next->frame.ToHeader(), {next->payload.data(), next->payload.size()})) return;
    handshake_.OnSent(*next);
  }
}

void Channel::StartSealing(const std::optional<LinkKeys>& keys) {
  if (!keys || protection_ == Protection::kLocal || state_ == State::kClosed) return;
  NEAP_ASSERT(sealable_);
  static_cast<SealedLink&>(*link_).Start(*keys);
  protection_ = Protection::kEncrypted;
  terms_.checksums = terms_.header_checksums = false;
  max_fragment_size_ = std::min<uint32_t>(max_fragment_size_, kMaxFrameSize);
}

void Channel::Agree(const Hello& theirs) {
  if (!dialled()) path_.address = theirs.address_number;
  terms_.frame_size = std::min(max_frame_size_, theirs.frame_size);
  terms_.fragment_size = std::min(max_fragment_size_, theirs.fragment_size);
  if (protection_ == Protection::kEncrypted && link_->limits().sizes_are_tight) {
    terms_.frame_size -= kSealGrowth;
    terms_.fragment_size -= kSealGrowth;
  }
  terms_.checksums = terms_.header_checksums && (env().config.checksums || theirs.checksums);
  terms_.credit = env().config.offers_credit && theirs.first_allowance != 0;
  terms_.takes_blocks = terms_.credit && link_->limits().lends_blocks;
}

// The limit is long, because the dialler paces its probes by its own profile, which may be slower.
void Channel::BeginTrial() { Enter(State::kTrial, env().config.peer_timeout); }

void Channel::SendOnTrial(FrameType type) {
  unsent_ = WriteOne({.type = type}) ? FrameType{} : type;
}

void Channel::Open(Multiplexer& traffic) {
  traffic_ = &traffic;
  if (state_ == State::kTrial) unanswered_since_ = env().now;
  Enter(State::kSyncing, env().config.link_timeout);
  if (!open()) return;
  env().stats.links(protection_).Add();
  if (protection_ != Protection::kEncrypted) env().stats.unencrypted_links.Add();
}

size_t Channel::Write(std::span<const OutFrame> frames) {
  // Any of them may have left before a link throws, so all count as taken. None is lost, since the
  // next link goes by what the peer has.
  size_t taken = frames.size();
  if (!TryHeap([&] { taken = link_->Write(frames); })) Close(LinkFault::kNone, kOutOfHeap);
  size_t bytes = 0;
  for (const OutFrame& frame : frames.first(taken)) bytes += frame.size;
  env().stats.transports[path_.kind].sent_bytes.Add(bytes);
  blocked_ = taken < frames.size();
  return taken;
}

bool Channel::WriteOne(const FrameHeader& header, Segment payload) {
  if (blocked_ || state_ == State::kClosed) return false;
  FrameBuilder& builder = shared_.builder;
  builder.Reset(terms_, {});
  builder.Open();
  CopyShort(builder.Stage(payload.size), payload.data, payload.size);
  builder.Finish(header);
  return Write(builder.frames()) == 1;
}

Channel::Flushed Channel::Flush() {
  Flushed result;
  if (blocked_) return result;
  FrameBuilder& builder = shared_.builder;
  builder.Reset(terms_, link_->room());
  const bool complete = traffic_->Build(builder, synced());
  const size_t taken = builder.empty() ? 0 : Write(builder.frames());
  for (size_t index = 0; index < taken; ++index) {
    const Receipt& receipt = builder.receipts()[index];
    if (receipt.flow != nullptr) NoteLane(receipt.flow->id.lane());
    in_doubt_ |= builder.frames()[index].size != kFrameHeaderSize;
    traffic_->OnTaken(receipt, builder.frames()[index]);
  }
  result.traffic = taken != 0 && !Multiplexer::IsSignal(builder.receipts()[taken - 1].type);
  shared_.link_activity |= result.traffic || blocked_;
  result.bytes = taken != 0 ? builder.size() : 0;
  result.continued = !complete && !blocked_;
  if (result.continued) traffic_->peer().RequestFlush();
  return result;
}

void Channel::NoteLane(Lane lane) {
  if (lane != Lane::kUrgent || short_queues_) return;
  short_queues_ = true;
  link_->KeepQueuesShort();
}

void Channel::OnWritable() {
  blocked_ = false;
  if (handshaking()) Guard([&] { SendFlight(); });
  if (state_ == State::kTrial && unsent_ != FrameType{}) SendOnTrial(unsent_);
  if (open()) traffic_->peer().RequestFlush();
}

bool Channel::HeaderIsIntact(const FrameHeader& header) const {
  return !terms_.header_checksums || header.header_crc == HeaderCrc(header);
}

const char* Channel::FindFaultBeforeOpen(const FrameHeader& header) const {
  if (state_ != State::kTrial) {
    const bool good = handshaking() && HandshakeFrame::Matches(header) && HeaderIsIntact(header);
    return good ? nullptr : "it does not start with a Neap handshake; is that the right address?";
  }
  if (!HeaderIsIntact(header)) return "a frame's header fails its checksum";
  const bool expected =
      dialled() ? header.type == FrameType::kProbeReply
                : header.type == FrameType::kProbe || header.type == FrameType::kPromote;
  return expected && header.length == 0 ? nullptr : "a trial link carries more than probes";
}

// The usual frame, in which FindFault() would find none.
bool Channel::IsPlainData(const FrameHeader& header) const {
  return Likely(header.type == FrameType::kPacked) && Likely(synced()) &&
         Likely(header.flow().lane() <= kLastLane) && Likely(header.length <= max_frame_size_) &&
         Likely(PackedFrame::From(header).count <= kMaxPackedCount) &&
         Likely(HeaderIsIntact(header));
}

const char* Channel::FindFault(const FrameHeader& header) const {
  if (!open()) return FindFaultBeforeOpen(header);
  if (!HeaderIsIntact(header)) return "a frame's header fails its checksum";
  if (header.flow().lane() > kLastLane) return "a frame is in no known lane";
  size_t limit = 0;
  switch (header.type) {
    case FrameType::kPacked:
      if (PackedFrame::From(header).count > kMaxPackedCount)
        return "a frame holds too many messages";
      [[fallthrough]];
    case FrameType::kBegin:
      limit = max_frame_size_;
      break;
    case FrameType::kHandOver:
      if (!terms_.credit || !link_->limits().lends_blocks) return "a frame is of no known type";
      if (header.length < sizeof(HandOverFrame::Name)) return "a frame names no block";
      limit = max_frame_size_;
      break;
    case FrameType::kFragment:
      if (header.length == 0) return "a fragment is empty";
      limit = max_fragment_size_;
      break;
    case FrameType::kAsk:
    case FrameType::kAnswer:
      limit = kMaxTransferPayload;
      break;
    case FrameType::kSkip:
    case FrameType::kFinish:
      break;
    case FrameType::kWant:
    case FrameType::kRetire:
    case FrameType::kRetired:
      if (!terms_.credit) return "a frame is of no known type";
      break;
    case FrameType::kStatus:
    case FrameType::kSynced:
    case FrameType::kProbe:
    case FrameType::kProbeReply:
    case FrameType::kGoodbye:
      return header.length == 0 ? nullptr : "a control frame has a payload";
    default:
      return "a frame is of no known type";
  }
  if (!synced()) return "it sends data before it has restated its flows";
  return header.length <= limit ? nullptr : "a frame is longer than agreed";
}

[[gnu::hot]] bool Channel::OnHeader(const std::byte* bytes, FrameHeader& header) {
  std::memcpy(&header, bytes, sizeof header);
  asm("" : "+m"(header));  // In shared memory only the copy may be trusted.
  if (IsPlainData(header)) [[likely]] {
    shared_.link_activity = true;
    unanswered_since_ = env().now;
  } else if (!TakeOtherHeader(header)) {
    return false;
  }
  env().stats.transports[path_.kind].received_bytes.Add(kFrameHeaderSize + header.length);
  liveness_.OnHeard(env().now);
  last_turn_ = shared_.intake.round();
  shared_.intake.OnRead(header.length);
  return true;
}

bool Channel::TakeOtherHeader(const FrameHeader& header) {
  if (const char* fault = FindFault(header)) {
    OnViolation(fault);
    return false;
  }
  shared_.link_activity |= !Multiplexer::IsSignal(header.type);
  // Any other frame gets an answer once it is whole.
  if (synced() && !IsOfTransfer(header)) unanswered_since_ = env().now;
  return true;
}

void Channel::OnPart(const FrameHeader& header, size_t size) {
  liveness_.OnHeard(env().now);
  last_turn_ = shared_.intake.round();
  if (!synced()) return;
  if (!IsOfTransfer(header)) traffic_->receiver().OnPart(header.flow(), size);
  ShowLife();
}

// On a slow path the sender's probe is stuck behind its data. So it is answered unasked.
void Channel::ShowLife() {
  const Config& config = env().config;
  if (env().now - unanswered_since_ < std::min(config.path_timeout, config.link_timeout) / 4)
    return;
  unanswered_since_ = env().now;
  traffic_->Raise(Multiplexer::Signal::kProbeReply);
}

// Returns false, with the link closed, if the payload fails its checksum.
bool Channel::Verify(const FrameHeader& header, Segments segments, size_t offset) {
  if (!terms_.checksums || header.length == 0) return true;
  Crc crc;
  ForEachPiece(segments, offset, header.length,
               [&](const std::byte* data, size_t size) { crc.Add(data, size); });
  if (crc.value() == header.payload_crc) return true;
  OnViolation("a frame's payload fails its checksum");
  return false;
}

[[gnu::hot]] void Channel::OnPayload(const FrameHeader& header, Segments payload) {
  Guard([&]() __attribute__((always_inline)) {
    if (header.type != FrameType::kPacked) return TakePayload(header, payload);
    if (terms_.checksums && !Verify(header, payload, 0)) return;
    NoteLane(header.flow().lane());
    traffic_->OnPacked(header, payload);
  });
}

void Channel::OnHandOver(const FrameHeader& header, Segments payload, BlockPtr block) {
  if (!Verify(header, payload, 0)) return;
  NoteLane(header.flow().lane());
  Guard([&] { traffic_->OnHandOver(header, payload, std::move(block)); });
}

void Channel::TakePayload(const FrameHeader& header, Segments payload) {
  if (header.type == FrameType::kFragment) {
    Body* body = Target(header);
    if (body == nullptr) return TakeDropped(header);
    CopySegments(body->segments(), OffsetOf(header), payload, 0, header.length);
    return TakePlaced(header);
  }
  if (!Verify(header, payload, 0)) return;
  if (header.type == FrameType::kBegin || header.type == FrameType::kSkip) {
    NoteLane(header.flow().lane());
    traffic_->OnFlowFrame(header, payload);
  } else {
    OnOtherFrame(header, payload);
  }
}

// FindFault() has made sure that the frame fits the state.
void Channel::OnOtherFrame(const FrameHeader& header, Segments payload) {
  switch (header.type) {
    case FrameType::kStatus:
      return traffic_->sender().OnStatus(StatusFrame::From(header), /*restating=*/!synced());
    case FrameType::kWant:
    case FrameType::kRetire:
      return traffic_->OnFlowFrame(header, payload);
    case FrameType::kRetired:
      return traffic_->sender().OnRetired(header.flow());
    case FrameType::kAsk:
    case FrameType::kAnswer:
    case FrameType::kFinish:
      if (OneSided* one_sided = traffic_->MakeOneSided(shared_.one_sided))
        return one_sided->OnFrame(header, payload);
      return TakeDropped(header);
    case FrameType::kProbe:
      if (open()) return traffic_->Raise(Multiplexer::Signal::kProbeReply);
      BeginTrial();  // This renews the deadline.
      return SendOnTrial(FrameType::kProbeReply);
    case FrameType::kProbeReply:
      if (!open()) break;
      // Frames keep their order, so what was written before the probe has arrived.
      if (std::exchange(in_doubt_, false)) traffic_->peer().NoteDelivery();
      // The timer that waits for this reply is put off in this pass, and so needs none of its own.
      traffic_->peer().Schedule(env().now);
      break;
    case FrameType::kSynced:
      if (synced()) return;
      state_ = State::kSynced;
      break;
    default:
      break;
  }
  owner_->OnLinkFrame(*this, header, payload);
}

void Channel::TakePlaced(const FrameHeader& header) {
  // The message may have been given up since its bytes began to come.
  Body* body = Target(header);
  if (body == nullptr) return TakeDropped(header);
  if (!Verify(header, body->segments(), OffsetOf(header))) return;
  if (IsOfTransfer(header)) {
    ShowLife();
  } else {
    NoteLane(header.flow().lane());
  }
  traffic_->OnPlaced(header);
}

void Channel::TakeDropped(const FrameHeader& header) {
  if (!open()) return Close(LinkFault::kNoMemory, "the handshake");
  if (IsOfTransfer(header)) {
    ShowLife();
  } else {
    NoteLane(header.flow().lane());
  }
  traffic_->OnDropped(header);
}

void Channel::OnMoved(uint64_t transfer, Moved result) {
  shared_.link_activity = true;
  if (result != Moved::kUnable) liveness_.OnHeard(env().now);
  Guard([&] { traffic_->one_sided()->transfers.OnMoved(transfer, result); });
}

}  // namespace neap::core
