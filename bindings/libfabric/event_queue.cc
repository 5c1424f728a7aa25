#include "bindings/libfabric/event_queue.h"

#include "bindings/libfabric/completion_queue.h"

namespace neap::fabric {

int EventQueue::Open(fid_fabric* fabric, fi_eq_attr* attributes, fid_eq** queue, void* context) {
  return Guard([&] {
    const fi_wait_obj wait = attributes != nullptr ? attributes->wait_obj : FI_WAIT_NONE;
    if (const int error = Waiter::Check(wait)) return error;
    *queue = new EventQueue(As<Fabric>(fabric), wait, context);
    return 0;
  });
}

EventQueue::EventQueue(Fabric& fabric, fi_wait_obj wait, void* context)
    : fid_eq{}, fabric_(fabric), waiter_(wait) {
  static fi_ops basic = BasicCalls(CloseUnused<EventQueue>, kUnsupported, Control);
  static fi_ops_eq calls = {
      .size = sizeof calls,
      .read = [](fid_eq* queue, uint32_t* type, void* bytes, size_t size,
                 uint64_t flags) { return Read(queue, type, bytes, size, 0, flags); },
      .readerr = [](fid_eq*, fi_eq_err_entry*, uint64_t) -> ssize_t { return -FI_EAGAIN; },
      .write = Write,
      .sread = Read,
      .strerror = [](fid_eq*, int cause, const void*, char* text,
                     size_t size) { return DescribeCause(cause, text, size); },
  };
  fid = {FI_CLASS_EQ, context, &basic};
  ops = &calls;
}

bool EventQueue::MaySleep() {
  const Lock lock(mutex_);
  if (entries_.empty()) waiter_.Lower();
  return entries_.empty();
}

ssize_t EventQueue::Read(fid_eq* handle, uint32_t* type, void* bytes, size_t size, int timeout_ms,
                         uint64_t flags) {
  auto& queue = As<EventQueue>(handle);
  return Guard([&]() -> ssize_t {
    Lock lock(queue.mutex_);
    if (timeout_ms != 0 && !queue.waiter_.can_wait())
      return Refuse(FI_EINVAL, "open the queue with a wait object");
    if (!queue.waiter_.Await(lock, timeout_ms, [&] { return !queue.entries_.empty(); }))
      return -FI_EAGAIN;
    const Entry& next = queue.entries_.front();
    if (size < next.bytes.size()) return -FI_ETOOSMALL;
    if (type != nullptr) *type = next.type;
    const size_t copied = next.bytes.copy(static_cast<char*>(bytes), size);
    if ((flags & FI_PEEK) == 0) queue.entries_.pop_front();
    if (queue.entries_.empty()) queue.waiter_.Lower();
    return static_cast<ssize_t>(copied);
  });
}

ssize_t EventQueue::Write(fid_eq* handle, uint32_t type, const void* bytes, size_t size,
                          uint64_t /*flags*/) {
  auto& queue = As<EventQueue>(handle);
  return Guard([&] {
    const Lock lock(queue.mutex_);
    queue.entries_.push_back({type, std::string(static_cast<const char*>(bytes), size)});
    queue.waiter_.Raise();
    return static_cast<ssize_t>(size);
  });
}

int EventQueue::Control(struct fid* handle, int command, void* argument) {
  auto& queue = As<EventQueue>(handle);
  return Guard([&] {
    const Lock lock(queue.mutex_);
    const int result = queue.waiter_.Control(command, argument);
    if (!queue.entries_.empty()) queue.waiter_.Raise();
    return result;
  });
}

}  // namespace neap::fabric
