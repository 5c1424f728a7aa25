// Libfabric has many calls for each kind of operation. Here they all become one of two.
#include <rdma/fi_atomic.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <span>

#include "bindings/libfabric/endpoint.h"

namespace neap::fabric {
namespace {

using enum Endpoint::Flags;

constexpr uint64_t kInjected = FI_INJECT | FI_INJECT_COMPLETE;

Header Plain(uint64_t data = 0) { return {.kind = Kind::kMessage, .data = data}; }
Header Tagged(uint64_t tag, uint64_t data = 0) {
  return {.kind = Kind::kMessage, .flags = kTagged, .tag = tag, .data = data};
}
Header Remote(Kind kind, uint64_t offset, uint64_t key, uint64_t data = 0) {
  return {.kind = kind, .tag = key, .data = data, .offset = offset};
}

// Passes `call` the list as Buffers.
template <typename Call>
ssize_t WithList(const iovec* parts, size_t count, Call&& call) {
  if (count > Buffers::kMaxParts || (parts == nullptr && count != 0))
    return Guard([] { return Refuse(FI_EINVAL, "a list has at most iov_limit buffers"); });
  Buffers buffers;
  for (const iovec& part : std::span(parts, count)) buffers.Append(part.iov_base, part.iov_len);
  return call(buffers);
}

ssize_t SendOne(fid_ep* endpoint, fi_addr_t to, const Header& header, const void* data, size_t size,
                void* context, uint64_t flags = 0) {
  return As<Endpoint>(endpoint).Transmit(to, {header, {data, size}, context, flags}, kPlusDefaults);
}

ssize_t SendList(fid_ep* endpoint, fi_addr_t to, const Header& header, const iovec* parts,
                 size_t count, void* context, uint64_t flags = 0,
                 Endpoint::Flags origin = kPlusDefaults) {
  return WithList(parts, count, [&](const Buffers& buffers) {
    return As<Endpoint>(endpoint).Transmit(to, {header, buffers, context, flags}, origin);
  });
}

ssize_t Inject(fid_ep* endpoint, fi_addr_t to, const Header& header, const void* data, size_t size,
               uint64_t flags = 0) {
  return As<Endpoint>(endpoint).Transmit(to, {header, {data, size}, nullptr, flags | kInjected},
                                         kSilent);
}

ssize_t PostList(fid_ep* endpoint, fi_addr_t from, Receive receive, const iovec* parts,
                 size_t count, Endpoint::Flags origin = kPlusDefaults) {
  if (receive.has(FI_PEEK | FI_DISCARD)) count = 0;
  return WithList(parts, count, [&](const Buffers& buffers) {
    receive.buffers = buffers;
    return As<Endpoint>(endpoint).Post(from, std::move(receive), origin);
  });
}

template <Kind kKind>
ssize_t AccessByMessage(fid_ep* endpoint, const fi_msg_rma* message, uint64_t flags) {
  return WithList(message->msg_iov, message->iov_count, [&](const Buffers& buffers) -> ssize_t {
    const fi_rma_iov* remote = message->rma_iov;
    if (message->rma_iov_count != 1 || (kKind == Kind::kWrite && remote->len < buffers.size()))
      return Guard(
          [] { return Refuse(FI_EINVAL, "give one remote range, with room for the data"); });
    const Header header = Remote(kKind, remote->addr, remote->key, message->data);
    return As<Endpoint>(endpoint).Transmit(
        message->addr, {header, buffers.Slice(0, remote->len), message->context, flags}, kGiven);
  });
}

constinit fi_ops_msg message_calls = {
    .size = sizeof message_calls,
    .recv =
        [](fid_ep* ep, void* data, size_t size, void*, fi_addr_t from, void* context) {
          return As<Endpoint>(ep).Post(
              from, {.flags = FI_MSG, .context = context, .buffers = {data, size}}, kPlusDefaults);
        },
    .recvv =
        [](fid_ep* ep, const iovec* parts, void**, size_t count, fi_addr_t from, void* context) {
          return PostList(ep, from, {.flags = FI_MSG, .context = context}, parts, count);
        },
    .recvmsg =
        [](fid_ep* ep, const fi_msg* message, uint64_t flags) {
          return PostList(ep, message->addr,
                          {.flags = (flags & ~FI_TAGGED) | FI_MSG, .context = message->context},
                          message->msg_iov, message->iov_count, kGiven);
        },
    .send = [](fid_ep* ep, const void* data, size_t size, void*, fi_addr_t to,
               void* context) { return SendOne(ep, to, Plain(), data, size, context); },
    .sendv = [](fid_ep* ep, const iovec* parts, void**, size_t count, fi_addr_t to,
                void* context) { return SendList(ep, to, Plain(), parts, count, context); },
    .sendmsg =
        [](fid_ep* ep, const fi_msg* message, uint64_t flags) {
          return SendList(ep, message->addr, Plain(message->data), message->msg_iov,
                          message->iov_count, message->context, flags, kGiven);
        },
    .inject = [](fid_ep* ep, const void* data, size_t size,
                 fi_addr_t to) { return Inject(ep, to, Plain(), data, size); },
    .senddata =
        [](fid_ep* ep, const void* data, size_t size, void*, uint64_t extra, fi_addr_t to,
           void* context) {
          return SendOne(ep, to, Plain(extra), data, size, context, FI_REMOTE_CQ_DATA);
        },
    .injectdata =
        [](fid_ep* ep, const void* data, size_t size, uint64_t extra, fi_addr_t to) {
          return Inject(ep, to, Plain(extra), data, size, FI_REMOTE_CQ_DATA);
        },
};

constinit fi_ops_tagged tagged_calls = {
    .size = sizeof tagged_calls,
    .recv =
        [](fid_ep* ep, void* data, size_t size, void*, fi_addr_t from, uint64_t tag,
           uint64_t ignore, void* context) {
          return As<Endpoint>(ep).Post(from, {tag, ignore, FI_TAGGED, {}, context, {data, size}},
                                       kPlusDefaults);
        },
    .recvv =
        [](fid_ep* ep, const iovec* parts, void**, size_t count, fi_addr_t from, uint64_t tag,
           uint64_t ignore, void* context) {
          return PostList(ep, from, {tag, ignore, FI_TAGGED, {}, context}, parts, count);
        },
    .recvmsg =
        [](fid_ep* ep, const fi_msg_tagged* message, uint64_t flags) {
          return PostList(
              ep, message->addr,
              {message->tag, message->ignore, (flags & ~FI_MSG) | FI_TAGGED, {}, message->context},
              message->msg_iov, message->iov_count, kGiven);
        },
    .send = [](fid_ep* ep, const void* data, size_t size, void*, fi_addr_t to, uint64_t tag,
               void* context) { return SendOne(ep, to, Tagged(tag), data, size, context); },
    .sendv = [](fid_ep* ep, const iovec* parts, void**, size_t count, fi_addr_t to, uint64_t tag,
                void* context) { return SendList(ep, to, Tagged(tag), parts, count, context); },
    .sendmsg =
        [](fid_ep* ep, const fi_msg_tagged* message, uint64_t flags) {
          return SendList(ep, message->addr, Tagged(message->tag, message->data), message->msg_iov,
                          message->iov_count, message->context, flags, kGiven);
        },
    .inject = [](fid_ep* ep, const void* data, size_t size, fi_addr_t to,
                 uint64_t tag) { return Inject(ep, to, Tagged(tag), data, size); },
    .senddata =
        [](fid_ep* ep, const void* data, size_t size, void*, uint64_t extra, fi_addr_t to,
           uint64_t tag, void* context) {
          return SendOne(ep, to, Tagged(tag, extra), data, size, context, FI_REMOTE_CQ_DATA);
        },
    .injectdata =
        [](fid_ep* ep, const void* data, size_t size, uint64_t extra, fi_addr_t to, uint64_t tag) {
          return Inject(ep, to, Tagged(tag, extra), data, size, FI_REMOTE_CQ_DATA);
        },
};

template <Kind kKind, typename Pointer>
ssize_t AccessOne(fid_ep* ep, Pointer data, size_t size, void* /*descriptor*/, fi_addr_t to,
                  uint64_t offset, uint64_t key, void* context) {
  return SendOne(ep, to, Remote(kKind, offset, key), data, size, context);
}

template <Kind kKind>
ssize_t AccessList(fid_ep* ep, const iovec* parts, void** /*descriptors*/, size_t count,
                   fi_addr_t to, uint64_t offset, uint64_t key, void* context) {
  return SendList(ep, to, Remote(kKind, offset, key), parts, count, context);
}

constinit fi_ops_rma access_calls = {
    .size = sizeof access_calls,
    .read = AccessOne<Kind::kRead>,
    .readv = AccessList<Kind::kRead>,
    .readmsg = AccessByMessage<Kind::kRead>,
    .write = AccessOne<Kind::kWrite>,
    .writev = AccessList<Kind::kWrite>,
    .writemsg = AccessByMessage<Kind::kWrite>,
    .inject =
        [](fid_ep* ep, const void* data, size_t size, fi_addr_t to, uint64_t offset, uint64_t key) {
          return Inject(ep, to, Remote(Kind::kWrite, offset, key), data, size);
        },
    .writedata =
        [](fid_ep* ep, const void* data, size_t size, void*, uint64_t extra, fi_addr_t to,
           uint64_t offset, uint64_t key, void* context) {
          return SendOne(ep, to, Remote(Kind::kWrite, offset, key, extra), data, size, context,
                         FI_REMOTE_CQ_DATA);
        },
    .injectdata =
        [](fid_ep* ep, const void* data, size_t size, uint64_t extra, fi_addr_t to, uint64_t offset,
           uint64_t key) {
          return Inject(ep, to, Remote(Kind::kWrite, offset, key, extra), data, size,
                        FI_REMOTE_CQ_DATA);
        },
};

constexpr Unsupported kNo;
constinit fi_ops_atomic no_atomics = {
    sizeof no_atomics, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo};
constinit fi_ops_collective no_collectives = {
    sizeof no_collectives, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo, kNo};

}  // namespace

void SetDataCalls(fid_ep& endpoint) {
  endpoint.msg = &message_calls;
  endpoint.tagged = &tagged_calls;
  endpoint.rma = &access_calls;
  endpoint.atomic = &no_atomics;
  endpoint.collective = &no_collectives;
}

}  // namespace neap::fabric
