// UCX's active messages under driver.h. Its environment variables choose and tune the transport.
//
// The server sends straight from the working set, and UCX chooses the protocol. The client reads an
// eager reply where UCX has put it, and fetches one that comes by rendezvous into a buffer of its
// own. A reply's header is its slot.
#include <ucp/api/ucp.h>

#include <array>
#include <cstring>
#include <exception>
#include <numeric>
#include <stdexcept>

#include "tools/bench/replies/driver.h"
#include "tools/bench/ucx_address.h"

namespace neap::bench {
namespace {

struct Arrival {
  std::span<const std::byte> header;
  std::span<std::byte> data;  // For a rendezvous, UCX's descriptor and the size to fetch.
  const ucp_am_recv_param_t& info;
};

// A worker that passes its messages to `Owner::OnMessage()`. It lasts as long as the process, since
// an orderly end would need the other side's help.
template <typename Owner>
class Worker {
 public:
  explicit Worker(Owner& owner) : owner_(owner) {
    const ucp_params_t features{.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_AM};
    ucp_context_h context = nullptr;
    CheckUcx(ucp_init(&features, nullptr, &context));
    const ucp_worker_params_t one_thread{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                         .thread_mode = UCS_THREAD_MODE_SINGLE};
    CheckUcx(ucp_worker_create(context, &one_thread, &worker_));
    const ucp_am_handler_param_t handler{
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = OnMessage,
        .arg = this};
    CheckUcx(ucp_worker_set_am_recv_handler(worker_, &handler));
  }

  ucp_worker_h get() const { return worker_; }

  // The header and the data must stay as they are until the other side has them.
  void Send(ucp_ep_h to, std::span<const std::byte> header, std::span<const std::byte> data,
            uint32_t flags) {
    const ucp_request_param_t how{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
    void* request =
        ucp_am_send_nbx(to, 0, header.data(), header.size(), data.data(), data.size(), &how);
    if (UCS_PTR_IS_ERR(request)) CheckUcx(UCS_PTR_STATUS(request));
    if (request != nullptr) ucp_request_free(request);  // The send goes on.
  }

  void Progress() {
    ucp_worker_progress(worker_);
    if (failure_) std::rethrow_exception(failure_);
  }

  // For callbacks: an exception must not pass through UCX, so it waits for the end of Progress().
  void Guard(const auto& work) noexcept {
    try {
      work();
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

 private:
  static ucs_status_t OnMessage(void* context, const void* header, size_t header_size, void* data,
                                size_t size, const ucp_am_recv_param_t* info) {
    auto& self = *static_cast<Worker*>(context);
    self.Guard([&] {
      self.owner_.OnMessage({{static_cast<const std::byte*>(header), header_size},
                             {static_cast<std::byte*>(data), size},
                             *info});
    });
    return UCS_OK;
  }

  Owner& owner_;
  ucp_worker_h worker_ = nullptr;
  std::exception_ptr failure_;
};

class UcxServer final : public ReplyServer {
 public:
  UcxServer(const ReplyOptions& /*options*/, const WorkingSet& set) : set_(set) {
    std::iota(headers_.begin(), headers_.end(), 0);
  }

  std::string Listen() override { return UcxAddressOf(worker_.get()); }
  void Serve() override { worker_.Progress(); }

  void OnMessage(const Arrival& message) {
    const Request request = Request::From(message.data);
    worker_.Send(message.info.reply_ep, std::as_bytes(std::span(&headers_.at(request.slot), 1)),
                 set_.Read(request), 0);
  }

 private:
  const WorkingSet& set_;
  std::array<Slot, kMaxDepth> headers_{};
  Worker<UcxServer> worker_{*this};
};

class UcxClient final : public ReplyClient {
 public:
  UcxClient(const ReplyOptions& options, Reader& reader)
      : reader_(reader),
        fetches_(options.shape.depth, {this, std::vector<std::byte>(options.shape.reply_bytes)}),
        server_(UcxConnect(worker_.get(), options.address)) {
    for (Fetch& fetch : fetches_) idle_.push_back(&fetch);
  }

  void Send(const Request& request) override {
    worker_.Send(server_, {}, request.bytes(), UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER);
  }
  void Receive() override { worker_.Progress(); }

  void OnMessage(const Arrival& reply) {
    Slot slot = 0;
    if (reply.header.size() != sizeof slot) throw std::runtime_error("a reply names no slot");
    std::memcpy(&slot, reply.header.data(), sizeof slot);
    if ((reply.info.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0) {
      StartFetch(slot, reply.data);
    } else {
      reader_.Take(slot, reply.data);
    }
  }

 private:
  struct Fetch {
    UcxClient* client = nullptr;
    std::vector<std::byte> buffer;
    Slot slot = 0;
  };

  void StartFetch(Slot slot, std::span<std::byte> descriptor) {
    if (idle_.empty() || descriptor.size() != idle_.back()->buffer.size()) {
      throw std::runtime_error("a reply came that was not asked for");
    }
    Fetch& fetch = *idle_.back();
    idle_.pop_back();
    fetch.slot = slot;
    const ucp_request_param_t how{
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
        .cb = {.recv_am = OnFetched},
        .user_data = &fetch};
    void* request = ucp_am_recv_data_nbx(worker_.get(), descriptor.data(), fetch.buffer.data(),
                                         fetch.buffer.size(), &how);
    if (!UCS_PTR_IS_PTR(request)) Finish(fetch, UCS_PTR_STATUS(request));
  }

  static void OnFetched(void* request, ucs_status_t status, size_t /*size*/, void* context) {
    auto& fetch = *static_cast<Fetch*>(context);
    fetch.client->worker_.Guard([&] { fetch.client->Finish(fetch, status); });
    ucp_request_free(request);
  }

  void Finish(Fetch& fetch, ucs_status_t status) {
    CheckUcx(status);
    reader_.Take(fetch.slot, fetch.buffer);
    idle_.push_back(&fetch);
  }

  Reader& reader_;
  std::vector<Fetch> fetches_;
  std::vector<Fetch*> idle_;  // A stack, so that the buffer that is used next is the warmest.
  Worker<UcxClient> worker_{*this};
  ucp_ep_h server_;
};

}  // namespace
}  // namespace neap::bench

int main(int argc, char** argv) {
  return neap::bench::RunReplies<neap::bench::UcxServer, neap::bench::UcxClient>(argc, argv);
}
