// One end of a link's direct access, as an RDMA adapter would give it: it moves bytes a packet at a
// time beside the frames, knows only keys, and sometimes cannot register memory.
#ifndef NEAP_TESTS_SIM_DEVICE_H_
#define NEAP_TESTS_SIM_DEVICE_H_

#include <cstdint>
#include <deque>
#include <map>

#include "core/link/link.h"
#include "core/link/link_memory.h"
#include "tests/sim/network.h"

namespace neap::sim {

class Device final : public core::DirectAccess {
 public:
  // The wire must outlive it. `direction` names the pipe that this end writes to.
  Device(Network& network, Wire& wire, int direction)
      : network_(network), wire_(wire), direction_(direction) {}

  std::optional<core::RemoteKey> Grant(uint64_t exposure, core::Segment range,
                                       uint32_t flags) override;
  void Withdraw(uint64_t exposure) override { grants_.erase(exposure); }
  bool Move(uint64_t transfer, bool write, core::Body& local, core::RemoteKey remote) override;

  Time NextArrival() const { return network_.NextArrival(in()); }
  void TakePacket(core::LinkHandler& handler);
  void Close();

 private:
  struct Granted {
    core::Segment range;
    uint32_t flags;
    uint32_t key;
  };
  struct Job {
    uint64_t transfer;
    bool write;
    core::BodyRef local;
    core::RemoteKey remote;
    size_t done;
  };
  enum class Kind : uint8_t { kRead, kWrite, kDone, kDenied };
  // The bytes of a write, or of the reply to a read, follow.
  struct Packet {
    Kind kind;
    core::RemoteKey remote;
    size_t size;
  };

  Dice& dice() const { return wire_.ends[direction_]; }
  Pipe& in() const { return wire_.device_pipes[1 - direction_]; }
  void Send(const Packet& packet, const std::string& bytes = {});
  void Request();
  void Serve(const Packet& request, const std::string& bytes);

  Network& network_;
  Wire& wire_;
  const int direction_;
  uint32_t last_key_ = 0;
  std::map<uint64_t, Granted> grants_;
  std::deque<Job> jobs_;  // The first has a packet under way.
};

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_DEVICE_H_
