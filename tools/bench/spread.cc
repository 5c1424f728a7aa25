#include "tools/bench/spread.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <vector>

#include "neap.hpp"

namespace neap::bench {
namespace {

constexpr uint16_t kFirstSpreadPort = 4000;
constexpr uint64_t kSpreadBatch = 2048;  // Messages between polls, as in `neap perf`.

// Runs in a child, which is killed when the run is over.
class SpreadEnd {
 public:
  SpreadEnd(const Load& load, uint16_t ports, bool hand_over)
      : node_(Node::Open(Profile::Load({}, Settings(load.transport)).value()).value()),
        payload_(load.size),
        hand_over_(hand_over) {
    for (uint16_t i = 0; i < ports; ++i) {
      ports_.push_back(
          node_.Bind(kFirstSpreadPort + i, {.max_message_size = load.size, .shared = hand_over})
              .value());
    }
  }

  void Receive() {
    std::cout << node_.Listen().value().front() << std::endl;
    for (;;) {
      for (const Event& event : node_.Poll({})) {
        if (event.type() != EventType::kMessage) continue;
        if (event.size() != payload_.size() || event.port() != event.remote_port()) {
          throw std::runtime_error("a message came that was not sent");
        }
      }
    }
  }

  void Send(const std::string& address, uint64_t count) {
    const neap::Peer peer = node_.Connect(address).value();
    Stream(peer, WarmUp(count) + ports_.size());
    const Clock::time_point start = Clock::now();
    Stream(peer, count);
    std::cout << static_cast<double>(count) / SecondsSince(start) << std::endl;
    pause();
  }

 private:
  Status SendOne(const Port& port, neap::Peer peer, const SendOptions& options) {
    if (!hand_over_) return port.Send(peer, port.number(), Bytes(payload_), options);
    if (!buffer_) buffer_ = node_.AllocateFor(peer, payload_.size()).value();
    return port.HandOver(peer, port.number(), buffer_, payload_.size(), options);
  }

  // Returns once all are delivered. A flow keeps its order, so its last message stands for all.
  void Stream(neap::Peer peer, uint64_t count) {
    const uint64_t flows = std::min<uint64_t>(count, ports_.size());
    auto port = ports_.begin();
    for (uint64_t sent = 0, finished = 0; finished < flows;) {
      for (const uint64_t end = std::min(count, sent + kSpreadBatch); sent < end; ++sent) {
        const Status status = SendOne(*port, peer, {.report = sent + flows >= count});
        if (status.would_block()) break;
        if (!status.ok()) throw Error(status);
        if (++port == ports_.end()) port = ports_.begin();
      }
      for (const Event& event : node_.Poll({})) {
        if (event.type() != EventType::kOutcome) continue;
        if (event.outcome() != Outcome::kDelivered) throw Error(event.cause());
        ++finished;
      }
    }
  }

  Node node_;
  const std::vector<std::byte> payload_;
  const bool hand_over_;
  std::vector<Port> ports_;
  Buffer buffer_;  // One whose send would have blocked.
};

Sample RunSpread(const Load& load, uint64_t count, uint16_t ports, bool hand_over) {
  Process server(
      "a receiver", [&] { SpreadEnd(load, ports, hand_over).Receive(); }, load.cores.server);
  const std::string address = server.Read();
  Process client(
      "a sender", [&] { SpreadEnd(load, ports, hand_over).Send(address, count); },
      load.cores.client);
  const double rate = std::stod(client.Read());
  server.CheckAlive();
  return Sample{rate};
}

}  // namespace

Contender NeapOverPorts(const std::string& name, uint16_t ports) {
  return {name,
          [=](const Load& load, uint64_t count) { return RunSpread(load, count, ports, false); }};
}

Contender NeapHandingOver(const std::string& name, size_t size) {
  return {name, [=](Load load, uint64_t count) {
            load.size = size;
            return RunSpread(load, count, 1, true);
          }};
}

}  // namespace neap::bench
