// What the store's unit tests share.
#ifndef NEAP_EXAMPLES_STORE_TESTING_H_
#define NEAP_EXAMPLES_STORE_TESTING_H_

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <deque>
#include <filesystem>
#include <thread>

#include "examples/store/client.h"
#include "examples/store/fails_with.h"
#include "examples/store/server.h"

namespace store {

namespace fs = std::filesystem;
using Settings = std::vector<std::string>;
inline constexpr std::chrono::milliseconds kTick{5};

// Sees the store's system calls of one kind, and returns an errno value to fail them with, or 0.
using Hook = std::function<int(int fd)>;
inline std::atomic<const Hook*> fsync_hook;
inline std::atomic<const Hook*> write_hook;

inline fs::path FileOf(int fd) { return fs::read_symlink("/proc/self/fd/" + std::to_string(fd)); }

inline void Await(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(kTick);
}

inline neap::Node OpenNode(Settings settings = {}) {
  settings.insert(settings.begin(), {"listen=127.0.0.1:0", "memory.budget=64MiB"});
  return neap::Node::Open(neap::Profile::Load("", settings).value()).value();
}

inline void Put(Client& client, const std::string& name, const std::string& content) {
  const File file(memfd_create("content", 0), "content");
  file.Write({{{content.data(), content.size()}}});
  lseek(file.fd(), 0, SEEK_SET);
  client.Put(file, name, [](uint64_t, uint64_t) {});
}

inline std::string Get(Client& client, const std::string& name) {
  const File file(memfd_create("content", 0), "content");
  const uint64_t size = client.Get(name, file, [](uint64_t, uint64_t) {});
  lseek(file.fd(), 0, SEEK_SET);
  return file.Read(size);
}

inline std::string Pattern(size_t size, size_t first = 0) {
  std::string text;
  for (size_t i = first; text.size() < size; ++i) text += std::to_string(i) + std::string(999, ' ');
  return text.substr(0, size);
}

enum class Protocol : uint8_t { kCalls, kReleased };

inline std::string NameOf(Protocol protocol) {
  return protocol == Protocol::kCalls ? "calls" : "released";
}

// Speaks either protocol by hand, and is frozen between calls. A request is given in the first
// release's form, of which a call takes the size of `remote` for its bulk.
struct RawClient {
  RawClient(Protocol protocol, const std::string& address, const Settings& settings = {},
            bool as_server = false)
      : node(OpenNode(settings)),
        server_port(as_server ? released::kReplicaPort : released::kClientPort) {
    if (protocol == Protocol::kCalls) {
      service = calls.Find(address, as_server ? kReplicaPort : kClientPort).value();
    } else {
      peer = node.Connect(address).value();
    }
  }
  ~RawClient() {
    service.reset();
    node.Close(std::chrono::seconds(1));
  }

  void SendBytes(neap::Bytes header, std::string_view payload = {}, const Query& query = {}) const {
    const neap::CallOptions options{.header = header,
                                    .timeout = neap::kForever,
                                    .bulk = query.bulk,
                                    .bulk_access = query.bulk_access()};
    EXPECT_TRUE(
        service ? service->Start(neap::AsBytes(payload), options).ok()
                : port.Send(peer, server_port, neap::AsBytes(payload), {.header = header}).ok());
  }

  void Send(const released::Header& header, std::string_view payload = {}) const {
    const Query query{.header = header.ForCall(), .bulk = memory.bytes().first(header.remote.size)};
    SendBytes(service ? query.header.bytes() : header.bytes(), payload, query);
  }

  // The payload of the next reply, "down", or why a request was not delivered.
  std::string Receive() {
    while (received.empty()) {
      for (const neap::Event& event : node.Poll(neap::kForever)) {
        const bool reply = event.type() == neap::EventType::kReply;
        if (event.cause().code() == NEAP_NOT_ALLOWED) {
          received.emplace_back("not allowed");
        } else if (event.type() == neap::EventType::kMessage ||
                   (reply && event.outcome() == neap::Outcome::kDelivered)) {
          received.push_back(event.ToString());
        } else if (event.type() == neap::EventType::kPeerDown || reply) {
          received.emplace_back("down");
        }
      }
    }
    std::string next = std::move(received.front());
    received.pop_front();
    return next;
  }

  std::string Call(const released::Header& header, std::string_view payload = {}) {
    Send(header, payload);
    return Receive();
  }

  released::Remote Expose(neap::Access access) {
    if (service) return {.size = kPieceSize};
    return {node.Expose(peer, memory.bytes().first(kPieceSize), access).value(), 0, kPieceSize};
  }

  const Pages memory{kPieceSize + kBlockSize};
  neap::Node node;
  neap::Port port = node.Bind(0, {.max_message_size = kInlineSize}).value();
  neap::Client calls = neap::Client::Open(node, {.max_message_size = kInlineSize}).value();
  std::optional<neap::Service> service;
  neap::Peer peer{};
  const uint16_t server_port;
  std::deque<std::string> received;
};

// Has its address from the start, so that two can name each other.
class TestServer {
 public:
  explicit TestServer(const fs::path& root, const Settings& settings = {})
      : directory_(root), node_(OpenNode(settings)), address_(node_.Listen().value().front()) {}
  ~TestServer() {
    stop_ = true;
    node_.Wake();
  }

  // With `only`, the other protocol's ports are unbound, so that no test passes by way of them.
  void Start(std::optional<Protocol> only, const ServerOptions& options = {}) {
    server_.emplace(node_, directory_, options);
    if (only == Protocol::kCalls) Unbind({released::kClientPort, released::kReplicaPort});
    if (only == Protocol::kReleased) Unbind({kClientPort, kReplicaPort});
    thread_ = std::jthread([this] { server_->Run([this] { return stop_.load(); }); });
  }

  const std::string& address() const { return address_; }
  neap::Node& node() { return node_; }
  bool serves_calls() const { return server_ && server_->serves_calls(); }
  Client Connect(const Settings& settings = {}) const { return {OpenNode(settings), address_}; }

 private:
  void Unbind(std::initializer_list<uint16_t> ports) {
    for (const uint16_t port : ports) EXPECT_EQ(neap_port_unbind(node_.get(), port), NEAP_OK);
  }

  const Directory directory_;
  neap::Node node_;
  const std::string address_;
  std::optional<Server> server_;
  std::atomic<bool> stop_ = false;
  std::jthread thread_;
};

// Its members outlast the servers of a derived fixture.
class StoreTest : public testing::Test {
 protected:
  ~StoreTest() override {
    fsync_hook = write_hook = nullptr;
    fs::remove_all(root_);
  }

  void OnFsync(Hook hook) { fsync_hook = &hooks_.emplace_back(std::move(hook)); }
  void OnWrite(Hook hook) { write_hook = &hooks_.emplace_back(std::move(hook)); }

  const fs::path root_ = fs::path(testing::TempDir()) / ("store" + std::to_string(getpid()));
  std::deque<Hook> hooks_;
  std::atomic<int> calls_ = 0;  // For the hooks.
  std::atomic<int> direct_calls_ = 0;
  std::atomic<bool> stalled_ = false;
};

}  // namespace store

#endif  // NEAP_EXAMPLES_STORE_TESTING_H_
