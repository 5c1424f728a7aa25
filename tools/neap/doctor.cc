// `neap doctor`: a profile against this machine.
#include <cstdio>

#include "tools/neap/cli.h"
#include "tools/neap/commands.h"

namespace neap::cli {

int Doctor(const Profile& profile) {
  RaiseDescriptorLimit();  // As the servers do.
  const auto print = [](void* /*context*/, int level, const char* line) {
    const char* word = level == NEAP_LOG_INFO      ? "ok"
                       : level == NEAP_LOG_WARNING ? "warning"
                                                   : "error";
    std::printf("%-8s %s\n", word, line);
  };
  return neap_profile_diagnose(profile.get(), print, nullptr) == NEAP_OK ? kExitSuccess
                                                                         : kExitFailure;
}

}  // namespace neap::cli
