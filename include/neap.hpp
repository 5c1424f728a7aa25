// Neap for C++20: a header-only layer over neap.h, which states the full contract of each call.
// Unless a comment says otherwise, only the thread that owns the node may call, or any once it has
// a progress thread. Each get() gives the handle for a C call. Nothing in `internal` is API.
#ifndef NEAP_HPP_
#define NEAP_HPP_

#if __cplusplus < 202002L
#error "neap.hpp needs C++20: compile with -std=c++20, or use neap.h"
#endif

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "neap.h"

namespace neap {

using Bytes = std::span<const std::byte>;
using Segment = neap_segment;
using MutableSegment = neap_mutable_segment;
using Duration = std::chrono::nanoseconds;
inline constexpr Duration kForever{-1};

inline Bytes AsBytes(std::string_view text) { return std::as_bytes(std::span(text)); }

namespace internal {

inline std::vector<const char*> CStrings(const std::vector<std::string>& texts) {
  std::vector<const char*> pointers;
  pointers.reserve(texts.size());
  for (const std::string& text : texts) pointers.push_back(text.c_str());
  return pointers;
}

// Takes over a text from a C call. Empty for null.
inline std::string AdoptText(char* text) {
  const std::unique_ptr<char, void (*)(char*)> owner(text, neap_string_free);
  return text != nullptr ? text : "";
}

inline std::string_view OrEmpty(const char* text) { return text != nullptr ? text : ""; }

}  // namespace internal

// The result of a call on the data path: just a number.
class [[nodiscard]] Status {
 public:
  explicit Status(neap_status code = NEAP_OK) : code_(code) {}

  bool ok() const { return code_ == NEAP_OK; }
  bool would_block() const { return !ok() && error_class() == NEAP_CLASS_WAIT; }
  neap_status code() const { return code_; }
  neap_error_class error_class() const { return neap_status_class(code_); }
  const char* text() const { return neap_status_text(code_); }

 private:
  neap_status code_;
};

// A status with a text that names the cause and the fix.
class Error : public std::exception {
 public:
  // Allocates nothing, so that a timeout or a full budget costs no more than in C.
  explicit Error(Status status) : status_(status) {}
  Error(neap_status code, std::string text)
      : status_(code), text_(std::make_shared<const std::string>(std::move(text))) {}

  Status status() const { return status_; }
  const char* what() const noexcept override { return text_ ? text_->c_str() : status_.text(); }

 private:
  Status status_;
  std::shared_ptr<const std::string> text_;  // Copying an exception must not throw.
};

// A value or an error. No call throws an Error but value().
template <typename T>
class [[nodiscard]] Result {
 public:
  Result(T value) : value_(std::move(value)) {}      // NOLINT(google-explicit-constructor)
  Result(Error error) : error_(std::move(error)) {}  // NOLINT(google-explicit-constructor)

  bool ok() const { return value_.has_value(); }
  const Error& error() const { return error_; }  // Its status is ok if there is a value.
  const T& value() const& {
    if (!value_) throw Error(error_);
    return *value_;
  }
  T& value() & { return const_cast<T&>(std::as_const(*this).value()); }
  T value() && { return std::move(value()); }

 private:
  std::optional<T> value_;
  Error error_{Status()};
};

template <>
class [[nodiscard]] Result<void> {
 public:
  Result() = default;
  Result(Error error) : error_(std::move(error)) {}  // NOLINT(google-explicit-constructor)

  bool ok() const { return error_.status().ok(); }
  const Error& error() const { return error_; }
  void value() const {
    if (!ok()) throw Error(error_);
  }

 private:
  Error error_{Status()};
};

namespace internal {

// Takes over the `why` of a failed C call.
inline Error Failure(neap_status code, char* why = nullptr) {
  return why != nullptr ? Error(code, AdoptText(why)) : Error(Status(code));
}

}  // namespace internal

// Turns "name:port" into a numeric address. Blocks. Any thread.
inline Result<std::string> Resolve(const std::string& name) {
  char* address = nullptr;
  char* why = nullptr;
  if (neap_status code = neap_resolve(name.c_str(), &address, &why))
    return internal::Failure(code, why);
  return internal::AdoptText(address);
}

// A checked configuration. Any thread.
class Profile {
 public:
  // An empty `path` means the built-in default. Each setting is "dotted.key=YAML value".
  static Result<Profile> Load(const std::string& path = {},
                              const std::vector<std::string>& settings = {}) {
    const std::vector<const char*> pointers = internal::CStrings(settings);
    neap_profile* profile = nullptr;
    char* why = nullptr;
    if (neap_status code = neap_profile_load(path.empty() ? nullptr : path.c_str(), pointers.data(),
                                             pointers.size(), &profile, &why)) {
      return internal::Failure(code, why);
    }
    return Profile(profile);
  }

