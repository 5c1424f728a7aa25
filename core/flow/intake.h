// Keeps reading from waiting for the application.
//
// Ordinarily links are read only as far as the batch has room, so messages are reported where they
// lie, and a quick reader never pays for a copy. But when the application is slow, or one link or
// port fills every batch, the other links would go unread, and their probes unanswered. So some
// passes catch up: every pass if the application is slow, and otherwise one in each 10 ms. In
// those, each link that has had no turn since the last one may insist on it, and what it brings is
// queued.
//
// Threading: owner thread only.
#ifndef NEAP_CORE_FLOW_INTAKE_H_
#define NEAP_CORE_FLOW_INTAKE_H_

#include <cstddef>
#include <cstdint>

#include "core/base/base.h"
#include "core/flow/batch.h"

namespace neap::core {

class Intake {
 public:
  // A link's note of when it last had a turn.
  using Round = uint16_t;

  explicit Intake(const Batch& batch) : batch_(batch) {}

  // `gap` is the time since the previous pass.
  void BeginPass(Time now, Duration gap) {
    if (catching_up_) [[unlikely]] {
      ++round_;
      copying_ = false;
    }
    catching_up_ = gap >= kSlowGap || now >= due_;
    if (catching_up_) [[unlikely]]
      due_ = now + kInterval;
  }
  bool catching_up() const { return catching_up_; }
  // Whether every message has to be copied to its port's queue.
  bool copying() const { return copying_; }
  Round round() const { return round_; }

  // These two are LinkHandler's.
  bool CanReceive() const {
    if (copying_) [[unlikely]]
      return spent_ < kAllowance + kOverdraft && batch_.HasRoomForNotices(1);
    return batch_.HasRoomForFrame();
  }
  bool Insist(Round last_turn) {
    if (!copying_) spent_ = 0;
    // A turn may finish another link's first, and each can bring one notice.
    if (!catching_up_ || last_turn == round_ || spent_ >= kAllowance ||
        !batch_.HasRoomForNotices(2)) {
      return false;
    }
    spent_ += kTurnCost;
    return copying_ = true;
  }
  void OnRead(size_t weight) { spent_ += weight; }

 private:
  static constexpr Duration kSlowGap = kMillisecond;
  static constexpr Duration kInterval = 10 * kMillisecond;
  // The weight that a pass may copy, which takes it a few milliseconds. A turn counts for its
  // system call too, and one that has begun may overdraw.
  static constexpr size_t kAllowance = 4 * kMiB;
  static constexpr size_t kTurnCost = 8 * kKiB;
  static constexpr size_t kOverdraft = kMiB;

  const Batch& batch_;
  Time due_;
  size_t spent_ = 0;
  Round round_ = 1;
  bool catching_up_ = false;
  bool copying_ = false;
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_INTAKE_H_
