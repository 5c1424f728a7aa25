// The server with its real client, and with one that speaks the protocol by hand.
#include "examples/block/server.h"

#include <fcntl.h>

#include <cerrno>
#include <future>
#include <list>
#include <optional>
#include <vector>

#include "examples/block/remote_volume.h"
#include "examples/block/testing.h"

namespace block {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using Settings = std::vector<std::string>;

constexpr size_t kVolumeSize = 80 << 20;

neap::Profile ProfileOf(Settings settings) {
  settings.insert(settings.begin(), {"listen=127.0.0.1:0", "memory.budget=64MiB"});
  return neap::Profile::Load("", settings).value();
}

neap::Node OpenNode(const Settings& settings = {}) {
  return neap::Node::Open(ProfileOf(settings)).value();
}

std::string Pattern(size_t size, size_t first = 0) {
  std::string text;
  for (size_t i = first; text.size() < size; ++i) text += std::to_string(i) + std::string(333, ' ');
  return text.substr(0, size);
}

// Destroying it is a crash, unless it has been stopped.
class RunningServer {
 public:
  RunningServer(const std::string& path, uint64_t size, const Settings& settings)
      : volume_(path, size), node_(OpenNode(settings)), address_(node_.Listen().value().front()) {}
  ~RunningServer() { Ask(Order::kCrash); }

  const std::string& address() const { return address_; }
  uint64_t messages_received() const { return node_.stats().messages_received; }
  void StartToStop() { Ask(Order::kStop); }
  void AwaitStop() { running_.get(); }

 private:
  enum class Order : uint8_t { kServe, kStop, kCrash };

  void Ask(Order order) {
    order_ = order;
    node_.Wake();
  }
  bool Obey() const {
    if (order_ == Order::kCrash) throw std::runtime_error("a crash");
    return order_ == Order::kStop;
  }

  Volume volume_;
  neap::Node node_;
  Server server_{node_, volume_};
  const std::string address_;
  std::atomic<Order> order_ = Order::kServe;
  std::future<void> running_ =
      std::async(std::launch::async, [this] { server_.Run([this] { return Obey(); }); });
};

struct Client {
  explicit Client(const std::string& address, const Settings& settings = {},
                  neap::Duration timeout = 60s)
      : volume(OpenNode(settings), address, timeout) {}

  void Write(uint64_t offset, const std::string& bytes, uint32_t flags = 0) {
    volume.Write(offset, neap::AsBytes(bytes), flags);
  }
  std::string Read(uint64_t offset, size_t length) {
    std::string bytes(length, '?');
    volume.Read(offset, std::as_writable_bytes(std::span(bytes)));
    return bytes;
  }

  RemoteVolume volume;
  std::optional<RemoteVolume::User> user{std::in_place, volume};
};

struct RawClient {
  explicit RawClient(const std::string& address) : service(calls.Find(address, kPort).value()) {
    EXPECT_TRUE(node.StartThread().ok());
    known = HeaderOf<Reply>(*Call({Kind::kHello})).value();
  }
  neap::Reply Call(Request request, const std::string& payload = {}) const {
    request.run = known.run;
    request.era = known.era;
    return service.Call(neap::AsBytes(payload), {.header = BytesOf(request)});
  }
  Verdict VerdictOn(const Request& request, const std::string& payload = {}) const {
    return HeaderOf<Reply>(*Call(request, payload)).value().verdict;
  }

  neap::Node node = OpenNode();
  neap::Client calls = neap::Client::Open(node, {.max_message_size = kMaxDataPiece}).value();
  neap::Service service;
  Reply known;
};

int ErrorOf(const std::function<void()>& call) {
  try {
    call();
  } catch (const IoError& error) {
    return error.number;
  }
  return 0;
}

std::future<void> InBackground(std::function<void()> work) {
  return std::async(std::launch::async, std::move(work));
}

class ServerTest : public DiskTest {
 protected:
  ServerTest() { Start(); }

  // The server that was there crashes, unless it has stopped.
  void Start(Settings settings = {}, uint64_t size = kVolumeSize) {
    server_.reset();
    settings.push_back("listen=" + address_);
    address_ = server_.emplace(path_, size, settings).address();
  }