  std::string_view yaml() const { return neap_profile_yaml(get()); }
  const neap_profile* get() const { return profile_.get(); }

 private:
  explicit Profile(neap_profile* profile) : profile_(profile, neap_profile_free) {}

  std::shared_ptr<neap_profile> profile_;
};

// The metrics of several nodes: open each with `{.metrics = &metrics}`. Any thread.
class Metrics {
 public:
  // Serves the profile's `metrics.listen`.
  static Result<Metrics> Open(const Profile& profile) { return OpenFrom(profile.get()); }
  // Serves nothing: for a server that appends text() to an endpoint of its own.
  static Result<Metrics> Open() { return OpenFrom(nullptr); }

  // Empty if nothing is served.
  std::string_view address() const { return internal::OrEmpty(neap_metrics_address(get())); }
  std::string text() const {
    char* text = nullptr;
    neap_metrics_text(get(), &text);
    return internal::AdoptText(text);
  }

  neap_metrics* get() const { return metrics_.get(); }

 private:
  explicit Metrics(neap_metrics* metrics) : metrics_(metrics, neap_metrics_destroy) {}

  static Result<Metrics> OpenFrom(const neap_profile* profile) {
    neap_metrics* metrics = nullptr;
    char* why = nullptr;
    if (neap_status code = neap_metrics_open(profile, &metrics, &why)) {
      return internal::Failure(code, why);
    }
    return Metrics(metrics);
  }

  std::unique_ptr<neap_metrics, void (*)(neap_metrics*)> metrics_;
};

// One address for several nodes: open each with `{.group = &group}`, and have it listen. Any
// thread.
class Group {
 public:
  // Listens on the profile's `listen`.
  static Result<Group> Open(const Profile& profile) {
    neap_group* group = nullptr;
    char* why = nullptr;
    if (neap_status code = neap_group_open(profile.get(), &group, &why)) {
      return internal::Failure(code, why);
    }
    return Group(group);
  }

  neap_group* get() const { return group_.get(); }

 private:
  explicit Group(neap_group* group) : group_(group, neap_group_destroy) {}

  std::unique_ptr<neap_group, void (*)(neap_group*)> group_;
};

// Names one connection, and is never reused. A plain value, usable as a key in std containers.
enum class Peer : neap_peer {};

enum class EventType : uint16_t {
  kMessage = NEAP_EVENT_MESSAGE,
  kOutcome = NEAP_EVENT_OUTCOME,
  kWritable = NEAP_EVENT_WRITABLE,
  kPeerUp = NEAP_EVENT_PEER_UP,
  kPeerDown = NEAP_EVENT_PEER_DOWN,
  kClosed = NEAP_EVENT_CLOSED,
  kPeerMoved = NEAP_EVENT_PEER_MOVED,
  kRequest = NEAP_EVENT_REQUEST,  // These two are for neap_calls.hpp.
  kReply = NEAP_EVENT_REPLY,
};

enum class Outcome : uint16_t {
  kDelivered = NEAP_DELIVERED,
  kFailed = NEAP_FAILED,
  kUnknown = NEAP_UNKNOWN,
};

// A view of one event. The node owns the bytes until its next poll.
class Event {
 public:
  EventType type() const { return EventType{event_->type}; }
  Peer peer() const { return Peer{event_->peer}; }
  uint16_t port() const { return event_->port; }
  uint16_t remote_port() const { return event_->remote_port; }

