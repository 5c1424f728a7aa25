// Knows which file each of a node's keys came from, so that a reload which is refused can still
// revoke keys, and can say which are left. Owner thread only.
#ifndef NEAP_API_KEY_FILES_H_
#define NEAP_API_KEY_FILES_H_

#include <string>
#include <vector>

#include "core/engine/engine.h"
#include "deploy/profile.h"

namespace neap::api {

class KeyFiles {
 public:
  explicit KeyFiles(const deploy::Settings& settings);

  // Revokes the keys that are not listed. One whose file is listed and cannot be read stays.
  // Returns the files of those that have gone, as a text, which is empty if none has.
  std::string RevokeUnlisted(const std::vector<deploy::ListedKey>& listed, core::Engine& engine);
  // The end of a message about a refused reload. Empty for a node that asks for no proof.
  std::string Describe(const core::Keyring& keys) const;

 private:
  std::vector<deploy::ListedKey> in_force_;
};

}  // namespace neap::api

#endif  // NEAP_API_KEY_FILES_H_
