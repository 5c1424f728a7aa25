#include "tools/bench/mechanisms.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "tools/bench/server.h"

namespace neap::bench {
namespace {

using absl::StrFormat;

constexpr int kClients = 8;

// The sizes of messages, spread evenly over their logarithm.
struct Sizes {
  std::string Name() const {
    const auto name = [](size_t size) {
      if (size >= kMiB) return StrFormat("%d MiB", size / kMiB);
      return size >= kKiB ? StrFormat("%d KiB", size / kKiB) : StrFormat("%d B", size);
    };
    return least == most ? name(least) : name(least) + " to " + name(most);
  }
  int CountIn(size_t bytes) const {
    const auto [low, high] = std::array{static_cast<double>(least), static_cast<double>(most)};
    const double mean = least == most ? low : (high - low) / std::log(high / low);
    return static_cast<int>(static_cast<double>(bytes) / std::max(mean, 256.0));
  }

  size_t least;
  size_t most;
};

// A server with a few peers.
class Keeper : public Server {
 public:
  Keeper(const std::string& transport, Words settings, int peers = kClients)
      : Server(NeapPeer(transport, Roomy(std::move(settings)))),
        crowd_(Join(peers, NeapPeer(transport))),
        peers_(peers) {}

  // Growth counts from when all that the handshakes took has gone back.
  void Settle() {
    Sleep(kSettleSeconds);
    idle_ = Resident();
  }
  double Growth() { return Resident() - idle_; }

  void Keep(int messages, Sizes sizes) {
    const int each = messages / peers_;
    const double goal = Number("received") + each * peers_;
    Ask("hold");
    crowd_.Ask(StrFormat("send %d %d %d", each, sizes.least, sizes.most));
    AwaitReceived(goal);
  }
  void KeepOneIn32(size_t bytes, Sizes sizes) {
    Settle();
    Keep(sizes.CountIn(bytes), sizes);
    Ask("free 32");
    Sleep(kSettleSeconds);
  }

 private:
  static Words Roomy(Words settings) {
    settings.emplace_back(kRoomyBudget);
    return settings;
  }

