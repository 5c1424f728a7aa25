#include "core/calls/services.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/try_heap.h"

namespace neap::core::calls {

Details MakeDetails(std::initializer_list<absl::string_view> parts) {
  Details details;
  TryHeap([&] { details = std::make_shared<const std::string>(absl::StrJoin(parts, "")); });
  return details;
}

Service& Services::Open(CallingPort& port, const Target& target, uint16_t remote_port) {
  const neap_service id = ++last_id_;
  Service& service = services_.try_emplace(id, id, port, target, remote_port).first->second;
  ++port.users;
  return service;
}

void Services::Close(Service& service) {
  service.closed = true;
  service.LeaveHeap();
  service.starved_hook.Unlink();
  recent_ = nullptr;
  for (Line& line : service.lines) Retire(line, "the service is closed");
  RemoveIfUnused(service);
}

void Services::RemoveIfUnused(Service& service) {
  if (!service.closed || !service.lines.empty()) return;
  --service.port.users;
  services_.erase(neap_service{service.id});
}

Service* Services::LookUp(neap_service id) {
  const auto found = services_.find(id);
  return found == services_.end() || found->second.closed ? nullptr : recent_ = &found->second;
}

Line* Services::FindLine(neap_peer peer) {
  const auto found = lines_.find(peer);
  return found != lines_.end() ? &found->second : nullptr;
}

Service* Services::PopDue() {
  if (NextTurn() > env().now) return nullptr;
  Service* service = turns_.top();
  service->LeaveHeap();
  return service;
}

void Services::Tend(Service& service) {
  const Time now = env().now;
  const Duration patience = env().config.path_timeout;
  const bool wanted = !service.waiting.empty();
  if (service.current == nullptr && wanted && now >= service.dial_time)
    service.current = Dial(service);
  const Line* current = service.current;
  if (current == nullptr && wanted) Schedule(service, service.dial_time);

  // No event tells of a link that is lost or back, so lines with work are looked at by the clock.
  for (const Line& line : service.lines) {
    insides_.peers.Find(line.peer)->set_awaited(!line.sent.empty());
    if (!line.up || line.idle()) continue;
    Schedule(service,
             now + (line.waiting.empty() || IsLinked(line) ? patience / 2 : 2 * kMillisecond));
  }
  if (current == nullptr || !current->up) return;
  if (IsLinked(*current)) {
    service.unlinked_since = kNever;
    if (wanted) Schedule(service, now + patience / 2);
    return;
  }
  if (!wanted && current->idle()) return;
  service.unlinked_since = std::min(service.unlinked_since, now);
  const Duration outage = now - service.unlinked_since;
  Schedule(service, now + std::clamp(outage / 4, kMillisecond / 4, 20 * kMillisecond));
  // Calls that may not be repeated have to stay where they are.
  const auto can_move = [&] {
    for (const Call& call : current->sent) {
      if (call.repeatable() && !call.pinned) return true;
    }
    return false;
  };
  if (service.spare != nullptr || outage < patience || now < service.dial_time) return;
  service.dial_time = now + jitter_.UpTo(patience);
  if (!wanted && !can_move()) return;
  service.target.after = insides_.peers.Find(current->peer)->address();
  service.spare = Dial(service);
}

// Null if it has to be tried again later.
Line* Services::Dial(Service& service) {
  Line* line = nullptr;
  TryHeap([&] {
    // Its entry is made first, since a connection without one would show itself to the application.
    const neap_peer peer = insides_.peers.NextHandle();
    auto entry = lines_.extract(lines_.try_emplace(peer, service, peer).first);
    const absl::StatusOr<neap_peer> dialled = engine_.Connect(service.target);
    if (dialled.ok()) {
      line = &lines_.insert(std::move(entry)).position->second;
    } else {
      service.trouble = MakeDetails({service.target.text, ": ", dialled.status().message()});
    }
  });
  if (line != nullptr) {
    service.lines.PushBack(line->hook);
  } else {
    service.failures = std::max(service.failures, 1);
    BackOff(service);
  }
  return line;
}

// The first time, it goes on at once.
void Services::BackOff(Service& service) {
  service.dial_time = env().now;
  if (service.failures != 0) service.dial_time += jitter_.Backoff(service.failures - 1);
  service.failures = std::min(service.failures, Jitter::kMaxDoublings) + 1;
}

Line* Services::OnUp(Line& line) {
  line.up = true;
  Service& service = line.service;
  if (&line != service.spare) return nullptr;
  // At the same address the old line resumes, or learns of a restart, at its next try.
  Line& old = *service.current;
  if (IsLinked(old) ||
      insides_.peers.Find(old.peer)->address() == insides_.peers.Find(line.peer)->address()) {
    Retire(line, nullptr);
    return nullptr;
  }
  return &old;
}

void Services::Retire(Line& line, const char* why) {
  Service& service = line.service;
  line.retired = true;
  if (&line == service.spare) {
    service.spare = nullptr;
  } else if (&line == service.current) {
    const Connection& connection = *insides_.peers.Find(line.peer);
    service.target.after = connection.address();
    TryHeap([&] {
      service.trouble =
          connection.ended() ? MakeDetails({why}) : MakeDetails({connection.Label(), ": ", why});
    });
    service.current = std::exchange(service.spare, nullptr);
    service.unlinked_since = kNever;
    BackOff(service);
    if (!service.closed) Schedule(service, env().now);
  }
  CloseIfDone(line);
}

void Services::Remove(Line& line) {
  Service& service = line.service;
  lines_.erase(neap_peer{line.peer});
  RemoveIfUnused(service);
}

bool Services::MayFindPortElsewhere(Line& line) {
  if (!line.first_without_port) {
    Service& service = line.service;
    const Address& address = insides_.peers.Find(line.peer)->address();
    const bool alone = service.target.entries.size() == 1 && service.target.entries[0].host.empty();
    bool first = false;
    TryHeap([&] {
      if (alone || service.portless.size() == Target::kMaxAddresses ||
          std::ranges::count(service.portless, address) != 0) {
        return;
      }
      service.portless.push_back(address);
      first = true;
    });
    line.first_without_port = first;
  }
  return *line.first_without_port;
}

Details Services::Explain(Service& service) {
  const Line* line = service.current;
  const Connection* connection = line != nullptr ? insides_.peers.Find(line->peer) : nullptr;
  const bool linked = connection != nullptr && connection->linked();
  if (!linked && (connection == nullptr || connection->trouble() == nullptr) && service.trouble)
    return service.trouble;
  if (linked) {
    return MakeDetails({service.target.text,
                        ": the call was still waiting for its turn; the server is overloaded"});
  }
  const std::string* trouble = connection != nullptr ? connection->trouble() : nullptr;
  return MakeDetails({service.target.text, ": no link (",
                      trouble != nullptr ? absl::string_view(*trouble) : "no answer",
                      "); check that the server runs, and can be reached at that address"});
}

}  // namespace neap::core::calls
