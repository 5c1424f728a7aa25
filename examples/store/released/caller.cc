#include "examples/store/released/caller.h"

namespace store::released {

// Ending a stream that never began changes nothing.
Task Caller::Check() {
  if (!peer_) co_return;
  const neap::Peer peer = *peer_;
  const Query nothing{.header = {.kind = Kind::kEnd}};
  Reply reply;
  try {
    co_await Call(peer, nothing, reply);
  } catch (const NoReply&) {
    if (peer == peer_) throw;
  }
}

neap::Peer Caller::Connect() {
  if (!peer_) peer_ = loop_.node().ConnectByName(names_).value();
  return *peer_;
}

void Caller::Disconnect() {
  if (peer_) static_cast<void>(loop_.node().Disconnect(*peer_, {}));  // It may be down already.
}

Task Caller::Call(neap::Peer peer, Query query, Reply& reply) {
  if (peer != peer_) throw NoReply(last_loss_);
  Header request = Header::From(query.header, ++last_id_);
  Pending& call = calls_[request.id];
  try {
    if (!query.bulk.empty()) {
      request.remote.cookie = loop_.node().Expose(peer, query.bulk, query.bulk_access()).value();
      request.remote.size = static_cast<uint32_t>(query.bulk.size());
    }
    co_await loop_.Deliver(peer, [&](uint64_t tag) {
      return port_.Send(peer, remote_port_, query.payload,
                        {.header = request.bytes(), .tag = tag, .borrow = true});
    });
  } catch (const neap::Error& error) {
    // If the connection is ending, kPeerDown follows and says more.
    if (error.status().code() == NEAP_NO_SUCH_PORT) {
      Fail(call, "it is a Neap node, but not a store");
    } else if (error.status().error_class() != NEAP_CLASS_RECONNECT) {
      Fail(call, error.what());
    }
  }
  if (!call.over()) co_await call.waiter;
  // It may have gone with the connection.
  if (request.remote.size != 0) static_cast<void>(loop_.node().Revoke(peer, request.remote.cookie));
  Pending ended = std::move(calls_.extract(request.id).mapped());
  if (!ended.reply) throw NoReply(ended.failure);
  reply = *std::move(ended.reply);
}

bool Caller::OnEvent(const neap::Event& event) {
  if (event.peer() != peer_) return false;
  if (event.type() == neap::EventType::kPeerDown) {
    peer_.reset();
    last_loss_ = event.details();
    for (auto& [id, call] : calls_) Fail(call, last_loss_);
  } else if (event.type() == neap::EventType::kMessage) {
    const std::optional<Header> reply = Header::Of(event);
    const auto found = reply ? calls_.find(reply->id) : calls_.end();
    if (!reply || found == calls_.end()) {
      for (auto& [id, call] : calls_)
        Fail(call, "it speaks another version of the store's protocol");
    } else {
      found->second.reply = {reply->ForCall(), event.ToString()};
      loop_.WakeAll(found->second.waiter);
    }
  }
  return true;
}

void Caller::Fail(Pending& call, const std::string& cause) {
  if (call.over()) return;
  call.failure = cause;
  loop_.WakeAll(call.waiter);
}

}  // namespace store::released
