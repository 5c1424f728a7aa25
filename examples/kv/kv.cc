// A replicated key-value service, in memory: `kv ADDRESS [REPLICA...]`. A put is answered once
// every replica has it. Any server takes puts, and the latest wins. SIGTERM or SIGINT drains and
// ends it.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "neap_calls.hpp"

namespace {

constexpr uint16_t kClientPort = 4000;   // The header is "get KEY" or "put KEY".
constexpr uint16_t kReplicaPort = 4001;  // The header is "VERSION KEY".
constexpr uint64_t kMaxValue = 64 * 1024;

std::map<std::string, std::pair<int64_t, std::string>> entries;  // A version and a value.
using Replicas = std::vector<neap::Service>;

std::pair<std::string, std::string> Words(const neap::Event& request) {
  const std::string header(reinterpret_cast<const char*>(request.header().data()),
                           request.header().size());
  const size_t space = std::min(header.find(' '), header.size());
  return {header.substr(0, space), header.substr(std::min(space + 1, header.size()))};
}

// It does no harm twice, or out of order.
void Apply(const std::string& key, int64_t version, const std::string& value) {
  entries[key] = std::max(entries[key], {version, value});
}

neap::Task Put(const Replicas& replicas, neap::Message request, std::string key) {
  const std::string value = request->ToString();
  const int64_t now = std::chrono::system_clock::now().time_since_epoch().count();
  const int64_t version = std::max(now, entries.contains(key) ? entries[key].first + 1 : 0);
  const std::string header = std::to_string(version) + " " + key;
  // Half of the caller's time is kept back, so that it still waits when the cause is known.
  const auto start = std::chrono::steady_clock::now();
  const neap::CallOptions options{.header = neap::AsBytes(header),
                                  .deadline = start + (neap::InfoOf(*request).deadline - start) / 2,
                                  .repeatable = true};
  for (const neap::Service& replica : replicas) {
    const neap::Reply reply = co_await replica.Async(neap::AsBytes(value), options);
    if (reply.ok()) continue;
    static_cast<void>(neap::AnswerWithError(*request, "not replicated: " + reply.error()));
    co_return;
  }
  Apply(key, version, value);
  static_cast<void>(neap::Answer(*request));
}

// A request that gets no answer here fails its call.
neap::Status Serve(neap::Node& node, const Replicas& replicas, const neap::Event& request) {
  const auto [verb, key] = Words(request);
  if (request.port() == kReplicaPort) {
    Apply(key, std::strtoll(verb.c_str(), nullptr, 10), request.ToString());
    return neap::Answer(request);
  }
  if (verb == "put") {
    neap::Result<neap::Message> kept = node.Keep(request);
    if (kept.ok()) Put(replicas, std::move(kept.value()), key);
    return kept.error().status();
  }
  if (verb != "get") return neap::AnswerWithError(request, "say get or put");
  if (!entries.contains(key)) return neap::AnswerWithError(request, "there is no " + key);
  return neap::Answer(request, neap::AsBytes(entries[key].second));
}

std::atomic<neap::Node*> running;

}  // namespace

int main(int argc, char** argv) try {
  const std::string listen = argc > 1 ? argv[1] : "127.0.0.1:18700";
  neap::Node node =
      neap::Node::Open(neap::Profile::Load("", {"listen='" + listen + "'"}).value()).value();
  // Each has a reserve, so puts that wait for a replica cannot shut that replica's own out.
  for (const uint16_t port : {kClientPort, kReplicaPort})
    node.Bind(port, {.max_message_size = kMaxValue, .serves = true}).value();
  neap::Client client = neap::Client::Open(node, {.max_message_size = 1}).value();
  Replicas replicas;
  for (int i = 2; i < argc; ++i) replicas.push_back(client.Find(argv[i], kReplicaPort).value());

  running = &node;
  for (const int signal : {SIGTERM, SIGINT}) {
    std::signal(signal, [](int) {
      if (neap::Node* stopped = running.exchange(nullptr)) stopped->Wake();
    });
  }
  std::cout << "listening on " << node.Listen().value().front() << std::endl;

  const auto on_event = [&](const neap::Event& event) {
    if (event.type() == neap::EventType::kRequest) static_cast<void>(Serve(node, replicas, event));
    client.Resume(event);
  };
  while (running != nullptr) {
    for (const neap::Event& event : node.Poll(neap::kForever)) on_event(event);
  }
  node.Close(std::chrono::seconds(10), on_event);
} catch (const neap::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
