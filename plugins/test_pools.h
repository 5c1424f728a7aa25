// The bundled plugins, for tests that run under Bazel.
#ifndef NEAP_PLUGINS_TEST_POOLS_H_
#define NEAP_PLUGINS_TEST_POOLS_H_

#include <map>
#include <memory>
#include <string>

#include "core/memory/pools.h"
#include "plugins/plugin_set.h"

namespace neap::plugins {

// Where a test finds the bundled plugins.
std::string TestPluginDirectory();

// Those two, mlx5-dbr and mlx5-icm. Aborts if a plugin or an option is wrong.
std::shared_ptr<const core::PoolFactory> TestPools(const std::string& ring = "nsge",
                                                   const std::map<Role, OptionValues>& options = {},
                                                   const std::string& pages = "hns-dca");

}  // namespace neap::plugins

#endif  // NEAP_PLUGINS_TEST_POOLS_H_
