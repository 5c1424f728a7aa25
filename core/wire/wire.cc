#include "core/wire/wire.h"

#include <isa-l/crc.h>

namespace neap::core {

void Crc::Add(const void* data, size_t size) {
  // ISA-L's prototype lacks the const; no frame comes near 2 GiB.
  state_ = crc32_iscsi(static_cast<unsigned char*>(const_cast<void*>(data)), static_cast<int>(size),
                       state_);
}

uint32_t HeaderCrc(const FrameHeader& header) {
  Crc crc;
  crc.Add(&header, offsetof(FrameHeader, header_crc));
  return crc.value();
}

}  // namespace neap::core
