// What every ring plugin must do, whatever its strategy.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <random>
#include <utility>
#include <vector>

#include "plugins/conformance/subject.h"

namespace neap::plugins::conformance {
namespace {

constexpr size_t kHeader = 40;

Piece PieceOf(const neap_plugin_segment& segment) {
  return {reinterpret_cast<uintptr_t>(segment.data), segment.length};
}

class Ring : public Subject {
 public:
  using Subject::Subject;

  size_t count() const { return out_.size(); }
  size_t whole_size() const { return config().header_size + info().fragment_size; }
  size_t Random(size_t bound) { return random_() % bound; }

  size_t Acquire(size_t wanted) {
    std::vector<neap_plugin_receive> receives(wanted);
    const size_t taken = table().acquire(self(), receives.data(), wanted);
    Require(taken <= wanted, "it counted more receives than were asked for");
    for (size_t i = 0; i < taken; ++i) Keep(receives[i]);
    return taken;
  }

  // Releases a receive chosen at random, after trimming it if `length` is less than all.
  void Complete(size_t length) {
    std::swap(out_[Random(count())], out_.back());
    neap_plugin_receive receive = out_.back();
    out_.pop_back();
    std::vector<Piece> written;
    size_t left = length;
    for (uint32_t i = 0; i < receive.segment_count; ++i) {
      Piece piece = PieceOf(receive.segments[i]);
      Forget(piece);
      piece.length = std::min(piece.length, left);
      left -= piece.length;
      if (piece.length == 0) continue;
      Track(piece);
      written.push_back(piece);
    }

    if (length < whole_size()) table().trim(self(), &receive, length);
    Require(receive.segment_count == written.size(), "trim() left the wrong number of segments");
    for (size_t i = 0; i < written.size(); ++i) {
      const Piece piece = PieceOf(receive.segments[i]);
      Require(piece.address == written[i].address && piece.length == written[i].length,
              "after trim() the segments are not the bytes that were written");
      Forget(piece);
    }
    table().release(self(), &receive, 1);
  }

  // Keeps a page of a receive chosen at random.
  void Swap() {
    neap_plugin_receive& receive = out_[Random(count())];
    const uint32_t index = receive.segment_count - 1 - Random(info().fragment_size / kPage);
    Forget(PieceOf(receive.segments[index]));
    void* page = SwapPage(receive.segments[index].data);
    table().swap_page(self(), &receive, index, page);
    Require(receive.segments[index].data == page, "swap_page() did not put the page in its place");
    Track(PieceOf(receive.segments[index]));
  }

  void RequireDrains() {
    while (count() > 0) Complete(whole_size());
    table().drop_cache(self());
    Require(held() == 0, "drop_cache() kept memory, although no receive is out");
  }

  void Churn(int rounds) {
    Require(Acquire(3) == 3, "it came up short, although the host had memory");
    for (int round = 0; round < rounds; ++round) {
      if (count() <= Random(40)) Acquire(1 + Random(8));
      if (count() > 0) Complete(Random(2) == 0 ? whole_size() : Random(whole_size()));
      if (Random(50) == 0) table().drop_cache(self());
    }
    RequireDrains();
  }

 private:
  void Keep(const neap_plugin_receive& receive) {
    Require(receive.segment_count == info().segment_count,
            "a receive has another segment_count than the ring declared");
    size_t size = 0;
    for (uint32_t i = 0; i < receive.segment_count; ++i) {
      const Piece piece = PieceOf(receive.segments[i]);
      if (i == 0 && config().header_size != 0) {
        Require(piece.length == config().header_size, "the first segment is not the header");
      } else {
        Require(piece.address % kPage == 0 && piece.length % kPage == 0 && piece.length != 0,
                "a fragment's segment is not whole pages");
      }
      Track(piece);
      size += piece.length;
    }
    Require(size == whole_size(), "a receive is not a header and a whole fragment");
    out_.push_back(receive);
  }

  std::vector<neap_plugin_receive> out_;
  std::minstd_rand random_;  // Its default seed, so that a failure repeats.
};

void RingSurvivesChurn(const Candidate& candidate) {
  for (const size_t header_size : {size_t{0}, kHeader, kPage}) {
    Ring(candidate, {.header_size = header_size}).Churn(300);
  }
}

void FitsSmallLimits(const Candidate& candidate) {
  Ring(candidate, {.max_segments = 1}).Churn(20);
  Ring(candidate, {.header_size = kHeader, .max_segments = 2}).Churn(20);
  Ring(candidate, {.header_size = kHeader, .max_block_size = kPage, .max_segments = 3}).Churn(20);
}

void UnwindsAtEveryPage(const Candidate& candidate) {
  Ring ring(candidate, {.header_size = kHeader});
  for (size_t limit = 0; limit <= 4 * ring.whole_size(); limit += kPage) {
    ring.conditions().limit = limit;
    ring.Acquire(5);
    ring.RequireDrains();
  }
  ring.conditions().limit = SIZE_MAX;
  ring.Churn(20);
}

void TrimsToEveryBoundary(const Candidate& candidate) {
  Ring ring(candidate, {.header_size = kHeader});
  std::vector<size_t> lengths = {0, 1};
  for (size_t edge = kHeader; edge < ring.whole_size(); edge += kPage) {
    lengths.insert(lengths.end(), {edge - 1, edge, edge + 1});
  }
  for (const size_t length : lengths) {
    Require(ring.Acquire(1) == 1, "it came up short, although the host had memory");
    ring.Complete(length);
  }
  ring.RequireDrains();
}

void RefillsWithinTheDepth(const Candidate& candidate) {
  const Ring ring(candidate);
  for (const size_t depth : {1, 2, 3, 64, 4095}) {
    for (size_t posted = 0; posted < depth; ++posted) {
      const size_t count = ring.table().refill_count(ring.self(), posted, depth);
      Require(count <= depth - posted, "it would post more than the ring's depth");
      Require(count > 0 || posted > 0, "it would leave an empty ring empty");
    }
  }
}

void SwapsSinglePages(const Candidate& candidate) {
  for (const size_t header_size : {size_t{0}, kHeader}) {
    Ring ring(candidate, {.header_size = header_size});
    // The host swaps only where each segment of a fragment is a page.
    if ((ring.info().segment_count - (header_size != 0 ? 1 : 0)) * kPage !=
        ring.info().fragment_size)
      continue;
    for (int round = 0; round < 100; ++round) {
      Require(ring.Acquire(2) == 2, "it came up short, although the host had memory");
      for (size_t swaps = ring.Random(6); swaps > 0; --swaps) ring.Swap();
      ring.Complete(ring.Random(2) == 0 ? ring.whole_size() : ring.Random(ring.whole_size()));
    }
    ring.RequireDrains();
  }
}

}  // namespace

std::vector<Check> RingChecks(const LoadedPlugin& plugin) {
  std::vector<Check> checks = {
      {"builds whole, distinct receives under a changing load", RingSurvivesChurn},
      {"fits a device with few segments, and small blocks", FitsSmallLimits},
      {"unwinds wherever the memory runs out", UnwindsAtEveryPage},
      {"trims to just what was written", TrimsToEveryBoundary},
      {"refills an empty ring, and never overfills it", RefillsWithinTheDepth},
  };
  if (plugin.table().swap_page != nullptr) {
    checks.push_back({"forgets a page that the host has swapped", SwapsSinglePages});
  }
  return checks;
}

}  // namespace neap::plugins::conformance
