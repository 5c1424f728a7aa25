#include "deploy/problems.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace neap::deploy {
namespace {

constexpr size_t kMaxShown = 80;      // Characters of the user's text.
constexpr size_t kMaxReported = 100;  // Beyond that, the file is not a profile at all.

size_t EditDistance(const std::string& from, const std::string& to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

void Problems::Add(const Place& place, const std::string& key, const std::string& text) {
  std::string line = place.file.empty() || place.file == file_
                         ? file_
                         : core::Printable(place.file, place.file.size());
  int rank = line == file_ ? place.line : place.line + std::numeric_limits<int>::min();
  if (!place.setting.empty()) {
    line = "--set " + core::Printable(place.setting, kMaxShown);
    rank = std::numeric_limits<int>::max();
  } else if (place.line > 0) {
    absl::StrAppend(&line, ":", place.line);
  }
  if (!key.empty() && key != place.setting) {
    absl::StrAppend(&line, ": ", core::Printable(key, kMaxShown));
  }
  problems_.emplace_back(rank, absl::StrCat(line, ": ", text));
}

absl::Status Problems::ToStatus() const {
  if (problems_.empty()) return absl::OkStatus();
  auto sorted = problems_;
  std::stable_sort(sorted.begin(), sorted.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  std::string text;
  for (size_t i = 0; i < std::min(sorted.size(), kMaxReported); ++i) {
    absl::StrAppend(&text, i > 0 ? "\n" : "", sorted[i].second);
  }
  if (sorted.size() > kMaxReported) {
    absl::StrAppend(&text, "\n", file_, ": and ", sorted.size() - kMaxReported, " more");
  }
  return core::Fail(NEAP_BAD_PROFILE, text);
}

std::string Quote(const std::string& text) {
  return absl::StrCat("\"", core::Printable(text, kMaxShown),
                      text.size() > kMaxShown ? "...\"" : "\"");
}

std::string Nearest(const std::string& word, const std::vector<std::string>& candidates) {
  const std::string lower = absl::AsciiStrToLower(word.substr(0, kMaxShown));
  std::string best;
  size_t to_beat = std::max<size_t>(2, lower.size() / 3) + 1;
  for (const std::string& candidate : candidates) {
    const size_t distance =
        std::min(EditDistance(lower, candidate),
                 EditDistance(lower, candidate.substr(candidate.rfind('.') + 1)));
    if (distance < to_beat && distance < lower.size()) {
      best = candidate;
      to_beat = distance;
    }
  }
  return best;
}

}  // namespace neap::deploy
