#include "examples/store/sessions.h"

#include <utility>

namespace store {

Sessions::Key Sessions::KeyOf(const Request& request) const {
  const Origin& origin = request.origin;
  return {origin.peer, origin.port.number(), origin.is_server ? request.header.stream : 0};
}

bool Sessions::Admits(const Request& request) const {
  return phase_ == Phase::kServing ||
         (phase_ == Phase::kDraining && entries_.contains(KeyOf(request)));
}

Task Sessions::Serve(Request request, neap::Event message,
                     std::function<Task(const Reply&)> respond) {
  const Key key = KeyOf(request);
  if (!entries_.contains(key)) {
    entries_[key] = std::make_shared<Entry>(Session(shared_, request.origin));
  }
  const std::shared_ptr<Entry> entry = entries_.at(key);
  if (entry->dismissed) co_return;

  const Kind kind = request.header.kind;
  const bool overlaps = entry->unanswered > 0 && (entry->exclusive || !IsPiece(kind));
  if (overlaps || entry->unanswered == kWindow) {
    Dismiss(request.origin.peer, /*down=*/false);
    co_return;
  }
  entry->exclusive = !IsPiece(kind);
  if (kind == Kind::kEnd) entries_.erase(key);

  const size_t size = message.size() + request.bulk.size;
  ++entry->unanswered;
  Reply reply;
  co_await entry->session.Serve(request, message, reply);
  CountForDrill(size + reply.payload.size());
  try {
    co_await respond(reply);
  } catch (const neap::Error&) {
    Dismiss(request.origin.peer, /*down=*/false);
  }
  --entry->unanswered;
}

void Sessions::Dismiss(neap::Peer peer, bool down) {
  static_cast<void>(shared_.loop.node().Disconnect(peer, kGoodbyeTime));  // It may be down already.
  auto next = entries_.lower_bound({peer, 0, 0});
  while (next != entries_.end() && std::get<neap::Peer>(next->first) == peer) {
    if (!std::exchange(next->second->dismissed, true)) shared_.loop.Spawn(Abandon(next->second));
    next = down ? entries_.erase(next) : std::next(next);
  }
}

void Sessions::DismissAll() {
  while (!entries_.empty()) Dismiss(std::get<neap::Peer>(entries_.begin()->first), /*down=*/true);
}

// A task of its own, to keep the session alive.
Task Sessions::Abandon(std::shared_ptr<Entry> entry) { co_await entry->session.Abandon(); }

void Sessions::CountForDrill(size_t bytes) {
  bytes_since_break_ += bytes;
  if (break_links_every_ == 0 || bytes_since_break_ < break_links_every_) return;
  bytes_since_break_ = 0;
  for (const auto& [key, entry] : entries_) {
    if (entry->unanswered == 0) continue;
    static_cast<void>(shared_.loop.node().ResetLink(std::get<neap::Peer>(key)));
  }
}

}  // namespace store
