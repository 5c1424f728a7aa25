#include "tests/heap/scenario.h"

#include <gtest/gtest.h>

#include <cstring>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>

namespace neap::testing {
namespace {

constexpr uint16_t kUnboundPort = 4001;
constexpr size_t kRangeSize = 40'000;
constexpr int64_t kCloseTimeout = 100'000'000;

std::string PayloadOf(const neap_event& message) {
  std::string bytes;
  for (const neap_segment& segment : std::span(message.payload, message.segment_count))
    bytes.append(static_cast<const char*>(segment.data), segment.size);
  return bytes;
}

// What one node has been told.
struct Diary {
  bool is_down(neap_peer peer) const { return downs.contains(peer); }

  void Note(const neap_event& event) {
    EXPECT_FALSE(closed) << "an event after CLOSED";
    EXPECT_FALSE(is_down(event.peer)) << "an event after PEER_DOWN";
    closed = event.type == NEAP_EVENT_CLOSED;
    if (event.type == NEAP_EVENT_WRITABLE) ++writables;
    if (event.type == NEAP_EVENT_PEER_MOVED) ++moves;
    if (event.type == NEAP_EVENT_PEER_UP) {
      EXPECT_TRUE(ups.insert(latest = event.peer).second);
    } else if (event.type == NEAP_EVENT_MESSAGE) {
      EXPECT_TRUE(ups.contains(event.peer)) << "a message before PEER_UP";
    } else if (event.type == NEAP_EVENT_PEER_DOWN) {
      downs[event.peer] = event.cause;
      const std::string_view details(static_cast<const char*>(event.header));
      EXPECT_TRUE(!details.empty() && details.size() == event.header_size);
      // The other end of a connection that had no memory finds that it has been given up.
      const bool starved = event.cause == NEAP_NO_MEMORY || event.cause == NEAP_TIMED_OUT;
      EXPECT_TRUE(event.cause == NEAP_CLOSED || event.cause == NEAP_PEER_CLOSED ||
                  (starved && HeapHasFailed()))
          << details;
    }
  }

  std::set<neap_peer> ups;
  std::map<neap_peer, neap_status> downs;
  neap_peer latest = 0;
  size_t writables = 0;
  size_t moves = 0;
  bool closed = false;
};

// A send or a transfer of the client's. Its tag is also its message's header.
struct Errand {
  neap_peer peer = 0;
  std::string bytes;
  bool is_message = true;  // For the server's port.
  bool accepted = false;
  neap_status expected = NEAP_OK;  // Unless its connection ends.
  uint16_t outcome = 0;
  neap_status cause = NEAP_OK;
  bool arrived = false;
};

class Scenario {
 public:
  explicit Scenario(Stage& stage)
      : stage_(stage), client_(stage.client()), server_(stage.server()) {
    client_.on_event = [this](const neap_event& event) { OnClientEvent(event); };
    server_.on_event = [this](const neap_event& event) { OnServerEvent(event); };
  }
  ~Scenario() { client_.on_event = server_.on_event = nullptr; }

  void Run() {
    for (Party* party : {&server_, &client_}) {
      ASSERT_EQ(Insist([&] { return party->Bind(); }), NEAP_OK);
      party->Serve();
    }
    if (!Converse()) {
      // Only that connection may have suffered.
      MendHeap();
      EXPECT_TRUE(Converse());
    }
    sim::InNeap([&] { client_.Close(kCloseTimeout); });
    EXPECT_TRUE(stage_.RunUntil([&] { return at_client_.closed; }));
    sim::InNeap([&] { server_.Close(kCloseTimeout); });
    EXPECT_TRUE(stage_.RunUntil([&] { return at_server_.closed; }));
    Audit();
  }

 private:
  bool down() const { return at_client_.is_down(peer_); }
  // False if the connection ends first.
  bool Await(const std::function<bool()>& done) {
    const bool in_time = stage_.RunUntil([&] { return down() || done(); });
    EXPECT_TRUE(in_time);
    return in_time && !down();
  }
  bool AwaitOutcomes() {
    return Await([&] { return open_ == 0; });
  }
  // A call may find its connection ended, and then the client must hear of that.
  bool Succeeds(neap_status status) {
    if (status == NEAP_OK) return true;
    EXPECT_EQ(status, NEAP_NO_SUCH_PEER);
    return Await([] { return false; });
  }

