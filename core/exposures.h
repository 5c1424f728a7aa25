// The owner's side of one-sided transfers on one connection: the ranges that are open to the peer,
// and the reads and writes that it has asked for.
//
// Every transfer is checked here before a byte moves, also when a device then moves them. So a bad
// cookie costs no link, and a cookie holds nothing of any transport. Owner thread only.
#ifndef NEAP_CORE_EXPOSURES_H_
#define NEAP_CORE_EXPOSURES_H_

#include <array>
#include <cstdint>
#include <map>
#include <memory>

#include "core/context.h"

namespace neap::core {

struct Exposure {
  Connection* connection = nullptr;
  neap_cookie cookie{};
  Segment range{};
  uint32_t flags = 0;  // NEAP_EXPOSE_*
  bool used = false;
  ExposureIndex::iterator indexed;
};

class Exposures {
 public:
  Exposures(Context& context, Connection& connection)
      : context_(context), connection_(connection) {}
  ~Exposures() { Stop(); }

  neap_status Expose(Segment range, uint32_t flags, neap_cookie& cookie);
  bool Revoke(const neap_cookie& cookie);
  // The link is closed, and there will be no other.
  void Stop();

  // This one drops the link if the peer breaks the rules.
  void OnAsk(const FrameHeader& header, const AskPayload& ask);
  void OnFinish(uint64_t end);
  // Where a fragment of a write belongs, or null if it is not wanted.
  Body* Target(const FrameHeader& header);
  void OnPlaced(const FrameHeader& header);
  // Falls silent until the peer asks again.
  void OnNewLink();

  // Each is false if the builder is full before all is added.
  bool BuildAnswers(FrameBuilder& builder);
  bool BuildData(FrameBuilder& builder);
  void OnTaken(const FrameHeader& header);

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
    uint32_t done = 0;  // Placed, or transmitted on this link.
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
  std::unique_ptr<Service> Admit(const FrameHeader& header, const AskPayload& ask);
  bool OfferKey(Service& service);
  void Owe(Service& service, Reply reply);
  [[nodiscard]] bool Detach(Service& service);
  [[nodiscard]] bool Remove(Exposure& exposure);

  Context& context_;
  Connection& connection_;
  std::map<uint64_t, Exposure> exposures_;  // By serial number.
  uint64_t next_serial_ = 1;
  uint64_t finished_ = 0;  // The peer's transfers before this one are over.
  uint32_t service_count_ = 0;
  std::array<std::unique_ptr<Service>, kMaxTransfers> services_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_EXPOSURES_H_
