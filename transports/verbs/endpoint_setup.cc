// How an endpoint gets its queue pair, and connects it through rdma_cm.
#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "absl/strings/str_format.h"
#include "transports/verbs/device.h"
#include "transports/verbs/endpoint.h"
#include "transports/verbs/endpoint_link.h"
#include "transports/verbs/registry.h"

namespace neap::transports::verbs {
namespace {

constexpr int kResolveMillis = 2000;
// What most adapters allow. Each takes a little of the responder's memory.
constexpr int kMaxReads = 16;
// Reasons for a rejection, in InfiniBand's numbering.
constexpr int kNoSuchService = 8;
constexpr int kRefusedByConsumer = 28;

// The private data of a request and of its reply. A rejection carries a text instead.
struct Greeting {
  uint32_t magic;
  uint32_t version;
};
constexpr Greeting kGreeting{.magic = 0x5641454e /* "NEAV" */, .version = 1};

std::string RejectionText(const CmEvent& event) {
  if (event.status == kNoSuchService) return "nothing listens for RDMA at that address";
  const std::string_view reason(event.data.data(), strnlen(event.data.data(), event.data.size()));
  if (event.status == kRefusedByConsumer && !reason.empty()) {
    return "the peer refused the RDMA connection: " + core::Printable(reason, reason.size());
  }
  return absl::StrFormat("the peer refused the RDMA connection (reason %d)", event.status);
}

}  // namespace

std::string GreetingFault(const CmEvent& event) {
  Greeting theirs{};
  std::memcpy(&theirs, event.data.data(), sizeof theirs);
  if (theirs.magic != kGreeting.magic) return "only one of the two ends is a Neap node";
  if (theirs.version == kGreeting.version) return {};
  return absl::StrFormat("one end has version %d of the verbs transport, the other %d",
                         theirs.version, kGreeting.version);
}

void Reject(rdma_cm_id* id, std::string_view reason) {
  rdma_reject(id, reason.data(), std::min(reason.size(), sizeof CmEvent::data));
}

Endpoint::Endpoint(Device& device)
    : device_(device),
      sends_(device.sends(), window_),
      moves_(device.sends(), sends_),
      grants_(device.environment(), device.domain().for_memory()) {
  const ibv_device_attr& limits = device.domain().limits();
  reads_ = {.served = static_cast<uint8_t>(std::min(limits.max_qp_rd_atom, kMaxReads)),
            .issued = static_cast<uint8_t>(std::min(limits.max_qp_init_rd_atom, kMaxReads))};
}

Endpoint::~Endpoint() { NEAP_ASSERT(link_ == nullptr); }

// Takes the id only if it succeeds.
absl::StatusOr<std::unique_ptr<Endpoint::Link>> Endpoint::Create(Device& device, IdHandle& id,
                                                                 State state) {
  const core::LinkMemory memory = device.environment().memory;
  std::unique_ptr<Link> link = memory.New<Link>();
  std::unique_ptr<Endpoint> endpoint = memory.New<Endpoint>(device);
  if (!link || !endpoint) {
    memory.stats().links_dropped_for_memory.Add();
    return core::Fail(NEAP_NO_MEMORY, "there is no room for another link; raise memory.budget");
  }
  if (absl::Status status = endpoint->CreateQueuePair(); !status.ok()) return status;
  id->context = endpoint.get();
  endpoint->id_ = std::move(id);
  endpoint->state_ = state;
  endpoint->link_ = link.get();
  link->endpoint = endpoint.get();
  link->frame_size = device.frame_size();
  device.Adopt(std::move(endpoint));
  return link;
}

absl::Status Endpoint::CreateQueuePair() {
  const Environment& environment = device_.environment();
  const Domain& domain = device_.domain();
  uint32_t inline_size = SendPool::kMaxInline;
  bool relieved = false;
  while (true) {
    ibv_qp_init_attr attributes{
        .qp_context = this,
        .send_cq = device_.cq(),
        .recv_cq = device_.cq(),
        .srq = device_.receives().srq(),
        .cap = {.max_send_wr = std::min<uint32_t>(environment.options.sends_in_flight,
                                                  domain.limits().max_qp_wr),
                .max_send_sge = device_.sends().max_entries(),
                .max_inline_data = inline_size},
        .qp_type = IBV_QPT_RC};
    qp_.reset(ibv_create_qp(domain.for_queues(), &attributes));
    if (qp_) {
      sends_.Bind(qp_.get(), attributes.cap);
      return absl::OkStatus();
    }
    const int error = errno;
    if (error == ENOMEM && !std::exchange(relieved, true)) {
      // An adapter's rings count as locked memory too.
      environment.registry.Evict();
      environment.memory.ReleaseCached();
    } else if (inline_size != 0) {
      // No attribute gives the limit for inline data.
      inline_size = inline_size > 2 * core::kFrameHeaderSize ? inline_size / 2 : 0;
    } else {
      return PinFailure("create a queue pair on " + domain.name(), error);
    }
  }
}

absl::StatusOr<std::unique_ptr<core::Link>> Endpoint::Dial(Device& device, IdHandle id,
                                                           const core::Address& address) {
  if (auto traffic_class = static_cast<uint8_t>(device.environment().options.traffic_class)) {
    rdma_set_option(id.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &traffic_class, 1);
  }
  if (rdma_resolve_addr(id.get(), nullptr, const_cast<sockaddr*>(address.raw()), kResolveMillis)) {
    return Failure("look for " + address.ToString() + " on " + device.domain().name(), errno);
  }
  auto link = Create(device, id, State::kDialling);
  if (!link.ok()) return link.status();
  return std::unique_ptr<core::Link>(*std::move(link));
}

absl::Status Endpoint::Accept(Device& device, IdHandle id, ReadDepths reads,
                              core::Acceptor& acceptor) {
  const core::Address from = core::Address::From(rdma_get_peer_addr(id.get()));
  auto link = Create(device, id, State::kRequested);
  if (!link.ok()) {
    Reject(id.get(), std::string(link.status().message()));
    return link.status();
  }
  Endpoint& endpoint = *(*link)->endpoint;
  endpoint.AgreeOn(reads);
  if (acceptor.Accept(*std::move(link), from) && endpoint.state_ == State::kRequested &&
      endpoint.MakeReady()) {
    endpoint.state_ = State::kAccepted;
    rdma_conn_param parameters = endpoint.Parameters();
    endpoint.Check(rdma_accept(endpoint.id_.get(), &parameters), "accept the RDMA connection");
  }
  return absl::OkStatus();
}

rdma_conn_param Endpoint::Parameters() const {
  return {.private_data = &kGreeting,
          .private_data_len = sizeof kGreeting,
          .responder_resources = reads_.served,
          .initiator_depth = reads_.issued,
          .retry_count = kRetries,
          .rnr_retry_count = kRetries,
          .srq = 1,
          .qp_num = qp_->qp_num};
}

// For calls of librdmacm, which set errno.
bool Endpoint::Check(int result, const char* what) {
  if (result != 0) Break(std::string(Failure(what, errno).message()));
  return result == 0;
}

void Endpoint::AgreeOn(ReadDepths theirs) {
  reads_ = {std::min(reads_.served, theirs.served), std::min(reads_.issued, theirs.issued)};
  moves_.set_max_reads(reads_.issued);
}

// Takes the queue pair through its states, on the path that rdma_cm has agreed.
bool Endpoint::MakeReady() {
  uint16_t pkey_index = 0;
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    ibv_qp_attr attributes{.qp_state = state};
    int fields = 0;
    if (!Check(rdma_init_qp_attr(id_.get(), &attributes, &fields), "find the RDMA path")) {
      return false;
    }
    attributes.qp_access_flags = 0;  // Until Expose().
    attributes.max_rd_atomic = reads_.issued;
    attributes.max_dest_rd_atomic = reads_.served;
    attributes.min_rnr_timer = device_.domain().is_soft_roce() ? kSoftRnrTimer : kRnrTimer;
    attributes.retry_cnt = attributes.rnr_retry = kRetries;
    attributes.timeout = AckTimeoutCode(device_.environment().options.ack_timeout);
    errno = ibv_modify_qp(qp_.get(), &attributes, fields);
    if (!Check(errno, "connect the queue pair")) return false;
    if (state == IBV_QPS_INIT) pkey_index = attributes.pkey_index;
    if (state == IBV_QPS_RTR) device_.receives().recaller().Learn(attributes, pkey_index);
  }
  return true;
}