  Errand& NewErrand(size_t size) {
    ++tag_;
    Errand& errand =
        errands_[tag_] = {.peer = peer_, .bytes = std::string(size, static_cast<char>(tag_))};
    for (size_t at = 0; at < size; at += 1000) errand.bytes[at] = static_cast<char>(at / 1000);
    return errand;
  }
  // Tries again after each WRITABLE. `blocked` runs before the wait for that.
  bool Submit(Errand& errand, const std::function<neap_status()>& call,
              const std::function<void()>& blocked = {}) {
    for (;;) {
      const size_t writables = at_client_.writables;
      const neap_status status = Insist(call);
      errand.accepted = status == NEAP_OK;
      if (errand.accepted) ++open_;
      if (status < NEAP_FLOW_FULL || status > NEAP_BUDGET_FULL) return Succeeds(status);
      if (blocked) blocked();
      if (!Await([&] { return at_client_.writables > writables; })) return false;
    }
  }
  bool Send(size_t size, uint32_t flags = 0, uint16_t to = kOnlyPort,
            const std::function<void()>& blocked = {}) {
    Errand& errand = NewErrand(size);
    errand.is_message = to == kOnlyPort;
    if (to == kUnboundPort) errand.expected = NEAP_NO_SUCH_PORT;
    neap_send_options options{sizeof options, flags | NEAP_SEND_REPORT, tag_, 0, &tag_,
                              sizeof tag_};
    if (to == NEAP_PING_PORT) {
      options.header = NEAP_INFO_HEADER;
      options.header_size = std::strlen(NEAP_INFO_HEADER);
    }
    return Submit(
        errand,
        [&] {
          return client_.Send(peer_, to, {errand.bytes.data(), size}, options);
        },
        blocked);
  }

