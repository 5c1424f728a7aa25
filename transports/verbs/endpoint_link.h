// The core's handle on an endpoint. It does nothing once the two have parted.
#ifndef NEAP_TRANSPORTS_VERBS_ENDPOINT_LINK_H_
#define NEAP_TRANSPORTS_VERBS_ENDPOINT_LINK_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "core/link/link.h"
#include "transports/kinds.h"
#include "transports/verbs/endpoint.h"

namespace neap::transports::verbs {

class Endpoint::Link final : public core::Link, private core::DirectAccess {
 public:
  ~Link() override { Close(); }

  using core::Link::handler;
  core::TransportKind kind() const override { return kVerbs; }
  core::LinkLimits limits() const override {
    return {.frame_size = frame_size, .fragment_size = frame_size, .sizes_are_tight = true};
  }
  void ExpectSeals() override { sealed = true; }
  core::Room room() const override {
    return endpoint == nullptr ? core::Room() : endpoint->sends_.room(frame_size);
  }
  size_t Write(std::span<const core::OutFrame> frames) override {
    return endpoint == nullptr ? 0 : endpoint->Write(frames);
  }
  void LetGo(const core::Body& body) override {
    if (endpoint != nullptr) endpoint->sends_.LetGo(body);
  }
  void KeepQueuesShort() override {
    if (endpoint != nullptr) endpoint->sends_.KeepShort();
  }
  core::DirectAccess* direct() override {
    return endpoint != nullptr && endpoint->reads_.usable() ? this : nullptr;
  }
  void Close() override {
    if (endpoint != nullptr) endpoint->Close();
  }

  Endpoint* endpoint = nullptr;
  uint32_t frame_size = 0;
  bool sealed = false;

 private:
  std::optional<core::RemoteKey> Grant(uint64_t exposure, core::Segment range,
                                       uint32_t flags) override {
    return endpoint == nullptr ? std::nullopt : endpoint->Expose(exposure, range, flags);
  }
  void Withdraw(uint64_t exposure) override {
    if (endpoint != nullptr) endpoint->Withdraw(exposure);
  }
  bool Move(uint64_t transfer, bool write, core::Body& local, core::RemoteKey remote) override {
    return endpoint != nullptr && endpoint->Move(transfer, write, local, remote);
  }
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_ENDPOINT_LINK_H_
