#include "core/flow/receiver.h"

#include "absl/strings/str_format.h"

namespace neap::core {
namespace {

using Hold = ReceiveFlow::Hold;
using Owed = ReceiveFlow::Owed;

// While other flows wait for memory, a partial message must grow by its size divided by this in
// each timeouts.peer, or it is dropped.
constexpr size_t kMilestones = 16;

// From this size on, a write for the ack alone costs little beside the message.
constexpr size_t kLargeMessage = 32 * kKiB;

// Whether `number` is one of the `count` from `first` on. Safe where numbers wrap.
bool Covers(uint64_t first, uint64_t count, uint64_t number) { return number - first < count; }

}  // namespace

ReceiveFlow* Receiver::FlowFor(FlowId id) {
  ReceiveFlow* flow = flows_.Find(id);
  if (flow == nullptr) [[unlikely]] {
    if (flows_.size() >= peer_.max_flows()) {
      peer_.OnViolation(
          absl::StrFormat("it uses more than the agreed %d flows", peer_.max_flows()));
      return nullptr;
    }
    flow = flows_.Add(env().memory.New<ReceiveFlow>(*this, id, env().config.first_sequence));
    if (flow == nullptr) peer_.CloseLinkForMemory("a new flow");
  }
  return flow;
}

Verdict Receiver::Judge(const Port* port, size_t payload_size) const {
  if (port == nullptr) return Verdict::kNoSuchPort;
  if (!port->Admits(peer_.key())) return Verdict::kNotAllowed;
  if (port->draining || peer_.closing()) return Verdict::kDraining;
  return payload_size > port->max_message_size ? Verdict::kTooLarge : Verdict::kNone;
}

// Decides on the start of a message. If it is admitted, its port has room for its cost.
bool Receiver::Admit(ReceiveFlow& flow, Port* port, uint64_t sequence, const RecordHeader& record) {
  // A repeat, or sent before the sender heard that it must go back.
  if (sequence != flow.expected + flow.rejected || flow.hold == Hold::kRefused) return false;

  const Verdict verdict = Judge(port, record.payload_size);
  if (flow.rejected != 0) {
    // Later messages with the same verdict join the run, so that one round trip settles them all.
    if (verdict == flow.verdict && flow.rejected < UINT32_MAX) Reject(flow, verdict);
    return false;
  }
  DropPartial(flow);  // A new link may send whole what the old one sent in fragments.
  const bool granted = flow.hold == Hold::kGranted;
  if (granted) shared_.ports.LetGo(flow);
  if (verdict != Verdict::kNone) {
    Reject(flow, verdict);
    return false;
  }
  const size_t cost = BodyStore::Cost(record.header_size, record.payload_size);
  if ((!granted && !port->refused_flows.empty()) ||
      cost > env().memory.budget().Room(*port->account)) {
    shared_.ports.Refuse(*port, flow, cost);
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
  flow.verdict = verdict;
  ++flow.rejected;
  flow.resend = true;
  Owe(flow, Owed::kStatus);
}

void Receiver::RefuseInShortage(ReceiveFlow& flow, Port& port, size_t claim) {
  env().NoteShortage();
  shared_.ports.Refuse(port, flow, claim);
}

void Receiver::Advance(ReceiveFlow& flow, uint32_t count) {
  flow.expected += count;
  env().stats.messages_received.Add(count);
  peer_.NoteProgress();
}

// The application may take its last message and then block elsewhere, while the sender waits for
// its buffer. So an ack that is awaited does not wait for the next poll.
void Receiver::AckLargeMessage(const ReceiveFlow& flow) {
  if (flow.owed >= Owed::kAck) peer_.RequestPromptAck();
}

void Receiver::OnPacked(ReceiveFlow& flow, const PackedFrame& frame, Segments payload) {
  NEAP_ASSERT(payload.size() <= Batch::kMaxFramePieces);
  Port* port = shared_.ports.Find(flow.id.port());
  RecordReader reader(payload, frame.length);
  uint32_t done = 0;
  if (frame.first == flow.expected && flow.rejected == 0 && flow.partial == nullptr &&
      flow.hold <= Hold::kPaused && Judge(port, 0) == Verdict::kNone && port->direct() &&
      port->refused_flows.empty()) [[likely]] {
    done = ReportInPlace(flow, *port, reader, frame.count);
    Advance(flow, done);
  }
  while (done < frame.count && TakeSlowly(flow, port, frame.first + done, reader)) ++done;
  if (done != frame.count || !reader.done()) {
    peer_.OnViolation("the messages in a frame do not add up to its length");
  } else if (port != nullptr) {
    shared_.ports.Regulate(*port, flow);
  }
}

// The common case, with all that can be decided once per frame taken out of the loop. Stops before
// the first message that is not plainly admitted.
uint32_t Receiver::ReportInPlace(const ReceiveFlow& flow, Port& port, RecordReader& reader,
                                 uint32_t count) {
  Batch& batch = shared_.batch;
  const size_t room = env().memory.budget().Room(*port.account);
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
      if (record.payload_size >= kLargeMessage) AckLargeMessage(flow);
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
bool Receiver::TakeSlowly(ReceiveFlow& flow, Port* port, uint64_t sequence, RecordReader& reader) {
  Batch& batch = shared_.batch;
  RecordHeader record;
  if (!reader.ReadHeader(record)) return false;
  const Batch::Mark mark = batch.mark();
  neap_event& event =
      batch.draft() = {.type = NEAP_EVENT_MESSAGE, .peer = peer_.handle(), .port = flow.id.port()};
  reader.ReadBytes(record, batch, event);

  if (Admit(flow, port, sequence, record)) {
    if (record.payload_size >= kLargeMessage) AckLargeMessage(flow);
    const size_t cost = BodyStore::Cost(record.header_size, record.payload_size);
    if (port->direct() && !port->MustAlign(record.payload_size)) {
      event.internal = Ports::InPlaceMark(*port);
      shared_.ports.ChargeBatch(*port, cost);
      batch.Commit();
      Advance(flow, 1);
      return true;
    }
    if (port->number == NEAP_PING_PORT) {
      shared_.port_zero.OnMessage(peer_, event, flow.id.lane());
      Advance(flow, 1);
    } else if (Body* body = shared_.ports.Copy(*port, event)) {
      shared_.ports.Deliver(*port, body);
      Advance(flow, 1);
    } else {
      RefuseInShortage(flow, *port, cost);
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
  if (flow.partial != nullptr && frame.sequence == flow.expected) return;  // Admitted already.
  Port* port = shared_.ports.Find(flow.id.port());
  const RecordHeader record{frame.source_port, static_cast<uint16_t>(frame.header_size),
                            frame.payload_size};
  if (!Admit(flow, port, frame.sequence, record)) return;

  Body* body = env().memory.bodies().New(*port->account, record.header_size, record.payload_size);
  if (body == nullptr) {
    RefuseInShortage(flow, *port, BodyStore::Cost(record.header_size, record.payload_size));
    return;
  }
  body->event.peer = peer_.handle();
  body->event.port = flow.id.port();
  body->event.remote_port = record.source_port;
  const Segment to{body->header(), record.header_size};
  CopySegments({&to, 1}, 0, header, 0, record.header_size);
  flow.partial = body;
  flow.milestone_time = env().now;
  flow.milestone_end = 0;
  RestartStallTimer(flow);
  shared_.ports.Regulate(*port, flow);
}

Body* Receiver::StartFragment(const FragmentFrame& fragment) {
  ReceiveFlow* flow = flows_.Find(fragment.flow);
  if (flow == nullptr || flow->partial == nullptr || fragment.sequence != flow->expected ||
      fragment.offset > flow->received ||
      fragment.length > flow->partial->size() - fragment.offset) {
    return nullptr;
  }
  flow->received = fragment.offset;
  return flow->partial;
}

void Receiver::OnPlaced(ReceiveFlow& flow, const FragmentFrame& fragment) {
  flow.received += fragment.length;
  RestartStallTimer(flow);
  peer_.NoteProgress();
  if (flow.received >= flow.milestone_end + flow.partial->size() / kMilestones) {
    flow.milestone_time = env().now;
    flow.milestone_end = flow.received;
  }
  if (flow.received != flow.partial->size()) return;

  Port* port = shared_.ports.Find(flow.id.port());
  if (port == nullptr || port->account.get() != flow.partial->account) {
    DropPartial(flow);  // Its port was unbound meanwhile.
    Reject(flow, Verdict::kNoSuchPort);
    return;
  }
  if (flow.received >= kLargeMessage) AckLargeMessage(flow);
  flow.received = 0;
  shared_.ports.Deliver(*port, std::exchange(flow.partial, nullptr));
  Advance(flow, 1);
}

void Receiver::OnSkip(ReceiveFlow& flow, const SkipFrame& frame) {
  if (!Covers(frame.first, frame.count, flow.expected)) return;
  const uint64_t passed = frame.first + frame.count - flow.expected;
  flow.expected += passed;
  flow.rejected -= static_cast<uint32_t>(std::min<uint64_t>(passed, flow.rejected));
  DropPartial(flow);
  if (flow.hold >= Hold::kRefused) Resume(flow, flow.allowance);
}

void Receiver::OnLost(ReceiveFlow& flow, uint64_t first, uint32_t count) {
  if (!Covers(first, count, flow.expected) || flow.rejected != 0 || flow.hold == Hold::kRefused) {
    return;
  }
  DropPartial(flow);
  if (Port* port = shared_.ports.Find(flow.id.port())) {
    RefuseInShortage(flow, *port, kPageSize);
  } else {
    Reject(flow, Verdict::kNoSuchPort);
  }
}

void Receiver::DropPartial(ReceiveFlow& flow) {
  if (flow.partial != nullptr) env().memory.bodies().Unref(std::exchange(flow.partial, nullptr));
  flow.received = 0;
}

void Receiver::RestartStallTimer(ReceiveFlow& flow) {
  flow.progress_time = env().now;
  peer_.Schedule(After(env().now, env().config.peer_timeout));
}

void Receiver::Resume(ReceiveFlow& flow, uint32_t allowance) {
  if (flow.hold == Hold::kRefused) {
    flow.resend = true;
    RestartStallTimer(flow);
  }
  shared_.ports.LetGo(flow);
  flow.allowance = allowance;
  Owe(flow, Owed::kStatus);
}

Time Receiver::Expire() {
  Time next = kNever;
  flows_.ForEach([&](ReceiveFlow& flow) {
    if (flow.partial == nullptr && flow.hold != Hold::kGranted) return;
    const bool in_the_way = flow.partial != nullptr && shared_.ports.HasRefusedFlows();
    const Time limit =
        After(in_the_way ? flow.milestone_time : flow.progress_time, env().config.peer_timeout);
    if (env().now < limit) {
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
    shared_.ports.LetGo(flow);
    flow.resend |= waiting;  // So that the sender comes back for its verdict.
  });
}

void Receiver::Owe(ReceiveFlow& flow, Owed owed) {
  if (owed <= flow.owed) return;
  flow.owed = owed;
  owed_.PushBack(flow.owed_hook);
  if (owed == Owed::kLazyAck) {
    peer_.RequestLazyAck();
  } else {
    peer_.RequestFlush();
  }
}

void Receiver::RestateAll() {
  flows_.ForEach([&](ReceiveFlow& flow) { Owe(flow, Owed::kStatus); });
}

void Receiver::AddStatus(ReceiveFlow& flow, FrameBuilder& builder) {
  const StatusFrame status{.flow = flow.id,
                           .expected = flow.expected,
                           .received = flow.received,
                           .rejected = flow.rejected,
                           .verdict = flow.rejected != 0 ? flow.verdict : Verdict::kNone,
                           .allowance = flow.allowance,
                           .paused = flow.hold == Hold::kPaused,
                           .refused = flow.hold == Hold::kRefused,
                           .resend = flow.resend,
                           .begun = flow.partial != nullptr};
  builder.Open().acked = &flow;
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

void Receiver::OnTold(ReceiveFlow& flow) {
  flow.owed = Owed::kNothing;
  flow.resend = false;
  flow.owed_hook.Unlink();
}

}  // namespace neap::core
