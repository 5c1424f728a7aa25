#include "examples/store/released/listener.h"

namespace store::released {

Listener::Listener(Loop& loop, Sessions& sessions, const std::vector<std::string>& replica_keys)
    : loop_(loop),
      sessions_(sessions),
      client_port_(loop.node().Bind(kClientPort, {.max_message_size = kInlineSize}).value()),
      replica_port_(
          loop.node()
              .Bind(kReplicaPort,
                    {.max_message_size = kPieceSize, .aligned = true, .keys = replica_keys})
              .value()) {}

void Listener::OnMessage(const neap::Event& message) {
  const bool from_server = message.port() == kReplicaPort;
  if (message.remote_port() == NEAP_PING_PORT) return;
  if (!from_server && message.port() != kClientPort) return;
  const neap::Port port = from_server ? replica_port_ : client_port_;
  const std::optional<Header> header = Header::Of(message);
  if (!header) {
    Refuse(port, message, 0,
           "this server speaks only version " + std::to_string(kProtocolVersion) +
               " of the store's protocol on this port; use a client of the same release");
    return;
  }
  const Request request{
      .header = header->ForCall(),
      .origin = {port, message.peer(), from_server},
      .bulk = {header->remote.cookie, header->remote.offset, header->remote.size}};
  if (sessions_.Admits(request)) {
    loop_.Spawn(Answer(request, header->id, message));
  } else {
    Refuse(port, message, header->id, kShuttingDown);
  }
}

Task Listener::Answer(Request request, uint64_t id, neap::Event message) {
  const Origin& origin = request.origin;
  const uint16_t remote_port = message.remote_port();
  const auto respond = [&](const Reply& reply) -> Task {
    const Header header = Header::From(reply.header, id);
    co_await loop_.Queue(origin.peer, [&] {
      return origin.port.Send(origin.peer, remote_port, neap::AsBytes(reply.payload),
                              {.header = header.bytes()});
    });
  };
  try {
    // A kept piece counts against its port, so a slow disk stops the senders.
    neap::Message piece;
    if (request.header.kind == Kind::kWrite && request.bulk.size == 0) {
      piece = loop_.node().Keep(message).value();
      message = *piece;
    }
    co_await sessions_.Serve(request, message, respond);
  } catch (const neap::Error&) {
    sessions_.Dismiss(origin.peer, /*down=*/false);
  }
}

// This does not wait for room, so a peer that is turned away costs no memory.
void Listener::Refuse(neap::Port port, const neap::Event& message, uint64_t id,
                      const std::string& cause) {
  const Header reply{.kind = Kind::kError, .id = id};
  const neap::Status status = port.Send(message.peer(), message.remote_port(), neap::AsBytes(cause),
                                        {.header = reply.bytes()});
  if (!status.ok()) sessions_.Dismiss(message.peer(), /*down=*/false);
}

}  // namespace store::released
