// Replaces operator new, to refuse Neap chosen allocations. Those are Neap's that the main thread
// makes in its realm, and all that other threads make.
#ifndef NEAP_TESTS_HEAP_FAILING_HEAP_H_
#define NEAP_TESTS_HEAP_FAILING_HEAP_H_

#include <cstdint>
#include <functional>

namespace neap::testing {

// Runs `run` with Neap's first allocation refused, then with its second, and so on until a run
// makes too few or fails. The `outage - 1` allocations after that one are refused too. Each run has
// to free all that Neap has allocated in it. Returns the number of runs.
int64_t FailEachAllocation(int64_t outage, const std::function<void()>& run);

// Whether this run has been refused anything yet.
bool HeapHasFailed();
// Refuses nothing more in this run.
void MendHeap();

}  // namespace neap::testing

#endif  // NEAP_TESTS_HEAP_FAILING_HEAP_H_
