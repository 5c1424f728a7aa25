#include "transports/verbs/endpoint.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/strings/str_format.h"
#include "core/base/try_heap.h"
#include "transports/verbs/device.h"
#include "transports/verbs/endpoint_link.h"
#include "transports/verbs/registry.h"

namespace neap::transports::verbs {
namespace {

constexpr int kResolveMillis = 2000;
// What most adapters allow. Each takes a little of the responder's memory.
constexpr int kMaxReads = 16;

absl::Status NoRoomForLink(core::LinkMemory memory) {
  memory.stats().links_dropped_for_memory.Add();
  return core::Fail(NEAP_NO_MEMORY, "there is no room for another link; raise memory.budget");
}

}  // namespace

Endpoint::Endpoint(Device& device)
    : device_(device),
      sends_(device.sends(), window_),
      moves_(device.sends(), sends_),
      grants_(device.environment(), device.domain().for_memory()) {
  const ibv_device_attr& limits = device.domain().limits();
  reads_ = {.served = static_cast<uint8_t>(std::min(limits.max_qp_rd_atom, kMaxReads)),
            .issued = static_cast<uint8_t>(std::min(limits.max_qp_init_rd_atom, kMaxReads))};
}

Endpoint::~Endpoint() {
  NEAP_ASSERT(link_ == nullptr);
  if (qp_bytes_ != 0) device_.queue_memory().Refund(qp_bytes_);
}

// Takes the id only if it succeeds.
absl::StatusOr<std::unique_ptr<Endpoint::Link>> Endpoint::Create(Device& device, IdHandle& id,
                                                                 State state) {
  const core::LinkMemory memory = device.environment().memory;
  std::unique_ptr<Link> link = memory.New<Link>();
  std::unique_ptr<Endpoint> endpoint = memory.New<Endpoint>(device);
  LinkQueues* queues = device.link_queues();
  if (endpoint && queues != nullptr)
    endpoint->receives_ = memory.New<LinkQueue>(*queues, *endpoint);
  if (!link || !endpoint || (queues != nullptr && !endpoint->receives_))
    return NoRoomForLink(memory);
  if (endpoint->receives_) {
    if (absl::Status status = endpoint->receives_->Open(); !status.ok()) {
      memory.stats().links_dropped_for_memory.Add();
      return status;
    }
  }
  if (absl::Status status = endpoint->CreateQueuePair(); !status.ok()) return status;
  Endpoint& adopted = device.Adopt(std::move(endpoint));  // First, since it needs the heap.
  id->context = &adopted;
  adopted.id_ = std::move(id);
  adopted.state_ = state;
  adopted.link_ = link.get();
  link->endpoint = &adopted;
  link->frame_size = device.frame_size();
  return link;
}

absl::Status Endpoint::CreateQueuePair() {
  const Environment& environment = device_.environment();
  const Domain& domain = device_.domain();
  uint32_t inline_size = device_.sends().max_inline();
  bool relieved = false;
  while (true) {
    ibv_qp_init_attr attributes{.qp_context = this,
                                .send_cq = device_.cq(),
                                .recv_cq = device_.cq(),
                                .cap = {.max_send_wr = device_.queue_memory().SendDepth(
                                            environment.options.sends_in_flight),
                                        .max_send_sge = device_.sends().max_entries(),
                                        .max_inline_data = inline_size},
                                .qp_type = IBV_QPT_RC};
    if (receives_) {
      attributes.cap.max_recv_wr = device_.link_queues()->max_depth();
      attributes.cap.max_recv_sge = device_.receive_entries();
    } else {
      attributes.srq = device_.shared_queue()->srq();
    }
    // A later try asks for no more than the first.
    if (qp_bytes_ == 0) qp_bytes_ = device_.queue_memory().Charge(attributes.cap);
    if (qp_bytes_ == 0) return NoRoomForLink(environment.memory);
    qp_.reset(ibv_create_qp(domain.for_queues(), &attributes));
    if (qp_) {
      sends_.Bind(qp_.get(), attributes.cap);
      return absl::OkStatus();
    }
    const int error = errno;
    if (domain.refused_record()) return domain.QueueFailure("a queue pair", error);
    if (error == ENOMEM && !std::exchange(relieved, true)) {
      // An adapter's rings count as locked memory too.
      environment.registry.Evict();
      environment.memory.ReleaseCached();
    } else if (inline_size != 0 && error != ENOMEM) {
      // No attribute gives the limit for inline data. What works is kept for the next link.
      inline_size = inline_size > 2 * core::kFrameHeaderSize ? inline_size / 2 : 0;
    } else {
      return domain.QueueFailure("a queue pair", error);
    }
  }
}

absl::StatusOr<std::unique_ptr<core::Link>> Endpoint::Dial(Device& device, IdHandle id,
                                                           const core::Address& address,
                                                           uint64_t dialler_id) {
  if (auto traffic_class = static_cast<uint8_t>(device.environment().options.traffic_class)) {
    rdma_set_option(id.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &traffic_class, 1);
  }
  if (rdma_resolve_addr(id.get(), nullptr, const_cast<sockaddr*>(address.raw()), kResolveMillis)) {
    return Failure("look for " + address.ToString() + " on " + device.domain().name(), errno);
  }
  auto link = Create(device, id, State::kDialling);
  if (!link.ok()) return link.status();
  (*link)->endpoint->dialler_id_ = dialler_id;
  return std::unique_ptr<core::Link>(*std::move(link));
}

absl::Status Endpoint::Accept(Device& device, IdHandle id, const CmEvent& request,
                              core::Acceptor& acceptor) {
  const core::Address from = core::Address::From(rdma_get_peer_addr(id.get()));
  auto link = Create(device, id, State::kRequested);
  if (!link.ok()) {
    Reject(id.get(), std::string(link.status().message()));
    return link.status();
  }
  Endpoint& endpoint = *(*link)->endpoint;
  endpoint.AgreeOn(request);
  if (acceptor.Accept(*std::move(link), from) && endpoint.state_ == State::kRequested &&
      endpoint.MakeReady()) {
    endpoint.state_ = State::kAccepted;
    // Connecting the queue pair has narrowed them to what this adapter supports.
    if (endpoint.took_options_) endpoint.OfferOptions();
    rdma_conn_param parameters = endpoint.Parameters(kGreeting);
    endpoint.Check(rdma_accept(endpoint.id_.get(), &parameters), "accept the RDMA connection");
  }
  return absl::OkStatus();
}

rdma_conn_param Endpoint::Parameters(const Greeting& greeting) const {
  return {.private_data = &greeting,
          .private_data_len = sizeof greeting,
          .responder_resources = reads_.served,
          .initiator_depth = reads_.issued,
          .retry_count = kRetries,
          .rnr_retry_count = kRetries,
          .srq = static_cast<uint8_t>(receives_ ? 0 : 1),
          .qp_num = qp_->qp_num};
}

// For calls of librdmacm, which set errno.
bool Endpoint::Check(int result, const char* what) {
  if (result != 0) BreakOn(errno, what);
  return result == 0;
}

// Some adapters agree on options of their own through rdma_cm, which carries them by itself only
// for queue pairs that it has made. The others refuse these calls, and lose nothing.
void Endpoint::OfferOptions() {
  ibv_ece options{};
  if (ibv_query_ece(qp_.get(), &options) == 0) rdma_set_local_ece(id_.get(), &options);
}

void Endpoint::AgreeOn(const CmEvent& theirs) {
  reads_ = {std::min(reads_.served, theirs.reads.served),
            std::min(reads_.issued, theirs.reads.issued)};
  moves_.set_max_reads(reads_.issued);
  peer_returns_receives_ = (theirs.greeting().features & kReturnsReceives) != 0;
  ibv_ece options{};
  took_options_ = rdma_get_remote_ece(id_.get(), &options) == 0 && options.vendor_id != 0 &&
                  ibv_set_ece(qp_.get(), &options) == 0;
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
    if (state == IBV_QPS_INIT) {
      started_ = true;
      pkey_index = attributes.pkey_index;
      if (receives_ && !receives_->Start(qp_.get(), peer_returns_receives_)) {
        Break("the queue pair takes no receives");
        return false;
      }
    } else if (state == IBV_QPS_RTR && !receives_) {
      device_.shared_queue()->recaller().Learn(attributes, pkey_index);
    }
  }
  return true;
}

