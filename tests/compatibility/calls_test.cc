// Calls, against a client and a server of the second release. The client is the dialler.
#include "tests/compatibility/replay.h"

namespace neap::core {
namespace {

using Lines = std::vector<std::string>;

constexpr uint16_t kCallPort = 4100;
constexpr Duration kTimeLeft = 500 * kMillisecond;

// Offsets are spelled out, since the structs of envelope.h are under test.
struct Envelope {
  std::string id() const { return header.substr(header.size() - 24, 8); }
  char kind() const { return header.at(header.size() - 4); }
  char flags() const { return header.at(header.size() - 3); }
  std::string cookie() const { return header.substr(header.size() - 64, 32); }

  std::string header;
};

std::vector<Envelope> EnvelopesIn(const std::vector<Frame>& frames, char kind) {
  std::vector<Envelope> found;
  for (const auto& [header, payload] : frames) {
    for (size_t at = 0; header.type == FrameType::kPacked && at < payload.size();) {
      RecordHeader record;
      std::memcpy(&record, &payload[at], sizeof record);
      const Envelope envelope{payload.substr(at + sizeof record, record.header_size)};
      if (envelope.kind() == kind) found.push_back(envelope);
      at += sizeof record + record.header_size + record.payload_size;
    }
  }
  return found;
}

std::string HeaderOf(const neap_event& event) {
  return {static_cast<const char*>(event.header), event.header_size};
}

std::string PayloadOf(const neap_event& event) {
  std::string text;
  for (const Segment& part : Segments(event.payload, event.segment_count))
    text.append(static_cast<const char*>(part.data), part.size);
  return text;
}

class RecordedCalls : public ReplayTest {
 protected:
  RecordedCalls() : ReplayTest("wire_v1_calls.txt") {
    const auto call = [this](const char* payload, neap_call_options options = {}) {
      return [this, payload, options] { Call(payload, options); };
    };
    scenes_ = {
        {"reply", call("reply", {.header = "head", .header_size = 4, .max_reply_size = 100})},
        {"error", call("error")},
        {"dropped", call("drop")},
        {"no deadline", call("patient", {.deadline_ns = NanosOf(kNever)})},
        {"kept", call("keep")},
        {"cancel", [this] { EXPECT_EQ(calls().client().Cancel(call_), NEAP_OK); }},
        {"bulk", call("bulk", {.flags = NEAP_CALL_BULK_WRITE, .bulk = {bulk_.data(), 8}})},
        // The client's clock has stood still for a second.
        {"expired", call("late"), [this] { RunFor(kSecond); }},
        {"drain", {}, [this] { EXPECT_EQ(calls().Drain(kCallPort, true), NEAP_OK); }},
    };
  }
  ~RecordedCalls() override {
    for (const neap_event* request : kept_) calls::Calls::Release(*request);
  }

  calls::Calls& calls() { return app_->node.calls(); }
  void Start(End end) override {
    ReplayTest::Start(end);
    app_->node.on_event = [this](const neap_event& event) {
      if (event.type == NEAP_EVENT_REQUEST) Serve(event);
      if (event.type == NEAP_EVENT_REPLY) OnReply(event);
      if (event.type == NEAP_EVENT_OUTCOME) OnWritten(event);
    };
    uint16_t port = kCallPort;
    const uint32_t role = end == kDialler ? NEAP_PORT_CALLS : NEAP_PORT_SERVES;
    ASSERT_TRUE(calls().Bind(port, {.flags = role, .max_message_size = kMiB}).ok());
    if (end == kListener) return;
    const Target target = Target::Parse(sim::Network::AddressOf(kServer).ToString()).value();
    service_ = calls().Open(kCallPort, target, kCallPort).value();
  }

  void Call(const std::string& payload, neap_call_options options) {
    if (options.deadline_ns == 0) options.deadline_ns = NanosOf(now() + kTimeLeft);
    const Segment segment{payload.data(), payload.size()};
    ASSERT_EQ(calls().client().Start(service_, {&segment, 1}, options, false, call_), NEAP_OK);
  }
  void OnReply(const neap_event& event) {
    const bool answered = event.cause == NEAP_OK || event.cause == NEAP_SERVER_ERROR;
    replies_.emplace_back(event.cause, answered ? HeaderOf(event) + "/" + PayloadOf(event) : "");
  }

