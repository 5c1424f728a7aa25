// Turns a profile into what a node is built from.
#ifndef NEAP_DEPLOY_PROFILE_H_
#define NEAP_DEPLOY_PROFILE_H_

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/base/address.h"
#include "core/base/config.h"
#include "core/base/stats.h"
#include "core/base/status.h"
#include "core/memory/pools.h"
#include "transports/shm/options.h"
#include "transports/verbs/options.h"

namespace neap::deploy {

// A plain value; it keeps its plugins loaded.
struct Settings {
  core::Config core;
  std::vector<core::Address> listen;            // Not empty.
  std::vector<core::TransportKind> transports;  // Not empty; best first.
  transports::ShmOptions shm;
  transports::VerbsOptions verbs;
  bool heed_pressure = true;
  std::optional<core::Address> metrics_listen;
  std::shared_ptr<const core::PoolFactory> pools;
  std::vector<std::string> plugins;    // A line about each.
  std::vector<std::string> key_files;  // In the order of `core.keys`.
  std::string private_key_file;
  std::string yaml;                                       // The effective profile, itself valid.
  std::map<std::string, std::vector<std::string>> fixed;  // What no reload may change, by key.
};

struct ListedKey {
  std::string path;
  std::string secret;  // Empty if the file cannot be read as a key.
};
// What `security.key_file` names, also in a profile that is refused. There is no value if the
// profile is so broken that this cannot be told.
using KeyList = std::optional<std::vector<ListedKey>>;

// Reads the file at `path`, unless that is null, and applies `settings`, each "dotted.key=YAML
// value". Fails with NEAP_BAD_PROFILE and one line for each problem. Any thread.
absl::StatusOr<Settings> LoadProfile(const char* path, std::span<const std::string> settings,
                                     KeyList* listed = nullptr);

// NEAP_NEEDS_RESTART, naming each key that a node cannot change on its way from one to the other.
absl::Status CheckReload(const Settings& running, const Settings& wanted);

}  // namespace neap::deploy

#endif  // NEAP_DEPLOY_PROFILE_H_
