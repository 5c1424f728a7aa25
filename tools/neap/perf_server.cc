#include "tools/neap/perf_server.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "neap_calls.hpp"
#include "tools/neap/cli.h"
#include "tools/neap/commands.h"
#include "tools/neap/lender.h"
#include "tools/neap/protocol.h"
#include "tools/neap/verify.h"

namespace neap::cli {
namespace {

using perf::Control;
using perf::Mode;

constexpr Duration kHoldTime = std::chrono::seconds(1);
// No event says that memory is full or free again, so bursts and loans look this often.
constexpr Duration kCongestionCheck = std::chrono::milliseconds(20);

// The messages kept for one run in burst mode.
struct Burst {
  void StartHolding() {
    if (!free_at) free_at = Clock::now() + kHoldTime;
  }

  uint64_t expected = 0;
  uint64_t sessions = 0;
  std::vector<Message> kept;
  std::optional<Clock::time_point> free_at;
  bool freed = false;
};

// The port for one run's calls. It is bound only then, since its reserve is large.
struct CallRun {
  Port port;
  uint64_t sessions = 0;
};

struct Answer {
  Control control;
  std::string payload;
};

// One client node, from its kStart until it goes down.
struct Session {
  Control start;
  uint16_t remote_port = 0;
  uint64_t received = 0;
  std::unique_ptr<perf::Verifier> verifier;
  Burst* burst = nullptr;
  CallRun* calls = nullptr;

  // A client waits for each answer, and a kChecked stands for those before it. So only the latest
  // has to wait for room.
  std::unique_ptr<Answer> blocked_reply;
  Message blocked_echo;
};

class Server final : public PerfServer {
 public:
  // The budget alone decides how much of a burst is kept.
  explicit Server(Node& node)
      : node_(node),
        port_(node.Bind(perf::kPort, {.queue_limit_bytes = std::numeric_limits<uint64_t>::max()})
                  .value()) {}

  void Step(bool spin) override {
    Duration timeout = bursts_.empty() ? kForever : TendBursts();
    if (lender_.has_waiters()) timeout = kCongestionCheck;
    const Batch batch = node_.Poll(spin ? Duration::zero() : timeout);
    if (!batch.status().ok()) throw Error(batch.status());
    for (const Event& event : batch) {
      if (event.type() == EventType::kMessage) {
        Control::IsIn(event) ? OnControl(event) : OnData(event);
      } else if (event.type() == EventType::kRequest) {
        OnRequest(event);
      } else if (event.type() == EventType::kWritable) {
        OnWritable(event.peer());
      } else if (event.type() == EventType::kPeerDown) {
        EndSession(event.peer());
      }
    }
    if (lender_.has_waiters()) Lend();
  }

 private:
  // Messages come in runs from one peer, so the map is seldom asked.
  Session* Find(Peer peer) {
    if (peer != last_peer_) {
      const auto found = sessions_.find(peer);
      if (found == sessions_.end()) return nullptr;
      last_peer_ = peer;
      last_session_ = &found->second;
    }
    return last_session_;
  }

  void OnData(const Event& message) {
    Session* session = Find(message.peer());
    if (session == nullptr) return;
    ++session->received;
    if (session->verifier && perf::IsOneSided(session->start.mode)) {
      if (const std::optional<uint64_t> number = lender_.Check(message, *session->verifier)) {
        Reply(message.peer(), *session,
              {{.type = Control::Type::kChecked, .position = *number + 1}});
      }
      return;
    }
    if (session->verifier) session->verifier->Check(message.header(), message.payload());
    if (session->start.mode == Mode::kLatency) {
      if (!Echo(message)) KeepEcho(*session, message);
    } else if (session->burst != nullptr && session->received > session->start.warmup) {
      KeepForBurst(*session->burst, message);
    }
  }

  void OnRequest(const Event& request) {
    if (perf::CallStamp header{}; request.header().size() == sizeof header) {
      std::memcpy(&header, request.header().data(), sizeof header);
      const auto found = verifiers_.find(header.seed);
      if (found != verifiers_.end())
        found->second->Check(perf::BytesOf(header.stamp), request.payload());
    }
    // Without an answer the call fails.
    static_cast<void>(neap::Answer(request, request.payload(), {.header = request.header()}));
  }

  Answer OpenCalls(Session& session) {
    const Control& start = session.start;
    if (!call_runs_.contains(start.run)) {
      const Result<Port> port =
          node_.Bind(0, {.max_message_size = std::max<uint64_t>(start.size, 1), .serves = true});
      if (!port.ok())
        return {{.type = Control::Type::kRefused},
                std::string(port.error().what()).substr(0, perf::kMaxControlPayload)};
      call_runs_[start.run].port = port.value();
    }
    session.calls = &call_runs_.at(start.run);
    ++session.calls->sessions;
    if (session.verifier) verifiers_[start.seed] = session.verifier.get();
    return {{.type = Control::Type::kReady, .position = session.calls->port.number()}};
  }

  void CloseCalls(const Session& session) {
    verifiers_.erase(session.start.seed);
    if (--session.calls->sessions != 0) return;
    static_cast<void>(session.calls->port.Unbind());
    call_runs_.erase(session.start.run);
  }

