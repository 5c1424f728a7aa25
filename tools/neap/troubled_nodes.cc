// For tests: three servers and their senders behind one endpoint. The server "paused" has paused
// its port, "full" keeps every message, and "busy" takes less than it is offered. The argument is
// the profile of "full", which SIGHUP reloads.
#include <cstdio>
#include <deque>
#include <thread>

#include "tools/neap/cli.h"

namespace neap::cli {
namespace {

constexpr uint16_t kPort = 4000;
constexpr size_t kSize = 16 << 10;
// More than a port and a window hold together, so that a sender blocks.
constexpr size_t kBacklog = 1000;
constexpr size_t kBusySenders = 8;

ProfileOptions ProfileOf(const std::string& name, const std::string& path = {}) {
  return {path, {"name=" + name, "listen=127.0.0.1:0", "transports=[tcp]"}};
}

struct Keeper {
  Keeper(const ProfileOptions& profile, const Metrics& metrics)
      : node(Node::Open(profile.Load(), {.metrics = &metrics}).value()),
        port(node.Bind(kPort, {.max_message_size = kSize, .queue_limit_bytes = 1 << 20}).value()),
        address(node.Listen().value().front()) {}

  void Step(size_t releases) {
    for (; releases != 0 && !kept.empty(); --releases) kept.pop_front();
    for (const Event& event : node.Poll({})) {
      if (event.type() == EventType::kMessage) kept.push_back(node.Keep(event).value());
    }
  }

  Node node;
  Port port;
  std::string address;
  std::deque<Message> kept;
};

struct Flooder {
  Flooder(const std::string& name, const Metrics& metrics, const Keeper& server, size_t count)
      : node(Node::Open(ProfileOf(name).Load(), {.metrics = &metrics}).value()),
        port(node.Bind(0).value()),
        peer(node.Connect(server.address).value()),
        left(count) {}

  void Step(Bytes payload) {
    while (!blocked && left != 0) {
      const Status status = port.Send(peer, kPort, payload);
      blocked = status.would_block();
      if (!status.ok() && !blocked) throw Error(status);
      if (status.ok()) --left;
    }
    for (const Event& event : node.Poll({})) blocked &= event.type() != EventType::kWritable;
  }

  Node node;
  Port port;
  Peer peer;
  size_t left;
  bool blocked = false;
};

int RunNodes(const std::string& profile) {
  const Metrics metrics =
      Metrics::Open(Profile::Load({}, {"metrics.listen=127.0.0.1:0"}).value()).value();
  Keeper paused(ProfileOf("paused"), metrics);
  Keeper full(ProfileOf("full", profile), metrics);
  Keeper busy(ProfileOf("busy"), metrics);
  if (const Status status = paused.port.Pause(); !status.ok()) throw Error(status);
  std::deque<Flooder> senders;
  senders.emplace_back("to-paused", metrics, paused, kBacklog);
  senders.emplace_back("to-full", metrics, full, kBacklog);
  for (size_t n = 0; n < kBusySenders; ++n) {
    senders.emplace_back("to-busy-" + std::to_string(n), metrics, busy, SIZE_MAX);
  }

  const StopSignal stop(full.node);
  const ReloadSignal reload(full.node, ProfileOf("full", profile));
  std::printf("listening on %s\nmetrics on http://%s/metrics\n", full.address.c_str(),
              std::string(metrics.address()).c_str());
  if (std::fflush(stdout) != 0) return kExitFailure;
  const std::string payload(kSize, 'x');
  for (; !stop.requested(); reload.Serve()) {
    for (Flooder& sender : senders) sender.Step(AsBytes(payload));
    paused.Step(0);
    full.Step(0);
    busy.Step(2);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return kExitSuccess;
}

}  // namespace
}  // namespace neap::cli

int main(int argc, char** argv) {
  return neap::cli::Run([&] { return neap::cli::RunNodes(argc > 1 ? argv[1] : ""); });
}
