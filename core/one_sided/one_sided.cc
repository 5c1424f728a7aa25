#include "core/one_sided/one_sided.h"

#include <cstring>

namespace neap::core {
namespace {

// Fields that a short payload lacks read as zero.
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
    exposures.OnAsk(AskFrame::From(header), ReadPayload<AskPayload>(header, payload));
  } else if (header.type == FrameType::kAnswer) {
    transfers.OnAnswer(AnswerFrame::From(header), ReadPayload<KeyPayload>(header, payload));
  } else {
    exposures.OnFinish(FinishFrame::From(header).end);
  }
}

void OneSided::OnPlaced(const TransferFragment& fragment) {
  if (fragment.write) {
    exposures.OnPlaced(fragment);
  } else {
    transfers.OnPlaced(fragment);
  }
}

bool OneSided::Build(FrameBuilder& builder, Sender& sender, OwedAcks& acks) {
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
  if (header.type == FrameType::kAsk) return transfers.OnTaken(AskFrame::From(header));
  if (header.type == FrameType::kFinish) return transfers.OnTaken(FinishFrame::From(header));
  if (header.type == FrameType::kAnswer) return exposures.OnTaken(AnswerFrame::From(header));

  const TransferFragment fragment = TransferFragment::From(header);
  if (fragment.write) {
    transfers.OnTaken(fragment);
  } else {
    exposures.OnTaken(fragment);
  }
  messages_first_ = true;
  reads_first_ = fragment.write;
  sender.OnBulkTurn();
}

}  // namespace neap::core
