// The functions of neap.h for calling and serving, passed on to the node's Calls.
#include "api/boundary.h"

namespace {

using namespace neap::api;  // NOLINT(google-build-using-namespace): the functions must be global.
using neap::core::Body;
using neap::core::Engine;
using neap::core::calls::Answer;
using neap::core::calls::Calls;
using neap::core::calls::Request;
using neap::core::calls::Ticket;

constexpr const char* kNoPayload =
    "`payload` is NULL; point it at the segments, or set `segment_count` to 0";

// Returns what is wrong with the arguments, or null. `options` then points at a whole struct, which
// may be `known`.
template <typename Options>
const char* ReadCall(const neap_segment* payload, size_t segment_count, const Options*& options,
                     Options& known) {
  if (payload == nullptr && segment_count != 0) [[unlikely]]
    return kNoPayload;
  if (options != nullptr && options->size == sizeof known) [[likely]]
    return nullptr;
  known = {};
  return ReadSized(std::exchange(options, &known), known);
}

neap_status StartCall(Node& node, neap_service service, neap::core::Segments payload,
                      const neap_call_options& options, bool blocking, neap_call_id& call) {
  if (node.calls() == nullptr) [[unlikely]]
    return node.engine().Refuse("neap_call",
                                "`service` is not open; pass one from neap_service_open()");
  return node.calls()->client().Start(service, payload, options, blocking, call);
}

// A kept event lies in its body, and any other in its node's batch.
const Body* BodyOfKept(const neap_event* event) {
  const auto* body = static_cast<const Body*>(event->internal);
  return static_cast<const void*>(event) == event->internal ? body : nullptr;
}

// `node` is set for a request of a batch, and left null for a kept one.
neap_status CheckRequest(const neap_event* event, neap_node*& node) {
  if (event == nullptr || event->type != NEAP_EVENT_REQUEST) [[unlikely]]
    return NEAP_INVALID_ARGUMENT;
  if (const Body* body = BodyOfKept(event))
    return body->memory->inherited() ? NEAP_FORKED : NEAP_OK;
  const auto* server = Request::Of(*event).server;
  if (server == nullptr) return NEAP_INVALID_ARGUMENT;  // It is a copy of a kept one.
  node = static_cast<neap_node*>(server->owner());
  return Check(node);
}

}  // namespace

neap_status neap_service_open(neap_node* node, uint16_t port, const char* names,
                              uint16_t remote_port, const neap_connect_options* options,
                              neap_service* service, char** why) {
  if (service == nullptr)
    return Refuse(node, why, __func__,
                  "`service` is NULL; pass the address of a variable for the result");
  return Change(node, why, [&](Engine&) {
    const absl::StatusOr<neap::core::Target> target = TargetOf(names, options);
    if (!target.ok()) return target.status();
    Calls* calls = Unwrap(node)->calls();
    if (calls == nullptr) {
      return neap::core::Fail(NEAP_NOT_BOUND,
                              "no port is bound for making calls; bind one with NEAP_PORT_CALLS");
    }
    const absl::StatusOr<neap_service> opened = calls->Open(port, *target, remote_port);
    if (opened.ok()) *service = *opened;
    return opened.status();
  });
}

neap_status neap_service_close(neap_node* node, neap_service service) {
  return Change(node, nullptr, [&](Engine&) {
    Calls* calls = Unwrap(node)->calls();
    return calls != nullptr ? calls->client().Close(service) : NEAP_NOT_FOUND;
  });
}

[[gnu::hot]] neap_status neap_call(neap_node* node, neap_service service,
                                   const neap_segment* payload, size_t segment_count,
                                   const neap_call_options* options, neap_call_id* call) {
  neap_call_options known;  // NOLINT(*-member-init)
  if (const char* mistake = ReadCall(payload, segment_count, options, known))
    return Refuse(node, nullptr, __func__, mistake);
  neap_call_id unwanted = 0;
  return Change(node, nullptr, [&](Engine&) {
    return StartCall(*Unwrap(node), service, {payload, segment_count}, *options, /*blocking=*/false,
                     call != nullptr ? *call : unwanted);
  });
}

