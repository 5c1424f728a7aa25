#ifndef NEAP_API_RESOLVE_H_
#define NEAP_API_RESOLVE_H_

#include <string>

#include "core/base/address.h"

namespace neap::api {

// "name:port" or a numeric address. Blocks. Any thread.
absl::StatusOr<core::Address> Resolve(const std::string& text);

}  // namespace neap::api

#endif  // NEAP_API_RESOLVE_H_
