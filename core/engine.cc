// The application's calls, checked and passed on.
#include "core/engine.h"

#include "core/connection.h"

namespace neap::core {
namespace {

// A port that the system picks for one transport may be taken for another.
constexpr int kListenTries = 16;

// Valid, short, in one piece and without wishes.
[[gnu::always_inline]] inline bool IsPlain(const Segments& payload,
                                           const neap_send_options& options) {
  return Likely(options.flags == 0) && Likely(options.deadline_ns == 0) &&
         Likely(payload.size() == 1) && Likely(payload[0].data != nullptr) &&
         Likely(options.header_size <= (options.header != nullptr ? NEAP_MAX_HEADER : 0)) &&
         Likely(payload[0].size <= Entry::kMaxInline - options.header_size);
}

}  // namespace

Engine::Engine(const Config& config, Memory& memory, Logger& logger, Random random)
    : context_(config, memory, logger, std::move(random)) {}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const Config& config, Memory& memory,
                                                       Logger& logger, Random random,
                                                       std::vector<Transport*> transports,
                                                       const PoolNames& pool_names) {
  std::unique_ptr<Engine> engine(new Engine(config, memory, logger, std::move(random)));
  engine->context_.transports = std::move(transports);
  engine->context_.pool_names = pool_names;
  if (absl::Status status = engine->context_.ports.BindPing(); !status.ok()) return status;
  return engine;
}

Engine::~Engine() {
  StopListening();
  context_.peers.Clear();
  while (Channel* channel = context_.strangers.front()) channel->Drop({});
  context_.finished.clear();
  EndBatch();
  context_.ports.UnbindAll();
}

absl::StatusOr<Address> Engine::ListenOn(const Address& address) {
  absl::Status passed_over;
  std::optional<Address> bound;
  // The last transport is the most general, so it is the one to pick a free port.
  for (size_t index = context_.transports.size(); index-- != 0;) {
    absl::StatusOr<Address> result =
        context_.transports[index]->Listen(bound.value_or(address), *this);
    if (result.ok()) {
      bound = *result;
      context_.listening |= BitOf(context_.transports[index]->kind());
    } else if (CodeOf(result.status()) == NEAP_NO_DEVICE) {
      passed_over = result.status();
    } else {
      return result.status();
    }
  }
  if (!bound) return passed_over;
  return *bound;
}

absl::StatusOr<std::vector<Address>> Engine::Listen(std::span<const Address> addresses) {
  if (context_.closing) return Fail(NEAP_CLOSED, "the node is closing; open a new one");
  std::vector<Address> bound;
  for (int tries = 1; bound.size() < addresses.size();) {
    const Address& address = addresses[bound.size()];
    absl::StatusOr<Address> result = ListenOn(address);
    if (result.ok()) {
      bound.push_back(*result);
      continue;
    }
    StopListening();
    bound.clear();
    if (address.port() != 0 || CodeOf(result.status()) != NEAP_ADDRESS_IN_USE ||
        ++tries > kListenTries) {
      return result.status();
    }
  }
  context_.advertised = context_.config.advertise;
  for (Address& address : context_.advertised) {
    if (address.port() == 0 && !bound.empty()) address = address.WithPort(bound.front().port());
  }
  return bound;
}

void Engine::StopListening() {
  context_.listening = 0;
  for (Transport* transport : context_.transports) transport->StopListening();
}

bool Engine::Accept(std::unique_ptr<Link> link, const Address& from) {
  return Channel::Accept(context_, std::move(link), from);
}

// Listening goes on to the end: a connection may need a new link to flush.
void Engine::Close(Duration timeout) {
  const Time deadline = After(UpdateTime(), timeout);
  context_.closing = true;
  context_.ports.UnpauseAll();
  context_.peers.ForEach([&](Connection& connection) { connection.Close(deadline); });
}

absl::Status Engine::Bind(uint16_t& port, const neap_port_options& options) {
  if (context_.closing) return Fail(NEAP_CLOSED, "the node is closing; open a new one");
  return context_.ports.Bind(port, options);
}

Port* Engine::FindBound(uint16_t port) {
  return port == NEAP_PING_PORT ? nullptr : context_.ports.Find(port);
}

neap_status Engine::Unbind(uint16_t port) {
  Port* bound = FindBound(port);
  if (bound == nullptr) return NEAP_NOT_BOUND;
  context_.ports.Unbind(*bound);
  return NEAP_OK;
}

neap_status Engine::Pause(uint16_t port, bool paused) {
  Port* bound = FindBound(port);
  if (bound == nullptr) return NEAP_NOT_BOUND;
  context_.ports.SetPaused(*bound, paused);
  return NEAP_OK;
}

neap_status Engine::Drain(uint16_t port, bool draining) {
  Port* bound = FindBound(port);
  if (bound == nullptr) return NEAP_NOT_BOUND;
  bound->draining = draining;
  return NEAP_OK;
}

neap_status Engine::GetPortStats(uint16_t port, neap_port_stats& stats) {
  Port* bound = FindBound(port);
  if (bound == nullptr) return NEAP_NOT_BOUND;
  stats.congested = context_.ports.IsHoldingBack(*bound) ? 1 : 0;
  stats.held_bytes = bound->held();
  return NEAP_OK;
}

absl::StatusOr<neap_peer> Engine::Connect(const Address& address) {
  if (context_.closing) return Fail(NEAP_CLOSED, "the node is closing; open a new one");
  if (address.port() == 0) {
    return Fail(NEAP_INVALID_ARGUMENT,
                "cannot connect to " + address.ToString() + "; name the port that it listens on");
  }
  UpdateTime();
  const Connection* connection = Connection::Dial(context_, address);
  if (connection == nullptr) {
    return Fail(NEAP_NO_MEMORY, "no memory for a peer; release messages, or raise memory.budget");
  }
  return connection->peer();
}

