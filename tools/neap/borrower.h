#ifndef NEAP_TOOLS_NEAP_BORROWER_H_
#define NEAP_TOOLS_NEAP_BORROWER_H_

#include <algorithm>
#include <cstdint>
#include <optional>

#include "neap.hpp"
#include "tools/neap/commands.h"
#include "tools/neap/slots.h"
#include "tools/neap/verify.h"

namespace neap::perf {

// One client's reads or writes of the memory that the server lends it, numbered from 0.
//
// Ownership: the options, the pattern and the port's node must outlive it.
class Borrower {
 public:
  Borrower(const cli::PerfOptions& options, const Pattern& pattern, uint64_t seed, Port port);

  // Takes as much local memory as the server has lent, and so none while it waits its turn.
  void Open(Node& node, const Event& lent);
  // Every transfer must be finished.
  void Close() { slots_.reset(); }
  bool is_open() const { return slots_.has_value(); }

  // The tag of its outcome is `number` + 1.
  Status Start(uint64_t number);
  void OnDelivered(uint64_t number);
  void OnChecked(uint64_t end) { checked_ = std::max(checked_, end); }

  uint64_t delivered() const { return delivered_; }
  uint64_t finished() const {
    return options_.verify ? std::min(delivered_, checked_) : delivered_;
  }
  // Those with lower numbers may start.
  uint64_t allowed() const;
  // Of the outcomes, and of the bytes that were read.
  const Faults& faults() const { return verifier_.faults(); }

 private:
  const cli::PerfOptions& options_;
  const Pattern& pattern_;
  const uint64_t seed_;
  const Port port_;
  Peer peer_{};
  Cookie cookie_{};
  std::optional<Slots> slots_;
  uint64_t delivered_ = 0;
  uint64_t checked_ = 0;  // By the server.
  Verifier verifier_;
};

}  // namespace neap::perf

#endif  // NEAP_TOOLS_NEAP_BORROWER_H_
