// A link's hold on a body. While it lasts the bytes stay in place, and the outcome of a borrowed
// message is held back. Owner thread only.
#ifndef NEAP_CORE_LINK_BODY_REF_H_
#define NEAP_CORE_LINK_BODY_REF_H_

#include <algorithm>
#include <cstdint>
#include <utility>

#include "core/memory/memory.h"

namespace neap::core {

class BodyRef {
 public:
  BodyRef() = default;
  explicit BodyRef(Body& body) : body_(&body) { BodyStore::Ref(body_); }
  BodyRef(BodyRef&& other) noexcept : body_(std::exchange(other.body_, nullptr)) {}
  BodyRef& operator=(BodyRef&& other) noexcept {
    reset();
    body_ = std::exchange(other.body_, nullptr);
    return *this;
  }
  ~BodyRef() { reset(); }

  explicit operator bool() const { return body_ != nullptr; }
  Body* get() const { return body_; }
  Body* operator->() const { return body_; }

  void reset() {
    if (Body* body = std::exchange(body_, nullptr)) body->memory->bodies().Unref(body);
  }
  // Lets go although a device may still read the body. Its chunks are not used again until the
  // arena says that `fence` has passed.
  void ResetBehind(uint64_t fence) {
    body_->fence = std::max(body_->fence, fence);
    reset();
  }

 private:
  friend class LinkMemory;
  friend class SpentBuffers;

  Body* body_ = nullptr;
};

// Holds the buffers that the batch's events point into, until Transport::Recycle(). It allocates
// nothing, so each must come from LinkMemory::NewBuffer() and have no other holder.
class SpentBuffers {
 public:
  SpentBuffers() = default;
  SpentBuffers(const SpentBuffers&) = delete;
  SpentBuffers& operator=(const SpentBuffers&) = delete;
  ~SpentBuffers() { Clear(); }

  void Add(BodyRef buffer) { queue_.Push(std::exchange(buffer.body_, nullptr)); }
  void Clear() {
    while (Body* body = queue_.Pop()) body->memory->bodies().Unref(body);
  }

 private:
  BodyQueue queue_;
};

}  // namespace neap::core

#endif  // NEAP_CORE_LINK_BODY_REF_H_
