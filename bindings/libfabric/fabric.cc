#include "bindings/libfabric/fabric.h"

#include <span>

#include "bindings/libfabric/boundary.h"
#include "bindings/libfabric/completion_queue.h"
#include "bindings/libfabric/counter.h"
#include "bindings/libfabric/domain.h"
#include "bindings/libfabric/event_queue.h"

namespace neap::fabric {
namespace {

template <typename Object>
int TryWaitInDomain(Object& object) {
  return object.domain->Enter([&](Lock& lock) {
    if (!object.waiter.can_wait())
      return Refuse(FI_EINVAL, "open it with FI_WAIT_FD to wait on it");
    return object.MaySleep(lock) ? 0 : -FI_EAGAIN;
  });
}

int TryWaitFor(fid* handle) {
  switch (handle->fclass) {
    case FI_CLASS_CQ:
      return TryWaitInDomain(As<CompletionQueue>(handle));
    case FI_CLASS_CNTR:
      return TryWaitInDomain(As<Counter>(handle));
    case FI_CLASS_EQ:
      return As<EventQueue>(handle).MaySleep() ? 0 : -FI_EAGAIN;
    default:
      return -FI_EINVAL;
  }
}

int TryWait(fid_fabric* /*fabric*/, fid** handles, int count) {
  for (int i = 0; i < count; ++i) {
    if (const int error = TryWaitFor(handles[i])) return error;
  }
  return 0;
}

}  // namespace

int Fabric::Open(fi_fabric_attr* /*attributes*/, fid_fabric** fabric, void* context) {
  return Guard([&] {
    *fabric = new Fabric(context);
    return 0;
  });
}

Fabric::Fabric(void* context) : fid_fabric{} {
  static fi_ops basic = BasicCalls(CloseUnused<Fabric>);
  static fi_ops_fabric calls = {
      .size = sizeof calls,
      .domain = Domain::Open,
      .passive_ep = kUnsupported,
      .eq_open = EventQueue::Open,
      .wait_open = kUnsupported,
      .trywait = TryWait,
      .domain2 = kUnsupported,
  };
  fid = {FI_CLASS_FABRIC, context, &basic};
  ops = &calls;
}

}  // namespace neap::fabric
