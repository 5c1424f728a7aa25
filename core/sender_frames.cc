// How queued messages become frames.
#include <array>

#include "core/connection.h"
#include "core/sender.h"

namespace neap::core {
namespace {

// For the whole node, so that timing costs the same however many messages and flows there are.
constexpr Duration kLatencySampleInterval = kMillisecond;

// A body in more pieces than this is copied into a packed frame rather than referred to.
constexpr size_t kMaxReferredPieces = 8;
// How many flows share one write. The others have the next.
constexpr size_t kFlowsPerWrite = 16;
constexpr size_t kMinAckInterval = 128 * kKiB;

// Writes the frames of one flow. It works on a copy of the flow's cursor.
class FlowWriter {
 public:
  FlowWriter() = default;
  FlowWriter(SendFlow& flow, size_t window)
      : flow_(&flow),
        cursor_(flow.cursor),
        window_(flow.allowance != 0 ? std::min<size_t>(flow.allowance, window) : window) {}

  SendFlow& flow() const { return *flow_; }
  const Cursor& cursor() const { return cursor_; }
  bool at_end() const { return cursor_.at.sequence == flow_->queue.end_sequence(); }

  // Whether there is a frame to write.
  bool Prepare() {
    while (!at_end() && (cursor_.at.entry().flags & Entry::kGivenUp) != 0) Pass();
    if (cursor_.announced != cursor_.at.sequence) return true;
    if (at_end() || flow_->refused || (cursor_.at.entry().flags & Entry::kGated) != 0) return false;
    return cursor_.begun || (!flow_->paused && cursor_.at.weight < limit());
  }

  // Fills the builder's open frame. Returns the body if that is a fragment.
  Body* Write(FrameBuilder& builder, FrameHeader& header) {
    header.set_flow(flow_->id);
    header.sequence = cursor_.announced;
    Body* body = nullptr;
    if (cursor_.announced != cursor_.at.sequence) {
      WriteSkip(header);
    } else if (cursor_.begun) {
      body = WriteFragment(builder, header);
    } else if (sizeof(RecordHeader) + cursor_.at.entry().size() > builder.terms().frame_size) {
      WriteBegin(builder, header);
    } else {
      WritePacked(builder, header);
    }
    // An ack per quarter window keeps the flow moving, and costs the receiver next to nothing.
    // Where writes are short, and so cheap, more of them keep the queue in the cache.
    const size_t interval = std::min(window_ / 4, std::max(2 * builder.room(), kMinAckInterval));
    if (cursor_.at.weight - cursor_.asked >= interval) header.flags |= kAckWanted;
    if ((header.flags & kAckWanted) != 0) cursor_.asked = cursor_.at.weight;
    return body;
  }

 private:
  // No message starts at or beyond this weight.
  uint64_t limit() const {
    return flow_->allowance == 0 ? UINT64_MAX : flow_->queue.head().weight + flow_->allowance;
  }

  void Pass() {
    cursor_.at.Pass(cursor_.at.entry());
    cursor_.offset = 0;
    cursor_.begun = false;
  }

  void WriteSkip(FrameHeader& header) {
    header.type = FrameType::kSkip;
    header.count =
        static_cast<uint32_t>(std::min<uint64_t>(cursor_.at.sequence - header.sequence, INT32_MAX));
    cursor_.announced += header.count;
  }

  void WriteBegin(FrameBuilder& builder, FrameHeader& header) {
    Entry& entry = cursor_.at.entry();
    header.type = FrameType::kBegin;
    header.size = entry.record.payload_size;
    header.detail = entry.record.source_port;
    std::memcpy(builder.Stage(entry.record.header_size), entry.body()->header(),
                entry.record.header_size);
    cursor_.begun = true;
  }

  Body* WriteFragment(FrameBuilder& builder, FrameHeader& header) {
    Entry& entry = cursor_.at.entry();
    Body* body = entry.body();
    header.type = FrameType::kFragment;
    header.size = cursor_.offset;
    builder.ReferToFragment(*body, cursor_.offset);
    cursor_.offset += builder.length();
    if (cursor_.offset == body->size()) {
      if ((entry.flags & Entry::kUrgentAck) != 0) header.flags |= kAckWanted;
      Pass();
      ++cursor_.announced;
    }
    return body;
  }

