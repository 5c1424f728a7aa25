// The `neap-block` command.
#include <csignal>
#include <cstdint>
#include <string>

#include "examples/block/server.h"
#include "examples/block/volume.h"
#include "tools/neap/command_line.h"

namespace block {
namespace {

namespace cli = neap::cli;

struct Arguments {
  std::string file;
  uint64_t size = 0;
  uint64_t break_links_every = 0;
};

Server Bind(neap::Node& node, Volume& volume, const Arguments& arguments) {
  try {
    return {node, volume, arguments.break_links_every};
  } catch (const neap::Error& error) {
    throw cli::UsageError(error.what());  // The profile leaves no room for the port.
  }
}

int Serve(const cli::ProfileOptions& profile, const Arguments& arguments) {
  if (arguments.size == 0) throw cli::UsageError("--size is 0; give the volume's, such as 10GiB");
  cli::RaiseDescriptorLimit();
  neap::Node node = cli::OpenNode(profile.Load());
  Volume volume(arguments.file, arguments.size);
  Server server = Bind(node, volume, arguments);
  const cli::StopSignal stop(node);
  const cli::ReloadSignal reload(node, profile);
  cli::ListenAndAnnounce(node);
  server.Run([&] {
    reload.Serve();
    return stop.requested();
  });
  return cli::kExitSuccess;
}

int Main(int argc, char** argv) {
  // Passing `ulimit -f` is then an error like a full disk, and not the end of the process.
  std::signal(SIGXFSZ, SIG_IGN);

  Arguments arguments;
  cli::CommandLine line("neap-block", "A network block device on Neap; its client is in nbdkit");
  CLI::App& serve =
      line.Add("serve", "Serve a volume, until SIGTERM or SIGINT",
               [&](const cli::ProfileOptions& profile) { return Serve(profile, arguments); });
  serve.add_option("--file", arguments.file, "Where the volume is kept; made if need be")
      ->type_name("FILE")
      ->required()
      ->check(cli::CommandLine::NotEmpty());
  cli::AddSize(serve, "--size", arguments.size, cli::kMaxSize,
               "The volume's size, which a file that exists must have")
      ->default_str("")
      ->required();
  cli::AddSize(serve, "--break-links-every", arguments.break_links_every, cli::kMaxSize,
               "A drill: break a busy link each time that this much data has passed; 0 is never");
  return line.Main(argc, argv);
}

}  // namespace
}  // namespace block

int main(int argc, char** argv) { return block::Main(argc, argv); }
