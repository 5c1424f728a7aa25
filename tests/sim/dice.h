// A stream of random numbers. Each part of the simulation has its own, so that the order in which
// two unrelated parts draw does not change what either gets. A seed then keeps its meaning across
// a change to the core that applications cannot see.
#ifndef NEAP_TESTS_SIM_DICE_H_
#define NEAP_TESTS_SIM_DICE_H_

#include <cstdint>

#include "core/base/clock.h"

namespace neap::sim {

// SplitMix64, because the standard's good generators take microseconds to seed.
class Dice {
 public:
  Dice() = default;
  explicit Dice(uint64_t seed) : state_(seed) {}

  uint64_t Next() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }
  uint64_t Below(uint64_t limit) { return Next() % limit; }
  core::Duration Below(core::Duration limit) { return core::Duration(Below(limit.count())); }
  bool OneIn(uint64_t odds) { return Below(odds) == 0; }
  // Starts another stream.
  Dice Fork() { return Dice(Next()); }

 private:
  uint64_t state_ = 0;
};

}  // namespace neap::sim

#endif  // NEAP_TESTS_SIM_DICE_H_
