#ifndef NEAP_TOOLS_BENCH_OVERLOAD_SHARED_H_
#define NEAP_TOOLS_BENCH_OVERLOAD_SHARED_H_

#include <sys/mman.h>

#include <new>
#include <type_traits>

#include "tools/bench/harness.h"

namespace neap::bench {

// A value that this process shares with the children that it starts later. Through it the parent
// reads counters at moments of its own choice, however busy a child is.
template <typename T>
class Shared {
 public:
  static_assert(std::is_trivially_destructible_v<T>);

  Shared() {
    void* memory =
        mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    Check(memory == MAP_FAILED ? -1 : 0, "map shared memory");
    value_ = new (memory) T();
  }
  Shared(const Shared&) = delete;
  Shared& operator=(const Shared&) = delete;
  ~Shared() { munmap(value_, sizeof(T)); }

  T& operator*() const { return *value_; }
  T* operator->() const { return value_; }

 private:
  T* value_;
};

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_OVERLOAD_SHARED_H_
