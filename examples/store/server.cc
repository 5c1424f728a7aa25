#include "examples/store/server.h"

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <utility>

namespace store {
namespace {

constexpr std::chrono::seconds kGoodbyeTime{2};

}  // namespace

Server::Server(neap::Node& node, const Directory& directory, const ServerOptions& options)
    : node_(node),
      options_(options),
      client_port_(node.Bind(kClientPort, {.max_message_size = kInlineSize}).value()),
      replica_port_(
          node.Bind(kReplicaPort,
                    {.max_message_size = kPieceSize, .aligned = true, .keys = options.replica_keys})
              .value()),
      loop_(node),
      shared_{.loop = loop_, .directory = directory} {
  if (!options.replica.empty()) shared_.replica.emplace(loop_, replica_port_, options.replica);
}

Server::~Server() { loop_.Abort(); }

void Server::Run(const std::function<bool()>& stop) {
  PollUntil(stop);

  // Port::Drain() would also refuse the remaining pieces of the uploads that are to finish.
  phase_ = Phase::kDraining;
  PollUntil([this] { return callers_.empty() && loop_.idle(); },
            std::chrono::seconds(options_.drain_seconds));

  // A commit that has begun still gets its answer.
  phase_ = Phase::kStopped;
  PollUntil([this] { return shared_.locks.empty() && loop_.disk_idle(); }, kGoodbyeTime);
  if (shared_.replica) shared_.replica->Close();
  PollUntil([this] { return shared_.locks.empty() && loop_.disk_idle(); });

  while (!callers_.empty()) Dismiss(std::get<neap::Peer>(callers_.begin()->first), /*down=*/true);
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
  if (event.type() == neap::EventType::kMessage) {
    if (event.remote_port() != NEAP_PING_PORT && phase_ != Phase::kStopped) OnRequest(event);
  } else if (event.type() == neap::EventType::kOutcome) {  // Only failures: a reply is lost.
    Dismiss(event.peer(), /*down=*/false);
  } else if (event.type() == neap::EventType::kPeerDown) {
    Dismiss(event.peer(), /*down=*/true);
    if (callers_.empty()) malloc_trim(0);  // Neap gives its memory back unasked; glibc does not.
  }
}

void Server::OnRequest(const neap::Event& message) {
  const std::optional<Header> request = Header::Of(message);
  if (!request) {
    Refuse(message, 0,
           "this server speaks only version " + std::to_string(kProtocolVersion) +
               " of the store's protocol; use a client of the same release");
    return;
  }
  const Key key{message.peer(), message.port(),
                message.port() == kReplicaPort ? request->stream : 0};
  if (!callers_.contains(key)) {
    if (phase_ == Phase::kDraining) {
      Refuse(message, request->id, "the server is shutting down");
      return;
    }
    callers_[key] = std::make_shared<Caller>(Session(shared_, PortOf(message), message.peer()));
  }
  const std::shared_ptr<Caller> caller = callers_.at(key);
  if (caller->dismissed) return;

  const bool overlaps = caller->unanswered > 0 && (caller->exclusive || !IsPiece(request->kind));
  if (overlaps || caller->unanswered == kWindow) {
    Dismiss(message.peer(), /*down=*/false);
    return;
  }
  caller->exclusive = !IsPiece(request->kind);
  if (request->kind == Kind::kEnd) callers_.erase(key);
  loop_.Spawn(Answer(caller, *request, message));
}

Task Server::Answer(std::shared_ptr<Caller> caller, Header request, neap::Event message) {
  // The message is gone once this has waited.
  const neap::Port port = PortOf(message);
  const neap::Peer peer = message.peer();
  const uint16_t remote_port = message.remote_port();
  const size_t size = message.size() + request.remote.size;

  ++caller->unanswered;
  Reply reply;
  co_await caller->session.Serve(request, message, reply);
  CountForDrill(size + reply.payload.size());
  try {
    co_await loop_.Queue(peer, [&] {
      return port.Send(peer, remote_port, neap::AsBytes(reply.payload),
                       {.header = reply.header.bytes()});
    });
  } catch (const neap::Error&) {
    Dismiss(peer, /*down=*/false);
  }
  --caller->unanswered;
}

// This does not wait for room, so a peer that is turned away costs no memory.
void Server::Refuse(const neap::Event& message, uint64_t id, const std::string& cause) {
  const Header reply{.kind = Kind::kError, .id = id};
  const neap::Status status = PortOf(message).Send(message.peer(), message.remote_port(),
                                                   neap::AsBytes(cause), {.header = reply.bytes()});
  if (!status.ok()) Dismiss(message.peer(), /*down=*/false);
}

void Server::Dismiss(neap::Peer peer, bool down) {
  static_cast<void>(node_.Disconnect(peer, kGoodbyeTime));  // It may be down already.
  auto next = callers_.lower_bound({peer, 0, 0});
  while (next != callers_.end() && std::get<neap::Peer>(next->first) == peer) {
    if (!std::exchange(next->second->dismissed, true)) loop_.Spawn(Abandon(next->second));
    next = down ? callers_.erase(next) : std::next(next);
  }
}

// A task of its own, to keep the caller alive.
Task Server::Abandon(std::shared_ptr<Caller> caller) { co_await caller->session.Abandon(); }

void Server::CountForDrill(size_t bytes) {
  bytes_since_break_ += bytes;
  if (options_.break_links_every == 0 || bytes_since_break_ < options_.break_links_every) return;
  bytes_since_break_ = 0;
  for (const auto& [key, caller] : callers_) {
    if (caller->unanswered > 0) static_cast<void>(node_.ResetLink(std::get<neap::Peer>(key)));
  }
}

}  // namespace store
