#include "core/flow/ports.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_format.h"
#include "core/flow/receiver.h"

namespace neap::core {
namespace {

constexpr uint32_t kFirstFreePort = 49152;
constexpr uint32_t kFreePortCount = 65536 - kFirstFreePort;
// With peers that cannot retire flows: a quarter of the flows that they take by default.
constexpr size_t kFewFreePorts = 64;

struct PortSizes {
  size_t reserves() const { return reserve + call_reserve; }

  size_t max_message = 0;
  size_t reserve = 0;
  size_t limit = 0;
  size_t peer_limit = 0;
  size_t call_reserve = 0;
};

PortSizes SizesOf(uint16_t number, neap_port_options requested, const Config& config) {
  if (const auto found = config.ports.find(number); found != config.ports.end()) {
    if (found->second.queue_limit != 0) requested.queue_limit_bytes = found->second.queue_limit;
    if (found->second.peer_limit != 0) requested.peer_limit_bytes = found->second.peer_limit;
  }
  const size_t size =
      requested.max_message_size != 0 ? requested.max_message_size : config.max_message_size;
  const size_t reserve = std::max<size_t>(requested.reserve_bytes, Memory::ReserveFor(size));
  const size_t limit =
      requested.queue_limit_bytes != 0 ? requested.queue_limit_bytes : config.budget / 4;
  const bool for_calls = (requested.flags & (NEAP_PORT_SERVES | NEAP_PORT_CALLS)) != 0;
  return {size, reserve, std::max(limit, reserve), requested.peer_limit_bytes,
          for_calls ? Memory::ReserveFor(size) : 0};
}

absl::Status CheckSize(const neap_port_options& requested, const Config& config) {
  if (requested.max_message_size <= config.max_message_size) return absl::OkStatus();
  return Fail(NEAP_TOO_LARGE,
              absl::StrFormat("a port cannot take messages of %d bytes when the node's limit is "
                              "%d; raise limits.message_size",
                              requested.max_message_size, config.max_message_size));
}

// A name that the profile lacks is an error, so that a port is never more open than was meant.
absl::Status FindKeys(const Keyring& keyring, const neap_port_options& options,
                      std::span<const Key*> keys) {
  if (options.key_count > keys.size()) {
    return Fail(NEAP_INVALID_ARGUMENT, "`options->key_count` is above 8; name fewer keys");
  }
  if (options.keys == nullptr && options.key_count != 0) {
    return Fail(NEAP_INVALID_ARGUMENT,
                "`options->keys` is NULL; point it at the names, or set `key_count` to 0");
  }
  for (size_t index = 0; index < options.key_count; ++index) {
    const std::string name = options.keys[index] != nullptr ? options.keys[index] : "";
    const auto found = std::ranges::find(keyring.current(), name, &Key::name);
    if (found == keyring.current().end()) {
      // Any name may be in a peer's certificate.
      if (keyring.certified()) {
        keys[index] = keyring.RoleOfCertificate(name);
        continue;
      }
      return Fail(NEAP_NOT_FOUND,
                  absl::StrFormat(R"(the profile has no key "%1$s" to limit a port to; add a file )"
                                  "named %1$s.key to security.key_file",
                                  Printable(name, 63)));
    }
    keys[index] = *found;
  }
  return absl::OkStatus();
}

void CopyAllButPayload(const neap_event& event, Body& body) {
  body.event.peer = event.peer;
  body.event.port = event.port;
  body.event.remote_port = event.remote_port;
  if (event.header_size != 0) std::memcpy(body.header(), event.header, event.header_size);
}

}  // namespace

[[gnu::noinline]] Port* Ports::LookUp(uint16_t number) {
  const auto found = ports_.find(number);
  return found == ports_.end() ? nullptr : recent_[number % recent_.size()] = found->second.get();
}

absl::Status Ports::BindPing() {
  return Add(NEAP_PING_PORT, {.max_message_size = NEAP_MAX_PING, .queue_limit_bytes = 1});
}

absl::Status Ports::Bind(uint16_t& number, const neap_port_options& options) {
  if (absl::Status status = CheckSize(options, env_.config); !status.ok()) return status;
  constexpr uint32_t kRoles = NEAP_PORT_SERVES | NEAP_PORT_CALLS;
  if ((options.flags & kRoles) == kRoles) {
    return Fail(NEAP_INVALID_ARGUMENT,
                "`options->flags` both serves calls and makes them; bind a port for each");
  }
  if ((options.flags & ~(NEAP_PORT_URGENT | NEAP_PORT_ALIGNED | NEAP_PORT_SHARED | kRoles)) != 0) {
    return Fail(NEAP_INVALID_ARGUMENT,
                "`options->flags` has a bit that this release does not know; zero the struct, and "
                "use only the NEAP_PORT_ flags");
  }
  std::array<const Key*, kMaxKeys> keys{};
  if (absl::Status status = FindKeys(keys_, options, keys); !status.ok()) return status;
  const uint16_t chosen = number != 0 ? number : FindFreeNumber();
  if (ports_.contains(chosen)) {
    return Fail(NEAP_PORT_IN_USE,
                chosen == 0 ? "every port from 49152 up is bound; unbind one, or name a lower one"
                            : absl::StrFormat("port %d is bound already; choose another", chosen));
  }
  absl::Status status = Add(chosen, {.flags = options.flags,
                                     .max_message_size = options.max_message_size,
                                     .reserve_bytes = options.reserve_bytes,
                                     .queue_limit_bytes = options.queue_limit_bytes,
                                     .peer_limit_bytes = options.peer_limit_bytes});
  if (!status.ok()) return status;
  number = chosen;
  Port& port = *Find(number);
  port.lane = (options.flags & NEAP_PORT_URGENT) != 0 ? Lane::kUrgent : Lane::kBulk;
  port.keys = keys;
  port.aligned = (options.flags & NEAP_PORT_ALIGNED) != 0;
  port.takes_blocks = (options.flags & NEAP_PORT_SHARED) != 0;
  return status;
}

// Numbers are used in turn, so that a late reply is unlikely to reach a later port. Returns 0 if
// all are bound.
uint16_t Ports::FindFreeNumber() {
  const size_t few = std::max(kFewFreePorts, std::bit_ceil(ports_.size() + 1));
  const size_t span = old_peers_ != 0 ? std::min<size_t>(few, kFreePortCount) : kFreePortCount;
  for (size_t tries = 0; tries < span; ++tries) {
    const auto candidate = static_cast<uint16_t>(kFirstFreePort + next_free_++ % span);
    if (!ports_.contains(candidate)) return candidate;
  }
  return 0;
}

absl::Status Ports::Add(uint16_t number, const neap_port_options& requested) {
  const size_t reserve = SizesOf(number, requested, env_.config).reserves();
  Memory& memory = env_.memory;
  std::unique_ptr<Port> port = memory.New<Port>(grants_);
  if (port) port->account = memory.New<PortAccount>(memory.pools().kept_pages());
  if (!port || !port->account) {
    return Fail(NEAP_NO_MEMORY, "no memory for a port; release messages, or raise memory.budget");
  }
  if (reserve > memory.budget().reservable()) {
    return Fail(NEAP_BUDGET_TOO_SMALL,
                absl::StrFormat("port %d needs a reserve of %d KiB, but only %d KiB of the budget "
                                "are unclaimed; raise memory.budget, or bind ports with a smaller "
                                "max_message_size",
                                number, reserve / kKiB, memory.budget().reservable() / kKiB));
  }
  port->number = number;
  port->requested = requested;
  port->account->watcher = &port->grants;
  SetLimits(*(ports_[number] = std::move(port)));
  return absl::OkStatus();
}

void Ports::SetLimits(Port& port) {
  const PortSizes sizes = SizesOf(port.number, port.requested, env_.config);
  port.max_message_size = sizes.max_message;
  port.peer_limit = sizes.peer_limit;
  // Pings are answered, never reported. And only a body counts towards what a peer holds.
  port.copies = copies_ || port.number == NEAP_PING_PORT || port.peer_limit != 0;
  port.account->limit = sizes.limit;
  env_.memory.budget().SetReserve(*port.account, sizes.reserve);
  if (port.call_account == nullptr) return;
  port.call_account->limit =
      std::max(env_.config.budget / 4, Memory::ReserveFor(env_.config.max_message_size));
  env_.memory.budget().SetReserve(*port.call_account, sizes.call_reserve);
}

void Ports::SetCallAccount(Port& port, Account& account) {
  port.call_account = &account;
  SetLimits(port);
}

absl::StatusOr<size_t> Ports::ReservesUnder(const Config& config) const {
  size_t sum = 0;
  for (const auto& [number, port] : ports_) {
    if (absl::Status status = CheckSize(port->requested, config); !status.ok()) return status;
    sum += SizesOf(number, port->requested, config).reserves();
  }
  return sum;
}

void Ports::Reload() {
  for (auto& [number, port] : ports_) {
    const size_t before = port->max_message_size;
    SetLimits(*port);
    // A flow may be waiting with a message for which there will never be room again.
    if (port->max_message_size < before) port->grants.ReleaseWaiting();
    port->grants.WakeAll();
    port->grants.OnChange();
  }
}

void Ports::Unbind(Port& port) {
  port.grants.ReleaseAll();
  port.account->watcher = nullptr;
  BodyQueue dropped;
  while (Holding* holding = port.holdings.front()) {
    while (Body* body = holding->Pop()) dropped.Push(body);
    holding->Abandon();
  }
  while (Body* body = dropped.Pop()) env_.memory.bodies().Unref(body);
  env_.memory.budget().SetReserve(*port.account, 0);
  if (port.call_account != nullptr) env_.memory.budget().SetReserve(*port.call_account, 0);
  recent_[port.number % recent_.size()] = nullptr;
  port.ready_hook.Unlink();
  unbound_.PushBack(port.ready_hook);
  const auto found = ports_.find(port.number);
  static_cast<void>(found->second.release());
  ports_.erase(found);
}

void Ports::UnbindAll() {
  while (!ports_.empty()) Unbind(*ports_.begin()->second);
  ReleaseBatch();
}

void Ports::SetPaused(Port& port, bool paused) {
  port.paused = paused && !env_.closing;
  NoteQueue(port);
  port.grants.WakeAll();  // A paused port lets its peers queue more.
}

void Ports::NoteQueue(Port& port) {
  if (port.paused || port.queue.empty()) {
    port.ready_hook.Unlink();
  } else {
    ready_.PushBack(port.ready_hook);
  }
}

bool Ports::SetPaused(Port& port, Receiver& receiver, bool paused) {
  Holding* holding = paused ? receiver.MakeHolding(port) : receiver.FindHolding(port.number);
  if (holding == nullptr) return !paused;
  holding->SetPaused(paused);
  NoteQueue(port);
  return true;
}

void Ports::UnpauseAll() {
  for (auto& [number, port] : ports_) SetPaused(*port, false);
}

void Ports::CopyEveryMessage() {
  copies_ = true;
  for (auto& [number, port] : ports_) port->copies = true;
}

neap_status Ports::Keep(neap_event& event, const neap_event*& kept) {
  NEAP_ASSERT(event.internal != nullptr);
  Memory& memory = env_.memory;
  Body* body = nullptr;
  if (reinterpret_cast<uintptr_t>(event.internal) % 2 == 0) {
    body = static_cast<Body*>(event.internal);
    BodyStore::Ref(body);
  } else {
    Port& port = *reinterpret_cast<Port*>(static_cast<std::byte*>(event.internal) - 1);
    // A keep must not fail for the sake of knowing whose message it is.
    const bool bound = port.account->watcher != nullptr;
    Receiver* from = bound ? peers_.FindReceiver(event.peer) : nullptr;
    Holding* holding = from != nullptr ? from->MakeHolding(port) : nullptr;
    body = TakeOver(port, holding, event);
    if (body == nullptr) body = CopyFor(port, holding, event);
    if (body == nullptr) return NEAP_NO_MEMORY;
    port.batch_cost -= body->cost;
    memory.budget().Refund(*port.account, body->cost);
  }
  event.internal = nullptr;
  memory.CountKept();
  kept = &body->event;
  return NEAP_OK;
}

void Ports::FreeUnbound() {
  while (const std::unique_ptr<Port> port{unbound_.PopFront()})
    env_.memory.Retire(std::move(port->account));
}

// Passes null through.
Body* Ports::Adopt(Port& port, Holding* holding, Body* body) {
  if (body != nullptr) {
    port.grants.OnBodyMade(*body);
    if (holding != nullptr) holding->Count(*body);
  } else if (holding != nullptr) {
    holding->DestroyIfUnused();
  }
  return body;
}

Body* Ports::NewBody(Port& port, Receiver& from, const RecordHeader& record, BlockPtr block) {
  Holding* holding = from.MakeHolding(port);
  if (holding == nullptr) return nullptr;
  BodyStore& bodies = env_.memory.bodies();
  Body* body =
      block ? bodies.NewForBlock(*port.account, record.header_size, *block, record.payload_size,
                                 BodyStore::Cost(record.header_size, record.payload_size))
            : bodies.NewUnfilled(*port.account, record.header_size, record.payload_size);
  if (body != nullptr && block) BodyStore::GiveBlock(*body, std::move(block));
  if (Adopt(port, holding, body) == nullptr) return nullptr;
  body->event.peer = from.peer().handle();
  body->event.port = port.number;
  body->event.remote_port = record.source_port;
  return body;
}

Body* Ports::Copy(Port& port, Receiver& from, const neap_event& event) {
  Holding* holding = from.MakeHolding(port);
  return holding != nullptr ? CopyFor(port, holding, event) : nullptr;
}

Body* Ports::CopyFor(Port& port, Holding* holding, const neap_event& event) {
  Body* body = env_.memory.bodies().New(*port.account, event.header_size, event.payload_size);
  if (Adopt(port, holding, body) == nullptr) return nullptr;
  CopyAllButPayload(event, *body);
  CopySegments(body->segments(), 0, {event.payload, event.segment_count}, 0, event.payload_size);
  return body;
}

// Null, with nothing changed, if the message is better copied.
Body* Ports::TakeOver(Port& port, Holding* holding, const neap_event& event) {
  Body* body = env_.memory.bodies().TakeOver(*port.account, event.header_size,
                                             {event.payload, event.segment_count});
  if (body == nullptr) return nullptr;
  CopyAllButPayload(event, *Adopt(port, holding, body));
  BodyStore::Ref(body);
  batch_.Hold(body);
  return body;
}

void Ports::Deliver(Port& port, Receiver& from, Lane lane, Body* body) {
  Holding& holding = *from.FindHolding(port.number);
  if (port.clear() && !holding.paused() && !intake_.copying()) return batch_.Add(body);
  port.queue.Push(holding, body, lane);
  NoteQueue(port);
}

void Ports::Report() {
  // Ports take turns, a message at a time.
  while (!ready_.empty() && !batch_.full()) {
    Port& port = *ready_.PopFront();
    Body* body = port.queue.Pop();
    batch_.AddQueued(body);
    NoteQueue(port);
  }
}

void Ports::PublishGauges() {
  // Those that hold senders back come first. A free port is left out unless it does, since each
  // number would be a new series.
  const auto rank = [](const Port* port) {
    return std::pair(port->grants.waiting_flows() != 0, port->held());
  };
  std::array<const Port*, std::tuple_size_v<decltype(Stats::ports)> + 1> top{};
  size_t count = 0;
  for (const auto& [number, port] : ports_) {
    if (number == NEAP_PING_PORT || (number >= kFirstFreePort && !rank(port.get()).first)) continue;
    port->grants.Reassess();
    const std::span ranked = std::span(top).first(count + 1);
    ranked.back() = port.get();
    const auto place =
        std::ranges::upper_bound(ranked.first(count), rank(port.get()), std::greater(), rank);
    std::rotate(place, ranked.end() - 1, ranked.end());
    count = std::min(count + 1, top.size() - 1);
  }
  for (size_t index = 0; index < env_.stats.ports.size(); ++index) {
    PortStats& gauges = env_.stats.ports[index];
    gauges.number.Set(index < count ? top[index]->number : 0);
    if (index >= count) continue;
    const Port& port = *top[index];
    gauges.held_bytes.Set(port.held());
    gauges.limit_bytes.Set(std::min(port.account->limit, env_.config.budget));
    gauges.state.Set(static_cast<uint64_t>(port.state()));
  }
}

}  // namespace neap::core
