#ifndef NEAP_CORE_FLOW_RECORD_READER_H_
#define NEAP_CORE_FLOW_RECORD_READER_H_

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "core/flow/batch.h"
#include "core/wire/wire.h"

namespace neap::core {

// Walks the messages of a packed frame without copying their payloads. The bytes may change under
// it, in shared memory, so each length is read once and then checked.
class RecordReader {
 public:
  RecordReader(Segments payload, size_t length) : next_(payload.data()), remaining_(length) {}

  // For a record that lies in one piece.
  static RecordHeader HeaderAt(const void* bytes) {
    RecordHeader record;
    std::memcpy(&record, bytes, sizeof record);
    asm("" : "+r"(record));  // Keeps the compiler from reading the fields afresh later.
    return record;
  }

  bool done() const { return remaining_ == 0; }

  // False if the record does not fit the frame.
  [[nodiscard, gnu::always_inline]] bool ReadHeader(RecordHeader& record) {
    if (left_ >= sizeof record) [[likely]] {
      record = HeaderAt(Advance(sizeof record));
    } else {
      if (remaining_ < sizeof record) return false;
      RecordHeader pieced;
      CopyOut(reinterpret_cast<std::byte*>(&pieced), sizeof pieced);
      record = HeaderAt(&pieced);
    }
    return record.header_size <= NEAP_MAX_HEADER &&
           size_t{record.header_size} + record.payload_size <= remaining_;
  }

  // Points `event` at the bytes of the record whose header was just read.
  [[gnu::always_inline]] void ReadBytes(const RecordHeader& record, Batch& batch,
                                        neap_event& event) {
    event.remote_port = record.source_port;
    event.header_size = record.header_size;
    event.payload_size = record.payload_size;
    event.payload = batch.next_segment();
    if (size_t{record.header_size} + record.payload_size <= left_) [[likely]] {
      event.header = Advance(record.header_size);
      event.segment_count = record.payload_size != 0 ? 1 : 0;
      batch.AddSegment(Advance(record.payload_size), record.payload_size);
      return;
    }
    if (record.header_size != 0) Refill();
    if (record.header_size <= left_) {
      event.header = Advance(record.header_size);
    } else {
      std::byte* header = batch.AddScratch(record.header_size);
      CopyOut(header, record.header_size);
      event.header = header;
    }
    event.segment_count = 0;
    for (size_t size = record.payload_size; size != 0; ++event.segment_count) {
      Refill();
      const size_t piece = std::min(size, left_);
      batch.AddSegment(Advance(piece), piece);
      size -= piece;
    }
  }

 private:
  const std::byte* Advance(size_t size) {
    const std::byte* start = data_;
    data_ += size;
    left_ -= size;
    remaining_ -= size;
    return start;
  }

  [[gnu::always_inline]] void Refill() {
    for (; left_ == 0; ++next_) {
      data_ = static_cast<const std::byte*>(next_->data);
      left_ = std::min(next_->size, remaining_);
    }
  }

  [[gnu::always_inline]] void CopyOut(std::byte* out, size_t size) {
    while (size != 0) {
      Refill();
      const size_t piece = std::min(size, left_);
      std::memcpy(out, Advance(piece), piece);
      out += piece;
      size -= piece;
    }
  }

  const Segment* next_;
  const std::byte* data_ = nullptr;
  size_t left_ = 0;   // In the current segment.
  size_t remaining_;  // In the frame.
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_RECORD_READER_H_
