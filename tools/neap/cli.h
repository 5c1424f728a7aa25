// What Neap's commands share; command_line.h has the part that needs CLI11.
//
// Failures are exceptions, which Run() turns into a line on stderr and an exit status.
#ifndef NEAP_TOOLS_NEAP_CLI_H_
#define NEAP_TOOLS_NEAP_CLI_H_

#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "neap.hpp"

namespace neap::cli {

inline constexpr int kExitSuccess = 0;
inline constexpr int kExitFailure = 1;  // The work failed.
inline constexpr int kExitUsage = 2;    // Bad usage or profile.

class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Returns the command's status. A UsageError or a bad profile gives kExitUsage, and any other
// exception, or results that could not be written, kExitFailure.
int Run(const std::function<int()>& command);

// Writes "PROGRAM: line" to stderr. Any thread.
void Log(std::string_view line);

// --profile and --set.
struct ProfileOptions {
  std::string path;
  std::vector<std::string> settings;

  Profile Load() const { return Profile::Load(path, settings).value(); }
};

// A node that logs to stderr: warnings, and with `verbose` the rest too.
Node OpenNode(const Profile& profile, bool verbose = false);

// Listens, and prints "listening on HOST:PORT" for each address and "metrics on URL" if there are
// any. Create the StopSignal first: whoever reads those lines may signal at once.
void ListenAndAnnounce(Node& node);

// Connects to a command's ADDR, which may be a name or a list.
Peer Connect(Node& node, const std::string& address);

// Lifts the soft limit on descriptors to the hard one.
void RaiseDescriptorLimit();

// While it lives, SIGTERM and SIGINT set a flag and wake the node, which must outlive it. A second
// signal of the same kind ends the process. At most one may exist, on the node's owner thread.
class StopSignal {
 public:
  explicit StopSignal(Node& node);
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;
  ~StopSignal();

  bool requested() const;  // Any thread.
};

// For a server: while it lives, SIGHUP asks for the profile to be read again. It needs a StopSignal
// for the same node, and likewise at most one may exist.
class ReloadSignal {
 public:
  ReloadSignal(Node& node, ProfileOptions profile);
  ReloadSignal(const ReloadSignal&) = delete;
  ReloadSignal& operator=(const ReloadSignal&) = delete;
  ~ReloadSignal();

  // Between polls. Reloads if that has been asked for, and logs how it went.
  void Serve() const;

 private:
  Node& node_;
  const ProfileOptions profile_;
};

}  // namespace neap::cli

#endif  // NEAP_TOOLS_NEAP_CLI_H_
