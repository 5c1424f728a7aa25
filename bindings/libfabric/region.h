// Registered memory. Nothing is pinned: a region only says what peers may read and write.
#ifndef NEAP_BINDINGS_LIBFABRIC_REGION_H_
#define NEAP_BINDINGS_LIBFABRIC_REGION_H_

#include <rdma/fi_domain.h>

#include <cstdint>
#include <optional>

#include "bindings/libfabric/boundary.h"
#include "bindings/libfabric/buffers.h"
#include "bindings/libfabric/counter.h"
#include "bindings/libfabric/domain.h"

namespace neap::fabric {

// The bytes are the application's, and no peer touches them once fi_close() has returned. Its
// members need the domain's lock.
class Region : public fid_mr {
 public:
  using Handle = fid_mr;
  static fi_ops_mr* Calls();

  // Empty unless the region has these bytes, and allows `access` to them.
  std::optional<Buffers> Find(uint64_t address, uint64_t size, uint64_t access) const;
  void CountWrite(bool failed) const;

  int users = 0;  // Transfers that are under way.

 private:
  Region(Domain& domain, const fi_mr_attr& attributes, uint64_t own_key);

  static int Register(struct fid* handle, const fi_mr_attr* attributes, uint64_t flags,
                      fid_mr** region);
  static int Bind(struct fid* handle, struct fid* other, uint64_t flags);
  static int Close(struct fid* handle);

  Use<Domain> domain_;
  Use<Counter> counter_;
  Buffers bytes_;
  uint64_t base_;  // What peers call the first byte.
  uint64_t access_;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_REGION_H_
