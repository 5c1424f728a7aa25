// The options and the parsing that Neap's commands share. CLI11 is slow to compile, so include this
// only from a program's main file.
#ifndef NEAP_TOOLS_NEAP_COMMAND_LINE_H_
#define NEAP_TOOLS_NEAP_COMMAND_LINE_H_

#include <cstdint>
#include <functional>
#include <iostream>
#include <map>
#include <string>
#include <utility>

#include "CLI/CLI.hpp"
#include "tools/neap/cli.h"

namespace neap::cli {

inline constexpr uint64_t kMaxSize = uint64_t{1} << 50;

// CLI11 would read such a number as octal.
inline CLI::Validator NoLeadingZero() {
  return {[](const std::string& text) {
            const bool octal =
                text.size() > 1 && text[0] == '0' && text[1] >= '0' && text[1] <= '9';
            return octal ? "a leading zero is ambiguous; leave it out" : "";
          },
          ""};
}

// CLI11 wraps a negative number round, and only a `max` below 2^63 catches that.
template <typename Number>
CLI::Option* AddNumber(CLI::App& command, const std::string& name, Number& number, uint64_t min,
                       uint64_t max, const std::string& help) {
  return command.add_option(name, number, help)
      ->type_name("N")
      ->check(NoLeadingZero())
      ->check(CLI::Range(min, max).description(""))
      ->capture_default_str();
}

// A whole number, with the units of a profile.
inline CLI::Option* AddSize(CLI::App& command, const std::string& name, uint64_t& size,
                            uint64_t max, const std::string& help) {
  std::map<std::string, uint64_t> units = {{"b", 1}};
  uint64_t binary = 1;
  uint64_t decimal = 1;
  for (const std::string prefix : {"k", "m", "g", "t"}) {
    units[prefix] = units[prefix + "i"] = units[prefix + "ib"] = binary *= 1024;
    units[prefix + "b"] = decimal *= 1000;
  }
  return AddNumber(command, name, size, 0, max, help)
      ->type_name("BYTES")
      ->transform(CLI::AsNumberWithUnit(units).description(""))
      ->transform(NoLeadingZero());  // The last transform runs first.
}

// A program made of subcommands, each of which takes --profile and --set.
class CommandLine {
 public:
  CommandLine(const std::string& name, const std::string& description) : app_(description, name) {
    app_.set_version_flag("--version", name + " " + neap_version());
  }

  // Add the command's own options to the result. `run` returns the exit status.
  CLI::App& Add(const std::string& name, const std::string& description,
                std::function<int(const ProfileOptions&)> run) {
    CLI::App* command = app_.add_subcommand(name, description);
    command->add_option("--profile", profile_.path, "A YAML profile, instead of the default")
        ->type_name("FILE")
        ->check(NotEmpty());
    command->add_option("--set", profile_.settings, "Overrides one dotted key; may be repeated")
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false);
    commands_[command] = std::move(run);
    return *command;
  }

  // For a path, since an unset shell variable must not quietly select a default.
  static CLI::Validator NotEmpty() {
    return {[](const std::string& text) { return text.empty() ? "it is empty" : ""; }, ""};
  }

  // Parses, runs the chosen command, and returns the exit status.
  int Main(int argc, char** argv) {
    try {
      app_.require_subcommand(0, 1)->parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? kExitSuccess : kExitUsage;
    }
    if (app_.get_subcommands().empty()) {
      std::cerr << app_.help();
      return kExitUsage;
    }
    return Run([&] { return commands_.at(app_.get_subcommands().front())(profile_); });
  }

 private:
  CLI::App app_;
  ProfileOptions profile_;
  std::map<const CLI::App*, std::function<int(const ProfileOptions&)>> commands_;
};

}  // namespace neap::cli

#endif  // NEAP_TOOLS_NEAP_COMMAND_LINE_H_
