// A plugin's shared object and its table. Immutable, so any thread may use it.
#ifndef NEAP_PLUGINS_LOADER_H_
#define NEAP_PLUGINS_LOADER_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "neap_plugin.h"
#include "plugins/plugin_set.h"

namespace neap::plugins {

const char* NameOf(Role role);

// What is wrong with an instance's answer to `config`, or null.
const char* FaultOf(Role role, const neap_plugin_config& config, const neap_plugin_info& info);

class LoadedPlugin final : public Plugin {
 public:
  // Loads that very file, of any role, and checks its table. Fails with NEAP_BAD_PLUGIN.
  static absl::StatusOr<std::shared_ptr<const LoadedPlugin>> Open(const std::string& path);

  std::string Describe() const override;
  const std::vector<OptionSpec>& options() const override { return options_; }
  std::vector<OptionError> Check(const OptionValues& values) const override;

  const std::string& path() const { return path_; }
  Role role() const { return static_cast<Role>(table_.role - NEAP_PLUGIN_PAGES); }
  const neap_plugin& table() const { return table_; }
  // A value for each option, in the plugin's order.
  std::vector<uint64_t> Resolve(const OptionValues& values) const;
  // This allocates nothing if `resolved` holds an earlier result.
  void Resolve(const OptionValues& values, std::vector<uint64_t>& resolved) const;

 private:
  struct Close {
    void operator()(void* handle) const;
  };

  // Each returns what is wrong, or nothing.
  std::string ReadTable();
  std::string ReadOptions();

  std::string path_;
  std::unique_ptr<void, Close> handle_;
  neap_plugin table_{};
  std::vector<OptionSpec> options_;
};

}  // namespace neap::plugins

#endif  // NEAP_PLUGINS_LOADER_H_
