// The `neap-store` command.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <iostream>
#include <string>

#include "examples/store/client.h"
#include "examples/store/progress_bar.h"
#include "examples/store/server.h"
#include "tools/neap/command_line.h"

namespace store {
namespace {

namespace cli = neap::cli;
namespace fs = std::filesystem;

struct Arguments {
  cli::ProfileOptions profile;
  std::string directory;
  ServerOptions server;
  std::string address;
  std::string file;
  std::string name;
};

Server Bind(neap::Node& node, const Directory& directory, const ServerOptions& options) {
  try {
    return {node, directory, options};
  } catch (const neap::Error& error) {
    throw cli::UsageError(error.what());  // A malformed ADDR, or no such key, or no room for ports.
  }
}

void Serve(const Arguments& arguments) {
  const neap::Profile profile = arguments.profile.Load();
  cli::RaiseDescriptorLimit();
  neap::Node node = cli::OpenNode(profile);
  const Directory directory(arguments.directory);
  Server server = Bind(node, directory, arguments.server);
  if (!server.serves_calls()) {
    cli::Log(
        "memory.budget has no room for the ports for calls, so this server speaks only the first "
        "release's protocol; raise it by 2 MiB and restart");
  }
  const cli::StopSignal stop(node);
  const cli::ReloadSignal reload(node, arguments.profile);
  cli::ListenAndAnnounce(node);
  server.Run([&] {
    reload.Serve();
    return stop.requested();
  });
}

// The node gets no log: an error or the summary says all that matters.
Client Connect(const Arguments& arguments) {
  const neap::Profile profile = arguments.profile.Load();
  neap::Node node = neap::Node::Open(profile).value();
  try {
    return {std::move(node), arguments.address};
  } catch (const neap::Error& error) {
    if (error.status().code() == NEAP_INVALID_ARGUMENT) throw cli::UsageError(error.what());
    throw;
  }
}

std::string Summary(const Client& client, const std::string& name, uint64_t size) {
  return name + ": " + std::to_string(size) + " bytes over " + client.server().transport + ", " +
         std::to_string(client.server().reconnects) + " reconnects\n";
}

void Put(const Arguments& arguments) {
  const File source = arguments.file == "-" ? File(dup(STDIN_FILENO), "standard input")
                                            : File::Open(arguments.file, O_RDONLY);
  Client client = Connect(arguments);
  const uint64_t size = client.Put(source, arguments.name, ProgressBar().callback());
  std::cout << "stored " << Summary(client, arguments.name, size);
}

std::string Download(const Arguments& arguments, const File& target) {
  Client client = Connect(arguments);
  const uint64_t size = client.Get(arguments.name, target, ProgressBar().callback());
  return "fetched " + Summary(client, arguments.name, size);
}

void Get(const Arguments& arguments) {
  if (arguments.file == "-" || arguments.file == "/dev/stdout") {
    Download(arguments, File(dup(STDOUT_FILENO), "standard output"));
    return;
  }
  const fs::file_status old = fs::status(arguments.file);
  if (fs::exists(old) && !fs::is_regular_file(old)) {
    // A device or a FIFO must be written to, not replaced.
    std::cout << Download(arguments, File::Open(arguments.file, O_WRONLY));
    return;
  }
  const fs::path path = fs::weakly_canonical(fs::absolute(arguments.file));
  const File directory = File::Open(path.parent_path(), O_DIRECTORY);
  NewFile target(NewFile::Unnamed{}, directory, arguments.file);
  if (fs::exists(old)) {
    const auto mode = static_cast<mode_t>(old.permissions() & fs::perms::all);
    target.file().Check(fchmod(target.file().fd(), mode), "keep the mode of");
  }
  const std::string summary = Download(arguments, target.file());
  target.Commit(directory, path.filename());
  std::cout << summary;
}

void List(const Arguments& arguments) {
  const std::map<std::string, uint64_t> sizes = Connect(arguments).List();
  for (const auto& [name, size] : sizes) std::cout << size << '\t' << name << '\n';
}

void Delete(const Arguments& arguments) { Connect(arguments).Delete(arguments.name); }

int Main(int argc, char** argv) {
  // Passing `ulimit -f` is then an error like a full disk, and not the end of the process.
  std::signal(SIGXFSZ, SIG_IGN);

  Arguments arguments;
  cli::CommandLine line("neap-store", "A small object store on Neap");
  const auto add = [&](const char* name, const char* help, void (*run)(const Arguments&)) {
    return &line.Add(name, help, [&arguments, run](const cli::ProfileOptions& profile) {
      arguments.profile = profile;
      run(arguments);
      return cli::kExitSuccess;
    });
  };
  const auto require = [](CLI::App* command, const char* name, std::string& value,
                          const char* help) {
    command->add_option(name, value, help)->required()->check(cli::CommandLine::NotEmpty());
  };

  CLI::App* serve = add("serve", "Serve a directory, until SIGTERM or SIGINT", Serve);
  require(serve, "--dir", arguments.directory, "Where the objects are kept; made if need be");
  serve
      ->add_option("--replica", arguments.server.replica,
                   "Confirm a put or a delete only once this server has it too")
      ->type_name("ADDR")
      ->check(cli::CommandLine::NotEmpty());
  serve
      ->add_option(
          "--replica-key", arguments.server.replica_keys,
          "Let only this key of security.key_file use the replication port; may be repeated")
      ->type_name("NAME")
      ->allow_extra_args(false);
  cli::AddNumber(*serve, "--drain-seconds", arguments.server.drain_seconds, 0, UINT16_MAX,
                 "How long transfers may go on after the signal");
  cli::AddSize(
      *serve, "--break-links-every", arguments.server.break_links_every, cli::kMaxSize,
      "A drill: break all busy links each time that this much data has passed; 0 is never");

  CLI::App* put = add("put", "Store a file; success means that it is on the server's disk", Put);
  CLI::App* get = add("get", "Fetch an object into a file", Get);
  CLI::App* list = add("list", "Print the size and name of each object", List);
  CLI::App* remove = add("delete", "Delete an object", Delete);
  for (CLI::App* command : {put, get, list, remove}) {
    require(command, "ADDR", arguments.address,
            "The server, as HOST:PORT or a list of those with commas");
  }
  require(put, "FILE", arguments.file, "What to store; - is standard input");
  for (CLI::App* command : {put, get, remove}) {
    require(command, "NAME", arguments.name, "The object");
  }
  require(get, "FILE", arguments.file, "What to create or replace; - is standard output");
  return line.Main(argc, argv);
}

}  // namespace
}  // namespace store

int main(int argc, char** argv) { return store::Main(argc, argv); }
