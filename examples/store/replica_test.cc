// Two servers, with disks that stall or fail at chosen moments.
#include <fcntl.h>

#include <barrier>
#include <fstream>

#include "examples/store/testing.h"

namespace store {
namespace {

class ReplicaTest : public StoreTest,
                    public testing::WithParamInterface<std::tuple<const char*, Protocol>> {
 protected:
  Protocol protocol() const { return std::get<Protocol>(GetParam()); }

  void Open(Settings settings = {}) {
    settings.push_back(std::string("transports=") + std::get<0>(GetParam()));
    a_.emplace(root_ / "a", settings);
    b_.emplace(root_ / "b", settings);
  }

  // Each is the other's replica.
  void Start(const Settings& settings = {}) {
    Open(settings);
    a_->Start(protocol(), {.replica = b_->address()});
    b_->Start(protocol(), {.replica = a_->address()});
  }

  bool IsOn(const std::string& server, int fd) const {
    return FileOf(fd).string().starts_with((fs::canonical(root_) / server / "").string());
  }

  std::string OnDisk(const std::string& server, const std::string& name) const {
    const fs::path path = root_ / server / "objects" / name;
    return fs::exists(path) ? File::Open(path, O_RDONLY).Read(fs::file_size(path)) : "absent";
  }

  void AwaitNoUploads() const {
    Await([&] { return fs::is_empty(root_ / "a/incoming") && fs::is_empty(root_ / "b/incoming"); });
  }

  // From several clients of each server at once.
  void PutToBoth(size_t clients, const std::function<void(Client&, size_t)>& put) {
    std::vector<std::jthread> threads;
    threads.reserve(clients);
    for (size_t i = 0; i < clients; ++i) {
      threads.emplace_back([&, i] {
        Client client = (i % 2 == 0 ? a_ : b_)->Connect();
        put(client, i);
      });
    }
  }

  std::optional<TestServer> a_;
  std::optional<TestServer> b_;
};

INSTANTIATE_TEST_SUITE_P(, ReplicaTest,
                         testing::Combine(testing::Values("tcp", "shm"),
                                          testing::Values(Protocol::kCalls, Protocol::kReleased)),
                         [](const auto& test) {
                           return std::get<0>(test.param) + ("_" + NameOf(std::get<1>(test.param)));
                         });

TEST_P(ReplicaTest, EachChangeReachesBothDisksOnce) {
  OnWrite([&](int fd) {
    if (IsOn("b", fd)) ++calls_;
    return 0;
  });
  Start();
  Client client = a_->Connect();
  for (const size_t size : {size_t{0}, kInlineSize, kInlineSize + 1, 9 * kPieceSize + 5}) {
    calls_ = 0;
    Put(client, "x", Pattern(size));
    EXPECT_TRUE(OnDisk("a", "x") == Pattern(size) && OnDisk("b", "x") == Pattern(size)) << size;
    EXPECT_EQ(calls_, (size + kPieceSize - 1) / kPieceSize);
  }
  client.Delete("x");
  EXPECT_EQ(OnDisk("b", "x"), "absent");

  // What only one of them has can be deleted too.
  std::ofstream(root_ / "a/objects/y") << "y";
  std::ofstream(root_ / "b/objects/z") << "z";
  client.Delete("y");
  EXPECT_TRUE(FailsWith("there is no", [&] { client.Delete("z"); }));
  EXPECT_TRUE(fs::is_empty(root_ / "a/objects") && fs::is_empty(root_ / "b/objects"));
}

TEST_P(ReplicaTest, WritesForwardedPiecesDirectly) {
  Start();
  const int probe = open((root_ / "b/format").c_str(), O_RDONLY | O_DIRECT | O_CLOEXEC);
  if (probe < 0) GTEST_SKIP() << "this file system has no direct I/O";
  close(probe);
  OnWrite([&](int fd) {
    if (IsOn("b", fd)) ++((fcntl(fd, F_GETFL) & O_DIRECT) != 0 ? direct_calls_ : calls_);
    return 0;
  });
  Client client = a_->Connect();
  Put(client, "x", Pattern(10 * kPieceSize + 1));
  EXPECT_EQ(direct_calls_, 10);
  EXPECT_EQ(calls_, 1);
}

TEST_P(ReplicaTest, ConfirmsNothingUntilTheReplicaHasSynced) {
  Start();
  OnFsync([&](int fd) {
    if (IsOn("b", fd) && FileOf(fd).filename() == "objects") {
      stalled_ = true;
      Await([&] { return !stalled_; });
    }
    return 0;
  });
  std::atomic<bool> confirmed = false;
  std::jthread putter([&] {
    Client client = a_->Connect();
    Put(client, "x", "1");
    confirmed = true;
  });
  Await([&] { return stalled_.load(); });
  EXPECT_TRUE(a_->Connect().List().empty());
  EXPECT_FALSE(confirmed);
  stalled_ = false;
  putter.join();
  EXPECT_EQ(OnDisk("a", "x"), "1");
}

TEST_P(ReplicaTest, AFailingDiskOnEitherSideKeepsTheOldObjectOnBoth) {
  Start();
  Client client = a_->Connect();
  Put(client, "x", "old");
  for (const std::string server : {"a", "b"}) {
    for (const bool sync : {false, true}) {
      const Hook full = [this, server](int fd) { return IsOn(server, fd) ? ENOSPC : 0; };
      sync ? OnFsync(full) : OnWrite(full);
      const std::string cause = (server == "a" ? a_->address() : "replica " + b_->address()) +
                                ": cannot " + (sync ? "sync" : "write") + " object 'x': No space";
      EXPECT_TRUE(FailsWith(cause, [&] { Put(client, "x", Pattern(20 * kPieceSize)); }));
      fsync_hook = write_hook = nullptr;
      AwaitNoUploads();
      EXPECT_TRUE(OnDisk("a", "x") == "old" && OnDisk("b", "x") == "old");
    }
  }
  Put(client, "x", "new");
  EXPECT_EQ(OnDisk("b", "x"), "new");
}

TEST_P(ReplicaTest, SaysSoIfTheServersMayDiffer) {
  Start();
  OnFsync([&](int fd) { return IsOn("b", fd) && FileOf(fd).filename() == "objects" ? EIO : 0; });
  Client client = a_->Connect();
  EXPECT_TRUE(FailsWith("may now differ in object 'x'", [&] { Put(client, "x", "1"); }));
}

TEST_P(ReplicaTest, AnAbandonedUploadIsRemovedFromBoth) {
  Start();
  {
    RawClient client(protocol(), a_->address());
    client.Call({.kind = Kind::kCreate}, "x");
    EXPECT_FALSE(fs::is_empty(root_ / "b/incoming"));
  }
  AwaitNoUploads();
}

TEST_P(ReplicaTest, RacingPutsAndDeletesLeaveBothAlike) {
  Start();
  constexpr size_t kClients = 4;
  std::barrier round(kClients, [&]() noexcept { EXPECT_EQ(OnDisk("a", "x"), OnDisk("b", "x")); });
  PutToBoth(kClients, [&](Client& client, size_t number) {
    for (size_t i = 0; i < 60; ++i) {
      Put(client, "x", std::to_string(i * kClients + number));
      if (number == i % 8) client.Delete("x");
      round.arrive_and_wait();
    }
  });
}

TEST_P(ReplicaTest, BothKeepMovingWithNothingButTheirReserves) {
  Open();
  const bool calls = protocol() == Protocol::kCalls;
  const size_t reserves = 2 * kPieceSize + 32768 + (calls ? 6 * kPieceSize + 98304 : 0);
  // Takes every buffer, while a stand-in keeps just enough for the reserves of the store's ports.
  std::vector<neap::Buffer> hoard;
  for (TestServer* server : {&*a_, &*b_}) {
    const neap::Port ports =
        server->node().Bind(0, {.max_message_size = 1, .reserve_bytes = reserves}).value();
    for (size_t size = 1 << 20; size >= 4096; size /= 2) {
      for (auto more = server->node().Allocate(size); more.ok();) {
        hoard.push_back(std::move(more).value());
        more = server->node().Allocate(size);
      }
    }
    ASSERT_TRUE(ports.Unbind().ok());
  }
  // They go with their nodes, which have other owners from here on.
  for (neap::Buffer& buffer : hoard) std::construct_at(&buffer);
  a_->Start({}, {.replica = b_->address()});
  b_->Start({}, {.replica = a_->address()});
  ASSERT_TRUE(a_->serves_calls() == calls && b_->serves_calls() == calls);

  PutToBoth(8, [&](Client& client, size_t number) {
    const std::string name = std::to_string(number);
    const std::string content = Pattern(12 * kPieceSize + 100, number);
    Put(client, name, content);
    EXPECT_TRUE(Get(client, name) == content);
    EXPECT_TRUE(OnDisk("a", name) == content && OnDisk("b", name) == content);
  });
}

TEST_P(ReplicaTest, OnlyTheNamedKeyOpensTheReplicationPort) {
  fs::create_directories(root_);
  const std::string servers = root_ / "servers.key";
  const std::string clients = root_ / "clients.key";
  for (const std::string& path : {servers, clients}) {
    std::ofstream(path) << std::string(32, 'k') << fs::path(path).stem().string() << '\n';
    fs::permissions(path, fs::perms::owner_read);
  }
  Open({"security.key_file=[" + servers + ", " + clients + "]"});
  a_->Start(protocol(), {.replica = b_->address(), .replica_keys = {"servers"}});
  b_->Start(protocol(), {.replica = a_->address(), .replica_keys = {"servers"}});

  const Settings as_client = {"security.key_file=" + clients};
  Client client = a_->Connect(as_client);
  Put(client, "x", "1");
  RawClient intruder(protocol(), b_->address(), as_client, /*as_server=*/true);
  EXPECT_EQ(intruder.Call({.kind = Kind::kDelete}, "x"), "not allowed");
  EXPECT_EQ(OnDisk("b", "x"), "1");
}

TEST_P(ReplicaTest, FollowsAReplicaThatRestartsWithTheOtherProtocol) {
  Open();
  a_->Start({}, {.replica = b_->address()});
  b_->Start(protocol());
  Client client = a_->Connect();
  Put(client, "x", "1");
  const Settings same_address = {"listen=" + b_->address()};
  b_.emplace(root_ / "b", same_address)
      .Start(protocol() == Protocol::kCalls ? Protocol::kReleased : Protocol::kCalls);
  Put(client, "x", Pattern(2 * kPieceSize));
  EXPECT_TRUE(OnDisk("b", "x") == Pattern(2 * kPieceSize));
}

TEST_P(ReplicaTest, RefusesToBeItsOwnReplica) {
  Open();
  a_->Start(protocol(), {.replica = a_->address()});
  Client client = a_->Connect();
  EXPECT_TRUE(FailsWith("its own replica", [&] { Put(client, "x", "1"); }));
}

TEST(NameLockTest, SendsBackTheRivalsThatWouldFillThePort) {
  neap::Node node = OpenNode();
  Loop loop(node, /*disk_threads=*/0);
  NameLock::Table table;
  const std::string name = "x";
  std::optional<NameLock> own(std::in_place, loop, table, name);
  ASSERT_TRUE(own->Take(0).done());
  own->set_ticket(1);
  const auto rival = [&]() -> Task {
    NameLock lock(loop, table, name);
    co_await lock.Take(2);
  };
  for (size_t i = 0; i < NameLock::kMaxRivals; ++i) loop.Spawn(rival());
  const Task extra = rival();
  EXPECT_THROW(extra.await_resume(), Busy);
  EXPECT_EQ(table.rivals, NameLock::kMaxRivals);

  own.reset();
  loop.Poll({}, [](const neap::Event&) {});
  EXPECT_TRUE(loop.idle() && table.rivals == 0);
}

}  // namespace
}  // namespace store
