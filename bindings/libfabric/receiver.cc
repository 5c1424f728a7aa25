#include "bindings/libfabric/receiver.h"

#include <algorithm>
#include <utility>

namespace neap::fabric {
namespace {

bool IsWellFormed(const Header& header, const Event& datagram) {
  return header.kind == Kind::kOffer ? Transfers::AddUpTo(RecordsOf<Piece>(datagram), header.size)
                                     : header.size == datagram.size();
}

}  // namespace

int Receiver::Post(Receive&& receive) {
  if (receive.has(FI_CLAIM) && !receive.has(FI_PEEK)) return PostClaim(receive);
  if (receive.has(FI_CLAIM) && claimed_.contains(receive.context))
    return Refuse(FI_EINVAL, "that context has claimed a message already; receive it first");
  if (posted_.size() >= kMaxOperations) return -FI_EAGAIN;
  const bool peek = receive.has(FI_PEEK);
  if (ServeFromStore(posted_.Add(std::move(receive)))) return 0;
  ServeAllStuck();
  if (peek) EndPeeks();
  return 0;
}

int Receiver::PostClaim(const Receive& receive) {
  auto claim = claimed_.extract(receive.context);
  if (claim.empty())
    return Refuse(FI_EINVAL, "that context has claimed no message; peek with FI_CLAIM first");
  Stored& stored = claim.mapped();
  if (stored.datagram) {
    Deliver(receive, std::move(stored));
  } else {
    Take(receive, *stored.connection, stored.header);
  }
  return 0;
}

// True if the receive is no longer posted.
bool Receiver::ServeFromStore(Posted::Entry entry) {
  Store& store = StoreFor(entry->has(FI_TAGGED));
  bool stays = true;
  for (auto next = store.begin(); next != store.end() && stays;) {
    const auto stored = next++;
    const Address& sender = stored->connection->name;
    if (!entry->Matches(stored->header, sender)) continue;
    if (const std::optional<Receive> receive =
            posted_.Offer(entry, stored->header, sender, stays)) {
      Stored taken = std::move(*stored);
      store.erase(stored);
      Deliver(*receive, std::move(taken));
    }
  }
  return !stays;
}

bool Receiver::Cancel(const void* context) {
  const auto chosen = [&](const Receive& each) { return each.context == context; };
  return posted_.Fail(FailureFrom(NEAP_CANCELLED), chosen, /*most=*/1) != 0;
}

void Receiver::CancelAll() {
  posted_.Fail(FailureFrom(NEAP_CANCELLED), [](const Receive&) { return true; });
}

void Receiver::GiveUpOn(const Address& sender, Failure failure) {
  posted_.Fail(failure, [&](const Receive& each) { return each.from == sender; });
}

bool Receiver::OnOpen(Connection& connection) {
  const bool crowded = room_.Open();
  Grant(connection, 1);
  return crowded;
}

void Receiver::Recall(Connection& connection) const {
  Room::Account& account = connection.account;
  account.window = std::min(account.window, room_.share());
  if (account.credit > room_.share())
    connection.channel.Post({.kind = Kind::kRecall, .size = room_.share()});
}

void Receiver::OnReturn(Connection& connection, const Header& returned) {
  if (!room_.Spend(connection.account, returned.size))
    return connection.channel.AbortForProtocol("a peer returned credit that it did not have");
  ServeAllStuck();
}

void Receiver::OnMessage(Connection& connection, const Header& header, const Event& datagram) {
  Channel& channel = connection.channel;
  if (!IsWellFormed(header, datagram))
    return channel.AbortForProtocol("a peer sent a message that is not of the size that it states");
  if ((header.flags & kTaken) != 0) {
    const auto taker = connection.takers.extract(header.id);
    if (taker.empty()) return channel.AbortForProtocol("a peer sent a message that was not taken");
    Deliver(taker.mapped(), connection, header, datagram);
  } else if (!room_.Spend(connection.account, CostOf(header))) {
    return channel.AbortForProtocol("a peer sent a message without credit");
  } else if (const std::optional<Receive> receive = posted_.Match(header, connection.name)) {
    Deliver(*receive, connection, header, datagram);
  } else {
    StoreFor((header.flags & kTagged) != 0).push_back(Keep(connection, header, datagram));
  }
  if ((header.flags & kAwaitsDone) != 0) channel.Post({.kind = Kind::kDone, .id = header.id});
  carrier_.must_flush |= (header.flags & kAwaitsAck) != 0;
  TopUp(connection);
}

Receiver::Stored Receiver::Keep(Connection& connection, const Header& header,
                                const Event& datagram) {
  Result<Message> kept = carrier_.node.Keep(datagram);
  if (!kept.ok()) throw std::bad_alloc();
  room_.Store(connection.account, CostOf(header));
  return {header, connection.shared_from_this(), std::move(kept).value()};
}

void Receiver::Deliver(const Receive& receive, Stored stored) {
  Connection& connection = *stored.connection;
  if (receive.has(FI_PEEK) && receive.has(FI_CLAIM)) {
    const Header header = stored.header;
    claimed_.emplace(receive.context, std::move(stored));
    return posted_.Complete(receive, header, connection.name);
  }
  room_.Release(connection.account, CostOf(stored.header));
  Deliver(receive, connection, stored.header, *stored.datagram);
  TopUp(connection);
}

void Receiver::Deliver(const Receive& receive, Connection& connection, const Header& header,
                       const Event& datagram) {
  if (receive.has(FI_PEEK) && receive.has(FI_CLAIM))
    return Deliver(receive, Keep(connection, header, datagram));
  const Buffers into = receive.buffers.Slice(0, receive.has(FI_DISCARD) ? 0 : header.size);
  if (header.kind == Kind::kMessage) {
    into.Fill(datagram.payload());
    return posted_.Complete(receive, header, connection.name);
  }
  const auto done = [this, receive, header, &connection](Failure failure) {
    posted_.Complete(receive, header, connection.name, failure);
    connection.channel.Post({.kind = Kind::kDone, .error = failure.error, .id = header.id});
  };
  if (const Failure failure = connection.channel.failure())
    return done(into.size() != 0 ? failure : Failure());
  connection.transfers.Start({.local = into, .remote = RecordsOf<Piece>(datagram), .done = done});
}

bool Receiver::Grant(Connection& connection, size_t need) {
  if (!room_.Grant(connection.account, need, carrier_.port.stats().held_bytes)) return false;
  Search& search = connection.search;
  const bool was_stuck = search.need != 0;
  // One that nobody waits for yet can ride on the next datagram.
  connection.channel.Post(
      {.kind = Kind::kGrant, .size = connection.account.granted}, {},
      /*flush=*/was_stuck || connection.account.credit == connection.account.granted);
  if (!was_stuck) return true;
  search = {.listing_due = search.listing_due, .listing_stale = search.listing_due};
  stuck_.erase(&connection);
  EndPeeks();
  return true;
}

void Receiver::TopUp(Connection& connection) {
  if (connection.channel.failure()) return;
  if (connection.search.need != 0) {
    Grant(connection, connection.search.need);
  } else if (Room::IsLow(connection.account)) {
    Grant(connection, connection.account.window / 2 + 1);
  }
}

void Receiver::OnStuck(Connection& connection, const Header& stuck) {
  if (stuck.data == 0 || stuck.data > CostOf({.kind = Kind::kMessage, .size = kMaxEager}))
    return connection.channel.AbortForProtocol("a peer asked for credit that no message costs");
  if (stuck.size != connection.account.granted) return;  // A grant is on its way.
  stuck_.insert(&connection);
  connection.search.need = stuck.data;
  connection.search.more_waits = true;
  ServeStuck(connection);
}

void Receiver::ServeAllStuck() {
  for (auto next = stuck_.begin(); next != stuck_.end();) ServeStuck(**next++);
}

// Grants credit if there is room by now. Otherwise it starts a pass, if there is something new.
void Receiver::ServeStuck(Connection& connection) {
  Search& search = connection.search;
  if (Grant(connection, search.need) || search.listing_due) return;
  if (!posted_.HasAnyFor(connection.name, search.more_waits ? 0 : search.searched)) return;
  search.horizon = posted_.next_serial();
  search.more_waits = false;
  search.listing_due = true;
  connection.channel.Post({.kind = Kind::kLook});
}

void Receiver::OnListing(Connection& connection, const Header& header, const Event& datagram) {
  Search& search = connection.search;
  const std::vector<Header> waiting = RecordsOf<Header>(datagram);
  const bool last = (header.flags & kLast) != 0;
  if (!std::exchange(search.listing_due, false) || (waiting.empty() && !last))
    return connection.channel.AbortForProtocol("a peer sent a listing that was not asked for");
  if (!std::exchange(search.listing_stale, false)) {
    for (const Header& message : waiting) {
      if (std::optional<Receive> receive = posted_.Match(message, connection.name, search.horizon))
        Take(std::move(*receive), connection, message);
    }
    if (!last && posted_.HasAnyFor(connection.name, 0, search.horizon)) {
      search.listing_due = true;
      return connection.channel.Post({.kind = Kind::kLook, .id = waiting.back().id + 1});
    }
    // After a pass that was cut short, the sender does not say when it has more.
    search.more_waits |= !last;
    search.searched = search.horizon;
    EndPeeks();
  }
  if (search.need != 0) ServeStuck(connection);
}

// There is no room for a message that is only claimed, so that stays at its sender.
void Receiver::Take(Receive receive, Connection& connection, const Header& message) {
  Channel& channel = connection.channel;
  if (connection.takers.contains(message.id))
    channel.AbortForProtocol("a peer listed a message twice");
  if (channel.failure())
    return posted_.Complete(receive, message, connection.name, channel.failure());
  if (receive.has(FI_PEEK) && receive.has(FI_CLAIM)) {
    channel.Post({.kind = Kind::kReserve, .id = message.id});
    return Deliver(receive, {message, connection.shared_from_this()});
  }
  connection.takers.emplace(message.id, std::move(receive));
  channel.Post({.kind = Kind::kTake, .id = message.id});
}

// A peek has found nothing once every stuck sender that it is open to has been searched for it.
void Receiver::EndPeeks() {
  if (!posted_.has_peeks()) return;
  posted_.Fail({FI_ENOMSG}, [&](const Receive& each) {
    return each.has(FI_PEEK) && std::ranges::none_of(stuck_, [&](const Connection* stuck) {
             return each.IsOpenTo(stuck->name) && each.serial >= stuck->search.searched;
           });
  });
}

// Its stored messages can still be received.
void Receiver::OnDown(Connection& connection) {
  if (connection.state != Connection::State::kOpen) return;
  room_.Close(connection.account);
  for (const auto& [id, receive] : connection.takers)
    posted_.Complete(receive, {.tag = receive.tag}, connection.name, connection.channel.failure());
  connection.takers.clear();
  stuck_.erase(&connection);
  EndPeeks();
}

}  // namespace neap::fabric
