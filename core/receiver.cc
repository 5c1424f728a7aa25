#include "core/receiver.h"

#include "absl/strings/str_format.h"
#include "core/connection.h"

namespace neap::core {
namespace {

using Hold = ReceiveFlow::Hold;
using Owed = ReceiveFlow::Owed;

// While others wait for its memory, a message must arrive in this many steps of timeouts.peer.
constexpr size_t kStrides = 16;

// Whether `number` is one of the `count` from `first` on. Safe where numbers wrap.
bool Covers(uint64_t first, uint64_t count, uint64_t number) { return number - first < count; }

}  // namespace

ReceiveFlow* Receiver::FlowFor(const FrameHeader& header) {
  ReceiveFlow* flow = flows_.Find(header.flow());
  if (flow == nullptr) [[unlikely]] {
    if (flows_.size() >= connection_.max_flows()) {
      connection_.OnViolation(
          absl::StrFormat("it uses more than the agreed %d flows", connection_.max_flows()));
      return nullptr;
    }
    flow = flows_.Add(
        context_.memory.New<ReceiveFlow>(*this, header.flow(), context_.config.first_sequence));
    if (flow == nullptr) connection_.DropLinkForMemory("a new flow");
  }
  return flow;
}

Verdict Receiver::Judge(const Port* port, size_t payload_size) const {
  if (port == nullptr) return Verdict::kNoSuchPort;
  if (!port->Admits(connection_.identity().key)) return Verdict::kNotAllowed;
  if (port->draining || connection_.closing()) return Verdict::kDraining;
  return payload_size > port->max_message_size ? Verdict::kTooLarge : Verdict::kNone;
}

// Decides on the start of a message. If it is admitted, its port has room for its cost.
bool Receiver::Admit(ReceiveFlow& flow, Port* port, uint64_t sequence, const RecordHeader& record) {
  // A repeat, or sent before the sender heard that it must go back.
  if (sequence != flow.expected + flow.rejected || flow.hold == Hold::kRefused) return false;

  const Verdict verdict = Judge(port, record.payload_size);
  if (flow.rejected != 0) {
    // A run with one cause is settled in one round trip.
    if (verdict == flow.verdict && flow.rejected < UINT32_MAX) Reject(flow, verdict);
    return false;
  }
  DropPartial(flow);  // A new link may pack what the old one cut up.
  const bool granted = flow.hold == Hold::kGranted;
  if (granted) context_.ports.LetGo(flow);
  if (verdict != Verdict::kNone) {
    Reject(flow, verdict);
    return false;
  }
  const size_t cost = BodyStore::Cost(record.header_size, record.payload_size);
  if ((!granted && !port->refused_flows.empty()) ||
      cost > context_.memory.budget().Room(*port->account)) {
    context_.ports.Refuse(*port, flow, cost);
    return false;
  }
  return true;
}

void Receiver::Reject(ReceiveFlow& flow, Verdict verdict) {
  Stats& stats = context_.stats;
  if (verdict == Verdict::kNoSuchPort) stats.rejected_no_such_port.Add();
  if (verdict == Verdict::kTooLarge) stats.rejected_too_large.Add();
  if (verdict == Verdict::kDraining) stats.rejected_draining.Add();
  if (verdict == Verdict::kNotAllowed) stats.rejected_not_allowed.Add();
  flow.verdict = verdict;
  ++flow.rejected;
  flow.resend = true;
  Owe(flow, Owed::kStatus);
}

void Receiver::RefuseInShortage(ReceiveFlow& flow, Port& port, size_t claim) {
  context_.NoteShortage();
  context_.ports.Refuse(port, flow, claim);
}

void Receiver::Advance(ReceiveFlow& flow, uint32_t count) {
  flow.expected += count;
  context_.stats.messages_received.Add(count);
  connection_.NoteProgress();
}

void Receiver::OnPacked(ReceiveFlow& flow, const FrameHeader& header, Segments payload) {
  NEAP_ASSERT(payload.size() <= Batch::kMaxFramePieces);
  Port* port = context_.ports.Find(header.port);
  RecordReader reader(payload, header.length);
  uint32_t done = 0;
  if (header.sequence == flow.expected && flow.rejected == 0 && flow.partial == nullptr &&
      flow.hold <= Hold::kPaused && Judge(port, 0) == Verdict::kNone && port->direct() &&
      port->refused_flows.empty()) [[likely]] {
    done = ReportInPlace(*port, reader, header.count);
    Advance(flow, done);
  }
  while (done < header.count && TakeSlowly(flow, port, header.sequence + done, reader)) ++done;
  if (done != header.count || !reader.done()) {
    connection_.OnViolation("the messages in a frame do not add up to its length");
  } else if (port != nullptr) {
    context_.ports.Regulate(*port, flow);
  }
}

// The common case, with all that can be decided once per frame taken out of the loop. Stops before
// the first message that is not plainly admitted.
uint32_t Receiver::ReportInPlace(Port& port, RecordReader& reader, uint32_t count) {
  Batch& batch = context_.batch;
  const size_t room = context_.memory.budget().Room(*port.account);
  const neap_event common{.type = NEAP_EVENT_MESSAGE,
                          .peer = connection_.peer(),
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
  context_.ports.ChargeBatch(port, total);
  return done;
}

// False if the record is malformed.
bool Receiver::TakeSlowly(ReceiveFlow& flow, Port* port, uint64_t sequence, RecordReader& reader) {
  Batch& batch = context_.batch;
  RecordHeader record;
  if (!reader.ReadHeader(record)) return false;
  const Batch::Mark mark = batch.mark();
  neap_event& event = batch.draft() = {
      .type = NEAP_EVENT_MESSAGE, .peer = connection_.peer(), .port = flow.id.port()};
  reader.ReadBytes(record, batch, event);

  if (Admit(flow, port, sequence, record)) {
    const size_t cost = BodyStore::Cost(record.header_size, record.payload_size);
    if (port->direct() && !port->MustAlign(record.payload_size)) {
      event.internal = Ports::InPlaceMark(*port);
      context_.ports.ChargeBatch(*port, cost);
      batch.Commit();
      Advance(flow, 1);
      return true;
    }
    if (port->number == NEAP_PING_PORT) {
      connection_.sender().AnswerPing(event, flow.id.lane());
      Advance(flow, 1);
    } else if (Body* body = context_.ports.Copy(*port, event)) {
      context_.ports.Deliver(*port, body);
      Advance(flow, 1);
    } else {
      RefuseInShortage(flow, *port, cost);
    }
  }
  batch.Restore(mark);
  return true;
}

void Receiver::OnBegin(ReceiveFlow& flow, const FrameHeader& header, Segments payload) {
  if (header.length > NEAP_MAX_HEADER || header.size <= Entry::kMaxInline) {
    connection_.OnViolation("a fragmented message has too long a header or too short a payload");
    return;
  }
  if (flow.partial != nullptr && header.sequence == flow.expected) return;  // Admitted already.
  Port* port = context_.ports.Find(header.port);
  const RecordHeader record{header.detail, static_cast<uint16_t>(header.length), header.size};
  if (!Admit(flow, port, header.sequence, record)) return;

  Body* body =
      context_.memory.bodies().New(*port->account, record.header_size, record.payload_size);
  if (body == nullptr) {
    RefuseInShortage(flow, *port, BodyStore::Cost(record.header_size, record.payload_size));
    return;
  }
  body->event.peer = connection_.peer();
  body->event.port = flow.id.port();
  body->event.remote_port = record.source_port;
  const Segment to{body->header(), record.header_size};
  CopySegments({&to, 1}, 0, payload, 0, record.header_size);
  flow.partial = body;
  flow.stride_time = context_.now;
  flow.stride_end = 0;
  NoteProgress(flow);
  context_.ports.Regulate(*port, flow);
}

Body* Receiver::Target(const FrameHeader& header) {
  ReceiveFlow* flow = flows_.Find(header.flow());
  if (flow == nullptr || flow->partial == nullptr || header.sequence != flow->expected ||
      header.size > flow->received || header.length > flow->partial->size() - header.size) {
    return nullptr;
  }
  // A repeat overwrites bytes before its checksum is known, so they no longer count.
  flow->received = header.size;
  return flow->partial;
}

void Receiver::OnPlaced(ReceiveFlow& flow, const FrameHeader& header) {
  flow.received += header.length;
  NoteProgress(flow);
  connection_.NoteProgress();
  if (flow.received >= flow.stride_end + flow.partial->size() / kStrides) {
    flow.stride_time = context_.now;
    flow.stride_end = flow.received;
  }
  if (flow.received != flow.partial->size()) return;

  Port* port = context_.ports.Find(flow.id.port());
  if (port == nullptr || port->account.get() != flow.partial->account) {
    DropPartial(flow);  // Its port was unbound meanwhile.
    Reject(flow, Verdict::kNoSuchPort);
    return;
  }
  flow.received = 0;
  context_.ports.Deliver(*port, std::exchange(flow.partial, nullptr));
  Advance(flow, 1);
}

void Receiver::OnSkip(ReceiveFlow& flow, const FrameHeader& header) {
  if (!Covers(header.sequence, header.count, flow.expected)) return;
  const uint64_t passed = header.sequence + header.count - flow.expected;
  flow.expected += passed;
  flow.rejected -= static_cast<uint32_t>(std::min<uint64_t>(passed, flow.rejected));
  DropPartial(flow);
  if (flow.hold >= Hold::kRefused) Resume(flow, flow.allowance);
}

void Receiver::OnLost(ReceiveFlow& flow, const FrameHeader& header) {
  const uint32_t count = header.type == FrameType::kPacked ? header.count : 1;
  if (!Covers(header.sequence, count, flow.expected) || flow.rejected != 0 ||
      flow.hold == Hold::kRefused) {
    return;
  }
  DropPartial(flow);
  if (Port* port = context_.ports.Find(flow.id.port())) {
    RefuseInShortage(flow, *port, kPageSize);
  } else {
    Reject(flow, Verdict::kNoSuchPort);
  }
}

void Receiver::DropPartial(ReceiveFlow& flow) {
  if (flow.partial != nullptr) context_.memory.bodies().Unref(std::exchange(flow.partial, nullptr));
  flow.received = 0;
}

void Receiver::NoteProgress(ReceiveFlow& flow) {
  flow.progress_time = context_.now;
  connection_.Schedule(After(context_.now, context_.config.peer_timeout));
}

void Receiver::Resume(ReceiveFlow& flow, uint32_t allowance) {
  if (flow.hold == Hold::kRefused) {
    flow.resend = true;
    NoteProgress(flow);
  }
  context_.ports.LetGo(flow);
  flow.allowance = allowance;
  Owe(flow, Owed::kStatus);
}

Time Receiver::Expire() {
  Time next = kNever;
  flows_.ForEach([&](ReceiveFlow& flow) {
    if (flow.partial == nullptr && flow.hold != Hold::kGranted) return;
    const bool in_the_way = flow.partial != nullptr && context_.ports.HasRefusedFlows();
    const Time limit =
        After(in_the_way ? flow.stride_time : flow.progress_time, context_.config.peer_timeout);
    if (context_.now < limit) {
      next = std::min(next, limit);
      return;
    }
    DropPartial(flow);
    flow.resend = true;
    Resume(flow, flow.allowance);
  });
  return next;
}

void Receiver::Stop() {
  flows_.ForEach([&](ReceiveFlow& flow) {
    const bool waiting = flow.partial != nullptr || flow.hold != Hold::kFree;
    DropPartial(flow);
    context_.ports.LetGo(flow);
    flow.resend |= waiting;  // So that the sender comes back for its verdict.
  });
}

void Receiver::Owe(ReceiveFlow& flow, Owed owed) {
  if (owed <= flow.owed) return;
  flow.owed = owed;
  owed_.PushBack(flow.owed_hook);
  if (owed == Owed::kLazyAck) {
    connection_.RequestLazyAck();
  } else {
    connection_.RequestFlush();
  }
}

void Receiver::RestateAll() {
  flows_.ForEach([&](ReceiveFlow& flow) { Owe(flow, Owed::kStatus); });
}

void Receiver::AddStatus(ReceiveFlow& flow, FrameBuilder& builder) {
  const int flags = (flow.hold == Hold::kPaused ? kPaused : 0) |
                    (flow.hold == Hold::kRefused ? kRefused : 0) | (flow.resend ? kResend : 0) |
                    (flow.partial != nullptr ? kBegun : 0);
  FrameHeader header{
      .type = FrameType::kStatus,
      .flags = static_cast<uint8_t>(flags),
      .sequence = flow.expected,
      .count = flow.rejected,
      .size = flow.received,
      .detail = static_cast<uint16_t>(flow.rejected != 0 ? flow.verdict : Verdict::kNone),
      .ack = flow.allowance};
  header.set_flow(flow.id);
  builder.Open().acked = &flow;
  builder.Finish(header);
}

bool Receiver::BuildStatuses(FrameBuilder& builder) {
  for (ReceiveFlow& flow : owed_) {
    if (flow.owed != Owed::kStatus) continue;
    if (!builder.HasRoom()) return false;
    AddStatus(flow, builder);
  }
  return true;
}

void Receiver::AttachAck(List<ReceiveFlow>::Iterator& next, FrameHeader& header, Receipt& receipt) {
  while (next != owed_.end() && (*next).owed == Owed::kStatus) ++next;
  if (next == owed_.end()) return;
  receipt.acked = &*next;
  header.set_ack(receipt.acked->id, receipt.acked->expected);
  ++next;
}

bool Receiver::BuildAcks(List<ReceiveFlow>::Iterator next, FrameBuilder& builder, bool all) {
  for (; next != owed_.end(); ++next) {
    ReceiveFlow& flow = *next;
    if (flow.owed == Owed::kStatus || (flow.owed == Owed::kLazyAck && !all)) continue;
    if (!builder.HasRoom()) return false;
    AddStatus(flow, builder);
  }
  return true;
}

void Receiver::OnTold(ReceiveFlow& flow) {
  flow.owed = Owed::kNothing;
  flow.resend = false;
  flow.owed_hook.Unlink();
}

}  // namespace neap::core
