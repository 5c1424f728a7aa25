// neap-plugin-check: holds a plugin to the contract of neap_plugin.h.
#include <getopt.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "plugins/conformance/subject.h"

namespace neap::plugins::conformance {
namespace {

constexpr unsigned kSecondsPerCheck = 60;
constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

constexpr const char* kUsage =
    R"(Usage: neap-plugin-check [--set OPTION=NUMBER]... PLUGIN.so

Runs a Neap memory plugin against a strict host, and prints a line for each check.

  --set OPTION=NUMBER  One of the plugin's options, in bytes, in nanoseconds, or as 0 or 1
  --help               Print this

Exit status: 0 if the plugin conforms, 1 if not, 2 for bad usage.
)";

int BadUsage(const std::string& text) {
  std::fprintf(stderr, "neap-plugin-check: %s\n", text.c_str());
  return kBadUsage;
}

void StartsAtEveryLimit(const Candidate& candidate) {
  const Subject as_given(candidate);
  for (const OptionSpec& option : candidate.plugin.options()) {
    for (const uint64_t value : {option.min, option.max}) {
      Candidate changed = candidate;
      changed.options[option.name] = value;
      if (candidate.plugin.Check(changed.options).empty()) const Subject at_limit(changed);
    }
  }
}

// In a process of its own, so that a crash or a hang is just a failure.
bool Passes(const Check& check, const Candidate& candidate) {
  std::printf("%s: ", check.name);
  std::fflush(stdout);
  const pid_t child = fork();
  if (child == 0) {
    alarm(kSecondsPerCheck);
    check.run(candidate);
    _exit(0);
  }
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) != child) {
    std::printf("FAILED: cannot run the check: %s\n", std::strerror(errno));
    return false;
  }
  if (status == 0) {
    std::puts("ok");
  } else if (WIFSIGNALED(status) && WTERMSIG(status) == SIGALRM) {
    std::printf("FAILED: it did not finish in %u s\n", kSecondsPerCheck);
  } else if (WIFSIGNALED(status)) {
    std::printf("FAILED: it crashed: %s\n", strsignal(WTERMSIG(status)));
  } else if (WEXITSTATUS(status) != kBreachStatus) {
    std::printf("FAILED: it crashed, or exited, with status %d\n", WEXITSTATUS(status));
  }
  return status == 0;
}

int CheckFile(const std::string& path, const OptionValues& options) {
  const auto opened = LoadedPlugin::Open(path);
  if (!opened.ok()) {
    std::fprintf(stderr, "neap-plugin-check: %s\n", std::string(opened.status().message()).c_str());
    return kFailed;
  }
  const LoadedPlugin& plugin = **opened;
  const std::vector<OptionError> errors = plugin.Check(options);
  if (!errors.empty()) return BadUsage(errors[0].option + " " + errors[0].text);

  std::vector<Check> checks =
      plugin.role() == Role::kRing ? RingChecks(plugin) : PoolChecks(plugin);
  checks.push_back({"starts with each option at each limit that it accepts", StartsAtEveryLimit});
  std::printf("%s is a %s plugin\n", path.c_str(), NameOf(plugin.role()));
  size_t passed = 0;
  for (const Check& check : checks) passed += Passes(check, {plugin, options}) ? 1 : 0;
  std::printf("%zu passed, %zu failed\n", passed, checks.size() - passed);
  return passed == checks.size() ? 0 : kFailed;
}

int Main(int argc, char** argv) {
  constexpr std::array<option, 3> kFlags = {{
      {"set", required_argument, nullptr, 's'},
      {"help", no_argument, nullptr, 'h'},
  }};
  OptionValues options;
  for (int flag = 0; (flag = getopt_long(argc, argv, "h", kFlags.data(), nullptr)) != -1;) {
    if (flag == 'h') {
      std::fputs(kUsage, stdout);
      return 0;
    }
    if (flag != 's') return BadUsage("see --help");
    const std::string setting = optarg;
    const size_t equals = setting.find('=');
    if (equals == std::string::npos ||
        !absl::SimpleAtoi(setting.substr(equals + 1), &options[setting.substr(0, equals)])) {
      return BadUsage("--set takes OPTION=NUMBER with no unit, not " + setting);
    }
  }
  if (optind + 1 != argc) return BadUsage("name one plugin's shared object; see --help");
  return CheckFile(argv[optind], options);
}

}  // namespace
}  // namespace neap::plugins::conformance

int main(int argc, char** argv) { return neap::plugins::conformance::Main(argc, argv); }
