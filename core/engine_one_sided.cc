// The application's calls for buffers and one-sided transfers, checked and passed on.
#include "core/connection.h"
#include "core/engine.h"

namespace neap::core {
namespace {

const void* EndOf(Segment bytes) { return static_cast<const std::byte*>(bytes.data) + bytes.size; }

}  // namespace

neap_status Engine::AllocateBuffer(size_t size, void*& data) {
  return context_.memory.buffers().Allocate(size, data);
}

neap_status Engine::RegisterBuffer(Segment buffer) {
  return context_.memory.buffers().Register(buffer);
}

neap_status Engine::ReleaseBuffer(const void* data) {
  const Segment buffer = context_.memory.buffers().Find(data);
  if (buffer.size == 0 || buffer.data != data) return NEAP_NOT_FOUND;
  // Or a cookie would open whatever lies there next. Only in the application's own memory can a
  // range begin before the buffer and reach into it.
  const ExposureIndex& index = context_.exposures;
  const bool registered = context_.memory.pools().chunk_arena().Find(data) == nullptr;
  const auto last = index.lower_bound(EndOf(buffer));
  std::vector<std::pair<neap_peer, neap_cookie>> overlapping;  // One revocation can cause others.
  for (auto each = registered ? index.begin() : index.lower_bound(data); each != last; ++each) {
    const Exposure& exposure = *each->second;
    if (EndOf(exposure.range) > data) {
      overlapping.emplace_back(exposure.connection->peer(), exposure.cookie);
    }
  }
  for (const auto& [peer, cookie] : overlapping) Revoke(peer, cookie);
  context_.memory.buffers().Release(data);
  return NEAP_OK;
}

neap_status Engine::Expose(neap_peer peer, Segment range, uint32_t flags, neap_cookie& cookie) {
  constexpr uint32_t kRights = NEAP_EXPOSE_READ | NEAP_EXPOSE_WRITE;
  if (!IsRange(range) || (flags & kRights) == 0 || (flags & ~(kRights | NEAP_EXPOSE_ONCE)) != 0) {
    return NEAP_INVALID_ARGUMENT;
  }
  // Behind a buffer lie other buffers and messages.
  const Segment buffer = context_.memory.buffers().Find(range.data);
  if (buffer.size != 0 && EndOf(range) > EndOf(buffer)) return NEAP_INVALID_ARGUMENT;

  Connection* connection = FindLive(peer);
  if (connection == nullptr) return NEAP_NO_SUCH_PEER;
  if (connection->closing()) return NEAP_CLOSED;
  OneSided* one_sided = connection->MakeOneSided();
  return one_sided != nullptr ? one_sided->exposures.Expose(range, flags, cookie) : NEAP_NO_MEMORY;
}

neap_status Engine::Revoke(neap_peer peer, const neap_cookie& cookie) {
  Connection* connection = FindLive(peer);
  if (connection == nullptr || connection->one_sided() == nullptr) return NEAP_NOT_FOUND;
  UpdateTime();  // It may drop the link.
  return connection->one_sided()->exposures.Revoke(cookie) ? NEAP_OK : NEAP_NOT_FOUND;
}

neap_status Engine::Transfer(uint16_t port, neap_peer peer, bool write, const AskPayload& ask,
                             Segments local, const neap_transfer_options& given) {
  TransferRequest request{.write = write, .ask = ask, .local = local};
  request.attach = (given.flags & NEAP_TRANSFER_ATTACH) != 0;
  const neap_transfer_options options =
      request.attach ? given
                     : neap_transfer_options{.tag = given.tag, .deadline_ns = given.deadline_ns};
  size_t size = 0;
  if (const neap_status status = CheckSegments(local, NEAP_MAX_TRANSFER, size)) return status;
  if (size == 0 || (given.flags & ~NEAP_TRANSFER_ATTACH) != 0 ||
      (options.payload == nullptr && options.segment_count != 0)) {
    return NEAP_INVALID_ARGUMENT;
  }
  if (const neap_status status =
          CheckSend(port, peer, options.remote_port, {options.payload, options.segment_count},
                    {.flags = NEAP_SEND_REPORT,
                     .tag = options.tag,
                     .deadline_ns = options.deadline_ns,
                     .header = options.header,
                     .header_size = options.header_size},
                    request.datagram)) {
    return status;
  }
  Connection& connection = *context_.peers.Find(peer);
  OneSided* one_sided = connection.MakeOneSided();
  return one_sided != nullptr ? one_sided->transfers.Start(request)
                              : connection.sender().BlockInShortage(request.datagram);
}

}  // namespace neap::core
