// What the commands cannot show: a disk that stalls or fails, and clients that break the rules.
#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <list>

#include "examples/store/testing.h"

// The linker's --wrap sends the store's calls here. Nothing is really synced, to save time.
extern "C" int __wrap_fsync(int fd) {
  const store::Hook* hook = store::fsync_hook;
  errno = hook != nullptr ? (*hook)(fd) : 0;
  return errno == 0 ? 0 : -1;
}

extern "C" decltype(pwritev2) __real_pwritev2;
extern "C" ssize_t __wrap_pwritev2(int fd, const iovec* parts, int count, off_t offset, int flags) {
  const store::Hook* hook = store::write_hook;
  errno = hook != nullptr && offset >= 0 ? (*hook)(fd) : 0;  // Only a server gives an offset.
  return errno == 0 ? __real_pwritev2(fd, parts, count, offset, flags) : -1;
}

namespace store {
namespace {

class ServerTest : public StoreTest, public testing::WithParamInterface<Protocol> {
 protected:
  ServerTest() { const Directory made(root_); }  // Before a hook can see it.

  void Start(const Settings& settings = {}) {
    server_.emplace(root_, settings).Start(GetParam());
    address_ = server_->address();
  }

  Client Connect(const Settings& settings = {}) { return server_->Connect(settings); }

