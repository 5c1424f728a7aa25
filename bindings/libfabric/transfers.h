// Moves bytes between local buffers and those that the peer has exposed, in as many of Neap's reads
// or writes as that takes.
#ifndef NEAP_BINDINGS_LIBFABRIC_TRANSFERS_H_
#define NEAP_BINDINGS_LIBFABRIC_TRANSFERS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "bindings/libfabric/buffers.h"
#include "bindings/libfabric/channel.h"
#include "bindings/libfabric/protocol.h"

namespace neap::fabric {

// For one connection. It needs the domain's lock.
class Transfers {
 public:
  struct Request {
    bool read = true;
    Buffers local;  // In use until `done` is called. It is no larger than `remote`.
    std::vector<Piece> remote;
    const void* owner = nullptr;  // For Cancel().
    std::function<void(Failure)> done;
  };

  // Whether `pieces` are a proper list, of `size` bytes in all.
  static bool AddUpTo(const std::vector<Piece>& pieces, uint64_t size);

  explicit Transfers(Channel& channel) : channel_(channel) {}

  // `done` is called exactly once, and may be before this returns.
  void Start(Request request);
  void Resume();
  void OnOutcome(uint64_t id, Failure failure);
  // They end with one of the next polls, whatever the peer does.
  void Cancel(const void* owner);
  void OnDown();

 private:
  struct Transfer : Request {
    size_t issued = 0;
    size_t under_way = 0;
    Failure failure{};
  };
  using Map = std::map<uint64_t, Transfer>;

  bool Issue(uint64_t id, Transfer& transfer);
  void FinishIfOver(Map::iterator entry);

  Channel& channel_;
  Map transfers_;
  uint64_t next_id_ = 0;
  uint64_t first_unissued_ = 0;
};

}  // namespace neap::fabric

#endif  // NEAP_BINDINGS_LIBFABRIC_TRANSFERS_H_
