#include "core/calls/calls.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/base/try_heap.h"

namespace neap::core::calls {

Calls::Calls(Engine& engine, std::function<void()> wake, void* owner)
    : engine_(engine),
      insides_(engine.insides()),
      client_(engine),
      server_(engine, std::move(wake), owner) {
  engine.pass().set_layer(this);
}

Calls::~Calls() {
  engine_.pass().set_layer(nullptr);
  insides_.ports.ForEach([&](Port& port) {
    if (Account* account = std::exchange(port.call_account, nullptr))
      insides_.env.memory.budget().SetReserve(*account, 0);
  });
}

CallPort* Calls::Find(uint16_t port) const {
  const Port* bound = insides_.ports.Find(port);
  return bound != nullptr ? static_cast<CallPort*>(bound->call_account) : nullptr;
}

absl::Status Calls::Bind(uint16_t& port, const neap_port_options& options) {
  const bool serves = (options.flags & NEAP_PORT_SERVES) != 0;
  CallPort* made = nullptr;
  if (IsFor(options)) {
    if (draining_) return Fail(NEAP_CLOSED, "the node is closing; open a new one");
    made = serves ? static_cast<CallPort*>(&server_.NewPort()) : &client_.NewPort();
  }
  if (absl::Status status = engine_.Bind(port, options); !status.ok()) return status;
  server_.OnBound(port, serves);
  if (made == nullptr) return absl::OkStatus();
  made->number = port;
  made->bound = true;
  insides_.ports.SetCallAccount(*insides_.ports.Find(port), *made);
  return absl::OkStatus();
}

neap_status Calls::Unbind(uint16_t port) {
  if (CallPort* found = Find(port)) {
    found->serves ? server_.OnUnbound(static_cast<ServingPort&>(*found))
                  : client_.OnUnbound(static_cast<CallingPort&>(*found));
  }
  return engine_.Unbind(port);
}

neap_status Calls::Drain(uint16_t port, bool draining) {
  CallPort* found = Find(port);
  if (found != nullptr && found->serves && draining && !insides_.ports.Find(port)->draining)
    server_.OnDraining(static_cast<ServingPort&>(*found));
  return engine_.Drain(port, draining);
}

neap_status Calls::PausePeer(uint16_t port, neap_peer peer, bool paused) {
  CallPort* found = Find(port);
  return found != nullptr && found->serves
             ? server_.PausePeer(static_cast<ServingPort&>(*found), peer, paused)
             : engine_.PausePeer(port, peer, paused);
}

neap_status Calls::Keep(const neap_event* event, const neap_event*& kept) {
  if (event != nullptr && event->type == NEAP_EVENT_REQUEST) return server_.Keep(event, kept);
  const neap_status status = engine_.Keep(event, kept);
  if (status != NEAP_OK || event->type != NEAP_EVENT_REPLY) return status;
  neap_event& copy = static_cast<Body*>(kept->internal)->event;
  copy.type = event->type;
  copy.outcome = event->outcome;
  copy.cause = event->cause;
  copy.remote_port = event->remote_port;
  copy.header_size = event->header_size;
  copy.tag = event->tag;
  return NEAP_OK;
}

void Calls::Release(const neap_event& kept) {
  auto* body = static_cast<Body*>(kept.internal);
  if (kept.type == NEAP_EVENT_REQUEST && !body->memory->inherited())
    static_cast<Ticket&>(Request::Of(kept)).Release();
  Memory::Release(body);
}

absl::StatusOr<neap_service> Calls::Open(uint16_t port, const Target& target,
                                         uint16_t remote_port) {
  if (insides_.env.closing) return Fail(NEAP_CLOSED, "the node is closing; open a new one");
  CallPort* found = Find(port);
  if (found == nullptr || found->serves) {
    return Fail(NEAP_NOT_BOUND, absl::StrCat("port ", port, " is not bound for making calls; bind ",
                                             "it with NEAP_PORT_CALLS"));
  }
  if (remote_port == NEAP_PING_PORT) {
    return Fail(
        NEAP_INVALID_ARGUMENT,
        "`remote_port` is 0; name the port that the server has bound with NEAP_PORT_SERVES");
  }
  if (absl::Status status = engine_.Check(target.wishes); !status.ok()) return status;
  return client_.Open(static_cast<CallingPort&>(*found), target, remote_port);
}

void Calls::Close(Duration timeout) {
  if (insides_.env.closing) return engine_.Close(timeout);
  close_time_ = std::min(close_time_, After(engine_.pass().UpdateTime(), timeout));
  draining_ = true;
  server_.ForEachPort([&](ServingPort& port) {
    Drain(port.number, true);
    engine_.Pause(port.number, false);
    for (const auto& [peer, caller] : port.callers) {
      if (caller->paused) server_.PausePeer(port, peer, false);
    }
  });
  if (close_is_due()) CloseEngine();
}

// Requests that are still queued at a port have been acknowledged, so they are owed an answer too.
bool Calls::IsDrained() {
  bool drained = client_.idle() && server_.idle();
  server_.ForEachPort([&](const ServingPort& port) {
    drained = drained && insides_.ports.Find(port.number)->queue.empty();
  });
  return drained;
}

bool Calls::close_is_due() { return draining_ && (insides_.env.now >= close_time_ || IsDrained()); }

void Calls::CloseEngine() {
  draining_ = false;
  server_.Shut();
  client_.OnNodeClosing();
  engine_.Close(std::max(close_time_, insides_.env.now) - insides_.env.now);
}

[[gnu::hot]] void Calls::BeginPass() {
  server_.EndBatch();
  server_.Collect();
  client_.EndBatch();
}

[[gnu::hot]] bool Calls::EndPass(bool full) {
  if (!insides_.batch.empty()) Sift();
  if (full) {
    client_.RunTimers();
    server_.RunTimers();
    if (close_is_due()) CloseEngine();
  }
  client_.Proceed();
  server_.Proceed();
  return client_.has_events();
}

void Calls::Sift() {
  const std::span<neap_event> events = insides_.batch.events();
  // A reply that finds its request's payload still lent has to be copied, and to wait.
  if (client_.has_lent()) {
    for (neap_event& event : events) {
      if (event.type == NEAP_EVENT_OUTCOME && event.outcome == NEAP_DELIVERED &&
          !client_.OnNotice(event)) {
        event.type = 0;
      }
    }
  }
  size_t count = 0;
  for (neap_event& event : events) {
    bool shown = false;
    // A request that is lost must not leave its caller waiting.
    if (!TryHeap([&] { shown = Take(event); })) [[unlikely]] {
      if (Connection* connection = insides_.peers.FindLive(event.peer)) connection->EndOutOfHeap();
    }
    if (shown && &events[count++] != &event) events[count - 1] = event;
  }
  insides_.batch.Truncate(count);
}

// Returns whether the application is to see it.
bool Calls::Take(neap_event& event) {
  if (event.type != NEAP_EVENT_MESSAGE) [[unlikely]] {
    if (event.type == 0) return false;
    // Requests may come on a connection that a service has made.
    const bool not_served = server_.OnNotice(event);
    return client_.OnNotice(event) && not_served;
  }
  CallPort* port = Find(event.port);
  if (port == nullptr) return true;
  return port->serves ? server_.OnMessage(static_cast<ServingPort&>(*port), event)
                      : client_.OnMessage(event);
}

bool Calls::Arm() { return !client_.has_work() && !close_is_due() && server_.Arm(); }

Time Calls::NextTimer() const {
  return std::min({client_.NextTimer(), server_.NextTimer(), draining_ ? close_time_ : kNever});
}

}  // namespace neap::core::calls
