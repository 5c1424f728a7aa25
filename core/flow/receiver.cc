#include "core/flow/receiver.h"

#include "absl/strings/str_format.h"

namespace neap::core {
namespace {

using Owed = ReceiveFlow::Owed;

// From this size on, a write for the ack alone costs little beside the message.
constexpr size_t kLargeMessage = 32 * kKiB;

// Whether `number` is one of the `count` from `first` on. Safe where numbers wrap.
bool Covers(uint64_t first, uint64_t count, uint64_t number) { return number - first < count; }

// Whether that message is the one that the flow waits for, with nothing unfinished before it.
bool IsNext(const ReceiveFlow& flow, uint64_t sequence) {
  return sequence == flow.expected && flow.rejected == 0 && flow.partial == nullptr &&
         !flow.refused && !flow.claimed;
}

void Refuse(ReceiveFlow& flow, Port& port, size_t header_size, size_t payload_size) {
  port.grants.Refuse(flow, Weight(header_size + payload_size),
                     BodyStore::Cost(header_size, payload_size));
}

}  // namespace

ReceiveFlow* Receiver::FindOrMakeFlow(FlowId id) {
  ReceiveFlow* flow = flows_.Find(id);
  if (flow == nullptr) [[unlikely]] {
    if (flows_.size() >= peer_.max_flows()) {
      peer_.OnViolation(
          absl::StrFormat("it uses more than the agreed %d flows", peer_.max_flows()));
      return nullptr;
    }
    flow = flows_.Add(env().memory.New<ReceiveFlow>(
        *this, id, env().config.first_sequence, peer_.has_credit() ? env().first_allowance() : 0));
    if (flow == nullptr) peer_.CloseLinkForMemory("a new flow");
  } else if (flow->retired) [[unlikely]] {
    peer_.OnViolation("it uses a flow before its retirement is confirmed");
    return nullptr;
  }
  return flow;
}

size_t Receiver::CountContenders(uint16_t port) {
  if (flows_.size() == 1) return 1;
  const ReceiveFlow* urgent = flows_.Find({port, Lane::kUrgent});
  const ReceiveFlow* bulk = flows_.Find({port, Lane::kBulk});
  return urgent != nullptr && bulk != nullptr && urgent->counted.contends && bulk->counted.contends
             ? 2
             : 1;
}

Holding* Receiver::MakeHolding(Port& port) {
  if (Holding* holding = FindHolding(port.number)) return holding;
  return holdings_.Add(
      decltype(holdings_)::Owner(env().memory.New<Holding>(*this, port).release()));
}

Verdict Receiver::Judge(const Port* port, size_t payload_size) const {
  if (port == nullptr) return Verdict::kNoSuchPort;
  if (!port->Admits(peer_.key())) return Verdict::kNotAllowed;
  if (port->draining || peer_.closing()) return Verdict::kDraining;
  return payload_size > port->max_message_size ? Verdict::kTooLarge : Verdict::kNone;
}

// Returns whether credit covers it. A sender without credit may cross its allowance by a little.
bool Receiver::Spend(ReceiveFlow& flow, uint64_t first, size_t weight) {
  // What such a sender sent before it heard that it must go back is dropped, and costs it no turns.
  if (first != flow.expected && !peer_.has_credit() &&
      static_cast<int64_t>(first - flow.expected) > flow.rejected) [[unlikely]]
    return false;
  const bool had_some = flow.credit.left() != 0;
  return flow.credit.Spend(weight) ||
         (had_some && !peer_.has_credit() && flow.credit.overdrawn() <= kMinAllowance);
}

bool Receiver::MayReportInPlace(const Port& port) {
  if (!port.clear() || port.copies || shared_.intake.copying()) return false;
  const Holding* holding = port.queue.has_paused_peers() ? FindHolding(port.number) : nullptr;
  return holding == nullptr || !holding->paused();
}

size_t Receiver::RoomFor(const Arrival& arrival) const {
  return Likely(arrival.covered) ? env().memory.budget().Room(*arrival.port->account)
                                 : arrival.port->grants.RoomWithoutCredit(arrival.flow);
}

// Decides on the start of a message. If it is admitted, its port has room for its cost.
bool Receiver::Admit(const Arrival& arrival, uint64_t sequence, const RecordHeader& record) {
  auto [flow, port, covered] = arrival;
  // A repeat, or sent before the sender heard that it must go back.
  if (sequence != flow.expected + flow.rejected || flow.refused) return false;

  const Verdict verdict = Judge(port, record.payload_size);
  if (flow.rejected != 0) {
    // Later messages with the same verdict join the run, so that one round trip settles them all.
    if (verdict == flow.verdict && flow.rejected < UINT32_MAX) Reject(flow, verdict);
    return false;
  }
  DropPartial(flow);  // A new link may send whole what the old one sent in fragments.
  covered |= flow.claimed;
  if (flow.claimed) flow.grants->Redeem(flow);
  if (verdict != Verdict::kNone) {
    Reject(flow, verdict);
    return false;
  }
  const size_t cost = BodyStore::Cost(record.header_size, record.payload_size);
  const Holding* holding = port->peer_limit != 0 ? FindHolding(port->number) : nullptr;
  // A peer that holds nothing may send a message of any size.
  const bool over_limit =
      holding != nullptr && holding->held() != 0 && holding->held() + cost > port->peer_limit;
  if (over_limit || cost > RoomFor({flow, port, covered})) {
    Refuse(flow, *port, record.header_size, record.payload_size);
    return false;
  }
  return true;
}

void Receiver::Reject(ReceiveFlow& flow, Verdict verdict) {
  Stats& stats = env().stats;
  if (verdict == Verdict::kNoSuchPort) stats.rejected_no_such_port.Add();
  if (verdict == Verdict::kTooLarge) stats.rejected_too_large.Add();
  if (verdict == Verdict::kDraining) stats.rejected_draining.Add();
  if (verdict == Verdict::kNotAllowed) stats.rejected_not_allowed.Add();
  flow.credit.Forgive();  // It takes no room, so it must not cost the flow its turns.
  flow.verdict = verdict;
  ++flow.rejected;
  flow.resend = true;
  Owe(flow, Owed::kStatus);
}

void Receiver::RefuseInShortage(ReceiveFlow& flow, Port& port, size_t header_size,
                                size_t payload_size) {
  env().NoteShortage();
  Refuse(flow, port, header_size, payload_size);
}

void Receiver::Advance(ReceiveFlow& flow, uint32_t count) {
  flow.expected += count;
  env().stats.messages_received.Add(count);
  peer_.NoteProgress();
}

// The application may take its last message and then block elsewhere, while the sender waits for
// its buffer. So an ack that is awaited does not wait for the next poll.
void Receiver::AckLargeMessage(const ReceiveFlow& flow) {
  if (flow.owed >= Owed::kAck) peer_.RequestPromptFlush();
}

[[gnu::hot]] void Receiver::OnPacked(ReceiveFlow& flow, const PackedFrame& frame,
                                     Segments payload) {
  if (frame.count != 1 || payload.size() != 1 || !TryTakeLone(flow, frame, payload.front()))
    TakePacked(flow, frame, payload);
}

// A frame of one small message that is plainly admitted. False, with nothing done, for any other.
bool Receiver::TryTakeLone(ReceiveFlow& flow, const PackedFrame& frame, Segment bytes) {
  Port* port = shared_.ports.Find(flow.id.port());
  if (!IsNext(flow, frame.first) || frame.weight() > flow.credit.left() ||
      frame.length - sizeof(RecordHeader) >= kLargeMessage) {
    return false;
  }
  const RecordHeader record = RecordReader::HeaderAt(bytes.data);
  if (record.header_size > NEAP_MAX_HEADER ||
      sizeof record + record.header_size + record.payload_size != frame.length ||
      Judge(port, record.payload_size) != Verdict::kNone || !MayReportInPlace(*port) ||
      port->MustAlign(record.payload_size)) {
    return false;
  }
  const size_t cost = BodyStore::Cost(record.header_size, record.payload_size);
  if (cost > env().memory.budget().Room(*port->account)) return false;

  Batch& batch = shared_.batch;
  const std::byte* header = static_cast<const std::byte*>(bytes.data) + sizeof record;
  batch.draft() = {.type = NEAP_EVENT_MESSAGE,
                   .peer = peer_.handle(),
                   .port = port->number,
                   .remote_port = record.source_port,
                   .header_size = record.header_size,
                   .header = header,
                   .payload = batch.next_segment(),
                   .segment_count = record.payload_size != 0 ? 1U : 0U,
                   .payload_size = record.payload_size,
                   .internal = Ports::InPlaceMark(*port)};
  batch.AddSegment(header + record.header_size, record.payload_size);
  batch.Commit();
  shared_.ports.ChargeBatch(*port, cost);
  flow.credit.Spend(frame.weight());
  if (!flow.stopped) flow.backlog = frame.backlog;
  Advance(flow, 1);
  port->grants.OnStarted(flow, frame.weight(), 1, frame.length);
  return true;
}

void Receiver::TakePacked(ReceiveFlow& flow, const PackedFrame& frame, Segments payload) {
  NEAP_ASSERT(payload.size() <= Batch::kMaxFramePieces);
  Port* port = shared_.ports.Find(flow.id.port());
  const Arrival arrival{flow, port, Spend(flow, frame.first, frame.weight())};
  RecordReader reader(payload, frame.length);
  uint32_t done = 0;
  if (IsNext(flow, frame.first) && Judge(port, 0) == Verdict::kNone && MayReportInPlace(*port))
      [[likely]] {
    done = ReportInPlace(arrival, reader, frame.count);
    Advance(flow, done);
  } else {
    shared_.intake.OnRead(frame.count * Weight(0));
  }
  if (!flow.stopped) flow.backlog = frame.backlog;
  while (done < frame.count && TakeSlowly(arrival, frame.first + done, reader)) ++done;
  if (done != frame.count || !reader.done()) {
    peer_.OnViolation("the messages in a frame do not add up to its length");
  } else if (port != nullptr) {
    port->grants.OnStarted(flow, frame.weight(), frame.count, frame.length);
  }
}

// The common case, with all that can be decided once per frame taken out of the loop. Stops before
// the first message that is not plainly admitted.
uint32_t Receiver::ReportInPlace(const Arrival& arrival, RecordReader& reader, uint32_t count) {
  Batch& batch = shared_.batch;
  Port& port = *arrival.port;
  const size_t room = RoomFor(arrival);
  const neap_event common{.type = NEAP_EVENT_MESSAGE,
                          .peer = peer_.handle(),
                          .port = port.number,
                          .internal = Ports::InPlaceMark(port)};
  RecordReader local = reader;  // So that it can live in registers.
  size_t total = 0;
  size_t cost = 0;
  size_t costed_size = SIZE_MAX;  // Runs of equal sizes are the rule.
  uint32_t done = 0;
  for (; done < count; ++done) {
    RecordReader ahead = local;
    RecordHeader record;
    if (!ahead.ReadHeader(record)) break;
    if (const size_t size = size_t{record.header_size} << 32 | record.payload_size;
        size != costed_size) {
      if (record.payload_size > port.max_message_size || port.MustAlign(record.payload_size)) break;
      if (record.payload_size >= kLargeMessage) AckLargeMessage(arrival.flow);
      cost = BodyStore::Cost(record.header_size, record.payload_size);
      costed_size = size;
    }
    if (total + cost > room) break;
    total += cost;
    neap_event& event = batch.draft() = common;
    ahead.ReadBytes(record, batch, event);
    batch.Commit();
    local = ahead;
  }
  reader = local;
  shared_.ports.ChargeBatch(port, total);
  return done;
}

// False if the record is malformed.
bool Receiver::TakeSlowly(const Arrival& arrival, uint64_t sequence, RecordReader& reader) {
  ReceiveFlow& flow = arrival.flow;
  Port* port = arrival.port;
  Batch& batch = shared_.batch;
  RecordHeader record;
  if (!reader.ReadHeader(record)) return false;
  const Batch::Mark mark = batch.mark();
  neap_event& event =
      batch.draft() = {.type = NEAP_EVENT_MESSAGE, .peer = peer_.handle(), .port = flow.id.port()};
  reader.ReadBytes(record, batch, event);

  if (Admit(arrival, sequence, record)) {
    if (record.payload_size >= kLargeMessage) AckLargeMessage(flow);
    if (MayReportInPlace(*port) && !port->MustAlign(record.payload_size)) {
      event.internal = Ports::InPlaceMark(*port);
      shared_.ports.ChargeBatch(*port, BodyStore::Cost(record.header_size, record.payload_size));
      batch.Commit();
      Advance(flow, 1);
      return true;
    }
    if (port->number == NEAP_PING_PORT) {
      shared_.port_zero.OnMessage(peer_, event, flow.id.lane());
      Advance(flow, 1);
    } else if (Body* body = shared_.ports.Copy(*port, *this, event)) {
      shared_.ports.Deliver(*port, *this, flow.id.lane(), body);
      Advance(flow, 1);
    } else {
      RefuseInShortage(flow, *port, record.header_size, record.payload_size);
    }
  }
  batch.Restore(mark);
  return true;
}

void Receiver::OnBegin(ReceiveFlow& flow, const BeginFrame& frame, Segments header) {
  if (frame.header_size > NEAP_MAX_HEADER || frame.payload_size <= Entry::kMaxInline) {
    peer_.OnViolation("a fragmented message has too long a header or too short a payload");
    return;
  }
  Port* port = shared_.ports.Find(flow.id.port());
  const Arrival arrival{flow, port, Spend(flow, frame.sequence, frame.weight())};
  if (!flow.stopped) flow.backlog = frame.backlog;
  const RecordHeader record{frame.source_port, static_cast<uint16_t>(frame.header_size),
                            frame.payload_size};
  const bool repeat = flow.partial != nullptr && frame.sequence == flow.expected;
  if (!repeat && Admit(arrival, frame.sequence, record)) {
    flow.partial = shared_.ports.NewBody(*port, *this, record);
    if (flow.partial == nullptr)
      return RefuseInShortage(flow, *port, record.header_size, record.payload_size);
    const Segment to{flow.partial->header(), record.header_size};
    CopySegments({&to, 1}, 0, header, 0, record.header_size);
    port->grants.OnPartialBegun(flow);
  }
  if (port != nullptr) port->grants.OnStarted(flow, frame.weight(), 1, 0);
}

// A message that is refused comes again as a copy, so this need not make one.
void Receiver::OnHandOver(ReceiveFlow& flow, const HandOverFrame& frame, Segments header,
                          BlockPtr block) {
  if (frame.header_size > NEAP_MAX_HEADER || frame.payload_size <= kPageSize)
    return peer_.OnViolation("a message in a block has too long a header or too short a payload");
  Port* port = shared_.ports.Find(flow.id.port());
  const Arrival arrival{flow, port, Spend(flow, frame.sequence, frame.weight())};
  if (!flow.stopped) flow.backlog = frame.backlog;
  const RecordHeader record{frame.source_port, static_cast<uint16_t>(frame.header_size),
                            frame.payload_size};
  if (Admit(arrival, frame.sequence, record)) {
    // That is no shortage, which would hold up every other peer too.
    if (!block || !port->takes_blocks)
      return Refuse(flow, *port, record.header_size, record.payload_size);
    Body* body = shared_.ports.NewBody(*port, *this, record, std::move(block));
    if (body == nullptr)
      return RefuseInShortage(flow, *port, record.header_size, record.payload_size);
    const Segment to{body->header(), record.header_size};
    CopySegments({&to, 1}, 0, header, sizeof(HandOverFrame::Name), record.header_size);
    if (record.payload_size >= kLargeMessage) AckLargeMessage(flow);
    shared_.ports.Deliver(*port, *this, flow.id.lane(), body);
    Advance(flow, 1);
  }
  if (port != nullptr) port->grants.OnStarted(flow, frame.weight(), 1, frame.payload_size);
}

Body* Receiver::StartFragment(const FragmentFrame& fragment) {
  ReceiveFlow* flow = flows_.Find(fragment.flow);
  if (flow == nullptr || flow->partial == nullptr || fragment.sequence != flow->expected ||
      fragment.offset > flow->received ||
      fragment.length > flow->partial->size() - fragment.offset) {
    return nullptr;
  }
  flow->received = fragment.offset;
  const neap_event& message = flow->partial->event;
  if (env().memory.bodies().Grow(*flow->partial, size_t{fragment.offset} + fragment.length))
    return flow->partial;
  const RecordHeader record{0, static_cast<uint16_t>(message.header_size), message.payload_size};
  DropPartial(*flow);
  RefuseInShortage(*flow, *shared_.ports.Find(flow->id.port()), record.header_size,
                   record.payload_size);
  return nullptr;
}

void Receiver::OnPlaced(ReceiveFlow& flow, const FragmentFrame& fragment) {
  flow.received += fragment.length;
  flow.grants->OnPartialGrown(flow, fragment.length);
  peer_.NoteProgress();
  if (flow.received != flow.partial->size()) return;

  if (flow.received >= kLargeMessage) AckLargeMessage(flow);
  // The port is still bound, since unbinding it drops the messages that are coming.
  Port& port = *shared_.ports.Find(flow.id.port());
  shared_.ports.Deliver(port, *this, flow.id.lane(), port.grants.TakePartial(flow));
  Advance(flow, 1);
}

void Receiver::OnPart(FlowId id, size_t size) {
  ReceiveFlow* flow = flows_.Find(id);
  if (flow != nullptr && flow->grants != nullptr) flow->grants->OnPart(*flow, size);
}

void Receiver::OnSkip(ReceiveFlow& flow, const SkipFrame& frame) {
  if (!Covers(frame.first, frame.count, flow.expected)) return;
  const uint64_t passed = frame.first + frame.count - flow.expected;
  flow.expected += passed;
  flow.rejected -= static_cast<uint32_t>(std::min<uint64_t>(passed, flow.rejected));
  DropPartial(flow);
  if (flow.grants != nullptr) flow.grants->OnSkip(flow);
}

void Receiver::OnWant(ReceiveFlow& flow, const WantFrame& frame) {
  if (frame.header_size > NEAP_MAX_HEADER)
    return peer_.OnViolation("it announces a message with too long a header");
  flow.asked = true;
  Port* port = shared_.ports.Find(flow.id.port());
  flow.doomed = Judge(port, frame.payload_size) != Verdict::kNone;
  if (!flow.doomed) {
    flow.backlog = static_cast<uint32_t>(std::max<size_t>(frame.backlog, frame.weight()));
    flow.tentative = frame.tentative;
    return port->grants.OnWant(flow, frame.weight(),
                               BodyStore::Cost(frame.header_size, frame.payload_size));
  }
  // A verdict is about a message that has been sent. So the answer lets it be sent, but with credit
  // that is not counted here, and covers nothing if the message is admitted after all.
  if (flow.grants != nullptr) flow.grants->Release(flow);
  flow.credit.Forgive();
  flow.need = static_cast<uint32_t>(std::min(frame.weight(), kMaxCredit));
  Owe(flow, Owed::kStatus);
}

void Receiver::OnRetire(ReceiveFlow& flow) {
  if (flow.grants != nullptr) flow.grants->Release(flow);
  flow.retired = true;
  Owe(flow, Owed::kStatus);
}

void Receiver::Retire(ReceiveFlow& flow) { flows_.Erase(flow); }

void Receiver::OnLost(ReceiveFlow& flow, uint64_t first, uint32_t count, size_t weight) {
  flow.credit.Spend(weight);
  if (!Covers(first, count, flow.expected) || flow.rejected != 0 || flow.refused) return;
  DropPartial(flow);
  if (Port* port = shared_.ports.Find(flow.id.port())) {
    RefuseInShortage(flow, *port, 0, std::min(Entry::kMaxInline, port->max_message_size));
  } else {
    Reject(flow, Verdict::kNoSuchPort);
  }
}

void Receiver::DropPartial(ReceiveFlow& flow) {
  if (flow.partial != nullptr) env().memory.bodies().Unref(flow.grants->TakePartial(flow));
}

void Receiver::Stop() {
  // Their senders then come back for their verdicts.
  flows_.ForEach([&](ReceiveFlow& flow) {
    if (flow.grants != nullptr) flow.grants->Release(flow);
  });
}

void Receiver::UnpauseAll() {
  // Each step may destroy a holding, so this goes round by their ids.
  FlowId id;
  for (size_t count = holdings_.size(); count != 0 && holdings_.size() != 0; --count) {
    id = holdings_.After(id)->id;
    shared_.ports.SetPaused(*shared_.ports.Find(id.port()), *this, false);
  }
}

void Receiver::RestateAll() {
  flows_.ForEach([&](ReceiveFlow& flow) { Owe(flow, Owed::kStatus); });
}

void Receiver::OnNewLink() {
  // The sender retires a flow again unless it has heard.
  for (ReceiveFlow& flow : owed_) {
    if (flow.retired) flows_.Erase(flow);
  }
  flows_.ForEach([](ReceiveFlow& flow) { flow.credit.OnNewLink(); });
  RestateAll();
}

void Receiver::AddStatus(ReceiveFlow& flow, FrameBuilder& builder) {
  builder.Open().acked = &flow;
  if (flow.retired) return builder.Finish(RetiredFrame(flow.id));
  const bool credit = builder.terms().credit;
  const size_t allowance = flow.limited ? std::max<size_t>(flow.credit.left(), 1) : 0;
  const uint32_t limit = flow.credit.limit() + (flow.doomed ? flow.need + kMinAllowance : 0);
  const Port* port =
      builder.terms().takes_blocks ? flow.receiver.shared_.ports.Find(flow.id.port()) : nullptr;
  const StatusFrame status{.flow = flow.id,
                           .expected = flow.expected,
                           .received = flow.received,
                           .rejected = flow.rejected,
                           .verdict = flow.rejected != 0 ? flow.verdict : Verdict::kNone,
                           .limit = credit ? limit : static_cast<uint32_t>(allowance),
                           .leased = credit && (flow.leased || flow.doomed),
                           .answers = flow.asked,
                           .takes_blocks = port != nullptr && port->takes_blocks,
                           .paused = flow.stopped && !flow.refused,
                           .refused = flow.refused,
                           .resend = flow.resend,
                           .begun = flow.partial != nullptr};
  builder.Finish(status.ToHeader());
}

bool Receiver::BuildStatuses(FrameBuilder& builder) {
  for (ReceiveFlow& flow : owed_) {
    if (flow.owed != Owed::kStatus) continue;
    if (!builder.HasRoom()) return false;
    AddStatus(flow, builder);
  }
  return true;
}

bool Receiver::BuildAcks(OwedAcks& acks, FrameBuilder& builder, bool lazy_too) {
  while (ReceiveFlow* flow = acks.Next()) {
    if (flow->owed == Owed::kLazyAck && !lazy_too) continue;
    if (!builder.HasRoom()) return false;
    AddStatus(*flow, builder);
  }
  return true;
}

}  // namespace neap::core
