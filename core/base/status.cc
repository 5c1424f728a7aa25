#include "core/base/status.h"

#include <system_error>

#include "absl/strings/cord.h"

namespace neap::core {
namespace {

// Abseil has fewer codes than the API, so the API's number goes along in a payload of one byte.
constexpr absl::string_view kCodeKey = "neap.status";
constexpr absl::string_view kForbiddenKey = "neap.forbidden";

absl::StatusCode CanonicalCode(neap_status code) {
  switch (code) {
    case NEAP_FLOW_FULL:
    case NEAP_PEER_FULL:
    case NEAP_BUDGET_FULL:
    case NEAP_NO_MEMORY:
    case NEAP_LOCKED_MEMORY:
    case NEAP_TOO_MANY_FLOWS:
      return absl::StatusCode::kResourceExhausted;
    case NEAP_ADDRESS_IN_USE:
    case NEAP_PORT_IN_USE:
      return absl::StatusCode::kAlreadyExists;
    case NEAP_NO_SUCH_PORT:
    case NEAP_NO_SUCH_PEER:
    case NEAP_NOT_FOUND:
      return absl::StatusCode::kNotFound;
    case NEAP_DRAINING:
    case NEAP_SYSTEM_ERROR:
    case NEAP_UNREACHABLE:
    case NEAP_PEER_CLOSED:
    case NEAP_PEER_RESTARTED:
      return absl::StatusCode::kUnavailable;
    case NEAP_DEADLINE:
    case NEAP_NO_EVENT:
    case NEAP_TIMED_OUT:
      return absl::StatusCode::kDeadlineExceeded;
    case NEAP_CANCELLED:
      return absl::StatusCode::kCancelled;
    case NEAP_INVALID_ARGUMENT:
    case NEAP_TOO_LARGE:
    case NEAP_BAD_PROFILE:
    case NEAP_BAD_PLUGIN:
      return absl::StatusCode::kInvalidArgument;
    case NEAP_BAD_COOKIE:
    case NEAP_NOT_ALLOWED:
      return absl::StatusCode::kPermissionDenied;
    case NEAP_INTERNAL:
      return absl::StatusCode::kInternal;
    default:  // The node, its profile or the machine is not in a state for the call.
      return absl::StatusCode::kFailedPrecondition;
  }
}

}  // namespace

absl::Status Fail(neap_status code, const std::string& text) {
  absl::Status status(CanonicalCode(code), text);
  status.SetPayload(kCodeKey, absl::Cord(std::string(1, static_cast<char>(code))));
  return status;
}

absl::Status Forbidden(const std::string& text) {
  absl::Status status = Fail(NEAP_NO_DEVICE, text);
  status.SetPayload(kForbiddenKey, absl::Cord());
  return status;
}

bool IsForbidden(const absl::Status& status) {
  return status.GetPayload(kForbiddenKey).has_value();
}

neap_status CodeOf(const absl::Status& status) {
  if (status.ok()) return NEAP_OK;
  const auto payload = status.GetPayload(kCodeKey);
  return payload ? static_cast<uint8_t>((*payload)[0]) : neap_status{NEAP_INTERNAL};
}

std::string ErrnoText(int error) { return std::generic_category().message(error); }

std::string Printable(std::string_view text, size_t limit) {
  std::string result(text.substr(0, limit));
  for (char& c : result) {
    if (c < ' ' || c > '~') c = '?';
  }
  return result;
}

}  // namespace neap::core
