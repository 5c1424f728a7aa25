#include "plugins/test_pools.h"

#include <cstdio>
#include <cstdlib>

namespace neap::plugins {
namespace {

[[noreturn]] void Die(const std::string& text) {
  static_cast<void>(std::fprintf(stderr, "TestPools: %s\n", text.c_str()));
  std::abort();
}

}  // namespace

std::string TestPluginDirectory() {
  const char* runfiles = std::getenv("TEST_SRCDIR");
  const char* workspace = std::getenv("TEST_WORKSPACE");
  if (runfiles == nullptr || workspace == nullptr) return "api/neap";
  return std::string(runfiles) + "/" + workspace + "/api/neap";
}

std::shared_ptr<const core::PoolFactory> TestPools(const std::string& ring,
                                                   const std::map<Role, OptionValues>& options,
                                                   const std::string& pages) {
  const core::ByEnum<Role, std::string> names{{pages, "mlx5-dbr", "mlx5-icm", ring}};
  core::ByEnum<Role, Choice> choices;
  for (const Role role : {Role::kPages, Role::kRecords, Role::kChunks, Role::kRing}) {
    // The last is for a test that was started by hand, from the top of the source tree.
    auto plugin = Plugin::Load(names[role], role,
                               {TestPluginDirectory(), "examples/plugin", "bazel-bin/api/neap"});
    if (!plugin.ok()) Die(plugin.status().ToString());
    choices[role] = {*plugin, options.contains(role) ? options.at(role) : OptionValues()};
    for (const OptionError& error : (*plugin)->Check(choices[role].options)) {
      Die(error.option + " " + error.text);
    }
  }
  return NewPoolFactory(choices);
}

}  // namespace neap::plugins
