#include "bindings/libfabric/completion_queue.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <utility>

namespace neap::fabric {
namespace {

constexpr size_t kLeastSize = 16384;

size_t EntrySize(fi_cq_format format) {
  switch (format) {
    case FI_CQ_FORMAT_UNSPEC:
    case FI_CQ_FORMAT_CONTEXT:
      return sizeof(fi_cq_entry);
    case FI_CQ_FORMAT_MSG:
      return sizeof(fi_cq_msg_entry);
    case FI_CQ_FORMAT_DATA:
      return sizeof(fi_cq_data_entry);
    case FI_CQ_FORMAT_TAGGED:
      return sizeof(fi_cq_tagged_entry);
  }
  return 0;
}

}  // namespace

const char* DescribeCause(int cause, char* text, size_t size) {
  const char* description = cause == NEAP_OK ? "see the error number" : neap_status_text(cause);
  if (text == nullptr || size == 0) return description;
  static_cast<void>(std::snprintf(text, size, "%s", description));
  return text;
}

int CompletionQueue::Open(fid_domain* domain, fi_cq_attr* attributes, fid_cq** queue,
                          void* context) {
  return Guard([&] {
    if (attributes == nullptr || EntrySize(attributes->format) == 0)
      return Refuse(FI_EINVAL, "a completion queue needs attributes with a known format");
    if ((attributes->flags & ~FI_AFFINITY) != 0)
      return Refuse(FI_EINVAL, "a completion queue takes no flag but FI_AFFINITY");
    if (const int error = Waiter::Check(attributes->wait_obj)) return error;
    if (attributes->format == FI_CQ_FORMAT_UNSPEC) attributes->format = FI_CQ_FORMAT_CONTEXT;
    *queue = new CompletionQueue(As<Domain>(domain), *attributes, context);
    return 0;
  });
}

CompletionQueue::CompletionQueue(Domain& owner, const fi_cq_attr& attributes, void* context)
    : fid_cq{},
      domain(owner),
      waiter(attributes.wait_obj),
      entry_size_(EntrySize(attributes.format)),
      size_(std::max(attributes.size, kLeastSize)) {
  static fi_ops basic = BasicCalls(CloseUnused<CompletionQueue>, kUnsupported, Control);
  static fi_ops_cq calls = {
      .size = sizeof calls,
      .read = [](fid_cq* queue, void* entries,
                 size_t count) { return Read(queue, entries, count, nullptr); },
      .readfrom = Read,
      .readerr = ReadError,
      .sread =
          [](fid_cq* queue, void* entries, size_t count, const void* condition, int timeout) {
            return Await(queue, entries, count, nullptr, condition, timeout);
          },
      .sreadfrom = Await,
      .signal = Signal,
      .strerror = [](fid_cq*, int cause, const void*, char* text,
                     size_t size) { return DescribeCause(cause, text, size); },
  };
  fid = {FI_CLASS_CQ, context, &basic};
  ops = &calls;
}

void CompletionQueue::Push(const Completion& completion) noexcept {
  try {
    completions_.push_back(completion);
  } catch (const std::bad_alloc&) {
    overrun_ = true;
  }
  waiter.Raise();
}

bool CompletionQueue::MaySleep(Lock& lock) {
  waiter.Progress(lock);
  if (has_news() || std::exchange(signalled_, false)) return false;
  waiter.Lower();
  return true;
}

ssize_t CompletionQueue::Pop(void* entries, size_t count, fi_addr_t* sources) {
  if (completions_.empty()) {
    if (!signalled_) waiter.Lower();
    return overrun_ ? -FI_EOVERRUN : -FI_EAGAIN;
  }
  if (completions_.front().failure) return -FI_EAVAIL;
  size_t taken = 0;
  for (; taken < count && !completions_.empty() && !completions_.front().failure; ++taken) {
    const Completion& next = completions_.front();
    std::memcpy(static_cast<std::byte*>(entries) + taken * entry_size_, &next.entry, entry_size_);
    if (sources != nullptr) sources[taken] = next.source;
    completions_.pop_front();
  }
  return static_cast<ssize_t>(taken);
}

ssize_t CompletionQueue::Read(fid_cq* handle, void* entries, size_t count, fi_addr_t* sources) {
  auto& queue = As<CompletionQueue>(handle);
  return queue.domain->Enter([&](Lock& lock) {
    // Callers read until there is nothing, and only then act on what they got. A poll for that last
    // read would delay their reply, and send the ack that could have ridden on it.
    if (count == 0 || (!queue.has_news() && !std::exchange(queue.just_filled_, false))) {
      queue.waiter.Progress(lock);
      queue.just_filled_ = queue.has_news();
    }
    return queue.Pop(entries, count, sources);
  });
}

// A threshold is only a hint.
ssize_t CompletionQueue::Await(fid_cq* handle, void* entries, size_t count, fi_addr_t* sources,
                               const void* /*condition*/, int timeout_ms) {
  auto& queue = As<CompletionQueue>(handle);
  return queue.domain->Enter([&](Lock& lock) -> ssize_t {
    if (!queue.waiter.can_wait()) return Refuse(FI_EINVAL, "open the queue with a wait object");
    const uint64_t signals = queue.signals_;
    const auto ready = [&] {
      return queue.has_news() || std::exchange(queue.signalled_, false) ||
             queue.signals_ != signals;
    };
    queue.waiter.Await(lock, timeout_ms, ready, /*interruptible=*/true);
    return queue.Pop(entries, count, sources);
  });
}

ssize_t CompletionQueue::ReadError(fid_cq* handle, fi_cq_err_entry* error, uint64_t /*flags*/) {
  auto& queue = As<CompletionQueue>(handle);
  return queue.domain->Enter([&](Lock&) -> ssize_t {
    const auto failed = std::ranges::find_if(
        queue.completions_, [](const Completion& each) { return static_cast<bool>(each.failure); });
    if (failed == queue.completions_.end()) return -FI_EAGAIN;
    std::memcpy(error, &failed->entry, sizeof failed->entry);
    error->olen = failed->overflow;
    error->err = failed->failure.error;
    error->prov_errno = failed->failure.cause;
    // Before version 1.5 the struct ended at `err_data`, which was never the caller's.
    const bool has_size = queue.domain->api_version() >= FI_VERSION(1, 5);
    if (!has_size || error->err_data_size == 0) error->err_data = nullptr;
    if (has_size) error->err_data_size = 0;
    queue.completions_.erase(failed);
    return 1;
  });
}

int CompletionQueue::Signal(fid_cq* handle) {
  auto& queue = As<CompletionQueue>(handle);
  return queue.domain->Enter([&](Lock&) {
    if (!queue.waiter.can_wait()) return Refuse(FI_EINVAL, "open the queue with a wait object");
    ++queue.signals_;
    queue.signalled_ = true;
    queue.waiter.Raise();
    return 0;
  });
}

int CompletionQueue::Control(struct fid* handle, int command, void* argument) {
  auto& queue = As<CompletionQueue>(handle);
  return queue.domain->Enter([&](Lock&) {
    const int result = queue.waiter.Control(command, argument);
    if (queue.has_news()) queue.waiter.Raise();
    return result;
  });
}

}  // namespace neap::fabric
