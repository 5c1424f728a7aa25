#ifndef NEAP_TRANSPORTS_VERBS_RECALLER_H_
#define NEAP_TRANSPORTS_VERBS_RECALLER_H_

#include <cstdint>
#include <optional>

#include "transports/verbs/common.h"
#include "transports/verbs/domain.h"

namespace neap::transports::verbs {

// Gets posted receives back from a shared receive queue. No verb withdraws one, so this uses them
// up: it makes a queue pair that is connected to itself, and sends it empty messages.
class Recaller {
 public:
  static constexpr uint32_t kBatchSize = 32;

  // Notes a port and a source address that work, from a queue pair that rdma_cm has connected.
  void Learn(const ibv_qp_attr& ready_to_receive, uint16_t pkey_index);

  bool running() const { return qp_ != nullptr; }
  // For the completions of a batch, which may come in any order.
  bool waiting() const { return awaited_ != 0; }

  [[nodiscard]] bool Start(const Domain& domain, ibv_cq* cq, ibv_srq* srq);
  // Uses up the next `count` receives, at most kBatchSize. Each completes, and so does one
  // Work::kRecall.
  [[nodiscard]] bool Send(uint32_t count);
  // False if the batch failed. Those of other queue pairs are ignored.
  bool Complete(const ibv_wc& completion);
  void Stop();

 private:
  bool Connect(const Domain& domain);

  std::optional<ibv_ah_attr> path_;
  uint16_t pkey_index_ = 0;
  QpHandle qp_;
  uint32_t awaited_ = 0;
};

}  // namespace neap::transports::verbs

#endif  // NEAP_TRANSPORTS_VERBS_RECALLER_H_
