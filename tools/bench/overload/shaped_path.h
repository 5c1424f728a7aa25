#ifndef NEAP_TOOLS_BENCH_OVERLOAD_SHAPED_PATH_H_
#define NEAP_TOOLS_BENCH_OVERLOAD_SHAPED_PATH_H_

#include <array>
#include <optional>
#include <stdexcept>

#include "tools/bench/harness.h"

namespace neap::bench {

// Two network namespaces without names, joined by tun devices and a process that carries their
// packets at a rate and with a delay. So it needs no netem, and leaves nothing behind.
class ShapedPath {
 public:
  enum End { kReceiver, kSender };
  static constexpr std::array<const char*, 2> kHosts = {"192.0.2.1", "192.0.2.2"};

  struct Shape {
    double bits_per_second;
    double round_trip_seconds;
    int mtu;
  };

  // This user or this kernel cannot make one.
  class Unavailable : public std::runtime_error {
   public:
    using std::runtime_error::runtime_error;
  };

  explicit ShapedPath(const Shape& shape);

  // Moves the calling thread there.
  void Enter(End end) const;
  void CheckAlive() const { carrier_->CheckAlive(); }

 private:
  class Descriptor {
   public:
    Descriptor() = default;
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    ~Descriptor();

    int fd = -1;
  };

  void MakeEnd(End end, int mtu);

  std::array<Descriptor, 2> namespaces_;
  std::array<Descriptor, 2> devices_;
  std::optional<Process> carrier_;
};

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_OVERLOAD_SHAPED_PATH_H_
