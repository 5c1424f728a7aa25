// Reads the files that `security.key_file` names. No problem that it reports quotes their content.
#ifndef NEAP_DEPLOY_KEYS_H_
#define NEAP_DEPLOY_KEYS_H_

#include <vector>

#include "core/base/config.h"
#include "deploy/problems.h"
#include "deploy/reader.h"

namespace neap::deploy {

// Also refuses a profile that listens beyond loopback without a key, unless it says so.
std::vector<core::Key> ReadKeys(const Reading& reading, Problems& problems);

}  // namespace neap::deploy

#endif  // NEAP_DEPLOY_KEYS_H_
