// An intrusive pairing heap: as with a List, joining and leaving cost no allocation, so they cannot
// fail. Both take logarithmic time on average. Equal keys come in no particular order.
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
    HeapNode* heir = MeldAll(std::exchange(child_, nullptr));
    if (heir != nullptr) Put(heir->next_, next_);
    Put(*place_, heir != nullptr ? heir : next_);
    place_ = nullptr;
    next_ = nullptr;
  }

 private:
  template <typename T>
  friend class Heap;

  static void Put(HeapNode*& place, HeapNode* node) {
    place = node;
    if (node != nullptr) node->place_ = &place;
  }

  // Both are roots. The result's `next_` is left for the caller to set.
  static HeapNode* Meld(HeapNode* first, HeapNode* second) {
    if (first == nullptr || second == nullptr) return first != nullptr ? first : second;
    if (second->key_ < first->key_) std::swap(first, second);
    Put(second->next_, first->child_);
    Put(first->child_, second);
    return first;
  }

  // Melds siblings in pairs from the left, and then the pairs from the right.
  static HeapNode* MeldAll(HeapNode* siblings) {
    HeapNode* pairs = nullptr;
    while (siblings != nullptr) {
      HeapNode* second = siblings->next_;
      HeapNode* first = std::exchange(siblings, second != nullptr ? second->next_ : nullptr);
      HeapNode* pair = Meld(first, second);
      pair->next_ = std::exchange(pairs, pair);
    }
    HeapNode* root = nullptr;
    while (pairs != nullptr) root = Meld(root, std::exchange(pairs, pairs->next_));
    return root;
  }

  HeapNode** place_ = nullptr;  // What points here.
  HeapNode* child_ = nullptr;
  HeapNode* next_ = nullptr;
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
    HeapNode::Put(root_, HeapNode::Meld(root_, &node));
  }

 private:
  HeapNode* root_ = nullptr;
};

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_HEAP_H_
