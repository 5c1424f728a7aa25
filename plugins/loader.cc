#include "plugins/loader.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <climits>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace neap::plugins {
namespace {

// Where the first release's structs end. Later fields are optional, so these never change.
constexpr size_t kMinTableSize = offsetof(neap_plugin, version) + sizeof(void*);
constexpr size_t kMinOptionSize = offsetof(neap_plugin_option, live) + sizeof(bool);

constexpr size_t kMaxNameSize = 64;
constexpr std::string_view kOptionLetters = "abcdefghijklmnopqrstuvwxyz0123456789_";
constexpr std::string_view kNameLetters =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-";

bool IsWord(std::string_view text, std::string_view letters) {
  return !text.empty() && text.size() <= kMaxNameSize &&
         text.find_first_not_of(letters) == std::string_view::npos;
}

absl::Status CannotLoad(const std::string& what, const std::string& why) {
  return core::Fail(NEAP_BAD_PLUGIN, absl::StrCat("cannot load plugin ", what, ": ", why));
}

// Beside the library as it was named, and beside the file that the name leads to: a package may
// link either one into another tree.
std::vector<std::string> BundledDirectories() {
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&BundledDirectories), &self) == 0) return {};
  std::vector<std::string> directories;
  std::array<char, PATH_MAX> buffer{};
  const char* const real = realpath(self.dli_fname, buffer.data());
  for (const char* file : {self.dli_fname, real}) {
    const char* slash = file == nullptr ? nullptr : std::strrchr(file, '/');
    if (slash == nullptr) continue;
    std::string directory = std::string(file, slash) + "/neap";
    if (directories.empty() || directories.back() != directory) {
      directories.push_back(std::move(directory));
    }
  }
  return directories;
}

// A broken link is not absent, nor is what may lie in a directory that cannot be searched.
bool IsAbsent(const std::string& path) {
  struct stat unused {};
  return lstat(path.c_str(), &unused) != 0 && (errno == ENOENT || errno == ENOTDIR);
}

// dlsym() also searches an object's dependencies, which could be other plugins.
void* OwnSymbol(void* handle, const char* name) {
  void* symbol = dlsym(handle, name);
  void* object = nullptr;
  void* owner = nullptr;
  Dl_info unused{};
  const bool own = symbol != nullptr && dlinfo(handle, RTLD_DI_LINKMAP, &object) == 0 &&
                   dladdr1(symbol, &unused, &owner, RTLD_DL_LINKMAP) != 0 && owner == object;
  return own ? symbol : nullptr;
}

std::vector<const char*> MissingFunctions(const neap_plugin& table) {
  std::vector<const char*> missing;
  const auto need = [&](auto* function, const char* name) {
    if (function == nullptr) missing.push_back(name);
  };
  need(table.create, "create");
  need(table.destroy, "destroy");
  if (table.role != NEAP_PLUGIN_RING) {
    need(table.shrink, "shrink");
    need(table.usage, "usage");
  }
  switch (table.role) {
    case NEAP_PLUGIN_PAGES:
      need(table.allocate_pages, "allocate_pages");
      need(table.free_pages, "free_pages");
      if (table.detach != nullptr) need(table.attach, "attach");
      if (table.attach != nullptr || table.attach_region != nullptr) need(table.detach, "detach");
      break;
    case NEAP_PLUGIN_RECORDS:
      need(table.allocate_record, "allocate_record");
      need(table.free_record, "free_record");
      break;
    case NEAP_PLUGIN_CHUNKS:
      need(table.allocate_chunk, "allocate_chunk");
      need(table.free_chunk, "free_chunk");
      break;
    default:
      need(table.acquire, "acquire");
      need(table.trim, "trim");
      need(table.release, "release");
      need(table.refill_count, "refill_count");
      need(table.drop_cache, "drop_cache");
  }
  return missing;
}

// As a profile would spell it.
std::string Spell(OptionType type, uint64_t value) {
  const bool bytes = type == OptionType::kBytes;
  if (value == 0 || (!bytes && type != OptionType::kNanoseconds)) return absl::StrCat(value);
  const auto units =
      bytes ? std::array{"B", "KiB", "MiB", "GiB"} : std::array{"ns", "us", "ms", "s"};
  const uint64_t step = bytes ? 1024 : 1000;
  size_t unit = 0;
  for (; unit + 1 < units.size() && value % step == 0; ++unit) value /= step;
  return absl::StrCat(value, units[unit]);
}

}  // namespace

