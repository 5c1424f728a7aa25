// A UCX worker's address as one word of text. It is binary, so each half of a byte is a letter.
//
// Only the worker's thread may call. Failures are exceptions.
#ifndef NEAP_TOOLS_BENCH_UCX_ADDRESS_H_
#define NEAP_TOOLS_BENCH_UCX_ADDRESS_H_

#include <ucp/api/ucp.h>

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace neap::bench {

inline void CheckUcx(ucs_status_t status) {
  if (status != UCS_OK) throw std::runtime_error(ucs_status_string(status));
}

inline std::string UcxAddressOf(ucp_worker_h worker) {
  ucp_worker_attr_t found{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
  CheckUcx(ucp_worker_query(worker, &found));
  std::string text;
  for (const int byte :
       std::span(reinterpret_cast<uint8_t*>(found.address), found.address_length)) {
    text += {static_cast<char>('a' + byte / 16), static_cast<char>('a' + byte % 16)};
  }
  ucp_worker_release_address(worker, found.address);
  return text;
}

// The worker owns the endpoint.
inline ucp_ep_h UcxConnect(ucp_worker_h worker, const std::string& address) {
  std::vector<uint8_t> bytes;
  for (size_t i = 0; i + 1 < address.size(); i += 2) {
    bytes.push_back((address[i] - 'a') * 16 + address[i + 1] - 'a');
  }
  const ucp_ep_params_t target{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                               .address = reinterpret_cast<ucp_address_t*>(bytes.data())};
  ucp_ep_h endpoint = nullptr;
  CheckUcx(ucp_ep_create(worker, &target, &endpoint));
  return endpoint;
}

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_UCX_ADDRESS_H_
