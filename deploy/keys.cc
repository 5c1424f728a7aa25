#include "deploy/keys.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace neap::deploy {
namespace {

constexpr size_t kMinSecret = 32;
constexpr size_t kMaxKeyFile = 4096;
constexpr size_t kMaxKeyName = 63;
constexpr const char* kMakeKey = "; make one with `openssl rand -hex 32`";

std::string KeyNameOf(const std::string& path) {
  const std::string file_name = std::filesystem::path(path).filename();
  return file_name.substr(0, file_name.find('.', 1));
}

absl::StatusOr<core::Key> ReadKey(const std::string& path) {
  const auto fail = [&](const std::string& cause) {
    return core::Fail(NEAP_BAD_PROFILE, core::Printable(path, path.size()) + " " + cause);
  };
  const absl::StatusOr<std::string> read = ReadStart(path, kMaxKeyFile + 1);
  if (!read.ok()) return read.status();
  const std::string& text = *read;
  // As an editor may have saved it.
  core::Key key{
      .name = KeyNameOf(path),
      .secret = std::string(absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xef\xbb\xbf")))};
  if (text.size() > kMaxKeyFile || std::ranges::any_of(key.secret, absl::ascii_iscntrl)) {
    return fail(std::string("is not one line of text, of up to 4 KiB") + kMakeKey);
  }
  if (key.secret.size() < kMinSecret) {
    return fail(absl::StrFormat("holds a key of fewer than %d characters%s", kMinSecret, kMakeKey));
  }
  if (key.name != core::Printable(key.name, kMaxKeyName)) {
    return fail("gives its key a name that is not up to 63 printable characters; rename the file");
  }
  return key;
}

void CheckExposure(const Reading& reading, Problems& problems) {
  if (reading.profile.security().allow_anyone() || reading.refused.contains("security")) return;
  for (const std::string& text : reading.profile.listen()) {
    const absl::StatusOr<core::Address> address = core::Address::Parse(text);
    if (!address.ok() || address->is_loopback()) continue;
    problems.Add(reading.PlaceOf("listen"), "listen",
                 text +
                     " would let in anyone who can reach it; name a key in security.key_file, "
                     "or set security.allow_anyone to true");
    return;
  }
}

}  // namespace

absl::StatusOr<std::string> ReadStart(const std::string& path, size_t most) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  std::string text(most, '\0');
  if (file) text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  if (file && std::ferror(file.get()) == 0) return std::string(text);  // Without the spare room.
  const std::string cause = core::ErrnoText(errno);
  return core::Fail(NEAP_BAD_PROFILE, core::Printable(path, path.size()) + " cannot be read: " +
                                          cause + "; check the path and its rights");
}

std::vector<ListedKey> ListKeyFiles(const Reading& reading) {
  std::vector<ListedKey> listed;
  for (const std::string& path : reading.profile.security().key_file()) {
    if (absl::StatusOr<core::Key> key = ReadKey(path); key.ok()) {
      listed.push_back({path, std::move(key->secret)});
      continue;
    }
    // A directory that is missing is more likely a mount that has failed than a decision.
    std::error_code error;
    const std::filesystem::path file(path);
    const bool gone = std::filesystem::symlink_status(file, error).type() ==
                          std::filesystem::file_type::not_found &&
                      std::filesystem::is_directory(file.parent_path(), error);
    if (!gone) listed.push_back({path});
  }
  return listed;
}

std::vector<core::Key> ReadKeys(const Reading& reading, Problems& problems) {
  const auto& paths = reading.profile.security().key_file();
  const auto refuse = [&](const std::string& text) {
    problems.Add(reading.PlaceOf("security.key_file"), "security.key_file", text);
  };
  const bool certified = !reading.profile.security().certificate_file().empty();
  if (paths.empty() && !certified) CheckExposure(reading, problems);
  if (static_cast<size_t>(paths.size()) > core::kMaxKeys) {
    refuse(absl::StrFormat("names %d files; keep %d at most", paths.size(), core::kMaxKeys));
    return {};
  }
  std::vector<core::Key> keys;
  for (const std::string& path : paths) {
    absl::StatusOr<core::Key> key = ReadKey(path);
    if (!key.ok()) {
      refuse(std::string(key.status().message()));
      continue;
    }
    for (const core::Key& other : keys) {
      if (other.secret == key->secret) {
        refuse("the keys " + Quote(other.name) + " and " + Quote(key->name) +
               " are the same, so peers could not be told apart; replace one");
      }
    }
    keys.push_back(*std::move(key));
  }
  for (const std::string& name : reading.profile.security().info_keys()) {
    // By the files, so that one which is refused is not also called missing. Any name may be in a
    // peer's certificate.
    if (certified || std::ranges::count(paths, name, KeyNameOf) != 0) continue;
    problems.Add(
        reading.PlaceOf("security.info_keys"), "security.info_keys",
        "there is no key " + Quote(name) +
            "; add its file to security.key_file, and give that file's name up to the first dot");
  }
  return keys;
}

}  // namespace neap::deploy
