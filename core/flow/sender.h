// The sending half of a connection: it keeps each message until it has its one outcome.
// sender_queueing.cc accepts sends or blocks them, sender_flows.cc opens and retires flows,
// sender_frames.cc transmits, and sender_outcomes.cc settles what the peer has answered. Owner
// thread only.
#ifndef NEAP_CORE_FLOW_SENDER_H_
#define NEAP_CORE_FLOW_SENDER_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/flow/batch.h"
#include "core/flow/env.h"
#include "core/flow/flow_table.h"
#include "core/flow/owed_acks.h"
#include "core/flow/peer_state.h"
#include "core/flow/send_flow.h"
#include "core/flow/tag_index.h"
#include "core/flow/waiters.h"

namespace neap::core {

struct SendRequest {
  uint16_t port = 0;
  FlowId flow;
  uint8_t flags = 0;  // Entry::Flags
  bool borrow = false;
  bool essential = false;   // Its body is charged to the links' account, which has the headroom.
  uint32_t extra_cost = 0;  // What the caller is about to take from the budget as well.
  uint64_t tag = 0;
  Time deadline = kNever;
  Segment header{};
  Segments payload;
  size_t payload_size = 0;
  // If set, the payload lies at its start, and an accepted send may take it.
  BlockPtr* block = nullptr;
};
static_assert(sizeof(SendRequest) <= 80, "a larger one is zeroed with a slow string instruction");

// A packed frame of one message, which is written without the FrameBuilder's help.
struct LoneFrame {
  FrameHeader header;
  Segment record;  // In the flow's queue.
  SendFlow* flow;
  ReceiveFlow* acked;  // The flow whose ack it carries, if any.
};

class Sender final : private PageSource {
 public:
  // What all the senders of a node share.
  struct Shared {
    void Configure(const Config& config);

    Env& env;
    Batch& batch;
    size_t flow_window = 0;
    size_t peer_window = 0;
    SendBudget budget{env, batch};
    Time next_latency_sample;
  };

  // Names a gated message: one that holds its place in its flow, and holds the flow up, until a
  // transfer has moved its data. It is good for one call of Open() or Discard().
  struct Gate {
    explicit operator bool() const { return flow != nullptr; }
    SendFlow* flow = nullptr;
    Entry* entry = nullptr;
    uint64_t sequence = 0;
  };

  // Both must outlive it.
  Sender(Shared& shared, PeerState& peer) : shared_(shared), peer_(peer) {}
  ~Sender();

