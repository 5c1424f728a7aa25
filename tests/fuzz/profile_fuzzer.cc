// Profiles, and after a line of "--set" one setting a line. Each is refused with lines of plain
// text, or its effective profile reads back as itself. No key's secret is ever shown.
//
// An input can name any path. So the reader's fopen() sees only a temporary directory, and its
// dlopen() only the bundled plugins.
#include <cerrno>
#include <filesystem>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "deploy/profile.h"
#include "plugins/test_pools.h"

namespace neap::deploy {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSecret = "a-secret-that-no-input-will-ever-guess";

class Sandbox {
 public:
  Sandbox() {
    std::string name = fs::temp_directory_path() / "neap-fuzz-XXXXXX";
    NEAP_ASSERT(mkdtemp(name.data()) != nullptr);
    directory_ = fs::canonical(name);
    std::ofstream(directory_ / "a.key") << kSecret << "\n";
    std::ofstream(directory_ / "same.key") << kSecret;
    std::ofstream(directory_ / "b.key") << kSecret << "-either";
    std::ofstream(directory_ / "short.key") << "short";
  }
  ~Sandbox() {
    std::error_code ignored;
    fs::remove_all(directory_, ignored);
  }

  absl::StatusOr<Settings> Load(const std::string& text, std::vector<std::string> settings) const {
    const fs::path path = directory_ / "profile.yaml";
    std::ofstream(path) << text;
    settings.push_back("plugin_path=" + plugins_.string());
    active = this;
    absl::StatusOr<Settings> result = LoadProfile(path.c_str(), settings);
    active = nullptr;
    return result;
  }

  bool HasFile(const fs::path& path) const { return path.parent_path() == directory_; }
  bool HasPlugin(const fs::path& path) const { return path.parent_path() == plugins_; }

  // libFuzzer opens files too, between inputs.
  static inline const Sandbox* active = nullptr;

 private:
  fs::path directory_;
  const fs::path plugins_ = fs::absolute(plugins::TestPluginDirectory());
};

void Check(const std::string& input) {
  // libFuzzer learns the secret from the comparison below, and an error may quote its input.
  if (absl::StrContains(input, "that-no-input")) return;
  static const Sandbox sandbox;
  static const auto loaded = plugins::TestPools();  // Or each input would load them anew.
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(input, absl::MaxSplits("--set\n", 1));
  const absl::StatusOr<Settings> result =
      sandbox.Load(parts.first, absl::StrSplit(parts.second, '\n', absl::SkipEmpty()));

  const std::string text = result.ok() ? result->yaml : std::string(result.status().message());
  NEAP_ASSERT(!absl::StrContains(text, kSecret));
  if (!result.ok()) {
    NEAP_ASSERT(core::CodeOf(result.status()) == NEAP_BAD_PROFILE);
    for (const std::string& line : std::vector<std::string>(absl::StrSplit(text, '\n'))) {
      NEAP_ASSERT(!line.empty() && line == core::Printable(line, line.size()));
    }
    return;
  }
  const core::Config& config = result->core;
  NEAP_ASSERT(!result->listen.empty() && !result->transports.empty());
  NEAP_ASSERT(config.flow_window <= config.peer_window && config.max_message_size < config.budget);
  NEAP_ASSERT(config.link_timeout > core::Duration::zero() &&
              config.link_timeout <= config.peer_timeout);
  for (const core::Address& address : result->listen) {
    NEAP_ASSERT(address.is_loopback() || !config.keys.empty() || config.certificates ||
                absl::StrContains(text, "allow_anyone: true"));
  }
  const absl::StatusOr<Settings> again = sandbox.Load(text, {});
  NEAP_ASSERT(again.ok() && again->yaml == text);
}

}  // namespace
}  // namespace neap::deploy

extern "C" {

FILE* __real_fopen(const char* path, const char* mode);
void* __real_dlopen(const char* path, int flags);

FILE* __wrap_fopen(const char* path, const char* mode) {
  const auto* sandbox = neap::deploy::Sandbox::active;
  if (sandbox == nullptr || sandbox->HasFile(path)) return __real_fopen(path, mode);
  errno = ENOENT;
  return nullptr;
}

void* __wrap_dlopen(const char* path, int flags) {
  const auto* sandbox = neap::deploy::Sandbox::active;
  NEAP_ASSERT(sandbox == nullptr || sandbox->HasPlugin(path));
  return __real_dlopen(path, flags);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  neap::deploy::Check({reinterpret_cast<const char*>(data), size});
  return 0;
}
}
