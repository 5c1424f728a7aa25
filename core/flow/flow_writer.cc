#include "core/flow/flow_writer.h"

#include <cstring>

namespace neap::core {
namespace {

// A body in more pieces than this is copied into a packed frame rather than referred to.
constexpr size_t kMaxReferredPieces = 8;

[[gnu::always_inline]] inline void WriteBodyRecord(FrameBuilder& builder, Entry& entry) {
  Body& body = *entry.body();
  std::memcpy(builder.Stage(sizeof(RecordHeader)), &entry.record, sizeof(RecordHeader));
  CopyShort(builder.Stage(entry.record.header_size), body.header(), entry.record.header_size);
  const size_t pieces = body.segments().size();
  const bool refer = pieces <= kMaxReferredPieces && pieces + 2 <= builder.segments_left();
  for (const Segment piece : body.segments()) {
    if (piece.size == 0) continue;
    if (refer) {
      builder.Refer(piece.data, piece.size);
    } else {
      std::memcpy(builder.Stage(piece.size), piece.data, piece.size);
    }
  }
}

}  // namespace

// A backlog that exceeds the first allowance needs a round trip anyway. So it sends little unasked,
// and a crowd that starts all at once overruns neither the port nor the path.
void FlowWriter::OpenGently() {
  if (flow_->BacklogAt(cursor_) > spendable_)
    spendable_ = cursor_.wanted != 0 ? 0 : std::min(spendable_, kMinAllowance);
}

// A peer without credit limits what is in flight, and takes the message that crosses the limit.
bool FlowWriter::MayStart(const Position& at, size_t weight) const {
  if (credit_) [[likely]]
    return weight <= spendable_;
  return !flow_->paused &&
         (flow_->limit == 0 || at.weight < flow_->queue.head().weight + flow_->limit);
}

// The weight for which the flow needs credit next, or 0.
size_t FlowWriter::NextNeed() {
  if (at_end()) return flow_->wants_credit ? flow_->blocked_weight : 0;
  const Entry& entry = cursor_.at.entry();
  return (entry.flags & Entry::kGated) != 0 ? 0 : Weight(entry.size());
}

// A sender that is blocked would send its whole window.
uint32_t FlowWriter::Backlog() {
  if (!credit_) return 0;
  const size_t blocked = flow_->blocked_weight;
  const size_t backlog =
      flow_->BacklogAt(cursor_) + (blocked != 0 ? std::max(blocked, window_) : 0);
  return static_cast<uint32_t>(std::min(backlog, kMaxCredit));
}

bool FlowWriter::Prepare() {
  if (flow_->stage != SendFlow::Stage::kOpen) [[unlikely]]
    return flow_->stage == SendFlow::Stage::kRetireDue && !std::exchange(retired_, true);
  if (cursor_.announced == flow_->queue.end_sequence() && !flow_->wants_credit) return false;
  while (!at_end() && (cursor_.at.entry().flags & Entry::kGivenUp) != 0) Pass();
  if (cursor_.announced != cursor_.at.sequence) return true;
  if (flow_->refused) return false;
  if (cursor_.begun) return true;
  const size_t need = NextNeed();
  stopped_ = at_end() || !MayStart(cursor_.at, need);
  return need != 0 && (!stopped_ || (credit_ && cursor_.wanted != need && !cursor_.asking));
}

Body* FlowWriter::Write(FrameBuilder& builder, FrameHeader& header) {
  Body* body = nullptr;
  if (retired_) {
    header = RetireFrame(flow_->id);
  } else if (cursor_.announced != cursor_.at.sequence) {
    header = WriteSkip();
  } else if (cursor_.begun) {
    body = cursor_.at.entry().body();
    header = WriteFragment(builder);
  } else if (stopped_) {
    header = WriteWant();
  } else if (MayLend(cursor_.at.entry())) {
    header = WriteHandOver(builder);
  } else if (sizeof(RecordHeader) + cursor_.at.entry().size() > builder.terms().frame_size) {
    header = WriteBegin(builder);
  } else {
    header = WritePacked(builder);
  }
  if (cursor_.at.weight - cursor_.asked >= AckInterval(window_, builder.room())) AskForAck(header);
  if (WantsAck(header)) cursor_.asked = cursor_.at.weight;
  return body;
}

void FlowWriter::Pass() {
  cursor_.at.Pass(cursor_.at.entry());
  cursor_.offset = cursor_.wanted = 0;
  cursor_.begun = false;
}

FrameHeader FlowWriter::WriteWant() {
  cursor_.asking = true;
  cursor_.wanted = static_cast<uint32_t>(NextNeed());
  const size_t size = cursor_.wanted - Weight(0);
  const size_t header_size =
      at_end() ? flow_->blocked_header : cursor_.at.entry().record.header_size;
  return WantFrame{flow_->id, static_cast<uint16_t>(header_size),
                   static_cast<uint32_t>(size - header_size), Backlog(), at_end()}
      .ToHeader();
}

FrameHeader FlowWriter::WriteSkip() {
  const uint64_t count = std::min<uint64_t>(cursor_.at.sequence - cursor_.announced, INT32_MAX);
  const SkipFrame skip{flow_->id, cursor_.announced, static_cast<uint32_t>(count)};
  cursor_.announced += count;
  return skip.ToHeader();
}

bool FlowWriter::MayLend(Entry& entry) const {
  if (!flow_->takes_blocks || (entry.flags & Entry::kHasBody) == 0) return false;
  const Block* block = entry.body()->block();
  return block != nullptr && block->name != 0;
}

FrameHeader FlowWriter::WriteHandOver(FrameBuilder& builder) {
  Entry& entry = cursor_.at.entry();
  const RecordHeader& record = entry.record;
  builder.Append(HandOverFrame::Name{entry.body()->block()->name});
  CopyShort(builder.Stage(record.header_size), entry.body()->header(), record.header_size);
  cursor_.spent += Weight(entry.size());
  spendable_ = Less(spendable_, Weight(entry.size()));
  Pass();
  FrameHeader header = HandOverFrame{
      {flow_->id, cursor_.announced++, record.source_port, record.payload_size,
       Backlog()}}.ToHeader();
  if ((entry.flags & Entry::kAckAwaited) != 0) AskForAck(header);
  return header;
}

FrameHeader FlowWriter::WriteBegin(FrameBuilder& builder) {
  Entry& entry = cursor_.at.entry();
  const RecordHeader& record = entry.record;
  std::memcpy(builder.Stage(record.header_size), entry.body()->header(), record.header_size);
  cursor_.begun = true;
  cursor_.spent += Weight(entry.size());
  spendable_ = Less(spendable_, Weight(entry.size()));
  return BeginFrame{flow_->id, cursor_.announced, record.source_port, record.payload_size,
                    Backlog()}
      .ToHeader();
}

FrameHeader FlowWriter::WriteFragment(FrameBuilder& builder) {
  Entry& entry = cursor_.at.entry();
  const Body& body = *entry.body();
  FrameHeader header = FragmentFrame{flow_->id, cursor_.announced, cursor_.offset}.ToHeader();
  builder.ReferToFragment(body, cursor_.offset);
  cursor_.offset += builder.length();
  if (cursor_.offset == body.size()) {
    if ((entry.flags & Entry::kAckAwaited) != 0) AskForAck(header);
    Pass();
    ++cursor_.announced;
  }
  return header;
}

FrameHeader FlowWriter::WritePacked(FrameBuilder& builder) {
  const uint64_t first = cursor_.announced;
  const uint64_t end = std::min(flow_->queue.end_sequence(), first + kMaxPackedCount);
  // Prepare() has let the first message start. No other may end beyond this weight.
  const uint64_t limit = credit_             ? cursor_.at.weight + spendable_
                         : flow_->limit != 0 ? flow_->queue.head().weight + flow_->limit
                                             : UINT64_MAX;
  size_t room = builder.terms().frame_size;
  int flags = 0;
  Position at = cursor_.at;
  while (at.sequence != end) {
    Entry& entry = at.entry();
    const size_t size = sizeof(RecordHeader) + entry.size();
    // Worked out before the copy, after which the compiler would have to read the entry again.
    Position behind = at;
    behind.Pass(entry);
    if (size > room || (behind.weight > limit && at.sequence != first)) [[unlikely]]
      break;
    if (entry.flags != 0) [[unlikely]] {
      if ((entry.flags & (Entry::kGivenUp | Entry::kGated)) != 0 || MayLend(entry)) break;
      flags |= entry.flags;
    }
    if ((entry.flags & Entry::kHasBody) == 0) [[likely]] {
      CopyShort(builder.Stage(size), &entry.record, size);
    } else {
      WriteBodyRecord(builder, entry);
    }
    room -= size;
    at = behind;
  }
  const uint64_t weight = at.weight - cursor_.at.weight;
  cursor_.at = at;
  cursor_.announced = at.sequence;
  cursor_.spent += weight;
  cursor_.wanted = 0;
  spendable_ = Less(spendable_, weight);
  FrameHeader header =
      PackedFrame{flow_->id, first, static_cast<uint32_t>(at.sequence - first), Backlog()}
          .ToHeader();
  if ((flags & Entry::kAckAwaited) != 0) AskForAck(header);
  return header;
}

}  // namespace neap::core