  void Serve(const neap_event& event) {
    calls::Request& request = calls::Request::Of(event);
    const std::string text = PayloadOf(event);
    requests_.push_back(HeaderOf(event) + "/" + text);
    terms_[text] = {request.deadline - now(), request.max_reply_size};
    if (text == "keep" || text == "bulk") {
      ASSERT_EQ(calls().Keep(&event, kept_.emplace_back()), NEAP_OK);
    } else if (text != "drop") {
      const std::string payload = "to " + text;
      const Segment segment{payload.data(), payload.size()};
      const calls::Kind kind = text == "error" ? calls::Kind::kError : calls::Kind::kReply;
      calls().server().Reply(request,
                             {.kind = kind, .header = {"re", 2}, .payload = {&segment, 1}});
    }
    if (text != "bulk") return;
    const Segment written{"written!", std::min<size_t>(request.bulk.size, 9)};
    app_->engine.Transfer(kCallPort, event.peer, true, {request.bulk.cookie}, {&written, 1}, {});
  }
  void OnWritten(const neap_event& outcome) {
    EXPECT_EQ(outcome.cause, NEAP_OK);
    EXPECT_EQ(TicketOf(1).Post({.kind = calls::Kind::kReply}), NEAP_OK);
  }
  calls::Ticket& TicketOf(size_t index) {
    return static_cast<calls::Ticket&>(calls::Request::Of(*kept_.at(index)));
  }

  std::vector<Envelope> RecordedRequests() const {
    std::vector<Frame> frames;
    for (const testing::Recorded& recorded : recording_) {
      if (recorded.from_dialler) frames.push_back(Frame::Parse(recorded.bytes));
    }
    return EnvelopesIn(frames, 1);
  }
  // Ids and cookies are the client's affair, and a server only quotes them.
  void Adapt(Frame& frame) override {
    const std::vector<Envelope> then = RecordedRequests();
    const std::vector<Envelope> today = EnvelopesIn(said_, 1);
    const auto replace = [&](const std::string& from, const std::string& to) {
      const size_t at = frame.payload.find(from);
      if (at != std::string::npos) frame.payload.replace(at, from.size(), to);
      return at != std::string::npos;
    };
    for (size_t index = 0; index < std::min(then.size(), today.size()); ++index) {
      if (frame.header.type == FrameType::kPacked && replace(then[index].id(), today[index].id()))
        return;
      if (frame.header.type == FrameType::kAsk && (then[index].flags() & 1) != 0)
        replace(then[index].cookie(), today[index].cookie());
    }
  }

  struct Terms {
    Duration time_left;
    uint32_t max_reply_size;
  };

  neap_service service_ = 0;
  neap_call_id call_ = 0;
  std::string bulk_ = "........";
  std::vector<std::pair<neap_status, std::string>> replies_;
  Lines requests_;
  std::map<std::string, Terms> terms_;
  std::vector<const neap_event*> kept_;
};

TEST_F(RecordedCalls, AClientIsServed) {
  Start(kListener);
  PlayThrough("kept");
  EXPECT_FALSE(TicketOf(0).abandoned());
  PlayThrough("cancel");
  EXPECT_TRUE(TicketOf(0).abandoned());
  PlayToTheEnd();

  // The last was sent twice, and only the attempt that resets the clock is in time.
  EXPECT_EQ(requests_,
            (Lines{"head/reply", "/error", "/drop", "/patient", "/keep", "/bulk", "/late"}));
  EXPECT_EQ(EnvelopesIn(said_, 6).size(), 1);
  EXPECT_EQ(terms_["reply"].max_reply_size, 100);
  EXPECT_LT(std::chrono::abs(terms_["reply"].time_left - kTimeLeft), 20 * kMillisecond);
  EXPECT_GT(terms_["patient"].time_left, 1'000'000 * kSecond);

  const auto ask = std::ranges::find(said_, FrameType::kAsk,
                                     [](const Frame& frame) { return frame.header.type; });
  ASSERT_NE(ask, said_.end());
  EXPECT_EQ(ask->payload.substr(0, 32), RecordedRequests().at(5).cookie());
  EXPECT_EQ(ask->header.size, 8);
}

TEST_F(RecordedCalls, AServersAnswersEndTheirCalls) {
  Start(kDialler);
  PlayToTheEnd();
  EXPECT_EQ(replies_, (decltype(replies_){{NEAP_OK, "re/to reply"},
                                          {NEAP_SERVER_ERROR, "re/to error"},
                                          {NEAP_UNANSWERED, ""},
                                          {NEAP_OK, "re/to patient"},
                                          {NEAP_CANCELLED, ""},
                                          {NEAP_OK, "/"},
                                          {NEAP_OK, "re/to late"}}));
  EXPECT_EQ(bulk_, "written!");
  // Without this flag, that server would have let the second attempt expire too.
  EXPECT_EQ(EnvelopesIn(said_, 1).at(7).flags() & 2, 2);

  // The server drains, so this connection takes no more calls.
  said_.clear();
  Call("too many", {});
  RunFor(10 * kMillisecond);
  EXPECT_TRUE(EnvelopesIn(said_, 1).empty());
}

}  // namespace
}  // namespace neap::core
