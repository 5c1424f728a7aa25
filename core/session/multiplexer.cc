#include "core/session/multiplexer.h"

#include <algorithm>
#include <array>
#include <utility>

namespace neap::core {
namespace {

using Signal = Multiplexer::Signal;

constexpr std::array<std::pair<Signal, FrameType>, 4> kSignalFrames = {{
    {Signal::kSynced, FrameType::kSynced},
    {Signal::kProbe, FrameType::kProbe},
    {Signal::kProbeReply, FrameType::kProbeReply},
    {Signal::kGoodbye, FrameType::kGoodbye},
}};

}  // namespace

OneSided* Multiplexer::MakeOneSided(OneSided::Shared& shared) {
  if (!one_sided_) one_sided_ = shared.env.memory.New<OneSided>(shared, peer(), sender_);
  return one_sided_.get();
}

void Multiplexer::OnHandOver(const FrameHeader& header, Segments payload, BlockPtr block) {
  if (ReceiveFlow* flow = Acknowledge(header))
    receiver_.OnHandOver(*flow, HandOverFrame::From(header), payload, std::move(block));
}

void Multiplexer::OnFlowFrame(const FrameHeader& header, Segments payload) {
  ReceiveFlow* flow = Acknowledge(header);
  if (flow == nullptr) return;
  if (header.type == FrameType::kBegin) {
    receiver_.OnBegin(*flow, BeginFrame::From(header), payload);
  } else if (header.type == FrameType::kSkip) {
    receiver_.OnSkip(*flow, SkipFrame::From(header));
  } else if (header.type == FrameType::kWant) {
    receiver_.OnWant(*flow, WantFrame::From(header));
  } else {
    receiver_.OnRetire(*flow);
  }
}

Body* Multiplexer::Target(const FrameHeader& header) {
  if (!IsOfTransfer(header)) return receiver_.StartFragment(FragmentFrame::From(header));
  return one_sided_ ? one_sided_->Target(TransferFragment::From(header)) : nullptr;
}

void Multiplexer::OnPlaced(const FrameHeader& header) {
  if (IsOfTransfer(header)) {
    peer().NoteProgress();
    one_sided_->OnPlaced(TransferFragment::From(header));
  } else if (ReceiveFlow* flow = Acknowledge(header)) {
    receiver_.OnPlaced(*flow, FragmentFrame::From(header));
  }
}

// A fragment is dropped because it is not wanted, and any other frame for lack of memory.
void Multiplexer::OnDropped(const FrameHeader& header) {
  if (IsOfTransfer(header)) {
    if (header.type != FrameType::kFragment) peer().CloseLinkForMemory("a transfer");
    return;
  }
  ReceiveFlow* flow = Acknowledge(header);
  if (flow == nullptr) return;
  if (header.type == FrameType::kPacked) {
    const PackedFrame packed = PackedFrame::From(header);
    receiver_.OnLost(*flow, packed.first, packed.count, packed.weight());
  } else if (header.type == FrameType::kBegin || header.type == FrameType::kHandOver) {
    const BeginFrame begin =
        header.type == FrameType::kBegin ? BeginFrame::From(header) : HandOverFrame::From(header);
    receiver_.OnLost(*flow, begin.sequence, 1, begin.weight());
  }
}

bool Multiplexer::Build(FrameBuilder& builder, bool synced) {
  // Statuses go first, because kSynced and kGoodbye say that all of them have been sent.
  if (!receiver_.BuildStatuses(builder)) return false;
  if (signals_ != 0) [[unlikely]] {
    for (const auto& [signal, type] : kSignalFrames) {
      if ((signals_ & static_cast<uint8_t>(signal)) == 0) continue;
      if (!builder.HasRoom()) return false;
      builder.Open();
      builder.Finish({.type = type});
    }
  }
  if (peer().phase() == PeerState::Phase::kLeaving) return true;
  OwedAcks acks = receiver_.owed_acks();
  if (synced) {
    const bool complete =
        one_sided_ ? one_sided_->Build(builder, sender_, acks) : sender_.Build(builder, acks);
    if (!complete) return false;
  }
  return Receiver::BuildAcks(acks, builder, peer().lazy_acks_due() || !builder.empty());
}

void Multiplexer::OnTaken(const Receipt& receipt, const OutFrame& frame) {
  if (receipt.one_sided) return one_sided_->OnTaken(frame, sender_);
  if (receipt.acked != nullptr) receiver_.OnTold(*receipt.acked);
  if (receipt.flow != nullptr) {
    if (one_sided_ && receipt.flow->id.lane() == Lane::kBulk) one_sided_->OnBulkMessageTaken();
    sender_.OnTransmitted(*receipt.flow, receipt.cursor, receipt.type);
    return;
  }
  for (const auto& [signal, type] : kSignalFrames) {
    if (receipt.type == type) signals_ &= ~static_cast<uint8_t>(signal);
  }
}

void Multiplexer::OnNewLink() {
  sender_.OnNewLink();
  if (one_sided_) one_sided_->OnNewLink();
  receiver_.OnNewLink();
  signals_ = 0;
  Raise(Signal::kSynced);
  if (peer().phase() == PeerState::Phase::kLeaving) Raise(Signal::kGoodbye);
}

Time Multiplexer::Expire() {
  const Time next = sender_.Expire();
  return one_sided_ ? std::min(next, one_sided_->transfers.Expire()) : next;
}

bool Multiplexer::Cancel(uint16_t port, uint64_t tag) {
  const bool message = sender_.Cancel(port, tag);
  const bool transfer = one_sided_ && one_sided_->transfers.Cancel(port, tag);
  return message || transfer;
}

void Multiplexer::StopTaking() {
  receiver_.Stop();
  sender_.ForgetWaiters();
  if (one_sided_) one_sided_->transfers.ForgetWaiters();
}

void Multiplexer::GiveUpAll(neap_status cause, bool certain) {
  if (one_sided_) one_sided_->transfers.GiveUpAll(cause);
  sender_.GiveUpAll(cause, certain);
}

}  // namespace neap::core