  // Of a message, a request or a reply.
  Bytes header() const {
    return {static_cast<const std::byte*>(event_->header), event_->header_size};
  }
  std::span<const Segment> payload() const { return {event_->payload, event_->segment_count}; }
  size_t size() const { return event_->payload_size; }
  std::string ToString() const {
    std::string text;
    text.reserve(size());
    for (const Segment& part : payload()) {
      text.append(static_cast<const char*>(part.data), part.size);
    }
    return text;
  }

  // Of an outcome or a reply.
  uint64_t tag() const { return event_->tag; }
  Outcome outcome() const { return Outcome{event_->outcome}; }

  // Of those, or of a peer that went down.
  Status cause() const { return Status(event_->cause); }
  // Of a peer that went down or moved, or of a call that got no answer.
  std::string_view details() const {
    return {static_cast<const char*>(event_->header), event_->header_size};
  }

  const neap_event* get() const { return event_; }

 private:
  friend class Batch;
  friend class Message;
  explicit Event(const neap_event* event) : event_(event) {}

  const neap_event* event_;
};

// A kept message or a received event, valid until this is destroyed: on any thread, also after its
// node.
class Message {
 public:
  Message() = default;
  Message(Message&& other) noexcept : view_(std::exchange(other.view_, Event(nullptr))) {}
  Message& operator=(Message&& other) noexcept {
    std::swap(view_, other.view_);
    return *this;
  }
  ~Message() {
    if (view_.get() != nullptr) neap_message_release(view_.get());
  }

  explicit operator bool() const { return view_.get() != nullptr; }
  const Event& operator*() const { return view_; }
  const Event* operator->() const { return &view_; }

 private:
  friend class Node;
  friend class Port;
  friend class Reply;
  explicit Message(const neap_event* kept) : view_(kept) {}

  Event view_{nullptr};
};

// The events of one poll, for a range-based `for`.
class Batch {
 public:
  class Iterator {
   public:
    Event& operator*() { return view_; }
    Iterator& operator++() {
      view_ = Event(reinterpret_cast<const neap_event*>(reinterpret_cast<const char*>(view_.get()) +
                                                        stride_));
      return *this;
    }
    bool operator==(const Iterator& other) const { return view_.get() == other.view_.get(); }

   private:
    friend class Batch;
    Iterator(const void* event, size_t stride)
        : view_(static_cast<const neap_event*>(event)), stride_(stride) {}

    Event view_;
    size_t stride_;
  };

  Iterator begin() const { return {batch_.events, batch_.event_size}; }
  Iterator end() const { return {neap_batch_event(&batch_, batch_.count), batch_.event_size}; }
  size_t size() const { return batch_.count; }
  bool empty() const { return batch_.count == 0; }
  Status status() const { return status_; }

 private:
  friend class Node;
  Batch(const neap_batch& batch, Status status) : batch_(batch), status_(status) {}

