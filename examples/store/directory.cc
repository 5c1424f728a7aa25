#include "examples/store/directory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <filesystem>
#include <stdexcept>
#include <string_view>

namespace store {
namespace {

constexpr std::string_view kFormat = "neap-store 1\n";
constexpr size_t kListPageSize = 8 * 1024;

// Like `mkdir -p`, but the new directories survive a power cut.
File OpenOrMake(const std::filesystem::path& path) {
  if (!std::filesystem::exists(path)) {
    const File parent = OpenOrMake(path.has_parent_path() ? path.parent_path() : ".");
    if (mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) parent.Check(-1, "make a directory in");
    parent.Sync();
  }
  return File::Open(path, O_DIRECTORY);
}

File Claim(const std::string& path) {
  File root = OpenOrMake(path);
  if (flock(root.fd(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) throw std::runtime_error("another server is using " + path);
    root.Check(-1, "lock");
  }

  const std::string format = path + "/format";
  if (!std::filesystem::exists(format)) {
    if (std::filesystem::exists(path + "/objects")) {
      throw std::runtime_error(path + " has objects/ but no format file; choose another directory");
    }
    NewFile file(NewFile::Unnamed{}, root, format);
    file.file().Write({{{kFormat.data(), kFormat.size()}}});
    file.Commit(root, "format");
  }
  if (File::Open(format, O_RDONLY).Read(kFormat.size() + 1) != kFormat) {
    throw std::runtime_error(format +
                             " does not say 'neap-store 1', the format that this server reads; "
                             "use the release that wrote it, or another directory");
  }
  return root;
}

}  // namespace

Name::Name(std::string text) : text_(std::move(text)) {
  if (!IsValid(text_)) {
    throw std::runtime_error(
        "a name has 1 to 255 bytes, no '/' or control character, and is not '.' or '..'");
  }
}

bool Name::IsValid(const std::string& text) {
  const auto forbidden = [](unsigned char c) { return c == '/' || c < ' ' || c == 0x7f; };
  return !text.empty() && text.size() <= NAME_MAX && text != "." && text != ".." &&
         std::ranges::none_of(text, forbidden);
}

Scan::Scan(const File& directory) : directory_(directory), stream_(nullptr, closedir) {
  // A descriptor of its own, because the position belongs to the descriptor.
  const int fd = openat(directory.fd(), ".", O_DIRECTORY | O_CLOEXEC);
  directory.Check(fd, "list");
  stream_.reset(fdopendir(fd));
  if (stream_ == nullptr) {
    close(fd);
    directory.Check(-1, "list");
  }
}

std::optional<std::string> Scan::Next() {
  errno = 0;
  if (const dirent* entry = readdir(stream_.get())) return entry->d_name;
  if (errno != 0) directory_.Check(-1, "list");
  return {};
}

Directory::Directory(const std::string& path)
    : root_(Claim(path)),
      objects_(OpenOrMake(path + "/objects")),
      incoming_(OpenOrMake(path + "/incoming")) {
  Scan scan(incoming_);
  while (const std::optional<std::string> name = scan.Next()) {
    if (!name->starts_with(NewFile::kPrefix)) continue;
    incoming_.Check(unlinkat(incoming_.fd(), name->c_str(), 0), "clear");
  }
}

std::unique_ptr<NewFile> Directory::Create(const Name& name) const {
  auto upload = std::make_unique<NewFile>(incoming_, name.label());
  upload->file().AllowDirect();
  return upload;
}

void Directory::Commit(NewFile& upload, const Name& name) const {
  upload.Commit(objects_, name.text());
}

File Directory::Open(const Name& name) const {
  // A link that someone put here must not lead outside, nor a FIFO hold up a thread.
  const int fd =
      openat(objects_.fd(), name.text().c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  if (fd < 0 && errno == ENOENT) throw std::runtime_error("there is no " + name.label());
  File file(fd, name.label());
  if (!S_ISREG(file.Stat().st_mode)) throw std::runtime_error(name.label() + " is not a file");
  return file;
}

bool Directory::Delete(const Name& name) const {
  const int result = unlinkat(objects_.fd(), name.text().c_str(), 0);
  if (result != 0 && errno == ENOENT) return false;
  objects_.Check(result, "delete from");
  objects_.Sync();
  return true;
}

std::string Directory::List(Scan& scan) const {
  std::string lines;
  while (lines.size() < kListPageSize) {
    const std::optional<std::string> name = scan.Next();
    if (!name) break;
    struct stat status {};
    const int result = fstatat(objects_.fd(), name->c_str(), &status, AT_SYMLINK_NOFOLLOW);
    if (result != 0 && errno == ENOENT) continue;  // Deleted just now.
    objects_.Check(result, "list");
    if (S_ISREG(status.st_mode) && Name::IsValid(*name)) {
      lines += std::to_string(status.st_size) + '\t' + *name + '\n';
    }
  }
  return lines;
}

}  // namespace store
