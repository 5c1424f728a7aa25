#include "core/engine/pass.h"

#include <algorithm>

namespace neap::core {
namespace {

// How soon after any activity the pools are looked at and the gauges refreshed.
constexpr Duration kMaintenanceDelay = 50 * kMillisecond;
// How long timers may be put off for the sake of latency.
constexpr Duration kMaxTimerDelay = 50 * kMicrosecond;
// Without a limit, a link that keeps up would take a whole large message while nothing else is
// done.
constexpr size_t kFlushLimit = 256 * kKiB;

}  // namespace

Time Pass::UpdateTime() {
  parts_.env.now = parts_.env.memory.clock().Now();
  return now();
}

void Pass::Begin() {
  // This comes first, so that a reply waits neither for the housekeeping nor for the clock.
  Flush(kFlushLimit);
  UpdateTime();
  EndBatch();
  if (now() >= maintain_time_) Maintain();
  Report();
  Flush(kFlushLimit);
  for (Transport* transport : parts_.transports.all()) transport->Progress();
}

void Pass::End(bool spinning) {
  Teardown& teardown = parts_.channels.teardown;
  if (teardown.has_closed()) teardown.TellOwners();
  if (!parts_.scheduler.prompt_acks().empty()) SendPromptAcks();
  if (spinning && !parts_.batch.empty() && now() < timers_put_off_until_) return;
  timers_put_off_until_ = now() + kMaxTimerDelay;
  RunTimers();
  Report();
  // With events the flush is left to the next pass, so that acks can ride on the replies.
  if (parts_.batch.empty()) Flush(kFlushLimit);
  if (needs_maintenance() || !parts_.batch.empty()) {
    maintain_time_ = std::min(maintain_time_, now() + kMaintenanceDelay);
    parts_.channels.link_activity = false;
    parts_.env.memory.ClearWork();
  }
}

void Pass::Flush(size_t limit) {
  for (size_t written = 0; written < limit && parts_.scheduler.has_flushes();) {
    written += Connection::Of(*parts_.scheduler.PopToFlush()).Flush();
  }
}

void Pass::SendPromptAcks() {
  std::vector<neap_peer>& peers = parts_.scheduler.prompt_acks();
  for (const neap_peer peer : peers) {
    Connection* connection = parts_.peers.Find(peer);
    if (connection != nullptr && !connection->traffic().receiver().owes_nothing())
      connection->Flush();
  }
  peers.clear();
}

void Pass::EndBatch() {
  Memory& memory = parts_.env.memory;
  // Events may point into the transports' buffers, which those may now want to give back.
  if (!parts_.batch.empty()) parts_.channels.link_activity = true;
  parts_.batch.Clear(memory);
  parts_.ports.ReleaseBatch();
  memory.CollectReleased();
  if (parts_.peers.has_down()) parts_.peers.RemoveDown();
  Teardown& teardown = parts_.channels.teardown;
  if (teardown.has_released()) teardown.DestroyReleased();
  for (Transport* transport : parts_.transports.all()) transport->Recycle();
}

void Pass::Maintain() {
  parts_.channels.link_activity = false;
  maintain_time_ = kNever;
  for (Transport* transport : parts_.transports.all()) {
    maintain_time_ = std::min(maintain_time_, transport->Maintain(now()));
  }
  maintain_time_ = std::min(maintain_time_, parts_.env.memory.Maintain(now()));
}

void Pass::RunTimers() {
  while (PeerState* peer = parts_.scheduler.PopLazyAckDue()) peer->OnLazyAcksDue();
  while (const std::optional<neap_peer> peer = parts_.scheduler.FirstTimerDue()) {
    parts_.peers.Find(*peer)->OnTimer();
  }
  if (now() >= parts_.admission.NextDeadline()) parts_.admission.Expire();
}

void Pass::Report() {
  const bool has_work = parts_.scheduler.has_reports() || parts_.ports.has_ready() ||
                        parts_.ports.has_held_flows() || !parts_.budget_waiters.empty() ||
                        parts_.env.closing;
  if (has_work) ReportSlowly();
}

void Pass::ReportSlowly() {
  parts_.ports.Report();
  while (parts_.scheduler.has_reports()) {
    Connection& connection = Connection::Of(*parts_.scheduler.PopToReport());
    const Connection::Reported reported = connection.Report();
    if (reported == Connection::Reported::kBatchFull) return connection.RequestReport();
    if (reported == Connection::Reported::kDown) parts_.peers.MarkDown(connection.handle());
  }
  for (Sender& sender : parts_.budget_waiters) {
    if (!sender.ReportWritable()) return;
  }
  if (close_is_due() && !parts_.batch.full()) [[unlikely]] {
    closed_ = true;
    parts_.transports.StopListening();
    parts_.admission.DropAll();
    parts_.batch.Add({.type = NEAP_EVENT_CLOSED});
  }
}

bool Pass::Arm() {
  const Teardown& teardown = parts_.channels.teardown;
  const bool has_work = parts_.scheduler.has_flushes() || parts_.scheduler.has_reports() ||
                        parts_.ports.has_ready() || teardown.has_closed() ||
                        teardown.has_released() || parts_.peers.has_down() || close_is_due();
  // The end of the batch may free the memory that flows or senders wait for.
  const bool waiting = parts_.ports.has_held_flows() || !parts_.budget_waiters.empty();
  if (has_work || (waiting && !parts_.batch.empty())) return false;
  bool armed = parts_.env.memory.ArmRelease();
  for (Transport* transport : parts_.transports.all()) armed = armed && transport->Arm();
  return armed;
}

Time Pass::NextTimer() const {
  Time next =
      std::min({maintain_time_, parts_.scheduler.NextTimer(), parts_.admission.NextDeadline()});
  if (needs_maintenance()) next = std::min(next, now() + kMaintenanceDelay);
  if (parts_.env.in_shortage()) next = std::min(next, parts_.env.shortage_until);
  return next;
}

}  // namespace neap::core
