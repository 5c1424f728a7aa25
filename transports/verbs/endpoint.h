#ifndef NEAP_TRANSPORTS_VERBS_ENDPOINT_H_
#define NEAP_TRANSPORTS_VERBS_ENDPOINT_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "core/base/address.h"
#include "core/base/list.h"
#include "core/link/link.h"
#include "core/memory/slab.h"
#include "transports/verbs/cm_event.h"
#include "transports/verbs/common.h"
#include "transports/verbs/grants.h"
#include "transports/verbs/link_queue.h"
#include "transports/verbs/move_queue.h"
#include "transports/verbs/send_queue.h"
#include "transports/verbs/window.h"

namespace neap::transports::verbs {

class Device;

// A queue pair and its connection, behind a core::Link.
//
// Ownership: its device owns it, and keeps it for a moment after the link has gone: first so that
//   the last frames leave, then so that the queue pair gives back a receive that it had taken.
// Only OnEvent(), Deliver() and Notify() call the link's handler.
class Endpoint final : public core::SlabObject {
 public:
  explicit Endpoint(Device& device);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  ~Endpoint();

  // The id is bound to this device.
  static absl::StatusOr<std::unique_ptr<core::Link>> Dial(Device& device, IdHandle id,
                                                          const core::Address& address,
                                                          uint64_t dialler_id);
  // Answers a connection request. Returns an error if this side was unable to take it.
  static absl::Status Accept(Device& device, IdHandle id, const CmEvent& request,
                             core::Acceptor& acceptor);

  void OnEvent(const CmEvent& event);

  // A completion for one of its SENDs, READs or WRITEs.
  void OnSent(const Send& send, ibv_wc_status status);
  // A receive has completed on its queue pair. True if it is wanted: Deliver() must then follow.
  bool OnReceived(ibv_wc_status status);
  void OnUpdate(const WindowUpdate& update, Time now);
  bool CanReceive() const;
  bool Insist();
  void Deliver(core::Segments buffer, size_t size, bool asks);
  // Sends the updates that the peer has asked for, unless frames have. False if any has to wait.
  bool Answer();
  // Asks the peer to use up that many receives of the link's own queue.
  void Recall(uint32_t receives);

  // The link is of no more use. The handler hears of it after the frames that came before. This
  // works without the heap, as all must that a completion leads to.
  void Break(std::string_view cause, std::string_view detail = {});
  void Notify();

 private:
  friend class Device;
  class Link;
  enum class State : uint8_t {
    kDialling,
    kRequested,  // The peer's request has not been answered yet.
    kAccepted,   // The peer may not be ready to receive yet.
    kOpen,
    kLingering,  // Closed, with frames still on their way.
    kDead,       // The queue pair is in the error state.
  };

  // Setting up.
  static absl::StatusOr<std::unique_ptr<Link>> Create(Device& device, IdHandle& id, State state);
  absl::Status CreateQueuePair();
  void OfferOptions();
  void AgreeOn(const CmEvent& theirs);
  bool MakeReady();
  rdma_conn_param Parameters(const Greeting& greeting) const;  // They point at it.
  void Follow(const CmEvent& event);
  void OnResponse(const CmEvent& event);
  void Open();
  bool Check(int result, const char* what);

  size_t Write(std::span<const core::OutFrame> frames);
  uint8_t Grant() const;
  std::optional<core::RemoteKey> Expose(uint64_t exposure, core::Segment range, uint32_t flags);
  void Withdraw(uint64_t exposure);
  bool Move(uint64_t transfer, bool write, core::Body& local, core::RemoteKey remote);
  void PostMoves(bool may_yield = false);
  void BreakOn(int error, const char* what);
  std::string_view cause() const;
  void Close();
  void Quiesce();
  void Detach();
  void Kill();
  bool HangUp();  // Kills it, and tells the peer. False if that has to wait.

  Device& device_;
  Link* link_ = nullptr;  // Null once the core has closed it, or has been told that it is closed.
  Window window_;
  SendQueue sends_;
  MoveQueue moves_;
  Grants grants_;
  std::unique_ptr<LinkQueue> receives_;  // Null if the device has a shared queue.
  QpHandle qp_;
  size_t qp_bytes_ = 0;  // What the budget is charged for it.
  IdHandle id_;
  uint64_t dialler_id_ = 0;
  State state_ = State::kDialling;
  ReadDepths reads_;
  bool peer_returns_receives_ = false;
  bool took_options_ = false;  // Those of the peer's adapter.
  bool started_ = false;       // The queue pair has left the reset state.
  bool exposed_ = false;       // The queue pair takes the peer's READs and WRITEs.
  bool blocked_ = false;       // The handler is owed OnWritable().
  bool yielded_ = false;       // Moves last let frames go first.
  bool violated_ = false;      // `cause_` is the peer's fault.
  uint32_t arrivals_ = 0;      // Received, and not yet delivered.
  std::string cause_;          // It stays empty if the heap has run out.

  // The device's.
  core::Hook<Endpoint> turn_{this};
  core::Hook<Endpoint> ending_{this};
  core::Hook<Endpoint> owing_{this};
  Time deadline_ = kNever;
  Shares::Mark mark_ = 0;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_ENDPOINT_H_
