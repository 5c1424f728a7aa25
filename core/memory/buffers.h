// The application's buffers: those that it has from the node, and those that it has registered.
// Owner thread only.
#ifndef NEAP_CORE_MEMORY_BUFFERS_H_
#define NEAP_CORE_MEMORY_BUFFERS_H_

#include <cstddef>
#include <map>

#include "core/base/base.h"
#include "core/memory/budget.h"
#include "core/memory/pool_set.h"

namespace neap::core {

class Buffers {
 public:
  // A device that keeps buffers registered. An allocated one lies in a region of the chunk arena.
  class Observer {
   public:
    virtual void OnBufferAdded(Segment buffer) = 0;
    // No link uses it any more. The application may unmap a registered one straight afterwards.
    virtual void OnBufferRemoved(Segment buffer) = 0;

   protected:
    ~Observer() = default;
  };

  Buffers(Budget& budget, PoolSet& pools) : budget_(budget), pools_(pools) {}

  void set_observer(Observer* observer) { observer_ = observer; }  // Not owned; may be null.

  neap_status Allocate(size_t size, void*& data);
  neap_status Register(Segment buffer);
  void Release(const void* data);  // `data` is the start of a buffer.
  void ReleaseAll();

  // The buffer that holds this byte, or an empty segment.
  Segment Find(const void* data) const;
  size_t charged_bytes() const { return account_.used; }

 private:
  struct Record {
    size_t size = 0;
    size_t held = 0;  // The node's memory behind it, or 0 if it is registered.
  };

  bool Add(const std::byte* data, const Record& record);
  void Free(const void* data, const Record& record);

  Budget& budget_;
  PoolSet& pools_;
  Observer* observer_ = nullptr;
  Account account_;  // It has no reserve, so buffers cannot take what messages depend on.
  std::map<const std::byte*, Record> records_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_MEMORY_BUFFERS_H_
