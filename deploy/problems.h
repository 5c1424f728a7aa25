// All that is wrong with a profile, collected so that it can be reported in one go.
#ifndef NEAP_DEPLOY_PROBLEMS_H_
#define NEAP_DEPLOY_PROBLEMS_H_

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "core/base/status.h"

namespace neap::deploy {

// Where a value came from: a setting, a line of a file, or else the defaults.
struct Place {
  int line = 0;         // From 1.
  std::string setting;  // Its key.
  std::string file;     // Of the line.
};

class Problems {
 public:
  explicit Problems(std::string file) : file_(std::move(file)) {}

  // `key` is dotted, and may be empty. `text` gives the cause and the fix.
  void Add(const Place& place, const std::string& key, const std::string& text);

  size_t count() const { return problems_.size(); }

  // NEAP_BAD_PROFILE with a line for each: those of extended files, the file's own from the top,
  // and then the settings'.
  absl::Status ToStatus() const;

 private:
  std::string file_;
  std::vector<std::pair<int, std::string>> problems_;  // Each with its rank.
};

// The user's own words, safe to show in one line.
std::string Quote(const std::string& text);

// The candidate that `word` is probably a misspelling of, or "". A dotted candidate also matches
// by its last part.
std::string Nearest(const std::string& word, const std::vector<std::string>& candidates);

inline std::string JoinKey(const std::string& section, const std::string& name) {
  return section.empty() ? name : section + "." + name;
}

}  // namespace neap::deploy

#endif  // NEAP_DEPLOY_PROBLEMS_H_
