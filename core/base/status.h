// Errors off the data path: an absl::Status that also carries its number in the public API.
#ifndef NEAP_CORE_BASE_STATUS_H_
#define NEAP_CORE_BASE_STATUS_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "neap.h"

namespace neap::core {

// `text` names the cause and the fix. The result has the nearest of Abseil's codes.
absl::Status Fail(neap_status code, const std::string& text);

// A NEAP_NO_DEVICE for what is there, but is kept from this process: by a sandbox, for example.
// That deserves a warning, whereas a machine that simply lacks something is normal.
absl::Status Forbidden(const std::string& text);
bool IsForbidden(const absl::Status& status);

// NEAP_INTERNAL for an error that did not come from Fail().
neap_status CodeOf(const absl::Status& status);

// strerror(), safe on any thread.
std::string ErrnoText(int error);

// At most `limit` bytes of an untrusted text, with all but printable ASCII replaced.
std::string Printable(std::string_view text, size_t limit);

}  // namespace neap::core

#endif  // NEAP_CORE_BASE_STATUS_H_
