#include "tests/sim/device.h"

#include <cstring>

#include "tests/sim/realm.h"

namespace neap::sim {
namespace {

constexpr size_t kPacketSize = 16 * core::kKiB;
constexpr uint64_t kUnableOdds = 16;

}  // namespace

std::optional<core::RemoteKey> Device::Grant(uint64_t exposure, core::Segment range,
                                             uint32_t flags) {
  const Realm realm(Realm::kTest);
  if (!grants_.contains(exposure)) {
    if (dice().OneIn(kUnableOdds)) return std::nullopt;
    grants_[exposure] = {range, flags, ++last_key_};
  }
  return core::RemoteKey{0, grants_[exposure].key};
}

bool Device::Move(uint64_t transfer, bool write, core::Body& local, core::RemoteKey remote) {
  const Realm realm(Realm::kTest);
  if (dice().OneIn(kUnableOdds)) return false;
  jobs_.push_back({transfer, write, core::BodyRef(local), remote, 0});
  if (jobs_.size() == 1) Request();
  return true;
}

void Device::Send(const Packet& packet, const std::string& bytes) {
  if (wire_.pipes[direction_].closed) return;
  network_.Push(wire_.device_pipes[direction_],
                std::string(reinterpret_cast<const char*>(&packet), sizeof packet) + bytes);
}

void Device::Request() {
  const Job& job = jobs_.front();
  const size_t size = std::min(kPacketSize, job.local->size() - job.done);
  std::string bytes(job.write ? size : 0, '\0');
  const core::Segment to{bytes.data(), bytes.size()};
  core::CopySegments({&to, 1}, 0, job.local->segments(), job.done, bytes.size());
  Send({job.write ? Kind::kWrite : Kind::kRead,
        {job.remote.address + job.done, job.remote.key},
        size},
       bytes);
}

void Device::Serve(const Packet& request, const std::string& bytes) {
  const bool write = request.kind == Kind::kWrite;
  for (const auto& [exposure, granted] : grants_) {
    if (granted.key != request.remote.key ||
        (granted.flags & (write ? NEAP_EXPOSE_WRITE : NEAP_EXPOSE_READ)) == 0 ||
        request.remote.address + request.size > granted.range.size) {
      continue;
    }
    char* place =
        static_cast<char*>(const_cast<void*>(granted.range.data)) + request.remote.address;
    bytes.copy(place, bytes.size());
    return Send({Kind::kDone, {}, request.size}, std::string(place, write ? 0 : request.size));
  }
  // An access error is the end of a queue pair. The link may hear of that first.
  Send({Kind::kDenied});
  for (Pipe& pipe : wire_.pipes) network_.Shut(pipe);
}

void Device::TakePacket(core::LinkHandler& handler) {
  Packet packet{};
  std::memcpy(&packet, in().packets.front().bytes.data(), sizeof packet);
  const std::string bytes = in().packets.front().bytes.substr(sizeof packet);
  in().packets.pop_front();
  if (packet.kind == Kind::kRead || packet.kind == Kind::kWrite) return Serve(packet, bytes);

  Job& job = jobs_.front();
  const core::Segment from{bytes.data(), bytes.size()};
  core::CopySegments(job.local->segments(), job.done, {&from, 1}, 0, bytes.size());
  job.done += packet.size;
  core::Moved result = packet.kind == Kind::kDenied ? core::Moved::kDenied : core::Moved::kAll;
  if (result == core::Moved::kAll && job.done != job.local->size()) {
    if (!dice().OneIn(4 * kUnableOdds)) return Request();
    result = core::Moved::kUnable;
  }
  const uint64_t transfer = job.transfer;
  jobs_.pop_front();
  if (!jobs_.empty()) Request();
  handler.OnMoved(transfer, result);
}

// What it has sent may still arrive.
void Device::Close() {
  grants_.clear();
  jobs_.clear();
}

}  // namespace neap::sim
