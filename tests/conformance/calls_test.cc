// Calls, through the public API. The simulation has their faults and their load.
#include <atomic>
#include <latch>
#include <map>
#include <thread>

#include "neap_calls.hpp"
#include "tests/conformance/fixture.h"

namespace neap::testing {
namespace {

std::string HeaderOf(const Event& event) { return std::string(event.details()); }

class Calls : public ::testing::Test {
 protected:
  // It echoes, until a test says otherwise.
  TestNode& AddEchoServer(const std::vector<std::string>& settings = {}) {
    TestNode& server = cluster_.AddServer(settings);
    port_ = server.node.Bind(kService, {.max_message_size = 1024 * kKiB, .serves = true}).value();
    server.on_request = [](const Event& request) {
      EXPECT_TRUE(Answer(request, request.payload(), {.header = request.header()}).ok());
    };
    return server;
  }
  void KeepRequests() {
    server_.on_request = [this](const Event& event) {
      kept_.push_back(server_.node.Keep(event).value());
    };
  }
  bool AwaitKept(size_t count) {
    return cluster_.RunUntil([&] { return kept_.size() >= count; });
  }
  Seen AwaitReply() {
    EXPECT_TRUE(cluster_.RunUntil([&] { return caller_.replies.size() > taken_; }));
    return caller_.replies.at(taken_++);
  }
  Seen Call(const Service& service, const std::string& payload, const CallOptions& options = {}) {
    EXPECT_TRUE(service.Start(AsBytes(payload), options).ok());
    return AwaitReply();
  }

