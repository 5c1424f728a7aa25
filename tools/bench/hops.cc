// Two nodes in one thread, for counting instructions under callgrind: `hops TRANSPORT hop|empty N`
// does that N times inside Measured(). The clock is a fake, or the slowness of the count would make
// every timer due.
#include <array>
#include <cstdio>
#include <ctime>
#include <exception>
#include <stdexcept>
#include <string>
#include <utility>

#include "neap.hpp"

namespace {

constexpr uint16_t kPort = 1;
constexpr int kWarmUpHops = 2000;
constexpr int kMostPolls = 100000;
constexpr int64_t kNanosPerSecond = 1'000'000'000;

// Each reading takes about as long as a poll does at full speed, so upkeep has its real share.
constexpr int64_t kTickNanos = 50;
timespec fake_now{.tv_sec = 1};

struct End {
  explicit End(const std::string& transport)
      : node(neap::Node::Open(
                 neap::Profile::Load({}, {"transports=" + transport, "listen=127.0.0.1:0"}).value())
                 .value()) {
    node.Bind(kPort).value();
  }

  // Returns how many messages have come.
  [[gnu::always_inline]] size_t Poll() {
    neap_batch batch;
    if (neap_poll(node.get(), 0, &batch) != NEAP_OK) throw std::runtime_error("a poll has failed");
    if (batch.count == 0) return 0;
    const neap_event& last = *neap_batch_event(&batch, batch.count - 1);
    peer = last.peer;
    return last.type == NEAP_EVENT_MESSAGE ? 1 : 0;
  }

  neap::Node node;
  neap_peer peer = 0;
};

void Hop(End& from, End& to) {
  static constexpr std::array<std::byte, 64> kPayload{};
  static constexpr neap_segment kSegment{kPayload.data(), kPayload.size()};
  static constexpr neap_send_options kOptions{.size = sizeof kOptions};
  if (neap_send(from.node.get(), kPort, from.peer, kPort, &kSegment, 1, &kOptions) != NEAP_OK)
    throw std::runtime_error("a send has failed");
  for (int polls = 0; polls < kMostPolls; ++polls) {
    from.Poll();
    if (to.Poll() != 0) return;
  }
  throw std::runtime_error("a message has not arrived");
}

void PingPong(End* from, End* to, int hops) {
  for (; hops != 0; --hops, std::swap(from, to)) Hop(*from, *to);
}

}  // namespace

extern "C" {

// It stands in for the C library's, also inside Neap.
[[gnu::visibility("default")]] int FakeTime(clockid_t clock, timespec* now) asm("clock_gettime");
int FakeTime(clockid_t /*clock*/, timespec* now) {
  *now = fake_now;
  fake_now.tv_nsec += kTickNanos;
  if (fake_now.tv_nsec == kNanosPerSecond) [[unlikely]]
    fake_now = {.tv_sec = fake_now.tv_sec + 1};
  return 0;
}

[[gnu::noinline]] void Measured(End& client, End& server, bool hops, int count) {
  if (hops) return PingPong(&client, &server, count);
  for (; count != 0; --count) client.Poll();
}
}

int main(int count, char** arguments) try {
  if (count != 4) throw std::runtime_error("usage: hops TRANSPORT hop|empty N");
  End client(arguments[1]);
  End server(arguments[1]);
  client.peer =
      static_cast<neap_peer>(client.node.Connect(server.node.Listen().value().front()).value());
  PingPong(&client, &server, kWarmUpHops);
  Measured(client, server, std::string(arguments[2]) == "hop", std::stoi(arguments[3]));
  std::puts("measured");
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "hops: %s\n", error.what());
  return 1;
}
