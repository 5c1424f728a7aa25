// A storage server's work, the same for every library: the memory that a server answers from, and
// the client that asks for it and checks what comes.
//
// Threading: each object is for one thread. Failures are exceptions.
#ifndef NEAP_TOOLS_BENCH_REPLIES_WORKLOAD_H_
#define NEAP_TOOLS_BENCH_REPLIES_WORKLOAD_H_

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <span>
#include <vector>

namespace neap::bench {

// Names one of the requests that are under way. Its reply has to carry it back.
using Slot = uint32_t;
inline constexpr Slot kMaxDepth = 256;

struct Request {
  uint64_t offset = 0;
  uint32_t size = 0;
  Slot slot = 0;

  static Request From(std::span<const std::byte> bytes);
  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(this, 1)); }
};

// Both sizes are powers of two, and a reply is at least a cache line.
struct Shape {
  size_t reply_bytes = 64;
  size_t working_set_bytes = size_t{256} << 20;
  Slot depth = 1;  // The requests that a client keeps under way.

  void Check() const;
  // Visits every block before any comes again, in an order that no prefetcher follows.
  uint64_t OffsetOf(uint64_t request_number) const;
};

class WorkingSet {
 public:
  explicit WorkingSet(const Shape& shape);

  // The bytes stay as they are while this lives, so a library may borrow them.
  std::span<const std::byte> Read(const Request& request) const;

 private:
  const size_t size_;
  const std::unique_ptr<std::byte, decltype(&std::free)> bytes_;
};

// Keeps requests under way, and checks every cache line of their replies.
class Reader {
 public:
  // The request that it is given stays valid until its whole reply has been taken.
  using Send = std::function<void(const Request&)>;

  Reader(const Shape& shape, Send send);

  // Asks for `count` more replies. Call it only when done().
  void Start(uint64_t count);
  // Checks the next piece of a reply, in place. After the last it sends the next request.
  void Take(Slot slot, std::span<const std::byte> piece);
  bool done() const { return answered_ == goal_; }

 private:
  struct Awaited {
    Request request;
    size_t missing_bytes = 0;
  };

  void Ask(Slot slot);

  const Shape shape_;
  const Send send_;
  std::vector<Awaited> slots_;
  uint64_t goal_ = 0;
  uint64_t asked_ = 0;
  uint64_t answered_ = 0;
};

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_REPLIES_WORKLOAD_H_
