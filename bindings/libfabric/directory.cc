#include "bindings/libfabric/directory.h"

#include <chrono>

namespace neap::fabric {

// No two endpoints listen at one address at the same time, so the time tells them apart.
Directory::Directory(Carrier& carrier, Reporter& reporter, Backlog& backlog, Receiver& receiver,
                     const Address& name)
    : carrier_(carrier),
      reporter_(reporter),
      backlog_(backlog),
      receiver_(receiver),
      name_(name),
      incarnation_(std::chrono::system_clock::now().time_since_epoch().count()) {}

Connection& Directory::Add(Peer peer) {
  auto connection = std::make_shared<Connection>(carrier_, peer, reporter_, backlog_);
  return *connections_.emplace(peer, std::move(connection)).first->second;
}

Connection* Directory::Dial(const Address& name) {
  const Result<Peer> peer = carrier_.node.Connect(name.Text());
  if (!peer.ok()) {
    Log(FI_LOG_WARN, peer.error().what());
    return nullptr;
  }
  try {
    Connection& connection = Add(peer.value());
    connection.state = Connection::State::kDialled;
    connection.name = name;
    Greet(connection, Kind::kHello);
    routes_[name] = &connection;
    return &connection;
  } catch (const std::bad_alloc&) {
    static_cast<void>(carrier_.node.Disconnect(peer.value(), {}));
    throw;
  }
}

void Directory::Greet(Connection& connection, Kind kind) const {
  const Greeting greeting{.incarnation = incarnation_, .from = name_, .to = connection.name};
  connection.channel.Post({.kind = kind}, {&greeting, sizeof greeting});
}

void Directory::OnUp(Peer peer) {
  if (Find(peer) == nullptr) Add(peer);
}

void Directory::OnGreeting(Connection& connection, const Header& header, const Event& datagram) {
  const bool hello = header.kind == Kind::kHello;
  const std::vector<Greeting> greetings = RecordsOf<Greeting>(datagram);
  if (greetings.empty() || greetings[0].version < kProtocolVersion ||
      (greetings[0].from.version != 4 && greetings[0].from.version != 6) ||
      connection.state != (hello ? Connection::State::kAccepted : Connection::State::kDialled))
    return connection.channel.AbortForProtocol("a peer's greeting is wrong, or out of turn");
  connection.incarnation = greetings[0].incarnation;
  if (hello) return OnHello(connection, greetings[0]);
  Open(connection);
}

void Directory::OnHello(Connection& connection, const Greeting& hello) {
  connection.name = hello.from;
  const auto route = routes_.find(hello.from);
  if (route == routes_.end()) return Adopt(connection);
  // The dialler would not see the clash if it is this endpoint, or knows it by another name.
  if (hello.from == name_ || hello.to != name_) {
    Greet(connection, Kind::kWelcome);
    return Open(connection);
  }
  // Of two that cross, the one that the lower address has dialled stays. If the other is open
  // already, this one is the loser, or else the peer has seen the end of that one first.
  const Connection& current = *route->second;
  const bool yields = current.state == Connection::State::kDialled
                          ? hello.from < name_
                          : current.incarnation != hello.incarnation;
  if (yields) return Adopt(connection);
  parked_.emplace(connection.name, &connection);
  connection.state = Connection::State::kParked;
}

// Makes an accepted connection the one to send on.
void Directory::Adopt(Connection& connection) {
  Connection*& route = routes_[connection.name];
  Connection* former = std::exchange(route, &connection);
  // One to an earlier endpoint at that address ends by itself, after its last messages.
  if (former != nullptr && former->state == Connection::State::kDialled) {
    connection.sender.TakeOver(former->sender);
    former->channel.Abort(FailureFrom(NEAP_CANCELLED), nullptr);
  }
  Greet(connection, Kind::kWelcome);
  Open(connection);
}

void Directory::Open(Connection& connection) {
  connection.state = Connection::State::kOpen;
  if (receiver_.OnOpen(connection)) ForEach([&](Connection& each) { receiver_.Recall(each); });
  connection.sender.Start();
}

Connection* Directory::TakeParked(const Address& name) {
  const auto parked = parked_.extract(name);
  return parked.empty() ? nullptr : parked.mapped();
}

void Directory::OnDown(Connection& connection, neap_status cause) {
  const auto owner = connections_.extract(connection.channel.peer());
  const Address& name = connection.name;
  connection.channel.OnDown(FailureFrom(cause));
  if (connection.state == Connection::State::kParked)
    std::erase_if(parked_, [&](const auto& each) { return each.second == &connection; });

  const auto route = routes_.find(name);
  const bool was_route = route != routes_.end() && route->second == &connection;
  Connection* successor = was_route ? TakeParked(name) : nullptr;
  if (was_route) routes_.erase(route);
  if (successor != nullptr && connection.state == Connection::State::kDialled)
    successor->sender.TakeOver(connection.sender);
  connection.sender.OnDown();
  connection.transfers.OnDown();
  receiver_.OnDown(connection);
  if (successor != nullptr) return Adopt(*successor);
  if (!was_route || !receiver_.Awaits(name)) return;

  // An endpoint that has closed in good order is no error at once: a program may well leave a
  // receive posted at its end. If that stays, a new connection finds out whether anybody is there.
  const bool orderly = connection.state == Connection::State::kOpen &&
                       connection.channel.failure().cause == NEAP_PEER_CLOSED;
  if (!orderly || Dial(name) == nullptr) receiver_.GiveUpOn(name, connection.channel.failure());
}

}  // namespace neap::fabric
