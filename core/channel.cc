// A channel's life, and the frames that arrive on it.
#include "core/channel.h"

#include "absl/strings/str_cat.h"
#include "core/connection.h"

namespace neap::core {
namespace {

// Once memory for links runs this low, only a few strangers may hold any.
constexpr size_t kLowLinkRoom = 512 * kKiB;
constexpr size_t kFewStrangers = 32;

}  // namespace

Channel::Channel(Context& context, std::unique_ptr<Link> link, const Address& address,
                 Connection* connection)
    : context_(context),
      link_(std::move(link)),
      connection_(connection),
      address_(address),
      kind_(link_->kind()),
      limits_(link_->limits()),
      terms_{.checksums = limits_.checksums, .header_checksums = limits_.checksums},
      handshake_deadline_(After(context.now, context.config.link_timeout)) {
  link_->set_handler(this);
}

std::unique_ptr<Channel> Channel::Create(Context& context, std::unique_ptr<Link> link,
                                         const Address& address, Connection* connection) {
  context.active = true;
  Link& raw = *link;  // New() leaves its arguments alone if it fails.
  auto channel = context.memory.New<Channel>(context, std::move(link), address, connection);
  if (!channel) {
    context.stats.links_dropped_for_memory.Add();
    raw.Close();
  }
  return channel;
}

absl::StatusOr<std::unique_ptr<Channel>> Channel::Dial(Context& context, const Route& route,
                                                       Connection& connection, bool trial) {
  absl::StatusOr<std::unique_ptr<Link>> link = route.transport->Dial(route.address);
  if (!link.ok()) return link.status();
  std::unique_ptr<Channel> channel = Create(context, *std::move(link), route.address, &connection);
  if (!channel) return Fail(NEAP_NO_MEMORY, "no memory for a link");
  channel->trial_ = trial;
  channel->address_number_ = route.id.address;
  return channel;
}

bool Channel::Accept(Context& context, std::unique_ptr<Link> link, const Address& from) {
  const bool low = context.memory.budget().Room(context.memory.link_account()) < kLowLinkRoom;
  if (context.stranger_count >=
      std::min(context.config.max_strangers, low ? kFewStrangers : SIZE_MAX)) {
    if (!context.strangers.front()->refused()) context.stats.handshakes_displaced.Add();
    context.strangers.front()->Drop({});
  }
  std::unique_ptr<Channel> channel = Create(context, std::move(link), from, nullptr);
  if (!channel) return false;
  ++context.stranger_count;
  context.strangers.PushBack(channel.release()->hook);
  return true;
}

void Channel::Discard(std::unique_ptr<Channel> channel) {
  if (!channel) return;
  channel->state_ = State::kClosed;
  channel->connection_ = nullptr;
  channel->link_->Close();
  Context& context = channel->context_;
  context.active = true;
  context.closed_channels.PushBack(channel.release()->hook);
}

void Channel::Drop(const std::string& cause) {
  if (connection_ != nullptr) {
    trial_ ? connection_->OnTrialLost(*this, cause) : connection_->DropLink(cause);
  } else if (state_ != State::kClosed) {
    hook.Unlink();
    --context_.stranger_count;
    Discard(std::unique_ptr<Channel>(this));
  }
}

void Channel::OnViolation(const std::string& cause) {
  context_.stats.protocol_errors.Add();
  context_.log.Warn(absl::StrCat("closing the ", context_.NameOf(kind_), " link with ",
                                 address_.ToString(), ": ", cause));
  Drop(cause);
}

size_t Channel::Write(std::span<const OutFrame> frames) {
  const size_t taken = link_->Write(frames);
  size_t bytes = 0;
  for (const OutFrame& frame : frames.first(taken)) bytes += frame.size;
  context_.stats.transports[kind_].sent_bytes.Add(bytes);
  blocked_ = taken < frames.size();
  return taken;
}

void Channel::OnWritable() {
  blocked_ = false;
  if (state_ == State::kOnTrial && unsent_ != FrameType{}) SendOnTrial(unsent_);
  if (connection_ != nullptr) connection_->RequestFlush();
}

const char* Channel::FindFault(const FrameHeader& header) const {
  if (!open()) {
    if (state_ == State::kOnTrial) return FindTrialFault(header);
    const bool hello = state_ == State::kAwaitingHello &&
                       (header.type == FrameType::kHello || header.type == FrameType::kChallenge ||
                        header.type == FrameType::kProof) &&
                       header.sequence == kMagic && header.length <= kMaxHelloSize &&
                       (!limits_.checksums || header.header_crc == HeaderCrc(header));
    return hello ? nullptr : "it does not start with a Neap handshake; is that the right address?";
  }
  if (limits_.checksums && header.header_crc != HeaderCrc(header)) {
    return "a frame's header fails its checksum";
  }
  if (header.flow().lane() > kLastLane) return "a frame is in no known lane";
  size_t limit = 0;
  switch (header.type) {
    case FrameType::kPacked:
      if (header.count > kMaxPackedCount) return "a frame holds too many messages";
      [[fallthrough]];
    case FrameType::kBegin:
      limit = limits_.frame_size;
      break;
    case FrameType::kFragment:
      if (header.length == 0) return "a fragment is empty";
      limit = limits_.fragment_size;
      break;
    case FrameType::kAsk:
    case FrameType::kAnswer:
      limit = kMaxTransferPayload;
      break;
    case FrameType::kSkip:
    case FrameType::kFinish:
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

bool Channel::OnHeader(const std::byte* bytes, FrameHeader& header) {
  std::memcpy(&header, bytes, sizeof header);
  asm("" : "+m"(header));  // In shared memory only the copy may be trusted.
  if (const char* fault = FindFault(header)) [[unlikely]] {
    OnViolation(fault);
    return false;
  }
  context_.stats.transports[kind_].received_bytes.Add(kFrameHeaderSize + header.length);
  context_.active = true;
  if (open()) connection_->OnHeard();
  return true;
}

bool Channel::Verify(const FrameHeader& header, Segments segments, size_t offset) {
  if (!terms_.checksums || header.length == 0) return true;
  Crc crc;
  ForEachPiece(segments, offset, header.length,
               [&](const std::byte* data, size_t size) { crc.Add(data, size); });
  if (crc.value() == header.payload_crc) return true;
  OnViolation("a frame's payload fails its checksum");
  return false;
}

// What every data frame does, whatever becomes of its payload. Null if that closed the link.
ReceiveFlow* Channel::StartData(const FrameHeader& header) {
  if ((header.flags & kHasAck) != 0) connection_->sender().OnAck(header.acked_flow(), header.ack);
  if (!open()) return nullptr;
  if (header.flow().lane() == Lane::kUrgent) Expedite();
  Receiver& receiver = connection_->receiver();
  ReceiveFlow* flow = receiver.FlowFor(header);
  if (flow == nullptr) return nullptr;
  receiver.Owe(*flow, (header.flags & kAckWanted) != 0 ? ReceiveFlow::Owed::kAck
                                                       : ReceiveFlow::Owed::kLazyAck);
  return flow;
}

Body* Channel::Target(const FrameHeader& header) {
  if (!synced()) return nullptr;
  if (!OneSided::Owns(header)) return connection_->receiver().Target(header);
  return connection_->one_sided() != nullptr ? connection_->one_sided()->Target(header) : nullptr;
}

void Channel::OnPayload(const FrameHeader& header, Segments payload) {
  if (header.type == FrameType::kFragment) {
    Body* body = Target(header);
    if (body == nullptr) {
      OnDropped(header);
      return;
    }
    CopySegments(body->segments(), header.size, payload, 0, header.length);
    OnPlaced(header);
    return;
  }
  if (!Verify(header, payload, 0)) return;
  if (state_ == State::kOnTrial) {
    OnTrialFrame(header);
  } else if (!open()) {
    OnHandshakeFrame(header, payload);
  } else if (OneSided::Owns(header)) {
    OneSided* one_sided = connection_->MakeOneSided();
    one_sided != nullptr ? one_sided->OnFrame(header, payload) : OnDropped(header);
  } else if (header.type >= FrameType::kStatus) {
    OnControl(header);
  } else if (ReceiveFlow* flow = StartData(header)) {
    Receiver& receiver = connection_->receiver();
    if (header.type == FrameType::kPacked) {
      receiver.OnPacked(*flow, header, payload);
    } else if (header.type == FrameType::kBegin) {
      receiver.OnBegin(*flow, header, payload);
    } else {
      receiver.OnSkip(*flow, header);
    }
  }
}

void Channel::OnPlaced(const FrameHeader& header) {
  Body* body = Target(header);
  if (body != nullptr && !Verify(header, body->segments(), header.size)) return;
  if (OneSided::Owns(header)) {
    if (body == nullptr) return;
    connection_->NoteProgress();
    connection_->one_sided()->OnPlaced(header);
    return;
  }
  ReceiveFlow* flow = StartData(header);
  if (flow != nullptr && body != nullptr) connection_->receiver().OnPlaced(*flow, header);
}

void Channel::DropHandshakeForMemory() {
  context_.stats.links_dropped_for_memory.Add();
  Drop("no memory for the handshake; raise memory.budget");
}

void Channel::OnDropped(const FrameHeader& header) {
  if (!open()) {
    DropHandshakeForMemory();
    return;
  }
  if (OneSided::Owns(header)) {
    if (header.type != FrameType::kFragment) connection_->DropLinkForMemory("a transfer");
    return;
  }
  ReceiveFlow* flow = StartData(header);
  if (flow != nullptr && header.type != FrameType::kFragment) {
    connection_->receiver().OnLost(*flow, header);
  }
}

void Channel::OnMoved(uint64_t transfer, Moved result) {
  context_.active = true;
  if (result != Moved::kUnable) connection_->OnHeard();
  connection_->one_sided()->transfers.OnMoved(transfer, result);
}

void Channel::OnControl(const FrameHeader& header) {
  switch (header.type) {
    case FrameType::kStatus:
      connection_->sender().OnStatus(header, /*restating=*/!synced());
      break;
    case FrameType::kSynced:
      if (std::exchange(state_, State::kSynced) == State::kOpen) connection_->OnSynced();
      break;
    case FrameType::kProbe:
      connection_->OnProbe();
      break;
    case FrameType::kGoodbye:
      connection_->OnGoodbye();
      break;
    default:  // A reply to a probe has done its job by being heard.
      break;
  }
}

}  // namespace neap::core
