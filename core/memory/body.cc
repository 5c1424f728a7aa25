#include "core/memory/body.h"

namespace neap::core {

void CopySegments(Segments to, size_t to_offset, Segments from, size_t from_offset, size_t size) {
  const Segment* target = to.data();
  ForEachPiece(from, from_offset, size, [&](const std::byte* source, size_t left) {
    while (left != 0) {
      while (to_offset >= target->size) to_offset -= target++->size;
      const size_t piece = std::min(left, target->size - to_offset);
      std::memcpy(static_cast<std::byte*>(const_cast<void*>(target->data)) + to_offset, source,
                  piece);
      source += piece;
      to_offset += piece;
      left -= piece;
    }
  });
}

}  // namespace neap::core