  // The fast path, for a message that has no flags and fits the flow's current page. Returns false,
  // with nothing done, if the message needs Send().
  [[gnu::always_inline]] bool TrySendPlain(uint16_t port, FlowId id, uint64_t tag, Segment header,
                                           Segment payload) {
    SendFlow* flow = flows_.FindRecent(id);
    const size_t span = Entry::SpanFor(header.size + payload.size);
    if (!Likely(flow != nullptr) || !Likely(flow->queue.HasRoom(span)) ||
        !Likely(flow->queue.weight() < shared_.flow_window) || !Likely(!tags_)) {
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
  // These two are for a transfer without a datagram, and look only at `extra_cost`.
  neap_status CheckBudget(const SendRequest& request);
  neap_status BlockInShortage(const SendRequest& request);

  PeerState& peer() const { return peer_; }
  bool empty() const { return weight_ == 0; }
  size_t flow_count() const { return flows_.size(); }
  size_t waiter_count() const { return waiters_ ? waiters_->count_blocked() : 0; }
  template <typename Visit>
  void ForEachFlow(Visit&& visit) {
    flows_.ForEach(visit);
  }
  // What the peer's hello says. The first allowance is 0 if it has no credit.
  void Agree(uint32_t max_flows, uint32_t first_allowance) {
    max_flows_ = max_flows;
    first_allowance_ = first_allowance;
  }

  // For its Waiters.
  SendFlow* FindFlow(FlowId id) { return flows_.Find(id); }
  Standing Judge(SendFlow* flow, const Demand& demand, bool had_credit) const;
  void NoteBlocked(SendFlow& flow, const Demand& demand, bool wants_credit);

  // These three close the link if the peer speaks of what was never sent. The first then
  // returns false, since the frame that carried the ack cannot be believed either.
  [[nodiscard]] bool OnAck(Ack ack);
  void OnStatus(const StatusFrame& status, bool restating);
  void OnRetired(FlowId id);
  // Goes back to the last ack of each flow. The peer's statuses then say where to go on.
  void OnNewLink();
  void OnLinkUp();

  // Adds data, urgent flows first and a frame per flow in turn, and offers `acks` a ride. False if
  // the builder is full before all is added.
  bool Build(FrameBuilder& builder, OwedAcks& acks);
  void OnTransmitted(SendFlow& flow, const Cursor& cursor, FrameType type);
  // The same two steps for a lone message: one that lies in its entry, has credit, goes out for the
  // first time, and is all that there is to transmit. The first returns false if there is none.
  [[gnu::always_inline]] inline bool BuildLone(LoneFrame& frame);
  [[gnu::always_inline]] inline void OnLoneTransmitted(const LoneFrame& frame);
  bool may_overtake() const { return !urgent_.empty() && overtaken_ < kMaxOvertaking; }
  bool has_bulk() const { return !bulk_.empty(); }
  void OnBulkTurn() { overtaken_ = 0; }

  // Frees what is settled, and adds outcomes. False if the batch is full first.
  bool Report();
  void ForgetWaiters();
  // After a reload, when the room that a blocked send waits for may never come: lets each try
  // again.
  void RetryWaiters();

 private:
  // After this much urgent traffic, bulk gets a frame, so that it is never starved.
  static constexpr size_t kMaxOvertaking = 256 * kKiB;

  Env& env() const { return shared_.env; }

  // Queueing.
  neap_status Enqueue(const SendRequest& request, Gate& gate);
  void WatchDeadline(SendFlow& flow, Time deadline);
  bool HasCreditFor(SendFlow& flow, size_t weight) const;
  // If so, Admit() would let a send of that cost in, and change nothing.
  bool IsFarFromLimits(const SendFlow& flow, size_t cost) const {
    return !waiters_ && flow.queue.weight() < shared_.flow_window &&
           weight_ < shared_.peer_window && shared_.budget.HasPlenty(cost);
  }
  neap_status Admit(SendFlow* flow, const Demand& demand, bool internal, bool& credited);
  neap_status AdmitEssential(const SendFlow* flow, size_t cost) const;
  neap_status Block(const SendRequest& request, neap_status cause, const Demand& demand);
  Waiters& MakeWaiters();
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
  bool IsWorthTaking(const SendRequest& request) const;
  [[gnu::always_inline]] inline Body* MakeBody(const SendRequest& request, Body::Storage storage);
  std::byte* TakePage() override;
  void GivePage(std::byte* page) override;

  // Flows.
  bool MakePlaceForFlow();
  SendFlow* KeepFlow(SendFlow& flow);
  SendFlow* NewFlow(FlowId id);
  void RetireAFlow(size_t most_looks);
  void OpenFlows();

  // Acks and outcomes.
  [[gnu::always_inline]] inline bool Acknowledge(SendFlow& flow, uint64_t sequence);
  void Rewind(SendFlow& flow);
  void Activate(SendFlow& flow) {
    TurnsOf(flow).PushBack(flow.active_hook);
    peer_.RequestFlush();
  }
  void RequestReport(SendFlow& flow);
  void GiveUp(SendFlow& flow, Entry& entry, uint64_t sequence, neap_status cause, bool certain);
  void IndexTags();
  [[gnu::always_inline]] inline bool AwaitsLink(SendFlow& flow, Entry& entry, Duration patience);
  [[gnu::always_inline]] inline void FreeBody(Entry& entry);
  [[gnu::always_inline]] inline void AddOutcome(const SendFlow& flow, const Entry& entry);
  [[gnu::always_inline]] inline bool PopSettled(SendFlow& flow);
  bool Settle(SendFlow& flow);
  void OnFreed(SendFlow& flow, size_t cost);

  // Frames.
  bool BuildFrom(List<SendFlow>& flows, size_t max_frames, FrameBuilder& builder, OwedAcks& acks);
  void TimeAck(SendFlow& flow);
  List<SendFlow>& TurnsOf(const SendFlow& flow) {
    return flow.id.lane() == Lane::kUrgent ? urgent_ : bulk_;
  }

  Shared& shared_;
  PeerState& peer_;
  FlowTable<SendFlow> flows_;
  uint32_t max_flows_ = env().config.max_flows;
  uint32_t first_allowance_ = 0;
  size_t weight_ = 0;  // The sum over all its queues.

  // Those that may have something to transmit, in the order of their turns.
  List<SendFlow> urgent_;
  List<SendFlow> bulk_;
  size_t overtaken_ = 0;  // The urgent weight transmitted since bulk last had a turn.
  List<SendFlow> reporting_;

  // Most peers never need these.
  struct Turnover {
    size_t leaving = 0;  // Flows that are being retired, and will not be used again.
    size_t unopened = 0;
    List<SendFlow> to_open;  // Oldest first.
    FlowId hand;             // Where the search for an idle flow goes on.
  };
  std::unique_ptr<Turnover> turnover_;
  std::unique_ptr<Waiters> waiters_;
  std::unique_ptr<TagIndex> tags_;

  // The first page of queue stays attached while the connection is active.
  uint64_t* status_ = nullptr;
  std::unique_ptr<Attachment> attachment_;
  std::byte* attached_page_ = nullptr;  // Null unless a queue uses it.
};

bool Sender::BuildLone(LoneFrame& frame) {
  constexpr int kHarmlessFlags = Entry::kReport | Entry::kAckAwaited | Entry::kInternal;
  SendFlow* flow = bulk_.only();
  if (flow == nullptr || !urgent_.empty() || waiters_ || !peer_.has_credit()) return false;
  Cursor& cursor = flow->cursor;
  const uint64_t sequence = cursor.at.sequence;
  if (sequence + 1 != flow->queue.end_sequence() || sequence != cursor.announced ||
      sequence != flow->transmitted || flow->stage != SendFlow::Stage::kOpen || flow->refused) {
    return false;
  }
  Entry& entry = cursor.at.entry();
  const size_t weight = Weight(entry.size());
  if ((entry.flags & ~kHarmlessFlags) != 0 || weight > CreditLeft(flow->limit, cursor.spent))
    return false;
  frame.flow = flow;
  frame.record = {&entry.record, sizeof entry.record + entry.size()};
  frame.header = PackedFrame{flow->id, sequence, 1}.ToHeader();
  frame.header.length = static_cast<uint32_t>(frame.record.size);
  if ((entry.flags & Entry::kAckAwaited) != 0 ||
      cursor.at.weight + weight - cursor.asked >= AckInterval(shared_.flow_window, 0)) {
    AskForAck(frame.header);
  }
  return true;
}

void Sender::OnLoneTransmitted(const LoneFrame& frame) {
  SendFlow& flow = *frame.flow;
  Cursor& cursor = flow.cursor;
  if (env().now >= shared_.next_latency_sample) [[unlikely]]
    TimeAck(flow);
  cursor.spent += flow.queue.WeightFrom(cursor.at);
  cursor.at = flow.queue.end();
  cursor.wanted = 0;
  if (WantsAck(frame.header)) cursor.asked = cursor.at.weight;
  flow.transmitted = cursor.announced = cursor.at.sequence;
  flow.active_hook.Unlink();
  OnBulkTurn();
}

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_SENDER_H_
