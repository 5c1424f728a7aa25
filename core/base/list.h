// An intrusive doubly linked list: joining and leaving cost no allocation, so they cannot fail.
#ifndef NEAP_CORE_BASE_LIST_H_
#define NEAP_CORE_BASE_LIST_H_

namespace neap::core {

template <typename T>
class List;

// A place in a ring of hooks. A list's own has no owner, which keeps lists small.
class ListNode {
 public:
  ListNode() = default;
  ListNode(const ListNode&) = delete;
  ListNode& operator=(const ListNode&) = delete;
  ~ListNode() { Unlink(); }

  bool linked() const { return next_ != this; }
  void Unlink() {
    previous_->next_ = next_;
    next_->previous_ = previous_;
    previous_ = next_ = this;
  }

 private:
  template <typename T>
  friend class List;

  ListNode* previous_ = this;
  ListNode* next_ = this;
};

// A member of T, for each list that it can be in. It leaves its list when it is destroyed.
template <typename T>
class Hook : public ListNode {
 public:
  explicit Hook(T* owner) : owner_(owner) {}

 private:
  friend class List<T>;

  T* const owner_;
};

// It does not own its elements.
template <typename T>
class List {
 public:
  // The current element may be unlinked or destroyed, but no other.
  class Iterator {
   public:
    explicit Iterator(const ListNode* hook) : hook_(hook), next_(hook->next_) {}

    T& operator*() const { return *OwnerOf(hook_); }
    Iterator& operator++() { return *this = Iterator(next_); }
    bool operator==(const Iterator& other) const { return hook_ == other.hook_; }

   private:
    const ListNode* hook_;
    const ListNode* next_;
  };

  Iterator begin() const { return Iterator(head_.next_); }
  Iterator end() const { return Iterator(&head_); }

  bool empty() const { return !head_.linked(); }
  T* front() const { return empty() ? nullptr : OwnerOf(head_.next_); }
  // Null unless it has exactly one element.
  T* only() const { return head_.next_ == head_.previous_ ? front() : nullptr; }

  // These leave an element that is in a list already where it is.
  void PushBack(Hook<T>& hook) { InsertBefore(head_, hook); }
  void PushFront(Hook<T>& hook) { InsertBefore(*head_.next_, hook); }

  T* PopFront() {
    if (empty()) return nullptr;
    T* element = OwnerOf(head_.next_);
    head_.next_->Unlink();
    return element;
  }

 private:
  static T* OwnerOf(const ListNode* hook) { return static_cast<const Hook<T>*>(hook)->owner_; }
  static void InsertBefore(ListNode& next, ListNode& hook) {
    if (hook.linked()) return;
    hook.next_ = &next;
    hook.previous_ = next.previous_;
    next.previous_->next_ = &hook;
    next.previous_ = &hook;
  }

  ListNode head_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_LIST_H_
