#include "tests/heap/failing_heap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>
#include <thread>

#include "tests/sim/realm.h"

namespace neap::testing {
namespace {

std::atomic<std::thread::id> main_thread;  // Set during a run.
std::atomic<int64_t> asked;
std::atomic<int64_t> first_refused;
std::atomic<int64_t> last_refused;
std::atomic<bool> refused;
std::atomic<int64_t> live_blocks;

// It lies in front of each block.
struct alignas(std::max_align_t) Label {
  void* start;
  bool neaps;
};

void* TryAllocate(size_t size, std::align_val_t alignment = {}) {
  const std::thread::id main = main_thread;
  const bool neaps = main != std::thread::id() && (std::this_thread::get_id() != main ||
                                                   sim::Realm::current() == sim::Realm::kNeap);
  if (const int64_t number = neaps ? ++asked : 0;
      neaps && number >= first_refused && number <= last_refused) {
    refused = true;
    return nullptr;
  }
  const size_t offset = std::max(static_cast<size_t>(alignment), sizeof(Label));
  void* start = nullptr;
  if (posix_memalign(&start, offset, offset + size) != 0) return nullptr;
  void* block = static_cast<char*>(start) + offset;
  static_cast<Label*>(block)[-1] = {start, neaps};
  if (neaps) ++live_blocks;
  return block;
}

void* Allocate(size_t size, std::align_val_t alignment = {}) {
  if (void* block = TryAllocate(size, alignment)) return block;
  throw std::bad_alloc();
}

// Inlined, it would make the compiler take the label for a read out of bounds.
[[gnu::noinline]] void Free(void* block) {
  if (block == nullptr) return;
  const Label label = static_cast<Label*>(block)[-1];
  if (label.neaps) --live_blocks;
  std::free(label.start);
}

}  // namespace

bool HeapHasFailed() { return refused; }
void MendHeap() { last_refused = 0; }

int64_t FailEachAllocation(int64_t outage, const std::function<void()>& run) {
  run();  // Libraries keep what they allocate on their first use.
  int64_t first = 0;
  do {
    SCOPED_TRACE(::testing::Message() << outage << " refused, from allocation " << ++first);
    asked = live_blocks = 0;
    first_refused = first;
    last_refused = first + outage - 1;
    refused = false;
    main_thread = std::this_thread::get_id();
    run();
    main_thread = std::thread::id();
    EXPECT_EQ(live_blocks, 0) << "that many blocks have leaked";
  } while (refused && !::testing::Test::HasFailure());
  refused = false;
  return first;
}

}  // namespace neap::testing

// The sanitizers have their own of each, so none can be left to call another.
// NOLINTBEGIN(*-parameter-name,google-global-names-in-headers)
using neap::testing::Allocate;
using neap::testing::Free;
using neap::testing::TryAllocate;
using std::align_val_t;
using std::nothrow_t;
void* operator new(size_t size) { return Allocate(size); }
void* operator new[](size_t size) { return Allocate(size); }
void* operator new(size_t size, align_val_t alignment) { return Allocate(size, alignment); }
void* operator new[](size_t size, align_val_t alignment) { return Allocate(size, alignment); }
void* operator new(size_t size, const nothrow_t&) noexcept { return TryAllocate(size); }
void* operator new[](size_t size, const nothrow_t&) noexcept { return TryAllocate(size); }
void operator delete(void* block) noexcept { Free(block); }
void operator delete[](void* block) noexcept { Free(block); }
void operator delete(void* block, size_t) noexcept { Free(block); }
void operator delete[](void* block, size_t) noexcept { Free(block); }
void operator delete(void* block, align_val_t) noexcept { Free(block); }
void operator delete[](void* block, align_val_t) noexcept { Free(block); }
void operator delete(void* block, size_t, align_val_t) noexcept { Free(block); }
void operator delete[](void* block, size_t, align_val_t) noexcept { Free(block); }
// NOLINTEND(*-parameter-name,google-global-names-in-headers)
