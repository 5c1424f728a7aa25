// An address vector. Both kinds are a table, whose indexes are the values of fi_addr_t.
#ifndef NEAP_BINDINGS_LIBFABRIC_ADDRESS_VECTOR_H_
#define NEAP_BINDINGS_LIBFABRIC_ADDRESS_VECTOR_H_

#include <rdma/fi_domain.h>

#include <atomic>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "bindings/libfabric/address.h"
#include "bindings/libfabric/boundary.h"
#include "bindings/libfabric/domain.h"

namespace neap::fabric {

// Its members need the domain's lock.
class AddressVector : public fid_av {
 public:
  using Handle = fid_av;
  static int Open(fid_domain* domain, fi_av_attr* attributes, fid_av** vector, void* context);

  // Null if there is none. It is valid until the vector next changes.
  const Address* Find(fi_addr_t index) const {
    if (index >= table_.size()) return nullptr;
    const std::optional<Address>& entry = table_[index];
    return entry ? &*entry : nullptr;
  }
  // The lowest index that has it, or FI_ADDR_NOTAVAIL.
  fi_addr_t IndexOf(const Address& address) const;

  Use<Domain> domain;
  std::atomic<int> users = 0;

 private:
  using Addresses = std::vector<std::optional<Address>>;

  AddressVector(Domain& owner, void* context);

  fi_addr_t Add(const Address& address);
  int AddAll(const Addresses& addresses, fi_addr_t* indexes, uint64_t flags, void* context);

  static int Insert(fid_av* handle, const void* addresses, size_t count, fi_addr_t* indexes,
                    uint64_t flags, void* context);
  static int InsertRange(fid_av* handle, const char* node, size_t nodes, const char* service,
                         size_t services, fi_addr_t* indexes, uint64_t flags, void* context);
  static int Remove(fid_av* handle, fi_addr_t* indexes, size_t count, uint64_t flags);
  static int Look(fid_av* handle, fi_addr_t index, void* address, size_t* size);
  static const char* Print(fid_av* handle, const void* address, char* text, size_t* size);

  Addresses table_;
  std::set<fi_addr_t> free_;
  std::set<std::pair<Address, fi_addr_t>> by_address_;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_ADDRESS_VECTOR_H_
