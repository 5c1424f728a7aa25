#include "deploy/machine.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <optional>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/base.h"

namespace neap::deploy {
namespace {

using Words = std::vector<std::string>;

// None if the file cannot be read.
Words LinesOf(const std::string& path) {
  Words lines;
  std::ifstream file(path);
  try {
    file.exceptions(std::ios::badbit);  // Or an exhausted heap would pass for the end of the file.
    for (std::string line; std::getline(file, line);) lines.push_back(line);
  } catch (const std::ios::failure&) {
    lines.clear();
  }
  return lines;
}

std::optional<size_t> NumberIn(const std::string& path) {
  const Words lines = LinesOf(path);
  size_t number = 0;
  if (lines.empty() || !absl::SimpleAtoi(lines.front(), &number)) return std::nullopt;
  return number;
}

bool ListsMemory(const std::string& controllers) {
  return absl::StrContains("," + controllers + ",", ",memory,");
}

// The process's cgroup in the hierarchy of version 2, or in that of version 1 for memory.
std::optional<std::string> OwnCgroup(const std::string& root, bool unified) {
  for (const std::string& line : LinesOf(root + "/proc/self/cgroup")) {
    const Words fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() == 3 && (unified ? fields[1].empty() : ListsMemory(fields[1])))
      return fields[2];
  }
  return std::nullopt;
}

std::string Unescaped(const std::string& field) {
  std::string text;
  return absl::CUnescape(field, &text) ? text : field;
}

// For one line of mountinfo. A container may have mounted only its own part of the hierarchy.
void LowerToMount(const std::string& root, const std::string& line, MemoryLimit& limit) {
  const Words fields = absl::StrSplit(line, ' ');
  const auto dash = std::ranges::find(fields, "-");
  if (dash - fields.begin() < 6 || fields.end() - dash < 4) return;
  const bool unified = dash[1] == "cgroup2";
  if (!unified && !(dash[1] == "cgroup" && ListsMemory(dash[3]))) return;
  const std::optional<std::string> own = OwnCgroup(root, unified);
  const std::string top(absl::StripSuffix(Unescaped(fields[3]), "/"));
  if (!own || !(*own + "/").starts_with(top + "/") || absl::StrContains(*own + "/", "/../")) return;

  std::string below(absl::StripSuffix(own->substr(top.size()), "/"));
  for (;; below.resize(below.rfind('/'))) {
    const std::string directory = root + Unescaped(fields[4]) + below;
    const std::optional<size_t> bytes =
        NumberIn(directory + (unified ? "/memory.max" : "/memory.limit_in_bytes"));
    if (bytes && *bytes < limit.bytes) limit = {*bytes, directory};
    if (below.empty()) return;
  }
}

}  // namespace

std::string MemoryLimit::Judge(size_t budget) const {
  return absl::StrCat("budget: ", budget / core::kMiB, " MiB of ",
                      cgroup.empty() ? "this machine's " : "this cgroup's limit of ",
                      bytes / core::kMiB, " MiB", cgroup.empty() ? "" : " (" + cgroup + ")",
                      budget <= bytes ? ""
                                      : "; under load the kernel will kill the process, so lower "
                                        "memory.budget, or make it a share such as 25%");
}

MemoryLimit ReadMemoryLimit(const std::string& root) {
  MemoryLimit limit{.bytes = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * core::SystemPageSize()};
  for (const std::string& line : LinesOf(root + "/proc/self/mountinfo"))
    LowerToMount(root, line, limit);
  return limit;
}

size_t ReadHugePageSize(const std::string& root) {
  const std::string directory = root + "/sys/kernel/mm/transparent_hugepage";
  const Words modes = LinesOf(directory + "/enabled");
  if (modes.empty() || absl::StrContains(modes.front(), "[never]")) return 0;
  const size_t size = NumberIn(directory + "/hpage_pmd_size").value_or(0);
  return std::has_single_bit(size) ? size : 0;
}

}  // namespace neap::deploy
