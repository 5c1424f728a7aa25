#include "transports/verbs/recaller.h"

#include <array>

namespace neap::transports::verbs {

void Recaller::Learn(const ibv_qp_attr& ready_to_receive, uint16_t pkey_index) {
  path_ = ready_to_receive.ah_attr;
  pkey_index_ = pkey_index;
}

bool Recaller::Start(const Domain& domain, ibv_cq* cq, ibv_srq* srq) {
  if (!path_) return false;
  ibv_qp_init_attr attributes{.send_cq = cq,
                              .recv_cq = cq,
                              .srq = srq,
                              .cap = {.max_send_wr = kBatchSize, .max_send_sge = 1},
                              .qp_type = IBV_QPT_RC};
  qp_.reset(ibv_create_qp(domain.for_queues(), &attributes));
  if (qp_ && !Connect(domain)) qp_.reset();
  return running();
}

bool Recaller::Connect(const Domain& domain) {
  ibv_ah_attr path = *path_;
  ibv_port_attr port{};
  if (ibv_query_port(domain.context(), path.port_num, &port) != 0) return false;
  path.dlid = port.lid | path.src_path_bits;
  if (path.is_global != 0 &&
      ibv_query_gid(domain.context(), path.port_num, path.grh.sgid_index, &path.grh.dgid) != 0) {
    return false;
  }

  ibv_qp_attr attributes{.path_mtu = IBV_MTU_256,
                         .dest_qp_num = qp_->qp_num,
                         .ah_attr = path,
                         .pkey_index = pkey_index_,
                         .min_rnr_timer = kRnrTimer,
                         .port_num = path.port_num,
                         .timeout = AckTimeoutCode(100 * core::kMillisecond),
                         .retry_cnt = kRetries,
                         .rnr_retry = kRetries};
  const auto enter = [&](ibv_qp_state state, int fields) {
    attributes.qp_state = state;
    return ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE | fields) == 0;
  };
  return enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) &&
         enter(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) &&
         enter(IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                IBV_QP_MAX_QP_RD_ATOMIC);
}

bool Recaller::Send(uint32_t count) {
  NEAP_ASSERT(count >= 1 && count <= kBatchSize && !waiting());
  std::array<ibv_send_wr, kBatchSize> chain{};
  for (uint32_t index = 0; index < count; ++index) {
    const bool last = index + 1 == count;
    chain[index] = {.wr_id = WorkId(Work::kRecall, 0),
                    .next = last ? nullptr : &chain[index + 1],
                    .opcode = IBV_WR_SEND,
                    .send_flags = last ? unsigned{IBV_SEND_SIGNALED} : 0};
  }
  ibv_send_wr* refused = nullptr;
  if (ibv_post_send(qp_.get(), chain.data(), &refused) != 0 || refused != nullptr) return false;
  awaited_ = count + 1;
  return true;
}

bool Recaller::Complete(const ibv_wc& completion) {
  if (!qp_ || completion.qp_num != qp_->qp_num) return true;
  const bool succeeded = completion.status == IBV_WC_SUCCESS;
  awaited_ = succeeded && awaited_ != 0 ? awaited_ - 1 : 0;
  return succeeded;
}

void Recaller::Stop() {
  qp_.reset();
  awaited_ = 0;
}

}  // namespace neap::transports::verbs
