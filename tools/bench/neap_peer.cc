// Neap behind the commands of peer.h. The arguments are settings of the profile. It also knows:
//   pause, resume    Of the port.
//   kept             The payload bytes of the messages that it keeps.
//   touched          The bytes of the pages in which those lie.
//   shared           The bytes that its memfds hold.
//   metric PREFIX    The sum of the series that start so.
//   ping SECONDS     Pings the first peer for so long; answers with the count and the p99 in us.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <limits>

#include "neap.hpp"
#include "tools/bench/peer.h"

namespace neap::bench {
namespace {

constexpr uint16_t kPort = 18700;  // That of `neap serve`.

// Unlike RssShmem, this sees pages that are not in the process's page tables.
size_t MemfdBytes() {
  const auto page = static_cast<size_t>(getpagesize());
  std::ifstream maps("/proc/self/maps");
  size_t bytes = 0;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/memfd:") == std::string::npos) continue;
    const uintptr_t start = std::stoull(line, nullptr, 16);
    const size_t size = std::stoull(line.substr(line.find('-') + 1), nullptr, 16) - start;
    std::vector<unsigned char> pages(size / page);
    if (mincore(reinterpret_cast<void*>(start), size, pages.data()) != 0) {
      throw std::runtime_error("cannot count the pages of " + line);
    }
    for (const unsigned char flags : pages) bytes += (flags & 1U) * page;
  }
  return bytes;
}

class NeapPeer final : public Peer {
 public:
  // With no queue limit, the budget alone holds senders back.
  explicit NeapPeer(const std::vector<std::string>& settings)
      : node_(Node::Open(Profile::Load({}, settings).value()).value()),
        port_(node_.Bind(kPort, {.queue_limit_bytes = std::numeric_limits<uint64_t>::max()})
                  .value()) {}

 private:
  using Clock = std::chrono::steady_clock;

  std::string Listen() override {
    listening_ = true;
    return node_.Listen().value().front();
  }
  void Connect(const std::string& address) override {
    peers_.push_back(node_.Connect(address).value());
  }
  size_t peer_count() const override { return peers_.size(); }
  bool Send(size_t peer, Bytes bytes) override {
    const Status status = port_.Send(peers_[peer], kPort, bytes);
    if (!status.ok() && !status.would_block()) throw Error(status);
    return status.ok();
  }
  uint64_t in_flight() const override {
    const neap_node_stats stats = node_.stats();
    return stats.messages_sent - stats.messages_acknowledged;
  }

  void Poll(int milliseconds) override {
    for (const Event& event : node_.Poll(std::chrono::milliseconds(milliseconds))) {
      if (event.type() == EventType::kMessage) {
        if (Receive()) kept_.push_back(node_.Keep(event).value());
      } else if (event.type() == EventType::kPeerUp && peers_.empty()) {
        peers_.push_back(event.peer());  // A server remembers only one, which it can flood.
      } else if (event.type() == EventType::kPeerDown && !listening_) {
        throw Error(event.cause().code(),
                    std::string(event.details()) + ": " + event.cause().text());
      }
    }
  }
  void Free(size_t except_one_in) override { Thin(kept_, except_one_in); }

  std::string Obey(const std::string& command, std::istream& words) override {
    if (command == "kept") return std::to_string(KeptBytes());
    if (command == "touched") return std::to_string(TouchedBytes());
    if (command == "shared") return std::to_string(MemfdBytes());
    if (command == "metric") return std::to_string(Metric(Next<std::string>(words)));
    if (command == "ping") return Ping(std::chrono::seconds(Next<int>(words)));
    if (command != "pause" && command != "resume") return Peer::Obey(command, words);
    return std::to_string(port_.Pause(command == "pause").code());
  }

  size_t KeptBytes() const {
    size_t bytes = 0;
    for (const Message& message : kept_) bytes += message->size();
    return bytes;
  }

  size_t TouchedBytes() const {
    const auto page = static_cast<uintptr_t>(getpagesize());
    std::vector<uintptr_t> pages;
    for (const Message& message : kept_) {
      for (const Segment& segment : message->payload()) {
        const auto start = reinterpret_cast<uintptr_t>(segment.data);
        for (uintptr_t at = start / page; at * page < start + segment.size; ++at)
          pages.push_back(at);
      }
    }
    std::ranges::sort(pages);
    return (std::unique(pages.begin(), pages.end()) - pages.begin()) * page;
  }

  double Metric(const std::string& prefix) const {
    std::istringstream text(node_.metrics_text());
    std::optional<double> sum;
    for (std::string line; std::getline(text, line);) {
      if (!line.starts_with(prefix)) continue;
      sum = sum.value_or(0) + std::stod(line.substr(line.rfind(' ')));
    }
    if (!sum) throw std::runtime_error("no metric " + prefix);
    return *sum;
  }

  // One round trip at a time, with a pause that leaves the cores to the load.
  std::string Ping(Duration length) {
    constexpr auto kInterval = std::chrono::microseconds(250);
    const std::byte payload[64] = {};
    std::vector<double> times;
    const Clock::time_point end = Clock::now() + length;
    for (Clock::time_point start; (start = Clock::now()) < end; usleep(kInterval.count())) {
      const uint64_t before = received();
      const Status status = port_.Send(peers_.at(0), NEAP_PING_PORT, Bytes(payload));
      if (!status.ok()) throw Error(status);
      while (received() == before) Poll(1000);
      const Duration trip = Clock::now() - start;
      times.push_back(std::chrono::duration<double, std::micro>(trip).count());
    }
    std::sort(times.begin(), times.end());
    return std::to_string(times.size()) + " p99 " + std::to_string(times[times.size() * 99 / 100]);
  }

  Node node_;
  const Port port_;
  bool listening_ = false;
  std::vector<neap::Peer> peers_;
  std::vector<Message> kept_;
};

}  // namespace
}  // namespace neap::bench

int main(int argc, char** argv) {
  return neap::bench::RunPeer<neap::bench::NeapPeer>(
      std::vector<std::string>(argv + 1, argv + argc));
}
