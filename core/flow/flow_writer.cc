#include "core/flow/flow_writer.h"

#include <cstring>

namespace neap::core {
namespace {

// A body in more pieces than this is copied into a packed frame rather than referred to.
constexpr size_t kMaxReferredPieces = 8;
constexpr size_t kMinAckInterval = 128 * kKiB;

void WriteBodyRecord(FrameBuilder& builder, Entry& entry) {
  Body& body = *entry.body();
  std::memcpy(builder.Stage(sizeof(RecordHeader)), &entry.record, sizeof(RecordHeader));
  CopyShort(builder.Stage(entry.record.header_size), body.header(), entry.record.header_size);
  const size_t pieces = body.segments().size();
  const bool refer = pieces <= kMaxReferredPieces && pieces + 2 <= builder.segments_left();
  ForEachPiece(body.segments(), 0, body.size(), [&](const std::byte* data, size_t size) {
    if (refer) {
      builder.Refer(data, size);
    } else {
      std::memcpy(builder.Stage(size), data, size);
    }
  });
}

}  // namespace

bool FlowWriter::Prepare() {
  while (!at_end() && (cursor_.at.entry().flags & Entry::kGivenUp) != 0) Pass();
  if (cursor_.announced != cursor_.at.sequence) return true;
  if (at_end() || flow_->refused || (cursor_.at.entry().flags & Entry::kGated) != 0) return false;
  return cursor_.begun || (!flow_->paused && cursor_.at.weight < weight_limit());
}

Body* FlowWriter::Write(FrameBuilder& builder, FrameHeader& header) {
  Body* body = nullptr;
  if (cursor_.announced != cursor_.at.sequence) {
    header = WriteSkip();
  } else if (cursor_.begun) {
    body = cursor_.at.entry().body();
    header = WriteFragment(builder);
  } else if (sizeof(RecordHeader) + cursor_.at.entry().size() > builder.terms().frame_size) {
    header = WriteBegin(builder);
  } else {
    header = WritePacked(builder);
  }
  // An ack per quarter window keeps the flow moving, and costs the receiver next to nothing. A link
  // with short writes asks more often, which keeps the queue in the cache.
  const size_t interval = std::min(window_ / 4, std::max(2 * builder.room(), kMinAckInterval));
  if (cursor_.at.weight - cursor_.asked >= interval) AskForAck(header);
  if (WantsAck(header)) cursor_.asked = cursor_.at.weight;
  return body;
}

// No message may start at or beyond this weight.
uint64_t FlowWriter::weight_limit() const {
  return flow_->allowance == 0 ? UINT64_MAX : flow_->queue.head().weight + flow_->allowance;
}

void FlowWriter::Pass() {
  cursor_.at.Pass(cursor_.at.entry());
  cursor_.offset = 0;
  cursor_.begun = false;
}

FrameHeader FlowWriter::WriteSkip() {
  const uint64_t count = std::min<uint64_t>(cursor_.at.sequence - cursor_.announced, INT32_MAX);
  const SkipFrame skip{flow_->id, cursor_.announced, static_cast<uint32_t>(count)};
  cursor_.announced += count;
  return skip.ToHeader();
}

FrameHeader FlowWriter::WriteBegin(FrameBuilder& builder) {
  Entry& entry = cursor_.at.entry();
  const RecordHeader& record = entry.record;
  std::memcpy(builder.Stage(record.header_size), entry.body()->header(), record.header_size);
  cursor_.begun = true;
  return BeginFrame{flow_->id, cursor_.announced, record.source_port, record.payload_size}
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
  const uint64_t limit = weight_limit();
  size_t room = builder.terms().frame_size;
  int flags = 0;
  Position at = cursor_.at;
  while (at.sequence != end && at.weight < limit) {
    Entry& entry = at.entry();
    const size_t size = sizeof(RecordHeader) + entry.size();
    if (size > room || (entry.flags & (Entry::kGivenUp | Entry::kGated)) != 0) break;
    if ((entry.flags & Entry::kHasBody) == 0) [[likely]] {
      CopyShort(builder.Stage(size), &entry.record, size);
    } else {
      WriteBodyRecord(builder, entry);
    }
    room -= size;
    flags |= entry.flags;
    at.Pass(entry);
  }
  FrameHeader header =
      PackedFrame{flow_->id, first, static_cast<uint32_t>(at.sequence - first)}.ToHeader();
  if ((flags & Entry::kAckAwaited) != 0) AskForAck(header);
  cursor_.at = at;
  cursor_.announced = at.sequence;
  return header;
}

}  // namespace neap::core
