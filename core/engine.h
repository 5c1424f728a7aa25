// The protocol of one node, with no socket, thread or clock of its own. neap.h gives the contract
// of each call.
//
// Ownership: the memory and the logger must outlive it, and so must the transports.
// Threading: owner thread only.
#ifndef NEAP_CORE_ENGINE_H_
#define NEAP_CORE_ENGINE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/base/address.h"
#include "core/base/config.h"
#include "core/base/status.h"
#include "core/context.h"
#include "core/link/link.h"

namespace neap::core {

struct SendRequest;

class Engine final : private Acceptor {
 public:
  // `transports` come best first. `random` makes ids, so outside of tests it must be unguessable.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(const Config& config, Memory& memory,
                                                        Logger& logger, Random random,
                                                        std::vector<Transport*> transports,
                                                        const PoolNames& pool_names);
  ~Engine();

  // With every transport that can, or with none. Returns the addresses with their real ports.
  absl::StatusOr<std::vector<Address>> Listen(std::span<const Address> addresses);
  void StopListening();
  void Close(Duration timeout);
  // Of `config`, only what a profile calls live may differ from before.
  absl::Status Reload(const Config& config, std::shared_ptr<const PoolFactory> factory);
  void Trim();
  bool closed() const { return closed_; }

  absl::Status Bind(uint16_t& port, const neap_port_options& options);
  bool IsBound(uint16_t port) { return FindBound(port) != nullptr; }
  neap_status Unbind(uint16_t port);
  neap_status Pause(uint16_t port, bool paused);
  neap_status Drain(uint16_t port, bool draining);
  neap_status GetPortStats(uint16_t port, neap_port_stats& stats);

  absl::StatusOr<neap_peer> Connect(const Address& address);
  neap_status Disconnect(neap_peer peer, Duration timeout);
  neap_status ResetLink(neap_peer peer);
  neap_status GetPeerInfo(neap_peer peer, neap_peer_info& info) const;

  neap_status Send(uint16_t port, neap_peer peer, uint16_t remote_port, const Segments& payload,
                   const neap_send_options& options);
  neap_status Cancel(uint16_t port, neap_peer peer, uint64_t tag);
  neap_status Keep(const neap_event* message, const neap_event*& kept);
  // Gives each message memory of its own before it is acknowledged, so that no Keep() can fail.
  void CopyEveryMessage() { context_.ports.CopyEveryMessage(); }
  bool has_budget_waiters() const { return !context_.budget_waiters.empty(); }

  neap_status AllocateBuffer(size_t size, void*& data);
  neap_status RegisterBuffer(Segment buffer);
  neap_status ReleaseBuffer(const void* data);
  neap_status Expose(neap_peer peer, Segment range, uint32_t flags, neap_cookie& cookie);
  neap_status Revoke(neap_peer peer, const neap_cookie& cookie);
  neap_status Transfer(uint16_t port, neap_peer peer, bool write, const AskPayload& ask,
                       Segments local, const neap_transfer_options& given);

  // A pass is BeginPass(), then the transports' descriptors, then EndPass().

  // Ends the previous batch, transmits, and lets the transports do what they can unprompted.
  void BeginPass();
  // Runs timers, and completes the batch. With `hurry` the next pass is taken to follow at once, so
  // messages are not held up for the rest.
  void EndPass(bool hurry);
  std::span<const neap_event> events() { return context_.batch.events(); }
  void Flush(size_t limit = SIZE_MAX);  // Stops once bulk has written about `limit` bytes.

  // Reads the clock. Needed after a sleep in mid-pass.
  Time UpdateTime() { return context_.now = context_.memory.clock().Now(); }
  Time now() const { return context_.now; }
  // Prepares for a sleep, until a descriptor is ready, the memory's waker runs, or NextTimer().
  // False if another pass has work to do already.
  bool Arm();
  Time NextTimer() const;

 private:
  Engine(const Config& config, Memory& memory, Logger& logger, Random random);

  bool Accept(std::unique_ptr<Link> link, const Address& from) override;
  absl::StatusOr<Address> ListenOn(const Address& address);
  neap_status CheckAndSend(uint16_t port, neap_peer peer, uint16_t remote_port,
                           const Segments& payload, const neap_send_options& options);
  static neap_status CheckSegments(Segments segments, size_t limit, size_t& size);
  neap_status CheckSend(uint16_t port, neap_peer peer, uint16_t remote_port, Segments payload,
                        const neap_send_options& options, SendRequest& request);
  Port* FindBound(uint16_t port);
  Connection* FindLive(neap_peer peer) const;
  void EndBatch();
  void Report();
  void RunTimers();
  void Maintain();

  Context context_;
  Time maintain_time_ = kNever;
  Time hurry_until_{};
  bool closed_ = false;
};

}  // namespace neap::core

#endif  // NEAP_CORE_ENGINE_H_
