// The initiator's side of one-sided transfers on one connection: it keeps each read and write until
// it has its one outcome. Owner thread only.
#ifndef NEAP_CORE_ONE_SIDED_TRANSFERS_H_
#define NEAP_CORE_ONE_SIDED_TRANSFERS_H_

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "core/flow/sender.h"

namespace neap::core {

struct TransferRequest {
  bool write = false;
  AskPayload ask;
  Segments local;
  bool attach = false;
  SendRequest datagram;  // Its port, tag and deadline count even if it is not attached.
};

class Transfers {
 public:
  // All must outlive it.
  Transfers(Env& env, Batch& batch, PeerState& peer, Sender& sender)
      : env_(env), batch_(batch), peer_(peer), sender_(sender) {}
  ~Transfers();

  // The request has been checked.
  neap_status Start(const TransferRequest& request);
  bool Cancel(uint16_t port, uint64_t tag);
  void GiveUpAll(neap_status cause);
  // Gives up those whose deadline has passed. Returns when to look again.
  Time Expire();
  bool empty() const { return open_.empty(); }

  // This one closes the link if the answer does not fit the transfer.
  void OnAnswer(const AnswerFrame& answer, const KeyPayload& key);
  void OnMoved(uint64_t id, Moved result);
  // Where a fragment of a read belongs, or null if it is not wanted.
  Body* Target(const TransferFragment& fragment);
  void OnPlaced(const TransferFragment& fragment);
  // Asks for each again. Nothing can write over the old link by then: this end has closed it, and
  // the peer closes its end before it reads from the new one.
  void OnNewLink();

  // Each is false if the builder is full before all is added. Data may follow only all the asks.
  bool BuildAsks(FrameBuilder& builder);
  bool BuildData(FrameBuilder& builder);
  void OnTaken(const FinishFrame& finish) { told_ = finish.end; }
  void OnTaken(const AskFrame& ask);
  void OnTaken(const TransferFragment& fragment);

  // Adds outcomes and writable events, and lets datagrams go. False if the batch is full first.
  bool Report();
  void ForgetWaiters() { waiters_ = {}; }

 private:
  // Those beyond kMaxTransfers wait here. The cap keeps a dead peer from filling the send side.
  static constexpr size_t kMaxOpen = 256;

  enum class State : uint8_t {
    kQueued,     // Its ask is due on this link.
    kAsked,      // It waits for a reply, or for the fragments of a read.
    kStreaming,  // The fragments of a write are due or sent.
    kDirect,     // The device has it.
    kMoved,      // The data is in place.
    kFailed,
  };

  struct Transfer : SlabObject {
    uint64_t id = 0;
    State state = State::kQueued;
    bool write = false;
    bool asked = false;        // Its ask has gone out, on this link or an earlier one.
    bool frames_only = false;  // The device could not move it.
    bool touched = false;      // The destination may have changed.
    bool abandoned = false;    // It was given up, so its outcome must not wait for the link.
    uint16_t port = 0;
    uint16_t remote_port = 0;
    // The bytes of a read that are in place, or of a write that this link has taken.
    uint32_t done = 0;
    uint32_t confirmed = 0;  // The bytes of a write that the owner has last said are in place.
    neap_status cause = NEAP_OK;
    uint64_t tag = 0;
    Time deadline = kNever;
    AskPayload ask;
    Body* body = nullptr;
    Sender::Gate gate;  // Of the attached datagram.
  };

  Transfer* Find(uint64_t id) const;
  bool MayAsk(const Transfer& transfer) const { return transfer.id - finished_ < kMaxTransfers; }
  AskFrame AskFor(const Transfer& transfer) const;
  void MoveDirectly(Transfer& transfer, RemoteKey remote);
  void FallBack(Transfer& transfer);
  void Succeed(Transfer& transfer, Counter& bytes);
  void Fail(Transfer& transfer, neap_status cause);
  void GiveUp(Transfer& transfer, neap_status cause);
  bool LinkHasLetGo(const Transfer& transfer);
  void Conclude(const Transfer& transfer);

  Env& env_;
  Batch& batch_;
  PeerState& peer_;
  Sender& sender_;
  std::vector<std::unique_ptr<Transfer>> open_;  // By id.
  uint64_t next_id_ = 0;
  uint64_t finished_ = 0;                               // All before this one are over.
  uint64_t told_ = 0;                                   // The same, as far as this link has heard.
  std::vector<std::pair<uint16_t, uint16_t>> waiters_;  // The local and the remote port.
};

}  // namespace neap::core

#endif  // NEAP_CORE_ONE_SIDED_TRANSFERS_H_
