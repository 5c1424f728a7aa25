#include "bindings/libfabric/target.h"

#include <utility>

namespace neap::fabric {

void Target::Serve(Connection& connection, const Header& request, const Event& datagram) {
  Channel& channel = connection.channel;
  const bool write = request.kind == Kind::kWrite;
  const bool is_short = request.size <= kMaxInline;
  std::vector<Piece> pieces;
  if (!is_short) pieces = RecordsOf<Piece>(datagram);
  if (is_short ? datagram.size() != (write ? request.size : 0)
               : !Transfers::AddUpTo(pieces, request.size))
    return channel.AbortForProtocol("a peer's read or write is not of the size that it states");
  if (connection.accesses_served >= kMaxAccesses)
    return channel.AbortForProtocol("a peer has too many reads and writes under way");

  const auto found = domain_.regions.find(request.tag);
  const uint64_t access = allowed_ & (write ? FI_REMOTE_WRITE : FI_REMOTE_READ);
  const std::optional<Buffers> bytes =
      found != domain_.regions.end() ? found->second->Find(request.offset, request.size, access)
                                     : std::nullopt;
  if (!bytes) {
    Log(FI_LOG_WARN, "refused a read or a write: no region allows it at that key and offset");
    return channel.Post({.kind = Kind::kDone, .error = FI_EACCES, .id = request.id});
  }
  Region& region = *found->second;
  if (is_short) {
    if (write) bytes->Fill(datagram.payload());
    return Finish(connection, request, region, {}, write ? Buffers() : *bytes);
  }
  // The region cannot go while the transfer's callback exists.
  const auto use = std::make_shared<Use<Region>>(region);
  const auto done = [this, &connection, request, use](Failure failure) {
    --connection.accesses_served;
    Finish(connection, request, **use, failure);
  };
  ++connection.accesses_served;
  connection.transfers.Start({.read = write,
                              .local = *bytes,
                              .remote = std::move(pieces),
                              .owner = &region,
                              .done = done});
}

void Target::Finish(Connection& connection, const Header& request, const Region& region,
                    Failure failure, const Buffers& answer) {
  const bool write = request.kind == Kind::kWrite;
  Completion completion{{.flags = FI_RMA | (write ? FI_REMOTE_WRITE : FI_REMOTE_READ)}};
  reporter_.Count(completion.entry.flags, static_cast<bool>(failure));
  if (write) region.CountWrite(static_cast<bool>(failure));
  if (write && !failure && (request.flags & kHasData) != 0) {
    completion.entry.flags |= FI_REMOTE_CQ_DATA;
    completion.entry.len = request.size;
    completion.entry.data = request.data;
    reporter_.Queue(completion, &connection.name);
    if (reporter_.is_crowded()) {
      withheld_.emplace_back(connection.shared_from_this(), request.id);
      ++connection.accesses_served;
      return;
    }
  }
  connection.channel.Post({.kind = Kind::kDone, .error = failure.error, .id = request.id}, answer);
}

void Target::Answer() {
  for (; !withheld_.empty() && !reporter_.is_crowded(); withheld_.pop_front()) {
    const auto& [connection, id] = withheld_.front();
    connection->channel.Post({.kind = Kind::kDone, .id = id});
    --connection->accesses_served;
  }
}

}  // namespace neap::fabric
