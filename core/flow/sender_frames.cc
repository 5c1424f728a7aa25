#include <array>

#include "core/flow/flow_writer.h"
#include "core/flow/sender.h"

namespace neap::core {
namespace {

// So many flows take turns at a time. The next ones follow when all of those are done.
constexpr size_t kFlowsPerRound = 16;
// For the whole node, so that timing costs the same however many messages and flows there are.
constexpr Duration kLatencySampleInterval = kMillisecond;

}  // namespace

bool Sender::Build(FrameBuilder& builder, OwedAcks& acks) {
  if (urgent_.empty()) [[likely]]
    return BuildFrom(bulk_, SIZE_MAX, builder, acks);
  if (!may_overtake()) {
    // Bulk's one frame has a write to itself, since a link may take only the first frames of one.
    if (!BuildFrom(bulk_, 1, builder, acks) || !builder.empty()) return false;
    overtaken_ = 0;
  }
  return BuildFrom(urgent_, SIZE_MAX, builder, acks) && BuildFrom(bulk_, SIZE_MAX, builder, acks);
}

bool Sender::BuildFrom(List<SendFlow>& flows, size_t max_frames, FrameBuilder& builder,
                       OwedAcks& acks) {
  const auto write = [&](FlowWriter & writer) __attribute__((always_inline)) {
    Receipt& receipt = builder.Open();
    FrameHeader header;
    Body* body = writer.Write(builder, header);
    // A blocked sender, or one that is closing, has nothing else to wait for.
    if (writer.at_end() && (waiter_count() != 0 || peer_.closing())) AskForAck(header);
    acks.AttachNext(header, receipt);
    receipt.flow = &writer.flow();
    receipt.cursor = writer.cursor();
    builder.Finish(header, body);
  };

  if (flows.empty()) return true;
  // One flow is the rule, and its writer can then live in registers.
  if (++flows.begin() == flows.end()) [[likely]] {
    FlowWriter writer(*flows.front(), shared_.flow_window, builder.terms().credit);
    for (bool first = true;; first = false) {
      if (!writer.Prepare()) {
        if (first) writer.flow().active_hook.Unlink();
        return true;
      }
      if (!builder.HasRoom() || max_frames-- == 0) return false;
      write(writer);
    }
  }

  // Uninitialised, because few of them are used.
  union Writers {
    Writers() {}  // NOLINT(modernize-use-equals-default,*-member-init)
    std::array<FlowWriter, kFlowsPerRound> all;
  } writers;
  for (auto next = flows.begin(); next != flows.end();) {
    size_t count = 0;
    for (; next != flows.end() && count < kFlowsPerRound; ++next) {
      SendFlow& flow = *next;
      auto* writer =
          new (&writers.all[count]) FlowWriter(flow, shared_.flow_window, builder.terms().credit);
      if (writer->Prepare()) {
        ++count;
      } else {
        flow.active_hook.Unlink();
      }
    }
    for (size_t index = 0; count != 0; index = index + 1 < count ? index + 1 : 0) {
      if (!builder.HasRoom() || max_frames-- == 0) return false;
      write(writers.all[index]);
      if (!writers.all[index].Prepare() && index != --count)
        writers.all[index] = writers.all[count];
    }
  }
  return true;
}

void Sender::OnTransmitted(SendFlow& flow, const Cursor& cursor, FrameType type) {
  if (type == FrameType::kRetire) [[unlikely]] {
    flow.stage = SendFlow::Stage::kRetiring;
    return flow.active_hook.Unlink();
  }
  const uint64_t before = flow.cursor.announced;
  const uint64_t after = cursor.announced + (cursor.begun ? 1 : 0);
  if (type == FrameType::kPacked || type == FrameType::kBegin || type == FrameType::kHandOver) {
    if (before < flow.transmitted) {
      env().stats.messages_resent.Add(std::min(after, flow.transmitted) - before);
    }
    if (env().now >= shared_.next_latency_sample && after > flow.transmitted) [[unlikely]]
      TimeAck(flow);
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
  if (flow.has_more()) TurnsOf(flow).PushBack(flow.active_hook);
}

// Times the ack of the first message that no link has carried before.
void Sender::TimeAck(SendFlow& flow) {
  if (flow.timed_since != kNever) return;
  // The pass's time will not do: a flush comes before it is read, or between two passes.
  flow.timed_since = env().memory.clock().Now();
  flow.timed = static_cast<uint32_t>(flow.transmitted);
  shared_.next_latency_sample = flow.timed_since + kLatencySampleInterval;
}

}  // namespace neap::core
