#include "core/flow/ports.h"

#include "absl/strings/str_format.h"
#include "core/flow/receiver.h"

namespace neap::core {
namespace {

using Hold = ReceiveFlow::Hold;

constexpr uint32_t kFirstFreePort = 49152;
constexpr uint32_t kFreePortCount = 65536 - kFirstFreePort;
// After this long without congestion, flows get their whole window back.
constexpr Duration kCalm = kSecond;

size_t Count(const List<ReceiveFlow>& flows) {
  size_t count = 0;
  for ([[maybe_unused]] const ReceiveFlow& flow : flows) ++count;
  return count;
}

struct PortSizes {
  size_t max_message = 0;
  size_t reserve = 0;
  size_t limit = 0;
};

PortSizes SizesOf(const neap_port_options& requested, const Config& config) {
  const size_t size =
      requested.max_message_size != 0 ? requested.max_message_size : config.max_message_size;
  const size_t reserve = std::max<size_t>(requested.reserve_bytes, Memory::ReserveFor(size));
  const size_t limit =
      requested.queue_limit_bytes != 0 ? requested.queue_limit_bytes : config.budget / 4;
  return {size, reserve, std::max(limit, reserve)};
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
  if (options.key_count > keys.size() || (options.keys == nullptr && options.key_count != 0)) {
    return Fail(NEAP_INVALID_ARGUMENT, "a port's list of keys is null, or longer than 8");
  }
  for (size_t index = 0; index < options.key_count; ++index) {
    const std::string name = options.keys[index] != nullptr ? options.keys[index] : "";
    const auto found = std::ranges::find(keyring.current(), name, &Key::name);
    if (found == keyring.current().end()) {
      return Fail(NEAP_NOT_FOUND,
                  absl::StrFormat(R"(the profile has no key "%1$s" to limit a port to; add a file )"
                                  "named %1$s.key to security.key_file",
                                  Printable(name, 63)));
    }
    keys[index] = *found;
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Ports::BindPing() {
  return Add(NEAP_PING_PORT, {.max_message_size = NEAP_MAX_PING, .queue_limit_bytes = 1});
}

absl::Status Ports::Bind(uint16_t& number, const neap_port_options& options) {
  if (absl::Status status = CheckSize(options, env_.config); !status.ok()) return status;
  if ((options.flags & ~(NEAP_PORT_URGENT | NEAP_PORT_ALIGNED)) != 0) {
    return Fail(NEAP_INVALID_ARGUMENT, "a port's flags hold one that this release does not know");
  }
  std::array<const Key*, kMaxKeys> keys{};
  if (absl::Status status = FindKeys(keys_, options, keys); !status.ok()) return status;
  uint16_t chosen = number;
  for (uint32_t tries = 0; chosen == 0 && tries < kFreePortCount; ++tries) {
    const auto candidate = static_cast<uint16_t>(kFirstFreePort + next_free_++ % kFreePortCount);
    if (!ports_.contains(candidate)) chosen = candidate;
  }
  if (ports_.contains(chosen)) {
    return Fail(NEAP_PORT_IN_USE,
                chosen == 0 ? "every port from 49152 up is bound; unbind one, or name a lower one"
                            : absl::StrFormat("port %d is bound already; choose another", chosen));
  }
  absl::Status status = Add(chosen, {.max_message_size = options.max_message_size,
                                     .reserve_bytes = options.reserve_bytes,
                                     .queue_limit_bytes = options.queue_limit_bytes});
  if (!status.ok()) return status;
  number = chosen;
  Port& port = *Find(number);
  port.lane = (options.flags & NEAP_PORT_URGENT) != 0 ? Lane::kUrgent : Lane::kBulk;
  port.keys = keys;
  port.aligned = (options.flags & NEAP_PORT_ALIGNED) != 0;
  return status;
}

absl::Status Ports::Add(uint16_t number, const neap_port_options& requested) {
  const auto [max_message_size, reserve, limit] = SizesOf(requested, env_.config);
  Memory& memory = env_.memory;
  std::unique_ptr<Port> port = memory.New<Port>();
  if (port) port->account = memory.New<PortAccount>();
  if (!port || !port->account) {
    return Fail(NEAP_NO_MEMORY, "no memory for a port; release messages, or raise memory.budget");
  }
  if (!memory.budget().TryReserve(*port->account, reserve)) {
    return Fail(NEAP_BUDGET_TOO_SMALL,
                absl::StrFormat("port %d needs a reserve of %d KiB, but only %d KiB of the budget "
                                "are unclaimed; raise memory.budget, or bind ports with a smaller "
                                "max_message_size",
                                number, reserve / kKiB, memory.budget().reservable() / kKiB));
  }
  port->number = number;
  port->copies = copies_ || number == NEAP_PING_PORT;  // Pings are answered, never reported.
  port->max_message_size = max_message_size;
  port->account->limit = limit;
  port->requested = requested;
  ports_[number] = std::move(port);
  return absl::OkStatus();
}

absl::StatusOr<size_t> Ports::ReservesUnder(const Config& config) const {
  size_t sum = 0;
  for (const auto& [number, port] : ports_) {
    if (absl::Status status = CheckSize(port->requested, config); !status.ok()) return status;
    sum += SizesOf(port->requested, config).reserve;
  }
  return sum;
}

void Ports::Reload() {
  for (auto& [number, port] : ports_) {
    const PortSizes sizes = SizesOf(port->requested, env_.config);
    // A flow may be waiting with a message for which there will never be room again.
    if (sizes.max_message < port->max_message_size) ResumeAll(*port);
    port->max_message_size = sizes.max_message;
    port->account->limit = sizes.limit;
    env_.memory.budget().SetReserve(*port->account, sizes.reserve);
  }
}

// Lets every flow go on. Its next message is then judged afresh, and may be rejected.
void Ports::ResumeAll(Port& port) {
  for (List<ReceiveFlow>* flows : {&port.paused_flows, &port.refused_flows, &port.granted_flows}) {
    for (ReceiveFlow& flow : *flows) flow.receiver.Resume(flow, 0);
  }
}

void Ports::Unbind(Port& port) {
  while (Body* body = Dequeue(port)) env_.memory.bodies().Unref(body);
  ResumeAll(port);
  port.ready_hook.Unlink();
  port.holding_hook.Unlink();
  env_.memory.budget().SetReserve(*port.account, 0);
  last_ = nullptr;
  unbound_.push_back(std::move(ports_.extract(port.number).mapped()));
}

void Ports::UnbindAll() {
  while (!ports_.empty()) Unbind(*ports_.begin()->second);
  ReleaseBatch();
}

void Ports::SetPaused(Port& port, bool paused) {
  port.paused = paused && !env_.closing;
  if (port.paused) {
    port.ready_hook.Unlink();
  } else if (!port.queue.empty()) {
    ready_.PushBack(port.ready_hook);
  }
}

void Ports::UnpauseAll() {
  for (auto& [number, port] : ports_) SetPaused(*port, false);
}

void Ports::CopyEveryMessage() {
  copies_ = true;
  for (auto& [number, port] : ports_) port->copies = true;
}

neap_status Ports::Keep(neap_event& event, const neap_event*& kept) {
  if (event.type != NEAP_EVENT_MESSAGE || event.internal == nullptr) return NEAP_INVALID_ARGUMENT;
  Memory& memory = env_.memory;
  Body* body = nullptr;
  if (reinterpret_cast<uintptr_t>(event.internal) % 2 == 0) {
    body = static_cast<Body*>(event.internal);
    BodyStore::Ref(body);
  } else {
    Port& port = *reinterpret_cast<Port*>(static_cast<std::byte*>(event.internal) - 1);
    body = Copy(port, event);
    if (body == nullptr) return NEAP_NO_MEMORY;
    port.batch_cost -= body->cost;
    memory.budget().Refund(*port.account, body->cost);
  }
  event.internal = nullptr;
  memory.CountKept();
  kept = &body->event;
  return NEAP_OK;
}

void Ports::ChargeBatch(Port& port, size_t cost) {
  env_.memory.budget().Charge(*port.account, cost);
  port.batch_cost += cost;
  charged_.PushBack(port.charged_hook);
}

void Ports::ReleaseBatchSlowly() {
  while (Port* port = charged_.PopFront()) {
    env_.memory.budget().Refund(*port->account, std::exchange(port->batch_cost, 0));
  }
  for (std::unique_ptr<Port>& port : unbound_) env_.memory.Retire(std::move(port->account));
  unbound_.clear();
}

Body* Ports::Copy(Port& port, const neap_event& event) {
  Body* body = env_.memory.bodies().New(*port.account, event.header_size, event.payload_size);
  if (body == nullptr) return nullptr;
  body->event.peer = event.peer;
  body->event.port = event.port;
  body->event.remote_port = event.remote_port;
  if (event.header_size != 0) std::memcpy(body->header(), event.header, event.header_size);
  CopySegments(body->segments(), 0, {event.payload, event.segment_count}, 0, event.payload_size);
  return body;
}

void Ports::Deliver(Port& port, Body* body) {
  if (port.direct()) {
    batch_.Add(body);
    return;
  }
  port.queue.Push(body);
  peers_.FindPeer(body->event.peer)->OnMessageQueued();
  if (!port.paused) ready_.PushBack(port.ready_hook);
}

Body* Ports::Dequeue(Port& port) {
  Body* body = port.queue.Pop();
  if (body == nullptr) return nullptr;
  // The connection is gone only if the whole node is going.
  if (PeerState* peer = peers_.FindPeer(body->event.peer)) {
    peer->OnMessageDequeued();
  }
  return body;
}

// The marks are at three quarters and at half of what the port could hold, which is less than its
// limit when others have taken the budget.
bool Ports::UpdateCongestion(Port& port) {
  const size_t held = port.held();
  if (held == 0) {
    port.congested = false;
    return false;
  }
  const size_t room = env_.memory.budget().Room(*port.account) + port.batch_cost;
  if (port.congested) port.congested_time = env_.now;
  port.congested = held > (port.congested ? room : 3 * room);
  return port.congested;
}

bool Ports::HasRefusedFlows() const {
  for (const Port& port : holding_) {  // NOLINT(readability-use-anyofallof): not a std range.
    if (!port.refused_flows.empty()) return true;
  }
  return false;
}

bool Ports::IsHoldingBack(Port& port) {
  return UpdateCongestion(port) || !port.refused_flows.empty();
}

void Ports::Regulate(Port& port, ReceiveFlow& flow) {
  if (flow.hold != Hold::kFree) return;
  if (UpdateCongestion(port)) {
    env_.stats.pauses.Add();
    Restrain(port, flow, Hold::kPaused, port.paused_flows);
  } else if (flow.allowance != 0 && env_.now - port.congested_time > kCalm) {
    flow.receiver.Resume(flow, 0);
  }
}

void Ports::Refuse(Port& port, ReceiveFlow& flow, size_t claim) {
  env_.stats.refusals.Add();
  port.congested_time = env_.now;
  Restrain(port, flow, Hold::kRefused, port.refused_flows);
  flow.claim = static_cast<uint32_t>(claim);
}

void Ports::Restrain(Port& port, ReceiveFlow& flow, ReceiveFlow::Hold hold,
                     List<ReceiveFlow>& list) {
  LetGo(flow);
  flow.hold = hold;
  flow.holder = &port;
  list.PushBack(flow.hold_hook);
  holding_.PushBack(port.holding_hook);
  flow.receiver.Owe(flow, ReceiveFlow::Owed::kStatus);
}

void Ports::LetGo(ReceiveFlow& flow) {
  if (flow.hold == Hold::kGranted) {
    env_.memory.budget().Refund(*flow.holder->account, flow.claim);
  }
  flow.hold = Hold::kFree;
  flow.holder = nullptr;
  flow.hold_hook.Unlink();
}

void Ports::Resume(Port& port) {
  Budget& budget = env_.memory.budget();
  const size_t room = budget.Room(*port.account);
  const ReceiveFlow* oldest = port.refused_flows.front();
  // While the oldest does not fit, freed memory is saved up for it.
  if (UpdateCongestion(port) || (oldest != nullptr && oldest->claim > room)) return;

  // What the flows then have in flight must fit above the high mark, or it would be sent twice.
  const size_t flows = Count(port.paused_flows) + Count(port.refused_flows);
  const auto allowance = static_cast<uint32_t>(
      std::clamp<size_t>(room / 4 / std::max<size_t>(flows, 1), kMinAllowance, UINT32_MAX));
  for (ReceiveFlow& flow : port.refused_flows) {
    if (!budget.TryCharge(*port.account, flow.claim)) return;
    flow.receiver.Resume(flow, allowance);
    Restrain(port, flow, Hold::kGranted, port.granted_flows);
  }
  for (ReceiveFlow& flow : port.paused_flows) flow.receiver.Resume(flow, allowance);
  port.holding_hook.Unlink();
}

void Ports::ReportSlowly() {
  // Ports take turns, a message at a time.
  while (!ready_.empty() && !batch_.full()) {
    Port& port = *ready_.PopFront();
    batch_.Add(Dequeue(port));
    if (!port.queue.empty()) ready_.PushBack(port.ready_hook);
  }
  if (env_.in_shortage()) return;
  for (Port& port : holding_) Resume(port);
}

}  // namespace neap::core
