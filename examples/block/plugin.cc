// The nbdkit plugin: nbdkit's callbacks, on one RemoteVolume that all NBD connections share.
#define NBDKIT_API_VERSION 2
#define THREAD_MODEL NBDKIT_THREAD_MODEL_PARALLEL
#include <nbdkit-plugin.h>

#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "examples/block/remote_volume.h"

namespace block {
namespace {

constexpr const char* kHelp =
    "server=<HOST:PORT>  (required) Where `neap-block serve` listens.\n"
    "profile=<FILE>      A YAML profile, instead of the default.\n"
    "set=<KEY=VALUE>     Overrides one dotted key of it; may be repeated.\n"
    "timeout=<SECONDS>   How long a live server may take over a request (120).";

// nbdkit gives most callbacks no context. These change only while it runs no request.
struct {
  std::string server;
  std::string profile_path;
  std::vector<std::string> settings;
  unsigned timeout_seconds = 120;
  std::optional<neap::Profile> profile;
  // Never destroyed at exit(), which nbdkit may call while requests are under way.
  RemoteVolume* volume = nullptr;
} plugin_state;

// Turns what `work` throws into nbdkit's kind of error, since no exception may reach C.
template <typename Work>
int Guard(Work work) noexcept {
  int number = EIO;
  try {
    work();
    return 0;
  } catch (const IoError& error) {
    nbdkit_error("%s", error.what());
    number = error.number;
  } catch (const std::bad_alloc&) {
    nbdkit_error("out of memory");
    number = ENOMEM;
  } catch (const std::exception& error) {
    nbdkit_error("%s", error.what());
  }
  nbdkit_set_error(number);
  return -1;
}

void SetOnce(std::string& parameter, const std::string& key, const char* value) {
  if (!parameter.empty()) throw std::invalid_argument(key + "= is given twice; give it once");
  parameter = value;
}

int Configure(const char* name, const char* value) {
  return Guard([&] {
    const std::string key = name;
    if (*value == '\0') throw std::invalid_argument(key + "= is empty; give it a value");
    if (key == "server") {
      SetOnce(plugin_state.server, key, value);
    } else if (key == "profile") {
      SetOnce(plugin_state.profile_path, key, value);
    } else if (key == "set") {
      plugin_state.settings.emplace_back(value);
    } else if (key != "timeout") {
      throw std::invalid_argument("there is no parameter " + key +
                                  "=; use server=, profile=, set= or timeout=");
    } else if (nbdkit_parse_unsigned(name, value, &plugin_state.timeout_seconds) < 0 ||
               plugin_state.timeout_seconds == 0) {
      throw std::invalid_argument("timeout= takes a whole number of seconds, from 1 on");
    }
  });
}

void Log(neap::LogLevel level, std::string_view line) {
  // What Neap only warns of it also mends, and a request that fails has an error of its own.
  const auto print = level == neap::LogLevel::kError ? nbdkit_error : nbdkit_debug;
  print("%.*s", static_cast<int>(line.size()), line.data());
}

RemoteVolume* NewVolume(const neap::Profile& profile) {
  return new RemoteVolume(neap::Node::Open(profile, {.log = Log}).value(), plugin_state.server,
                          std::chrono::seconds(plugin_state.timeout_seconds));
}

// This runs before nbdkit leaves its directory and its terminal, so mistakes are looked for here.
int CompleteConfiguration() {
  return Guard([] {
    if (plugin_state.server.empty()) {
      throw std::invalid_argument("server= is missing; give the HOST:PORT that neap-block prints");
    }
    std::vector<std::string> settings = plugin_state.settings;
    plugin_state.profile = neap::Profile::Load(plugin_state.profile_path, settings).value();
    // The trial leaves RDMA alone, since a device that was opened here is of no use after the fork.
    settings.emplace_back("transports=[tcp]");
    delete NewVolume(neap::Profile::Load(plugin_state.profile_path, settings).value());
  });
}

// A node belongs to the process that opened it.
int AfterFork() {
  return Guard([] { plugin_state.volume = NewVolume(*plugin_state.profile); });
}

void CleanUp() { delete std::exchange(plugin_state.volume, nullptr); }

void DumpPlugin() { std::printf("neap_version=%s\n", neap_version()); }

void* Open(int /*readonly*/) {
  RemoteVolume::User* user = nullptr;
  Guard([&] { user = new RemoteVolume::User(*plugin_state.volume); });
  return user;
}

void Close(void* user) { delete static_cast<RemoteVolume::User*>(user); }

int64_t GetSize(void* user) {
  return static_cast<int64_t>(static_cast<RemoteVolume::User*>(user)->volume_size());
}

uint32_t FlagsOf(uint32_t flags) {
  return ((flags & NBDKIT_FLAG_FUA) != 0 ? kThenFlush : 0) |
         ((flags & NBDKIT_FLAG_MAY_TRIM) != 0 ? kMayTrim : 0);
}

int Read(void*, void* into, uint32_t count, uint64_t offset, uint32_t) {
  return Guard([&] { plugin_state.volume->Read(offset, {static_cast<std::byte*>(into), count}); });
}

int Write(void*, const void* from, uint32_t count, uint64_t offset, uint32_t flags) {
  const neap::Bytes bytes(static_cast<const std::byte*>(from), count);
  return Guard([&] { plugin_state.volume->Write(offset, bytes, FlagsOf(flags)); });
}

int Flush(void*, uint32_t) {
  return Guard([] { plugin_state.volume->Flush(); });
}

int Trim(void*, uint32_t count, uint64_t offset, uint32_t flags) {
  return Guard([&] { plugin_state.volume->Trim(offset, count, FlagsOf(flags)); });
}

int Zero(void*, uint32_t count, uint64_t offset, uint32_t flags) {
  return Guard([&] { plugin_state.volume->Zero(offset, count, FlagsOf(flags)); });
}

nbdkit_plugin plugin = {
    .name = "neap",
    .longname = "nbdkit Neap plugin",
    .version = neap_version(),
    .description = "Serves the volume of a neap-block server, over RDMA, shared memory or TCP.",
    .config = Configure,
    .config_complete = CompleteConfiguration,
    .config_help = kHelp,
    .open = Open,
    .close = Close,
    .get_size = GetSize,
    .dump_plugin = DumpPlugin,
    .can_fua = [](void*) { return NBDKIT_FUA_NATIVE; },
    .pread = Read,
    .pwrite = Write,
    .flush = Flush,
    .trim = Trim,
    .zero = Zero,
    .magic_config_key = "server",
    .can_multi_conn = [](void*) { return 1; },
    .after_fork = AfterFork,
    .cleanup = CleanUp,
};

}  // namespace
}  // namespace block

NBDKIT_REGISTER_PLUGIN(block::plugin)