  std::string address_ = "127.0.0.1:0";
  std::optional<RunningServer> server_;
};

TEST_F(ServerTest, CarriesRequestsAboveTheLimitsOfEitherEnd) {
  const Settings small = {"limits.message_size=20000", "memory.budget=4MiB"};
  size_t round = 0;
  for (const auto& [for_server, for_client] :
       {std::pair<Settings, Settings>{}, {small, {}}, {{}, small}}) {
    Start(for_server);
    Client client(address_, for_client);
    const std::string bytes = Pattern(17'000'001, ++round);
    client.Write(7, bytes);
    EXPECT_TRUE(OnDisk(7, bytes.size()) == bytes);
    EXPECT_TRUE(client.Read(7, bytes.size()) == bytes);
  }
}

TEST_F(ServerTest, AShortReadIsWholeHoweverMuchOfItIsCached) {
  Client client(address_);
  const std::string bytes = Pattern(16384);
  client.Write(0, bytes, kThenFlush);
  const store::File file = store::File::Open(path_, O_RDONLY);
  for (const off_t cached : {16384, 8192, 0}) {
    ASSERT_EQ(posix_fadvise(file.fd(), cached, 0, POSIX_FADV_DONTNEED), 0);
    EXPECT_TRUE(client.Read(0, bytes.size()) == bytes);
  }
}

TEST_F(ServerTest, ZeroesAndTrimsMoreThanOnePiece) {
  Client client(address_);
  client.Write(0, "abc");
  client.Write(kVolumeSize - 3, "xyz");
  client.volume.Zero(1, kVolumeSize - 2, kMayTrim);
  EXPECT_EQ(client.Read(0, 3) + client.Read(kVolumeSize - 3, 3), std::string("a\0\0\0\0z", 6));
  client.volume.Trim(0, kVolumeSize);
  EXPECT_EQ(client.Read(kVolumeSize - 1, 1), std::string(1, '\0'));
}

TEST_F(ServerTest, ManyClientsWithManyThreadsShareASmallBudget) {
  const Settings small = {"limits.message_size=64KiB", "memory.budget=4MiB"};
  constexpr size_t kShare = 300'000;
  Start(small);
  std::list<Client> clients;
  std::vector<std::future<void>> threads;
  for (size_t i = 0; i < 96; ++i) {
    if (i % 12 == 0) clients.emplace_back(address_, small);
    threads.push_back(InBackground([i, &client = clients.back()] {
      client.Write(i * kShare, Pattern(kShare, i), i % 2 * kThenFlush);
      EXPECT_TRUE(client.Read(i * kShare, kShare) == Pattern(kShare, i));
    }));
  }
  for (auto& thread : threads) thread.get();
}

TEST_F(ServerTest, ARequestOutsideTheVolumeFailsAlone) {
  Client client(address_);
  for (const uint64_t offset : {kVolumeSize - 1, kVolumeSize + 1, UINT64_MAX}) {
    EXPECT_EQ(ErrorOf([&] { client.Write(offset, "ab"); }), EINVAL);
    EXPECT_EQ(ErrorOf([&] { client.volume.Zero(offset, 2); }), EINVAL);
    EXPECT_EQ(ErrorOf([&] { client.volume.Trim(offset, 2); }), EINVAL);
    EXPECT_TRUE(FailsWith("outside the volume", [&] { client.Read(offset, 2); }));
  }
  client.Write(kVolumeSize - 2, "ab", kThenFlush);
  EXPECT_EQ(std::filesystem::file_size(path_), kVolumeSize);
}

TEST_F(ServerTest, AMalformedRequestFailsAlone) {
  const RawClient raw(address_);
  EXPECT_EQ(raw.service.Call(neap::AsBytes("what?")).cause().code(), NEAP_SERVER_ERROR);
  for (const Request& request : std::vector<Request>{{Kind{0}},
                                                     {Kind{8}},
                                                     {Kind::kFlush, 4},
                                                     {Kind::kWrite, 0, 0, 1},
                                                     {Kind::kRead, 0, 0, kMaxDataPiece},
                                                     {Kind::kZero, 0, 1, UINT64_MAX},
                                                     {Kind::kZero, 0, 0, kMaxEmptyPiece + 1}}) {
    EXPECT_EQ(raw.VerdictOn(request), Verdict::kInvalid);
  }
  EXPECT_EQ(raw.VerdictOn({Kind::kWrite, 0, kVolumeSize - 1, 1}, "ab"), Verdict::kInvalid);
  EXPECT_EQ(faults.write.calls + faults.fallocate.calls, 0);
  for (const Kind kind : {Kind::kRead, Kind::kWrite, Kind::kTrim, Kind::kZero}) {
    EXPECT_EQ(raw.VerdictOn({kind, 0, kVolumeSize, 0}), Verdict::kDone);
  }
}

TEST_F(ServerTest, ADiskErrorFailsOneRequest) {
  Client client(address_);
  for (const auto& [cause, seen] : {std::pair(ENOSPC, ENOSPC), {EDQUOT, ENOSPC}, {EROFS, EIO}}) {
    faults.write.error = cause;
    EXPECT_EQ(ErrorOf([&] { client.Write(0, "a"); }), seen);
  }
  faults.write.error = 0;
  client.Write(0, "b");
  client.volume.Flush();
  EXPECT_EQ(client.Read(0, 1), "b");
}

TEST_F(ServerTest, FuaSyncsOnceAfterItsLastPiece) {
  Client client(address_);
  const std::string bytes = Pattern(3 * kMaxDataPiece);
  faults.sync.hold_next = true;
  auto writing = InBackground([&] { client.Write(0, bytes, kThenFlush); });
  faults.sync.AwaitHeld();
  EXPECT_TRUE(client.Read(0, bytes.size()) == bytes);
  EXPECT_EQ(writing.wait_for(0s), std::future_status::timeout);
  faults.sync.holding = false;
  writing.get();
  client.volume.Zero(0, 1, kThenFlush);
  client.volume.Trim(0, 1, kThenFlush);
  EXPECT_EQ(faults.sync.calls, 3);
}

TEST_F(ServerTest, FlushesDuringASlowSyncShareTheNextAndHoldUpNothing) {
  Client client(address_);
  std::vector<std::future<void>> flushes;
  const auto flush = [&] { flushes.push_back(InBackground([&] { client.volume.Flush(); })); };
  faults.sync.hold_next = true;
  flush();
  faults.sync.AwaitHeld();
  const uint64_t before = server_->messages_received();
  while (flushes.size() <= 40) flush();
  Await([&] { return server_->messages_received() >= before + 40; });
  client.Write(0, "a");
  EXPECT_EQ(client.Read(0, 1), "a");
  for (auto& one : flushes) EXPECT_EQ(one.wait_for(0s), std::future_status::timeout);
  faults.sync.holding = false;
  for (auto& one : flushes) one.get();
  EXPECT_EQ(faults.sync.calls, 2);
}

TEST_F(ServerTest, NothingVouchesAfterAFailedSyncNotEvenTheNextRun) {
  Client client(address_);
  client.Write(0, "a");
  faults.sync.error = ENOSPC;
  EXPECT_EQ(ErrorOf([&] { client.volume.Flush(); }), EIO);
  faults.sync.error = 0;
  EXPECT_TRUE(FailsWith("cannot sync", [&] { Client(address_).volume.Flush(); }));
  EXPECT_TRUE(FailsWith("cannot sync", [&] { client.Write(1, "b", kThenFlush); }));
  EXPECT_EQ(client.Read(0, 1), "a");
  server_->StartToStop();
  EXPECT_TRUE(FailsWith("cannot sync", [&] { server_->AwaitStop(); }));
  Start();
  EXPECT_TRUE(FailsWith("may be lost", [&] { client.volume.Flush(); }));
}

TEST_F(ServerTest, AfterACrashNoConnectionVouchesForAnothersWrite) {
  Client client(address_);
  client.Write(0, "a");
  Start();
  const RemoteVolume::User second(client.volume);
  client.user.reset();
  client.Write(1, "b", kThenFlush);
  EXPECT_TRUE(FailsWith("may be lost", [&] { client.volume.Flush(); }));
  EXPECT_EQ(ErrorOf([&] { client.volume.Flush(); }), EIO);
}

TEST_F(ServerTest, ACrashAfterAFlushIsInvisibleEvenIfThePiecesShrink) {
  Client client(address_);
  client.Write(0, "a");
  client.volume.Flush();
  Start({"limits.message_size=64KiB"});
  const std::string bytes = Pattern(kMaxDataPiece);
  client.Write(1, bytes);
  client.volume.Flush();
  EXPECT_TRUE(client.Read(0, bytes.size() + 1) == "a" + bytes);
}

TEST_F(ServerTest, AnOrderlyRestartIsInvisibleAndAWriteAcrossItStartsAgain) {
  Client client(address_);
  RawClient watcher(address_);
  const std::string bytes = Pattern(3 * kMaxDataPiece);
  faults.write.hold_next = true;
  auto writing = InBackground([&] { client.Write(0, bytes, kThenFlush); });
  faults.write.AwaitHeld();
  server_->StartToStop();
  const Request hello;
  Await([&] {
    return !watcher.service.Call(neap::Bytes(), {.header = BytesOf(hello), .timeout = 500ms}).ok();
  });
  faults.write.holding = false;
  server_->AwaitStop();
  EXPECT_EQ(faults.sync.calls, 1);
  std::fstream(path_) << "the first piece is lost";
  Start();
  writing.get();
  client.volume.Flush();
  EXPECT_TRUE(OnDisk(0, bytes.size()) == bytes);
}

TEST_F(ServerTest, AVolumeOfAnotherSizeIsOnlyForNewConnections) {
  Client client(address_);
  server_.reset();
  std::filesystem::remove(path_);
  Start({}, 4096);
  EXPECT_TRUE(FailsWith("now has a volume of 4096", [&] { client.Write(0, "a"); }));
  EXPECT_TRUE(FailsWith("now has a volume of 4096", [&] { client.Read(0, 1); }));
  EXPECT_EQ(faults.write.calls, 0);
  client.user.reset();
  EXPECT_EQ(RemoteVolume::User(client.volume).volume_size(), 4096);
}

TEST_F(ServerTest, AWriteThatTimedOutCannotLandOnALaterOne) {
  Client client(address_, {}, /*timeout=*/2s);
  faults.write.hold_next = true;
  EXPECT_TRUE(FailsWith("timed out", [&] { client.Write(0, "old"); }));
  faults.write.AwaitHeld();
  EXPECT_TRUE(FailsWith("timed out", [&] { client.Write(0, "new"); }));
  EXPECT_EQ(faults.write.calls, 1);
  faults.write.holding = false;
  client.Write(0, "new");
  server_.reset();
  EXPECT_EQ(OnDisk(0, 3), "new");
}

TEST_F(ServerTest, ANewClientOutlastsTheWritesOfAnOldOne) {
  const RawClient old(address_);
  faults.write.hold_next = true;
  auto slow = InBackground([&] { EXPECT_TRUE(old.Call({Kind::kWrite, 0, 0, 3}, "old").ok()); });
  faults.write.AwaitHeld();
  auto successor = InBackground([&] { Client(address_).Write(0, "new"); });
  Await([&] { return HeaderOf<Reply>(*old.Call({Kind::kHello}))->era != old.known.era; });
  EXPECT_EQ(successor.wait_for(100ms), std::future_status::timeout);
  faults.write.holding = false;
  slow.get();
  successor.get();
  EXPECT_EQ(old.VerdictOn({Kind::kWrite, 0, 0, 3}, "old"), Verdict::kStale);
  EXPECT_EQ(OnDisk(0, 3), "new");
}

TEST_F(ServerTest, ADeadServerGivesErrorsUntilItIsBack) {
  Client client(address_, {"timeouts.connect=2s", "timeouts.link=2s", "timeouts.peer=2s"}, 1h);
  server_.reset();
  EXPECT_EQ(ErrorOf([&] { client.Write(0, "a"); }), EIO);
  EXPECT_TRUE(FailsWith(address_, [&] { client.Read(0, 1); }));
  Start();
  client.Write(0, "b");
  client.volume.Flush();
}

}  // namespace
}  // namespace block
