#include "bindings/libfabric/address_vector.h"

#include <netinet/in.h>

#include <cstdio>
#include <string>

namespace neap::fabric {
namespace {

// Counts on from the number that a name ends in: "node08" is followed by "node09".
std::optional<std::string> Advance(const std::string& name, size_t steps) {
  if (steps == 0) return name;
  const size_t start = name.find_last_not_of("0123456789") + 1;
  const size_t width = name.size() - start;
  if (width == 0 || width > 9) return {};
  const std::string number = std::to_string(std::stoul(name.substr(start)) + steps);
  return name.substr(0, start) + std::string(width - std::min(width, number.size()), '0') + number;
}

// Counts on from an address, whose bytes are in network order.
Address Advance(Address address, size_t steps) {
  auto* bytes = reinterpret_cast<uint8_t*>(address.host.data());
  for (size_t i = address.version == 4 ? 4 : 16; i-- > 0; steps >>= 8) {
    steps += bytes[i];
    bytes[i] = static_cast<uint8_t>(steps);
  }
  return address;
}

std::optional<Address> NthHost(const char* node, const char* service, size_t index, int family) {
  if (const auto numeric = Address::Resolve(node, service, family, /*numeric=*/true))
    return Advance(*numeric, index);
  const std::optional<std::string> name = Advance(node, index);
  return name ? Address::Resolve(name->c_str(), service, family) : std::nullopt;
}

}  // namespace

int AddressVector::Open(fid_domain* domain, fi_av_attr* attributes, fid_av** vector,
                        void* context) {
  return Guard([&] {
    if (attributes == nullptr || attributes->type > FI_AV_TABLE)
      return Refuse(FI_EINVAL, "an address vector needs attributes with a known type");
    if (attributes->name != nullptr || (attributes->flags & ~FI_SYMMETRIC) != 0)
      return Refuse(FI_ENOSYS, "an address vector takes no name, and no flag but FI_SYMMETRIC");
    auto& owner = As<Domain>(domain);
    if (attributes->type == FI_AV_UNSPEC) attributes->type = owner.preferred_vector();
    *vector = new AddressVector(owner, context);
    return 0;
  });
}

AddressVector::AddressVector(Domain& owner, void* context) : fid_av{}, domain(owner) {
  static fi_ops basic = BasicCalls(CloseUnused<AddressVector>, BindEventQueue);
  static fi_ops_av calls = {
      .size = sizeof calls,
      .insert = Insert,
      .insertsvc =
          [](fid_av* vector, const char* node, const char* service, fi_addr_t* index,
             uint64_t flags, void* errors) {
            return InsertRange(vector, node, 1, service, 1, index, flags, errors);
          },
      .insertsym = InsertRange,
      .remove = Remove,
      .lookup = Look,
      .straddr = Print,
      .av_set = kUnsupported,
  };
  fid = {FI_CLASS_AV, context, &basic};
  ops = &calls;
}

fi_addr_t AddressVector::IndexOf(const Address& address) const {
  const auto found = by_address_.lower_bound({address, 0});
  return found != by_address_.end() && found->first == address ? found->second : FI_ADDR_NOTAVAIL;
}

fi_addr_t AddressVector::Add(const Address& address) {
  if (free_.empty()) {
    table_.emplace_back();
    free_.insert(table_.size() - 1);
  }
  const fi_addr_t index = *free_.begin();
  by_address_.emplace(address, index);
  table_[index] = address;
  free_.erase(index);
  return index;
}

int AddressVector::AddAll(const Addresses& addresses, fi_addr_t* indexes, uint64_t flags,
                          void* context) {
  if ((flags & ~(FI_MORE | FI_SYNC_ERR)) != 0)
    return Refuse(FI_EBADFLAGS, "an insertion takes only FI_MORE and FI_SYNC_ERR");
  auto* errors = (flags & FI_SYNC_ERR) != 0 ? static_cast<int*>(context) : nullptr;
  return domain->Enter([&](Lock&) {
    int added = 0;
    for (size_t i = 0; i < addresses.size(); ++i) {
      const std::optional<Address>& address = addresses[i];
      fi_addr_t index = FI_ADDR_NOTAVAIL;
      if (address && address->port != 0 && !address->is_wildcard()) {
        index = Add(*address);
        ++added;
      } else {
        Log(FI_LOG_WARN, "an address has no host or no port; take it from fi_getname()");
      }
      if (indexes != nullptr) indexes[i] = index;
      if (errors != nullptr) errors[i] = index == FI_ADDR_NOTAVAIL ? FI_EADDRNOTAVAIL : 0;
    }
    return added;
  });
}

int AddressVector::Insert(fid_av* handle, const void* addresses, size_t count, fi_addr_t* indexes,
                          uint64_t flags, void* context) {
  auto& vector = As<AddressVector>(handle);
  return Guard([&] {
    if (addresses == nullptr && count != 0) return Refuse(FI_EINVAL, "the addresses are null");
    const int family = vector.domain->family();
    // With FI_SOCKADDR each entry tells its own size.
    size_t stride = family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
    Addresses parsed(count);
    const auto* next = static_cast<const std::byte*>(addresses);
    for (std::optional<Address>& address : parsed) {
      address = Address::From(next, family == AF_UNSPEC ? SIZE_MAX : stride);
      if (address && family == AF_UNSPEC) stride = address->socket_size();
      next += stride;
    }
    return vector.AddAll(parsed, indexes, flags, context);
  });
}

int AddressVector::InsertRange(fid_av* handle, const char* node, size_t nodes, const char* service,
                               size_t services, fi_addr_t* indexes, uint64_t flags, void* context) {
  auto& vector = As<AddressVector>(handle);
  return Guard([&] {
    if (node == nullptr) return Refuse(FI_EINVAL, "the node is null; give a name or an address");
    Addresses resolved;
    for (size_t i = 0; i < nodes; ++i) {
      const std::optional<Address> first = NthHost(node, service, i, vector.domain->family());
      for (size_t j = 0; j < services; ++j) {
        std::optional<Address>& address = resolved.emplace_back(first);
        if (address) address->port = address->port + j <= UINT16_MAX ? address->port + j : 0;
      }
    }
    return vector.AddAll(resolved, indexes, flags, context);
  });
}

// The connection stays, since the peer may be sending on it.
int AddressVector::Remove(fid_av* handle, fi_addr_t* indexes, size_t count, uint64_t flags) {
  auto& vector = As<AddressVector>(handle);
  return vector.domain->Enter([&](Lock&) {
    if (flags != 0) return Refuse(FI_EBADFLAGS, "a removal takes no flags");
    int result = 0;
    for (const fi_addr_t index : std::span(indexes, count)) {
      const Address* address = vector.Find(index);
      if (address == nullptr) {
        result = Refuse(FI_EINVAL, "the address vector has no entry " + std::to_string(index));
        continue;
      }
      vector.free_.insert(index);
      vector.by_address_.erase({*address, index});
      vector.table_[index].reset();
    }
    return result;
  });
}

int AddressVector::Look(fid_av* handle, fi_addr_t index, void* address, size_t* size) {
  auto& vector = As<AddressVector>(handle);
  return vector.domain->Enter([&](Lock&) {
    const Address* found = vector.Find(index);
    if (found == nullptr) return -FI_EINVAL;
    found->CopyTo(address, size);
    return 0;
  });
}

const char* AddressVector::Print(fid_av* /*handle*/, const void* address, char* text,
                                 size_t* size) {
  const int length = Guard([&] {
    const std::optional<Address> parsed = Address::From(address);
    return parsed ? std::snprintf(text, text != nullptr ? *size : 0, "%s", parsed->Uri().c_str())
                  : -FI_EINVAL;
  });
  if (length < 0) return nullptr;
  *size = length + 1;
  return text;
}

}  // namespace neap::fabric