  neap_batch batch_;
  Status status_;
};

// Memory that an RDMA adapter keeps registered. It must not outlive its node.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Buffer&& other) noexcept : node_(other.node_), bytes_(std::exchange(other.bytes_, {})) {}
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(node_, other.node_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Buffer() {
    if (!bytes_.empty()) neap_buffer_release(node_, bytes_.data());
  }

  explicit operator bool() const { return !bytes_.empty(); }
  std::span<std::byte> bytes() const { return bytes_; }  // Any thread may use them.

 private:
  friend class Node;
  friend class Port;
  friend Status HandOver(const Event& request, Buffer& buffer, size_t size, Bytes header);
  Buffer(neap_node* node, std::span<std::byte> bytes) : node_(node), bytes_(bytes) {}

  neap_node* node_ = nullptr;
  std::span<std::byte> bytes_;
};

using Cookie = neap_cookie;

// Every option has an initialiser, so that -Wextra lets a caller name only some. Later releases add
// options at the end.
// NOLINTBEGIN(readability-redundant-member-init)

struct SendOptions {
  Bytes header{};
  uint64_t tag = 0;
  bool report = false;  // Report success too.
  bool borrow = false;  // Do not copy: the payload must stay as it is until the outcome.
  bool wait = false;    // With a progress thread: sleep until there is room, or the deadline.
  std::chrono::steady_clock::time_point deadline{};  // The default is none.
};

struct Access {
  bool read = false;
  bool write = false;
  bool once = false;  // For one operation.
};

// Delivered only once the data of its read or write is in place. It is copied.
struct Attached {
  uint16_t remote_port = 0;
  Bytes header{};
  std::span<const Segment> payload{};
};

struct TransferOptions {
  uint64_t tag = 0;
  std::chrono::steady_clock::time_point deadline{};  // The default is none.
  std::optional<Attached> attached{};
};

// Zero means the default; see neap_port_options.
struct PortOptions {
  uint64_t max_message_size = 0;
  uint64_t reserve_bytes = 0;
  uint64_t queue_limit_bytes = 0;
  bool urgent = false;
  bool aligned = false;
  std::vector<std::string> keys{};  // If any, only peers that proved one of them may send here.
  uint64_t peer_limit_bytes = 0;
  bool shared = false;  // Payloads that are handed over may stay in their sender's memory.
  bool serves = false;  // It gets requests; see neap_calls.hpp.
  bool calls = false;   // It makes calls. A Client sets this.
};

// See neap_connect_options.
struct ConnectOptions {
  std::string role{};
  std::string expected_name{};
};

enum class LogLevel : int {
  kInfo = NEAP_LOG_INFO,
  kWarning = NEAP_LOG_WARNING,
  kError = NEAP_LOG_ERROR,
};

// See neap_node_options. The node keeps the callbacks. One that throws ends the process.
struct NodeOptions {
  std::function<void(LogLevel level, std::string_view line)> log{};
  std::function<void*(size_t size, size_t alignment, uint64_t resource)> allocate_record{};
  std::function<void(void* record, uint64_t resource)> free_record{};
  // These two are used only while the node is opened.
  const Metrics* metrics = nullptr;
  const Group* group = nullptr;
};

// NOLINTEND(readability-redundant-member-init)

namespace internal {

// The result points into `options`.
inline neap_connect_options Raw(const ConnectOptions& options) {
  neap_connect_options raw{};
  raw.size = sizeof raw;
  raw.role = options.role.c_str();
  raw.expected_name = options.expected_name.c_str();
  return raw;
}

}  // namespace internal

// A copyable handle to a bound port. It must not outlive its node.
class Port {
 public:
  Port() = default;  // Its calls fail with NEAP_INVALID_ARGUMENT.

  uint16_t number() const { return number_; }

  Status Send(Peer peer, uint16_t remote_port, std::span<const Segment> payload,
              const SendOptions& options = {}) const {
    return SendWith(0, peer, remote_port, payload, options);
  }
  Status Send(Peer peer, uint16_t remote_port, Bytes payload,
              const SendOptions& options = {}) const {
    const Segment segment{payload.data(), payload.size()};
    return Send(peer, remote_port, std::span(&segment, 1), options);
  }
  // Sends the first `size` bytes of a buffer from Node::AllocateFor(). On success `buffer` is
  // empty.
  Status HandOver(Peer peer, uint16_t remote_port, Buffer& buffer, size_t size,
                  const SendOptions& options = {}) const {
    const Segment segment{buffer.bytes().data(), size};
    Status status =
        SendWith(NEAP_SEND_HAND_OVER, peer, remote_port, std::span(&segment, 1), options);
    if (status.ok()) buffer.bytes_ = {};
    return status;
  }

  // The local bytes are the node's until the outcome, which is always reported.
  Status Read(Peer peer, const Cookie& cookie, uint64_t offset,
              std::span<const MutableSegment> into, const TransferOptions& options = {}) const {
    return Transfer(neap_read, peer, cookie, offset, into, options);
  }
  Status Read(Peer peer, const Cookie& cookie, uint64_t offset, std::span<std::byte> into,
              const TransferOptions& options = {}) const {
    const MutableSegment segment{into.data(), into.size()};
    return Read(peer, cookie, offset, std::span(&segment, 1), options);
  }
  Status Write(Peer peer, const Cookie& cookie, uint64_t offset, std::span<const Segment> from,
               const TransferOptions& options = {}) const {
    return Transfer(neap_write, peer, cookie, offset, from, options);
  }
  Status Write(Peer peer, const Cookie& cookie, uint64_t offset, Bytes from,
               const TransferOptions& options = {}) const {
    const Segment segment{from.data(), from.size()};
    return Write(peer, cookie, offset, std::span(&segment, 1), options);
  }

