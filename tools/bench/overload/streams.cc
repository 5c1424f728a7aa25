#include "tools/bench/overload/streams.h"

#include <algorithm>

namespace neap::bench {
namespace {

// A turn is as long as a batch of `neap perf`.
constexpr size_t kTurnMessages = 2048;
constexpr size_t kTurnBytes = 512 * kKiB;

constexpr double kFullAfterSeconds = 0.5;
constexpr double kLongestFillSeconds = 30;

}  // namespace

Streams::Streams(Party& party, Payload payload, size_t largest)
    : party_(party), borrow_(payload == kBorrowed), payload_(largest, std::byte{1}) {}

Streams::Number Streams::Add(Peer peer, uint16_t port, size_t size) {
  const auto number = static_cast<Number>(streams_.size());
  streams_.push_back({.peer = peer, .port = port, .size = size});
  numbers_[{peer, port}] = number;
  MakeReady(number);
  return number;
}

void Streams::AddAll(const std::vector<Peer>& peers, uint16_t port, size_t size) {
  for (const Peer peer : peers) Add(peer, port, size);
}

void Streams::Resize(Number number, size_t size) {
  // A smaller message may fit where the last did not.
  if (std::exchange(streams_[number].size, size) != size) MakeReady(number);
}

bool Streams::Pass(Duration wait, const std::function<void(const Event&)>& on_event) {
  bool accepted = false;
  for (const Number number : ready_) accepted |= Turn(number);
  std::erase_if(ready_, [&](Number number) { return !streams_[number].ready; });
  const bool more =
      std::ranges::any_of(ready_, [&](Number number) { return Wants(streams_[number]); });
  party_.Poll(more ? Duration() : wait, [&](const Event& event) {
    if (event.type() == EventType::kWritable) {
      const auto found = numbers_.find({event.peer(), event.remote_port()});
      if (found != numbers_.end()) MakeReady(found->second);
    }
    if (on_event) on_event(event);
  });
  return accepted;
}

bool Streams::Fill() {
  const Clock::time_point start = Clock::now();
  // What has been accepted may still be on its way, above all under emulation. Probes are less.
  const auto idle_bytes = static_cast<double>(256 * (kKiB + streams_.size()));
  for (bool moving = true; moving;) {
    if (SecondsSince(start) > kLongestFillSeconds) return false;
    const double before = party_.WireBytes();
    moving = false;
    for (const Clock::time_point look = Clock::now(); SecondsSince(look) < kFullAfterSeconds;)
      moving |= Pass(kNap);
    moving |= party_.WireBytes() - before > idle_bytes;
  }
  return true;
}

void Streams::MakeReady(Number number) {
  if (!std::exchange(streams_[number].ready, true)) ready_.push_back(number);
}

bool Streams::Turn(Number number) {
  Stream& stream = streams_[number];
  const SendOptions options = {.header = std::as_bytes(std::span(&number, 1)), .borrow = borrow_};
  const Bytes payload = Bytes(payload_).first(stream.size);
  size_t count = 0;
  for (; Wants(stream) && count < kTurnMessages && count * stream.size < kTurnBytes; ++count) {
    const Status status = party_.port().Send(stream.peer, stream.port, payload, options);
    if (!status.ok()) {
      // A connection that has ended is a result, which the party counts.
      if (!status.would_block() && status.error_class() != NEAP_CLASS_RECONNECT)
        throw Error(status);
      stream.ready = false;
      break;
    }
    ++stream.sent;
  }
  return count > 0;
}

}  // namespace neap::bench
