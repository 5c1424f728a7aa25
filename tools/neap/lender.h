#ifndef NEAP_TOOLS_NEAP_LENDER_H_
#define NEAP_TOOLS_NEAP_LENDER_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "neap.hpp"
#include "tools/neap/commands.h"
#include "tools/neap/protocol.h"
#include "tools/neap/slots.h"
#include "tools/neap/verify.h"

namespace neap::perf {

// The memory that `neap serve` exposes for reads and writes. Each client borrows its own, in the
// order of asking, and together they hold about a quarter of the budget at most.
//
// Ownership: the node and the pattern must outlive it.
class Lender {
 public:
  struct Answer {
    Peer peer;
    Control::Type type;   // kLent or kRefused.
    std::string payload;  // The cookie, or the reason.
  };

  Lender(Node& node, const Pattern& pattern) : node_(node), pattern_(pattern) {}

  // `request` is a kBorrow. Its answer comes from a later Lend().
  void Ask(Peer peer, const Control& request);
  // Revokes and frees the peer's loan, or forgets its request.
  void TakeBack(Peer peer);

  // Call after each poll, and every so often, while a client is waiting.
  std::vector<Answer> Lend();
  bool has_waiters() const { return !waiting_.empty(); }

  // Checks the transfer that the datagram was attached to, and readies its slot for the next.
  // Returns the transfer's number, unless the datagram is not one of those.
  std::optional<uint64_t> Check(const Event& attached, Verifier& verifier);

 private:
  struct Waiter {
    Peer peer;
    Control request;
    std::optional<cli::Clock::time_point> give_up_at;
  };
  struct Loan {
    Control request;
    Slots slots;
  };

  std::optional<Answer> Serve(Waiter& waiter);
  void Fill(const Loan& loan, uint64_t number) const;

  Node& node_;
  const Pattern& pattern_;
  uint64_t lent_ = 0;
  std::deque<Waiter> waiting_;
  std::unordered_map<Peer, Loan> loans_;
};

}  // namespace neap::perf

#endif  // NEAP_TOOLS_NEAP_LENDER_H_
