#include "tools/bench/relay.h"

#include <isa-l/crc.h>
#include <sys/socket.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <thread>

#include "tools/bench/harness.h"

namespace neap::bench {
namespace {

// Of a frame's header, as docs/wire.md lays it out.
constexpr size_t kTypeAt = 0;
constexpr size_t kFlagsAt = 1;
constexpr size_t kLengthAt = 4;
constexpr size_t kCreditFlagsAt = 26;
constexpr size_t kCreditAt = 28;
constexpr size_t kCrcAt = 36;
constexpr size_t kHeaderSize = 40;
constexpr uint8_t kStatusType = 6;
constexpr uint8_t kPausedFlag = 1;
constexpr uint8_t kLeasedFlag = 1;

// Far more than a flow's window, and far less than where the counts wrap.
constexpr uint32_t kForgedCredit = 256 * kMiB;

using Header = std::array<uint8_t, kHeaderSize>;

void Forge(Header& status) {
  status[kFlagsAt] &= ~kPausedFlag;
  status[kCreditFlagsAt] |= kLeasedFlag;
  uint32_t credit = 0;
  std::memcpy(&credit, &status[kCreditAt], sizeof credit);
  credit += kForgedCredit;
  std::memcpy(&status[kCreditAt], &credit, sizeof credit);
  const uint32_t crc = ~crc32_iscsi(status.data(), kCrcAt, UINT32_MAX);
  std::memcpy(&status[kCrcAt], &crc, sizeof crc);
}

bool Copy(int from, int to, size_t size) {
  std::array<char, 64 * kKiB> buffer;
  while (size > 0) {
    const ssize_t got = recv(from, buffer.data(), std::min(size, buffer.size()), 0);
    if (got <= 0 || send(to, buffer.data(), got, MSG_NOSIGNAL) != got) return false;
    size -= got;
  }
  return true;
}

bool CopyFrame(int from, int to) {
  Header header;
  if (recv(from, header.data(), kHeaderSize, MSG_WAITALL) != kHeaderSize) return false;
  if (header[kTypeAt] == kStatusType) Forge(header);
  uint32_t length = 0;
  std::memcpy(&length, &header[kLengthAt], sizeof length);
  return send(to, header.data(), kHeaderSize, MSG_NOSIGNAL) == kHeaderSize &&
         Copy(from, to, length);
}

}  // namespace

void RelayWithoutFlowControl(uint16_t server_port) {
  uint16_t port = 0;
  const int listener = Listen(port);
  std::printf("127.0.0.1:%d\n", port);
  std::fflush(stdout);
  for (;;) {
    const int client = Accept(listener);
    const int server = Dial(server_port);
    std::thread([=] {
      Copy(client, server, SIZE_MAX);
      shutdown(server, SHUT_RDWR);
    }).detach();
    std::thread([=] {
      while (CopyFrame(server, client)) continue;
      shutdown(client, SHUT_RDWR);
    }).detach();
  }
}

}  // namespace neap::bench
