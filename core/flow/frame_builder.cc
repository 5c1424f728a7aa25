#include "core/flow/frame_builder.h"

namespace neap::core {

void FrameBuilder::ReferToFragment(const Body& body, size_t offset) {
  ForEachPiece(body.segments(), offset,
               std::min<size_t>(terms_.fragment_size, body.size() - offset),
               [&](const std::byte* data, size_t size) {
                 if (segments_left() > 2) Refer(data, size);
               });
}

bool FrameBuilder::AddTransferFragments(uint64_t id, bool write, Body& body, size_t offset) {
  while (offset != body.size()) {
    if (!HasRoom()) return false;
    Open().one_sided = true;
    ReferToFragment(body, offset);
    const TransferFragment fragment{id, write, static_cast<uint32_t>(offset)};
    offset += length();
    Finish(fragment.ToHeader(), &body);
  }
  return true;
}

void FrameBuilder::Finish(FrameHeader header, Body* body) {
  header.length = static_cast<uint32_t>(length());
  EndRun();
  const Segments segments(&segments_[first_segment_], segment_count_ - first_segment_);
  if (terms_.checksums && header.length != 0) {
    Crc crc;
    ForEachPiece(segments, kFrameHeaderSize, header.length,
                 [&](const std::byte* data, size_t size) { crc.Add(data, size); });
    header.payload_crc = crc.value();
  }
  if (terms_.header_checksums) header.header_crc = HeaderCrc(header);
  std::memcpy(header_, &header, sizeof header);

  const size_t size = kFrameHeaderSize + header.length;
  receipts_[frame_count_].type = header.type;
  frames_[frame_count_++] = {segments, size, body, OffsetOf(header)};
  size_ += size;
}

}  // namespace neap::core