void Endpoint::OnEvent(const CmEvent& event) {
  if (state_ == State::kDead && event.type != RDMA_CM_EVENT_DEVICE_REMOVAL) return;
  switch (event.type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
      Check(rdma_resolve_route(id_.get(), kResolveMillis), "look for an RDMA route");
      return;
    case RDMA_CM_EVENT_ROUTE_RESOLVED: {
      rdma_conn_param parameters = Parameters();
      Check(rdma_connect(id_.get(), &parameters), "ask for an RDMA connection");
      return;
    }
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
      return OnResponse(event);
    case RDMA_CM_EVENT_ESTABLISHED:
      return Open();
    case RDMA_CM_EVENT_REJECTED:
      return Break(RejectionText(event));
    case RDMA_CM_EVENT_DISCONNECTED:
      return Break("the peer closed the RDMA connection");
    case RDMA_CM_EVENT_ADDR_ERROR:
    case RDMA_CM_EVENT_ROUTE_ERROR:
      return Break("there is no RDMA path to that address: " + core::ErrnoText(-event.status));
    case RDMA_CM_EVENT_UNREACHABLE:
    case RDMA_CM_EVENT_CONNECT_ERROR:
      return Break("the peer does not answer over RDMA");
    case RDMA_CM_EVENT_ADDR_CHANGE:
      return Break("the local address has moved to another RDMA device");
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
      return device_.Fail("was removed");
    default:
      return;
  }
}

void Endpoint::OnResponse(const CmEvent& event) {
  if (std::string fault = GreetingFault(event); !fault.empty()) {
    violated_ = true;
    return Break(std::move(fault));
  }
  AgreeOn(event.reads);
  if (!MakeReady() || !Check(rdma_establish(id_.get()), "confirm the RDMA connection")) return;
  state_ = State::kOpen;
  link_->handler()->OnOpen();
}

void Endpoint::Open() {
  if (state_ != State::kAccepted) return;
  state_ = State::kOpen;
  if (blocked_ || !moves_.empty()) device_.Schedule(*this);
}

}  // namespace neap::transports::verbs
