#include "bindings/libfabric/counter.h"

#include <algorithm>
#include <utility>

namespace neap::fabric {

int Counter::Open(fid_domain* domain, fi_cntr_attr* attributes, fid_cntr** counter, void* context) {
  return Guard([&] {
    const fi_cntr_attr given = attributes != nullptr ? *attributes : fi_cntr_attr{};
    if (given.events != FI_CNTR_EVENTS_COMP || given.flags != 0)
      return Refuse(FI_EINVAL, "a counter takes FI_CNTR_EVENTS_COMP, and no flags");
    if (const int error = Waiter::Check(given.wait_obj)) return error;
    *counter = new Counter(As<Domain>(domain), given.wait_obj, context);
    return 0;
  });
}

Counter::Counter(Domain& owner, fi_wait_obj wait, void* context)
    : fid_cntr{}, domain(owner), waiter(wait) {
  static fi_ops basic = BasicCalls(CloseUnused<Counter>, kUnsupported, Control);
  static fi_ops_cntr calls = {
      .size = sizeof calls,
      .read = Read<&Counter::value_>,
      .readerr = Read<&Counter::errors_>,
      .add = Change<&Counter::value_, true>,
      .set = Change<&Counter::value_, false>,
      .wait = Await,
      .adderr = Change<&Counter::errors_, true>,
      .seterr = Change<&Counter::errors_, false>,
  };
  fid = {FI_CLASS_CNTR, context, &basic};
  ops = &calls;
}

Counter::~Counter() {
  domain->Enter([&](Lock&) {
    domain->Forget(waiter);
    return 0;
  });
}

bool Counter::MaySleep(Lock& lock) {
  waiter.Progress(lock);
  waiter.Lower();
  return !std::exchange(unseen_, false);
}

template <Counter::Field kField>
uint64_t Counter::Read(fid_cntr* handle) {
  auto& counter = As<Counter>(handle);
  uint64_t value = 0;
  counter.domain->Enter([&](Lock& lock) {
    counter.waiter.Progress(lock);
    value = counter.*kField;
    if (kField == &Counter::errors_) {
      counter.errors_seen_ = value;
    } else {
      counter.unseen_ = false;
    }
    return 0;
  });
  return value;
}

template <Counter::Field kField, bool kAdd>
int Counter::Change(fid_cntr* handle, uint64_t value) {
  auto& counter = As<Counter>(handle);
  return counter.domain->Enter([&](Lock&) {
    counter.*kField = kAdd ? counter.*kField + value : value;
    counter.errors_seen_ = std::min(counter.errors_seen_, counter.errors_);
    counter.Changed();
    return 0;
  });
}

// An error from before the call ends it too, unless that is known, since the keeper may have
// counted the very one that the caller would wait for in vain.
int Counter::Await(fid_cntr* handle, uint64_t threshold, int timeout_ms) {
  auto& counter = As<Counter>(handle);
  return counter.domain->Enter([&](Lock& lock) {
    if (!counter.waiter.can_wait()) return Refuse(FI_EINVAL, "open the counter with a wait object");
    const uint64_t known = counter.errors_seen_;
    const auto ready = [&] { return counter.value_ >= threshold || counter.errors_ != known; };
    if (!counter.waiter.Await(lock, timeout_ms, ready)) return -FI_ETIMEDOUT;
    if (counter.value_ >= threshold) return 0;
    counter.errors_seen_ = counter.errors_;
    return -FI_EAVAIL;
  });
}

int Counter::Control(struct fid* handle, int command, void* argument) {
  auto& counter = As<Counter>(handle);
  return counter.domain->Enter([&](Lock&) { return counter.waiter.Control(command, argument); });
}

}  // namespace neap::fabric
