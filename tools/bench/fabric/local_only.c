/* Open MPI 4 asks for FI_LOCAL_COMM and FI_REMOTE_COMM, and the `shm` of libfabric 1.17 states
 * neither. Preloaded, this takes them out of the hints, so that `shm` can be measured at all. */
#include <dlfcn.h>
#include <rdma/fabric.h>

__attribute__((visibility("default"))) int fi_getinfo(uint32_t version, const char* node,
                                                      const char* service, uint64_t flags,
                                                      const struct fi_info* hints,
                                                      struct fi_info** info) {
  __typeof__(&fi_getinfo) real = dlsym(dlopen("libfabric.so.1", RTLD_NOW), "fi_getinfo");
  if (hints == NULL) return real(version, node, service, flags, NULL, info);
  struct fi_info local = *hints;
  local.caps &= ~(FI_LOCAL_COMM | FI_REMOTE_COMM);
  return real(version, node, service, flags, &local, info);
}
