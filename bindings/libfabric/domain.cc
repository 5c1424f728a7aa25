#include "bindings/libfabric/domain.h"

#include <algorithm>

#include "bindings/libfabric/address_vector.h"
#include "bindings/libfabric/completion_queue.h"
#include "bindings/libfabric/counter.h"
#include "bindings/libfabric/endpoint.h"
#include "bindings/libfabric/info.h"
#include "bindings/libfabric/messenger.h"
#include "bindings/libfabric/region.h"

namespace neap::fabric {

int Domain::Open(fid_fabric* fabric, fi_info* info, fid_domain** domain, void* context) {
  return Guard([&] {
    if (const int error = CheckInfo(info)) return error;
    *domain = new Domain(As<Fabric>(fabric), *info, context);
    return 0;
  });
}

Domain::Domain(Fabric& fabric, const fi_info& info, void* context)
    : fid_domain{},
      fabric_(fabric),
      family_(FamilyOf(info.addr_format)),
      preferred_vector_(info.domain_attr->av_type),
      basic_regions_(info.domain_attr->mr_mode == FI_MR_BASIC),
      keeper_(mutex_, /*eager=*/info.domain_attr->data_progress == FI_PROGRESS_AUTO) {
  static fi_ops basic = BasicCalls(CloseUnused<Domain>, BindEventQueue);
  static fi_ops_domain calls = {
      .size = sizeof calls,
      .av_open = AddressVector::Open,
      .cq_open = CompletionQueue::Open,
      .endpoint = Endpoint::Open,
      .scalable_ep = kUnsupported,
      .cntr_open = Counter::Open,
      .poll_open = kUnsupported,
      .stx_ctx = kUnsupported,
      .srx_ctx = kUnsupported,
      .query_atomic = kUnsupported,
      .query_collective = kUnsupported,
      .endpoint2 = kUnsupported,
  };
  fid = {FI_CLASS_DOMAIN, context, &basic};
  ops = &calls;
  mr = Region::Calls();
}

void Domain::Add(Messenger& messenger) {
  messengers_.push_back(&messenger);
  keeper_.Add(messenger);
  for (Waiter* waiter : drivers_) waiter->Add(messenger);
}

void Domain::Remove(Messenger& messenger) {
  keeper_.Remove(messenger);
  std::erase(messengers_, &messenger);
  for (Waiter* waiter : drivers_) waiter->Remove(messenger);
}

void Domain::DriveAllFrom(Waiter& waiter) {
  if (std::ranges::count(drivers_, &waiter) == 0) drivers_.push_back(&waiter);
  for (Messenger* messenger : messengers_) waiter.Add(*messenger);
}

}  // namespace neap::fabric
