// Loads the plugins that a profile names, and checks their options.
#ifndef NEAP_PLUGINS_PLUGIN_SET_H_
#define NEAP_PLUGINS_PLUGIN_SET_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/memory/pools.h"

namespace neap::plugins {

enum class Role : uint8_t { kPages, kRecords, kChunks, kRing, kCount };

enum class OptionType : uint8_t { kCount, kBytes, kNanoseconds, kFlag };

// An option as its plugin declares it.
struct OptionSpec {
  std::string name;
  OptionType type = OptionType::kCount;
  uint64_t default_value = 0;
  uint64_t min = 0;
  uint64_t max = 0;
  bool live = false;  // A running pool can take up another value.
};

using OptionValues = std::map<std::string, uint64_t>;  // Missing ones take their defaults.

struct OptionError {
  std::string option;
  std::string text;
};

// A shared object with a valid table. It stays loaded while this, or any pool made from it, lives.
// Immutable, so any thread may use it.
class Plugin {
 public:
  // Looks for `name`.so in `directories`, then beside the library. Fails with NEAP_BAD_PLUGIN.
  static absl::StatusOr<std::shared_ptr<const Plugin>> Load(
      const std::string& name, Role role, const std::vector<std::string>& directories);

  virtual ~Plugin() = default;

  virtual std::string Describe() const = 0;  // Its file, version and role, in one line.
  virtual const std::vector<OptionSpec>& options() const = 0;
  // Checks ranges, and the rules between options that only the plugin knows.
  virtual std::vector<OptionError> Check(const OptionValues& values) const = 0;
};

struct Choice {
  std::shared_ptr<const Plugin> plugin;
  OptionValues options;  // Check() has passed them.
};

std::shared_ptr<const core::PoolFactory> NewPoolFactory(const core::ByEnum<Role, Choice>& choices);

}  // namespace neap::plugins

#endif  // NEAP_PLUGINS_PLUGIN_SET_H_
