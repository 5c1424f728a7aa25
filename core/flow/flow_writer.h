// Turns one flow's queued messages into frames. It works on a copy of the flow's cursor, because
// the link may not take them. Only the Sender uses it, and is compiled with it, so the hot members
// are inlined there. Owner thread only.
#ifndef NEAP_CORE_FLOW_FLOW_WRITER_H_
#define NEAP_CORE_FLOW_FLOW_WRITER_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/flow/frame_builder.h"
#include "core/flow/send_flow.h"

namespace neap::core {

class FlowWriter {
 public:
  FlowWriter() = default;
  FlowWriter(SendFlow& flow, size_t window, bool credit)
      : flow_(&flow), cursor_(flow.cursor), window_(window), credit_(credit) {
    if (credit) {
      spendable_ = CreditLeft(flow.limit, cursor_.spent);
      if (!flow.leased && flow.queue.WeightFrom(cursor_.at) > spendable_) [[unlikely]]
        OpenGently();
    } else if (flow.limit != 0) {
      window_ = std::min<size_t>(flow.limit, window);
    }
  }

  SendFlow& flow() const { return *flow_; }
  const Cursor& cursor() const { return cursor_; }
  bool at_end() const { return cursor_.at.sequence == flow_->queue.end_sequence(); }

  // Moves past messages that were given up, and returns whether there is a frame to write.
  [[gnu::always_inline]] inline bool Prepare();
  // Fills the builder's open frame, and makes its header. Returns the body if it is a fragment.
  [[gnu::always_inline]] inline Body* Write(FrameBuilder& builder, FrameHeader& header);

 private:
  void OpenGently();
  [[gnu::always_inline]] inline bool MayStart(const Position& at, size_t weight) const;
  [[gnu::always_inline]] inline size_t NextNeed();
  [[gnu::always_inline]] inline uint32_t Backlog();
  FrameHeader WriteWant();
  void Pass();
  FrameHeader WriteSkip();
  [[gnu::always_inline]] inline bool MayLend(Entry& entry) const;
  FrameHeader WriteHandOver(FrameBuilder& builder);
  FrameHeader WriteBegin(FrameBuilder& builder);
  FrameHeader WriteFragment(FrameBuilder& builder);
  [[gnu::always_inline]] inline FrameHeader WritePacked(FrameBuilder& builder);

  SendFlow* flow_ = nullptr;
  Cursor cursor_;
  size_t window_ = 0;
  size_t spendable_ = 0;
  bool credit_ = false;
  bool stopped_ = false;  // It may not start its next message.
  bool retired_ = false;  // The frame that retires the flow is the next, or has been written.
};

}  // namespace neap::core

#endif  // NEAP_CORE_FLOW_FLOW_WRITER_H_
