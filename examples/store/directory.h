#ifndef NEAP_EXAMPLES_STORE_DIRECTORY_H_
#define NEAP_EXAMPLES_STORE_DIRECTORY_H_

#include <dirent.h>

#include <memory>
#include <optional>
#include <string>

#include "examples/store/file.h"

namespace store {

// An object's name. Making one checks it, so no other kind of name can reach the disk.
class Name {
 public:
  explicit Name(std::string text);
  static bool IsValid(const std::string& text);

  const std::string& text() const { return text_; }
  std::string label() const { return "object '" + text_ + "'"; }

 private:
  std::string text_;
};

// One pass over the names in a directory, in no particular order.
class Scan {
 public:
  explicit Scan(const File& directory);
  std::optional<std::string> Next();

 private:
  const File& directory_;
  std::unique_ptr<DIR, int (*)(DIR*)> stream_;
};

// The server's data on disk:
//
//   format         "neap-store 1"
//   objects/NAME   one plain file for each object
//   incoming/      uploads that are not yet committed
//
// Any thread may call. Every call may block, and throws on failure.
class Directory {
 public:
  // Creates it if need be, locks out other servers, and removes what a crash left behind.
  explicit Directory(const std::string& path);

  std::unique_ptr<NewFile> Create(const Name& name) const;
  void Commit(NewFile& upload, const Name& name) const;

  // The file keeps its content even if the object is then replaced or deleted.
  File Open(const Name& name) const;
  bool Delete(const Name& name) const;  // False if there was none.

  Scan StartList() const { return Scan(objects_); }
  // The next few "SIZE\tNAME\n" lines, or none at the end.
  std::string List(Scan& scan) const;

 private:
  File root_;
  File objects_;
  File incoming_;
};

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_DIRECTORY_H_
