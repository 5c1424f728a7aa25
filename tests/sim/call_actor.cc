#include "tests/sim/call_actor.h"

#include <cstring>

#include "absl/strings/str_cat.h"

namespace neap::sim {
namespace {

using core::calls::Calls;
using core::calls::Request;

// The bytes of a payload depend on its call, so one that goes astray shows.
std::string_view BytesFor(uint32_t number, size_t size) {
  constexpr size_t kPlaces = 4099;
  static const std::string bytes = [] {
    std::string made(core::kMiB + kPlaces, '\0');
    Dice dice(1);
    for (char& each : made) each = static_cast<char>(dice.Next());
    return made;
  }();
  return std::string_view(bytes).substr(number % kPlaces, size);
}

bool Holds(const neap_event& event, std::string_view expected) {
  if (event.payload_size != expected.size()) return false;
  for (const core::Segment& part : core::Segments(event.payload, event.segment_count)) {
    if (!expected.starts_with({static_cast<const char*>(part.data), part.size})) return false;
    expected.remove_prefix(part.size);
  }
  return true;
}

Order OrderIn(const neap_event& event) {
  Order order;
  NEAP_ASSERT(event.header_size == sizeof order);
  std::memcpy(&order, event.header, sizeof order);
  return order;
}

}  // namespace

CallActor::CallActor(CallStage& stage, uint16_t host, const NodeOptions& options)
    : stage_(stage), host_(host), node_(stage.world.Start(host, options)) {
  node_.on_event = [this](const neap_event& event) { OnEvent(event); };
  for (uint16_t port : {kFront, kBack, kCalling}) {
    const neap_port_options role{.flags = port == kCalling ? NEAP_PORT_CALLS : NEAP_PORT_SERVES};
    NEAP_ASSERT(calls().Bind(port, role).ok());
  }
}

// What it has kept is released after the node has gone, which has to work too.
CallActor::~CallActor() {
  stage_.world.Crash(host_);
  for (CallRecord& record : stage_.records) {
    if (record.caller != this) continue;
    record.caller = nullptr;
    if (record.forwarded != nullptr) Calls::Release(*std::exchange(record.forwarded, nullptr));
  }
  stage_.open_calls -= open_calls;
  for (const neap_event* kept : requests_) Calls::Release(*kept);
  ReleaseReplies();
}

void CallActor::Violate(const CallRecord& record, const std::string& what) {
  stage_.result.Violate(absl::StrCat("call ", record.order.number, " ", what));
}

neap_service CallActor::Open(const std::string& names, uint16_t port) {
  return calls().Open(kCalling, core::Target::Parse(names).value(), port).value();
}

CallRecord* CallActor::Call(neap_service service, Order order, neap_call_options options) {
  order.number = stage_.records.size();
  CallRecord& record = stage_.records.emplace_back(
      CallRecord{order, this, 0, options.flags, now(), core::TimeAt(options.deadline_ns)});
  std::string_view bytes = BytesFor(order.number, order.size);
  if ((options.flags & (NEAP_CALL_BORROW | NEAP_CALL_BULK_READ)) != 0) {
    record.lent = std::string(bytes) + std::string(32, ' ');
    bytes = std::string_view(record.lent).substr(0, order.size);
  }
  if ((options.flags & NEAP_CALL_BULK_READ) != 0)
    options.bulk = {record.lent.data(), record.lent.size()};
  options.tag = order.number;
  options.header = &order;
  options.header_size = sizeof order;
  const core::Segment payload{bytes.data(), bytes.size()};
  if (calls().client().Start(service, {&payload, 1}, options, false, record.handle) != NEAP_OK) {
    ++stage_.result.reached["calls that were refused"];
    stage_.records.pop_back();
    return nullptr;
  }
  ++open_calls;
  ++stage_.open_calls;
  return &record;
}

void CallActor::OnEvent(const neap_event& event) {
  TrialResult& result = stage_.result;
  result.trace = (result.trace ^ event.type ^ event.peer ^ core::NanosOf(now())) * 0x100000001b3;
  if (event.type == NEAP_EVENT_REQUEST) {
    OnRequest(event);
  } else if (event.type == NEAP_EVENT_REPLY) {
    OnReply(event);
  } else if (event.type == NEAP_EVENT_OUTCOME) {
    if (lent_.erase(event.tag) == 0) result.Violate("an outcome came for no borrowed reply");
  } else if (event.type == NEAP_EVENT_MESSAGE) {
    result.Violate("a part of a call showed as a message");
  } else if (event.type == NEAP_EVENT_CLOSED && (open_calls != 0 || !lent_.empty())) {
    result.Violate("a node closed before a call or a borrowed reply had ended");
  }
}

void CallActor::OnRequest(const neap_event& event) {
  const Order order = OrderIn(event);
  CallRecord& record = stage_.records.at(order.number);
  const Request& request = Request::Of(event);
  if (++record.runs > 1) {
    ++stage_.result.reached["calls that ran again"];
    if ((record.flags & NEAP_CALL_REPEATABLE) == 0) Violate(record, "ran twice");
  }
  if (record.outcome == NEAP_FAILED) Violate(record, "ran after it had failed");
  if (!Holds(event, BytesFor(order.number, order.size))) Violate(record, "has the wrong payload");
  if (request.deadline < record.deadline - 2 * core::kMicrosecond)
    Violate(record, "has too little time at its server");
  if ((request.bulk.size != 0) != ((record.flags & NEAP_CALL_BULK_READ) != 0))
    Violate(record, "has the wrong bulk");
  node_.frozen_until = std::max(node_.frozen_until, now()) + cost;

  const neap_event* kept = nullptr;
  const bool waits = order.manner == Order::kLater || order.manner == Order::kForwarded ||
                     (order.manner != Order::kAtOnce && order.number % 2 == 0);
  if (!waits || calls().Keep(&event, kept) != NEAP_OK) return Answer(event, order);
  if (order.manner == Order::kForwarded && next_hop != 0) return Forward(kept, order);
  requests_.push_back(kept);
}

void CallActor::Forward(const neap_event* kept, Order order) {
  order.manner = Order::kAtOnce;
  const neap_call_options options{.flags = NEAP_CALL_BORROW,
                                  .deadline_ns = core::NanosOf(Request::Of(*kept).deadline),
                                  .max_reply_size = std::max<uint32_t>(order.reply_size, 1)};
  if (CallRecord* record = Call(next_hop, order, options)) {
    record->forwarded = kept;
  } else {
    requests_.push_back(kept);
  }
}

void CallActor::Answer(const neap_event& request, Order order) {
  if (order.manner == Order::kDropped) return;
  std::string_view bytes = BytesFor(~order.number, order.reply_size);
  neap_reply_options options{.header = &order, .header_size = sizeof order};
  if (order.manner == Order::kError) options.flags = NEAP_REPLY_ERROR;
  if (order.manner == Order::kBorrowed) {
    options.flags = NEAP_REPLY_BORROW;
    options.tag = ++last_tag_;
    bytes = lent_[options.tag] = bytes;
  }
  const core::Segment payload{bytes.data(), bytes.size()};
  Request& open = Request::Of(request);
  core::calls::Answer answer;
  neap_status status = open.Compose({&payload, 1}, options, answer);
  if (status == NEAP_OK) {
    status = open.server != nullptr ? open.server->Reply(open, answer)
                                    : static_cast<core::calls::Ticket&>(open).Post(answer);
  }
  if (status != NEAP_OK) lent_.erase(options.tag);
  if (status != NEAP_OK && status != NEAP_CLOSED)
    Violate(stage_.records[order.number], absl::StrCat("had no room for its reply: ", status));
}

void CallActor::Work(size_t most) {
  for (; most != 0 && !requests_.empty(); --most, requests_.pop_front()) {
    Answer(*requests_.front(), OrderIn(*requests_.front()));
    Calls::Release(*requests_.front());
  }
}

void CallActor::OnReply(const neap_event& event) {
  CallRecord& record = stage_.records.at(event.tag);
  if (record.caller != this || std::exchange(record.ended, true))
    return Violate(record, "ended twice");
  --open_calls;
  --stage_.open_calls;
  record.lent = std::string();
  record.outcome = event.outcome;
  record.cause = event.cause;
  record.peer = event.peer;
  record.time = now() - record.started;
  if (event.outcome == NEAP_DELIVERED) {
    CheckAnswer(record, event);
    if (keeps_replies && calls().Keep(&event, replies_.emplace_back()) != NEAP_OK)
      replies_.pop_back();
  } else {
    record.details = static_cast<const char*>(event.header);
    ++stage_.result.reached[event.outcome == NEAP_FAILED ? "failed calls" : "unknown calls"];
    if (event.outcome == NEAP_FAILED && record.runs != 0) Violate(record, "failed, but had run");
    if (event.cause == NEAP_DEADLINE && now() < record.deadline) Violate(record, "expired early");
    if (event.cause == NEAP_OK || record.details.empty()) Violate(record, "ended without a cause");
  }
  if (const neap_event* request = std::exchange(record.forwarded, nullptr)) {
    Answer(*request, OrderIn(*request));
    Calls::Release(*request);
  }
  if (on_end) on_end(record);
}

void CallActor::CheckAnswer(const CallRecord& record, const neap_event& event) {
  const Order& order = record.order;
  if (record.runs == 0) Violate(record, "was answered without having run");
  if (event.cause == NEAP_UNANSWERED) {
    ++stage_.result.reached["dropped requests"];
    if (order.manner != Order::kDropped) Violate(record, "was answered, and its answer was lost");
    return;
  }
  ++stage_.result.reached["answered calls"];
  const bool error = order.manner == Order::kError;
  const size_t size = error ? std::min<size_t>(order.reply_size, NEAP_MAX_ERROR) : order.reply_size;
  if (event.cause != (error ? NEAP_SERVER_ERROR : NEAP_OK) || order.manner == Order::kDropped ||
      OrderIn(event).number != order.number || !Holds(event, BytesFor(~order.number, size))) {
    Violate(record, "has the wrong answer");
  }
}

void CallActor::ReleaseReplies() {
  for (const neap_event* kept : std::exchange(replies_, {})) Calls::Release(*kept);
}

void CallActor::ExpectIdle() {
  const core::Stats& stats = node_.stats();
  size_t charged = 0;
  node_.engine().insides().ports.ForEach([&](const core::Port& port) {
    if (port.call_account != nullptr) charged += port.call_account->used + port.held();
  });
  if (stats.calls_open.get() != 0 || stats.requests_open.get() != 0 || stats.exposures.get() != 0 ||
      !lent_.empty() || charged > core::kPageSize) {
    stage_.result.Violate(absl::StrCat("an idle node has ", stats.calls_open.get(), " calls, ",
                                       stats.requests_open.get(), " requests, ",
                                       stats.exposures.get(), " exposures, ", lent_.size(),
                                       " borrowed replies and ", charged, " bytes"));
  }
}

}  // namespace neap::sim