  Status Cancel(Peer peer, uint64_t tag) const {
    return Status(neap_cancel(node_, number_, static_cast<neap_peer>(peer), tag));
  }

  // With a progress thread.
  Result<Message> Receive(Duration timeout) const {
    const neap_event* event = nullptr;
    if (neap_status code = neap_receive(node_, number_, timeout.count(), &event)) {
      return internal::Failure(code);
    }
    return Message(event);
  }

  Status Pause(bool paused = true) const {
    return Status(neap_port_pause(node_, number_, paused ? 1 : 0));
  }
  Status PausePeer(Peer peer, bool paused = true) const {
    return Status(
        neap_port_pause_peer(node_, number_, static_cast<neap_peer>(peer), paused ? 1 : 0));
  }
  Status Drain(bool draining = true) const {
    return Status(neap_port_drain(node_, number_, draining ? 1 : 0));
  }
  Status Unbind() const { return Status(neap_port_unbind(node_, number_)); }

  // All zero once the port is unbound.
  neap_port_stats stats() const {
    neap_port_stats stats{};
    stats.size = sizeof stats;
    neap_port_get_stats(node_, number_, &stats);
    return stats;
  }

 private:
  friend class Node;
  Port(neap_node* node, uint16_t number) : node_(node), number_(number) {}

  Status SendWith(uint32_t flags, Peer peer, uint16_t remote_port, std::span<const Segment> payload,
                  const SendOptions& options) const {
    neap_send_options raw{};
    raw.size = sizeof raw;
    raw.flags = flags | (options.report ? NEAP_SEND_REPORT : 0) |
                (options.borrow ? NEAP_SEND_BORROW : 0) | (options.wait ? NEAP_SEND_WAIT : 0);
    raw.tag = options.tag;
    raw.deadline_ns = Duration(options.deadline.time_since_epoch()).count();
    raw.header = options.header.data();
    raw.header_size = options.header.size();
    return Status(neap_send(node_, number_, static_cast<neap_peer>(peer), remote_port,
                            payload.data(), payload.size(), &raw));
  }

  Status Transfer(auto call, Peer peer, const Cookie& cookie, uint64_t offset, auto local,
                  const TransferOptions& options) const {
    neap_transfer_options raw{};
    raw.size = sizeof raw;
    raw.tag = options.tag;
    raw.deadline_ns = Duration(options.deadline.time_since_epoch()).count();
// Under AddressSanitizer, GCC 12 fails to see that an empty optional is not read.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
    if (options.attached) {
      raw.flags = NEAP_TRANSFER_ATTACH;
      raw.remote_port = options.attached->remote_port;
      raw.header = options.attached->header.data();
      raw.header_size = options.attached->header.size();
      raw.payload = options.attached->payload.data();
      raw.segment_count = options.attached->payload.size();
    }
#pragma GCC diagnostic pop
    return Status(call(node_, number_, static_cast<neap_peer>(peer), &cookie, offset, local.data(),
                       local.size(), &raw));
  }

  neap_node* node_ = nullptr;
  uint16_t number_ = 0;
};

// One instance of the library. Destroying it is abrupt; Close() first for an orderly end.
class Node {
 public:
  static Result<Node> Open(const Profile& profile, NodeOptions options = {}) {
    auto kept = std::make_unique<NodeOptions>(std::move(options));
    const neap_node_options raw = Bridge(*kept);
    neap_node* node = nullptr;
    char* why = nullptr;
    if (neap_status code = neap_node_open(profile.get(), &raw, &node, &why)) {
      return internal::Failure(code, why);
    }
    return Node(node, std::move(kept));
  }

  // Port 0 asks for a free one.
  Result<Port> Bind(uint16_t number, const PortOptions& options = {}) {
    const std::vector<const char*> keys = internal::CStrings(options.keys);
    neap_port_options raw{};
    raw.size = sizeof raw;
    raw.flags = (options.urgent ? NEAP_PORT_URGENT : 0) |
                (options.aligned ? NEAP_PORT_ALIGNED : 0) |
                (options.shared ? NEAP_PORT_SHARED : 0) | (options.serves ? NEAP_PORT_SERVES : 0) |
                (options.calls ? NEAP_PORT_CALLS : 0);
    raw.max_message_size = options.max_message_size;
    raw.reserve_bytes = options.reserve_bytes;
    raw.queue_limit_bytes = options.queue_limit_bytes;
    raw.keys = keys.data();
    raw.key_count = keys.size();
    raw.peer_limit_bytes = options.peer_limit_bytes;
    char* why = nullptr;
    if (neap_status code = neap_port_bind(get(), &number, &raw, &why)) {
      return internal::Failure(code, why);
    }
    return Port(get(), number);
  }

