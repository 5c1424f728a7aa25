// A profile that has the key `extends: FILE` is laid over that one.
#ifndef NEAP_DEPLOY_INHERITANCE_H_
#define NEAP_DEPLOY_INHERITANCE_H_

#include <optional>
#include <string>

#include "deploy/document.h"
#include "deploy/problems.h"

namespace neap::deploy {

// As ReadDocument(). The result has no `extends`, and each value knows its own file.
std::optional<Value> ReadWithBases(const std::string& path, Problems& problems);

}  // namespace neap::deploy

#endif  // NEAP_DEPLOY_INHERITANCE_H_