  Crowd crowd_;
  const int peers_;
  double idle_ = 0;
};

// A hypervisor may have taken the machine's free memory, and getting it back would take far longer
// than what is measured. So that much is touched and freed just before.
void WarmFreeMemory(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (data != MAP_FAILED) munmap(data, bytes);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

void Thinned(const std::string& transport, size_t bytes, const std::string& row,
             Words& /*failures*/) {
  for (const Sizes sizes : std::array<Sizes, 7>{{{64, 64},
                                                 {kKiB, kKiB},
                                                 {4 * kKiB, 4 * kKiB},
                                                 {4 * kKiB, 16 * kKiB},
                                                 {32 * kKiB, 32 * kKiB},
                                                 {kMiB, kMiB},
                                                 {4 * kKiB, kMiB}}}) {
    Keeper server(transport, {});
    server.KeepOneIn32(bytes, sizes);
    // The port is charged for what it strands too, so payloads are the stricter measure.
    const bool shared_pages = sizes.most < 4 * kKiB;
    const double base = server.Number(shared_pages ? "touched" : "kept");
    const double growth = server.Growth();
    Print(row, {StrFormat("One in 32 kept, of %s: %s of %s", sizes.Name(), Size(base),
                          shared_pages ? "pages touched" : "payload"),
                StrFormat("%s, %.2f times", Size(growth), growth / base),
                shared_pages ? "those, plus 4 MiB" : "2 times, plus 4 MiB",
                growth <= (shared_pages ? 1 : 2) * base + 4 * kMiB});
  }
}

void Rings(const std::string& transport, int messages, const std::string& row,
           Words& /*failures*/) {
  struct Mix {
    Sizes sizes;
    int peers;
  };
  for (const Mix& load : std::array<Mix, 4>{{{{4 * kKiB, 8 * kKiB}, 1},
                                             {{4 * kKiB, 8 * kKiB}, kClients},
                                             {{4 * kKiB, 16 * kKiB}, 1},
                                             {{64, 64 * kKiB}, 1}}}) {
    double payload = 0;
    const auto hold = [&](const std::string& ring) {
      Keeper server(transport, {"ring.plugin=" + ring}, load.peers);
      server.Settle();
      server.Keep(messages, load.sizes);
      Sleep(kSettleSeconds);
      payload = server.Number("kept");
      return server.Growth();
    };
    const double paged = hold("nsge");
    const double whole = hold("contiguous");
    const bool judged = transport == "tcp" && load.sizes.most == 8 * kKiB;
    Print(row, {StrFormat("`nsge` against `contiguous`, keeping %s in messages of %s from %s",
                          Size(payload), load.sizes.Name(), load.peers == 1 ? "a peer" : "8 peers"),
                StrFormat("%s against %s, %.2f times", Size(paged), Size(whole), paged / whole),
                judged ? "a fifth less" : "", paged <= 0.8 * whole});
  }
}

void FreePages(const std::string& transport, const std::string& row, Words& /*failures*/) {
  const auto hold = [&](const Words& settings) {
    Keeper server(transport, settings);
    server.KeepOneIn32(128 * kMiB, {4 * kKiB, 4 * kKiB});
    return Size(server.Growth());
  };
  Print(row, {"`hns-dca` against `shrink: false`, with one in 32 kept of 128 MiB in 4 KiB",
              hold({}) + " against " + hold({"allocators.pages.shrink=false"})});
}

void SharedRings(const std::string& row, Words& /*failures*/) {
  const auto hold = [](const Words& settings) {
    // The writers' plugins could take the rings away too, so they have the same settings.
    Server server(NeapPeer("shm", settings));
    Crowd crowd = server.Join(kClients);
    const double goal = server.Number("received") + 64 * kClients;
    crowd.Ask(StrFormat("send 64 %d %d", kMiB, kMiB));
    server.AwaitReceived(goal);
    Sleep(kSettleSeconds);
    return Size(server.Number("shared"));
  };
  Print(row, {"`hns-dca` against `shrink: false`: the rings of 9 links, 3 s after 8 have streamed",
              hold({}) + " against " + hold({"allocators.pages.shrink=false"})});
}

void HugePages(const std::string& transport, const std::string& row, Words& /*failures*/) {
  constexpr int kMessages = 512;
  std::array<std::vector<double>, 2> rates;
  for (int run = 0; run < 14; ++run) {
    const bool huge = (run + 1) / 2 % 2 != 0;  // So that neither always follows the other.
    Keeper server(transport, {StrFormat("allocators.chunks.huge_pages=%d", huge)}, 1);
    WarmFreeMemory(kMiB * kMessages * 2);
    const Clock::time_point start = Clock::now();
    server.Keep(kMessages, {kMiB, kMiB});
    rates.at(huge ? 1 : 0).push_back(kMessages / SecondsSince(start) / 1024);
  }
  const auto spread = [](const std::vector<double>& runs) {
    return StrFormat("%.2f (%.2f to %.2f)", Median(runs), std::ranges::min(runs),
                     std::ranges::max(runs));
  };
  Print(row, {"`mlx5-icm` with huge pages against without: keeping messages of 1 MiB in new memory",
              StrFormat("%s against %s GiB/s, %.2f times", spread(rates[1]), spread(rates[0]),
                        Median(rates[1]) / Median(rates[0]))});
}

void Doorbells(const std::string& row, Words& /*failures*/) {
  constexpr int kMany = 400;
  const auto each = [](const Words& settings) {
    Server server(NeapPeer("shm", settings));
    const double before = server.Resident();
    const Crowd crowd = server.Join(kMany);
    Sleep(kSettleSeconds);
    return Size((server.Resident() - before) / kMany);
  };
  Print(row, {"`mlx5-dbr` against a page for each record: resident for an idle peer",
              each({}) + " against " + each({"allocators.records.cache_line=4KiB"})});
}

}  // namespace neap::bench