  Cluster cluster_;
  Port port_;
  TestNode& server_ = AddEchoServer();
  TestNode& caller_ = cluster_.Add();
  Client client_ = Client::Open(caller_.node, {.max_message_size = 1024 * kKiB}).value();
  Service service_ = client_.Find(server_.address, kService).value();
  std::vector<Message> kept_;
  size_t taken_ = 0;
};

TEST_F(Calls, EverySizeIsAnsweredWithItsHeaderAndTag) {
  for (const size_t size : {0, 1, 64, 808, 1000, 1025, 4096, 70000, 1024 * 1024}) {
    for (const bool borrow : {false, true}) {
      const std::string payload = Pattern(size, size);
      const std::string header = Pattern(size % 193, ~size);
      const Seen reply =
          Call(service_, payload,
               {.header = AsBytes(header), .tag = size, .max_reply_size = size, .borrow = borrow});
      EXPECT_EQ(reply.cause, NEAP_OK) << reply.header;
      EXPECT_EQ(reply.tag, size);
      EXPECT_EQ(reply.header, header);
      EXPECT_TRUE(reply.payload == payload) << size;
    }
  }
  EXPECT_TRUE(caller_.ups.empty() && caller_.outcomes.empty() && server_.outcomes.empty());
  EXPECT_EQ(Metric(caller_, R"(neap_calls_total{result="ok"})"), 18);
  EXPECT_EQ(Metric(caller_, "neap_call_latency_seconds_count"), 18);
  EXPECT_EQ(Metric(caller_, "neap_calls_open"), 0);
  EXPECT_EQ(Metric(server_, R"(neap_requests_total{result="answered"})"), 18);
}

TEST_F(Calls, AnErrorAndADroppedRequestEndTheCallAtOnce) {
  server_.on_request = [](const Event& request) {
    EXPECT_EQ(Answer(request, AsBytes("too long")).code(), NEAP_TOO_LARGE);
    if (request.size() == 0) return;
    EXPECT_TRUE(AnswerWithError(request, std::string(5000, 'e')).ok());
    EXPECT_EQ(Answer(request).code(), NEAP_NOT_FOUND);
  };
  const Seen error = Call(service_, "x", {.max_reply_size = 1});
  EXPECT_EQ(error.cause, NEAP_SERVER_ERROR);
  EXPECT_EQ(error.payload, std::string(NEAP_MAX_ERROR, 'e'));
  EXPECT_EQ(Call(service_, "", {.max_reply_size = 1}).cause, NEAP_UNANSWERED);

  KeepRequests();
  ASSERT_TRUE(service_.Start(AsBytes("x")).ok());
  ASSERT_TRUE(AwaitKept(1));
  const std::jthread worker([&] { kept_.clear(); });
  const Seen dropped = AwaitReply();
  EXPECT_EQ(dropped.cause, NEAP_UNANSWERED);
  EXPECT_EQ(dropped.outcome, Outcome::kDelivered);
}

TEST_F(Calls, AWorkerAnswersWhileTheNodeSleeps) {
  KeepRequests();
  for (uint64_t tag = 0; tag < 20; ++tag)
    ASSERT_TRUE(service_.Start(AsBytes(Pattern(3000, tag)), {.tag = tag}).ok());
  ASSERT_TRUE(AwaitKept(20));
  std::vector<std::jthread> workers;
  workers.reserve(kept_.size());
  for (Message& each : kept_) {
    workers.emplace_back(
        [request = std::move(each)] { EXPECT_TRUE(Answer(*request, request->payload()).ok()); });
  }
  for (int count = 0; count < 20; ++count) {
    const Seen reply = AwaitReply();
    EXPECT_TRUE(reply.payload == Pattern(3000, reply.tag));
  }
}

TEST_F(Calls, TheServerSeesTheDeadlineAndThatItsCallerHasGone) {
  KeepRequests();
  const auto deadline = std::chrono::steady_clock::now() + 1000s;
  const CallId call = service_.Start(AsBytes("x"), {.deadline = deadline}).value();
  ASSERT_TRUE(AwaitKept(1));
  EXPECT_FALSE(InfoOf(*kept_[0]).abandoned);
  EXPECT_GE(InfoOf(*kept_[0]).deadline, deadline - 1ms);
  EXPECT_LE(InfoOf(*kept_[0]).deadline, std::chrono::steady_clock::now() + 1000s);

  ASSERT_TRUE(service_.Cancel(call).ok());
  EXPECT_EQ(service_.Cancel(call).code(), NEAP_NOT_FOUND);
  const Seen end = AwaitReply();
  EXPECT_EQ(end.outcome, Outcome::kUnknown);
  EXPECT_EQ(end.cause, NEAP_CANCELLED);
  EXPECT_TRUE(cluster_.RunUntil([&] { return InfoOf(*kept_[0]).abandoned; }));
}

TEST_F(Calls, ALateReplyIsDroppedAndCounted) {
  ASSERT_EQ(Call(service_, "").cause, NEAP_OK);
  KeepRequests();
  const CallId call = service_.Start(AsBytes("x")).value();
  ASSERT_TRUE(AwaitKept(1));
  ASSERT_TRUE(Answer(*kept_[0]).ok());
  server_.node.Flush();
  ASSERT_TRUE(service_.Cancel(call).ok());
  EXPECT_EQ(AwaitReply().cause, NEAP_CANCELLED);
  EXPECT_TRUE(
      cluster_.RunUntil([&] { return Metric(caller_, "neap_call_late_replies_total") == 1; }));
  EXPECT_EQ(caller_.replies.size(), 2);
}

TEST_F(Calls, OneThatCannotRunSaysWhy) {
  const Seen unbound = Call(client_.Find(server_.address, kService + 1).value(), "x");
  EXPECT_EQ(unbound.outcome, Outcome::kFailed);
  EXPECT_EQ(unbound.cause, NEAP_NO_SUCH_PORT);

  TestNode& foreign = AddEchoServer({"cluster=other"});
  const Seen refused = Call(client_.Find(foreign.address, kService).value(), "x");
  EXPECT_EQ(refused.cause, NEAP_INCOMPATIBLE);
  EXPECT_NE(refused.header.find("\"other\""), std::string::npos) << refused.header;
  // Among others, it is passed over.
  EXPECT_EQ(
      Call(client_.Find(foreign.address + ", " + server_.address, kService).value(), "x").cause,
      NEAP_OK);

  const std::string gone = foreign.address;
  cluster_.Destroy(foreign);
  const Seen absent = Call(client_.Find(gone, kService).value(), "x", {.timeout = 100ms});
  EXPECT_EQ(absent.outcome, Outcome::kFailed);
  EXPECT_EQ(absent.cause, NEAP_DEADLINE);
  EXPECT_NE(absent.header.find(gone + ": no link"), std::string::npos) << absent.header;
}

TEST_F(Calls, APinnedCallOrOneThatFailsFastSaysWhyItsServerIsGone) {
  TestNode& hasty = cluster_.Add({"timeouts.connect=100ms"});
  Client client = Client::Open(hasty.node).value();
  const Service service = client.Find(server_.address, kService).value();
  const Peer peer = Call(service_, "x").peer;
  server_.node.StartClose(60s);
  ASSERT_TRUE(cluster_.RunUntil([&] { return server_.closed && caller_.node.stats().peers == 0; }));
  const Seen pinned = Call(service_, "x", {.peer = peer});
  EXPECT_EQ(pinned.outcome, Outcome::kFailed);
  EXPECT_TRUE(pinned.header.starts_with(server_.address + ": ")) << pinned.header;

  ASSERT_TRUE(service.Start(Bytes(), {.timeout = kForever, .fail_fast = true}).ok());
  ASSERT_TRUE(cluster_.RunUntil([&] { return !hasty.replies.empty(); }));
  EXPECT_EQ(hasty.replies[0].outcome, Outcome::kFailed);
  EXPECT_EQ(hasty.replies[0].cause, NEAP_TIMED_OUT);
}

TEST_F(Calls, AServerWithoutThePortIsPassedOverUnlessAllAre) {
  const std::string bare = cluster_.AddServer().address;
  const std::string names = bare + "," + server_.address;
  EXPECT_EQ(Call(client_.Find(names, kService).value(), "x").cause, NEAP_OK);
  EXPECT_EQ(Call(client_.Find(names, kService + 1).value(), "x").cause, NEAP_NO_SUCH_PORT);
}

TEST_F(Calls, ACallerOverItsShareGoesOnWhenAnotherMakesRoom) {
  // The replies have 4 MiB, and a caller takes no more than it leaves.
  TestNode& small = AddEchoServer({"memory.budget=16MiB", "limits.message_size=1MiB"});
  small.on_request = [&](const Event& event) { kept_.push_back(small.node.Keep(event).value()); };
  const Service first = client_.Find(small.address, kService).value();
  const Service second = client_.Find(small.address, kService).value();
  const CallOptions large{.max_reply_size = 1000 * kKiB};
  for (int count = 0; count < 2; ++count) ASSERT_TRUE(first.Start(Bytes(), large).ok());
  ASSERT_TRUE(AwaitKept(2));
  for (int count = 0; count < 2; ++count) ASSERT_TRUE(second.Start(Bytes(), large).ok());
  ASSERT_TRUE(cluster_.RunUntil([&] { return Metric(small, "neap_requests_open") == 4; }));
  EXPECT_EQ(kept_.size(), 3);
  ASSERT_TRUE(Answer(*kept_[0]).ok());
  EXPECT_TRUE(AwaitKept(4));
}

TEST_F(Calls, AClosingNodeAnswersThePeersThatItHadPaused) {
  ASSERT_EQ(Call(service_, "").cause, NEAP_OK);
  ASSERT_TRUE(port_.PausePeer(server_.ups[0].peer).ok());
  ASSERT_TRUE(service_.Start(Bytes()).ok());
  ASSERT_TRUE(cluster_.RunUntil([&] { return server_.node.stats().messages_received == 2; }));
  server_.node.StartClose(1000s);
  EXPECT_EQ(AwaitReply().cause, NEAP_OK);
  EXPECT_TRUE(cluster_.RunUntil([&] { return server_.closed; }));
}

TEST_F(Calls, BadArgumentsAreRefused) {
  for (const char* names :
       {"", "host", "host:0", "a b:1", "192.0.2.999:1", "host:1,", "host:65536", "::1:1"})
    EXPECT_EQ(client_.Find(names, kService).error().status().code(), NEAP_INVALID_ARGUMENT)
        << names;
  const auto refusal = [&](const CallOptions& options) {
    return service_.Start(Bytes(), options).error().status().code();
  };
  std::string bytes(193, 'h');
  EXPECT_EQ(refusal({.header = AsBytes(bytes)}), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(refusal({.max_reply_size = 1024 * kKiB + 1}), NEAP_TOO_LARGE);
  EXPECT_EQ(refusal({.bulk = std::as_writable_bytes(std::span(bytes))}), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(refusal({.peer = Peer{12345}}), NEAP_NO_SUCH_PEER);
  EXPECT_EQ(service_.Call(Bytes()).cause().code(), NEAP_WRONG_MODE);
  EXPECT_EQ(neap_reply(nullptr, nullptr, 0, nullptr), NEAP_INVALID_ARGUMENT);
  EXPECT_EQ(caller_.node.Bind(0, {.serves = true, .calls = true}).error().status().code(),
            NEAP_INVALID_ARGUMENT);
}

TEST_F(Calls, BulkIsOpenToTheServerUntilTheCallEnds) {
  KeepRequests();
  std::string bulk = Pattern(300000, 1);
  ASSERT_TRUE(service_
                  .Start(Bytes(), {.bulk = std::as_writable_bytes(std::span(bulk)),
                                   .bulk_access = {.read = true}})
                  .ok());
  ASSERT_TRUE(AwaitKept(1));
  const RequestInfo info = InfoOf(*kept_[0]);
  std::string read(info.bulk_size, '\0');
  const auto fetch = [&] {
    const size_t before = server_.outcomes.size();
    EXPECT_TRUE(
        port_.Read(kept_[0]->peer(), info.bulk, 0, std::as_writable_bytes(std::span(read))).ok());
    EXPECT_TRUE(cluster_.RunUntil([&] { return server_.outcomes.size() > before; }));
    return server_.outcomes.back().cause;
  };
  EXPECT_EQ(fetch(), NEAP_OK);
  EXPECT_TRUE(read == bulk);
  ASSERT_TRUE(Answer(*kept_[0]).ok());
  EXPECT_EQ(AwaitReply().cause, NEAP_OK);
  EXPECT_EQ(fetch(), NEAP_BAD_COOKIE);
}

TEST_F(Calls, AReplyCanBeBorrowedOrHandedOver) {
  const std::string bytes = Pattern(60000, 2);
  server_.on_request = [&](const Event& request) {
    if (HeaderOf(request) == "borrow") {
      EXPECT_TRUE(Answer(request, AsBytes(bytes), {.borrow = true, .tag = 7}).ok());
      return;
    }
    Buffer buffer = server_.node.AllocateFor(request.peer(), bytes.size()).value();
    std::memcpy(buffer.bytes().data(), bytes.data(), bytes.size());
    EXPECT_TRUE(HandOver(request, buffer, bytes.size()).ok());
    EXPECT_FALSE(buffer);
  };
  EXPECT_TRUE(Call(service_, "", {.header = AsBytes("borrow")}).payload == bytes);
  EXPECT_TRUE(Call(service_, "").payload == bytes);
  ASSERT_TRUE(cluster_.RunUntil([&] { return !server_.outcomes.empty(); }));
  EXPECT_EQ(server_.outcomes[0].tag, 7);
}

Task CallTwice(const Service& service, std::string payload, size_t& answered) {
  const CallOptions options{.max_reply_size = payload.size()};
  for (int count = 0; count < 2; ++count) {
    const Reply reply = co_await service.Async(AsBytes(payload), options);
    EXPECT_TRUE(reply.ok() && reply->ToString() == payload) << reply.error();
    ++answered;
  }
}

TEST_F(Calls, CoroutinesWaitTheirTurnWhenTheBudgetIsFull) {
  TestNode& small = cluster_.Add({"memory.budget=12MiB", "limits.message_size=256KiB"});
  Client client = Client::Open(small.node).value();
  const Service service = client.Find(server_.address, kService).value();
  small.on_reply = [&](const Event& event) { return client.Resume(event); };
  size_t answered = 0;
  for (size_t index = 0; index < 40; ++index) CallTwice(service, Pattern(200000, index), answered);
  EXPECT_LT(Metric(small, "neap_calls_open"), 20);
  EXPECT_TRUE(cluster_.RunUntil([&] { return answered == 80; }));
}

TEST_F(Calls, ARequestOutlivesItsNode) {
  KeepRequests();
  ASSERT_TRUE(service_.Start(AsBytes("x")).ok());
  ASSERT_TRUE(AwaitKept(1));
  cluster_.Destroy(server_);
  EXPECT_EQ(kept_[0]->ToString(), "x");
  EXPECT_TRUE(InfoOf(*kept_[0]).abandoned);
  EXPECT_EQ(Answer(*kept_[0]).code(), NEAP_CLOSED);
}

TEST_F(Calls, ThreeServersRestartInTurnUnderLoad) {
  std::map<std::string, int> runs;
  const auto start = [&](const std::vector<std::string>& settings) {
    TestNode& server = AddEchoServer(settings);
    server.on_request = [&](const Event& request) {
      ++runs[request.ToString()];
      kept_.push_back(server.node.Keep(request).value());
    };
    return &server;
  };
  std::vector<TestNode*> servers = {start({}), start({}), start({})};
  const Service service =
      client_
          .Find(servers[0]->address + "," + servers[1]->address + "," + servers[2]->address,
                kService)
          .value();
  size_t started = 0;
  const auto run_until = [&](const std::function<bool()>& done, size_t depth = 32) {
    return cluster_.RunUntil([&] {
      for (const Message& request : std::exchange(kept_, {})) EXPECT_TRUE(Answer(*request).ok());
      while (started < caller_.replies.size() + depth)
        service.Start(AsBytes(std::to_string(started++))).value();
      return done();
    });
  };
  for (TestNode*& server : servers) {
    ASSERT_TRUE(run_until([&] { return server->node.stats().messages_received > 200; }));
    server->node.StartClose(60s);
    ASSERT_TRUE(run_until([&] { return server->closed; }));
    const std::string address = server->address;
    cluster_.Destroy(*server);
    server = start({"listen=\"" + address + "\""});
  }
  ASSERT_TRUE(run_until([&] { return caller_.replies.size() == started; }, 0));
  for (const Seen& reply : caller_.replies) ASSERT_EQ(reply.cause, NEAP_OK) << reply.header;
  EXPECT_EQ(runs.size(), started);
  for (const auto& [call, times] : runs) ASSERT_EQ(times, 1) << call;
}

TEST(BlockingCalls, WaitForEachOtherWhenTheyDoNotFitTheBudgetTogether) {
  constexpr int kCallers = 12;
  Node server = Cluster::Open({}).value();
  const Port port = server.Bind(kService, {.serves = true}).value();
  const std::string address = server.Listen().value().front();
  ASSERT_TRUE(server.StartThread().ok());
  Node node = Cluster::Open({"memory.budget=16MiB", "limits.message_size=1MiB"}).value();
  ASSERT_TRUE(node.StartThread().ok());
  Client client = Client::Open(node).value();
  const Service service = client.Find(address, kService).value();

  const std::string payload(1000 * kKiB, 'x');
  std::latch ready(kCallers + 1);
  std::atomic<int> ended = 0;
  std::vector<std::jthread> callers(kCallers);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      ready.arrive_and_wait();
      EXPECT_EQ(service.Call(AsBytes(payload), {.timeout = std::chrono::minutes(5)}).error(), "");
      ++ended;
    });
  }
  ready.arrive_and_wait();
  while (ended < kCallers) {
    const Result<Message> next = port.Receive(std::chrono::milliseconds(10));
    EXPECT_TRUE(!next.ok() || Answer(*next.value()).ok());
  }
}

TEST(BlockingCalls, ManyThreadsCallAndServe) {
  Node server = Cluster::Open({}).value();
  const Port port = server.Bind(kService, {.serves = true}).value();
  const std::string address = server.Listen().value().front();
  ASSERT_TRUE(server.StartThread().ok());
  std::vector<std::jthread> workers(2);
  for (std::jthread& worker : workers) {
    worker = std::jthread([&] {
      for (;;) {
        const Result<Message> next = port.Receive(kForever);
        if (!next.ok()) return;
        const Event& request = *next.value();
        EXPECT_EQ(request.type(), EventType::kRequest);
        if (request.size() == 2) continue;
        EXPECT_TRUE((request.size() == 0 ? AnswerWithError(request, "empty")
                                         : Answer(request, request.payload()))
                        .ok());
      }
    });
  }

  Node node = Cluster::Open({}).value();
  ASSERT_TRUE(node.StartThread().ok());
  Client client = Client::Open(node).value();
  const Service service = client.Find(address, kService).value();
  std::vector<std::jthread> callers;
  callers.reserve(3);
  for (uint64_t seed = 0; seed < 3; ++seed) {
    callers.emplace_back([&, seed] {
      for (size_t size = 1; size < 20000; size += 997) {
        const std::string payload = Pattern(size, seed);
        EXPECT_TRUE(service.Call(AsBytes(payload))->ToString() == payload);
      }
    });
  }
  callers.clear();
  EXPECT_EQ(service.Call(Bytes()).error(), "empty");
  const Reply dropped = service.Call(AsBytes("xx"));
  EXPECT_EQ(dropped.cause().code(), NEAP_UNANSWERED);
  EXPECT_THROW(dropped->size(), Error);
  server.Close(60s);
  EXPECT_EQ(service.Call(Bytes(), {.timeout = 20ms}).cause().code(), NEAP_DEADLINE);
}

}  // namespace
}  // namespace neap::testing
