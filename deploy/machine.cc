#include "deploy/machine.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <fstream>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/base.h"
#include "core/base/status.h"

namespace neap::deploy {
namespace {

using Words = std::vector<std::string>;

// Reads the kernel's files, and remembers one that is there but cannot be read.
class Files {
 public:
  explicit Files(std::string root) : root_(std::move(root)) {}

  const std::string& root() const { return root_; }
  const std::string& trouble() const { return trouble_; }

  // Only those with `text` in them, since a machine may have thousands of mounts.
  Words LinesOf(const std::string& path, const char* text = "", bool needed = false) {
    Words lines;
    std::ifstream file(root_ + path);
    try {
      file.exceptions(std::ios::badbit);  // Or an exhausted heap would pass for the file's end.
      for (std::string line; std::getline(file, line);) {
        if (absl::StrContains(line, text)) lines.push_back(line);
      }
      if (file.is_open() || (errno == ENOENT && !needed)) return lines;
    } catch (const std::ios::failure&) {  // NOLINT(bugprone-empty-catch): errno has the cause.
    }
    trouble_ = "cannot read " + path + ": " + core::ErrnoText(errno);
    return {};
  }

  std::optional<size_t> NumberIn(const std::string& path) {
    const Words lines = LinesOf(path);
    size_t number = 0;
    if (lines.empty() || !absl::SimpleAtoi(lines.front(), &number)) return std::nullopt;
    return number;
  }

 private:
  const std::string root_;
  std::string trouble_;
};

bool ListsMemory(absl::string_view controllers) {
  return absl::StrContains(absl::StrCat(",", controllers, ","), ",memory,");
}

// The process's cgroup in the hierarchy of version 2, or in that of version 1 for memory.
std::optional<std::string> OwnCgroup(Files& files, bool unified) {
  for (const std::string& line : files.LinesOf("/proc/self/cgroup", unified ? "::" : "memory")) {
    const Words fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() == 3 && (unified ? fields[1].empty() : ListsMemory(fields[1])))
      return fields[2];
  }
  return std::nullopt;
}

std::string Unescaped(absl::string_view field) {
  std::string text;
  return absl::CUnescape(field, &text) ? text : std::string(field);
}

// For one line of mountinfo. A container may have mounted only its own part of the hierarchy.
void LowerToMount(Files& files, const std::string& line, MemoryLimit& limit) {
  const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ');
  const auto dash = std::ranges::find(fields, "-");
  if (dash - fields.begin() < 6 || fields.end() - dash < 4) return;
  const bool unified = dash[1] == "cgroup2";
  if (!unified && !(dash[1] == "cgroup" && ListsMemory(dash[3]))) return;
  const std::optional<std::string> own = OwnCgroup(files, unified);
  const std::string top(absl::StripSuffix(Unescaped(fields[3]), "/"));
  if (!own || !(*own + "/").starts_with(top + "/") || absl::StrContains(*own + "/", "/../")) return;

  std::string below(absl::StripSuffix(own->substr(top.size()), "/"));
  for (;; below.resize(below.rfind('/'))) {
    const std::string directory = Unescaped(fields[4]) + below;
    const std::optional<size_t> bytes =
        files.NumberIn(directory + (unified ? "/memory.max" : "/memory.limit_in_bytes"));
    if (bytes && *bytes < limit.bytes) limit = {*bytes, files.root() + directory};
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
  Files files(root);
  for (const std::string& line :
       files.LinesOf("/proc/self/mountinfo", " - cgroup", /*needed=*/true)) {
    if (absl::StrContains(line, " - cgroup2 ") || absl::StrContains(line, "memory"))
      LowerToMount(files, line, limit);
  }
  limit.doubt = files.trouble();
  return limit;
}

size_t ReadHugePageSize(const std::string& root) {
  const std::string directory = "/sys/kernel/mm/transparent_hugepage";
  Files files(root);
  const Words modes = files.LinesOf(directory + "/enabled");
  if (modes.empty() || absl::StrContains(modes.front(), "[never]")) return 0;
  const size_t size = files.NumberIn(directory + "/hpage_pmd_size").value_or(0);
  return std::has_single_bit(size) ? size : 0;
}

}  // namespace neap::deploy
