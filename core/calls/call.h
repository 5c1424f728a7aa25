// A call at its client, from its start until its REPLY event, and where such records live.
// Owner thread only.
#ifndef NEAP_CORE_CALLS_CALL_H_
#define NEAP_CORE_CALLS_CALL_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/base/heap.h"
#include "core/base/list.h"
#include "core/calls/call_port.h"
#include "core/calls/envelope.h"
#include "core/memory/memory.h"

namespace neap::core::calls {

struct Line;
struct Service;

// Shared, since one cause may end many calls.
using Details = std::shared_ptr<const std::string>;

// A port that makes calls. Their records lie in pages that are charged to it.
class CallingPort final : public CallPort, private PageSource {
 public:
  explicit CallingPort(Memory& memory) : CallPort(/*for_serving=*/false), memory_(memory) {}
  CallingPort(const CallingPort&) = delete;
  CallingPort& operator=(const CallingPort&) = delete;
  ~CallingPort() {
    if (spare_ != nullptr) Free(spare_);
  }

  Slab& slab() { return slab_; }

  size_t users = 0;       // Its services and calls.
  size_t awaited = 0;     // What the replies to the calls that have been sent may take.
  List<Service> starved;  // Those whose next call has no room for its reply.

 private:
  std::byte* TakePage() override {
    if (spare_ != nullptr) return std::exchange(spare_, nullptr);
    if (memory_.budget().Room(*this) < kPageSize) return nullptr;
    std::byte* page = memory_.pools().TakePage();
    if (page != nullptr) memory_.budget().Charge(*this, kPageSize);
    return page;
  }
  void GivePage(std::byte* page) override {
    if (std::byte* older = std::exchange(spare_, page)) Free(older);
  }
  void Free(std::byte* page) {
    memory_.budget().Refund(*this, kPageSize);
    memory_.pools().GivePage(page);
  }

  Memory& memory_;
  Slab slab_{*this};
  std::byte* spare_ = nullptr;  // Or a lone call would take a page and give it back.
};

//                     .------- it did not run, or may run again --------.
//                     v                                                 |
//   neap_call --> kWaiting --> kSent --> kRecalling --------------------'
//                     |          |           |
//                     '----------'-----------'--> kEnded --> its REPLY event
//
// In kRecalling its fate is decided, but the datagram of its request has yet to give the payload
// back, or to say whether it ever left. As a HeapNode, it belongs to the CallTable.
struct Call : HeapNode {
  enum class State : uint8_t { kWaiting, kSent, kRecalling, kEnded };

  Call(CallingPort& owner, Service& called) : port(owner), service(&called) {}

  bool has_bulk() const { return (flags & (NEAP_CALL_BULK_READ | NEAP_CALL_BULK_WRITE)) != 0; }
  bool repeatable() const { return (flags & NEAP_CALL_REPEATABLE) != 0; }

  // Behind the record lie the range of its bulk if it has one, the datagram's whole header, and a
  // short payload.
  std::byte* tail() { return reinterpret_cast<std::byte*>(this + 1); }
  std::byte* header() { return tail() + (has_bulk() ? sizeof(Segment) : 0); }
  std::byte* envelope() { return header() + header_size - sizeof(Envelope); }
  std::byte* bulk() { return envelope() - sizeof(Bulk); }
  Segment short_payload() { return {header() + header_size, short_size}; }

  Hook<Call> queue_hook{this};  // Among those that wait, are on a line, or have ended.
  Hook<Call> deadline_hook{this};
  CallingPort& port;
  Service* service;      // Null once it has ended.
  Line* line = nullptr;  // The one that it is on, or has to wait for.
  uint64_t handle = 0;
  uint64_t attempt = 0;  // The id and the tag of its latest request.
  uint64_t tag = 0;
  neap_peer peer = 0;
  Time started;
  Time deadline;
  Body* payload = nullptr;  // Unless it is short. It is lent to the datagram.
  Body* reply = nullptr;    // One that came while the payload was lent.
  Details details;
  uint32_t max_reply_size = 0;
  uint16_t header_size = 0;
  uint16_t short_size = 0;
  uint16_t remote_port = 0;
  uint8_t flags = 0;
  State state = State::kWaiting;
  uint8_t outcome = 0;
  uint8_t cause = NEAP_OK;
  bool lent = false;
  bool pinned = false;     // To its line.
  bool maybe_ran = false;  // In an earlier attempt.
  bool given_up = false;   // It is cancelled or late, and must not be tried again.
};

}  // namespace neap::core::calls

#endif  // NEAP_CORE_CALLS_CALL_H_
