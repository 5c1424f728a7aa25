// The sending half of a connection: it keeps each message until it has its one outcome.
// Owner thread only.
#ifndef NEAP_CORE_SENDER_H_
#define NEAP_CORE_SENDER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/context.h"
#include "core/flow_list.h"
#include "core/receiver.h"
#include "core/send_queue.h"

namespace neap::core {

// The sending end of a flow. Its Sender owns it.
struct SendFlow : SlabObject {
  SendFlow(FlowId flow_id, uint64_t first)
      : id(flow_id), queue(first), cursor{.announced = first}, acked(first), transmitted(first) {}

  std::unique_ptr<SendFlow> next;
  const FlowId id;
  bool paused = false;
  bool refused = false;
  uint32_t allowance = 0;  // The receiver's limit on the weight in flight; 0 for none.

  // The one message whose ack is being timed, if any, by the low bits of its number.
  uint32_t timed = 0;
  Time timed_since = kNever;

  SendQueue queue;
  Cursor cursor;
  uint64_t acked;           // The receiver has passed all before this.
  uint64_t transmitted;     // It has heard nothing, on any link, of this one and the later ones.
  size_t unreported = 0;    // Entries with that flag.
  Time deadline = kNever;   // No entry's is earlier.
  Time let_go_by = kNever;  // Set while the first entry is acknowledged, but the link has it.

  Hook<SendFlow> active_hook{this};
  Hook<SendFlow> report_hook{this};
};

struct SendRequest {
  uint16_t port = 0;
  FlowId flow;
  uint8_t flags = 0;  // Entry::Flags
  bool borrow = false;
  bool essential = false;  // Its body takes the memory that messages leave free for links.
  uint64_t tag = 0;
  Time deadline = kNever;
  Segment header{};
  Segments payload;
  size_t payload_size = 0;
  size_t extra_cost = 0;  // What the caller is about to take from the budget as well.
};

class Sender final : private PageSource {
 public:
  // Names a gated message. It is good for one call of Open() or Discard().
  struct Gate {
    explicit operator bool() const { return flow != nullptr; }
    SendFlow* flow = nullptr;
    Entry* entry = nullptr;
    uint64_t sequence = 0;
  };

  Sender(Context& context, Connection& connection) : context_(context), connection_(connection) {}
  ~Sender();

  // For a message that fits its entry and has no flags, if its page has room. False, with nothing
  // done, if it takes Send().
  [[gnu::always_inline]] bool TrySendPlain(uint16_t port, FlowId id, uint64_t tag, Segment header,
                                           Segment payload) {
    SendFlow* flow = flows_.FindLatest(id);
    const size_t span = Entry::SpanFor(header.size + payload.size);
    if (!Likely(flow != nullptr) || !Likely(flow->queue.HasRoom(span)) ||
        !Likely(flow->queue.weight() < context_.flow_window) ||
        !Likely(weight_ < context_.peer_window)) {
      return false;
    }
    const RecordHeader record{port, static_cast<uint16_t>(header.size),
                              static_cast<uint32_t>(payload.size)};
    std::byte* bytes = Append(*flow, span, tag, record).bytes();
    if (header.size != 0) std::memcpy(bytes, header.data, header.size);
    CopyShort(bytes + header.size, payload.data, payload.size);
    return true;
  }
  // The request has been checked.
  neap_status Send(const SendRequest& request) {
    Gate unused;
    return Enqueue(request, unused);
  }
  void AnswerPing(const neap_event& ping, Lane lane);
  bool Cancel(uint16_t port, uint64_t tag);
  // Gives every message without an outcome one. `certain` says that the peer's acks are final.
  void GiveUpAll(neap_status cause, bool certain);
  // Gives up those whose deadline has passed. Returns when to look again.
  Time Expire();

  // For transfers, which wait for memory as messages do.
  neap_status SendGated(SendRequest request, Gate& gate) {
    request.flags |= Entry::kGated;
    return Enqueue(request, gate);
  }
  void Open(Gate gate);
  void Discard(Gate gate);  // Without an outcome.
  // For the extra cost alone.
  neap_status CheckBudget(const SendRequest& request);
  neap_status BlockInShortage(const SendRequest& request);

  bool empty() const { return weight_ == 0; }
  size_t flow_count() const { return flows_.size(); }
  size_t waiter_count() const { return waiters_.size(); }
  template <typename Visit>
  void ForEachFlow(Visit&& visit) {
    flows_.ForEach(visit);
  }
  void set_max_flows(uint32_t max_flows) { max_flows_ = max_flows; }

