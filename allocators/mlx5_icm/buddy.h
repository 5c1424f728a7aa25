// Splits and merges one region. It deals in numbers only, since the region may be on a device.
//
// A block of order k is 2^k leaves, and starts at a multiple of that. The blocks form a binary tree
// in an array, in which each node holds the `room` below it: 0 if nothing there is free, or else
// one more than the order of the largest free block. Taking a block changes only its node and the
// ancestors, so a whole region is taken and given in one step.
#ifndef NEAP_ALLOCATORS_MLX5_ICM_BUDDY_H_
#define NEAP_ALLOCATORS_MLX5_ICM_BUDDY_H_

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace neap::support {

class Buddy {
 public:
  explicit Buddy(unsigned top_order) : top_order_(top_order), nodes_(size_t{2} << top_order) {
    for (size_t node = 1; node < nodes_.size(); ++node) {
      nodes_[node] = top_order + 2 - std::bit_width(node);
    }
  }

  unsigned room() const { return Room(1); }
  bool all_free() const { return room() == top_order_ + 1; }

  // Returns the block's first leaf. room() must be above `order`.
  size_t Take(unsigned order) {
    size_t node = 1;
    for (unsigned level = top_order_; level > order; --level) {
      // The tighter half that fits, so that large blocks stay whole.
      const unsigned left = Room(2 * node);
      const unsigned right = Room(2 * node + 1);
      node = 2 * node + (left <= order || (right > order && right < left) ? 1 : 0);
    }
    nodes_[node] = kTaken;
    Propagate(node, order);
    return (node << order) - leaves();
  }

  // Marks a taken block as freed, but keeps it out of use. False if there is no such block.
  bool Retire(size_t leaf, unsigned order) {
    if (order > top_order_ || leaf >= leaves() || leaf % (size_t{1} << order) != 0) return false;
    uint8_t& node = nodes_[(leaves() + leaf) >> order];
    if (node != kTaken) return false;
    node = kRetired;
    return true;
  }

  // Frees a taken or retired block, and merges it with its free neighbours.
  void Give(size_t leaf, unsigned order) {
    const size_t node = (leaves() + leaf) >> order;
    nodes_[node] = order + 1;
    Propagate(node, order);
  }

 private:
  // Both read as no room.
  static constexpr uint8_t kTaken = 0x40;
  static constexpr uint8_t kRetired = 0x80;

  size_t leaves() const { return size_t{1} << top_order_; }
  unsigned Room(size_t node) const { return nodes_[node] & (kTaken - 1); }

  void Propagate(size_t node, unsigned order) {
    for (; node > 1; node /= 2, ++order) {
      const unsigned own = Room(node);
      const unsigned other = Room(node ^ 1);
      nodes_[node / 2] = own == order + 1 && other == own ? own + 1 : std::max(own, other);
    }
  }

  unsigned top_order_;
  std::vector<uint8_t> nodes_;  // The root is at 1.
};

}  // namespace neap::support

#endif  // NEAP_ALLOCATORS_MLX5_ICM_BUDDY_H_
