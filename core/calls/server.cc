#include "core/calls/server.h"

#include <algorithm>
#include <array>

#include "core/base/try_heap.h"

namespace neap::core::calls {
namespace {

// The tag of all that the server sends for itself. The application has the other outcomes.
constexpr uint64_t kOwnTag = UINT64_MAX;

}  // namespace

Server::Server(Engine& engine, std::function<void()> wake, void* owner)
    : engine_(engine),
      insides_(engine.insides()),
      owner_(owner),
      mailbox_(std::make_shared<Mailbox>(std::move(wake))) {}

Server::~Server() {
  mailbox_->Collect(/*last=*/true, [](Ticket&) {});
  const auto drop = [](List<Ticket>& tickets) {
    while (Ticket* ticket = tickets.PopFront()) {
      ticket->Abandon();
      ticket->Unref();
    }
  };
  drop(open_);
  drop(unsent_);
  for (ServingPort& port : ports_) {
    for (const auto& [peer, caller] : port.callers) {
      drop(caller->blocked);
      while (Body* body = caller->waiting.Pop()) env().memory.bodies().Unref(body);
    }
    env().memory.budget().Refund(port, port.used);
  }
}

ServingPort& Server::NewPort() {
  shown_.reserve(Batch::kCapacity);
  ServingPort& port = ports_.emplace_back();
  port.bound = false;
  has_unbound_ = true;
  return port;
}

void Server::OnUnbound(ServingPort& port) {
  port.bound = false;
  has_unbound_ = true;
  for (auto next = port.callers.begin(); next != port.callers.end();) {
    const neap_peer peer = next->first;
    OnGone(*next->second);
    next = port.callers.upper_bound(peer);
  }
}

void Server::OnDraining(ServingPort& port) {
  for (const auto& [peer, caller] : port.callers) {
    if (caller->reply_port != 0) Tell(*caller, caller->reply_port, {.kind = Kind::kGoAway});
  }
}

// The client finds out in time without it, so it is left out if there is no room.
void Server::Tell(const Caller& caller, uint16_t reply_port, const Envelope& envelope) {
  if (caller.gone || !caller.blocked.empty()) return;
  TryHeap([&] {
    engine_.Send(caller.port.number, caller.peer, reply_port, {},
                 {.tag = kOwnTag, .header = &envelope, .header_size = sizeof envelope});
  });
}

neap_status Server::PausePeer(ServingPort& port, neap_peer peer, bool paused) {
  if (insides_.peers.FindLive(peer) == nullptr) return NEAP_NO_SUCH_PEER;
  Caller* caller = FindOrMake(port, peer);
  if (caller == nullptr) return NEAP_NO_MEMORY;
  const neap_status status =
      engine_.PausePeer(port.number, peer, paused || !caller->blocked.empty());
  if (status != NEAP_OK) return status;
  caller->paused = paused;
  Regulate(*caller);
  return NEAP_OK;
}

// Null if there is no memory.
Caller* Server::FindOrMake(ServingPort& port, neap_peer peer) {
  if (port.recent != nullptr && port.recent->peer == peer) [[likely]]
    return port.recent;
  auto found = port.callers.find(peer);
  if (found == port.callers.end()) {
    std::unique_ptr<Caller> made = env().memory.New<Caller>(port, peer);
    if (!made) return nullptr;
    found = port.callers.emplace(peer, std::move(made)).first;
  }
  return port.recent = found->second.get();
}

// Follows each change to its queues.
void Server::Regulate(Caller& caller) {
  if (caller.waiting.empty() || !caller.blocked.empty() || caller.paused) {
    caller.turn_hook.Unlink();
  } else {
    caller.port.turns.PushBack(caller.turn_hook);
    crowded_.PushBack(caller.port.crowded_hook);
  }
  if (const Ticket* oldest = caller.blocked.front()) {
    overdue_.Push(caller, NanosOf(oldest->deadline));
  } else {
    caller.LeaveHeap();
  }
}

void Server::OnGone(Caller& caller) {
  if (std::exchange(caller.gone, true)) return;
  ++caller.open;  // So that it outlasts the loops.
  while (Body* body = caller.waiting.Pop()) {
    env().memory.bodies().Unref(body);
    env().stats.requests_open.Subtract();
    env().stats.requests_abandoned.Add();
    --caller.open;
  }
  for (Ticket& ticket : caller.blocked) Discard(ticket);
  for (const auto& [id, ticket] : caller.tickets) ticket->Abandon();
  for (Request& request : shown_) request.cancelled |= request.open && request.caller == &caller;
  Regulate(caller);
  --caller.open;
  RemoveIfDone(caller);
}

void Server::RemoveIfDone(Caller& caller) {
  if (!caller.gone || caller.open != 0) [[likely]]
    return;
  caller.port.recent = nullptr;
  caller.port.callers.erase(neap_peer{caller.peer});
}

[[gnu::hot]] bool Server::OnMessage(ServingPort& port, neap_event& event) {
  Envelope envelope;
  if (!envelope.ReadFrom(event)) [[unlikely]]
    return true;
  Caller* caller = FindOrMake(port, event.peer);
  if (caller == nullptr) [[unlikely]]
    throw std::bad_alloc();
  if (envelope.kind != Kind::kRequest) [[unlikely]] {
    if (envelope.kind == Kind::kCancel) OnCancel(*caller, envelope.id);
    return false;
  }
  caller->reply_port = event.remote_port;
  const Time deadline = caller->clock.DeadlineOf(envelope, env().now);
  const bool now = port.turns.empty() && caller->waiting.empty() && caller->blocked.empty() &&
                   deadline > env().now && HasRoomFor(*caller, envelope);
  if (now) [[likely]] {
    Show(*caller, envelope, deadline, event);
  } else {
    const neap_event* kept = nullptr;
    if (engine_.Keep(&event, kept) != NEAP_OK) throw std::bad_alloc();
    env().memory.CountReturned();
    auto* body = static_cast<Body*>(kept->internal);
    body->event.tag = NanosOf(deadline);
    caller->waiting.Push(body);
    ++caller->unshown;
    Regulate(*caller);
  }
  ++caller->open;
  env().stats.requests_open.Add();
  return now;
}

uint32_t Server::ReplySizeOf(const ServingPort& port, const Envelope& envelope) const {
  return static_cast<uint32_t>(std::min<size_t>(
      envelope.max_reply_size, insides_.ports.Find(port.number)->max_message_size));
}

// A caller takes no more than it leaves free, so a few that freeze cannot hold all the room.
size_t Server::NeedOf(const Caller& caller, const Envelope& envelope) const {
  return caller.room + RoomFor(ReplySizeOf(caller.port, envelope));
}

bool Server::HasRoomFor(const Caller& caller, const Envelope& envelope) const {
  return NeedOf(caller, envelope) <= env().memory.budget().Room(caller.port);
}

bool Server::CanUnpark(const ServingPort& port) const {
  return !port.parked.empty() &&
         static_cast<size_t>(port.parked.top()->heap_key()) <= env().memory.budget().Room(port);
}

void Server::SetRoom(Request& request, size_t room) {
  Caller& caller = *request.caller;
  Budget& budget = env().memory.budget();
  room > request.room ? budget.Charge(caller.port, room - request.room)
                      : budget.Refund(caller.port, request.room - room);
  caller.room += room - std::exchange(request.room, static_cast<uint32_t>(room));
}

void Server::Show(Caller& caller, const Envelope& envelope, Time deadline, neap_event& event) {
  const uint32_t max_reply_size = ReplySizeOf(caller.port, envelope);
  Request& request = shown_.emplace_back(Request{.server = this,
                                                 .caller = &caller,
                                                 .id = envelope.id,
                                                 .deadline = deadline,
                                                 .max_reply_size = max_reply_size,
                                                 .reply_port = event.remote_port});
  ++unanswered_;
  SetRoom(request, RoomFor(max_reply_size));
  event.type = NEAP_EVENT_REQUEST;
  event.header_size -= envelope.size();
  event.tag = reinterpret_cast<uintptr_t>(&request);
  if ((envelope.flags & Envelope::kHasBulk) != 0) [[unlikely]] {
    std::memcpy(&request.bulk, static_cast<const std::byte*>(event.header) + event.header_size,
                sizeof request.bulk);
  }
}

// A cancel follows its request, which by then waits, is in this batch, has a ticket, or is over.
void Server::OnCancel(Caller& caller, uint64_t id) {
  if (const auto found = caller.tickets.find(id); found != caller.tickets.end()) {
    found->second->cancelled = true;
    found->second->Abandon();
  } else if (caller.cancelled.size() < caller.open) {
    caller.cancelled.insert(id);
    has_cancels_ = true;
  }
}

// False if the request whose turn it is has no room yet.
bool Server::ShowNext(ServingPort& port) {
  Caller& caller = *port.turns.front();
  Body* body = caller.waiting.front();
  Envelope envelope;
  envelope.ReadFrom(body->event);
  const Time deadline = TimeAt(static_cast<int64_t>(body->event.tag));
  const bool cancelled = caller.cancelled.erase(envelope.id) != 0;
  const bool wanted = !cancelled && deadline > env().now;
  if (wanted && !HasRoomFor(caller, envelope)) {
    if (caller.room == 0) return false;
    caller.turn_hook.Unlink();
    port.parked.Push(caller, static_cast<int64_t>(NeedOf(caller, envelope)));
    return true;
  }

  caller.waiting.Pop();
  if (--caller.unshown == 0) caller.cancelled.clear();
  caller.turn_hook.Unlink();
  Regulate(caller);
  if (wanted) {
    insides_.batch.Add(body);
    Show(caller, envelope, deadline, insides_.batch.events().back());
    return true;
  }
  if (!cancelled)
    Tell(caller, body->event.remote_port, {.id = envelope.id, .kind = Kind::kExpired});
  env().memory.bodies().Unref(body);
  env().stats.requests_open.Subtract();
  env().stats.requests_abandoned.Add();
  --caller.open;
  return true;
}

void Server::ProceedSlowly() {
  if (std::exchange(has_cancels_, false)) {
    for (Request& request : shown_) {
      if (request.open) request.cancelled |= request.caller->cancelled.erase(request.id) != 0;
    }
  }
  Batch& batch = insides_.batch;
  while (!unsent_.empty() && batch.has_place()) {
    Ticket& ticket = *unsent_.front();
    batch.Add({.type = NEAP_EVENT_OUTCOME,
               .outcome = NEAP_FAILED,
               .cause = NEAP_CANCELLED,
               .peer = ticket.caller->peer,
               .port = ticket.caller->port.number,
               .remote_port = ticket.reply_port,
               .tag = ticket.answer().tag});
    Finish(ticket, env().stats.requests_abandoned);
  }
  // Ports take turns too, so that the batch is not all one's.
  List<ServingPort> stuck;
  for (size_t count = 0; count < Batch::kCapacity && batch.has_place() && !crowded_.empty();
       ++count) {
    ServingPort& port = *crowded_.PopFront();
    if (CanUnpark(port)) Regulate(*port.parked.top());
    const bool went =
        !port.turns.empty() && !insides_.ports.Find(port.number)->paused && ShowNext(port);
    port.crowded_hook.Unlink();
    if (!port.turns.empty() || !port.parked.empty())
      (went ? crowded_ : stuck).PushBack(port.crowded_hook);
  }
  while (ServingPort* port = stuck.PopFront()) crowded_.PushBack(port->crowded_hook);
}

// A port's reserve has room for any one reply, so it is always an answer that makes room.
bool Server::has_work() const {
  if (unanswered_ != 0 || !unsent_.empty()) return true;
  for (const ServingPort& port : crowded_) {
    if (CanUnpark(port)) return true;
    if (port.turns.empty() || insides_.ports.Find(port.number)->paused) continue;
    const Caller& caller = *port.turns.front();
    Envelope envelope;
    envelope.ReadFrom(caller.waiting.front()->event);
    if (caller.room != 0 || HasRoomFor(caller, envelope)) return true;
  }
  return false;
}

bool Server::OnNotice(const neap_event& event) {
  if (event.type == NEAP_EVENT_OUTCOME) return event.tag != kOwnTag || !has_served_[event.port];
  bool ours = false;
  for (ServingPort& port : ports_) {
    if (event.type != NEAP_EVENT_PEER_DOWN && event.port != port.number) continue;
    const auto found = port.callers.find(event.peer);
    if (found == port.callers.end()) continue;
    Caller& caller = *found->second;
    if (event.type == NEAP_EVENT_PEER_DOWN) {
      OnGone(caller);
    } else if (event.type == NEAP_EVENT_WRITABLE && !caller.gone) {
      ours |= event.remote_port == caller.reply_port;
      SendBlocked(caller);
    }
  }
  return !ours;
}

neap_status Server::Send(const Request& request, const Answer& answer) {
  const Envelope envelope{.id = request.id, .kind = answer.kind};
  std::array<std::byte, NEAP_MAX_CALL_HEADER + sizeof envelope> header;  // NOLINT(*-member-init)
  CopyShort(header.data(), answer.header.data, answer.header.size);
  std::memcpy(&header[answer.header.size], &envelope, sizeof envelope);
  return engine_.Send(request.caller->port.number, request.caller->peer, request.reply_port,
                      answer.payload,
                      {.flags = answer.send_flags,
                       .tag = answer.send_flags == NEAP_SEND_BORROW ? answer.tag : kOwnTag,
                       .header = header.data(),
                       .header_size = answer.header.size + sizeof envelope});
}

[[gnu::hot]] neap_status Server::Reply(Request& request, const Answer& answer) {
  if (!request.open) [[unlikely]]
    return NEAP_NOT_FOUND;
  // NEAP_EVENT_CLOSED may be in this very batch, and no outcome can follow it.
  if (env().closing && answer.kind != Kind::kUnanswered) [[unlikely]]
    return NEAP_CLOSED;
  // A ticket cuts an error to size.
  if (IsWanted(request) && request.caller->blocked.empty() && answer.kind != Kind::kError)
      [[likely]] {
    const neap_status status = Send(request, answer);
    if (status == NEAP_INVALID_ARGUMENT) return status;
    if (status == NEAP_OK) [[likely]] {
      request.open = false;
      --unanswered_;
      Finish(request, ResultOf(answer));
      return NEAP_OK;
    }
  }
  const auto unref = [](Ticket* ticket) { ticket->Unref(); };
  std::unique_ptr<Ticket, decltype(unref)> ticket(new Ticket(request, mailbox_), unref);
  ticket->Store(answer);
  request.open = false;
  --unanswered_;
  OnAnswered(*ticket.release());
  return NEAP_OK;
}

neap_status Server::Keep(const neap_event* event, const neap_event*& kept) {
  // The engine makes sure that it is of this batch, before its tag is believed.
  const std::span<neap_event> events = insides_.batch.events();
  if (event < events.data() || event >= events.data() + events.size() || event->internal == nullptr)
    return engine_.Keep(event, kept);
  Request& request = Request::Of(*event);
  const auto unref = [](Ticket* ticket) { ticket->Unref(); };
  std::unique_ptr<Ticket, decltype(unref)> ticket(new Ticket(request, mailbox_), unref);
  // One that has been answered can still be kept, for the sake of its bytes.
  const bool indexed =
      request.open && request.caller->tickets.try_emplace(request.id, ticket.get()).second;
  if (const neap_status status = engine_.Keep(event, kept); status != NEAP_OK) {
    if (indexed) request.caller->tickets.erase(request.id);
    return status;
  }
  neap_event& copy = static_cast<Body*>(kept->internal)->event;
  copy.type = NEAP_EVENT_REQUEST;
  copy.header_size = event->header_size;
  copy.tag = reinterpret_cast<uintptr_t>(static_cast<Request*>(ticket.get()));
  if (std::exchange(request.open, false)) {
    --unanswered_;
    ticket->Ref();
    open_.PushBack(ticket->hook);
  }
  static_cast<void>(ticket.release());
  return NEAP_OK;
}

void Server::DropUnanswered() {
  for (Request& request : shown_) {
    if (!request.open || TryHeap([&] { Reply(request, {}); })) continue;
    // The caller learns nothing, and runs into its deadline.
    request.open = false;
    --unanswered_;
    Finish(request, env().stats.requests_unanswered);
  }
}

void Server::CollectMail(bool last) {
  mailbox_->Collect(last, [this](Ticket& ticket) { OnAnswered(ticket); });
}

void Server::OnAnswered(Ticket& ticket) {
  Caller& caller = *ticket.caller;
  if ((caller.blocked.empty() || !IsWanted(ticket)) && TrySettle(ticket)) return;
  // It is known by now how much of its room it needs.
  SetRoom(ticket, std::min<size_t>(RoomFor(ticket.stored_size()), ticket.room));
  const bool first = caller.blocked.empty();
  ticket.hook.Unlink();
  caller.blocked.PushBack(ticket.hook);
  if (!first) return;
  TryHeap([&] { engine_.PausePeer(caller.port.number, caller.peer, true); });
  Regulate(caller);
}

// False if it would block.
bool Server::TrySettle(Ticket& ticket) {
  neap_status status = NEAP_CANCELLED;
  if (IsWanted(ticket)) {
    status = NEAP_NO_MEMORY;
    TryHeap([&] { status = Send(ticket, ticket.answer()); });
  }
  if (WouldBlock(status)) return false;
  if (status == NEAP_OK) {
    Finish(ticket, ResultOf(ticket.answer()));
    return true;
  }
  if (IsWanted(ticket))
    Tell(*ticket.caller, ticket.reply_port, {.id = ticket.id, .kind = Kind::kUnanswered});
  Discard(ticket);
  return true;
}

void Server::SendBlocked(Caller& caller) {
  if (caller.blocked.empty()) return;
  while (Ticket* oldest = caller.blocked.front()) {
    if (oldest->deadline <= env().now) {
      Discard(*oldest);
    } else if (!TrySettle(*oldest)) {
      break;
    }
  }
  if (caller.blocked.empty() && !caller.paused)
    engine_.PausePeer(caller.port.number, caller.peer, false);
  Regulate(caller);
}

void Server::RunTimers() {
  constexpr int kCallersPerPass = 64;
  for (int count = 0; count < kCallersPerPass && NextTimer() <= env().now; ++count)
    SendBlocked(*overdue_.top());
  if (!has_unbound_) return;
  ports_.remove_if([](const ServingPort& port) { return !port.bound && port.callers.empty(); });
  has_unbound_ = std::ranges::any_of(ports_, [](const ServingPort& port) { return !port.bound; });
}

// For an answer that will not be sent.
void Server::Discard(Ticket& ticket) {
  const Answer& answer = ticket.answer();
  if (answer.send_flags == NEAP_SEND_BORROW) {
    ticket.hook.Unlink();
    return unsent_.PushBack(ticket.hook);
  }
  PeerBuffers& buffers = env().memory.peer_buffers();
  if (answer.send_flags == NEAP_SEND_HAND_OVER && answer.payload.size() == 1 &&
      buffers.Find(answer.payload[0].data) != nullptr) {
    buffers.Release(answer.payload[0].data);
  }
  Finish(ticket, env().stats.requests_abandoned);
}

Counter& Server::ResultOf(const Answer& answer) const {
  return answer.kind == Kind::kUnanswered ? env().stats.requests_unanswered
                                          : env().stats.requests_answered;
}

void Server::Finish(Request& request, Counter& result) {
  Caller& caller = *request.caller;
  SetRoom(request, 0);
  if (!caller.waiting.empty()) [[unlikely]]
    Regulate(caller);
  env().stats.requests_open.Subtract();
  result.Add();
  if (--caller.open == 0 && !caller.cancelled.empty()) [[unlikely]]
    caller.cancelled.clear();
  RemoveIfDone(caller);
}

void Server::Finish(Ticket& ticket, Counter& result) {
  auto& tickets = ticket.caller->tickets;
  if (const auto found = tickets.find(ticket.id);
      found != tickets.end() && found->second == &ticket)
    tickets.erase(found);
  ticket.hook.Unlink();
  Finish(static_cast<Request&>(ticket), result);
  ticket.Unref();
}

}  // namespace neap::core::calls
