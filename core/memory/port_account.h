// The account of a bound port. It lives on after the port while messages are kept against it.
//
// Its messages share pages only with each other. So when the application releases most of them, it
// is this port that pays for the rest of the pages, and no other's reserve. Owner thread only.
#ifndef NEAP_CORE_MEMORY_PORT_ACCOUNT_H_
#define NEAP_CORE_MEMORY_PORT_ACCOUNT_H_

#include <algorithm>
#include <cstddef>
#include <utility>

#include "core/memory/budget.h"
#include "core/memory/slab.h"

namespace neap::core {

class PortAccount : public Account, public SlabObject {
 public:
  explicit PortAccount(PageSource& pages) : Account{.of_port = true}, slab_(pages) {}

  Slab& slab() { return slab_; }
  // The part of `used` that is no message's cost.
  size_t stranded() const { return charged_; }

  // For a message that has taken over its pages, and so holds another amount than it costs.
  void OnTakenOver(size_t held, size_t cost) {
    taken_ += held;
    taken_cost_ += cost;
  }
  void OnGivenBack(size_t held, size_t cost) {
    taken_ -= held;
    taken_cost_ -= cost;
  }

  // Follows each change to its messages. One that was admitted at the limit may have begun a page,
  // whose rest is then the node's waste until there is room for it here.
  void Settle(Budget& budget) {
    const size_t real = Less(slab_.waste() + taken_, taken_cost_);
    const size_t due = real <= charged_ ? real : std::min(real, charged_ + budget.Room(*this));
    due > charged_ ? budget.Charge(*this, due - charged_) : budget.Refund(*this, charged_ - due);
    charged_ = due;
    budget.ChangeWaste(std::exchange(excess_, real - due), real - due);
  }

 private:
  Slab slab_;
  size_t taken_ = 0;
  size_t taken_cost_ = 0;
  size_t charged_ = 0;
  size_t excess_ = 0;
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_PORT_ACCOUNT_H_
