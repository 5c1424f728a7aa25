// A trial link: past its handshake, it carries only probes until the dialler promotes it.
#include "core/channel.h"
#include "core/connection.h"

namespace neap::core {

bool Channel::WriteControl(const FrameHeader& header) {
  if (blocked_) return false;
  FrameBuilder& builder = context_.builder;
  builder.Reset(terms_, {});
  builder.Open();
  builder.Finish(header);
  return Write(builder.frames()) == 1;
}

void Channel::SendOnTrial(FrameType type) {
  unsent_ = WriteControl({.type = type}) ? FrameType{} : type;
}

bool Channel::SendPromotion(uint64_t generation, bool failback) {
  return WriteControl({.type = FrameType::kPromote,
                       .sequence = generation,
                       .detail = static_cast<uint16_t>(failback)});
}

void Channel::EndTrial() {
  trial_ = false;
  state_ = State::kOpen;
  handshake_deadline_ = After(context_.now, context_.config.link_timeout);
}

const char* Channel::FindTrialFault(const FrameHeader& header) const {
  if (limits_.checksums && header.header_crc != HeaderCrc(header)) {
    return "a frame's header fails its checksum";
  }
  const bool expected =
      dialled_ ? header.type == FrameType::kProbeReply
               : header.type == FrameType::kProbe || header.type == FrameType::kPromote;
  return expected && header.length == 0 ? nullptr : "a trial link carries more than probes";
}

void Channel::OnTrialFrame(const FrameHeader& header) {
  if (header.type == FrameType::kProbeReply) {
    connection_->pathfinder()->OnAnswer(*this);
  } else if (header.type == FrameType::kProbe) {
    handshake_deadline_ = After(context_.now, context_.config.peer_timeout);
    SendOnTrial(FrameType::kProbeReply);
  } else {
    connection_->OnPromoted(*this, header.sequence, /*failback=*/header.detail != 0);
  }
}

}  // namespace neap::core
