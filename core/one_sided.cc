#include "core/one_sided.h"

#include <cstring>

namespace neap::core {
namespace {

// What a shorter payload lacks is zero.
template <typename Payload>
Payload ReadPayload(const FrameHeader& header, Segments from) {
  Payload payload;
  const Segment to{&payload, sizeof payload};
  CopySegments({&to, 1}, 0, from, 0, std::min<size_t>(header.length, sizeof payload));
  return payload;
}

}  // namespace

void OneSided::OnFrame(const FrameHeader& header, Segments payload) {
  if (header.type == FrameType::kAsk) {
    exposures.OnAsk(header, ReadPayload<AskPayload>(header, payload));
  } else if (header.type == FrameType::kAnswer) {
    transfers.OnAnswer(header, ReadPayload<KeyPayload>(header, payload));
  } else {
    exposures.OnFinish(header.sequence);
  }
}

bool OneSided::Build(FrameBuilder& builder, Sender& sender, List<ReceiveFlow>::Iterator& acks) {
  if (!exposures.BuildAnswers(builder) || !transfers.BuildAsks(builder)) return false;
  if (sender.may_overtake() || (messages_first_ && sender.has_bulk())) {
    return sender.Build(builder, acks) && BuildData(builder);
  }
  return BuildData(builder) && sender.Build(builder, acks);
}

bool OneSided::BuildData(FrameBuilder& builder) {
  return reads_first_ ? exposures.BuildData(builder) && transfers.BuildData(builder)
                      : transfers.BuildData(builder) && exposures.BuildData(builder);
}

void OneSided::OnTaken(const OutFrame& frame, Sender& sender) {
  FrameHeader header;
  std::memcpy(&header, frame.segments.front().data, sizeof header);
  const bool fragment = header.type == FrameType::kFragment;
  const bool as_owner =
      fragment ? (header.flags & kOfRead) != 0 : header.type == FrameType::kAnswer;
  as_owner ? exposures.OnTaken(header) : transfers.OnTaken(header);
  if (!fragment) return;
  messages_first_ = true;
  reads_first_ = !as_owner;
  sender.OnBulkTurn();
}

}  // namespace neap::core
