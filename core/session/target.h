// Whom a connection is to be made with: the first that answers among some names and addresses.
// A plain value.
#ifndef NEAP_CORE_SESSION_TARGET_H_
#define NEAP_CORE_SESSION_TARGET_H_

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/address.h"

namespace neap::core {

// What a dialler asks of the other end. Either may be empty.
struct Wishes {
  bool empty() const { return role.empty() && expected_name.empty(); }

  std::string role;           // Its first link offers only keys of this name.
  std::string expected_name;  // The listener's certificate must have it.
};

struct Target {
  static constexpr size_t kMaxAddresses = 32;

  struct Entry {
    std::string host;  // Empty if the address is numeric. Otherwise only its port counts.
    Address address;
  };

  // "store.example:18700", or a list such as "a.example:18700, [2001:db8::1]:18700".
  static absl::StatusOr<Target> Parse(std::string_view text);

  std::string text;
  std::vector<Entry> entries;
  // The addresses are tried in order, from the one behind this.
  std::optional<Address> after;
  Wishes wishes;
};

}  // namespace neap::core

#endif  // NEAP_CORE_SESSION_TARGET_H_
