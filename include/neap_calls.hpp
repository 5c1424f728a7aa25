// Calls for C++20: a header-only layer over the last two parts of neap.h, which states the full
// contract. The thread rules are those of neap.hpp, unless a comment says otherwise.
#ifndef NEAP_CALLS_HPP_
#define NEAP_CALLS_HPP_

#include <algorithm>
#include <chrono>
#include <coroutine>
#include <exception>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "neap.hpp"

namespace neap {

// Every option has an initialiser, as in neap.hpp.
// NOLINTBEGIN(readability-redundant-member-init)

struct CallOptions {
  Bytes header{};
  uint64_t tag = 0;  // For Start(). Its highest bit must be clear.
  // The earlier of these two holds. With neither, a call has 30 s.
  Duration timeout{};
  std::chrono::steady_clock::time_point deadline{};
  uint64_t max_reply_size = 0;  // The default is 64 KiB.
  bool repeatable = false;  // It does no harm twice, so it is made again even if it may have run.
  bool borrow = false;      // Do not copy: the payload must stay as it is until the call ends.
  std::span<std::byte> bulk{};  // Open to the server until then, to read or to write.
  Access bulk_access{};
  Peer peer{};  // If set, the call is made on this connection, from an earlier reply, or fails.
  bool fail_fast = false;  // End once no address has answered for timeouts.connect.
};

struct ReplyOptions {
  Bytes header{};
  bool borrow = false;  // Do not copy: the payload must stay as it is until the outcome with `tag`.
  uint64_t tag = 0;
};

// NOLINTEND(readability-redundant-member-init)

enum class CallId : neap_call_id {};

// ---- Serving
// -------------------------------------------------------------------------------------- Bind a
// port with `{.serves = true}`. Each of these takes an event of type kRequest: one of the current
// batch, or on any thread the `*message` of one that is kept.

inline Status Answer(const Event& request, std::span<const Segment> payload,
                     const ReplyOptions& options = {}) {
  const neap_reply_options raw{sizeof raw, options.borrow ? uint32_t{NEAP_REPLY_BORROW} : 0,
                               options.tag, options.header.data(), options.header.size()};
  return Status(neap_reply(request.get(), payload.data(), payload.size(), &raw));
}
inline Status Answer(const Event& request, Bytes payload = {}, const ReplyOptions& options = {}) {
  const Segment segment{payload.data(), payload.size()};
  return Answer(request, std::span(&segment, 1), options);
}

inline Status AnswerWithError(const Event& request, std::string_view text, Bytes header = {}) {
  const neap_reply_options raw{sizeof raw, NEAP_REPLY_ERROR, 0, header.data(), header.size()};
  const Segment segment{text.data(), text.size()};
  return Status(neap_reply(request.get(), &segment, 1, &raw));
}

// Answers with the first `size` bytes of a buffer from Node::AllocateFor(). On success `buffer` is
// empty.
inline Status HandOver(const Event& request, Buffer& buffer, size_t size, Bytes header) {
  const neap_reply_options raw{sizeof raw, NEAP_REPLY_HAND_OVER, 0, header.data(), header.size()};
  const Segment segment{buffer.bytes().data(), size};
  Status status(neap_reply(request.get(), &segment, 1, &raw));
  if (status.ok()) buffer.bytes_ = {};
  return status;
}
inline Status HandOver(const Event& request, Buffer& buffer, size_t size) {
  return HandOver(request, buffer, size, {});
}

struct RequestInfo {
  bool abandoned = false;  // Nobody waits for the answer any more.
  std::chrono::steady_clock::time_point deadline;
  uint64_t max_reply_size = 0;
  // Unless the size is 0: for Port::Read() or Write(), with the request's port and peer.
  uint64_t bulk_size = 0;
  Cookie bulk{};
};

inline RequestInfo InfoOf(const Event& request) {
  neap_request_info raw{};
  raw.size = sizeof raw;
  const bool known = neap_request_get_info(request.get(), &raw) == NEAP_OK;
  return {!known || raw.abandoned != 0,
          std::chrono::steady_clock::time_point(Duration(raw.deadline_ns)), raw.max_reply_size,
          raw.bulk_size, raw.bulk};
}

// ---- Calling
// --------------------------------------------------------------------------------------

// How a blocking or an awaited call has ended. It owns the server's bytes, and any thread may use
// it.
class [[nodiscard]] Reply {
 public:
  bool ok() const { return cause_.ok(); }
  // kDelivered if the server had the call, whether or not it went well.
  Outcome outcome() const { return outcome_; }
  Status cause() const { return cause_; }
  // Why it is not ok: the server's text, or Neap's.
  std::string error() const {
    if (cause_.code() == NEAP_SERVER_ERROR) return message_->ToString();
    return details_.empty() && !ok() ? cause_.text() : details_;
  }

