// Tells with a single load whether this process is a child of the one that set it. Any thread.
#ifndef NEAP_CORE_MEMORY_FORK_MARK_H_
#define NEAP_CORE_MEMORY_FORK_MARK_H_

#include "core/base/status.h"

namespace neap::core {

// The kernel clears its page in a child, so it needs no handler and also sees a bare clone().
class ForkMark {
 public:
  ForkMark() = default;
  ForkMark(const ForkMark&) = delete;
  ForkMark& operator=(const ForkMark&) = delete;
  ~ForkMark();

  absl::Status Set();  // Once, and first.
  bool in_child() const { return !page_[kPlace]; }

 private:
  // Away from the start of the page, whose set of the cache is the busiest.
  static constexpr int kPlace = 2624;

  bool* page_ = nullptr;
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_FORK_MARK_H_
