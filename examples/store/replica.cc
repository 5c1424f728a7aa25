#include "examples/store/replica.h"

#include <stdexcept>
#include <utility>

#include "examples/store/name_lock.h"

namespace store {

Task Replica::Call(Stream& stream, Header request, std::span<const neap::Segment> payload) {
  if (closed_) throw std::runtime_error("the server is shutting down");
  if (stream.number == 0 && peer_) {
    // The replica may have restarted since this connection was last used. A first request does no
    // harm twice, so it gets a second chance on a new one.
    stream = {++last_number_, *peer_};
    try {
      co_await Exchange(stream, request, payload);
      co_return;
    } catch (const std::exception&) {
      if (stream.peer == peer_ || closed_) throw;
    }
    stream = {};
  }
  if (stream.number == 0) {
    if (!peer_) peer_ = loop_.node().Connect(address_).value();
    stream = {++last_number_, *peer_};
  }
  co_await Exchange(stream, request, payload);
}

Task Replica::End(Stream stream) {
  const Header request{.kind = Kind::kEnd};
  if (stream.peer == peer_) co_await Exchange(stream, request, {});
}

Task Replica::Exchange(Stream stream, Header request, std::span<const neap::Segment> payload) {
  if (stream.peer != peer_) throw std::runtime_error(last_loss_);
  request.stream = stream.number;
  request.id = ++last_number_;
  Pending& call = calls_[request.id];
  try {
    co_await loop_.Deliver(stream.peer, [&](uint64_t tag) {
      return port_.Send(stream.peer, kReplicaPort, payload,
                        {.header = request.bytes(), .tag = tag, .borrow = true});
    });
  } catch (const neap::Error& error) {
    // If the connection is ending, kPeerDown follows and says more.
    if (error.status().code() == NEAP_NO_SUCH_PORT) {
      Finish(call, Failure("it is a Neap node, but not a store"));
    } else if (error.status().error_class() != NEAP_CLASS_RECONNECT) {
      Finish(call, Failure(error.what()));
    }
  }
  if (!call.over) co_await call.waiter;
  const std::exception_ptr error = calls_.extract(request.id).mapped().error;
  if (error) std::rethrow_exception(error);
}

void Replica::Close() {
  closed_ = true;
  if (peer_) static_cast<void>(loop_.node().Disconnect(*peer_, {}));  // It may be down already.
}

bool Replica::OnEvent(const neap::Event& event) {
  if (event.peer() != peer_) return false;
  if (event.type() == neap::EventType::kPeerDown) {
    peer_.reset();
    last_loss_ = "replica " + std::string(event.details());  // They start with the address.
    const auto error = std::make_exception_ptr(std::runtime_error(last_loss_));
    for (auto& [id, call] : calls_) Finish(call, error);
  } else if (event.type() == neap::EventType::kMessage) {
    const std::optional<Header> reply = Header::Of(event);
    const auto found = reply ? calls_.find(reply->id) : calls_.end();
    if (!reply || found == calls_.end()) {
      const auto error = Failure("it speaks another version of the store's protocol");
      for (auto& [id, call] : calls_) Finish(call, error);
    } else if (reply->kind == Kind::kBusy) {
      Finish(found->second, std::make_exception_ptr(Busy()));
    } else {
      Finish(found->second, reply->kind == Kind::kOk ? nullptr : Failure(event.ToString()));
    }
  }
  return true;
}

void Replica::Finish(Pending& call, std::exception_ptr error) {
  if (std::exchange(call.over, true)) return;
  call.error = std::move(error);
  loop_.WakeAll(call.waiter);
}

std::exception_ptr Replica::Failure(const std::string& cause) const {
  return std::make_exception_ptr(std::runtime_error("replica " + address_ + ": " + cause));
}

}  // namespace store