Connection* Engine::FindLive(neap_peer peer) const {
  Connection* connection = context_.peers.Find(peer);
  return connection != nullptr && !connection->ended() ? connection : nullptr;
}

neap_status Engine::Disconnect(neap_peer peer, Duration timeout) {
  Connection* connection = FindLive(peer);
  if (connection == nullptr) return NEAP_NO_SUCH_PEER;
  connection->Close(After(UpdateTime(), timeout));
  return NEAP_OK;
}

neap_status Engine::ResetLink(neap_peer peer) {
  Connection* connection = FindLive(peer);
  if (connection == nullptr) return NEAP_NO_SUCH_PEER;
  UpdateTime();
  connection->DropLink("reset by the application");
  return NEAP_OK;
}

neap_status Engine::GetPeerInfo(neap_peer peer, neap_peer_info& info) const {
  const Connection* connection = context_.peers.Find(peer);
  if (connection == nullptr) return NEAP_NO_SUCH_PEER;
  connection->GetInfo(info);
  return NEAP_OK;
}

neap_status Engine::Send(uint16_t port, neap_peer peer, uint16_t remote_port,
                         const Segments& payload, const neap_send_options& options) {
  const Port* from = context_.ports.FindLatest(port);
  Connection* connection = context_.peers.Find(peer);
  if (Likely(from != nullptr) && Likely(port != NEAP_PING_PORT) && Likely(connection != nullptr) &&
      Likely(!connection->closing()) && Likely(IsPlain(payload, options)) &&
      Likely(connection->sender().TrySendPlain(port, {remote_port, from->lane}, options.tag,
                                               {options.header, options.header_size},
                                               payload[0]))) {
    context_.stats.messages_sent.Add();
    return NEAP_OK;
  }
  return CheckAndSend(port, peer, remote_port, payload, options);
}

neap_status Engine::CheckSegments(Segments segments, size_t limit, size_t& size) {
  if (segments.size() > NEAP_MAX_SEND_SEGMENTS) return NEAP_INVALID_ARGUMENT;
  for (const Segment& segment : segments) {
    if (segment.size > limit - size) return NEAP_TOO_LARGE;
    if (segment.data == nullptr && segment.size != 0) return NEAP_INVALID_ARGUMENT;
    size += segment.size;
  }
  return NEAP_OK;
}

neap_status Engine::CheckSend(uint16_t port, neap_peer peer, uint16_t remote_port, Segments payload,
                              const neap_send_options& options, SendRequest& request) {
  const Port* from = FindBound(port);
  if (from == nullptr) [[unlikely]]
    return NEAP_NOT_BOUND;
  const Connection* connection = context_.peers.Find(peer);
  if (connection == nullptr || connection->closing()) [[unlikely]] {
    return connection == nullptr || connection->ended() ? NEAP_NO_SUCH_PEER : NEAP_CLOSED;
  }
  if ((options.flags & ~(NEAP_SEND_REPORT | NEAP_SEND_BORROW)) != 0 || options.deadline_ns < 0 ||
      options.header_size > NEAP_MAX_HEADER ||
      (options.header == nullptr && options.header_size != 0)) [[unlikely]] {
    return NEAP_INVALID_ARGUMENT;
  }
  const int flags = (options.flags != 0 ? Entry::kReport | Entry::kUrgentAck : 0) |
                    (options.deadline_ns != 0 ? Entry::kUrgentAck : 0);
  request = {.port = port,
             .flow = {remote_port, from->lane},
             .flags = static_cast<uint8_t>(flags),
             .borrow = (options.flags & NEAP_SEND_BORROW) != 0,
             .tag = options.tag,
             .deadline = DeadlineOf(options.deadline_ns),
             .header = {options.header, options.header_size},
             .payload = payload};
  return CheckSegments(payload, context_.config.max_message_size, request.payload_size);
}

[[gnu::noinline]] neap_status Engine::CheckAndSend(uint16_t port, neap_peer peer,
                                                   uint16_t remote_port, const Segments& payload,
                                                   const neap_send_options& options) {
  SendRequest request;
  neap_status status = CheckSend(port, peer, remote_port, payload, options, request);
  if (status == NEAP_OK) status = context_.peers.Find(peer)->sender().Send(request);
  if (status == NEAP_OK) context_.stats.messages_sent.Add();
  return status;
}

neap_status Engine::Cancel(uint16_t port, neap_peer peer, uint64_t tag) {
  Connection* connection = FindLive(peer);
  if (connection == nullptr) return NEAP_NO_SUCH_PEER;
  if (port == NEAP_PING_PORT) return NEAP_NOT_FOUND;
  bool found = connection->sender().Cancel(port, tag);
  if (OneSided* one_sided = connection->one_sided())
    found |= one_sided->transfers.Cancel(port, tag);
  return found ? NEAP_OK : NEAP_NOT_FOUND;
}

neap_status Engine::Keep(const neap_event* message, const neap_event*& kept) {
  const std::span<neap_event> events = context_.batch.events();
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(message) - reinterpret_cast<uintptr_t>(events.data());
  if (offset >= events.size_bytes() || offset % sizeof(neap_event) != 0) {
    return NEAP_INVALID_ARGUMENT;
  }
  return context_.ports.Keep(events[offset / sizeof(neap_event)], kept);
}

}  // namespace neap::core
