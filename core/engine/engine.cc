#include "core/engine/engine.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/try_heap.h"
#include "core/engine/arguments.h"
#include "core/wire/tls_context.h"

namespace neap::core {
namespace {

absl::Status Closing() { return Fail(NEAP_CLOSED, "the node is closing; open a new one"); }

}  // namespace

Engine::Engine(const Config& config, Wiring wiring)
    : env_(config, wiring.memory, wiring.logger),
      random_(std::move(wiring.random)),
      resolver_(wiring.resolver),
      transports_(std::move(wiring.transports), wiring.logger),
      channels_{env_,
                intake_,
                builder_,
                one_sided_,
                transports_,
                keys_,
                random_,
                wiring.siblings != nullptr ? wiring.siblings->incarnation() : RandomId(random_)},
      peers_(wiring.siblings),
      ping_service_({env_, ports_, peers_, wiring.pool_names}) {
  senders_.Configure(config);
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(const Config& config, Wiring wiring) {
  std::unique_ptr<Engine> engine(new Engine(config, std::move(wiring)));
  absl::StatusOr<Keyring::Set> keys = engine->PrepareKeys(config);
  if (!keys.ok()) return keys.status();
  engine->AdoptKeys(*std::move(keys), /*new_encryption=*/false);
  if (absl::Status status = engine->ports_.BindPing(); !status.ok()) return status;
  return engine;
}

Engine::~Engine() {
  StopListening();
  peers_.Clear();
  admission_.DropAll();
  channels_.teardown.DestroyReleased();
  pass_.EndBatch();
  ports_.UnbindAll();
}

absl::StatusOr<std::vector<Address>> Engine::Listen(std::span<const Address> addresses) {
  if (env_.closing) return Closing();
  return transports_.Listen(addresses, env_.config.advertise, admission_);
}

// It reads only what the other engine leaves alone once it listens.
absl::Status Engine::ListenThrough(const Engine& other) {
  if (env_.closing) return Closing();
  for (const Transport* transport : other.transports_.all()) {
    if (transports_.Find(transport->kind()) != nullptr) continue;
    return Fail(NEAP_BAD_PROFILE, absl::StrCat("the group listens with ", transport->name(),
                                               ", which this node lacks; give both the same "
                                               "`transports`"));
  }
  transports_.ListenThrough(other.transports_);
  return absl::OkStatus();
}

void Engine::Adopt(std::unique_ptr<Newcomer> newcomer) {
  if (transports_.listening() == 0) return;
  Transport* transport = transports_.Find(newcomer->origin().kind);
  transport->Adopt(std::move(newcomer), admission_);
}

// Listening goes on to the end, because a connection may need a new link to flush.
void Engine::Close(Duration timeout) {
  const Time deadline = After(pass_.UpdateTime(), timeout);
  env_.closing = true;
  ports_.UnpauseAll();
  peers_.ForEach([&](Connection& connection) { connection.Close(deadline); });
}

absl::Status Engine::Reload(const Config& config, std::shared_ptr<const PoolFactory> factory) {
  // All that can fail comes first.
  const absl::StatusOr<size_t> port_reserves = ports_.ReservesUnder(config);
  if (!port_reserves.ok()) return port_reserves.status();
  Config copy = config;
  absl::StatusOr<Keyring::Set> keys = PrepareKeys(config);
  if (!keys.ok()) return keys.status();
  if (absl::Status status = env_.memory.Reload(config, *port_reserves, std::move(factory));
      !status.ok()) {
    return status;
  }

  pass_.UpdateTime();
  const bool new_encryption = config.encryption != env_.config.encryption;
  env_.Configure(std::move(copy));
  senders_.Configure(config);
  ports_.Reload();
  AdoptKeys(*std::move(keys), new_encryption);
  pass_.MaintainAtOnce();
  return absl::OkStatus();
}

absl::StatusOr<Keyring::Set> Engine::PrepareKeys(const Config& config) {
  Keyring::Set keys{.keys = keys_.Enter(config.keys),
                    .guarded = !config.keys.empty() || config.certificates};
  if (config.encryption == Encryption::kOff) return keys;
  NEAP_ASSERT(keys.guarded);
  keys.certified = config.certificates.has_value();
  if (config.certificates == env_.config.certificates) keys.tls = keys_.set().tls;
  if (keys.tls) return keys;
  absl::StatusOr<std::shared_ptr<const TlsContext>> tls = TlsContext::Create(config.certificates);
  if (!tls.ok()) return tls.status();
  keys.tls = *std::move(tls);
  return keys;
}

void Engine::AdoptKeys(Keyring::Set keys, bool new_encryption) {
  // The gauge counts nanoseconds, which run out in the 23rd century.
  const int64_t expiry = keys.tls ? keys.tls->expiry() : 0;
  env_.stats.certificate_expiry.Set(std::clamp<int64_t>(expiry, 0, INT64_MAX / kSecond.count()) *
                                    kSecond.count());
  const TlsContext* before = keys_.set().tls.get();
  Connection::Reloaded reloaded{
      .encryption = new_encryption,
      .fewer_authorities = before != nullptr && !(keys.tls && keys.tls->TrustsAllOf(*before))};
  reloaded.security = keys_.Adopt(std::move(keys)) || new_encryption;
  if (reloaded.security) admission_.DropAll();
  peers_.ForEach([&](Connection& connection) { connection.OnReload(reloaded); });
  channels_.teardown.TellOwners();
}

void Engine::RevokeKeysExcept(std::span<const std::string> secrets) {
  Keyring::Set keys = keys_.set();
  const auto is_revoked = [&](const Key* key) {
    return std::ranges::count(secrets, key->secret) == 0;
  };
  if (std::erase_if(keys.keys, is_revoked) == 0) return;
  pass_.UpdateTime();
  AdoptKeys(std::move(keys), /*new_encryption=*/false);
}

absl::Status Engine::Check(const Wishes& wishes) const {
  if (!wishes.expected_name.empty() && !keys_.certified()) {
    return Fail(NEAP_INVALID_ARGUMENT,
                "only a certificate can prove the expected name; set security.certificate_file, or "
                "expect no name");
  }
  const std::string& role = wishes.role;
  // Where a name is expected, the node shows its certificate and no key.
  const bool has_key =
      wishes.expected_name.empty() && std::ranges::count(keys_.current(), role, &Key::name) != 0;
  if (role.empty() || has_key || (keys_.certified() && keys_.set().tls->role() == role))
    return absl::OkStatus();
  return Fail(NEAP_NOT_FOUND,
              absl::StrCat("this node cannot dial in the role \"", Printable(role, 63),
                           "\"; give it a key or a certificate of that name"));
}

void Engine::ExpectOtherThreads() {
  ports_.CopyEveryMessage();
  senders_.budget.set_grace(100 * kMillisecond);
}

void Engine::Trim() {
  env_.memory.CollectReleased();
  env_.memory.pools().ReleaseCached();
  env_.memory.pools().PublishGauges();
}

absl::Status Engine::Bind(uint16_t& port, const neap_port_options& options) {
  if (env_.closing) return Closing();
  return ports_.Bind(port, options);
}

Port* Engine::FindBound(uint16_t port) {
  return port == NEAP_PING_PORT ? nullptr : ports_.Find(port);
}

neap_status Engine::Unbind(uint16_t port) {
  Port* bound = FindBound(port);
  if (bound == nullptr) return NEAP_NOT_BOUND;
  ports_.Unbind(*bound);
  return NEAP_OK;
}

neap_status Engine::Pause(uint16_t port, bool paused) {
  Port* bound = FindBound(port);
  if (bound == nullptr) return NEAP_NOT_BOUND;
  ports_.SetPaused(*bound, paused);
  pass_.MaintainSoon();
  return NEAP_OK;
}

neap_status Engine::PausePeer(uint16_t port, neap_peer peer, bool paused) {
  Port* bound = FindBound(port);
  if (bound == nullptr) return NEAP_NOT_BOUND;
  Connection* connection = peers_.FindLive(peer);
  if (connection == nullptr) return NEAP_NO_SUCH_PEER;
  return ports_.SetPaused(*bound, connection->traffic().receiver(), paused) ? NEAP_OK
                                                                            : NEAP_NO_MEMORY;
}

neap_status Engine::Drain(uint16_t port, bool draining) {
  Port* bound = FindBound(port);
  if (bound == nullptr) return NEAP_NOT_BOUND;
  bound->draining = draining;
  if (draining) bound->grants.ReleaseWaiting();  // Their senders come back for the verdict.
  pass_.MaintainSoon();
  return NEAP_OK;
}

neap_status Engine::GetPortStats(uint16_t port, neap_port_stats& stats) {
  Port* bound = FindBound(port);
  if (bound == nullptr) return NEAP_NOT_BOUND;
  bound->grants.Reassess();
  stats.congested = bound->grants.full() ? 1 : 0;
  stats.held_bytes = bound->held();
  return NEAP_OK;
}

absl::StatusOr<neap_peer> Engine::Connect(const Address& address) {
  if (env_.closing) return Closing();
  if (address.port() == 0) {
    return Fail(NEAP_INVALID_ARGUMENT,
                "cannot connect to " + address.ToString() + "; name the port that it listens on");
  }
  return Dial(address, nullptr, {});
}

absl::StatusOr<neap_peer> Engine::Connect(const Target& target) {
  if (env_.closing) return Closing();
  if (absl::Status status = Check(target.wishes); !status.ok()) return status;
  const Target::Entry& first = target.entries.front();
  return target.entries.size() == 1 && first.host.empty()
             ? Dial(first.address, nullptr, target.wishes)
             : Dial({}, &target, target.wishes);
}

absl::StatusOr<neap_peer> Engine::Dial(const Address& address, const Target* target,
                                       const Wishes& wishes) {
  pass_.UpdateTime();
  auto candidates = target != nullptr ? Candidates::Create(env_, resolver_, *target) : nullptr;
  const Connection* connection =
      target != nullptr && !candidates
          ? nullptr
          : peers_.Add(Connection::Dial(connections_, peers_.NextHandle(), address,
                                        std::move(candidates), wishes));
  if (connection == nullptr) {
    return Fail(NEAP_NO_MEMORY, "no memory for a peer; release messages, or raise memory.budget");
  }
  return connection->handle();
}

neap_status Engine::Disconnect(neap_peer peer, Duration timeout) {
  Connection* connection = peers_.FindLive(peer);
  if (connection == nullptr) return NEAP_NO_SUCH_PEER;
  connection->Close(After(pass_.UpdateTime(), timeout));
  return NEAP_OK;
}

neap_status Engine::ResetLink(neap_peer peer) {
  Connection* connection = peers_.FindLive(peer);
  if (connection == nullptr) return NEAP_NO_SUCH_PEER;
  pass_.UpdateTime();
  connection->CloseLink(LinkFault::kNone, "reset by the application");
  channels_.teardown.TellOwners();
  return NEAP_OK;
}

neap_status Engine::GetPeerInfo(neap_peer peer, neap_peer_info& info) const {
  const Connection* connection = peers_.Find(peer);
  if (connection == nullptr) return NEAP_NO_SUCH_PEER;
  connection->GetInfo(info);
  return NEAP_OK;
}

void Engine::Complain(const char* call, const char* mistake) const {
  TryHeap([&] { env_.log.Warn(absl::StrCat(call, ": ", mistake)); });
}

neap_status Engine::Refuse(const char* call, const char* mistake) const {
  Complain(call, mistake);
  return NEAP_INVALID_ARGUMENT;
}

void Engine::CheckDeadline(const char* call, Time deadline) const {
  if (const char* oddity = OddityOfDeadline(deadline, opened_, env_.now)) Complain(call, oddity);
}

neap_status Engine::CheckSegments(const char* call, Segments segments, size_t limit,
                                  size_t& size) const {
  if (segments.size() > NEAP_MAX_SEND_SEGMENTS) {
    return Refuse(call,
                  "`segment_count` is above NEAP_MAX_SEND_SEGMENTS (65536); pass the number of "
                  "segments, and not of bytes");
  }
  for (const Segment& segment : segments) {
    if (segment.size > limit - size) return NEAP_TOO_LARGE;
    if (segment.data == nullptr && segment.size != 0) {
      return Refuse(call,
                    "a segment's `data` is NULL; point it at the bytes, or set its `size` to 0");
    }
    size += segment.size;
  }
  return NEAP_OK;
}

neap_status Engine::CheckSend(const char* call, uint16_t port, neap_peer peer, uint16_t remote_port,
                              Segments payload, const neap_send_options& options,
                              SendRequest& request) {
  const Port* from = FindBound(port);
  if (from == nullptr) [[unlikely]] {
    return NEAP_NOT_BOUND;
  }
  const Connection* connection = peers_.Find(peer);
  if (connection == nullptr || connection->closing()) [[unlikely]] {
    return connection == nullptr || connection->ended() ? NEAP_NO_SUCH_PEER : NEAP_CLOSED;
  }
  if (const char* mistake = MistakeIn(options)) [[unlikely]] {
    return Refuse(call, mistake);
  }
  if (options.deadline_ns != 0) CheckDeadline(call, TimeAt(options.deadline_ns));
  const bool reported = (options.flags & (NEAP_SEND_REPORT | NEAP_SEND_BORROW)) != 0;
  const int flags = (reported ? Entry::kReport | Entry::kAckAwaited : 0) |
                    (options.deadline_ns != 0 ? Entry::kAckAwaited : 0);
  request = {.port = port,
             .flow = {remote_port, from->lane},
             .flags = static_cast<uint8_t>(flags),
             .borrow = (options.flags & NEAP_SEND_BORROW) != 0,
             .tag = options.tag,
             .deadline = DeadlineOf(options.deadline_ns),
             .header = {options.header, options.header_size},
             .payload = payload};
  return CheckSegments(call, payload, env_.config.max_message_size, request.payload_size);
}

[[gnu::hot, gnu::flatten]] neap_status Engine::CheckAndSend(uint16_t port, neap_peer peer,
                                                            uint16_t remote_port,
                                                            const Segments& payload,
                                                            const neap_send_options& options) {
  SendRequest request;
  neap_status status = CheckSend("neap_send", port, peer, remote_port, payload, options, request);
  if (status != NEAP_OK) return status;
  Sender& sender = peers_.Find(peer)->traffic().sender();
  status =
      (options.flags & NEAP_SEND_HAND_OVER) != 0 ? HandOver(sender, request) : sender.Send(request);
  if (status == NEAP_OK) env_.stats.messages_sent.Add();
  return status;
}

neap_status Engine::HandOver(Sender& sender, SendRequest& request) {
  PeerBuffers& buffers = env_.memory.peer_buffers();
  const void* data = request.payload.size() == 1 ? request.payload[0].data : nullptr;
  PeerBuffers::Buffer* buffer = buffers.Find(data);
  if (buffer == nullptr || request.payload_size > buffer->size) {
    return Refuse("neap_send",
                  "`payload` cannot be handed over; pass one segment, which starts a buffer from "
                  "neap_buffer_allocate_for() and ends inside it");
  }
  if (buffer->peer != sender.peer().handle())
    return Refuse("neap_send",
                  "`payload` is a buffer for another peer; allocate one for this `peer`");
  request.block = &buffer->block;
  const neap_status status = sender.Send(request);
  if (status == NEAP_OK) buffers.Release(data);
  return status;
}

neap_status Engine::Cancel(uint16_t port, neap_peer peer, uint64_t tag) {
  Connection* connection = peers_.FindLive(peer);
  if (connection == nullptr) return NEAP_NO_SUCH_PEER;
  if (port == NEAP_PING_PORT) return NEAP_NOT_FOUND;
  return connection->traffic().Cancel(port, tag) ? NEAP_OK : NEAP_NOT_FOUND;
}

neap_status Engine::Keep(const neap_event* message, const neap_event*& kept) {
  const std::span<neap_event> events = batch_.events();
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(message) - reinterpret_cast<uintptr_t>(events.data());
  const auto refuse = [&](const char* mistake) { return Refuse("neap_message_keep", mistake); };
  if (offset >= events.size_bytes() || offset % sizeof(neap_event) != 0) {
    return refuse(
        "`message` is not in the current batch; pass the pointer from neap_batch_event(), and not "
        "a copy, before the next poll");
  }
  neap_event& event = events[offset / sizeof(neap_event)];
  if (!CameAsMessage(event)) {
    return refuse("`message` is another type of event; copy what you need of it");
  }
  if (event.internal == nullptr) return refuse("`message` is kept already; use the first `*kept`");
  return ports_.Keep(event, kept);
}

neap_status Engine::AllocateBuffer(size_t size, void*& data) {
  if (size == 0) return Refuse("neap_buffer_allocate", "`size` is 0; ask for at least one byte");
  return env_.memory.buffers().Allocate(size, data);
}

neap_status Engine::AllocateBufferFor(neap_peer peer, size_t size, void*& data) {
  if (size == 0)
    return Refuse("neap_buffer_allocate_for", "`size` is 0; ask for at least one byte");
  if (size > env_.config.max_message_size) return NEAP_TOO_LARGE;
  Connection* connection = peers_.FindLive(peer);
  if (connection == nullptr) return NEAP_NO_SUCH_PEER;
  if (connection->closing()) return NEAP_CLOSED;
  PeerBuffers& buffers = env_.memory.peer_buffers();
  return buffers.Allocate(peer, size, connection->NewSharedBlock(size, buffers.room()), data);
}

neap_status Engine::RegisterBuffer(Segment buffer) {
  const char* call = "neap_buffer_register";
  if (const char* mistake = MistakeInRange(buffer)) return Refuse(call, mistake);
  const neap_status status = env_.memory.buffers().Register(buffer);
  if (status != NEAP_INVALID_ARGUMENT) return status;
  return Refuse(call,
                "`data` and `size` overlap a buffer or Neap's own memory; release that buffer "
                "first, or use it as it is");
}

neap_status Engine::ReleaseBuffer(const void* data) {
  if (PeerBuffers& for_peers = env_.memory.peer_buffers(); for_peers.Find(data) != nullptr) {
    for_peers.Release(data);
    return NEAP_OK;
  }
  const Segment buffer = env_.memory.buffers().Find(data);
  if (buffer.size == 0 || buffer.data != data) {
    Complain("neap_buffer_release",
             "no buffer starts at `data`; pass the address that was allocated or registered, once");
    return NEAP_NOT_FOUND;
  }
  // Ranges in it are revoked, or their cookies would open whatever lies there next.
  for (const Exposure& exposure : one_sided_.index.FindOverlapping(buffer)) {
    Revoke(exposure.peer, exposure.cookie);
  }
  env_.memory.buffers().Release(data);
  return NEAP_OK;
}

neap_status Engine::Expose(neap_peer peer, Segment range, uint32_t flags, neap_cookie& cookie) {
  const Segment buffer = env_.memory.buffers().Find(range.data);
  if (const char* mistake = MistakeInExposure(range, flags, buffer)) {
    return Refuse("neap_expose", mistake);
  }
  Connection* connection = peers_.FindLive(peer);
  if (connection == nullptr) return NEAP_NO_SUCH_PEER;
  if (connection->closing()) return NEAP_CLOSED;
  OneSided* one_sided = connection->traffic().MakeOneSided(one_sided_);
  return one_sided != nullptr ? one_sided->exposures.Expose(range, flags, cookie) : NEAP_NO_MEMORY;
}

neap_status Engine::Revoke(neap_peer peer, const neap_cookie& cookie) {
  Connection* connection = peers_.FindLive(peer);
  if (connection == nullptr || connection->traffic().one_sided() == nullptr) return NEAP_NOT_FOUND;
  pass_.UpdateTime();  // It may close the link, which is timed.
  const bool found = connection->traffic().one_sided()->exposures.Revoke(cookie);
  channels_.teardown.TellOwners();
  return found ? NEAP_OK : NEAP_NOT_FOUND;
}

neap_status Engine::Transfer(uint16_t port, neap_peer peer, bool write, const AskPayload& ask,
                             Segments local, const neap_transfer_options& given) {
  TransferRequest request{.write = write, .ask = ask, .local = local};
  request.attach = (given.flags & NEAP_TRANSFER_ATTACH) != 0;
  const neap_transfer_options options =
      request.attach ? given
                     : neap_transfer_options{.tag = given.tag, .deadline_ns = given.deadline_ns};
  size_t size = 0;
  const char* call = write ? "neap_write" : "neap_read";
  if (const neap_status status = CheckSegments(call, local, NEAP_MAX_TRANSFER, size)) return status;
  if (const char* mistake = MistakeIn(given, size)) return Refuse(call, mistake);
  if (!request.attach && (given.header_size != 0 || given.segment_count != 0)) {
    Complain(call,
             "the datagram in `options` is not sent; add NEAP_TRANSFER_ATTACH to its `flags`");
  }
  if (const neap_status status =
          CheckSend(call, port, peer, options.remote_port, {options.payload, options.segment_count},
                    {.flags = NEAP_SEND_REPORT,
                     .tag = options.tag,
                     .deadline_ns = options.deadline_ns,
                     .header = options.header,
                     .header_size = options.header_size},
                    request.datagram)) {
    return status;
  }
  Connection& connection = *peers_.Find(peer);
  OneSided* one_sided = connection.traffic().MakeOneSided(one_sided_);
  return one_sided != nullptr ? one_sided->transfers.Start(request)
                              : connection.traffic().sender().BlockInShortage(request.datagram);
}

}  // namespace neap::core
