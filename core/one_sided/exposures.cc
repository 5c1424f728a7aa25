#include "core/one_sided/exposures.h"

#include <cstring>

#include "core/base/try_heap.h"

namespace neap::core {
namespace {

// An exposure's entries in two tables.
constexpr size_t kExposureCost = 256;

// The rest of a cookie is zero, and left for later releases.
struct CookieFields {
  uint64_t serial;
  uint64_t secret;
};

uint64_t SerialOf(const neap_cookie& cookie) {
  CookieFields fields{};
  std::memcpy(&fields, cookie.bytes, sizeof fields);
  return fields.serial;
}

bool Allows(const Exposure& exposure, bool write, uint64_t offset, size_t size) {
  return (exposure.flags & (write ? NEAP_EXPOSE_WRITE : NEAP_EXPOSE_READ)) != 0 && !exposure.used &&
         offset <= exposure.range.size && size <= exposure.range.size - offset;
}

}  // namespace

neap_status Exposures::Expose(Segment range, uint32_t flags, neap_cookie& cookie) {
  Memory& memory = env_.memory;
  if (kExposureCost > memory.budget().Room(memory.send_account())) return NEAP_NO_MEMORY;
  const CookieFields fields{next_serial_++, random_()};
  cookie = {};
  std::memcpy(cookie.bytes, &fields, sizeof fields);

  Exposure& exposure = exposures_[fields.serial];
  exposure = {peer_.handle(), cookie, range, flags};
  if (!TryHeap([&] { index_.Add(exposure); })) {
    exposures_.erase(fields.serial);
    return NEAP_NO_MEMORY;
  }
  memory.budget().Charge(memory.send_account(), kExposureCost);
  env_.stats.exposures.Set(index_.size());
  return NEAP_OK;
}

Exposure* Exposures::Find(const neap_cookie& cookie) {
  const auto found = exposures_.find(SerialOf(cookie));
  const bool same =
      found != exposures_.end() && std::ranges::equal(found->second.cookie.bytes, cookie.bytes);
  return same ? &found->second : nullptr;
}

bool Exposures::Revoke(const neap_cookie& cookie) {
  Exposure* exposure = Find(cookie);
  if (exposure == nullptr) return false;
  if (!Remove(*exposure))
    peer_.CloseLink(LinkFault::kNone, "a range was revoked while it was being sent");
  return true;
}

bool Exposures::Detach(Service& service) {
  service.exposure = nullptr;
  service.streaming = false;
  Body* body = std::exchange(service.body, nullptr);
  if (body == nullptr) return true;
  const bool free = !body->shared() || peer_.TakeBack(*body);
  env_.memory.bodies().Unref(body);
  return free;
}

bool Exposures::Remove(Exposure& exposure) {
  bool free = true;
  for (const std::unique_ptr<Service>& service : services_) {
    if (!service || service->exposure != &exposure) continue;
    free &= Detach(*service);
    if (!service->written()) Owe(*service, service->touched ? Reply::kRevoked : Reply::kDenied);
  }
  const uint64_t serial = SerialOf(exposure.cookie);
  if (DirectAccess* direct = peer_.direct()) direct->Withdraw(serial);
  index_.Remove(exposure);
  exposures_.erase(serial);
  env_.memory.budget().Refund(env_.memory.send_account(), kExposureCost);
  env_.stats.exposures.Set(index_.size());
  return free;
}

void Exposures::Stop() {
  bool free = true;
  for (std::unique_ptr<Service>& service : services_) {
    if (service) free &= Detach(*service);
    service.reset();
  }
  service_count_ = 0;
  while (!exposures_.empty()) free &= Remove(exposures_.begin()->second);
  NEAP_ASSERT(free);
}

// Returns null, without using the cookie up, if there is no memory.
std::unique_ptr<Exposures::Service> Exposures::Admit(const AskFrame& ask, const AskPayload& range) {
  Memory& memory = env_.memory;
  std::unique_ptr<Service> service = memory.New<Service>();
  if (!service) return nullptr;
  service->write = ask.write;
  service->size = ask.size;
  service->offset = range.offset;

  Exposure* exposure = Find(range.cookie);
  if (exposure == nullptr || !Allows(*exposure, service->write, range.offset, ask.size)) {
    env_.stats.cookies_refused.Add();
    service->reply = Reply::kDenied;
    return service;
  }
  if (peer_.closing()) {
    service->reply = Reply::kClosing;
    return service;
  }
  if (BodyStore::BorrowedCost(0, 1) > memory.budget().Room(memory.link_account())) return nullptr;
  const Segment bytes{static_cast<const std::byte*>(exposure->range.data) + range.offset, ask.size};
  service->body = memory.bodies().NewBorrowed(memory.link_account(), 0, {&bytes, 1});
  if (service->body == nullptr) return nullptr;
  service->exposure = exposure;
  exposure->used = (exposure->flags & NEAP_EXPOSE_ONCE) != 0;
  return service;
}

void Exposures::OnAsk(const AskFrame& ask, const AskPayload& range) {
  if (ask.transfer - finished_ >= kMaxTransfers || ask.size > NEAP_MAX_TRANSFER ||
      ask.received >= ask.size) {
    peer_.OnViolation("it asks for too many transfers, or for one of an impossible size");
    return;
  }
  std::unique_ptr<Service>& slot = SlotOf(ask.transfer);
  if (!slot) {
    slot = Admit(ask, range);
    if (!slot) {
      peer_.CloseLinkForMemory("a transfer");
      return;
    }
    ++service_count_;
  }
  Service& service = *slot;
  if (service.size != ask.size || service.write != ask.write) {
    peer_.OnViolation("it asks for a transfer again, but differently");
  } else if (service.written() || service.exposure == nullptr) {
    Owe(service, service.written() ? Reply::kFrames : service.reply);
  } else if (ask.key_wanted && OfferKey(service)) {
    Owe(service, Reply::kKey);
  } else if (!service.write) {
    service.done = ask.received;
    service.touched = service.streaming = true;
    peer_.RequestFlush();
  } else if (ask.reply_wanted) {
    Owe(service, Reply::kFrames);
  }
}

bool Exposures::OfferKey(Service& service) {
  DirectAccess* direct = peer_.direct();
  if (direct == nullptr) return false;
  const Exposure& exposure = *service.exposure;
  const std::optional<RemoteKey> key =
      direct->Grant(SerialOf(exposure.cookie), exposure.range, exposure.flags);
  if (!key) return false;
  service.key = {key->address + service.offset, key->key};
  service.touched = true;
  return true;
}

void Exposures::Owe(Service& service, Reply reply) {
  service.reply = reply;
  service.owed = true;
  peer_.RequestFlush();
}

void Exposures::OnFinish(uint64_t end) {
  bool free = true;
  for (uint64_t id = finished_; id < end && id - finished_ < kMaxTransfers; ++id) {
    const std::unique_ptr<Service> service = std::move(SlotOf(id));
    if (!service) continue;
    --service_count_;
    Exposure* exposure = service->exposure;
    free &= Detach(*service);
    if (exposure != nullptr && exposure->used) free &= Remove(*exposure);
  }
  finished_ = std::max(finished_, end);
  if (!free) peer_.CloseLink(LinkFault::kNone, "a read was given up while it was being sent");
}

Body* Exposures::Target(const TransferFragment& fragment) {
  Service* service = FindService(fragment.transfer);
  if (service == nullptr || !service->write || service->body == nullptr ||
      fragment.offset != service->done || fragment.length > service->size - service->done) {
    return nullptr;
  }
  service->touched = true;
  return service->body;
}

void Exposures::OnPlaced(const TransferFragment& fragment) {
  Service& service = *FindService(fragment.transfer);
  service.done += fragment.length;
  if (service.written()) Owe(service, Reply::kFrames);
}

void Exposures::OnNewLink() {
  for (const std::unique_ptr<Service>& service : services_) {
    if (service) service->owed = service->streaming = false;
  }
}

bool Exposures::BuildAnswers(FrameBuilder& builder) {
  for (uint64_t id = finished_; service_count_ != 0 && id - finished_ < kMaxTransfers; ++id) {
    const Service* service = SlotOf(id).get();
    if (service == nullptr || !service->owed) continue;
    if (!builder.HasRoom()) return false;
    builder.Open().one_sided = true;
    if (service->reply == Reply::kKey) builder.Append(service->key);
    builder.Finish(AnswerFrame{id, service->reply, service->write ? service->done : 0}.ToHeader());
  }
  return true;
}

bool Exposures::BuildData(FrameBuilder& builder) {
  for (uint64_t id = finished_; service_count_ != 0 && id - finished_ < kMaxTransfers; ++id) {
    const Service* service = SlotOf(id).get();
    if (service != nullptr && service->streaming &&
        !builder.AddTransferFragments(id, /*write=*/false, *service->body, service->done)) {
      return false;
    }
  }
  return true;
}

void Exposures::OnTaken(const AnswerFrame& answer) { FindService(answer.transfer)->owed = false; }

void Exposures::OnTaken(const TransferFragment& fragment) {
  Service& service = *FindService(fragment.transfer);
  service.done += fragment.length;
  service.streaming = service.done != service.size;
}

}  // namespace neap::core
