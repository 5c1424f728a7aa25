// The cases of overload. Each prints its lines of the table, and throws only if it cannot measure.
#ifndef NEAP_TOOLS_BENCH_OVERLOAD_CASES_H_
#define NEAP_TOOLS_BENCH_OVERLOAD_CASES_H_

#include <string>

namespace neap::bench {

// A row, and how large it is made.
struct Trial {
  std::string name;
  std::string transport;
  size_t peers = 0;
  double seconds = 0;  // Of one run.
  size_t runs = 0;     // Where two rates are compared.

  bool emulated() const { return transport == "verbs"; }
};

void Flood(const Trial& trial);
void SenderShares(const Trial& trial);

enum class Neighbour { kStalledPeers, kStalledPort, kFrozenSenders };
void Beside(Neighbour neighbour, const Trial& trial);

void PollsWithBlockedPeers(const Trial& trial);
void PollsWithHugeMessage(const Trial& trial);

void ManyCalls(const Trial& trial);

void SlowPath(size_t size, const Trial& trial);
void UrgentOnLongPath(const Trial& trial);

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_OVERLOAD_CASES_H_
