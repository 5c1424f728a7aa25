#include "core/engine/pass.h"

#include <algorithm>

namespace neap::core {
namespace {

// How soon after any activity the pools are looked at and the gauges refreshed.
constexpr Duration kMaintenanceDelay = 50 * kMillisecond;
// Probes leave little behind, so they are cleaned up after only by a pass that runs anyway.
constexpr Duration kUpkeepInterval = kSecond;
// How long all that a brief pass leaves out may be put off, for the sake of latency.
constexpr Duration kFullPassInterval = 50 * kMicrosecond;
// Without a limit, a link that keeps up would take a whole large message while nothing else is
// done.
constexpr size_t kFlushLimit = 256 * kKiB;
// What a pass may write in all. A write counts as at least this much, for its system call.
constexpr int64_t kWriteCost = 16 * kKiB;
constexpr int64_t kWritesPerPass = 192;
// An application that has been away gets one more write for each such time, up to a batch's worth.
// So replies keep up with requests, and Neap takes only a fraction of the application's time.
constexpr Duration kTimePerWrite = 80 * kMicrosecond;
// A timer that ends a connection closes a socket, and costs as much as many others.
constexpr int kTimersPerPass = 2048;
constexpr int kEndingCost = 48;
constexpr size_t kTeardownsPerPass = 48;
// The part of a batch that is left for a layer's own events.
constexpr size_t kEventsOfLayer = 64;
// The most by which a batch advances the attentive clock.
constexpr Duration kMaxBatchTime = 20 * kMillisecond;

}  // namespace

// A transport that runs out of heap costs neither the batch nor another transport's turn. It then
// gets another pass soon, and the result is false.
template <typename Visit>
[[gnu::always_inline]] inline bool Pass::ForEachTransport(Visit&& visit) {
  bool whole = true;
  for (Transport* transport : parts_.transports.all()) {
    if (TryHeap([&] { visit(*transport); })) continue;
    whole = false;
    MaintainSoon();
  }
  return whole;
}

Time Pass::UpdateTime() {
  parts_.env.now = clock_.Now();
  return now();
}

void Pass::Begin(bool spinning) {
  if (layer_ != nullptr) layer_->BeginPass();
  // This comes first, so that a reply waits neither for the housekeeping nor for the clock.
  FlushSome();
  const Time before = now();
  const Duration gap = UpdateTime() - before;
  parts_.intake.BeginPass(now(), gap);
  if (catching_up()) [[unlikely]]
    AllowFor(gap);
  EndBatch();
  if (now() >= maintain_time_ || (catching_up() && now() >= upkeep_time_)) Maintain();
  // Otherwise a backlog could fill the batch before any link is read.
  if (has_reports(/*late_too=*/true)) Report(/*queues=*/!catching_up());
  FlushSome();
  int busy = 0;
  ForEachTransport([&](Transport& transport) {
    if (transport.Progress() == Polled::kNoBusyLinks) return;
    busy_ = &transport;
    ++busy;
  });
  // Only a full pass ends the catching up.
  if (!spinning || busy != 1 || catching_up() || parts_.env.closing) StopSpinning();
  brief_until_ = now() + kFullPassInterval;
  Stir();
}

[[gnu::hot]] bool Pass::BeginBriefly() {
  if (parts_.env.closing || parts_.peers.has_down()) return false;
  if (layer_ != nullptr) [[unlikely]]
    layer_->BeginPass();
  FlushSome();
  if (!ReadClockBriefly()) return false;
  FreeBatch();
  if (!TryHeap([&] { busy_->Recycle(); })) MaintainSoon();
  stirred_ = has_reports(/*late_too=*/false);
  if (stirred_) Report(/*queues=*/true);
  if (parts_.scheduler.has_flushes()) [[unlikely]] {
    FlushInTurns();
    Stir();
  }
  if (stirred_) FlushPromptly();
  written_ = 0;
  return true;
}

[[gnu::hot]] void Pass::EndBriefly(Polled polled) {
  Stir();
  if (polled == Polled::kNoBusyLinks || parts_.channels.teardown.has_closed()) [[unlikely]]
    StopSpinning();
  if (layer_ != nullptr) [[unlikely]]
    return EndWithLayer();
  // With events the rest is left to the next pass, so that acks can ride on the replies.
  if (parts_.batch.empty()) {
    if (has_reports(/*late_too=*/false)) Report(/*queues=*/true);
    if (parts_.batch.empty()) FlushSome();
  }
  if (parts_.scheduler.has_prompt_flushes()) [[unlikely]]
    FlushPromptly();
  written_ = 0;
}

// A layer gets the outcomes together with the messages, since it may need both to end a call.
[[gnu::noinline]] void Pass::EndWithLayer() {
  if (has_reports(/*late_too=*/false)) Report(/*queues=*/true);
  stirred_ |= layer_->EndPass(/*full=*/false) || !parts_.batch.empty();
  if (parts_.batch.empty()) FlushSome();
  FlushPromptly();
  written_ = 0;
}

// For the time that the application has been away.
void Pass::AllowFor(Duration gap) {
  written_ -= std::min<int64_t>(gap / kTimePerWrite, Batch::kCapacity) * kWriteCost;
  Env& env = parts_.env;
  // After an empty batch it has only been waiting for input.
  const Duration working = parts_.batch.empty() ? Duration() : gap;
  parts_.channels.tls_turns.AllowFor(gap);
  env.batch_time = std::min(working, kMaxBatchTime);
  const Duration absence = working - env.batch_time;
  env.usual_absence = std::min(absence, std::exchange(last_absence_, absence));
  env.absence += absence;
}

void Pass::End() {
  if (catching_up()) [[unlikely]] {
    ForEachTransport([](Transport& transport) { transport.CatchUp(); });
  }
  if (TlsTurns& turns = parts_.channels.tls_turns; turns.has_any()) [[unlikely]] {
    turns.Run();
    UpdateTime();  // Or those steps would count as the application's absence, and earn more.
  }
  Teardown& teardown = parts_.channels.teardown;
  if (teardown.has_closed()) teardown.TellOwners();
  RunTimers();
  if (has_reports(/*late_too=*/true)) Report(/*queues=*/true);
  if (layer_ != nullptr) layer_->EndPass(/*full=*/true);
  // With events the flush is left to the next pass, so that acks can ride on the replies.
  if (parts_.batch.empty()) FlushSome();
  if (needs_maintenance() || !parts_.batch.empty()) {
    maintain_time_ = std::min(maintain_time_, now() + kMaintenanceDelay);
    parts_.channels.link_activity = false;
    memory_.ClearWork();
  }
  FlushPromptly();
  written_ = 0;
}

void Pass::FlushPromptly() {
  while (parts_.scheduler.has_prompt_flushes())
    Connection::Of(*parts_.scheduler.PopToFlushPromptly()).Flush();
}

void Pass::Flush() {
  if (TryFlushLone()) return;
  while (PeerState* peer = parts_.scheduler.PopToFlush()) Connection::Of(*peer).Flush();
}

bool Pass::TryFlushLone() {
  PeerState* peer = parts_.scheduler.only_to_flush();
  return peer != nullptr && Connection::Of(*peer).TryFlushLone();
}

void Pass::FlushSome() {
  if (!TryFlushLone() && parts_.scheduler.has_flushes()) FlushInTurns();
}

void Pass::FlushInTurns() {
  const PeerState* first_continued = nullptr;
  bool all_had_a_turn = false;
  for (size_t continued = 0;
       parts_.scheduler.has_flushes() && written_ < kWritesPerPass * kWriteCost;) {
    if (continued != 0) [[unlikely]] {
      all_had_a_turn |= parts_.scheduler.next_to_flush() == first_continued;
      if (all_had_a_turn && continued >= kFlushLimit) return;
    }
    PeerState& peer = *parts_.scheduler.PopToFlush();
    const Channel::Flushed flushed = Connection::Of(peer).Flush();
    if (flushed.continued) {
      continued += flushed.bytes;
      if (first_continued == nullptr) first_continued = &peer;
    }
    // One that writes nothing is cheap, but not free.
    written_ += flushed.bytes == 0 ? kWriteCost / 16
                                   : std::max(static_cast<int64_t>(flushed.bytes), kWriteCost);
  }
}

void Pass::FreeBatch() {
  // Events may point into the transports' buffers, which those may now want to give back.
  if (!parts_.batch.empty()) parts_.channels.link_activity = true;
  parts_.batch.Clear(memory_);
  parts_.ports.ReleaseBatch();
  memory_.CollectReleased();
  if (parts_.send_budget.has_woken()) parts_.send_budget.Expire();
}

void Pass::EndBatch() {
  FreeBatch();
  if (parts_.peers.has_down()) parts_.peers.RemoveDown(kTeardownsPerPass);
  Teardown& teardown = parts_.channels.teardown;
  if (teardown.has_released()) teardown.DestroyReleased(kTeardownsPerPass);
  ForEachTransport([](Transport& transport) { transport.Recycle(); });
}

void Pass::Maintain() {
  parts_.channels.link_activity = false;
  upkeep_time_ = now() + kUpkeepInterval;
  parts_.ports.PublishGauges();
  maintain_time_ = now() + kMaintenanceDelay;
  TryHeap([&] { maintain_time_ = stalls_.Review(); });
  ForEachTransport([&](Transport& transport) {
    maintain_time_ = std::min(maintain_time_, transport.Maintain(now()));
  });
  maintain_time_ = std::min(maintain_time_, memory_.Maintain(now()));
}

void Pass::RunTimers() {
  while (PeerState* peer = parts_.scheduler.PopLazyAckDue()) peer->OnLazyAcksDue();
  for (int cost = 0; cost < kTimersPerPass;) {
    PeerState* peer = parts_.scheduler.FirstTimerDue();
    if (peer == nullptr) break;
    const bool linked = peer->linked();
    Connection::Of(*peer).OnTimer();
    // A connection that has no link may just have dialled one.
    cost += linked && peer->linked() ? 1 : kEndingCost;
  }
  if (now() >= parts_.admission.NextDeadline()) parts_.admission.Expire();
  if (now() >= parts_.ports.grants().NextTimer()) parts_.ports.grants().RunTimers();
}

bool Pass::has_reports(bool late_too) const {
  const Scheduler& scheduler = parts_.scheduler;
  return (late_too ? scheduler.has_reports() : scheduler.has_due_reports()) ||
         parts_.ports.has_ready() || parts_.ports.grants().has_work() ||
         parts_.send_budget.has_waiters() || (late_too && parts_.env.closing);
}

// Outcomes and writable events have half of the batch before the queues, so neither starves the
// other.
void Pass::Report(bool queues) {
  Batch& batch = parts_.batch;
  const size_t capacity = Batch::kCapacity - (layer_ != nullptr ? kEventsOfLayer : 0);
  batch.Limit(std::min(batch.size() + Batch::kCapacity / 2, capacity));
  ReportConnections();
  batch.Limit(capacity);
  if (queues && parts_.ports.has_ready()) {
    parts_.ports.Report();
    ReportConnections();
  }
  if (parts_.ports.grants().has_work()) parts_.ports.grants().Serve();
  if (close_is_due() && !batch.full()) [[unlikely]] {
    closed_ = true;
    parts_.transports.StopListening();
    parts_.admission.DropAll();
    batch.Add({.type = NEAP_EVENT_CLOSED});
  }
}

void Pass::ReportConnections() {
  for (size_t count = 0; count < Batch::kCapacity && parts_.scheduler.has_reports(); ++count) {
    Connection& connection = Connection::Of(*parts_.scheduler.PopToReport());
    const Connection::Reported reported = connection.Report();
    if (reported == Connection::Reported::kDown) parts_.peers.MarkDown(connection.handle());
    if (reported == Connection::Reported::kBatchFull) {
      connection.RequestReport();
      break;
    }
  }
  if (parts_.send_budget.has_waiters()) parts_.send_budget.Report();
}

bool Pass::Arm() {
  const Teardown& teardown = parts_.channels.teardown;
  const bool has_work = parts_.scheduler.has_flushes() || parts_.scheduler.has_prompt_flushes() ||
                        parts_.scheduler.has_reports() || parts_.ports.has_ready() ||
                        parts_.ports.grants().has_work() || parts_.send_budget.has_work() ||
                        teardown.has_closed() || teardown.has_released() ||
                        parts_.peers.has_down() || close_is_due();
  // The end of the batch may free the memory that flows or senders wait for.
  const bool waiting =
      parts_.ports.grants().has_waiting_flows() || parts_.send_budget.has_waiters();
  if (has_work || (waiting && !parts_.batch.empty())) return false;
  bool armed = (layer_ == nullptr || layer_->Arm()) && memory_.ArmRelease();
  return ForEachTransport([&](Transport& transport) { armed = armed && transport.Arm(); }) && armed;
}

Time Pass::NextTimer() const {
  Time next =
      std::min({maintain_time_, parts_.scheduler.NextTimer(), parts_.admission.NextDeadline(),
                parts_.ports.grants().NextTimer(), parts_.send_budget.NextExpiry()});
  if (layer_ != nullptr) next = std::min(next, layer_->NextTimer());
  if (const TlsTurns& turns = parts_.channels.tls_turns; turns.has_any())
    next = std::min(next, turns.NextTurn());
  if (needs_maintenance()) next = std::min(next, now() + kMaintenanceDelay);
  if (parts_.env.in_shortage()) next = std::min(next, parts_.env.shortage_until);
  return next;
}

}  // namespace neap::core
