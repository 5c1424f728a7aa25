// Reads the files that `security.key_file` names. No problem that it reports quotes their content.
#ifndef NEAP_DEPLOY_KEYS_H_
#define NEAP_DEPLOY_KEYS_H_

#include <cstddef>
#include <string>
#include <vector>

#include "core/base/config.h"
#include "deploy/problems.h"
#include "deploy/profile.h"
#include "deploy/reader.h"

namespace neap::deploy {

// Up to `most` bytes of a file.
absl::StatusOr<std::string> ReadStart(const std::string& path, size_t most);

// As far as they can be read, and without those that have been removed.
std::vector<ListedKey> ListKeyFiles(const Reading& reading);

// Also refuses a profile that listens beyond loopback without a key, unless it says so.
std::vector<core::Key> ReadKeys(const Reading& reading, Problems& problems);

}  // namespace neap::deploy

#endif  // NEAP_DEPLOY_KEYS_H_
