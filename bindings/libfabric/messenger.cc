#include "bindings/libfabric/messenger.h"

#include <poll.h>

#include <chrono>
#include <string>
#include <utility>

#include "bindings/libfabric/settings.h"

namespace neap::fabric {
namespace {

// How long closing waits for a peer to take the next injected message, and then for its goodbye.
constexpr std::chrono::seconds kLinger(30);
constexpr std::chrono::seconds kGoodbyeTime(5);

}  // namespace

Messenger::Messenger(Carrier carrier, const Address& name, const Domain& domain, Reporter& reporter,
                     uint64_t remote_access)
    : carrier_(std::move(carrier)),
      backlog_{.limit = RoomFor(carrier_.node)},
      receiver_(carrier_, reporter, RoomFor(carrier_.node)),
      target_(domain, reporter, remote_access),
      directory_(carrier_, reporter, backlog_, receiver_, name) {}

int Messenger::Submit(const Address& destination, Transmission& transmission) {
  Connection* connection = directory_.Reach(destination);
  if (connection == nullptr) return -FI_EHOSTUNREACH;
  const bool accepted = connection->sender.Submit(transmission);
  carrier_.must_flush |= (transmission.flags & FI_MORE) == 0;
  Flush();
  // Credit comes with a poll, and a caller that only injects would never make one.
  if (!accepted || connection->sender.is_waiting()) Progress();
  return accepted ? 0 : -FI_EAGAIN;
}

int Messenger::Post(Receive&& receive) {
  // Only a connection can tell that the sender has died.
  if (receive.from && !receive.has(FI_PEEK | FI_CLAIM) &&
      directory_.Reach(*receive.from) == nullptr)
    return -FI_EHOSTUNREACH;
  const int result = receiver_.Post(std::move(receive));
  Flush();
  return result;
}

bool Messenger::Cancel(const void* context) {
  bool found = receiver_.Cancel(context);
  directory_.ForEach(
      [&](Connection& connection) { found = found || connection.sender.Cancel(context); });
  return found;
}

void Messenger::Withdraw(const Region& region) {
  directory_.ForEach([&](Connection& connection) { connection.transfers.Cancel(&region); });
}

void Messenger::Flush() {
  if (std::exchange(carrier_.must_flush, false)) carrier_.node.Flush();
}

bool Messenger::Progress() {
  polled = true;
  if (closed_) return false;
  const Batch batch = carrier_.node.Poll({});
  carrier_.must_flush = false;
  for (const Event& event : batch) {
    try {
      Dispatch(event);
    } catch (const std::bad_alloc&) {
      // An event is lost, so the connection's operations have to end with errors.
      Log(FI_LOG_WARN, "memory has run out, so a connection ends");
      if (Connection* connection = directory_.Find(event.peer()))
        connection->channel.Abort(FailureFrom(NEAP_NO_MEMORY), nullptr);
    }
  }
  if (std::exchange(carrier_.must_retry, false)) directory_.ForEach(Resume);
  target_.Resume();
  Flush();
  return !batch.empty();
}

void Messenger::Dispatch(const Event& event) {
  if (event.type() == EventType::kClosed) closed_ = true;
  if (event.type() == EventType::kPeerUp) return directory_.OnUp(event.peer());
  Connection* connection = directory_.Find(event.peer());
  if (connection == nullptr) {
    // There was no memory for it when it came up.
    if (event.type() == EventType::kMessage)
      static_cast<void>(carrier_.node.Disconnect(event.peer(), {}));
    return;
  }
  switch (event.type()) {
    case EventType::kMessage:
      return OnDatagram(*connection, event);
    case EventType::kOutcome:
      return OnOutcome(*connection, event);
    case EventType::kWritable:
      return Resume(*connection);
    case EventType::kPeerDown:
      return directory_.OnDown(*connection, event.cause().code());
    default:
      return;
  }
}

void Messenger::OnDatagram(Connection& connection, const Event& datagram) {
  if (connection.channel.failure()) return;
  const std::optional<Header> header = HeaderOf(datagram);
  if (header && (header->kind == Kind::kHello || header->kind == Kind::kWelcome))
    return directory_.OnGreeting(connection, *header, datagram);
  if (!header || connection.state != Connection::State::kOpen)
    return connection.channel.AbortForProtocol("a peer is not an endpoint of this provider");
  switch (header->kind) {
    case Kind::kMessage:
    case Kind::kOffer:
      connection.sender.NoteMessage();
      return receiver_.OnMessage(connection, *header, datagram);
    case Kind::kStuck:
      return receiver_.OnStuck(connection, *header);
    case Kind::kReturn:
      return receiver_.OnReturn(connection, *header);
    case Kind::kListing:
      return receiver_.OnListing(connection, *header, datagram);
    case Kind::kDone:
      return connection.sender.OnDone(*header, datagram);
    case Kind::kGrant:
      return connection.sender.OnGrant(*header);
    case Kind::kLook:
      return connection.sender.OnLook(*header);
    case Kind::kRecall:
      return connection.sender.OnRecall(*header);
    case Kind::kTake:
    case Kind::kReserve:
      return connection.sender.OnTake(*header);
    case Kind::kWrite:
    case Kind::kRead:
      return target_.Serve(connection, *header, datagram);
    default:
      return connection.channel.AbortForProtocol("a peer sent a datagram of an unknown kind");
  }
}

void Messenger::OnOutcome(Connection& connection, const Event& outcome) {
  const neap_status cause = outcome.cause().code();
  const Failure failure = outcome.outcome() == Outcome::kDelivered ? Failure() : FailureFrom(cause);
  const Owner owner = OwnerOf(outcome.tag());
  if (owner == Owner::kTransfer)
    return connection.transfers.OnOutcome(IdOf(outcome.tag()), failure);
  if (owner != Owner::kChannel) connection.sender.OnOutcome(outcome.tag(), failure);
  // A lost datagram leaves a gap. If the connection is not ending anyway, the peer has refused it.
  if (failure && outcome.cause().error_class() != NEAP_CLASS_RECONNECT && cause != NEAP_CLOSED &&
      cause != NEAP_DRAINING)
    connection.channel.Abort(failure, outcome.cause().text());
}

void Messenger::Resume(Connection& connection) {
  connection.channel.Resume();
  connection.transfers.Resume();
  connection.sender.Resume();
}

void Messenger::Close(Lock& lock) {
  const auto poll_once = [&] {
    if (Progress()) return;
    pollfd entry{Descriptor(), POLLIN, 0};
    lock.unlock();
    poll(&entry, 1, 1);
    lock.lock();
  };
  receiver_.CancelAll();
  size_t left = 0;
  for (Clock::time_point deadline; backlog_.injections != 0; poll_once()) {
    if (std::exchange(left, backlog_.injections) != backlog_.injections)
      deadline = Clock::now() + kLinger;
    if (Clock::now() < deadline) continue;
    Log(FI_LOG_WARN, "closing with injected messages unsent: their peer takes no more, or is gone");
    break;
  }
  // These have carried nothing but a hello, which is not worth waiting for.
  directory_.ForEach([](Connection& connection) {
    if (connection.state != Connection::State::kOpen)
      connection.channel.Abort(FailureFrom(NEAP_CANCELLED), nullptr);
  });
  carrier_.node.StartClose(kGoodbyeTime);
  while (!closed_) poll_once();

  const neap_node_stats stats = carrier_.node.stats();
  Log(FI_LOG_INFO,
      ("closed after sending " + std::to_string(stats.messages_sent) + " datagrams and receiving " +
       std::to_string(stats.messages_received) + ", with " + std::to_string(stats.reconnects) +
       " reconnects and a peak of " + std::to_string(stats.memory_peak_bytes) + " bytes")
          .c_str());
}

}  // namespace neap::fabric
