#include "examples/store/server.h"

#include <malloc.h>

#include <chrono>
#include <utility>

namespace store {
namespace {

constexpr size_t kDiskThreads = 8;  // Enough that a few slow fsyncs leave some for other clients.

// A request that waits for a name stays in its port, where it must leave room for a whole piece.
// Each takes a page at most, and a few more are for the piece's own records.
constexpr size_t kReplicaReserve = kPieceSize + (NameLock::kMaxRivals + 4) * kBlockSize;

// After a failure the request goes without an answer, which fails its call.
void Respond(const neap::Event& request, const Reply& reply) {
  static_cast<void>(
      reply.header.kind == Kind::kError
          ? neap::AnswerWithError(request, reply.payload)
          : neap::Answer(request, neap::AsBytes(reply.payload), {.header = reply.header.bytes()}));
}

}  // namespace

Server::Server(neap::Node& node, const Directory& directory, const ServerOptions& options)
    : node_(node),
      options_(options),
      loop_(node, kDiskThreads),
      shared_{.loop = loop_, .directory = directory},
      sessions_(shared_, options.break_links_every),
      released_(loop_, sessions_, options.replica_keys) {
  std::optional<neap::Client> calls = BindForCalls();
  if (options.replica.empty()) return;
  shared_.replica.emplace(loop_, options.replica, kReplicaPort, std::move(calls),
                          released_.replica_port(),
                          options.replica_keys.empty() ? "" : options.replica_keys.front());
}

Server::~Server() { loop_.Abort(); }

// Binds all the ports for calls, or none. Returns the one that calls the replica, if there is one.
std::optional<neap::Client> Server::BindForCalls() {
  const bool calling = !options_.replica.empty();
  const auto clients =
      IfRoom(node_.Bind(kClientPort, {.max_message_size = kInlineSize, .serves = true}));
  const auto servers = IfRoom(node_.Bind(kReplicaPort, {.max_message_size = kPieceSize,
                                                        .reserve_bytes = kReplicaReserve,
                                                        .aligned = true,
                                                        .keys = options_.replica_keys,
                                                        .serves = true}));
  std::optional<neap::Client> calls;
  if (calling) calls = IfRoom(neap::Client::Open(node_, {.max_message_size = NEAP_MAX_ERROR}));
  if (clients && servers && calls.has_value() == calling) {
    client_port_ = *clients;
    replica_port_ = *servers;
    return calls;
  }
  if (clients) static_cast<void>(clients->Unbind());
  if (servers) static_cast<void>(servers->Unbind());
  return {};
}

void Server::Run(const std::function<bool()>& stop) {
  PollUntil(stop);

  // Port::Drain() would also refuse the remaining pieces of the uploads that are to finish.
  sessions_.set_phase(Sessions::Phase::kDraining);
  PollUntil([this] { return sessions_.empty() && loop_.idle(); },
            std::chrono::seconds(options_.drain_seconds));

  // A commit that has begun still gets its answer.
  sessions_.set_phase(Sessions::Phase::kStopped);
  const auto settled = [this] { return shared_.locks.holders.empty() && loop_.disk_idle(); };
  PollUntil(settled, kGoodbyeTime);
  if (shared_.replica) shared_.replica->Close();
  PollUntil(settled);
  // The answer to a kept request leaves with the next poll, which has to find its connection open.
  loop_.Poll({}, [this](auto& event) { OnEvent(event); });

  sessions_.DismissAll();
  PollUntil([this] { return loop_.idle(); });
  node_.Close(kGoodbyeTime);
}

void Server::PollUntil(const std::function<bool()>& done, neap::Duration limit) {
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    const neap::Duration left = limit - (std::chrono::steady_clock::now() - start);
    if (limit != neap::kForever && left.count() <= 0) return;
    loop_.Poll(limit == neap::kForever ? limit : left, [this](auto& event) { OnEvent(event); });
  }
}

void Server::OnEvent(const neap::Event& event) {
  if (shared_.replica && shared_.replica->OnEvent(event)) return;
  if (event.type() == neap::EventType::kRequest) {
    OnRequest(event);
  } else if (event.type() == neap::EventType::kMessage) {
    released_.OnMessage(event);
  } else if (event.type() == neap::EventType::kOutcome) {  // Only failures: a reply is lost.
    sessions_.Dismiss(event.peer(), /*down=*/false);
  } else if (event.type() == neap::EventType::kPeerDown) {
    sessions_.Dismiss(event.peer(), /*down=*/true);
    if (sessions_.empty()) malloc_trim(0);  // Neap gives its memory back unasked; glibc does not.
  }
}

void Server::OnRequest(const neap::Event& event) {
  const auto refuse = [&](const char* cause) { Respond(event, {{.kind = Kind::kError}, cause}); };
  const std::optional<Header> header = Header::Of(event);
  if (!header) return refuse("this port is a store's, and that is not one of its requests");
  if (header->kind == Kind::kHello) return Respond(event, {});

  // If its connection has ended, nothing would end its session.
  const neap::RequestInfo info = neap::InfoOf(event);
  if (info.abandoned) return;
  const bool from_server = event.port() == kReplicaPort;
  const Request request{
      .header = *header,
      .origin = {from_server ? replica_port_ : client_port_, event.peer(), from_server},
      .bulk = {.cookie = info.bulk, .size = info.bulk_size}};
  if (!sessions_.Admits(request)) return refuse(kShuttingDown);
  // A kept request counts against its port, so a slow disk stops the senders.
  neap::Result<neap::Message> kept = node_.Keep(event);
  if (!kept.ok()) return refuse(kept.error().what());
  loop_.Spawn(Answer(request, std::move(kept).value()));
}

Task Server::Answer(Request request, neap::Message kept) {
  const auto respond = [&](const Reply& reply) -> Task { co_return Respond(*kept, reply); };
  co_await sessions_.Serve(request, *kept, respond);
}

}  // namespace store