  void WritePacked(FrameBuilder& builder, FrameHeader& header) {
    const uint64_t end = std::min(flow_->queue.end_sequence(), header.sequence + kMaxPackedCount);
    const uint64_t weight_limit = limit();
    size_t room = builder.terms().frame_size;
    int flags = 0;
    Position at = cursor_.at;
    while (at.sequence != end && at.weight < weight_limit) {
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
    header.type = FrameType::kPacked;
    header.count = static_cast<uint32_t>(at.sequence - header.sequence);
    if ((flags & Entry::kUrgentAck) != 0) header.flags |= kAckWanted;
    cursor_.at = at;
    cursor_.announced = at.sequence;
  }

  static void WriteBodyRecord(FrameBuilder& builder, Entry& entry) {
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

  SendFlow* flow_ = nullptr;
  Cursor cursor_;
  size_t window_ = 0;
};

}  // namespace

bool Sender::Build(FrameBuilder& builder, List<ReceiveFlow>::Iterator& acks) {
  if (urgent_.empty()) [[likely]]
    return BuildFrom(bulk_, SIZE_MAX, builder, acks);
  if (!may_overtake()) {
    // Bulk's one frame has a write to itself, so that no link can leave it behind again.
    if (!BuildFrom(bulk_, 1, builder, acks) || !builder.empty()) return false;
    overtaken_ = 0;
  }
  return BuildFrom(urgent_, SIZE_MAX, builder, acks) && BuildFrom(bulk_, SIZE_MAX, builder, acks);
}

bool Sender::BuildFrom(List<SendFlow>& flows, size_t max_frames, FrameBuilder& builder,
                       List<ReceiveFlow>::Iterator& acks) {
  const auto write = [&](FlowWriter& writer) {
    Receipt& receipt = builder.Open();
    FrameHeader header;
    Body* body = writer.Write(builder, header);
    // A blocked sender, or one that is closing, has nothing else to wait for.
    if (writer.at_end() && (!waiters_.empty() || connection_.closing())) header.flags |= kAckWanted;
    connection_.receiver().AttachAck(acks, header, receipt);
    receipt.flow = &writer.flow();
    receipt.cursor = writer.cursor();
    builder.Finish(header, body);
  };

  // Uninitialised, because one flow is the rule and this runs for every lone message.
  union Writers {
    Writers() {}  // NOLINT(modernize-use-equals-default,*-member-init)
    std::array<FlowWriter, kFlowsPerWrite> all;
  } writers;
  size_t count = 0;
  bool complete = true;
  for (SendFlow& flow : flows) {
    if (count == kFlowsPerWrite) {
      complete = false;
      break;
    }
    auto* writer = new (&writers.all[count]) FlowWriter(flow, context_.flow_window);
    if (writer->Prepare()) {
      ++count;
    } else {
      flow.active_hook.Unlink();
    }
  }
  for (size_t index = 0; count != 0; index = index + 1 < count ? index + 1 : 0) {
    if (!builder.HasRoom() || max_frames-- == 0) return false;
    write(writers.all[index]);
    if (!writers.all[index].Prepare() && index != --count) writers.all[index] = writers.all[count];
  }
  return complete;
}

void Sender::OnTransmitted(SendFlow& flow, const Cursor& cursor, FrameType type) {
  const uint64_t before = flow.cursor.announced;
  const uint64_t after = cursor.announced + (cursor.begun ? 1 : 0);
  if (type == FrameType::kPacked || type == FrameType::kBegin) {
    if (before < flow.transmitted) {
      context_.stats.messages_resent.Add(std::min(after, flow.transmitted) - before);
    }
    if (context_.now >= context_.next_latency_sample && after > flow.transmitted &&
        flow.timed_since == kNever) [[unlikely]] {
      // The pass's time will not do: a flush comes before it is read, or between two passes.
      flow.timed_since = context_.memory.clock().Now();
      flow.timed = static_cast<uint32_t>(flow.transmitted);
      context_.next_latency_sample = flow.timed_since + kLatencySampleInterval;
    }
  }
  if (flow.id.lane() == Lane::kUrgent) {
    overtaken_ += cursor.at.weight + cursor.offset - flow.cursor.at.weight - flow.cursor.offset;
  } else {
    OnBulkTurn();
  }
  flow.cursor = cursor;
  flow.transmitted = std::max(flow.transmitted, after);
  // Its next turn comes after the others'.
  flow.active_hook.Unlink();
  if (cursor.announced != flow.queue.end_sequence()) TurnsOf(flow).PushBack(flow.active_hook);
}

}  // namespace neap::core