  // The server's reply, or its error. Throws an Error if there is neither.
  const Event& operator*() const {
    if (!message_) throw Error(cause_.code(), error());
    return *message_;
  }
  const Event* operator->() const { return &**this; }

 private:
  friend class Client;
  friend class Service;

  explicit Reply(Status refusal) : outcome_(Outcome::kFailed), cause_(refusal) {}
  // `kept` is the same event, or empty unless the server has answered.
  Reply(const Event& end, Message kept) : outcome_(end.outcome()), cause_(end.cause()) {
    if (ok() || cause_.code() == NEAP_SERVER_ERROR) {
      message_ = std::move(kept);
    } else if (outcome_ != Outcome::kDelivered) {
      details_ = end.details();
    }
  }
  static Reply Adopt(const neap_event* received) {
    Message message(received);
    const Event end = *message;
    return {end, std::move(message)};
  }

  Outcome outcome_;
  Status cause_;
  Message message_;
  std::string details_;
};

// A coroutine that starts when it is called, and frees itself when it ends. Like a thread, it ends
// the process if it throws. Any other coroutine type can await a call as well.
struct Task {
  struct promise_type {
    Task get_return_object() const { return {}; }
    std::suspend_never initial_suspend() const { return {}; }
    std::suspend_never final_suspend() const noexcept { return {}; }
    void return_void() const {}
    void unhandled_exception() const { std::terminate(); }
  };
};

namespace internal {

inline constexpr uint64_t kAwaited = uint64_t{1} << 63;

inline neap_call_options Raw(const CallOptions& options, uint64_t tag) {
  auto deadline = options.deadline;
  if (options.timeout != Duration()) {
    const auto now = std::chrono::steady_clock::now();
    const auto never = std::chrono::steady_clock::time_point::max();
    const auto end = options.timeout == kForever || options.timeout > never - now
                         ? never
                         : now + options.timeout;
    if (deadline == decltype(deadline)() || end < deadline) deadline = end;
  }
  neap_call_options raw{};
  raw.size = sizeof raw;
  raw.flags = (options.repeatable ? NEAP_CALL_REPEATABLE : 0) |
              (options.borrow ? NEAP_CALL_BORROW : 0) |
              (options.fail_fast ? NEAP_CALL_FAIL_FAST : 0) |
              (options.bulk_access.read ? NEAP_CALL_BULK_READ : 0) |
              (options.bulk_access.write ? NEAP_CALL_BULK_WRITE : 0);
  raw.tag = tag;
  raw.deadline_ns = Duration(deadline.time_since_epoch()).count();
  raw.header = options.header.data();
  raw.header_size = options.header.size();
  raw.max_reply_size = options.max_reply_size;
  raw.bulk = {options.bulk.data(), options.bulk.size()};
  raw.peer = static_cast<neap_peer>(options.peer);
  return raw;
}

}  // namespace internal

class Service;

// A port that makes calls, and the coroutines that await them. It must not outlive its node, and
// nor may its services outlive it.
class Client {
 public:
  class Awaitable;

  Client(Client&&) noexcept = default;
  Client& operator=(Client&&) noexcept = default;
  ~Client() = default;

  // `options.max_message_size` bounds the replies.
  static Result<Client> Open(Node& node, PortOptions options = {}) {
    options.calls = true;
    Result<Port> port = node.Bind(0, options);
    if (!port.ok()) return port.error();
    return Client(node.get(), port.value());
  }

  // The port `remote_port` at "kv.example:18700", or at any of a list with commas. Does not block.
  Result<Service> Find(const std::string& names, uint16_t remote_port,
                       const ConnectOptions& options = {});