  void OnControl(const Event& message) {
    const Control request = Control::From(message);
    const Peer peer = message.peer();
    if (request.version != perf::kVersion || request.type == Control::Type::kStart) {
      StartSession(message, request.version == perf::kVersion ? request : Control());
      // Its version tells a stranger that we differ.
      Session& session = sessions_.at(peer);
      Reply(peer, session,
            session.start.mode == Mode::kCall ? OpenCalls(session)
                                              : Answer{{.type = Control::Type::kReady}});
      return;
    }
    Session* session = Find(peer);
    if (session == nullptr) return;
    if (request.type == Control::Type::kBorrow) {
      lender_.Ask(peer, request);
    } else if (request.type == Control::Type::kReturn) {
      lender_.TakeBack(peer);
    } else if (request.type == Control::Type::kFinish) {
      lender_.TakeBack(peer);
      Control result{.type = Control::Type::kResult, .position = session->received};
      if (session->verifier) result.faults = session->verifier->faults();
      Reply(peer, *session, {result});
    }
  }

  void Lend() {
    for (const auto& [peer, type, payload] : lender_.Lend()) {
      Reply(peer, sessions_.at(peer), {{.type = type}, payload});
    }
  }

  void Reply(Peer peer, Session& session, const Answer& answer) {
    session.blocked_reply =
        TryReply(peer, session, answer) ? nullptr : std::make_unique<Answer>(answer);
  }

  void StartSession(const Event& message, const Control& start) {
    EndSession(message.peer());
    Session& session = sessions_[message.peer()];
    session.start = start;
    session.remote_port = message.remote_port();
    if (start.verify != 0) {
      session.verifier = std::make_unique<perf::Verifier>(pattern_, start.seed, start.size,
                                                          start.warmup + start.count);
    }
    if (start.mode == Mode::kBurst) {
      session.burst = &bursts_[start.run];
      session.burst->expected = start.peers * start.count;
      ++session.burst->sessions;
    }
  }

  void EndSession(Peer peer) {
    const Session* session = Find(peer);
    if (session == nullptr) return;
    if (Burst* burst = session->burst) {
      // Its run has ended, or never will.
      burst->StartHolding();
      --burst->sessions;
    }
    if (session->calls != nullptr) CloseCalls(*session);
    lender_.TakeBack(peer);
    sessions_.erase(peer);
    last_peer_ = Peer{};
    last_session_ = nullptr;
  }

  void OnWritable(Peer peer) {
    Session* session = Find(peer);
    if (session == nullptr) return;
    if (session->blocked_echo && Echo(*session->blocked_echo)) session->blocked_echo = Message();
    if (session->blocked_reply && TryReply(peer, *session, *session->blocked_reply)) {
      session->blocked_reply.reset();
    }
  }

  // These two are false if they have to be tried again.
  bool Echo(const Event& message) {
    return Settle(message.peer(), port_.Send(message.peer(), message.remote_port(),
                                             message.payload(), {.header = message.header()}));
  }
  bool TryReply(Peer peer, const Session& session, const Answer& answer) {
    return Settle(peer, port_.Send(peer, session.remote_port, AsBytes(answer.payload),
                                   {.header = perf::BytesOf(answer.control)}));
  }

  // A client that cannot be answered would wait for ever, so it is sent away.
  bool Settle(Peer peer, Status status) {
    if (status.ok()) return true;
    if (status.would_block()) return false;
    if (status.error_class() != NEAP_CLASS_RECONNECT) {
      Log(std::string("cannot answer a client: ") + status.text());
      static_cast<void>(node_.Disconnect(peer, Duration::zero()));
    }
    return true;
  }

  void KeepEcho(Session& session, const Event& message) {
    Result<Message> kept = node_.Keep(message);
    if (kept.ok()) {
      session.blocked_echo = std::move(kept).value();
    } else {
      Settle(message.peer(), Status(NEAP_NO_MEMORY));
    }
  }

  void KeepForBurst(Burst& burst, const Event& message) {
    if (burst.freed) return;
    Result<Message> kept = node_.Keep(message);
    if (kept.ok()) burst.kept.push_back(std::move(kept.value()));
    if (!kept.ok() || burst.kept.size() == burst.expected) burst.StartHolding();
  }

  // Returns how long the next poll may wait.
  Duration TendBursts() {
    const bool full = port_.stats().congested != 0;
    bool holding = false;
    for (auto& [run, burst] : bursts_) {
      if (burst.freed) continue;
      if (full && !burst.kept.empty()) burst.StartHolding();
      if (burst.free_at && Clock::now() >= *burst.free_at) {
        burst.kept = std::vector<Message>();  // Unlike clear(), this frees the array too.
        burst.freed = true;
      }
      holding |= !burst.freed;
    }
    std::erase_if(bursts_, [](const auto& b) { return b.second.freed && b.second.sessions == 0; });
    return holding ? kCongestionCheck : kForever;
  }

  Node& node_;
  const Port port_;
  const perf::Pattern pattern_;
  perf::Lender lender_{node_, pattern_};
  std::map<uint64_t, Burst> bursts_;               // By run.
  std::map<uint64_t, CallRun> call_runs_;          // Likewise.
  std::map<uint64_t, perf::Verifier*> verifiers_;  // Of the sessions that call, by seed.
  std::unordered_map<Peer, Session> sessions_;
  Peer last_peer_{};
  Session* last_session_ = nullptr;
};

}  // namespace

std::unique_ptr<PerfServer> NewPerfServer(Node& node) { return std::make_unique<Server>(node); }

}  // namespace neap::cli
