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

// hns-dca, mlx5-dbr, mlx5-icm and that ring. Aborts if a plugin or an option is wrong.
std::shared_ptr<const core::PoolFactory> TestPools(
    const std::string& ring = "nsge", const std::map<Role, OptionValues>& options = {});

}  // namespace neap::plugins

#endif  // NEAP_PLUGINS_TEST_POOLS_H_
