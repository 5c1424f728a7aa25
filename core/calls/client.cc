#include "core/calls/client.h"

#include <algorithm>
#include <new>

#include "core/base/try_heap.h"

namespace neap::core::calls {
namespace {

using State = Call::State;

constexpr size_t kDefaultReplySize = 64 * kKiB;
// How many calls a pass may send or expire.
constexpr size_t kCallsPerPass = 1024;

const char* MistakeIn(const neap_call_options& options) {
  constexpr uint32_t kBulk = NEAP_CALL_BULK_READ | NEAP_CALL_BULK_WRITE;
  if ((options.flags & ~(NEAP_CALL_REPEATABLE | NEAP_CALL_BORROW | NEAP_CALL_FAIL_FAST | kBulk)) !=
      0) {
    return "`options->flags` has a bit that this release does not know; zero the struct, and use "
           "only the NEAP_CALL_ flags";
  }
  if (options.deadline_ns < 0) return "`options->deadline_ns` is negative; for 30 s, pass 0";
  if (((options.flags & kBulk) != 0 || options.bulk.size != 0) &&
      ((options.flags & kBulk) == 0 || !IsRange({options.bulk.data, options.bulk.size}))) {
    return "`options->bulk` and the NEAP_CALL_BULK_ flags go together; give a range and what the "
           "server may do with it, or neither";
  }
  return MistakeInHeader(options.header, options.header_size);
}

// Whether another line, or a later try, could fare better.
bool IsPassing(neap_status cause) {
  return cause == NEAP_DRAINING || cause == NEAP_NO_SUCH_PORT ||
         (cause >= NEAP_UNREACHABLE && cause < NEAP_INVALID_ARGUMENT);
}

// For an end that has no details of its own.
const char* TextOf(const neap_event& end) {
  switch (end.cause) {
    case NEAP_CANCELLED:
      return "the call was cancelled";
    case NEAP_DEADLINE:
      return "no answer came before the call's deadline";
    case NEAP_NO_SUCH_PORT:
      return "the server has not bound that port; check the number, and what runs there";
    case NEAP_NOT_ALLOWED:
      return "the server's port does not accept this node's key; check security.key_file";
    case NEAP_TOO_LARGE:
      return "the request is larger than the server's port takes";
    case NEAP_DRAINING:
      return "the server is draining, and takes no new calls";
    case NEAP_CLOSED:
      return "this node is closing";
    case NEAP_NO_MEMORY:
      return "there is no memory for the call; raise memory.budget";
    case NEAP_INVALID_ARGUMENT:
      return "its bulk cannot be exposed; the node's log says why";
    default:
      return "its connection has ended";
  }
}

}  // namespace

Client::~Client() {
  table_.ForEach([&](Call& call) {
    if (call.reply != nullptr) env().memory.bodies().Unref(call.reply);
    Destroy(call);
  });
}

CallingPort& Client::NewPort() {
  shown_.reserve(Batch::kCapacity);
  CallingPort& port = ports_.emplace_back(env().memory);
  port.bound = false;
  has_unbound_ = true;
  return port;
}

void Client::OnUnbound(CallingPort& port) {
  port.bound = false;
  has_unbound_ = true;
  services_.ForEach([&](Service& service) {
    if (&service.port == &port) Close(service.id);
  });
}

neap_status Client::Close(neap_service id) {
  Service* service = services_.Find(id);
  if (service == nullptr) return NEAP_NOT_FOUND;
  EndAll(service->waiting, NEAP_CANCELLED, nullptr);
  for (Line& line : service->lines) {
    EndAll(line.waiting, NEAP_CANCELLED, nullptr);
    for (Call& call : line.sent) GiveUp(call, NEAP_CANCELLED);
  }
  services_.Close(*service);
  return NEAP_OK;
}

// Those that have been sent end with their connections.
void Client::OnNodeClosing() {
  services_.ForEach([&](Service& service) {
    EndAll(service.waiting, NEAP_CLOSED, nullptr);
    for (Line& line : service.lines) EndAll(line.waiting, NEAP_CLOSED, nullptr);
  });
}

neap_status Client::Check(Service* service, Segments payload, const neap_call_options& options,
                          size_t& size) {
  constexpr const char* kCall = "neap_call";
  if (service == nullptr) [[unlikely]]
    return engine_.Refuse(kCall, "`service` is not open; pass one from neap_service_open()");
  if (env().closing) [[unlikely]]
    return NEAP_CLOSED;
  if (const char* mistake = MistakeIn(options)) [[unlikely]]
    return engine_.Refuse(kCall, mistake);
  return engine_.CheckSegments(kCall, payload, env().config.max_message_size, size);
}

[[gnu::hot]] neap_status Client::Start(neap_service id, Segments payload,
                                       const neap_call_options& options, bool blocking,
                                       neap_call_id& handle) {
  Service* service = services_.Find(id);
  size_t size = 0;
  if (const neap_status fault = Check(service, payload, options, size)) return fault;
  const size_t most = insides_.ports.Find(service->port.number)->max_message_size;
  if (options.max_reply_size > most) [[unlikely]] {
    engine_.Complain("neap_call",
                     "`options->max_reply_size` is above the port's limit; bind it with a larger "
                     "`max_message_size`");
    return NEAP_TOO_LARGE;
  }
  Line* line = service->current;
  // The latest line that has ended can still say why.
  const bool lost = options.peer != 0 && options.peer == service->lost.peer;
  if (options.peer != 0 && !lost) {
    line = services_.FindLine(options.peer);
    if (line == nullptr || &line->service != service ||
        insides_.peers.Find(options.peer)->closing()) {
      return NEAP_NO_SUCH_PEER;
    }
  }
  Call* call = table_.Reserve() ? NewCall(*service, payload, size, options) : nullptr;
  if (call == nullptr) [[unlikely]]
    return NEAP_NO_MEMORY;

  call->max_reply_size = static_cast<uint32_t>(
      options.max_reply_size != 0 ? options.max_reply_size : std::min(most, kDefaultReplySize));
  call->remote_port = blocking ? 0 : service->remote_port;
  call->pinned = options.peer != 0;
  call->started = env().memory.clock().Now();
  call->deadline =
      options.deadline_ns != 0 ? TimeAt(options.deadline_ns) : call->started + kDefaultTimeout;
  table_.Add(*call);
  handle = call->handle;
  ++service->port.users;
  env().stats.calls_open.Add();

  if (lost) [[unlikely]] {
    call->details = service->lost.details;
    End(*call, NEAP_FAILED, NEAP_UNREACHABLE);
    return NEAP_OK;
  }
  List<Call>& waiting = call->pinned ? line->waiting : service->waiting;
  if (call->pinned) call->line = line;
  if (call->deadline <= call->started || call->deadline > call->started + kDefaultTimeout)
      [[unlikely]] {
    engine_.CheckDeadline("neap_call", call->deadline);
    if (call->deadline <= call->started) {
      End(*call, NEAP_FAILED, NEAP_DEADLINE);
      return NEAP_OK;
    }
  }
  if (!waiting.empty()) {
    waiting.PushBack(call->queue_hook);
  } else if (line == nullptr || !MaySend(*call, *line) || !Send(*call, *line)) {
    waiting.PushBack(call->queue_hook);
    services_.Schedule(*service, env().now);
  }
  return NEAP_OK;
}

// Null if there is no room.
Call* Client::NewCall(Service& service, Segments payload, size_t size,
                      const neap_call_options& options) {
  const bool has_bulk = options.bulk.size != 0;
  const size_t header_size = options.header_size + (has_bulk ? sizeof(Bulk) : 0) + sizeof(Envelope);
  const bool is_short = header_size + size <= Entry::kMaxInline;
  CallingPort& port = service.port;
  BodyStore& bodies = env().memory.bodies();
  Body* body = nullptr;
  if (!is_short) {
    const bool borrow = (options.flags & NEAP_CALL_BORROW) != 0;
    const size_t cost =
        borrow ? BodyStore::BorrowedCost(0, payload.size()) : BodyStore::Cost(0, size);
    if (cost > env().memory.budget().Room(port)) return nullptr;
    body = borrow ? bodies.NewBorrowed(port, 0, payload) : bodies.New(port, 0, size);
    if (body == nullptr) return nullptr;
    if (!borrow) CopySegments(body->segments(), 0, payload, 0, size);
  }
  void* place = port.slab().Allocate(sizeof(Call) + (has_bulk ? sizeof(Segment) : 0) + header_size +
                                     (is_short ? size : 0));
  if (place == nullptr) [[unlikely]] {
    if (body != nullptr) bodies.Unref(body);
    return nullptr;
  }
  Call& call = *new (place) Call(port, service);
  call.tag = options.tag;
  call.flags = static_cast<uint8_t>(options.flags);
  call.header_size = static_cast<uint16_t>(header_size);
  call.payload = body;
  if (has_bulk) std::memcpy(call.tail(), &options.bulk, sizeof(Segment));
  CopyShort(call.header(), options.header, options.header_size);
  if (is_short) {
    call.short_size = static_cast<uint16_t>(size);
    std::byte* to = call.header() + header_size;
    for (const Segment& segment : payload)
      CopyShort(std::exchange(to, to + segment.size), segment.data, segment.size);
  }
  return &call;
}

void Client::Destroy(Call& call) {
  table_.Remove(call);
  --call.port.users;
  if (call.payload != nullptr) env().memory.bodies().Unref(call.payload);
  call.~Call();
  Slab::Free(&call);
}

bool Client::MaySend(const Call& call, Line& line) {
  if (line.blocked || !services_.IsLinked(line)) return false;
  if (HasRoom(call, line)) [[likely]]
    return true;
  call.port.starved.PushBack(line.service.starved_hook);
  has_starved_ = true;
  return false;
}

// The replies that are awaited fit the port beside those that the application keeps, without
// congesting it, so a server can always get rid of them. A line takes no more than it leaves free,
// and one with nothing under way goes by what is really there. So stalled lines stop no other.
bool Client::HasRoom(const Call& call, const Line& line) const {
  const Port& port = *insides_.ports.Find(call.port.number);
  const size_t need = RoomFor(call.max_reply_size);
  const size_t held = port.held();
  const size_t whole = port.account->used + env().memory.budget().Room(*port.account);
  const size_t room = Less(whole / 4 * 3, held);
  if (line.room == 0) return need <= room || held == 0;
  return line.room + need <= Less(room, call.port.awaited);
}

// False, with nothing changed, if it has to wait. Otherwise it is on the line, or has ended.
bool Client::Send(Call& call, Line& line) {
  Service& service = line.service;
  const int64_t left = (call.deadline - call.started).count() / 1000;
  const Time now = std::max(env().now, call.started);
  Envelope envelope{.id = table_.NextId(call.handle),
                    .max_reply_size = call.max_reply_size,
                    .client_time = WrappedMicros(now),
                    .time_left = Envelope::kNoLimit,
                    .kind = Kind::kRequest,
                    .flags = line.reset_clock ? uint8_t{Envelope::kResetClock} : uint8_t{0}};
  if (left < Envelope::kNoLimit) envelope.time_left = (call.deadline - now).count() / 1000 + 1;

  const Segment short_payload = call.short_payload();
  const bool lend = call.payload != nullptr;
  Bulk bulk;
  neap_status status = NEAP_OK;
  const auto send = [&] {
    if (call.has_bulk()) [[unlikely]] {
      Segment range;
      std::memcpy(&range, call.tail(), sizeof range);
      static_assert(NEAP_CALL_BULK_READ >> 2 == NEAP_EXPOSE_READ &&
                    NEAP_CALL_BULK_WRITE >> 2 == NEAP_EXPOSE_WRITE);
      status = engine_.Expose(
          line.peer, range, call.flags >> 2 & (NEAP_EXPOSE_READ | NEAP_EXPOSE_WRITE), bulk.cookie);
      if (status != NEAP_OK) return;
      bulk.size = range.size;
      envelope.flags |= Envelope::kHasBulk;
      std::memcpy(call.bulk(), &bulk, sizeof bulk);
    }
    std::memcpy(call.envelope(), &envelope, sizeof envelope);
    status = engine_.Send(call.port.number, line.peer, service.remote_port,
                          lend ? call.payload->segments() : Segments(&short_payload, 1),
                          {.flags = lend ? uint32_t{NEAP_SEND_BORROW} : 0,
                           .tag = envelope.id,
                           .header = call.header(),
                           .header_size = call.header_size});
  };
  if (!TryHeap(send)) status = NEAP_NO_MEMORY;
  if (status != NEAP_OK) [[unlikely]] {
    if (bulk.size != 0) engine_.Revoke(line.peer, bulk.cookie);
    line.blocked = WouldBlock(status);
    if (!line.blocked) End(call, NEAP_FAILED, status);
    return !line.blocked;
  }

  call.attempt = envelope.id;
  call.state = State::kSent;
  call.line = &line;
  call.peer = line.peer;
  call.lent = lend;
  lent_ += lend ? 1 : 0;
  call.queue_hook.Unlink();
  line.sent.PushBack(call.queue_hook);
  line.room += RoomFor(call.max_reply_size);
  call.port.awaited += RoomFor(call.max_reply_size);
  line.reset_clock = false;
  if (!service.in_heap()) services_.Schedule(service, now + env().config.path_timeout / 2);
  return true;
}

void Client::Feed(List<Call>& waiting, Line& line, size_t& allowance) {
  for (; allowance != 0 && !waiting.empty(); --allowance) {
    Call& call = *waiting.front();
    if (call.deadline <= env().now) {
      GiveUp(call, NEAP_DEADLINE);
    } else if (!MaySend(call, line) || !Send(call, line)) {
      return;
    }
  }
}

void Client::Feed(Service& service, size_t& allowance) {
  for (Line& line : service.lines) Feed(line.waiting, line, allowance);
  if (service.current != nullptr) Feed(service.waiting, *service.current, allowance);
}

// Nothing announces that the application has released a reply, so every pass tries. Each has a
// turn by the clock too.
void Client::FeedStarved(CallingPort& port) {
  constexpr int kServicesPerPass = 8;
  size_t allowance = kCallsPerPass;
  for (int count = 0; count < kServicesPerPass && !port.starved.empty(); ++count) {
    Service& service = *port.starved.PopFront();
    const size_t before = allowance;
    Feed(service, allowance);
    if (allowance == 0 || (allowance != before && !port.starved.empty()))
      services_.Schedule(service, env().now);  // So that another pass follows.
    if (port.starved.only() == &service) break;
  }
  has_starved_ |= !port.starved.empty();
}

void Client::ProceedSlowly() {
  if (std::exchange(has_starved_, false)) {
    for (CallingPort& port : ports_) FeedStarved(port);
  }
  // A dial costs as much as many sends.
  constexpr size_t kCostOfTurn = 16;
  for (size_t allowance = kCallsPerPass; allowance != 0; allowance = Less(allowance, kCostOfTurn)) {
    Service* service = services_.PopDue();
    if (service == nullptr) break;
    Feed(*service, allowance);
    services_.Tend(*service);
    if (allowance == 0) services_.Schedule(*service, env().now);
  }

  Batch& batch = insides_.batch;
  while (!ended_.empty() && batch.has_place()) {
    Call& call = *ended_.front();
    if (call.reply != nullptr) {
      batch.Add(call.reply);
    } else {
      batch.Add(neap_event{});
    }
    neap_event& event = batch.events().back();
    Describe(call, event);
    if (call.reply == nullptr) {
      const char* text = call.details ? shown_.emplace_back(call.details)->c_str() : TextOf(event);
      event.header = text;
      event.header_size = static_cast<uint32_t>(std::strlen(text));
    }
    Destroy(call);
  }
}

// Turns the event into the call's REPLY, and counts it.
void Client::Describe(Call& call, neap_event& event) {
  event.type = NEAP_EVENT_REPLY;
  event.outcome = call.outcome;
  event.cause = call.cause;
  event.peer = call.peer;
  event.port = call.port.number;
  event.remote_port = call.remote_port;
  event.tag = call.tag;

  Stats& stats = env().stats;
  stats.calls_open.Subtract();
  stats.call_time.Observe(std::max(env().now - call.started, Duration()).count());
  if (call.outcome == NEAP_DELIVERED) {
    (call.cause == NEAP_OK ? stats.calls_replied : stats.calls_with_errors).Add();
  } else {
    (call.outcome == NEAP_FAILED ? stats.calls_failed : stats.calls_unknown).Add();
  }
}

[[gnu::hot]] bool Client::OnMessage(neap_event& event) {
  Envelope envelope;
  if (!envelope.ReadFrom(event)) [[unlikely]]
    return true;
  event.header_size -= envelope.size();
  Call* call = table_.Occupant(envelope.id);
  if (call != nullptr && call->attempt == envelope.id && call->state == State::kSent &&
      call->peer == event.peer && call->port.number == event.port) [[likely]] {
    return OnAnswer(*call, envelope.kind, event);
  }
  if (envelope.kind == Kind::kGoAway) {
    if (Line* line = services_.FindLine(event.peer)) services_.Retire(*line, "it is draining");
  } else if (envelope.kind == Kind::kReply || envelope.kind == Kind::kError) {
    env().stats.late_replies.Add();
  }
  return false;
}

bool Client::OnAnswer(Call& call, Kind kind, neap_event& event) {
  Line& line = *call.line;
  if (kind == Kind::kExpired) [[unlikely]] {
    // The server thinks that it is later than it is, or has only just beaten the timer here.
    line.reset_clock = true;
    call.outcome = NEAP_FAILED;
    Recall(call, NEAP_DRAINING);
    return false;
  }
  // A kind that a later release has added is at worst an error.
  call.outcome = NEAP_DELIVERED;
  call.cause = kind == Kind::kReply        ? NEAP_OK
               : kind == Kind::kUnanswered ? NEAP_UNANSWERED
                                           : NEAP_SERVER_ERROR;
  if (kind == Kind::kReply && event.payload_size > call.max_reply_size) [[unlikely]] {
    call.outcome = NEAP_UNKNOWN;
    call.cause = NEAP_INCOMPATIBLE;
    call.details = MakeDetails({"the server's reply is larger than the call allowed"});
    Recall(call, NEAP_INCOMPATIBLE);
    return false;
  }
  if (std::exchange(line.service.failures, 0) != 0) line.service.portless.clear();
  if (!call.lent) [[likely]] {
    LeaveLine(call);
    Describe(call, event);
    Destroy(call);
    return true;
  }
  const neap_event* kept = nullptr;
  if (engine_.Keep(&event, kept) == NEAP_OK) {
    env().memory.CountReturned();
    call.reply = static_cast<Body*>(kept->internal);
    call.reply->event.header_size = event.header_size;
  } else {
    call.outcome = NEAP_UNKNOWN;
    call.cause = NEAP_NO_MEMORY;
  }
  Recall(call, call.cause);
  return false;
}

bool Client::OnNotice(const neap_event& event) {
  Line* line = services_.FindLine(event.peer);
  if (line == nullptr) return true;
  Service& service = line->service;
  switch (event.type) {
    case NEAP_EVENT_OUTCOME: {
      if (event.port != service.port.number) return true;
      Call* call = table_.Occupant(event.tag);
      if (call != nullptr && call->attempt == event.tag && call->line == line &&
          call->state != State::kWaiting) {
        OnOutcome(*call, event);
      }
      return false;
    }
    case NEAP_EVENT_WRITABLE:
      if (event.port != service.port.number) return true;
      line->blocked = false;
      break;
    case NEAP_EVENT_PEER_UP:
      if (Line* old = services_.OnUp(*line)) Replace(*old);
      break;
    case NEAP_EVENT_PEER_DOWN:
      OnDown(*line, event);
      return false;
    default:
      break;
  }
  if (!service.closed) services_.Schedule(service, env().now);
  return false;
}

void Client::OnOutcome(Call& call, const neap_event& event) {
  lent_ -= std::exchange(call.lent, false) ? 1 : 0;
  const bool delivered = event.outcome == NEAP_DELIVERED;
  if (call.state == State::kRecalling) {
    // Whatever the server has said stands. Otherwise the datagram knows best.
    if (call.outcome == 0) call.outcome = event.outcome == NEAP_FAILED ? NEAP_FAILED : NEAP_UNKNOWN;
    return RetryOrEnd(call, call.outcome, call.cause);
  }
  if (delivered) return;
  Line& line = *call.line;
  if (event.outcome == NEAP_UNKNOWN) return;  // PEER_DOWN follows, and says more.
  // A request has no deadline but that of a close.
  const neap_status cause = event.cause == NEAP_DEADLINE ? NEAP_CLOSED : event.cause;
  if (cause == NEAP_NO_SUCH_PORT && !services_.MayFindPortElsewhere(line)) call.given_up = true;
  // The next call should not meet the same.
  if (cause == NEAP_DRAINING || cause == NEAP_NO_SUCH_PORT || cause == NEAP_NOT_ALLOWED)
    services_.Retire(line, TextOf(event));
  RetryOrEnd(call, NEAP_FAILED, cause);
}

// Every outcome has come, so none of its calls is lent or being recalled.
void Client::OnDown(Line& line, const neap_event& event) {
  Service& service = line.service;
  const char* text = static_cast<const char*>(event.header);
  const Details details = MakeDetails({text});
  const bool was_current = &line == service.current;
  services_.Retire(line, text);
  for (Call& call : line.sent) {
    call.details = details;
    RetryOrEnd(call, NEAP_UNKNOWN, event.cause == NEAP_CLOSED ? NEAP_CLOSED : NEAP_UNREACHABLE);
  }
  EndAll(line.waiting, NEAP_UNREACHABLE, details);
  if (line.up) service.lost = {line.peer, details};
  if (was_current && !line.up) {
    // Nobody at any of its addresses will have this node.
    const bool refused = event.cause >= NEAP_INVALID_ARGUMENT;
    for (Call& call : service.waiting) {
      if (!refused && (call.flags & NEAP_CALL_FAIL_FAST) == 0) continue;
      call.details = details;
      End(call, NEAP_FAILED, event.cause);
    }
  }
  services_.Remove(line);
}

// For a line that is out of reach, once another is up.
void Client::Replace(Line& line) {
  services_.Retire(line, "it is out of reach");
  for (Call& call : line.sent) {
    if (call.state == State::kSent && call.repeatable() && !call.pinned)
      Recall(call, NEAP_UNREACHABLE);
  }
}

neap_status Client::Cancel(neap_call_id handle) {
  Call* call = table_.Occupant(handle);
  if (call == nullptr || call->handle != handle || call->state == State::kEnded || call->given_up ||
      call->reply != nullptr) {
    return NEAP_NOT_FOUND;
  }
  GiveUp(*call, NEAP_CANCELLED);
  return NEAP_OK;
}

void Client::RunTimers() {
  // A crowd that has waited in vain shares one explanation.
  const Service* explained = nullptr;
  Details details;
  for (size_t count = 0; count < kCallsPerPass; ++count) {
    Call* call = table_.earliest();
    if (call == nullptr || call->deadline > env().now) break;
    if (call->state == State::kWaiting && !call->pinned) {
      if (std::exchange(explained, call->service) != call->service)
        details = services_.Explain(*call->service);
      call->details = details;
    }
    GiveUp(*call, NEAP_DEADLINE);
  }
  if (!has_unbound_) return;
  ports_.remove_if([](const CallingPort& port) { return !port.bound && port.users == 0; });
  has_unbound_ = std::ranges::any_of(ports_, [](const CallingPort& port) { return !port.bound; });
}

Time Client::NextTimer() const {
  const Call* call = table_.earliest();
  return std::min(call != nullptr ? call->deadline : kNever, services_.NextTurn());
}

void Client::GiveUp(Call& call, neap_status cause) {
  CallTable::ForgetDeadline(call);
  if (std::exchange(call.given_up, true)) return;
  if (call.state == State::kWaiting) return End(call, NEAP_FAILED, cause);
  if (call.state == State::kSent) return Recall(call, cause);
  if (IsPassing(call.cause)) call.cause = static_cast<uint8_t>(cause);
}

// Ends an attempt, as soon as its datagram allows. Unless `outcome` is set, the server has not
// answered.
void Client::Recall(Call& call, neap_status cause) {
  const uint16_t port = call.port.number;
  const Line& line = *call.line;
  bool recalled = false;
  TryHeap([&] {
    recalled = engine_.Cancel(port, line.peer, call.attempt) == NEAP_OK;
    // The server sees a deadline for itself. If this finds no room, it only does needless work.
    if (call.outcome != 0 || cause == NEAP_DEADLINE || line.blocked) return;
    const Envelope cancel{.id = call.attempt, .kind = Kind::kCancel};
    engine_.Send(port, line.peer, line.service.remote_port, {},
                 {.header = &cancel, .header_size = sizeof cancel});
  });
  call.state = State::kRecalling;
  call.cause = static_cast<uint8_t>(cause);
  if (recalled || call.lent) return;
  RetryOrEnd(call, call.outcome != 0 ? call.outcome : uint8_t{NEAP_UNKNOWN}, cause);
}

// For a call that is on a line, or waits for one.
void Client::LeaveLine(Call& call) {
  Line& line = *std::exchange(call.line, nullptr);
  call.queue_hook.Unlink();
  if (call.state != State::kWaiting) {
    line.room -= RoomFor(call.max_reply_size);
    call.port.awaited -= RoomFor(call.max_reply_size);
    if (call.has_bulk()) [[unlikely]] {
      Bulk bulk;
      std::memcpy(&bulk, call.bulk(), sizeof bulk);
      engine_.Revoke(line.peer, bulk.cookie);
    }
  }
  Service& service = line.service;
  if (!service.waiting.empty() || !line.waiting.empty()) services_.Schedule(service, env().now);
  services_.CloseIfDone(line);
}

// For an attempt that is over, with that outcome.
void Client::RetryOrEnd(Call& call, uint16_t outcome, neap_status cause) {
  Line& line = *call.line;
  // Only a request that the server has let expire can go again on its own line.
  const bool has_way = !call.pinned || (call.state == State::kRecalling && !line.retired);
  if (!IsPassing(cause) || call.given_up || env().closing || !has_way ||
      (outcome != NEAP_FAILED && !call.repeatable())) {
    return End(call, outcome, cause);
  }
  Service& service = *call.service;
  LeaveLine(call);
  call.maybe_ran |= outcome != NEAP_FAILED;
  call.state = State::kWaiting;
  call.outcome = 0;
  call.details.reset();
  if (call.pinned) call.line = &line;
  (call.pinned ? line.waiting : service.waiting).PushFront(call.queue_hook);
  services_.Schedule(service, env().now);
  env().stats.call_retries.Add();
}

void Client::End(Call& call, uint16_t outcome, neap_status cause) {
  if (call.line != nullptr) {
    LeaveLine(call);
  } else if (call.service->waiting.front() == &call && !call.service->closed) {
    services_.Schedule(*call.service, env().now);  // The next may need less room.
  }
  CallTable::ForgetDeadline(call);
  call.service = nullptr;
  call.state = State::kEnded;
  call.outcome = static_cast<uint8_t>(
      outcome == NEAP_FAILED && call.maybe_ran ? uint16_t{NEAP_UNKNOWN} : outcome);
  call.cause = static_cast<uint8_t>(cause);
  call.queue_hook.Unlink();
  ended_.PushBack(call.queue_hook);
}

void Client::EndAll(List<Call>& waiting, neap_status cause, const Details& details) {
  for (Call& call : waiting) {
    call.details = details;
    End(call, NEAP_FAILED, cause);
  }
}

}  // namespace neap::core::calls
