#include "examples/store/remote_store.h"

#include <stdexcept>
#include <utility>

#include "examples/store/name_lock.h"

namespace store {

RemoteStore::RemoteStore(Loop& loop, std::string names, uint16_t port,
                         std::optional<neap::Client> calls, neap::Port released_port,
                         const std::string& role)
    : node_(loop.node()),
      names_(std::move(names)),
      is_replica_(port == kReplicaPort),
      calls_(std::move(calls)),
      released_(loop, released_port, is_replica_ ? released::kReplicaPort : released::kClientPort,
                names_) {
  if (calls_) {
    service_ = calls_->Find(names_, port).value();
    if (role.empty()) return;
    if (auto in_role = calls_->Find(names_, port, {.role = role}); in_role.ok()) {
      spare_ = std::move(in_role).value();
      service_.swap(spare_);
    }
  } else {
    // This checks the names as Find() would.
    static_cast<void>(node_.Disconnect(node_.ConnectByName(names_).value(), {}));
  }
}

Task RemoteStore::Call(Stream& stream, Query query, Reply* reply) {
  Reply answer;
  try {
    if (stream.number == 0) co_await Begin(stream);
    query.header.stream = stream.number;
    Task call = stream.released ? released_.Call(stream.peer, query, answer)
                                : Exchange(stream.peer, query, answer);
    co_await call;
  } catch (const NoReply& error) {
    throw NoReply(closed_ ? kShuttingDown : Blame(error.what()));
  }
  if (answer.header.kind == Kind::kBusy) throw Busy();
  if (answer.header.kind != Kind::kOk) throw std::runtime_error(Blame(answer.payload));
  if (reply != nullptr) *reply = std::move(answer);
}

Task RemoteStore::End(Stream stream) {
  const Query query{.header = {.kind = Kind::kEnd}};
  co_await Call(stream, query);
}

// A server that has refused a call is asked again only once that connection has ended.
Task RemoteStore::Begin(Stream& stream) {
  std::optional<neap::Peer> peer;
  co_await released_.Check();
  if (calls_ && !released_.connected()) co_await Greet(peer);
  if (closed_) throw NoReply(kShuttingDown);
  stream = {++last_stream_, peer ? *peer : released_.Connect(), !peer};
}

// This is the only call that Neap may take to a new connection. It leaves `peer` empty if the
// server serves no calls.
Task RemoteStore::Greet(std::optional<neap::Peer>& peer) {
  const Header hello{.kind = Kind::kHello};
  const neap::CallOptions options{.header = hello.bytes(),
                                  .timeout = neap::kForever,
                                  .max_reply_size = 1,
                                  .repeatable = true,
                                  .fail_fast = true};
  const uint64_t swaps = swaps_;
  neap::Reply reply = co_await service().Async(neap::Bytes(), options);
  if (reply.cause().code() == NEAP_NOT_ALLOWED && spare_) {
    // Another stream may have been refused first.
    if (swaps == swaps_) {
      service_.swap(spare_);
      ++swaps_;
    }
    reply = co_await service().Async(neap::Bytes(), options);
  }
  if (reply.ok()) {
    peer = reply->peer();
  } else if (reply.cause().code() != NEAP_NO_SUCH_PORT) {
    throw NoReply(reply.error());
  }
}

// It takes as long as the disk does, and fails when its connection ends.
Task RemoteStore::Exchange(neap::Peer peer, Query query, Reply& reply) {
  const Kind kind = query.header.kind;
  const neap::CallOptions options{
      .header = query.header.bytes(),
      .timeout = neap::kForever,
      .max_reply_size = kind == Kind::kOpen || kind == Kind::kList ? kInlineSize : 1,
      .borrow = true,
      .bulk = query.bulk,
      .bulk_access = query.bulk_access(),
      .peer = peer};
  const neap::Reply end = co_await service().Async(query.payload, options);
  if (!end.ok() && end.cause().code() != NEAP_SERVER_ERROR) throw NoReply(end.error());
  const std::optional<Header> header = end.ok() ? Header::Of(*end) : Header{.kind = Kind::kError};
  if (!header) throw NoReply("it is a Neap node, but not a store");
  reply = {*header, end->ToString()};
}

void RemoteStore::Close() {
  closed_ = true;
  service_.reset();
  spare_.reset();
  released_.Disconnect();
}

const neap::Service& RemoteStore::service() const {
  if (!service_) throw NoReply(kShuttingDown);
  return *service_;
}

// What Neap says of a connection starts with its names already.
std::string RemoteStore::Blame(const std::string& cause) const {
  return (is_replica_ ? "replica " : "") +
         (cause.starts_with(names_) ? cause : names_ + ": " + cause);
}

}  // namespace store
