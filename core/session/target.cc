#include "core/session/target.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace neap::core {
namespace {

constexpr size_t kMaxHostSize = 255;

// A mistyped number must not be waited for as a name that does not exist yet.
bool IsHostName(std::string_view host) {
  const auto fits = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
  };
  return host.size() <= kMaxHostSize && std::ranges::all_of(host, fits) &&
         host.find_first_not_of("0123456789.") != std::string_view::npos;
}

absl::StatusOr<Target::Entry> ParseEntry(const std::string& text) {
  const size_t colon = text.rfind(':');
  const std::string host = text.substr(0, colon);
  if (colon != std::string::npos && IsHostName(host)) {
    const absl::StatusOr<Address> port = Address::Parse("0.0.0.0" + text.substr(colon));
    if (port.ok()) return Target::Entry{host, *port};
  } else if (colon != std::string::npos && host.find_first_of("[:") == std::string::npos &&
             !Address::Parse(host + ":1").ok()) {
    return Fail(
        NEAP_INVALID_ARGUMENT,
        absl::StrCat("\"", Printable(text, 80), "\" is not an address: its host is neither a ",
                     "name nor a number; write it as store.example:18700 or 192.0.2.1:18700"));
  }
  const absl::StatusOr<Address> numeric = Address::Parse(text);
  if (!numeric.ok()) return numeric.status();
  return Target::Entry{{}, *numeric};
}

}  // namespace

absl::StatusOr<Target> Target::Parse(std::string_view text) {
  Target target{.text = std::string(text)};
  for (const absl::string_view part : absl::StrSplit(target.text, ',')) {
    const std::string each(absl::StripAsciiWhitespace(part));
    absl::StatusOr<Entry> entry = ParseEntry(each);
    if (!entry.ok()) return entry.status();
    if (entry->address.port() == 0) {
      return Fail(NEAP_INVALID_ARGUMENT,
                  "cannot connect to " + each + "; name the port that it listens on");
    }
    if (target.entries.size() == kMaxAddresses)
      return Fail(NEAP_INVALID_ARGUMENT, "the list has over 32 addresses; name fewer");
    target.entries.push_back(*std::move(entry));
  }
  return target;
}

}  // namespace neap::core
