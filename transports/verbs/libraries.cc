#include "transports/verbs/libraries.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <filesystem>
#include <mutex>
#include <tuple>

#undef ibv_query_port  // The macro calls the function of the same name.

// Each function that the transport calls, itself or through the headers, and how many parameters it
// has. One that is missing here is an error when linking.
#define NEAP_RDMA_FUNCTIONS(X)     \
  X(_ibv_query_gid_ex, 6)          \
  X(ibv_ack_async_event, 1)        \
  X(ibv_ack_cq_events, 2)          \
  X(ibv_alloc_pd, 1)               \
  X(ibv_close_device, 1)           \
  X(ibv_create_comp_channel, 1)    \
  X(ibv_create_cq, 5)              \
  X(ibv_create_qp, 2)              \
  X(ibv_create_srq, 2)             \
  X(ibv_dealloc_pd, 1)             \
  X(ibv_dereg_mr, 1)               \
  X(ibv_destroy_comp_channel, 1)   \
  X(ibv_destroy_cq, 1)             \
  X(ibv_destroy_qp, 1)             \
  X(ibv_destroy_srq, 1)            \
  X(ibv_event_type_str, 1)         \
  X(ibv_free_device_list, 1)       \
  X(ibv_get_async_event, 2)        \
  X(ibv_get_cq_event, 3)           \
  X(ibv_get_device_list, 1)        \
  X(ibv_get_device_name, 1)        \
  X(ibv_is_fork_initialized, 0)    \
  X(ibv_modify_qp, 3)              \
  X(ibv_modify_srq, 3)             \
  X(ibv_open_device, 1)            \
  X(ibv_query_device, 2)           \
  X(ibv_query_ece, 2)              \
  X(ibv_query_gid, 4)              \
  X(ibv_query_port, 3)             \
  X(ibv_reg_mr_iova2, 5)           \
  X(ibv_set_ece, 2)                \
  X(ibv_wc_status_str, 1)          \
  X(rdma_accept, 2)                \
  X(rdma_ack_cm_event, 1)          \
  X(rdma_bind_addr, 2)             \
  X(rdma_connect, 2)               \
  X(rdma_create_event_channel, 0)  \
  X(rdma_create_id, 4)             \
  X(rdma_destroy_event_channel, 1) \
  X(rdma_destroy_id, 1)            \
  X(rdma_disconnect, 1)            \
  X(rdma_establish, 1)             \
  X(rdma_get_cm_event, 2)          \
  X(rdma_get_remote_ece, 2)        \
  X(rdma_get_src_port, 1)          \
  X(rdma_init_qp_attr, 3)          \
  X(rdma_listen, 2)                \
  X(rdma_migrate_id, 2)            \
  X(rdma_notify, 2)                \
  X(rdma_reject, 3)                \
  X(rdma_resolve_addr, 4)          \
  X(rdma_resolve_route, 2)         \
  X(rdma_set_local_ece, 2)         \
  X(rdma_set_option, 5)

namespace neap::transports::verbs {
namespace {

// NOLINTBEGIN(bugprone-macro-parentheses, bugprone-reserved-identifier,
// readability-identifier-naming)
struct Functions {
#define NEAP_DECLARE(name, count) decltype(&::name) name = nullptr;
  NEAP_RDMA_FUNCTIONS(NEAP_DECLARE)
};
// NOLINTEND(bugprone-macro-parentheses, bugprone-reserved-identifier,
// readability-identifier-naming)
Functions functions;

template <typename Function>
struct Signature;
template <typename R, typename... Parameters>
struct Signature<R(Parameters...)> {
  using Result = R;
  template <size_t Index>
  using Parameter = std::tuple_element_t<Index, std::tuple<Parameters...>>;
};

absl::Status NotLoaded() {
  const char* cause = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps one for each thread.
  return core::Fail(NEAP_NO_DEVICE, std::string("cannot load rdma-core (") +
                                        (cause != nullptr ? cause : "a function is missing") +
                                        "); install libibverbs1, librdmacm1 and ibverbs-providers, "
                                        "of release 35 or later");
}

}  // namespace

absl::Status LoadLibraries() {
  static std::mutex mutex;
  static bool loaded = false;
  const std::lock_guard lock(mutex);
  if (loaded) return absl::OkStatus();
  // In the global scope they behave as if linked, so tools that interpose on them still work.
  for (const char* file : {"libibverbs.so.1", "librdmacm.so.1"}) {
    if (dlopen(file, RTLD_NOW | RTLD_GLOBAL) == nullptr) return NotLoaded();
  }
#define NEAP_FIND(name, count)                                                             \
  functions.name = reinterpret_cast<decltype(functions.name)>(dlsym(RTLD_DEFAULT, #name)); \
  if (functions.name == nullptr) return NotLoaded();
  NEAP_RDMA_FUNCTIONS(NEAP_FIND)
  loaded = true;
  return absl::OkStatus();
}

std::string LibraryFile() {
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(functions.ibv_alloc_pd), &library) == 0) return {};
  std::error_code error;
  return std::filesystem::canonical(library.dli_fname, error).filename();
}

#define NEAP_PARAMETER(name, index) Signature<decltype(name)>::Parameter<index> p##index
#define NEAP_PARAMETERS_0(name)
#define NEAP_PARAMETERS_1(name) NEAP_PARAMETER(name, 0)
#define NEAP_PARAMETERS_2(name) NEAP_PARAMETERS_1(name), NEAP_PARAMETER(name, 1)
#define NEAP_PARAMETERS_3(name) NEAP_PARAMETERS_2(name), NEAP_PARAMETER(name, 2)
#define NEAP_PARAMETERS_4(name) NEAP_PARAMETERS_3(name), NEAP_PARAMETER(name, 3)
#define NEAP_PARAMETERS_5(name) NEAP_PARAMETERS_4(name), NEAP_PARAMETER(name, 4)
#define NEAP_PARAMETERS_6(name) NEAP_PARAMETERS_5(name), NEAP_PARAMETER(name, 5)
#define NEAP_ARGUMENTS_0
#define NEAP_ARGUMENTS_1 p0
#define NEAP_ARGUMENTS_2 p0, p1
#define NEAP_ARGUMENTS_3 p0, p1, p2
#define NEAP_ARGUMENTS_4 p0, p1, p2, p3
#define NEAP_ARGUMENTS_5 p0, p1, p2, p3, p4
#define NEAP_ARGUMENTS_6 p0, p1, p2, p3, p4, p5
// The linker knows it by the library's name, and the compiler by another, since the headers have
// declared that one with other names for the parameters.
#define NEAP_FORWARD(name, count)                                                             \
  Signature<decltype(name)>::Result Forward_##name(NEAP_PARAMETERS_##count(name)) asm(#name); \
  Signature<decltype(name)>::Result Forward_##name(NEAP_PARAMETERS_##count(name)) {           \
    return functions.name(NEAP_ARGUMENTS_##count);                                            \
  }

NEAP_RDMA_FUNCTIONS(NEAP_FORWARD)  // NOLINT(misc-use-internal-linkage)

}  // namespace neap::transports::verbs
