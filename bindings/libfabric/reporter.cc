#include "bindings/libfabric/reporter.h"

namespace neap::fabric {
namespace {

constexpr uint64_t kTransmitting = FI_SEND | FI_READ | FI_WRITE;
constexpr uint64_t kReceiving = FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE;

}  // namespace

Failure FailureFrom(neap_status cause) {
  switch (cause) {
    case NEAP_UNREACHABLE:
      return {FI_EHOSTUNREACH, cause};
    case NEAP_TIMED_OUT:
      return {FI_ETIMEDOUT, cause};
    case NEAP_PEER_CLOSED:
    case NEAP_PEER_RESTARTED:
      return {FI_ECONNRESET, cause};
    case NEAP_INCOMPATIBLE:
    case NEAP_NOT_ALLOWED:
      return {FI_ECONNREFUSED, cause};
    case NEAP_NO_MEMORY:
      return {FI_ENOMEM, cause};
    case NEAP_CANCELLED:
      return {FI_ECANCELED, cause};
    default:
      return {FI_EIO, cause};
  }
}

int Reporter::Bind(CompletionQueue& queue, uint64_t flags) {
  const bool transmits = (flags & FI_TRANSMIT) != 0;
  const bool receives = (flags & FI_RECV) != 0;
  if ((flags & ~(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION)) != 0 || !(transmits || receives))
    return Refuse(FI_EBADFLAGS, "bind a completion queue for FI_TRANSMIT, FI_RECV or both");
  if ((transmits && transmit_) || (receives && receive_))
    return Refuse(FI_EINVAL, "the endpoint has a completion queue for that already");
  if (transmits) transmit_.Reset(&queue);
  if (receives) receive_.Reset(&queue);
  if ((flags & FI_SELECTIVE_COMPLETION) != 0) selective_ |= flags & (FI_TRANSMIT | FI_RECV);
  return 0;
}

int Reporter::Bind(Counter& counter, uint64_t flags) {
  if ((flags & ~(kTransmitting | kReceiving)) != 0 || flags == 0)
    return Refuse(FI_EBADFLAGS, "bind a counter for kinds of operation, such as FI_SEND");
  if ((flags & counted_) != 0)
    return Refuse(FI_EINVAL, "the endpoint has a counter for that already");
  counted_ |= flags;
  for (size_t i = 0; i < kCounted.size(); ++i) {
    if ((flags & kCounted[i]) != 0) counters_[i].Reset(&counter);
  }
  return 0;
}

int Reporter::Bind(AddressVector& vector, bool names_sources) {
  if (vector_) return Refuse(FI_EINVAL, "the endpoint has an address vector already");
  vector_.Reset(&vector);
  names_sources_ = names_sources;
  return 0;
}

template <typename Visit>
void Reporter::ForEachWaiter(Visit&& visit) {
  if (transmit_) visit(transmit_->waiter);
  if (receive_) visit(receive_->waiter);
  for (const Use<Counter>& counter : counters_) {
    if (counter) visit(counter->waiter);
  }
}

void Reporter::Attach(Source& source) {
  ForEachWaiter([&](Waiter& waiter) { waiter.Add(source); });
}

void Reporter::Unbind(Source& source) {
  ForEachWaiter([&](Waiter& waiter) { waiter.Remove(source); });
  transmit_.Reset();
  receive_.Reset();
  for (Use<Counter>& counter : counters_) counter.Reset();
  vector_.Reset();
  counted_ = 0;
}

bool Reporter::is_bound_for(uint64_t direction) const {
  return direction == FI_TRANSMIT ? transmit_ || (counted_ & kTransmitting) != 0
                                  : receive_ || (counted_ & kReceiving) != 0;
}

void Reporter::Queue(Completion completion, const Address* from) {
  CompletionQueue* queue =
      ((completion.entry.flags & kTransmitting) != 0 ? transmit_ : receive_).get();
  if (queue == nullptr) return;
  if (from != nullptr && names_sources_) completion.source = vector_->IndexOf(*from);
  queue->Push(completion);
}

void Reporter::Count(uint64_t flags, bool failed) {
  if ((flags & counted_) == 0) return;
  for (size_t i = 0; i < kCounted.size(); ++i) {
    if ((flags & counted_ & kCounted[i]) != 0) counters_[i]->Count(failed);
  }
}

}  // namespace neap::fabric
