// One pass of the loop: flush, free, receive, run timers, report.
#include "core/connection.h"
#include "core/engine.h"

namespace neap::core {
namespace {

// How soon after any activity the pools are looked at and the gauges refreshed.
constexpr Duration kMaintenanceDelay = 50 * kMillisecond;
// How long timers may be put off for the sake of latency.
constexpr Duration kMaxHurry = 50 * kMicrosecond;
// A link that keeps up would take a whole large message, while nothing is read or reported.
constexpr size_t kFlushLimit = 256 * kKiB;

}  // namespace

void Engine::BeginPass() {
  // First, so that a reply waits neither for the housekeeping nor for the clock.
  Flush(kFlushLimit);
  UpdateTime();
  EndBatch();
  if (context_.now >= maintain_time_) Maintain();
  Report();
  Flush(kFlushLimit);
  for (Transport* transport : context_.transports) transport->Progress();
}

void Engine::EndPass(bool hurry) {
  if (hurry && !context_.batch.empty() && context_.now < hurry_until_) return;
  hurry_until_ = context_.now + kMaxHurry;
  RunTimers();
  Report();
  // With events the flush is left to the next pass, so that acks can ride on the replies.
  if (context_.batch.empty()) Flush(kFlushLimit);
  if (context_.active || context_.memory.has_work() || !context_.batch.empty()) {
    context_.active = false;
    context_.memory.ClearWork();
    maintain_time_ = std::min(maintain_time_, context_.now + kMaintenanceDelay);
  }
}

void Engine::Flush(size_t limit) {
  for (size_t written = 0; written < limit && !context_.to_flush.empty();) {
    written += context_.to_flush.PopFront()->Flush();
  }
}

void Engine::EndBatch() {
  context_.active |= !context_.batch.empty();
  context_.batch.Clear(context_.memory);
  context_.ports.ReleaseBatch();
  context_.memory.CollectReleased();
  for (const neap_peer peer : context_.finished) context_.peers.Remove(peer);
  context_.finished.clear();
  while (Channel* channel = context_.closed_channels.PopFront()) delete channel;
  for (Transport* transport : context_.transports) transport->Recycle();
}

void Engine::Maintain() {
  context_.active = false;
  maintain_time_ = kNever;
  for (Transport* transport : context_.transports) {
    maintain_time_ = std::min(maintain_time_, transport->Maintain(context_.now));
  }
  maintain_time_ = std::min(maintain_time_, context_.memory.Maintain(context_.now));
}

void Engine::RunTimers() {
  const Time now = context_.now;
  if (now >= context_.lazy_acks_due) {
    context_.lazy_acks_due = kNever;
    for (Connection& connection : context_.lazy_acks) connection.OnLazyAckDue();
  }
  while (!context_.timers.empty() && context_.timers.begin()->first <= now) {
    context_.peers.Find(context_.timers.begin()->second)->OnTimer();
  }
  for (Channel& channel : context_.strangers) {
    if (now < channel.handshake_deadline()) break;
    if (!channel.refused()) context_.stats.handshakes_timed_out.Add();
    channel.Drop({});
  }
}

void Engine::Report() {
  context_.ports.Report();
  while (Connection* connection = context_.to_report.PopFront()) {
    if (connection->Report()) continue;
    connection->RequestReport();
    return;
  }
  for (Sender& sender : context_.budget_waiters) {
    if (!sender.ReportWritable()) return;
  }
  if (context_.closing && !closed_ && context_.peers.size() == context_.finished.size() &&
      !context_.batch.full()) [[unlikely]] {
    closed_ = true;
    StopListening();
    for (Channel& channel : context_.strangers) channel.Drop({});
    context_.batch.Add({.type = NEAP_EVENT_CLOSED});
  }
}

bool Engine::Arm() {
  const bool waiting = context_.ports.has_held_flows() || !context_.budget_waiters.empty();
  if (!context_.to_flush.empty() || !context_.to_report.empty() || context_.ports.has_ready() ||
      !context_.closed_channels.empty() || !context_.finished.empty() ||
      (context_.closing && !closed_ && context_.peers.size() == 0) ||
      // The end of the batch may free what they wait for.
      (waiting && !context_.batch.empty())) {
    return false;
  }
  bool armed = context_.memory.ArmRelease();
  for (Transport* transport : context_.transports) armed = armed && transport->Arm();
  return armed;
}

Time Engine::NextTimer() const {
  Time next = maintain_time_;
  if (context_.active || context_.memory.has_work())
    next = std::min(next, context_.now + kMaintenanceDelay);
  if (!context_.lazy_acks.empty()) next = std::min(next, context_.lazy_acks_due);
  if (!context_.timers.empty()) next = std::min(next, context_.timers.begin()->first);
  if (const Channel* oldest = context_.strangers.front()) {
    next = std::min(next, oldest->handshake_deadline());
  }
  if (context_.shortage_until > context_.now) next = std::min(next, context_.shortage_until);
  return next;
}

}  // namespace neap::core
