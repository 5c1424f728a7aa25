#include "examples/store/loop.h"

#include <exception>
#include <utility>

namespace store {
namespace {

void ThrowUnlessOk(neap::Status status) {
  if (!status.ok()) throw neap::Error(status);
}

}  // namespace

void Loop::Poll(neap::Duration timeout, const std::function<void(const neap::Event&)>& on_event) {
  const bool has_work = !ready_.tasks_.empty() || !ended_.empty();
  const neap::Batch batch = node_.Poll(has_work ? neap::Duration::zero() : timeout);
  ThrowUnlessOk(batch.status());
  for (const neap::Event& event : batch) {
    if (event.type() == neap::EventType::kOutcome && event.tag() != 0) {
      Delivery& delivery = deliveries_.at(event.tag());
      delivery.cause = event.cause();
      WakeAll(delivery.waiter);
      continue;
    }
    if (event.type() == neap::EventType::kWritable || event.type() == neap::EventType::kPeerDown) {
      if (auto blocked = blocked_.extract(event.peer())) WakeAll(blocked.mapped());
    }
    on_event(event);
  }
  workers_.Collect();

  for (; !ready_.tasks_.empty(); ready_.tasks_.pop_front()) ready_.tasks_.front().resume();
  for (const uint64_t number : std::exchange(ended_, {})) spawned_.erase(number);
}

void Loop::Spawn(Task task) {
  const uint64_t number = ++last_task_;
  spawned_.emplace(number, Watch(std::move(task), number));
}

Task Loop::Watch(Task task, uint64_t number) {
  try {
    co_await task;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is nobody to tell.
  }
  ended_.push_back(number);
}

void Loop::Abort() {
  workers_.Join();
  spawned_.clear();
}

void Loop::WakeOne(Waiters& waiters) {
  if (waiters.tasks_.empty()) return;
  ready_.tasks_.splice(ready_.tasks_.end(), waiters.tasks_, waiters.tasks_.begin());
}

void Loop::WakeAll(Waiters& waiters) { ready_.tasks_.splice(ready_.tasks_.end(), waiters.tasks_); }

Task Loop::OnDisk(std::function<void()> work) {
  Waiters waiter;
  std::exception_ptr error;
  workers_.Start(std::move(work), [&](std::exception_ptr thrown) {
    error = std::move(thrown);
    WakeAll(waiter);
  });
  co_await waiter;
  if (error) std::rethrow_exception(error);
}

Task Loop::Queue(neap::Peer peer, std::function<neap::Status()> call) {
  neap::Status status = call();
  for (; status.would_block(); status = call()) co_await blocked_[peer];
  ThrowUnlessOk(status);
}

Task Loop::Deliver(neap::Peer peer, std::function<neap::Status(uint64_t)> call) {
  const uint64_t tag = ++last_tag_;
  co_await Queue(peer, [&] { return call(tag); });
  co_await deliveries_[tag].waiter;
  ThrowUnlessOk(deliveries_.extract(tag).mapped().cause);
}

}  // namespace store
