// The owner's side of one-sided transfers on one connection: the ranges that are open to the peer,
// and the reads and writes that it has asked for.
//
// Every transfer is checked here before a byte moves, also when a device then moves them. So a bad
// cookie costs no link, and a cookie holds nothing of any transport. Owner thread only.
#ifndef NEAP_CORE_ONE_SIDED_EXPOSURES_H_
#define NEAP_CORE_ONE_SIDED_EXPOSURES_H_

#include <array>
#include <cstdint>
#include <map>
#include <memory>

#include "core/base/random.h"
#include "core/flow/env.h"
#include "core/flow/frame_builder.h"
#include "core/flow/peer_state.h"
#include "core/one_sided/exposure_index.h"

namespace neap::core {

class Exposures {
 public:
  // All must outlive it.
  Exposures(Env& env, const Random& random, ExposureIndex& index, PeerState& peer)
      : env_(env), random_(random), index_(index), peer_(peer) {}
  ~Exposures() { Stop(); }

  neap_status Expose(Segment range, uint32_t flags, neap_cookie& cookie);
  bool Revoke(const neap_cookie& cookie);
  // Revokes all. The link must be closed already.
  void Stop();

  // This one closes the link if the peer breaks the rules.
  void OnAsk(const AskFrame& ask, const AskPayload& range);
  void OnFinish(uint64_t end);
  // Where a fragment of a write belongs, or null if it is not wanted.
  Body* Target(const TransferFragment& fragment);
  void OnPlaced(const TransferFragment& fragment);
  // Sends nothing more until the peer has asked again.
  void OnNewLink();

  // Each is false if the builder is full before all is added.
  bool BuildAnswers(FrameBuilder& builder);
  bool BuildData(FrameBuilder& builder);
  void OnTaken(const AnswerFrame& answer);
  void OnTaken(const TransferFragment& fragment);

 private:
  // One of the peer's transfers, from its first ask until its finish. It outlives links, so that a
  // retry is not taken for a second use, and goes on where it stopped.
  struct Service : SlabObject {
    bool written() const { return write && done == size; }

    bool write = false;
    bool touched = false;    // Bytes may have moved.
    bool streaming = false;  // Fragments of a read are due.
    bool owed = false;       // `reply` is due.
    Reply reply = Reply::kFrames;
    uint32_t size = 0;
    // The bytes of a write that are in place, or of a read that this link has taken.
    uint32_t done = 0;
    uint64_t offset = 0;
    KeyPayload key;
    Exposure* exposure = nullptr;  // Both are null once it is denied or revoked.
    Body* body = nullptr;
  };

  Exposure* Find(const neap_cookie& cookie);
  std::unique_ptr<Service>& SlotOf(uint64_t id) { return services_[id % kMaxTransfers]; }
  Service* FindService(uint64_t id) {
    return id - finished_ < kMaxTransfers ? SlotOf(id).get() : nullptr;
  }
  std::unique_ptr<Service> Admit(const AskFrame& ask, const AskPayload& range);
  bool OfferKey(Service& service);
  void Owe(Service& service, Reply reply);
  // These two return false if the link is in the middle of the bytes, and so has to be closed.
  [[nodiscard]] bool Detach(Service& service);
  [[nodiscard]] bool Remove(Exposure& exposure);

  Env& env_;
  const Random& random_;
  ExposureIndex& index_;
  PeerState& peer_;
  std::map<uint64_t, Exposure> exposures_;  // By serial number.
  uint64_t next_serial_ = 1;
  uint64_t finished_ = 0;  // The peer's transfers before this one are over.
  uint32_t service_count_ = 0;
  std::array<std::unique_ptr<Service>, kMaxTransfers> services_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_ONE_SIDED_EXPOSURES_H_
