#ifndef NEAP_EXAMPLES_BLOCK_VOLUME_H_
#define NEAP_EXAMPLES_BLOCK_VOLUME_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "examples/store/file.h"
#include "neap.hpp"

namespace block {

// The file that holds a volume, locked against other servers. Every call may block, and throws if
// it fails. Any threads may call at once, but only one at a time may sync. Ranges must lie inside
// the volume, and buffers are used only during the call.
class Volume {
 public:
  // Creates a sparse file if there is none, or if it is empty. One of another size is refused.
  Volume(const std::string& path, uint64_t size);

  uint64_t size() const { return size_; }
  // See protocol.h for these two.
  uint64_t run() const { return run_; }
  uint64_t clean_run() const { return clean_run_; }

  void Read(uint64_t offset, std::span<std::byte> into) const { file_.ReadAt(offset, into); }
  // This one neither waits for the disk nor throws. If it is false, Read() has to do the work.
  bool ReadIfCached(uint64_t offset, std::span<std::byte> into) const;
  void Write(uint64_t offset, std::span<const neap::Segment> from) const {
    file_.WriteAt(offset, from);
  }
  // Gives the space back, where the file system can.
  void Trim(uint64_t offset, uint64_t length) const;
  void Zero(uint64_t offset, uint64_t length, bool may_trim) const;

  // Puts every change that has ended on the disk. Once it has failed, it always does.
  void Sync();
  // Syncs, and leaves word of that for the next run. Nothing may be changed afterwards.
  void Finish();

 private:
  void Prepare();
  bool TryFallocate(int mode, uint64_t offset, uint64_t length, const char* action) const;

  const std::string path_;
  const uint64_t size_;
  const store::File file_;
  uint64_t run_ = 0;
  uint64_t clean_run_ = 0;
  int sync_error_ = 0;
};

}  // namespace block

#endif  // NEAP_EXAMPLES_BLOCK_VOLUME_H_
