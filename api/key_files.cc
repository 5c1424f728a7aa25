#include "api/key_files.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace neap::api {
namespace {

std::string PathsOf(const std::vector<deploy::ListedKey>& keys) {
  return absl::StrJoin(keys, ", ", [](std::string* text, const deploy::ListedKey& key) {
    *text += core::Printable(key.path, key.path.size());
  });
}

}  // namespace

KeyFiles::KeyFiles(const deploy::Settings& settings) {
  for (size_t index = 0; index < settings.key_files.size(); ++index)
    in_force_.push_back({settings.key_files[index], settings.core.keys[index].secret});
}

std::string KeyFiles::RevokeUnlisted(const std::vector<deploy::ListedKey>& listed,
                                     core::Engine& engine) {
  std::vector<deploy::ListedKey> kept;
  std::vector<deploy::ListedKey> revoked;
  std::vector<std::string> secrets;
  for (const deploy::ListedKey& key : in_force_) {
    const bool stays = std::ranges::any_of(listed, [&](const deploy::ListedKey& each) {
      return each.secret.empty() ? each.path == key.path : each.secret == key.secret;
    });
    (stays ? kept : revoked).push_back(key);
    if (stays) secrets.push_back(key.secret);
  }
  std::string text = PathsOf(revoked);
  engine.RevokeKeysExcept(secrets);
  in_force_ = std::move(kept);
  return text;
}

std::string KeyFiles::Describe(const core::Keyring& keys) const {
  if (!keys.guarded()) return {};
  if (in_force_.empty()) {
    return keys.certified() ? ". The old certificate and authorities are still in force, and no key"
                            : ". No key is left in force, so no peer can connect";
  }
  return absl::StrCat(". The keys still in force are those read from ", PathsOf(in_force_),
                      keys.certified() ? ", with the old certificate and authorities" : "");
}

}  // namespace neap::api
