// UCX behind the commands of peer.h: one worker, with eager active messages over loopback TCP.
// Peers connect by the worker's address, which takes one socket each where a listener takes two.
#include <ucp/api/ucp.h>

#include <memory>

#include "tools/bench/peer.h"
#include "tools/bench/ucx_address.h"

namespace neap::bench {
namespace {

class UcxPeer final : public Peer {
 public:
  UcxPeer() {
    ucp_config_t* config = nullptr;
    CheckUcx(ucp_config_read(nullptr, nullptr, &config));
    CheckUcx(ucp_config_modify(config, "TLS", "tcp"));
    CheckUcx(ucp_config_modify(config, "NET_DEVICES", "lo"));
    const ucp_params_t features{.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_AM};
    ucp_context_h context = nullptr;
    CheckUcx(ucp_init(&features, config, &context));
    ucp_config_release(config);
    const ucp_worker_params_t defaults{};
    CheckUcx(ucp_worker_create(context, &defaults, &worker_));
  }

 private:
  struct Release {
    void operator()(void* data) const { ucp_am_data_release(worker, data); }
    ucp_worker_h worker;
  };

  static ucs_status_t OnMessage(void* context, const void* /*header*/, size_t /*header_size*/,
                                void* data, size_t /*size*/, const ucp_am_recv_param_t* /*info*/) {
    auto& self = *static_cast<UcxPeer*>(context);
    if (!self.Receive()) return UCS_OK;
    self.kept_.emplace_back(data, Release{self.worker_});
    return UCS_INPROGRESS;
  }

  std::string Listen() override {
    const ucp_am_handler_param_t handler{
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .flags = UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA,
        .cb = OnMessage,
        .arg = this};
    CheckUcx(ucp_worker_set_am_recv_handler(worker_, &handler));
    return UcxAddressOf(worker_);
  }
  void Connect(const std::string& address) override {
    endpoints_.push_back(UcxConnect(worker_, address));
  }
  size_t peer_count() const override { return endpoints_.size(); }

  // As with the other libraries, the server learns whom it could answer.
  bool Send(size_t peer, std::span<const std::byte> bytes) override {
    const ucp_request_param_t how{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                  .flags = UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY};
    void* request =
        ucp_am_send_nbx(endpoints_[peer], 0, nullptr, 0, bytes.data(), bytes.size(), &how);
    if (UCS_PTR_IS_ERR(request)) CheckUcx(UCS_PTR_STATUS(request));
    if (request != nullptr) requests_.push_back(request);
    return true;
  }
  uint64_t in_flight() const override { return requests_.size(); }

  void Poll(int milliseconds) override {
    int rounds = 0;
    while (rounds < 100 && ucp_worker_progress(worker_) != 0) ++rounds;
    std::erase_if(requests_, [](void* request) {
      const ucs_status_t status = ucp_request_check_status(request);
      if (status == UCS_INPROGRESS) return false;
      CheckUcx(status);
      ucp_request_free(request);
      return true;
    });
    if (rounds == 0 && milliseconds > 0) usleep(1000);
  }
  void Free(size_t except_one_in) override { Thin(kept_, except_one_in); }

  ucp_worker_h worker_ = nullptr;
  std::vector<ucp_ep_h> endpoints_;
  std::vector<void*> requests_;
  std::vector<std::unique_ptr<void, Release>> kept_;
};

}  // namespace
}  // namespace neap::bench

int main() { return neap::bench::RunPeer<neap::bench::UcxPeer>(); }
