// Checks a document against the schema in profile.proto, by reflection.
#ifndef NEAP_DEPLOY_READER_H_
#define NEAP_DEPLOY_READER_H_

#include <map>
#include <set>
#include <string>
#include <vector>

#include "deploy/document.h"
#include "deploy/problems.h"
#include "deploy/profile.pb.h"
#include "plugins/plugin_set.h"

namespace neap::deploy {

struct KeyDefinition {
  std::string name;  // Dotted.
  const schema::Key* key;
};

// Every key of the schema, sections included, each section before its keys. "N" stands for a
// port's number.
std::vector<KeyDefinition> ListKeys();

// What a document says, with the defaults filled in. Whole only if no problem was found.
struct Reading {
  Place PlaceOf(const std::string& key) const {
    const auto found = places.find(key);
    return found != places.end() ? found->second : Place();
  }

  schema::Profile profile;
  core::ByEnum<plugins::Role, plugins::Choice> plugins;  // Null where refused.
  std::map<std::string, Place> places;                   // Of the keys that were given.
  std::set<std::string> refused;  // Keys, and their sections, that have a problem.
  std::map<std::string, std::vector<std::string>> fixed;  // What no reload may change, by key.
  std::string yaml;
};

// Loads the plugins, to learn their options. A path is relative to the file that holds it.
Reading ReadProfile(const Value& root, Problems& problems);

}  // namespace neap::deploy

#endif  // NEAP_DEPLOY_READER_H_