const char* NameOf(Role role) {
  return core::ByEnum<Role, const char*>{{"pages", "records", "chunks", "ring"}}[role];
}

const char* FaultOf(Role role, const neap_plugin_config& config, const neap_plugin_info& info) {
  if (role == Role::kRing) {
    if (info.fragment_size == 0 || info.fragment_size % core::kPageSize != 0) {
      return "its fragment_size is not whole pages";
    }
    const bool fits = info.segment_count != 0 && info.segment_count <= config.max_segments;
    return fits ? nullptr : "its segment_count is not from 1 to max_segments";
  }
  if (info.unit_size == 0) return "it reports no unit_size";
  if (role != Role::kChunks) return nullptr;
  if (!std::has_single_bit(info.unit_size) || !std::has_single_bit(info.min_chunk_size)) {
    return "its unit_size and min_chunk_size are not both powers of two";
  }
  if (info.min_chunk_size > std::min(info.unit_size, core::kPageSize)) {
    return "its min_chunk_size is more than a page, or more than its unit_size";
  }
  return config.unit_size == 0 && info.unit_size < core::kPageSize
             ? "its unit_size is less than a page"
             : nullptr;
}

absl::StatusOr<std::shared_ptr<const Plugin>> Plugin::Load(
    const std::string& name, Role role, const std::vector<std::string>& directories) {
  if (!IsWord(name, kNameLetters)) {
    return CannotLoad(absl::StrCat("\"", core::Printable(name, kMaxNameSize), "\""),
                      "a name is letters, digits, '-' and '_', with no directory and no \".so\"; "
                      "give the directory in the profile's plugin_path");
  }
  std::vector<std::string> searched = directories;
  for (std::string& directory : BundledDirectories()) searched.push_back(std::move(directory));

  for (const std::string& directory : searched) {
    const std::string path = absl::StrCat(directory, "/", name, ".so");
    if (directory.empty() || IsAbsent(path)) continue;
    // A bad file is an error: going on would quietly run another plugin than the one meant.
    auto plugin = LoadedPlugin::Open(path);
    if (!plugin.ok()) return plugin.status();
    if ((*plugin)->role() == role) return std::shared_ptr<const Plugin>(*std::move(plugin));
    return CannotLoad(path, absl::StrCat("its role is ", NameOf((*plugin)->role()), ", not ",
                                         NameOf(role), "; name a ", NameOf(role), " plugin here"));
  }
  return CannotLoad(name,
                    absl::StrCat("there is no ", name, ".so in [", absl::StrJoin(searched, ", "),
                                 "]; correct the name, or add its directory to the "
                                 "profile's plugin_path"));
}

void LoadedPlugin::Close::operator()(void* handle) const { dlclose(handle); }

absl::StatusOr<std::shared_ptr<const LoadedPlugin>> LoadedPlugin::Open(const std::string& path) {
  struct stat file {};
  if (stat(path.c_str(), &file) != 0) return CannotLoad(path, core::ErrnoText(errno));
  if (!S_ISREG(file.st_mode)) return CannotLoad(path, "it is not a regular file");

  auto plugin = std::make_shared<LoadedPlugin>();
  // Without a slash, dlopen() would search the system's directories.
  plugin->path_ = path.find('/') == std::string::npos ? "./" + path : path;
  plugin->handle_.reset(dlopen(plugin->path_.c_str(), RTLD_NOW | RTLD_LOCAL));
  if (plugin->handle_ == nullptr) {
    return CannotLoad(path, dlerror());
  }
  std::string fault = plugin->ReadTable();
  if (fault.empty()) fault = plugin->ReadOptions();
  if (!fault.empty()) return CannotLoad(path, fault);
  return std::shared_ptr<const LoadedPlugin>(std::move(plugin));
}