  // Show it each event of a poll, on the thread whose coroutines await calls. If the event ends
  // such a call, it resumes that coroutine and returns true.
  bool Resume(const Event& event) {
    if (!IsAwaited(event)) return false;
    const neap_event* kept = nullptr;
    if (event.outcome() != Outcome::kDelivered) return Resume(event, Reply(event, Message()));
    const neap_status code = neap_message_keep(state_->node, event.get(), &kept);
    if (code == NEAP_OK) return Resume(event, Reply::Adopt(kept));
    Reply lost{Status(code)};
    lost.outcome_ = Outcome::kUnknown;
    return Resume(event, std::move(lost));
  }
  // The same with a progress thread, for what port() has received. If so, it takes the message.
  bool Resume(Message& message) {
    if (!IsAwaited(*message)) return false;
    const Event end = *message;
    const uint64_t tag = end.tag();
    return Resume(tag, Reply(end, std::move(message)));
  }

  const Port& port() const { return state_->port; }

 private:
  friend class Service;

  struct State {
    ~State() { static_cast<void>(port.Unbind()); }

    neap_node* node = nullptr;
    Port port;
    uint64_t last_tag = internal::kAwaited;
    // By tag, and so oldest first. Those that have found the budget full start as others end.
    std::map<uint64_t, Awaitable*> started;
    std::map<uint64_t, Awaitable*> waiting;
    int64_t latest_deadline = 0;  // Of all those, since there were none.
  };

  Client(neap_node* node, Port port) : state_(std::make_shared<State>()) {
    state_->node = node;
    state_->port = port;
  }

  bool IsAwaited(const Event& event) const {
    return event.type() == EventType::kReply && event.port() == port().number() &&
           event.tag() > internal::kAwaited;
  }
  bool Resume(const Event& event, Reply reply) { return Resume(event.tag(), std::move(reply)); }
  bool Resume(uint64_t tag, Reply reply);

  std::shared_ptr<State> state_;
};

// What Service::Async() gives: `co_await` it at once, for a Reply. If its coroutine is destroyed
// meanwhile, the call is cancelled. Nothing then tells when it lets go of a borrowed payload or of
// its bulk, so those have to outlive the node.
class [[nodiscard]] Client::Awaitable {
 public:
  Awaitable(const Awaitable&) = delete;
  Awaitable& operator=(const Awaitable&) = delete;
  ~Awaitable() {
    if (!coroutine_) return;
    if (client_.started.erase(options_.tag) != 0) neap_call_cancel(client_.node, call_);
    client_.waiting.erase(options_.tag);
  }

  bool await_ready() const { return false; }
  bool await_suspend(std::coroutine_handle<> coroutine) {
    // Only the end of another call wakes one that waits, so those ahead of it must not outlast it.
    constexpr Duration kSlack = std::chrono::milliseconds(100);
    if (client_.started.empty() && client_.waiting.empty()) client_.latest_deadline = 0;
    const bool patient = options_.deadline_ns >= client_.latest_deadline - kSlack.count();
    client_.latest_deadline = std::max(client_.latest_deadline, options_.deadline_ns);
    const auto entry = client_.waiting.emplace(options_.tag, this).first;
    coroutine_ = coroutine;
    if ((!patient || entry == client_.waiting.begin()) && TryStart(patient) && !reply_.ok())
      coroutine_ = nullptr;
    return coroutine_ != nullptr;
  }
  Reply await_resume() { return std::move(reply_); }

 private:
  friend class Client;
  friend class Service;

  Awaitable(State& client, neap_service service, std::span<const Segment> payload, Segment lone,
            const CallOptions& options)
      : client_(client),
        service_(service),
        lone_(lone),
        payload_(payload.empty() ? std::span(&lone_, 1) : payload),
        options_(internal::Raw(options, ++client.last_tag)) {
    const auto usual = std::chrono::steady_clock::now() + std::chrono::seconds(30);
    if (options_.deadline_ns == 0)
      options_.deadline_ns = Duration(usual.time_since_epoch()).count();
  }

  // False if it has to go on waiting. Otherwise it has started, or `reply_` says why not.
  bool TryStart(bool patient) {
    const neap_status code =
        neap_call(client_.node, service_, payload_.data(), payload_.size(), &options_, &call_);
    if (code == NEAP_NO_MEMORY && patient && !client_.started.empty()) return false;
    auto entry = client_.waiting.extract(options_.tag);
    if (code == NEAP_OK) client_.started.insert(std::move(entry));
    reply_ = Reply(Status(code));
    return true;
  }
  void Resume() { std::exchange(coroutine_, nullptr).resume(); }

