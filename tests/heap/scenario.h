// A client and a server that use most of the API, and hold Neap to its promises whenever the heap
// fails them. It is the same on the simulated network and through the C API.
#ifndef NEAP_TESTS_HEAP_SCENARIO_H_
#define NEAP_TESTS_HEAP_SCENARIO_H_

#include <cstddef>
#include <cstdint>
#include <functional>

#include "neap.h"
#include "tests/heap/failing_heap.h"
#include "tests/sim/realm.h"

namespace neap::testing {

// Each node's only port. Events about peers go there too.
inline constexpr uint16_t kOnlyPort = 4000;
// The nodes' limits.flow_window.
inline constexpr size_t kFlowWindow = size_t{64} * 1024;
// The length of a long outage, in allocations.
inline constexpr int64_t kLongOutage = 40;

// One node, with the calls of neap.h. All but Serve() are made in Neap's realm.
class Party {
 public:
  virtual ~Party() = default;

  virtual neap_status Bind() = 0;
  virtual void Serve() {}  // Whatever else it takes to get going.
  virtual neap_status Connect(neap_peer& peer) = 0;
  virtual neap_status Send(neap_peer peer, uint16_t to, neap_segment payload,
                           const neap_send_options& options) = 0;
  virtual neap_status Cancel(neap_peer peer, uint64_t tag) = 0;
  virtual neap_status Pause(bool paused) = 0;
  virtual neap_status Keep(const neap_event& message) = 0;  // And releases it again.
  virtual neap_status AllocateBuffer(size_t size, void*& data) = 0;
  virtual neap_status ReleaseBuffer(void* data) = 0;
  virtual neap_status Expose(neap_peer peer, neap_mutable_segment range, neap_cookie& cookie) = 0;
  virtual neap_status Transfer(neap_peer peer, bool write, const neap_cookie& cookie,
                               neap_mutable_segment local,
                               const neap_transfer_options& options) = 0;
  virtual neap_status ResetLink(neap_peer peer) = 0;
  virtual neap_status Reload() = 0;  // With another budget.
  virtual uint64_t Budget() = 0;
  virtual void Close(int64_t timeout_ns) = 0;

  std::function<void(const neap_event&)> on_event;
};

class Stage {
 public:
  virtual ~Stage() = default;

  virtual Party& client() = 0;
  virtual Party& server() = 0;
  // False if it does not come to that.
  virtual bool RunUntil(const std::function<bool()>& done) = 0;
  // Makes the connection change its path, if it has another. `peer` is the client's.
  virtual bool BreakPath(neap_peer /*peer*/) { return false; }
};

// Makes a call in Neap's realm, and again for as long as it says that there is no memory.
neap_status Insist(const std::function<neap_status()>& call);

// Both nodes have closed at the end.
void Play(Stage& stage);

}  // namespace neap::testing

#endif  // NEAP_TESTS_HEAP_SCENARIO_H_
