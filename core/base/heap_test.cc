#include "core/base/heap.h"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <set>

namespace neap::core {
namespace {

TEST(Heap, AgreesWithASortedSetWhateverJoinsOrLeaves) {
  std::array<HeapNode, 200> nodes;
  Heap<HeapNode> heap;
  std::multiset<int64_t> keys;
  std::minstd_rand random(1);  // NOLINT(cert-msc*): the test must repeat.
  for (int step = 0; step < 100'000; ++step) {
    HeapNode& node = random() % 4 == 0 && !heap.empty() ? *heap.top() : nodes.at(random() % 200);
    if (node.in_heap()) keys.erase(keys.find(node.heap_key()));
    if (random() % 3 == 0) {
      node.LeaveHeap();
    } else {
      heap.Push(node, *keys.insert(static_cast<int64_t>(random() % 500)));
    }
    ASSERT_EQ(heap.empty(), keys.empty());
    ASSERT_TRUE(heap.empty() || heap.top()->heap_key() == *keys.begin());
  }
}

TEST(Heap, EitherSideMayBeDestroyedFirst) {
  HeapNode lasting;
  {
    Heap<HeapNode> heap;
    heap.Push(lasting, 2);
    {
      HeapNode passing;
      heap.Push(passing, 1);
    }
    EXPECT_EQ(heap.top(), &lasting);
  }
  EXPECT_FALSE(lasting.in_heap());
}

}  // namespace
}  // namespace neap::core