  std::optional<TestServer> server_;
  std::string address_;
};

INSTANTIATE_TEST_SUITE_P(, ServerTest, testing::Values(Protocol::kCalls, Protocol::kReleased),
                         [](const auto& test) { return NameOf(test.param); });

TEST_P(ServerTest, ConfirmsAPutOnlyAfterSyncingTheFileAndThenItsName) {
  OnFsync([&](int fd) {
    const fs::path synced = FileOf(fd);
    const bool named = fs::exists(root_ / "objects/a");
    if (calls_ == 0) {
      EXPECT_TRUE(!named && fs::file_size(synced) == 4);
    } else if (calls_ == 1) {
      EXPECT_TRUE(named && synced.filename() == "objects");
    }
    std::this_thread::sleep_for(10 * kTick);  // Time for an early confirmation to be noticed.
    ++calls_;
    return 0;
  });
  Start();
  Client client = Connect();
  Put(client, "a", "data");
  EXPECT_EQ(calls_, 2);
  client.Delete("a");
  EXPECT_EQ(calls_, 3);
}

TEST_P(ServerTest, ReportsAFailedSyncOfTheFileOrTheDirectory) {
  std::atomic<int> successes = 2;
  OnFsync([&](int) { return successes-- > 0 ? 0 : EIO; });
  Start();
  Client client = Connect();
  Put(client, "a", "old");
  EXPECT_TRUE(FailsWith("sync object 'a': Input/output error", [&] { Put(client, "a", "new"); }));
  EXPECT_EQ(Get(client, "a"), "old");
  EXPECT_TRUE(fs::is_empty(root_ / "incoming"));

  successes = 1;
  EXPECT_TRUE(FailsWith("objects: Input/output error", [&] { Put(client, "a", "new"); }));
}

TEST_P(ServerTest, ServesOthersWhileASyncStalls) {
  OnFsync([&](int) {
    if (calls_++ == 0) {
      for (stalled_ = true; stalled_;) std::this_thread::sleep_for(kTick);
    }
    return 0;
  });
  Start();
  const std::jthread slow([this] {
    Client client = Connect();
    Put(client, "slow", "1");
    EXPECT_EQ(Get(client, "slow"), "1");
  });
  while (!stalled_) std::this_thread::sleep_for(kTick);
  Client client = Connect();
  Put(client, "quick", "22");
  EXPECT_EQ(client.List(), (std::map<std::string, uint64_t>{{"quick", 2}}));
  stalled_ = false;
}

TEST_P(ServerTest, WaitsLongerForADiskThanForAnAbsentServer) {
  constexpr auto kPatience = 40 * kTick;
  OnFsync([&](int) {
    std::this_thread::sleep_for(kPatience);
    return 0;
  });
  Start();
  Client client(OpenNode({"timeouts.connect=" + std::to_string(kPatience.count()) + "ms"}),
                address_);
  // Only a busy machine makes the first link late.
  Await([&] { return !FailsWith("", [&] { client.List(); }); });
  Put(client, "a", "1");
  EXPECT_EQ(Get(client, "a"), "1");
}

TEST_P(ServerTest, WaitsForRoomOnBothSidesWhenTheWindowIsSmall) {
  const Settings narrow = {"limits.flow_window=64KiB"};
  Start(narrow);
  Client client = Connect(narrow);
  const std::string content = Pattern(3 * kWindow * kPieceSize);
  Put(client, "a", content);
  EXPECT_TRUE(Get(client, "a") == content);
}

TEST_P(ServerTest, AReaderKeepsItsVersionOfAReplacedObject) {
  Start();
  Client writer = Connect();
  Put(writer, "a", std::string(kPieceSize, 'o'));
  RawClient reader(GetParam(), address_);
  reader.Call({.kind = Kind::kOpen}, "a");
  Put(writer, "a", std::string(kPieceSize, 'n'));
  EXPECT_EQ(reader.Call({.kind = Kind::kRead, .remote = reader.Expose({.write = true})}), "");
  EXPECT_EQ(std::ranges::count(reader.memory.bytes(), std::byte{'o'}), kPieceSize);
}

TEST_P(ServerTest, WritesWholeBlocksDirectlyAndFallsBackWhenRefused) {
  const int probe = open((root_ / "format").c_str(), O_RDONLY | O_DIRECT | O_CLOEXEC);
  if (probe < 0) GTEST_SKIP() << "this file system has no direct I/O";
  close(probe);
  Start();
  Client client = Connect();
  const std::string content = Pattern(3 * kPieceSize + kInlineSize + 1);
  for (const int refusal : {0, EINVAL}) {
    calls_ = direct_calls_ = 0;
    OnWrite([this, refusal](int fd) {
      const bool direct = (fcntl(fd, F_GETFL) & O_DIRECT) != 0;
      ++(direct ? direct_calls_ : calls_);
      return direct ? refusal : 0;
    });
    Put(client, "a", content);
    EXPECT_EQ(direct_calls_, 3);
    EXPECT_EQ(calls_, refusal == 0 ? 1 : 4);
    EXPECT_TRUE(Get(client, "a") == content);
  }
}

TEST_P(ServerTest, HoldsFewPiecesHoweverManyClientsWaitForTheDisk) {
  stalled_ = true;
  OnWrite([&](int) {
    Await([&] { return !stalled_; });
    return 0;
  });
  const Settings tcp = {"transports=tcp", "memory.budget=256MiB"};
  Start(tcp);
  constexpr size_t kClients = 20;
  std::list<RawClient> clients;
  for (size_t i = 0; i < kClients; ++i) {
    clients.emplace_back(GetParam(), address_, tcp).Call({.kind = Kind::kCreate}, "a");
  }
  for (RawClient& client : clients) {
    const released::Header piece{.kind = Kind::kWrite, .remote = client.Expose({.read = true})};
    for (size_t i = 0; i < kWindow; ++i) client.Send(piece);
  }
  Await([&] {
    for (RawClient& client : clients) client.node.Poll({});
    const neap_node_stats stats = server_->node().stats();
    return stats.messages_received >= kClients * (1 + kWindow) &&
           stats.memory_bytes >= PiecePool::kMaxBuffers * kPieceSize;
  });
  EXPECT_LT(server_->node().stats().memory_peak_bytes, 2 * PiecePool::kMaxBuffers * kPieceSize);
  stalled_ = false;
}

TEST_P(ServerTest, FrozenClientsGiveTheirBuffersBackAndGoOnOnceThawed) {
  const Settings patient = {"timeouts.link=1h", "timeouts.peer=1h"};
  Start(patient);
  const std::string content = Pattern(2 * kPieceSize);
  Client client = Connect();
  Put(client, "a", content);

  std::list<RawClient> frozen;
  const uint64_t before = server_->node().stats().messages_received;
  for (const bool put : {true, false}) {
    for (size_t i = 0; i < PiecePool::kMaxBuffers / kWindow; ++i) {
      RawClient& raw = frozen.emplace_back(GetParam(), address_, patient);
      raw.Call({.kind = put ? Kind::kCreate : Kind::kOpen}, "a");
      const released::Header piece{.kind = put ? Kind::kWrite : Kind::kRead,
                                   .remote = raw.Expose({.read = put, .write = !put})};
      for (size_t j = 0; j < kWindow; ++j) raw.Send(piece);
      raw.node.Flush();
    }
  }
  Await([&] {
    return server_->node().stats().messages_received >= before + frozen.size() * (1 + kWindow);
  });
  Put(client, "b", content);
  EXPECT_TRUE(Get(client, "b") == content);
  for (RawClient& raw : frozen) {
    for (size_t j = 0; j < kWindow; ++j) EXPECT_EQ(raw.Receive(), "");
  }
  EXPECT_EQ(std::memcmp(frozen.back().memory.bytes().data(), content.data(), kPieceSize), 0);
}

TEST_P(ServerTest, RefusesPiecesThatMakeNoSense) {
  Start();
  RawClient client(GetParam(), address_);
  const released::Remote good = client.Expose({.read = true});
  const auto write = [&](uint64_t offset, const released::Remote& remote) {
    client.Call({.kind = Kind::kCreate}, "a");
    return client.Call({.kind = Kind::kWrite, .number = offset, .remote = remote});
  };
  EXPECT_EQ(write(0, {good.cookie, 0, kPieceSize + 1}), "a piece has 1 byte to 256 KiB");
  if (GetParam() == Protocol::kReleased) {  // A call's cookie is not the caller's to choose.
    EXPECT_EQ(write(0, {good.cookie, 1, kPieceSize}), neap_status_text(NEAP_BAD_COOKIE));
    EXPECT_EQ(write(0, {{}, 0, 1}), neap_status_text(NEAP_BAD_COOKIE));
  }
  EXPECT_EQ(write(UINT64_MAX, good), "the offset is beyond any file's end");
  EXPECT_EQ(write(kPieceSize, good), "");
  EXPECT_EQ(client.Call({.kind = Kind::kCommit, .number = 2 * kPieceSize}),
            "the upload is incomplete");

  // The rest of the buffer holds other clients' data.
  std::ofstream(root_ / "objects/a") << "short";
  client.Call({.kind = Kind::kOpen}, "a");
  EXPECT_TRUE(client.Call({.kind = Kind::kRead, .remote = client.Expose({.write = true})})
                  .starts_with("object 'a' ends too soon"));
}

TEST_P(ServerTest, ListsMoreNamesThanOneMessageHolds) {
  std::map<std::string, uint64_t> expected;
  for (size_t i = 0; i < 1500; ++i) {
    const std::string name = std::string(200, ' ') + std::to_string(i);
    std::ofstream(root_ / "objects" / name) << std::string(expected[name] = i % 3, 'x');
  }
  Start();
  EXPECT_TRUE(Connect().List() == expected);
}

TEST_P(ServerTest, KeepsEveryNameInsideTheDirectory) {
  Start();
  Client client = Connect();
  for (const std::string& name : Settings{"", ".", "..", "../format", "/a", "a/b", "a\nb",
                                          std::string("..\0a", 4), std::string(256, 'a')}) {
    EXPECT_TRUE(FailsWith("a name has", [&] { Put(client, name, ""); }));
    EXPECT_TRUE(FailsWith("a name has", [&] { Get(client, name); }));
    EXPECT_TRUE(FailsWith("a name has", [&] { client.Delete(name); }));
  }
  fs::create_symlink("../format", root_ / "objects/link");
  EXPECT_TRUE(FailsWith("cannot open", [&] { Get(client, "link"); }));
  EXPECT_TRUE(client.List().empty());
}

TEST_P(ServerTest, NoNameCollidesWithTheServersOwnFiles) {
  Start();
  RawClient uploader(GetParam(), address_);
  uploader.Call({.kind = Kind::kCreate}, "a");
  const std::string partial = fs::directory_iterator(root_ / "incoming")->path().filename();
  Client client = Connect();
  const Settings names = {partial, "format", "incoming", std::string(255, 'a')};
  for (const std::string& name : names) Put(client, name, name);
  EXPECT_EQ(uploader.Call({.kind = Kind::kCommit}), "");
  for (const std::string& name : names) EXPECT_EQ(Get(client, name), name);
  EXPECT_EQ(Get(client, "a"), "");
}

TEST_P(ServerTest, AnswersMalformedRequestsWithTheCause) {
  Start();
  RawClient client(GetParam(), address_);
  client.SendBytes(neap::AsBytes("short"));
  if (GetParam() == Protocol::kCalls) {
    EXPECT_TRUE(client.Receive().ends_with("that is not one of its requests"));
  } else {
    EXPECT_TRUE(client.Receive().starts_with("this server speaks only version 1"));
    EXPECT_TRUE(client.Call({.version = 2}).starts_with("this server speaks only version 1"));
  }
  EXPECT_EQ(client.Call({.kind = Kind{99}}), "this server does not know that request");
  for (const Kind kind : {Kind::kWrite, Kind::kCommit, Kind::kRead, Kind::kList}) {
    EXPECT_TRUE(client.Call({.kind = kind, .number = 1}).starts_with("the request belongs to no"));
  }
  client.Call({.kind = Kind::kCreate}, "a");
  client.Call({.kind = Kind::kWrite}, "abc");
  EXPECT_EQ(client.Call({.kind = Kind::kCommit, .number = 4}), "the upload is incomplete");
  EXPECT_TRUE(fs::is_empty(root_ / "objects") && fs::is_empty(root_ / "incoming"));
}

TEST_P(ServerTest, DisconnectsAClientThatOverrunsTheWindow) {
  stalled_ = true;
  OnWrite([&](int) {
    while (stalled_) std::this_thread::sleep_for(kTick);
    return 0;
  });
  Start();
  RawClient client(GetParam(), address_);
  client.Call({.kind = Kind::kCreate}, "a");
  for (size_t i = 0; i <= kWindow; ++i) client.Send({.kind = Kind::kWrite}, "1");
  EXPECT_EQ(client.Receive(), "down");
  stalled_ = false;
  EXPECT_TRUE(FailsWith("there is no", [&] { Connect().Delete("b"); }));
}

TEST_P(ServerTest, DisconnectsAClientThatCommitsWhileAPieceIsUnanswered) {
  stalled_ = true;
  OnWrite([&](int) {
    Await([&] { return !stalled_; });
    return 0;
  });
  Start();
  RawClient client(GetParam(), address_);
  client.Call({.kind = Kind::kCreate}, "a");
  client.Send({.kind = Kind::kWrite}, "1");
  EXPECT_EQ(client.Call({.kind = Kind::kCommit, .number = 1}), "down");
  stalled_ = false;
  Await([&] { return fs::is_empty(root_ / "incoming"); });
  EXPECT_TRUE(fs::is_empty(root_ / "objects"));
}

TEST(ClientTest, TellsAStoreFromAnotherNode) {
  neap::Node other = OpenNode();
  const std::string address = other.Listen().value().front();
  const std::jthread poller([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) other.Poll(kTick);
  });
  EXPECT_TRUE(FailsWith("not a store", [&] { Client(OpenNode(), address).List(); }));
}

}  // namespace
}  // namespace store