neap_status neap_call_and_wait(neap_node* node, neap_service service, const neap_segment* payload,
                               size_t segment_count, const neap_call_options* options,
                               const neap_event** reply) {
  neap_call_options known{};
  if (const char* mistake = ReadCall(payload, segment_count, options, known))
    return Refuse(node, nullptr, __func__, mistake);
  if (reply == nullptr)
    return Refuse(node, nullptr, __func__,
                  "`reply` is NULL; pass the address of a variable for the result");
  if (CheckPolled(node) == NEAP_OK)
    Complain(node, __func__, "it needs a progress thread; start one, or use neap_call() instead");
  neap_call_options tagged = *options;
  return Sleep(node, [&](ProgressThread& thread, ProgressThread::Lock& lock) {
    // The time that it waits for memory is part of the call's.
    if (tagged.deadline_ns == 0) {
      const auto deadline =
          Unwrap(node)->memory().clock().Now() + neap::core::calls::kDefaultTimeout;
      tagged.deadline_ns = deadline.time_since_epoch().count();
    }
    const auto start = [&](uint64_t tag) {
      tagged.tag = tag;
      neap_call_id call = 0;
      const neap_status status = StartCall(*Unwrap(node), service, {payload, segment_count}, tagged,
                                           /*blocking=*/true, call);
      Unwrap(node)->NoteChange();
      return status;
    };
    return thread.Call(lock, neap::core::TimeAt(tagged.deadline_ns), start, *reply);
  });
}

neap_status neap_call_cancel(neap_node* node, neap_call_id call) {
  return Change(node, nullptr, [&](Engine&) {
    Calls* calls = Unwrap(node)->calls();
    return calls != nullptr ? calls->client().Cancel(call) : NEAP_NOT_FOUND;
  });
}

[[gnu::hot]] neap_status neap_reply(const neap_event* request, const neap_segment* payload,
                                    size_t segment_count, const neap_reply_options* options) {
  neap_node* node = nullptr;
  if (const neap_status fault = CheckRequest(request, node)) return fault;
  neap_reply_options known;  // NOLINT(*-member-init)
  const char* mistake = ReadCall(payload, segment_count, options, known);
  if (mistake == nullptr) mistake = Answer::MistakeIn({payload, segment_count}, *options);
  if (mistake != nullptr) [[unlikely]]
    return Refuse(node, nullptr, __func__, mistake);
  Request& open = Request::Of(*request);
  Answer answer;
  if (const neap_status fault = open.Compose({payload, segment_count}, *options, answer))
    return fault;
  if (node == nullptr)
    return Guard(nullptr, [&] { return static_cast<Ticket&>(open).Post(answer); });
  return Change(node, nullptr, [&](Engine&) { return open.server->Reply(open, answer); });
}

neap_status neap_request_get_info(const neap_event* request, neap_request_info* info) {
  neap_node* node = nullptr;
  if (const neap_status fault = CheckRequest(request, node)) return fault;
  if (!HasSize(info)) {
    return Refuse(node, nullptr, __func__,
                  "`info` is NULL or has no `size`; set that to the struct's sizeof");
  }
  const Request& open = Request::Of(*request);
  return WriteSized(info, [&](neap_request_info& to) {
    const bool gone =
        node != nullptr ? open.cancelled : static_cast<const Ticket&>(open).abandoned();
    to.abandoned = gone || neap::transports::SystemClock().Now() >= open.deadline ? 1 : 0;
    to.deadline_ns = neap::core::NanosOf(open.deadline);
    to.max_reply_size = open.max_reply_size;
    to.bulk_size = open.bulk.size;
    to.bulk = open.bulk.cookie;
    return NEAP_OK;
  });
}