  // These return false if the connection has ended.
  bool Converse() {
    EXPECT_EQ(Insist([&] { return client_.Connect(peer_); }), NEAP_OK);
    return Send(10) && Send(2000) && Send(10, 0, kUnboundPort) && Send(0, 0, NEAP_PING_PORT) &&
           Send(1'100'000) && Send(300'000, NEAP_SEND_BORROW) && AwaitOutcomes() && Flood() &&
           Transfer() && Disturb();
  }

  // Sends until it is blocked, with a queue long enough for a cancel to index it.
  bool Flood() {
    EXPECT_EQ(Insist([&] { return server_.Pause(true); }), NEAP_OK);
    bool paused = true;
    const auto resume = [&] {
      paused = false;
      EXPECT_EQ(Insist([&] { return server_.Pause(false); }), NEAP_OK);
    };
    const auto cancel = [&] {
      if (!paused) return;
      const uint64_t tag = tag_ - 1;
      const neap_status status = Insist([&] { return client_.Cancel(peer_, tag); });
      if (status == NEAP_OK) errands_[tag].expected = NEAP_CANCELLED;
      resume();
    };
    bool alive = true;
    for (size_t count = 0; alive && paused && count < kFlowWindow / 200; ++count)
      alive = Send(200, 0, kOnlyPort, cancel);
    resume();
    return alive && AwaitOutcomes();
  }

  bool Transfer() {
    void* buffer = nullptr;
    EXPECT_EQ(Insist([&] { return server_.AllocateBuffer(kRangeSize, buffer); }), NEAP_OK);
    neap_cookie cookie{};
    const auto move = [&](bool write, Errand& errand) {
      errand.is_message = false;
      const neap_transfer_options options{.size = sizeof options,
                                          .flags = write ? uint32_t{NEAP_TRANSFER_ATTACH} : 0,
                                          .tag = tag_,
                                          .remote_port = kOnlyPort};
      const neap_mutable_segment local{errand.bytes.data(), kRangeSize};
      return Submit(errand,
                    [&] { return client_.Transfer(peer_, write, cookie, local, options); }) &&
             AwaitOutcomes();
    };
    // The server has heard of this connection once it has had a message of it.
    const bool alive = Send(10) && Await([&] { return errands_[tag_].arrived; }) &&
                       Succeeds(Insist([&] {
                         return server_.Expose(at_server_.latest, {buffer, kRangeSize}, cookie);
                       })) &&
                       move(true, NewErrand(kRangeSize)) && move(false, NewErrand(kRangeSize));
    if (alive && errands_[tag_].outcome == NEAP_DELIVERED) {
      EXPECT_TRUE(errands_[tag_].bytes == errands_[tag_ - 1].bytes);
    }
    EXPECT_EQ(Insist([&] { return server_.ReleaseBuffer(buffer); }), NEAP_OK);
    return alive;
  }

  bool Disturb() {
    if (!Send(30'000) || !Succeeds(Insist([&] { return client_.ResetLink(peer_); })) || !Send(10) ||
        !AwaitOutcomes())
      return false;
    for (Party* party : {&server_, &client_}) {
      const uint64_t budget = party->Budget();
      const neap_status status = Insist([&] {
        const neap_status result = party->Reload();
        const sim::Realm realm(sim::Realm::kTest);
        EXPECT_EQ(party->Budget() != budget, result == NEAP_OK) << "a reload is half done";
        return result;
      });
      EXPECT_EQ(status, NEAP_OK);
    }
    const size_t moves = at_client_.moves;
    if (stage_.BreakPath(peer_) && !Await([&] { return at_client_.moves > moves; })) return false;
    return Send(5000) && AwaitOutcomes() && errands_[tag_].outcome == NEAP_DELIVERED;
  }

  void OnClientEvent(const neap_event& event) {
    at_client_.Note(event);
    if (event.type == NEAP_EVENT_MESSAGE) {
      const std::string info = PayloadOf(event);
      EXPECT_TRUE(info.empty() || (info.starts_with("{\"name\"") && info.ends_with("]}"))) << info;
    }
    if (event.type != NEAP_EVENT_OUTCOME) return;
    Errand& errand = errands_[event.tag];
    ASSERT_TRUE(errand.accepted) << "an outcome for a call that failed";
    ASSERT_EQ(errand.outcome, 0) << "a second outcome";
    errand.outcome = event.outcome;
    errand.cause = event.cause;
    --open_;
  }

  void OnServerEvent(const neap_event& event) {
    at_server_.Note(event);
    if (event.type != NEAP_EVENT_MESSAGE || event.header_size == 0) return;
    uint64_t tag = 0;
    ASSERT_EQ(event.header_size, sizeof tag);
    std::memcpy(&tag, event.header, sizeof tag);
    EXPECT_GT(tag, std::exchange(last_arrived_[event.peer], tag)) << "out of order";
    Errand& errand = errands_[tag];
    EXPECT_TRUE(errand.accepted && PayloadOf(event) == errand.bytes) << tag;
    EXPECT_FALSE(std::exchange(errand.arrived, true)) << tag << " has come twice";
    EXPECT_EQ(Insist([&] { return server_.Keep(event); }), NEAP_OK);
  }

  void Audit() {
    EXPECT_EQ(open_, 0U) << "outcomes are missing";
    for (const auto& [tag, errand] : errands_) {
      EXPECT_TRUE(at_client_.is_down(errand.peer));
      if (errand.is_message && errand.outcome != NEAP_UNKNOWN) {
        EXPECT_EQ(errand.arrived, errand.outcome == NEAP_DELIVERED) << tag;
      }
      if (errand.accepted && errand.peer == peer_) {
        EXPECT_EQ(errand.cause, errand.expected) << tag;
      }
    }
    for (const neap_peer peer : at_server_.ups) EXPECT_TRUE(at_server_.is_down(peer));
  }

  Stage& stage_;
  Party& client_;
  Party& server_;
  Diary at_client_;
  Diary at_server_;
  neap_peer peer_ = 0;
  uint64_t tag_ = 0;
  size_t open_ = 0;  // Accepted, and without an outcome.
  std::map<uint64_t, Errand> errands_;
  std::map<neap_peer, uint64_t> last_arrived_;
};

}  // namespace

neap_status Insist(const std::function<neap_status()>& call) {
  neap_status status = NEAP_NO_MEMORY;
  // Each such answer has to use up a refusal.
  for (int64_t tries = 0; status == NEAP_NO_MEMORY && tries <= kLongOutage; ++tries)
    status = sim::InNeap(call);
  return status;
}

void Play(Stage& stage) { Scenario(stage).Run(); }

}  // namespace neap::testing
