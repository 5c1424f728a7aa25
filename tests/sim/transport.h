// A node's end of the simulated network. It decodes streams with the same code as TCP.
#ifndef NEAP_TESTS_SIM_TRANSPORT_H_
#define NEAP_TESTS_SIM_TRANSPORT_H_

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "core/base/list.h"
#include "core/link/link.h"
#include "core/link/link_memory.h"
#include "tests/sim/network.h"
#include "transports/stream_decoder.h"

namespace neap::sim {

class Transport final : public core::Transport {
 public:
  // `frame_size` stands for the fragment size of a ring. Whatever `kind` says, all behave alike,
  // but that verbs has direct access, and shm says that it cannot fail silently.
  Transport(Network& network, uint16_t host, core::LinkMemory memory, size_t frame_size,
            core::TransportKind kind)
      : network_(network), host_(host), kind_(kind), memory_(memory), frame_size_(frame_size) {}
  ~Transport() override { Recycle(); }

  core::TransportKind kind() const override { return kind_; }
  const char* name() const override { return transports::NameOf(kind_); }
  absl::StatusOr<core::Address> Listen(const core::Address& address,
                                       core::Acceptor& acceptor) override;
  void StopListening() override;
  absl::StatusOr<std::unique_ptr<core::Link>> Dial(const core::Address& address,
                                                   uint64_t dialler_id) override;
  void Recycle() final;
  core::Polled Progress() override;
  void CatchUp() override;
  bool Arm() override { return NextArrival() > network_.now(); }
  Time Maintain(Time /*now*/) override { return core::kNever; }

  // When Progress() has something to do.
  Time NextArrival() const;
  void Knock(std::shared_ptr<Wire> wire) { backlog_.push_back(std::move(wire)); }

 private:
  class Link;

  std::vector<Link*> InSomeOrder();

  Network& network_;
  const uint16_t host_;
  const core::TransportKind kind_;
  core::LinkMemory memory_;
  const size_t frame_size_;
  core::Acceptor* acceptor_ = nullptr;
  std::deque<std::shared_ptr<Wire>> backlog_;
  core::List<Link> busy_;            // The others have nothing under way, and cost a pass nothing.
  std::deque<std::string> buffers_;  // What the batch points into.
  transports::StreamBuffers stream_buffers_{memory_};
};

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_TRANSPORT_H_