  State& client_;
  const neap_service service_;
  const Segment lone_;
  const std::span<const Segment> payload_;
  neap_call_options options_;
  neap_call_id call_ = 0;
  std::coroutine_handle<> coroutine_;
  Reply reply_{Status()};
};

inline bool Client::Resume(uint64_t tag, Reply reply) {
  const std::shared_ptr<State> kept = state_;  // A coroutine may destroy this client.
  State& state = *kept;
  auto entry = state.started.extract(tag);
  if (entry) {
    entry.mapped()->reply_ = std::move(reply);
    entry.mapped()->Resume();
  }
  while (!state.waiting.empty()) {
    Awaitable& oldest = *state.waiting.begin()->second;
    if (!oldest.TryStart(/*patient=*/true)) break;
    if (!oldest.reply_.ok()) oldest.Resume();
  }
  return true;
}

// A handle that outlives connections, and restarts of its servers. Destroying it cancels its calls.
class Service {
 public:
  Service(Service&& other) noexcept : client_(other.client_), id_(std::exchange(other.id_, 0)) {}
  Service& operator=(Service&& other) noexcept {
    std::swap(client_, other.client_);
    std::swap(id_, other.id_);
    return *this;
  }
  ~Service() {
    if (id_ != 0) neap_service_close(client_->node, id_);
  }

  // By events: one of type kReply follows on the client's port, with the tag.
  Result<CallId> Start(std::span<const Segment> payload, const CallOptions& options = {}) const {
    if (options.tag >= internal::kAwaited)
      return Error(NEAP_INVALID_ARGUMENT,
                   "a call's tag has its highest bit set; choose a lower one");
    const neap_call_options raw = internal::Raw(options, options.tag);
    neap_call_id call = 0;
    if (neap_status code =
            neap_call(client_->node, id_, payload.data(), payload.size(), &raw, &call))
      return internal::Failure(code);
    return CallId{call};
  }
  Result<CallId> Start(Bytes payload, const CallOptions& options = {}) const {
    const Segment segment{payload.data(), payload.size()};
    return Start(std::span(&segment, 1), options);
  }
  Status Cancel(CallId call) const {
    return Status(neap_call_cancel(client_->node, static_cast<neap_call_id>(call)));
  }

  // Blocks. It needs a progress thread, and then any number of threads may call at once.
  Reply Call(std::span<const Segment> payload, const CallOptions& options = {}) const {
    const neap_call_options raw = internal::Raw(options, 0);
    const neap_event* end = nullptr;
    const neap_status code =
        neap_call_and_wait(client_->node, id_, payload.data(), payload.size(), &raw, &end);
    return code == NEAP_OK ? Reply::Adopt(end) : Reply(Status(code));
  }
  Reply Call(Bytes payload, const CallOptions& options = {}) const {
    const Segment segment{payload.data(), payload.size()};
    return Call(std::span(&segment, 1), options);
  }

  // For a coroutine, which Client::Resume() resumes. The payload and the header have to stay until
  // then.
  Client::Awaitable Async(std::span<const Segment> payload, const CallOptions& options = {}) const {
    return {*client_, id_, payload, {}, options};
  }
  Client::Awaitable Async(Bytes payload, const CallOptions& options = {}) const {
    return {*client_, id_, {}, {payload.data(), payload.size()}, options};
  }

  neap_service get() const { return id_; }

 private:
  friend class Client;
  Service(Client::State& client, neap_service id) : client_(&client), id_(id) {}

  Client::State* client_;
  neap_service id_;
};

inline Result<Service> Client::Find(const std::string& names, uint16_t remote_port,
                                    const ConnectOptions& options) {
  const neap_connect_options raw = internal::Raw(options);
  neap_service id = 0;
  char* why = nullptr;
  if (neap_status code = neap_service_open(state_->node, port().number(), names.c_str(),
                                           remote_port, &raw, &id, &why)) {
    return internal::Failure(code, why);
  }
  return Service(*state_, id);
}

}  // namespace neap

#endif  // NEAP_CALLS_HPP_
