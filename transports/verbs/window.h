// Keeps a device's peers from sending more than its receives can take.
//
// The adapter's own remedy, to repeat a SEND that found no receive with all those behind it, wastes
// the more the busier the receiver is. So each SEND's immediate data has a window update, which
// says how many of the peer's frames have been delivered, and how many more may follow them. A
// window is advice, and reserves nothing: what overruns the queue all the same is repeated as
// before.
#ifndef NEAP_TRANSPORTS_VERBS_WINDOW_H_
#define NEAP_TRANSPORTS_VERBS_WINDOW_H_

#include <algorithm>
#include <cstdint>

#include "transports/verbs/common.h"

namespace neap::transports::verbs {

// What a link may send without having been granted anything.
inline constexpr uint8_t kFirstWindow = 2;

// The immediate data of a SEND.
struct WindowUpdate {
  static WindowUpdate Decode(__be32 immediate);
  __be32 Encode() const;

  uint16_t delivered = 0;  // Like all counts of frames here, it wraps.
  uint8_t window = kFirstWindow;
  bool asks = false;    // For an update in return, once this frame has been delivered.
  uint8_t recalls = 0;  // It asks for this many SENDs, if need be empty, to use up its receives.
};

// Divides a receive queue among the links that have lately asked for an update.
class Shares {
 public:
  // A link's mark: the period in which it last asked.
  using Mark = uint32_t;

  void Advance(Time now);
  void Count(Mark& mark);
  uint32_t busy() const { return std::max(current_, previous_); }
  uint8_t WindowFor(Mark mark, uint32_t receives) const;

 private:
  Mark period_ = 2;  // So that a mark of 0 is old.
  Time period_end_;
  uint32_t current_ = 0;
  uint32_t previous_ = 0;
};

// Both directions of one link. A sender is held back only while it awaits an update that it has
// asked for, and an update needs no window, so the two ends never wait for each other.
class Window {
 public:
  // ---- Sending ----
  // More than `limit` is never used, so that updates stay frequent.
  void OnUpdate(const WindowUpdate& update, uint32_t limit, Time now);
  // An old grant says nothing about the queue as it is now.
  void Expire(Time now);
  uint32_t room() const;
  // Counts a frame, and returns whether it asks for an update.
  bool Spend();

  // ---- Receiving ----
  void OnDelivered(bool asks) {
    ++delivered_;
    if (asks) Owe(1);
  }
  // The next update asks the peer to use up that many receives, or as many as it can name.
  void Recall(uint32_t receives);
  // The peer is owed a SEND, with or without a frame.
  bool owes() const { return owed_ != 0; }
  // For a SEND that is being posted.
  WindowUpdate TakeUpdate(uint8_t grant, bool asks);

 private:
  void Owe(uint8_t sends) { owed_ = std::max(owed_, sends); }

  Time expires_at_;
  uint16_t sent_ = 0;
  uint16_t outstanding_ = 0;  // The last of those sent, which no update has covered.
  uint16_t unasked_ = 0;      // The last of those, which follow the last that asked.
  uint16_t delivered_ = 0;
  uint8_t size_ = kFirstWindow;
  uint8_t owed_ = 0;
  uint8_t recalls_ = 0;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_WINDOW_H_
