#include "tests/faults/actor.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>
#include <sstream>
#include <stdexcept>

namespace neap::testing {
namespace {

constexpr size_t kMaxPayload = kMiB;
constexpr size_t kShifts = 4099;

struct Label {
  uint64_t origin;  // Differs between the connections of a node, and between processes.
  uint64_t number;
  uint64_t size;
};

std::string_view PayloadOf(const Label& label) {
  static const std::string kBytes = Pattern(kMaxPayload + kShifts, 1);
  return std::string_view(kBytes).substr(label.number % kShifts, label.size);
}

sockaddr_in HostAddress(uint16_t port) {
  sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port)};
  Require(inet_pton(AF_INET, Cluster::host().c_str(), &address.sin_addr) == 1, "the host is IPv4");
  return address;
}

Node OpenNode(const Role& role, Actor& actor) {
  Settings settings = {"limits.message_size=" + std::to_string(kMaxPayload),
                       "timeouts.connect=600s",
                       "timeouts.link=300s",
                       "timeouts.path=300s",
                       "timeouts.peer=600s",
                       "timeouts.idle_probe=300s"};
  if (role.listen != nullptr) settings.push_back("listen=" + role.listen->address());
  settings.insert(settings.end(), role.settings.begin(), role.settings.end());
  const auto log = [&actor](LogLevel, std::string_view line) {
    ++actor.log_lines;
    actor.last_line = line;
  };
  // Loading takes far longer than opening, and needs descriptors.
  static auto& profiles = *new std::map<Settings, Profile>;
  if (!profiles.contains(settings)) profiles.emplace(settings, Cluster::Load(settings));
  return Node::Open(profiles.at(settings), {.log = log}).value();
}

std::string Describe(const std::vector<Actor*>& actors) {
  std::ostringstream text;
  for (const Actor* actor : actors) {
    text << "\nThe last line of a node's log: " << actor->last_line;
    std::istringstream lines(actor->node.metrics_text());
    for (std::string line; std::getline(lines, line);) {
      if (!line.starts_with('#') && !line.ends_with(" 0")) text << "\n  " << line;
    }
  }
  return text.str();
}

// It waits only briefly, since a test may be waiting for another process.
void Step(const std::vector<Actor*>& actors) {
  std::vector<pollfd> fds;
  for (Actor* actor : actors) {
    actor->Send();
    fds.push_back({actor->closed ? -1 : actor->node.fd(), POLLIN, 0});
  }
  Require(poll(fds.data(), fds.size(), InGuest() ? 10 : 2) >= 0 || errno == EINTR, "poll() works");
  for (size_t index = 0; index < fds.size(); ++index) {
    if (fds[index].revents != 0) actors[index]->Poll();
  }
}

}  // namespace

Settings ShortTimeouts() {
  if (InGuest()) return {"timeouts.link=4s", "timeouts.peer=6s"};
  return {"timeouts.link=2s", "timeouts.peer=3s"};
}

// A bound socket that does not listen keeps the kernel from picking the port for anybody else.
Place::Place() : claim_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address = HostAddress(0);
  auto* raw = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int on = 1;
  Require(bind(claim_.fd(), raw, size) == 0 && getsockname(claim_.fd(), raw, &size) == 0 &&
              setsockopt(claim_.fd(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0,
          "a port is free");
  port_ = ntohs(address.sin_port);
  address_ = Cluster::host() + ":" + std::to_string(port_);
}

File Place::Knock(std::string_view transport) const {
  const sockaddr_in inet = HostAddress(port_);
  sockaddr_un local{.sun_family = AF_UNIX};
  const size_t length = ("neap/" + address_).copy(local.sun_path + 1, sizeof local.sun_path - 1);
  const bool shm = transport == "shm";
  File file(
      socket(shm ? AF_UNIX : AF_INET, (shm ? SOCK_SEQPACKET : SOCK_STREAM) | SOCK_CLOEXEC, 0));
  const int result =
      shm ? connect(file.fd(), reinterpret_cast<const sockaddr*>(&local),
                    offsetof(sockaddr_un, sun_path) + 1 + length)
          : connect(file.fd(), reinterpret_cast<const sockaddr*>(&inet), sizeof inet);
  Require(result == 0, "a socket connects to " + address_);
  return file;
}

Actor::Actor(Role role)
    : node(OpenNode(role, *this)), role_(std::move(role)), port_(node.Bind(kService).value()) {
  PayloadOf({});  // Now, so that the pattern is not taken for a leak.
  if (node.fd() < 0) throw Error(NEAP_SYSTEM_ERROR, "no descriptor to wait on; see ulimit -n");
  if (role_.listen != nullptr) node.Listen().value();
}

Connection& Actor::Connect(const Place& place) {
  const Peer peer = node.Connect(place.address()).value();
  Require(!connections.contains(peer), "a handle is never reused");
  return connections[peer] = {.peer = peer};
}

void Actor::ForgetEnded() {
  latest = nullptr;
  std::erase_if(connections, [](const auto& item) { return item.second.down; });
}

uint64_t Actor::Metric(std::string_view prefix) const {
  std::istringstream lines(node.metrics_text());
  std::optional<double> sum;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(prefix)) sum = sum.value_or(0) + std::stod(line.substr(line.rfind(' ')));
  }
  if (!sum) throw std::runtime_error("there is no metric " + std::string(prefix));
  return static_cast<uint64_t>(*sum);
}

