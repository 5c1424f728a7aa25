#include "core/base/status.h"

#include <system_error>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"

namespace neap::core {
namespace {

constexpr absl::string_view kCodeKey = "neap.status";

}  // namespace

absl::Status Fail(neap_status code, const std::string& text) {
  absl::Status status = absl::UnknownError(text);
  status.SetPayload(kCodeKey, absl::Cord(std::to_string(code)));
  return status;
}

neap_status CodeOf(const absl::Status& status) {
  if (status.ok()) return NEAP_OK;
  const auto payload = status.GetPayload(kCodeKey);
  neap_status code = NEAP_INTERNAL;
  return payload && absl::SimpleAtoi(std::string(*payload), &code) ? code : NEAP_INTERNAL;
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