  // Returns the listening addresses, with their real ports.
  Result<std::vector<std::string>> Listen() {
    char* why = nullptr;
    if (neap_status code = neap_node_listen(get(), &why)) return internal::Failure(code, why);
    std::vector<std::string> addresses;
    while (const char* address = neap_node_address(get(), addresses.size())) {
      addresses.emplace_back(address);
    }
    return addresses;
  }

  Result<void> Reload(const Profile& profile) {
    char* why = nullptr;
    if (neap_status code = neap_node_reload(get(), profile.get(), &why)) {
      return internal::Failure(code, why);
    }
    return {};
  }
  Result<void> ReloadFile(const std::string& path, const std::vector<std::string>& settings = {}) {
    const std::vector<const char*> pointers = internal::CStrings(settings);
    char* why = nullptr;
    if (neap_status code = neap_node_reload_file(get(), path.empty() ? nullptr : path.c_str(),
                                                 pointers.data(), pointers.size(), &why)) {
      return internal::Failure(code, why);
    }
    return {};
  }
  Status Trim() { return Status(neap_node_trim(get())); }

  Result<Peer> Connect(const std::string& address) {
    neap_peer peer = 0;
    char* why = nullptr;
    if (neap_status code = neap_connect(get(), address.c_str(), &peer, &why)) {
      return internal::Failure(code, why);
    }
    return Peer{peer};
  }
  // To the first that answers of "store.example:18700", or of a list with commas.
  Result<Peer> ConnectByName(const std::string& names, const ConnectOptions& options = {}) {
    const neap_connect_options raw = internal::Raw(options);
    neap_peer peer = 0;
    char* why = nullptr;
    if (neap_status code = neap_connect_by_name(get(), names.c_str(), &raw, &peer, &why)) {
      return internal::Failure(code, why);
    }
    return Peer{peer};
  }
  Status Disconnect(Peer peer, Duration timeout) {
    return Status(neap_peer_close(get(), static_cast<neap_peer>(peer), timeout.count()));
  }
  Status ResetLink(Peer peer) {
    return Status(neap_peer_reset_link(get(), static_cast<neap_peer>(peer)));
  }
  // Empty once the peer is gone.
  std::optional<neap_peer_info> Info(Peer peer) const {
    neap_peer_info info{};
    info.size = sizeof info;
    if (neap_peer_get_info(get(), static_cast<neap_peer>(peer), &info) != NEAP_OK) return {};
    return info;
  }

  Batch Poll(Duration timeout) {
    neap_batch batch{};
    const Status status(neap_poll(get(), timeout.count(), &batch));
    return {batch, status};
  }
  void Flush() { neap_flush(get()); }
  int fd() { return neap_node_fd(get()); }
  void Wake() { neap_node_wake(get()); }  // Any thread.

  // From then on any thread may call, and ports are read with Receive() instead of Poll().
  Status StartThread(uint16_t peer_port = 0) {
    return Status(neap_node_start_thread(get(), peer_port));
  }

  Result<Message> Keep(const Event& message) {
    const neap_event* kept = nullptr;
    if (neap_status code = neap_message_keep(get(), message.get(), &kept)) {
      return internal::Failure(code);
    }
    return Message(kept);
  }