void Endpoint::OnEvent(const CmEvent& event) {
  if (state_ == State::kDead && event.type != RDMA_CM_EVENT_DEVICE_REMOVAL) return;
  // The event does not come again.
  if (!core::TryHeap([&] { Follow(event); })) Break(core::kOutOfHeap);
}

void Endpoint::Follow(const CmEvent& event) {
  switch (event.type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
      Check(rdma_resolve_route(id_.get(), kResolveMillis), "look for an RDMA route");
      return;
    case RDMA_CM_EVENT_ROUTE_RESOLVED: {
      OfferOptions();
      Greeting greeting = kGreeting;
      greeting.dialler_id = dialler_id_;
      rdma_conn_param parameters = Parameters(greeting);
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
      return Break("there is no RDMA path to that address: ", core::ErrnoText(-event.status));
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
  if (const std::string fault = GreetingFault(event); !fault.empty()) {
    violated_ = true;
    return Break(fault);
  }
  AgreeOn(event);
  if (!MakeReady() || !Check(rdma_establish(id_.get()), "confirm the RDMA connection")) return;
  state_ = State::kOpen;
  link_->handler()->OnOpen();
}

void Endpoint::Open() {
  if (state_ != State::kAccepted) return;
  state_ = State::kOpen;
  if (blocked_ || !moves_.empty()) device_.Schedule(*this);
}

size_t Endpoint::Write(std::span<const core::OutFrame> frames) {
  SendQueue::Result result;
  window_.Expire(device_.environment().Now());
  if (state_ == State::kOpen) result = sends_.Post(frames, Grant());
  if (result.error != 0) BreakOn(result.error, "post a SEND");
  if (result.taken < frames.size()) {
    blocked_ = true;
    if (state_ == State::kOpen && !sends_.waiting() && window_.room() != 0) device_.Starve(*this);
  }
  PostMoves();
  return result.taken;
}

uint8_t Endpoint::Grant() const {
  if (receives_) return receives_->Grant(arrivals_);
  return device_.shares().WindowFor(mark_, device_.shared_queue()->capacity());
}

// Keys work on every queue pair of the domain, so one whose peer was never given any takes none.
std::optional<core::RemoteKey> Endpoint::Expose(uint64_t exposure, core::Segment range,
                                                uint32_t flags) {
  if (!exposed_) {
    ibv_qp_attr attributes{.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE};
    exposed_ = ibv_modify_qp(qp_.get(), &attributes, IBV_QP_ACCESS_FLAGS) == 0;
  }
  return exposed_ ? grants_.Add(exposure, range, flags) : std::nullopt;
}

void Endpoint::Withdraw(uint64_t exposure) {
  if (!grants_.Withdraw(exposure)) Break("a range could not be deregistered");
}

bool Endpoint::Move(uint64_t transfer, bool write, core::Body& local, core::RemoteKey remote) {
  if (!moves_.Add(transfer, write, local, remote)) return false;
  PostMoves();
  return true;
}

// Whichever goes first may take all the room that a completion has made, so waiting frames get
// every other turn.
void Endpoint::PostMoves(bool may_yield) {
  if (state_ != State::kOpen || !moves_.has_unposted()) return;
  if (may_yield) yielded_ = !yielded_;
  if (const int error = may_yield && yielded_ ? 0 : moves_.Post()) {
    BreakOn(error, "post an RDMA READ or WRITE");
  } else if (moves_.has_unposted() && !sends_.waiting()) {
    device_.Starve(*this);
  }
}

bool Endpoint::Answer() {
  while (state_ == State::kOpen && window_.owes()) {
    const SendQueue::Result result = sends_.PostUpdate(Grant());
    if (result.error != 0) BreakOn(result.error, "post a SEND");
    if (result.taken == 0) return false;
  }
  return true;
}

void Endpoint::Recall(uint32_t receives) {
  window_.Recall(receives);
  device_.Owe(*this);
}

void Endpoint::OnUpdate(const WindowUpdate& update, Time now) {
  // Frames that have arrived stay outstanding until an update covers them, hence twice the queue.
  window_.OnUpdate(update, 2 * sends_.depth(), now);
  if (update.recalls != 0) device_.Owe(*this);
  if (blocked_ && window_.room() != 0) device_.Schedule(*this);
}

void Endpoint::OnSent(const Send& send, ibv_wc_status status) {
  if (send.queue != &sends_) return;
  const bool piece = send.piece;
  if (piece) moves_.OnPiece(send, status);
  sends_.Complete(send);
  if (status == IBV_WC_RETRY_EXC_ERR) {
    Break("the peer's RDMA device has stopped answering");
  } else if (status != IBV_WC_SUCCESS) {
    Break(piece ? "an RDMA READ or WRITE failed: " : "a SEND failed: ", ibv_wc_status_str(status));
  } else if (state_ == State::kLingering && !sends_.waiting()) {
    HangUp();
  } else if (blocked_ || !moves_.empty()) {
    device_.Schedule(*this);
  }
}

bool Endpoint::OnReceived(ibv_wc_status status) {
  if (status != IBV_WC_SUCCESS) {
    if (state_ == State::kDead) return false;
    // Devices disagree on the code.
    violated_ = status == IBV_WC_LOC_LEN_ERR || status == IBV_WC_LOC_QP_OP_ERR ||
                status == IBV_WC_REM_INV_REQ_ERR;
    Break(violated_ ? "a SEND did not fit its receive: " : "a receive failed: ",
          ibv_wc_status_str(status));
    return false;
  }
  if (state_ == State::kAccepted) {
    // The frame has overtaken the peer's confirmation, which may have been lost.
    rdma_notify(id_.get(), IBV_EVENT_COMM_EST);
    Open();
  }
  if (link_ == nullptr) return false;
  ++arrivals_;
  return true;
}

bool Endpoint::CanReceive() const { return link_->handler()->CanReceive(); }

bool Endpoint::Insist() { return link_->handler()->Insist(); }

void Endpoint::Deliver(core::Segments buffer, size_t size, bool asks) {
  if (--arrivals_ == 0 && state_ == State::kDead) device_.Schedule(*this);
  if (size == 0) return;
  window_.OnDelivered(asks);
  if (asks) device_.Owe(*this);
  core::LinkHandler& handler = *link_->handler();
  const auto violation = [&](const auto& describe) {
    HangUp();
    Detach();
    core::TryHeap([&] { cause_ = describe(); });
    handler.OnViolation(cause());
  };
  const size_t header_size = link_->sealed ? core::kSealedHeaderSize : core::kFrameHeaderSize;
  if (size < header_size) {
    return violation(
        [&] { return absl::StrFormat("a SEND of %d bytes is too short for a frame", size); });
  }

  std::array<std::byte, core::kSealedHeaderSize> bytes;
  const core::Segment copy{bytes.data(), header_size};
  core::CopySegments({&copy, 1}, 0, buffer, 0, header_size);
  core::FrameHeader header;
  if (!handler.OnHeader(bytes.data(), header) || link_ == nullptr) return;
  // Otherwise what an earlier frame left in these pages would pass for this one's.
  if (header.length != size - header_size) {
    return violation([&] {
      return absl::StrFormat("a frame announces %d bytes, but its SEND carries %d", header.length,
                             size - header_size);
    });
  }

  std::array<core::Segment, kMaxFramePages + 1> payload;
  size_t count = 0;
  core::ForEachPiece(buffer, header_size, header.length, [&](const std::byte* data, size_t piece) {
    payload[count++] = {data, piece};
  });
  handler.OnPayload(header, {payload.data(), count});
}

void Endpoint::Break(std::string_view cause, std::string_view detail) {
  if (state_ == State::kDead) return;
  core::TryHeap([&] { cause_ = std::string(cause).append(detail); });
  // The device hangs up in a moment. If its port is just going down, it will know by then.
  Kill();
  if (link_ != nullptr) device_.Schedule(*this);
}

void Endpoint::BreakOn(int error, const char* what) {
  if (!core::TryHeap([&] { Break(std::string(Failure(what, error).message())); }))
    Break(core::kOutOfHeap);
}

std::string_view Endpoint::cause() const {
  return cause_.empty() ? core::kOutOfHeap : std::string_view(cause_);
}

void Endpoint::Notify() {
  if (link_ == nullptr) return;
  core::LinkHandler& handler = *link_->handler();
  PostMoves(/*may_yield=*/blocked_);
  if (state_ == State::kDead) Quiesce();
  while (const std::optional<MoveQueue::Ended> ended = moves_.TakeEnded()) {
    handler.OnMoved(ended->transfer, ended->result);
    if (link_ == nullptr) return;
    // The handler may have closed another link, and so have taken a refusal of this one's.
    if (state_ == State::kDead) Quiesce();
  }
  if (state_ != State::kDead) {
    if (std::exchange(blocked_, false)) handler.OnWritable();
  } else if (arrivals_ == 0) {
    Detach();
    violated_ ? handler.OnViolation(cause()) : handler.OnClosed(cause());
  }
}

void Endpoint::Close() {
  // A goodbye or a refusal is written just before the link is closed, and should still arrive.
  if (grants_.WithdrawAll() && state_ == State::kOpen && !sends_.reads_bodies() &&
      !sends_.uses_application_bytes() && sends_.SignalEnd() && sends_.waiting()) {
    state_ = State::kLingering;
    device_.Retire(*this);
  } else if (state_ != State::kDead) {
    HangUp();
  }
  Detach();
}

// A queue pair in the error state may still be in the middle of a packet. Only a completion says
// that the device is done with a request's bytes.
void Endpoint::Quiesce() {
  const auto done = [&] { return !sends_.uses_application_bytes(); };
  if (done()) return;
  NEAP_ASSERT(state_ == State::kDead);
  device_.Await([&] { return done() || sends_.stuck() || device_.failed(); });
  if (done()) return;
  // The last resort, because it can lose a receive that the queue pair has taken.
  ibv_qp_attr attributes{.qp_state = IBV_QPS_RESET};
  ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE);
  device_.Await([] { return true; });
  sends_.Abandon();
}

void Endpoint::Detach() {
  static_cast<void>(grants_.WithdrawAll());  // If there are any left, the queue pair is dead.
  Quiesce();
  moves_.Clear();
  sends_.FenceBodies();
  if (std::exchange(arrivals_, 0) != 0) device_.DropArrivals(*this);
  std::exchange(link_, nullptr)->endpoint = nullptr;
  blocked_ = false;
  turn_.Unlink();
  owing_.Unlink();
}

void Endpoint::Kill() {
  if (state_ == State::kDead) return;
  // No step leads from the reset state to this one, and some drivers log each attempt.
  ibv_qp_attr attributes{.qp_state = IBV_QPS_ERR};
  if (started_) ibv_modify_qp(qp_.get(), &attributes, IBV_QP_STATE);
  if (receives_) receives_->Stop();
  if (state_ == State::kRequested) Reject(id_.get(), "it takes no new links at the moment");
  if (state_ < State::kAccepted) id_.reset();
  state_ = State::kDead;
  device_.Retire(*this);
}

// While the port is down the peer would never hear of it. Worse, soft-RoCE in Linux 6.1 takes no
// more connections once it has failed to send such a message.
bool Endpoint::HangUp() {
  Kill();
  if (!id_) return true;
  if (device_.IsDown(id_->port_num)) return false;
  rdma_disconnect(id_.get());
  id_.reset();
  return true;
}

}  // namespace neap::transports::verbs
