// One end of a simulated link, played by a test frame by frame.
#ifndef NEAP_TESTS_SIM_PLAYED_LINK_H_
#define NEAP_TESTS_SIM_PLAYED_LINK_H_

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "core/wire/wire.h"
#include "tests/sim/network.h"

namespace neap::core {

template <typename T>
std::string BytesOf(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// `size` bytes of an endless pattern, from `start` on.
inline std::string PatternAt(uint64_t start, size_t size) {
  constexpr size_t kPeriod = 251;
  static const std::string period = [] {
    std::string bytes;
    while (bytes.size() < kPeriod) bytes += static_cast<char>(bytes.size());
    return bytes;
  }();
  std::string bytes = period;
  while (bytes.size() < kPeriod + size) bytes += bytes;
  return bytes.substr(start % kPeriod, size);
}

struct Frame {
  // The frame at the front of `bytes`, which has to be whole.
  static Frame Parse(std::string_view bytes) {
    Frame frame;
    NEAP_ASSERT(bytes.size() >= kFrameHeaderSize);
    std::memcpy(&frame.header, bytes.data(), kFrameHeaderSize);
    frame.payload = bytes.substr(kFrameHeaderSize, frame.header.length);
    NEAP_ASSERT(frame.payload.size() == frame.header.length);
    return frame;
  }

  // With the right length and checksums.
  std::string Sealed() const {
    FrameHeader sealed = header;
    Crc crc;
    crc.Add(payload.data(), payload.size());
    sealed.length = payload.size();
    sealed.payload_crc = crc.value();
    sealed.header_crc = HeaderCrc(sealed);
    return BytesOf(sealed) + payload;
  }

  FrameHeader header;
  std::string payload;
};

class PlayedLink {
 public:
  // The test is the dialler if `direction` is 0, and else the listener.
  PlayedLink(sim::Network& network, std::shared_ptr<sim::Wire> wire, int direction)
      : network_(&network), wire_(std::move(wire)), direction_(direction) {}

  void Write(std::string bytes) { network_->Send(*wire_, direction_, std::move(bytes)); }
  void Write(const Frame& frame) { Write(frame.Sealed()); }
  void Cut() { network_->Shut(wire_->pipes[direction_]); }
  bool closed() const { return wire_->pipes[0].closed || wire_->pipes[1].closed; }

  // What the node has written since the last call. While `stalled`, that frees no room for it.
  std::vector<Frame> Read() {
    sim::Pipe& pipe = wire_->pipes[1 - direction_];
    std::vector<Frame> frames;
    for (; !pipe.packets.empty(); pipe.packets.pop_front()) {
      for (std::string_view bytes = pipe.packets.front().bytes; !bytes.empty();) {
        const FrameHeader& header = frames.emplace_back(Frame::Parse(bytes)).header;
        NEAP_ASSERT(header.header_crc == HeaderCrc(header));
        bytes.remove_prefix(kFrameHeaderSize + header.length);
      }
    }
    if (!stalled) pipe.size = 0;
    return frames;
  }

  bool stalled = false;

 private:
  sim::Network* network_;
  std::shared_ptr<sim::Wire> wire_;
  int direction_;
};

}  // namespace neap::core

#endif  // NEAP_TESTS_SIM_PLAYED_LINK_H_
