#include "bindings/libfabric/region.h"

#include <memory>
#include <span>

#include "bindings/libfabric/messenger.h"

namespace neap::fabric {
namespace {

constexpr uint64_t kRemoteAccess = FI_REMOTE_READ | FI_REMOTE_WRITE;

}  // namespace

fi_ops_mr* Region::Calls() {
  static constexpr auto kRegisterList = [](struct fid* domain, const iovec* parts, size_t count,
                                           uint64_t access, uint64_t offset, uint64_t wanted_key,
                                           uint64_t flags, fid_mr** region, void* context) {
    const fi_mr_attr attributes{parts, count, access, offset, wanted_key, context};
    return Register(domain, &attributes, flags, region);
  };
  static fi_ops_mr calls = {
      .size = sizeof calls,
      .reg =
          [](struct fid* domain, const void* data, size_t size, uint64_t access, uint64_t offset,
             uint64_t wanted_key, uint64_t flags, fid_mr** region, void* context) {
            const iovec part{const_cast<void*>(data), size};
            return kRegisterList(domain, &part, 1, access, offset, wanted_key, flags, region,
                                 context);
          },
      .regv = kRegisterList,
      .regattr = Register,
  };
  return &calls;
}

int Region::Register(struct fid* handle, const fi_mr_attr* attributes, uint64_t flags,
                     fid_mr** region) {
  auto& domain = As<Domain>(handle);
  return domain.Enter([&](Lock&) {
    if (attributes == nullptr || attributes->iov_count > Buffers::kMaxParts)
      return Refuse(FI_EINVAL, "a region has at most mr_iov_limit buffers");
    if ((flags & ~FI_RMA_EVENT) != 0)
      return Refuse(FI_EBADFLAGS, "a region takes no flag but FI_RMA_EVENT");
    const uint64_t own_key = domain.basic_regions() ? ++domain.last_key : attributes->requested_key;
    std::unique_ptr<Region> made(new Region(domain, *attributes, own_key));
    if ((attributes->access & kRemoteAccess) != 0 &&
        !domain.regions.emplace(own_key, made.get()).second)
      return Refuse(FI_ENOKEY, "another region has that key; ask for one that is free");
    *region = made.release();
    return 0;
  });
}

Region::Region(Domain& domain, const fi_mr_attr& attributes, uint64_t own_key)
    : fid_mr{}, domain_(domain), access_(attributes.access) {
  static fi_ops basic = BasicCalls(Close, Bind);
  fid = {FI_CLASS_MR, attributes.context, &basic};
  mem_desc = this;
  key = own_key;
  for (const iovec& part : std::span(attributes.mr_iov, attributes.iov_count))
    bytes_.Append(part.iov_base, part.iov_len);
  base_ = domain.basic_regions() ? reinterpret_cast<uintptr_t>(bytes_.start()) : 0;
}

std::optional<Buffers> Region::Find(uint64_t address, uint64_t size, uint64_t access) const {
  const uint64_t offset = address - base_;
  if ((access_ & access) == 0 || offset > bytes_.size() || size > bytes_.size() - offset) return {};
  return bytes_.Slice(offset, size);
}

void Region::CountWrite(bool failed) const {
  if (counter_) counter_->Count(failed);
}

int Region::Bind(struct fid* handle, struct fid* other, uint64_t flags) {
  auto& region = As<Region>(handle);
  return region.domain_->Enter([&](Lock&) {
    // Every endpoint of the domain serves every region.
    if (other != nullptr && other->fclass == FI_CLASS_EP) return 0;
    if (other == nullptr || other->fclass != FI_CLASS_CNTR || flags != FI_REMOTE_WRITE ||
        region.counter_ || As<Counter>(other).domain.get() != region.domain_.get())
      return Refuse(FI_EINVAL, "a region takes one counter of its domain, for FI_REMOTE_WRITE");
    region.counter_.Reset(&As<Counter>(other));
    region.domain_->DriveAllFrom(region.counter_->waiter);
    return 0;
  });
}

int Region::Close(struct fid* handle) {
  auto& region = As<Region>(handle);
  Domain& domain = *region.domain_;
  const int error = domain.Enter([&](Lock&) {
    if ((region.access_ & kRemoteAccess) != 0) domain.regions.erase(region.key);
    // The outcomes of cancelled transfers do not wait for the peer.
    while (region.users != 0) {
      for (Messenger* messenger : domain.messengers()) {
        messenger->Withdraw(region);
        messenger->Progress();
      }
    }
    return 0;
  });
  if (error == 0) delete &region;
  return error;
}

}  // namespace neap::fabric
