// The receives that wait for a message, in the order of posting.
#ifndef NEAP_BINDINGS_LIBFABRIC_POSTED_H_
#define NEAP_BINDINGS_LIBFABRIC_POSTED_H_

#include <rdma/fabric.h>

#include <cstdint>
#include <list>
#include <memory>
#include <optional>

#include "bindings/libfabric/address.h"
#include "bindings/libfabric/buffers.h"
#include "bindings/libfabric/protocol.h"
#include "bindings/libfabric/reporter.h"

namespace neap::fabric {

// What the messages in one FI_MULTI_RECV buffer share.
struct MultiBuffer {
  size_t minimum = 0;  // It is given back once less than this is left.
  size_t used = 0;
  size_t landing = 0;  // Messages that have a place in it, and are not there yet.
  size_t messages = 0;
  bool retired = false;
};

// One of the application's calls. Its buffers are in use until it is reported.
struct Receive {
  bool has(uint64_t flag) const { return (flags & flag) != 0; }
  // It leaves the message where it is.
  bool only_looks() const { return has(FI_PEEK) && !has(FI_CLAIM | FI_DISCARD); }
  bool IsOpenTo(const Address& sender) const { return !from || *from == sender; }
  bool Matches(const Header& message, const Address& sender) const {
    return ((message.tag ^ tag) & ~ignore) == 0 &&
           has(FI_TAGGED) == ((message.flags & kTagged) != 0) && IsOpenTo(sender);
  }

  uint64_t tag = 0;
  uint64_t ignore = 0;
  uint64_t flags = 0;  // With FI_TAGGED or FI_MSG.
  std::optional<Address> from;
  void* context = nullptr;
  Buffers buffers;
  std::shared_ptr<MultiBuffer> multi;
  void* position = nullptr;  // Of a message in a multi-receive buffer, even of an empty one.
  uint64_t serial = 0;       // They rise in the order of posting.
};

// It needs the domain's lock.
class Posted {
 public:
  using Entry = std::list<Receive>::iterator;

  explicit Posted(Reporter& reporter) : reporter_(reporter) {}

  size_t size() const { return receives_.size(); }
  bool has_peeks() const { return peeks_ != 0; }
  uint64_t next_serial() const { return next_serial_; }
  // Whether one that was posted from `first` on, and before `end`, could get a message of that
  // sender.
  bool HasAnyFor(const Address& sender, uint64_t first, uint64_t end = UINT64_MAX) const;
  bool Awaits(const Address& sender) const;

  Entry Add(Receive&& receive);

  // Gives the message to the first receive before `horizon` that matches it. Peeks on the way are
  // answered.
  std::optional<Receive> Match(const Header& message, const Address& sender,
                               uint64_t horizon = UINT64_MAX);
  // Offers it to one receive that matches. `stays` says whether that is still posted afterwards.
  std::optional<Receive> Offer(Entry entry, const Header& message, const Address& sender,
                               bool& stays);

  // Ends those for which `chosen` is true, up to `most` of them, and returns how many.
  template <typename Chosen>
  size_t Fail(Failure failure, Chosen&& chosen, size_t most = SIZE_MAX) {
    size_t count = 0;
    for (auto next = receives_.begin(); next != receives_.end() && count < most;) {
      const auto entry = next++;
      if (!chosen(*entry)) continue;
      Abandon(Take(entry), failure);
      ++count;
    }
    return count;
  }

  // Reports the end of a receive that Match() or Offer() has returned.
  void Complete(const Receive& receive, const Header& message, const Address& sender,
                Failure failure = {});

 private:
  Receive Take(Entry entry);
  void Abandon(const Receive& receive, Failure failure);

  Reporter& reporter_;
  std::list<Receive> receives_;
  std::list<Receive> spare_;  // Saves an allocation for each receive.
  uint64_t next_serial_ = 1;
  size_t peeks_ = 0;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_POSTED_H_
