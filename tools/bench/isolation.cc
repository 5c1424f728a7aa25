// The rate of one port while another on the same connection is flooded and never read, against its
// rate alone. The arguments are transports.
#include <algorithm>
#include <cstdio>
#include <exception>

#include "absl/strings/str_format.h"
#include "neap.hpp"
#include "tools/bench/harness.h"

namespace neap::bench {
namespace {

constexpr uint16_t kRead = 4000;
constexpr uint16_t kUnread = 5000;
constexpr int kRuns = 7;
constexpr double kWarmUpSeconds = 0.3;
constexpr double kRunSeconds = 0.3;
constexpr double kTarget = 0.9;

Node OpenNode(const std::string& transport) {
  return Node::Open(Profile::Load({}, Settings(transport)).value()).value();
}

void Receive(const std::string& transport) {
  Node node = OpenNode(transport);
  node.Bind(kRead).value();
  // So that it is soon full, also under emulation.
  const PortOptions small = {.max_message_size = 64 * kKiB, .queue_limit_bytes = kMiB};
  if (!node.Bind(kUnread, small).value().Pause().ok()) return;
  std::puts(node.Listen().value().front().c_str());
  std::fflush(stdout);
  while (node.Poll({}).status().ok()) {
  }
}

// In messages a second, as acknowledged.
double MeasureRate(const std::string& transport, size_t size, bool flood) {
  Process receiver(
      "the receiver", [&] { Receive(transport); }, /*core=*/0);
  Node node = OpenNode(transport);
  const Port port = node.Bind(0).value();
  const Peer peer = node.Connect(receiver.Read()).value();
  const std::vector<std::byte> payload(size);
  const size_t batch = std::min<size_t>(2048, 512 * kKiB / size);

  const auto send = [&](uint16_t to) {
    for (size_t count = 0; count < batch; ++count) {
      const Status status = port.Send(peer, to, payload);
      if (status.would_block()) return;
      if (!status.ok()) throw Error(status);
    }
  };
  // The flood does not wait to be told that there is room: it tries again in every pass.
  const auto rate_over = [&](double seconds) {
    const uint64_t before = node.stats().messages_acknowledged;
    const Clock::time_point start = Clock::now();
    for (; SecondsSince(start) < seconds; node.Poll({})) {
      if (flood) send(kUnread);
      send(kRead);
    }
    return static_cast<double>(node.stats().messages_acknowledged - before) / SecondsSince(start);
  };
  const double stretch = transport == "verbs" ? 5 : 1;
  rate_over(kWarmUpSeconds * stretch);
  return rate_over(kRunSeconds * stretch);
}

void PrintRow(const std::string& transport, size_t size) {
  std::vector<double> alone;
  std::vector<double> flooded;
  for (int run = 0; run < kRuns; ++run) {
    alone.push_back(MeasureRate(transport, size, /*flood=*/false));
    flooded.push_back(MeasureRate(transport, size, /*flood=*/true));
  }
  const double ratio = Median(flooded) / Median(alone);
  PrintCells({transport == "verbs" ? "verbs, emulated" : transport, absl::StrFormat("%d B", size),
              absl::StrFormat("%.0f", Median(alone)), absl::StrFormat("%.0f", Median(flooded)),
              absl::StrFormat("%.2f", ratio), Verdict(ratio >= kTarget)});
}

}  // namespace
}  // namespace neap::bench

int main(int argc, char** argv) {
  namespace bench = neap::bench;
  try {
    bench::Pin(1);
    bench::PrintHeading(
        {"Transport", "Size", "Alone, a second", "Beside a flood", "Ratio", "0.90"});
    for (const std::string& transport : bench::Words(argv + 1, argv + argc)) {
      for (const size_t size : {size_t{64}, 64 * bench::kKiB}) bench::PrintRow(transport, size);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "isolation: %s\n", error.what());
    return 1;
  }
  return 0;
}
