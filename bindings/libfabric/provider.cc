// The entry point of libneap-fi.so.
#include <rdma/providers/fi_prov.h>

#include "bindings/libfabric/boundary.h"
#include "bindings/libfabric/fabric.h"
#include "bindings/libfabric/info.h"
#include "bindings/libfabric/settings.h"

namespace neap::fabric {

constinit fi_provider provider = {
    .version = FI_VERSION(1, 0),
    .name = "neap",
    .getinfo = GetInfo,
    .fabric = Fabric::Open,
    .cleanup = [] {},
};

}  // namespace neap::fabric

// NOLINTNEXTLINE(readability-identifier-naming): libfabric looks for this name.
extern "C" [[gnu::visibility("default")]] fi_provider* fi_prov_ini() {
  // Libfabric's structs only grow, and it allocates them. With the version of the headers, the
  // provider would be passed over for a caller that asks for a newer one.
  neap::fabric::provider.fi_version = fi_version();
  neap::fabric::DefineParameters();
  return &neap::fabric::provider;
}
