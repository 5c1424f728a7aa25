// Real nodes on one thread, for tests through the public API.
#ifndef NEAP_TESTS_CONFORMANCE_HARNESS_H_
#define NEAP_TESTS_CONFORMANCE_HARNESS_H_

#include <poll.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "neap.hpp"

namespace neap::testing {

inline std::string Environment(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : fallback;
}

// Bytes that differ from place to place and from seed to seed.
inline std::string Pattern(size_t size, uint64_t seed) {
  std::string text(size, '\0');
  uint64_t state = seed * 0x9e3779b97f4a7c15 + 1;
  for (size_t offset = 0; offset < size; offset += sizeof state) {
    state = state * 6364136223846793005 + 1442695040888963407;
    std::memcpy(text.data() + offset, &state, std::min(sizeof state, size - offset));
  }
  return text;
}

// A copy of an event.
struct Seen {
  EventType type;
  Peer peer;
  uint16_t port;
  uint16_t remote_port;
  uint64_t tag;
  Outcome outcome;
  neap_status cause;
  std::string header;
  std::string payload;
  bool aligned;  // Its segments start on page boundaries, and only the last ends off one.
};

inline bool IsAligned(std::span<const Segment> payload) {
  size_t size = 0;
  for (const Segment& segment : payload) {
    if ((reinterpret_cast<uintptr_t>(segment.data) | size) % 4096 != 0) return false;
    size += segment.size;
  }
  return true;
}

struct TestNode {
  explicit TestNode(Node opened) : node(std::move(opened)) {}

  size_t Poll(Duration timeout = {}) {
    const Batch batch = node.Poll(timeout);
    for (Event& event : batch) {
      const Seen seen{event.type(),         event.peer(),
                      event.port(),         event.remote_port(),
                      event.tag(),          event.outcome(),
                      event.cause().code(), std::string(event.details()),
                      event.ToString(),     IsAligned(event.payload())};
      switch (event.type()) {
        case EventType::kMessage:
          if (keep) kept.push_back(node.Keep(event).value());
          messages.push_back(seen);
          break;
        case EventType::kOutcome:
          outcomes.push_back(seen);
          break;
        case EventType::kWritable:
          writables.push_back(seen);
          break;
        case EventType::kPeerUp:
          ups.push_back(seen);
          break;
        case EventType::kPeerDown:
          downs.push_back(seen);
          break;
        case EventType::kPeerMoved:
          moves.push_back(seen);
          break;
        case EventType::kClosed:
          closed = true;
          break;
        case EventType::kRequest:
          if (on_request) on_request(event);
          break;
        case EventType::kReply:
          if (!on_reply || !on_reply(event)) replies.push_back(seen);
          break;
      }
    }
    return batch.size();
  }

  Node node;
  std::string address;
  bool keep = false;
  bool closed = false;
  std::vector<Message> kept;
  std::vector<Seen> messages, outcomes, writables, ups, downs, moves, replies;
  std::function<void(const Event&)> on_request;
  std::function<bool(const Event&)> on_reply;  // True if it has taken the event.
};

class Cluster {
 public:
  static std::string transport() { return Environment("NEAP_TEST_TRANSPORT", "tcp"); }
  static std::string host() { return Environment("NEAP_TEST_HOST", "127.0.0.1"); }

  static bool encrypted() { return std::getenv("NEAP_TEST_ENCRYPTION") != nullptr; }

  static std::vector<std::string> SettingsWith(const std::vector<std::string>& extra) {
    // The timeouts are long, so that a slow machine is not taken for a dead one.
    std::vector<std::string> settings = {"transports=[" + transport() + "]",
                                         "listen=\"" + host() + ":0\"",
                                         "timeouts.connect=120s",
                                         "timeouts.link=60s",
                                         "timeouts.path=60s",
                                         "security.allow_anyone=true",
                                         "timeouts.peer=120s",
                                         "verbs.ack_timeout=2s"};
    if (const char* setting = std::getenv("NEAP_TEST_SETTING")) settings.emplace_back(setting);
    if (encrypted()) {
      settings.insert(settings.end(), {"security.encryption=required",
                                       "security.key_file=tests/conformance/test.key"});
    }
    settings.insert(settings.end(), extra.begin(), extra.end());
    return settings;
  }
  static Profile Load(const std::vector<std::string>& extra) {
    return Profile::Load({}, SettingsWith(extra)).value();
  }
  static Result<Node> Open(const std::vector<std::string>& extra, const NodeOptions& options = {}) {
    return Node::Open(Load(extra), options);
  }

  TestNode& Add(const std::vector<std::string>& settings = {}, const NodeOptions& options = {}) {
    return nodes_.emplace_back(Open(settings, options).value());
  }
  TestNode& AddServer(const std::vector<std::string>& settings = {}) {
    TestNode& server = Add(settings);
    server.address = server.node.Listen().value().front();
    return server;
  }
  void Destroy(const TestNode& node) {
    nodes_.remove_if([&](const TestNode& other) { return &other == &node; });
  }

  // Polls every node until `done`. It sleeps on their descriptors alone, so a node that fails to
  // announce work runs into the time limit, and false is returned.
  [[nodiscard]] bool RunUntil(const std::function<bool()>& done) {
    const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(90);
    while (!done()) {
      std::vector<pollfd> fds;
      for (TestNode& node : nodes_) fds.push_back({node.closed ? -1 : node.node.fd(), POLLIN, 0});
      const auto left = std::chrono::duration_cast<std::chrono::milliseconds>(
          limit - std::chrono::steady_clock::now());
      if (left.count() <= 0 || poll(fds.data(), fds.size(), static_cast<int>(left.count())) == 0) {
        return false;
      }
      auto fd = fds.begin();
      for (TestNode& node : nodes_) {
        if (fd++->revents != 0) node.Poll();
      }
    }
    return true;
  }

 private:
  std::list<TestNode> nodes_;
};

}  // namespace neap::testing

#endif  // NEAP_TESTS_CONFORMANCE_HARNESS_H_