void Actor::Send() {
  for (auto& [peer, connection] : connections) {
    if (connection.down) continue;
    for (auto& [port, flow] : connection.flows) Send(connection, port, flow);
  }
}

void Actor::Send(Connection& connection, uint16_t port, Flow& flow) {
  while (flow.sent < flow.wanted && flow.open.size() < role_.window && !flow.blocked) {
    const Label label{static_cast<uint64_t>(connection.peer) * 0x9e3779b97f4a7c15 + getpid(),
                      flow.sent, role_.sizes[flow.sent % role_.sizes.size()]};
    const Status status = port_.Send(
        connection.peer, port, AsBytes(PayloadOf(label)),
        {.header = std::as_bytes(std::span(&label, 1)), .tag = flow.sent, .report = true});
    if (status.ok()) {
      flow.open.insert(flow.sent++);
    } else {
      Require(status.would_block() || status.code() == NEAP_CLOSED ||
                  status.code() == NEAP_NO_SUCH_PEER,
              std::string("a send may fail with: ") + status.text());
      flow.blocked = true;
    }
  }
}

void Actor::Poll() {
  ++polls;
  const Batch batch = node.Poll({});
  Require(batch.status().ok(), "a poll succeeds");
  for (const Event& event : batch) OnEvent(event);
}

void Actor::OnEvent(const Event& event) {
  if (event.type() == EventType::kClosed) {
    closed = true;
    return;
  }
  Require(event.type() == EventType::kPeerUp || connections.contains(event.peer()),
          "an event is of a known peer");
  Connection& connection = connections[event.peer()];
  Require(!connection.down, "down is a connection's last event");
  if (event.type() == EventType::kPeerUp) {
    Require(!std::exchange(connection.up, true), "a connection comes up once");
    connection.peer = event.peer();
    connection.flow().wanted = std::max(connection.flow().wanted, role_.greeting);
    latest = &connection;
    ++ups;
  } else if (event.type() == EventType::kMessage) {
    OnMessage(connection, event);
  } else if (event.type() == EventType::kWritable) {
    connection.flow(event.remote_port()).blocked = false;
  } else if (event.type() == EventType::kOutcome) {
    Flow& flow = connection.flow(event.remote_port());
    Require(flow.open.erase(event.tag()) == 1, "a send has only one outcome");
    if (event.outcome() == Outcome::kDelivered) ++flow.delivered;
    if (event.outcome() == Outcome::kFailed) ++flow.failed;
    if (event.outcome() == Outcome::kUnknown) ++flow.unknown;
  } else if (event.type() == EventType::kPeerDown) {
    for (const auto& [port, flow] : connection.flows) {
      Require(flow.open.empty(), "every send has its outcome before down");
    }
    connection.down = true;
    connection.cause = event.cause().code();
    connection.details = event.details();
    ++downs;
  }
}

void Actor::OnMessage(Connection& connection, const Event& event) {
  Label label{};
  Require(connection.up && event.header().size() == sizeof label, "a message is one of ours");
  std::memcpy(&label, event.header().data(), sizeof label);
  Require(label.origin == connection.origin.value_or(label.origin),
          "nothing is replayed into another connection");
  connection.origin = label.origin;
  Require(label.number == connection.flow(event.port()).received++,
          "messages arrive once and in order, from the first on");
  Require(event.ToString() == PayloadOf(label), "a message arrives whole");
  if (!keep) return;
  if (Result<Message> message = node.Keep(event); message.ok()) {
    kept.push_back(std::move(message).value());
  }
}

void Await(std::string_view what, const std::vector<Actor*>& actors,
           const std::function<bool()>& done) {
  for (const Clock::time_point limit = Clock::now() + (InGuest() ? 150s : 60s); !done();
       Step(actors)) {
    if (Clock::now() > limit) Require(false, std::string(what) + Describe(actors));
  }
}

void RunFor(Duration length, const std::vector<Actor*>& actors) {
  for (const Clock::time_point end = Clock::now() + length; Clock::now() < end;) Step(actors);
}

void RunUntilKilled(Actor& actor, const std::function<void()>& each_pass) {
  for (;; each_pass()) Step({&actor});
}

uint64_t CountWakes(Actor& actor) {
  const uint64_t before = actor.polls;
  RunFor(500ms, {&actor});
  return actor.polls - before;
}

}  // namespace neap::testing
