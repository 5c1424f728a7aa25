// An intrusive doubly linked list: joining and leaving cost no allocation, so they cannot fail.
#ifndef NEAP_CORE_BASE_LIST_H_
#define NEAP_CORE_BASE_LIST_H_

namespace neap::core {

template <typename T>
class List;

// A member of T, for each list that it can be in. It leaves its list when it is destroyed.
template <typename T>
class Hook {
 public:
  explicit Hook(T* owner) : owner_(owner) {}
  Hook(const Hook&) = delete;
  Hook& operator=(const Hook&) = delete;
  ~Hook() { Unlink(); }

  bool linked() const { return next_ != this; }
  void Unlink() {
    previous_->next_ = next_;
    next_->previous_ = previous_;
    previous_ = next_ = this;
  }

 private:
  friend class List<T>;

  Hook* previous_ = this;
  Hook* next_ = this;
  T* const owner_;
};

// It does not own its elements.
template <typename T>
class List {
 public:
  // The current element may be unlinked or destroyed, but no other.
  class Iterator {
   public:
    explicit Iterator(const Hook<T>* hook) : hook_(hook), next_(hook->next_) {}

    T& operator*() const { return *hook_->owner_; }
    Iterator& operator++() { return *this = Iterator(next_); }
    bool operator==(const Iterator& other) const { return hook_ == other.hook_; }

   private:
    const Hook<T>* hook_;
    const Hook<T>* next_;
  };

  Iterator begin() const { return Iterator(head_.next_); }
  Iterator end() const { return Iterator(&head_); }

  bool empty() const { return !head_.linked(); }
  T* front() const { return head_.next_->owner_; }  // Null if empty.

  // These leave an element that is in a list already where it is.
  void PushBack(Hook<T>& hook) { InsertBefore(head_, hook); }
  void PushFront(Hook<T>& hook) { InsertBefore(*head_.next_, hook); }

  T* PopFront() {
    T* element = front();
    head_.next_->Unlink();
    return element;
  }

 private:
  static void InsertBefore(Hook<T>& next, Hook<T>& hook) {
    if (hook.linked()) return;
    hook.next_ = &next;
    hook.previous_ = next.previous_;
    next.previous_->next_ = &hook;
    next.previous_ = &hook;
  }

  Hook<T> head_{nullptr};
};

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_LIST_H_