  Result<Buffer> Allocate(size_t size) {
    void* data = nullptr;
    if (neap_status code = neap_buffer_allocate(get(), size, &data)) {
      return internal::Failure(code);
    }
    return Buffer(get(), {static_cast<std::byte*>(data), size});
  }
  // For Port::HandOver() to that peer.
  Result<Buffer> AllocateFor(Peer peer, size_t size) {
    void* data = nullptr;
    if (neap_status code =
            neap_buffer_allocate_for(get(), static_cast<neap_peer>(peer), size, &data)) {
      return internal::Failure(code);
    }
    return Buffer(get(), {static_cast<std::byte*>(data), size});
  }
  // The memory stays the application's, and must outlive the result.
  Result<Buffer> Register(std::span<std::byte> bytes) {
    if (neap_status code = neap_buffer_register(get(), bytes.data(), bytes.size())) {
      return internal::Failure(code);
    }
    return Buffer(get(), bytes);
  }

  // The bytes must stay until they are revoked, or the peer is down.
  Result<Cookie> Expose(Peer peer, std::span<std::byte> bytes, Access access) {
    const uint32_t flags = (access.read ? NEAP_EXPOSE_READ : 0) |
                           (access.write ? NEAP_EXPOSE_WRITE : 0) |
                           (access.once ? NEAP_EXPOSE_ONCE : 0);
    Cookie cookie{};
    if (neap_status code = neap_expose(get(), static_cast<neap_peer>(peer), bytes.data(),
                                       bytes.size(), flags, &cookie)) {
      return internal::Failure(code);
    }
    return cookie;
  }
  // NEAP_NOT_FOUND if it was revoked already.
  Status Revoke(Peer peer, const Cookie& cookie) {
    return Status(neap_revoke(get(), static_cast<neap_peer>(peer), &cookie));
  }

  // Starts to close; keep polling until kClosed.
  void StartClose(Duration timeout) { neap_node_close(get(), timeout.count()); }

  // Closes, and blocks until that is done. `on_event` sees all that remains, unless a progress
  // thread leaves that on the ports.
  template <typename OnEvent>
  void Close(Duration timeout, OnEvent&& on_event) {
    StartClose(timeout);
    for (;;) {
      const Batch batch = Poll(kForever);
      if (batch.status().code() == NEAP_WRONG_MODE) {
        static_cast<void>(Port(get(), NEAP_PING_PORT).Receive(kForever));
      }
      if (!batch.status().ok()) return;
      for (Event& event : batch) {
        if (event.type() == EventType::kClosed) return;
        on_event(event);
      }
    }
  }
  void Close(Duration timeout) {
    Close(timeout, [](Event&) {});
  }

  // Empty unless the node serves `metrics.listen` itself.
  std::string_view metrics_address() const {
    return internal::OrEmpty(neap_node_metrics_address(get()));
  }

  // Any thread, for both.
  neap_node_stats stats() const {
    neap_node_stats stats{};
    stats.size = sizeof stats;
    neap_node_get_stats(get(), &stats);
    return stats;
  }
  std::string metrics_text() const {
    char* text = nullptr;
    neap_node_metrics_text(get(), &text);
    return internal::AdoptText(text);
  }

  neap_node* get() const { return node_.get(); }

 private:
  // It holds the callbacks, so that they outlive the node even when another is assigned over it.
  struct Destroyer {
    void operator()(neap_node* node) const { neap_node_destroy(node); }
    std::unique_ptr<NodeOptions> options;
  };

  Node(neap_node* node, std::unique_ptr<NodeOptions> options)
      : node_(node, Destroyer{std::move(options)}) {}

  static neap_node_options Bridge(NodeOptions& options) {
    neap_node_options raw{};
    raw.size = sizeof raw;
    raw.context = &options;
    if (options.log) {
      raw.log = [](void* self, int level, const char* line) noexcept {
        static_cast<NodeOptions*>(self)->log(LogLevel{level}, line);
      };
    }
    if (options.allocate_record) {
      raw.allocate_record = [](void* self, size_t size, size_t alignment,
                               uint64_t resource) noexcept {
        return static_cast<NodeOptions*>(self)->allocate_record(size, alignment, resource);
      };
    }
    if (options.free_record) {
      raw.free_record = [](void* self, void* record, uint64_t resource) noexcept {
        static_cast<NodeOptions*>(self)->free_record(record, resource);
      };
    }
    if (options.metrics != nullptr) raw.metrics = options.metrics->get();
    if (options.group != nullptr) raw.group = options.group->get();
    return raw;
  }

  std::unique_ptr<neap_node, Destroyer> node_;
};

}  // namespace neap

#endif  // NEAP_HPP_