std::string LoadedPlugin::ReadTable() {
  void* entry = OwnSymbol(handle_.get(), "neap_plugin_entry");
  if (entry == nullptr) return "it does not export neap_plugin_entry, so it is not a Neap plugin";
  const neap_plugin* table = reinterpret_cast<decltype(&neap_plugin_entry)>(entry)();
  if (table == nullptr) return "its neap_plugin_entry returned no table";
  if (table->abi_version != NEAP_PLUGIN_ABI_VERSION) {
    return absl::StrCat("it was built for plugin ABI version ", table->abi_version,
                        ", and this library has version ", NEAP_PLUGIN_ABI_VERSION,
                        "; rebuild it against this release");
  }
  if (table->size < kMinTableSize) {
    return absl::StrCat("its table has ", table->size, " bytes, and at least ", kMinTableSize,
                        " are needed; set the table's size to sizeof(neap_plugin)");
  }
  std::memcpy(&table_, table, std::min<size_t>(table->size, sizeof(table_)));
  if (table_.role < NEAP_PLUGIN_PAGES || table_.role > NEAP_PLUGIN_RING) {
    return absl::StrCat("its role, ", table_.role, ", is not one that this library knows");
  }
  const std::vector<const char*> missing = MissingFunctions(table_);
  if (missing.empty()) return "";
  return absl::StrCat("its table lacks ", absl::StrJoin(missing, ", "), ", which a ",
                      NameOf(role()), " plugin needs");
}

std::string LoadedPlugin::ReadOptions() {
  if (table_.option_count != 0 &&
      (table_.options == nullptr || table_.option_size < kMinOptionSize)) {
    return "it counts options, so it must set options, and option_size to "
           "sizeof(neap_plugin_option)";
  }
  for (size_t i = 0; i < table_.option_count; ++i) {
    neap_plugin_option option{};
    std::memcpy(&option, reinterpret_cast<const char*>(table_.options) + i * table_.option_size,
                std::min<size_t>(table_.option_size, sizeof(option)));
    const std::string name = option.name == nullptr ? "" : option.name;
    const bool repeated = std::any_of(options_.begin(), options_.end(),
                                      [&](const OptionSpec& other) { return other.name == name; });
    if (!IsWord(name, kOptionLetters) || name == "plugin" || repeated) {
      return absl::StrCat("its option ", i,
                          " needs a name of its own, in lower-case letters, digits and '_'");
    }
    if (option.type < NEAP_OPTION_COUNT || option.type > NEAP_OPTION_FLAG) {
      return absl::StrCat("its option ", name, " has the unknown type ", option.type);
    }
    options_.push_back(
        {.name = name,
         .type = static_cast<OptionType>(option.type - NEAP_OPTION_COUNT),
         .default_value = option.default_value,
         .min = option.min,
         .max = option.max,
         .live = option.live && table_.retune != nullptr && table_.role != NEAP_PLUGIN_RING});
  }
  const std::vector<OptionError> errors = Check({});
  if (errors.empty()) return "";
  return absl::StrCat("it rejects its own default: ", errors[0].option, " ", errors[0].text);
}

std::string LoadedPlugin::Describe() const {
  const char* version = table_.version != nullptr ? table_.version : "unstated";
  return absl::StrCat(path_, ", version ", core::Printable(version, kMaxNameSize), ", for ",
                      NameOf(role()), ", with ABI ", table_.abi_version);
}

std::vector<uint64_t> LoadedPlugin::Resolve(const OptionValues& values) const {
  std::vector<uint64_t> resolved;
  Resolve(values, resolved);
  return resolved;
}

void LoadedPlugin::Resolve(const OptionValues& values, std::vector<uint64_t>& resolved) const {
  resolved.reserve(options_.size());
  resolved.clear();
  for (const OptionSpec& option : options_) {
    const auto found = values.find(option.name);
    resolved.push_back(found == values.end() ? option.default_value : found->second);
  }
}

std::vector<OptionError> LoadedPlugin::Check(const OptionValues& values) const {
  std::vector<OptionError> errors;
  std::vector<std::string> names;
  const std::vector<uint64_t> resolved = Resolve(values);
  for (size_t i = 0; i < options_.size(); ++i) {
    const OptionSpec& option = options_[i];
    names.push_back(option.name);
    if (resolved[i] >= option.min && resolved[i] <= option.max) continue;
    errors.push_back({option.name, absl::StrCat("must be from ", Spell(option.type, option.min),
                                                " to ", Spell(option.type, option.max), ", not ",
                                                Spell(option.type, resolved[i]))});
  }
  for (const auto& [name, value] : values) {
    if (std::find(names.begin(), names.end(), name) != names.end()) continue;
    errors.push_back({name, absl::StrCat("is not an option of this plugin, which has [",
                                         absl::StrJoin(names, ", "), "]")});
  }
  if (!errors.empty() || table_.check == nullptr) return errors;

  uint32_t blamed = 0;
  if (const char* text = table_.check(resolved.data(), &blamed)) {
    errors.push_back({blamed < names.size() ? names[blamed] : "plugin", text});
  }
  return errors;
}

}  // namespace neap::plugins