  // Each of these drops the link if the peer claims the impossible.
  void OnAck(FlowId id, uint32_t low_bits);
  void OnStatus(const FrameHeader& header, bool restating);
  // Goes back to the last ack of each flow, until the peer restates better.
  void OnNewLink();

  // Adds data, urgent flows first and a frame per flow in turn, and offers `acks` a ride. False if
  // the builder is full before all is added.
  bool Build(FrameBuilder& builder, List<ReceiveFlow>::Iterator& acks);
  void OnTransmitted(SendFlow& flow, const Cursor& cursor, FrameType type);
  bool may_overtake() const { return !urgent_.empty() && overtaken_ < kMaxOvertaking; }
  bool has_bulk() const { return !bulk_.empty(); }
  void OnBulkTurn() { overtaken_ = 0; }

  // Frees what is settled, and adds outcomes and writable events. False if the batch is full first.
  bool Report();
  // For the engine, when the budget may have room again.
  bool ReportWritable();
  void ForgetWaiters();
  // The limits have changed, so what they wait for may never come.
  void RetryWaiters();

 private:
  // After this much urgent traffic, bulk gets a frame: so it is never starved.
  static constexpr size_t kMaxOvertaking = 256 * kKiB;

  struct Waiter {
    uint16_t port;
    FlowId flow;
    uint32_t weight;
    uint32_t cost;
  };

  // Queueing: sender.cc.
  neap_status Enqueue(const SendRequest& request, Gate& gate);
  void WatchDeadline(SendFlow& flow, Time deadline);
  neap_status Check(const SendFlow* flow, size_t weight, size_t cost) const;
  neap_status CheckEssential(const SendFlow* flow, size_t cost) const;
  neap_status Block(const SendRequest& request, neap_status cause, size_t weight, size_t cost);
  [[gnu::always_inline]] Entry& Append(SendFlow& flow, size_t span, uint64_t tag,
                                       RecordHeader record) {
    const size_t weight = Weight(size_t{record.header_size} + record.payload_size);
    weight_ += weight;
    Entry& entry = flow.queue.Append(span, weight);
    entry = {.tag = tag, .span = static_cast<uint16_t>(span), .record = record};
    if (!flow.active_hook.linked()) [[unlikely]]
      Activate(flow);
    return entry;
  }
  Body* MakeBody(const SendRequest& request, bool borrow);
  std::byte* TakePage() override;
  void GivePage(std::byte* page) override;

  // Acks and outcomes: sender_outcomes.cc.
  bool Acknowledge(SendFlow& flow, uint64_t sequence);
  void Rewind(SendFlow& flow);
  void Activate(SendFlow& flow);
  void RequestReport(SendFlow& flow);
  void GiveUp(SendFlow& flow, Entry& entry, uint64_t sequence, neap_status cause, bool certain);
  bool AwaitsLink(SendFlow& flow, Entry& entry);
  void FreeBody(Entry& entry);
  void AddOutcome(const SendFlow& flow, const Entry& entry);
  bool Retire(SendFlow& flow);

  // Frames: sender_frames.cc.
  bool BuildFrom(List<SendFlow>& flows, size_t max_frames, FrameBuilder& builder,
                 List<ReceiveFlow>::Iterator& acks);
  List<SendFlow>& TurnsOf(const SendFlow& flow) {
    return flow.id.lane() == Lane::kUrgent ? urgent_ : bulk_;
  }

  Context& context_;
  Connection& connection_;
  FlowList<SendFlow> flows_;
  uint32_t max_flows_ = context_.config.max_flows;
  size_t weight_ = 0;  // Of all queues.

  // Those that may have something to transmit, in the order of their turns.
  List<SendFlow> urgent_;
  List<SendFlow> bulk_;
  size_t overtaken_ = 0;  // The urgent weight transmitted since bulk last had a turn.
  List<SendFlow> reporting_;

  std::vector<Waiter> waiters_;  // Sends that would have blocked.
  Hook<Sender> budget_hook_{this};
  size_t budget_claim_ = 0;  // What the first of them needs from the budget.
  bool has_turn_ = false;    // It has waited for the budget, and need not queue again.

  // The first page of queue stays attached while the connection is active.
  uint64_t* status_ = nullptr;
  std::unique_ptr<Attachment> attachment_;
  std::byte* attached_page_ = nullptr;  // While a queue uses it.
};

}  // namespace neap::core

#endif  // NEAP_CORE_SENDER_H_
