// An intrusive skew heap: as with a List, joining and leaving cost no allocation, so they cannot
// fail. Both take logarithmic time on average. Keys that come in order, as deadlines do, keep it
// balanced, so no single call pays for a crowd. Equal keys come in no particular order.
#ifndef NEAP_CORE_BASE_HEAP_H_
#define NEAP_CORE_BASE_HEAP_H_

#include <cstdint>
#include <utility>

namespace neap::core {

// A base of whatever can be in a Heap. It leaves its heap when it is destroyed.
class HeapNode {
 public:
  HeapNode() = default;
  HeapNode(const HeapNode&) = delete;
  HeapNode& operator=(const HeapNode&) = delete;
  ~HeapNode() { LeaveHeap(); }

  bool in_heap() const { return place_ != nullptr; }
  int64_t heap_key() const { return key_; }  // The one that it last joined with.

  void LeaveHeap() {
    if (!in_heap()) return;
    // None of its children is less than its parent, so they can take its place.
    Meld(std::exchange(place_, nullptr), std::exchange(left_, nullptr),
         std::exchange(right_, nullptr));
  }

 private:
  template <typename T>
  friend class Heap;

  static void Put(HeapNode*& place, HeapNode* node) {
    place = node;
    if (node != nullptr) node->place_ = &place;
  }

  // Merges two trees along their right edges, and swaps the children on the way.
  static void Meld(HeapNode** place, HeapNode* first, HeapNode* second) {
    while (first != nullptr && second != nullptr) {
      if (second->key_ < first->key_) std::swap(first, second);
      Put(*place, first);
      HeapNode* rest = first->right_;
      Put(first->right_, first->left_);
      place = &first->left_;
      first = rest;
    }
    Put(*place, first != nullptr ? first : second);
  }

  HeapNode** place_ = nullptr;  // What points here.
  HeapNode* left_ = nullptr;
  HeapNode* right_ = nullptr;
  int64_t key_ = 0;
};

// It does not own its elements, and lets go of them when it is destroyed.
template <typename T>
class Heap {
 public:
  Heap() = default;
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;
  ~Heap() {
    while (!empty()) root_->LeaveHeap();
  }

  bool empty() const { return root_ == nullptr; }
  T* top() const { return static_cast<T*>(root_); }  // The one with the least key, or null.

  // Takes the element out of whatever heap it is in first.
  void Push(T& element, int64_t key) {
    HeapNode& node = element;
    node.LeaveHeap();
    node.key_ = key;
    HeapNode::Meld(&root_, root_, &node);
  }

 private:
  HeapNode* root_ = nullptr;
};

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_HEAP_H_
