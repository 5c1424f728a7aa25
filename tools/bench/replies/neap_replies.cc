// Neap under driver.h, in each of the loops of docs/embedding.md. As a datagram, a reply has
// its slot as its header. As a call, it has it as its tag.
#include <sys/epoll.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <optional>
#include <system_error>

#include "neap_calls.hpp"
#include "tools/bench/replies/driver.h"

namespace neap::bench {
namespace {

constexpr uint16_t kPort = 4000;
constexpr std::chrono::milliseconds kLongestWait(1000);

// A node with one port, and a way to wait for its events.
class Loop {
 public:
  Loop(const ReplyOptions& options, const PortOptions& port)
      : node_(Node::Open(Profile::Load({}, options.settings).value()).value()),
        port_(node_.Bind(kPort, port).value()),
        threaded_(options.wait == "thread"),
        timeout_(options.wait == "sleep" ? kLongestWait : Duration()) {
    if (threaded_) {
      if (const Status status = node_.StartThread(kPort); !status.ok()) throw Error(status);
    } else if (options.wait == "epoll") {
      epoll_ = epoll_create1(EPOLL_CLOEXEC);
      epoll_event wanted{.events = EPOLLIN};
      if (epoll_ctl(epoll_, EPOLL_CTL_ADD, node_.fd(), &wanted) != 0) {
        throw std::system_error(errno, std::generic_category(), "cannot watch the node");
      }
    }
  }
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop() {
    if (epoll_ >= 0) close(epoll_);
  }

  Node& node() { return node_; }
  const Port& port() const { return port_; }

  void Turn(const auto& on_event) {
    if (threaded_) {
      const Result<Message> event = port_.Receive(kLongestWait);
      if (event.error().status().code() != NEAP_NO_EVENT) on_event(*event.value());
      return;
    }
    if (epoll_ >= 0) {
      epoll_event ready{};
      if (epoll_wait(epoll_, &ready, 1, static_cast<int>(kLongestWait.count())) != 1) return;
    }
    const Batch batch = node_.Poll(timeout_);
    if (!batch.status().ok()) throw Error(batch.status());
    for (const Event& event : batch) on_event(event);
  }

 private:
  Node node_;
  const Port port_;
  const bool threaded_;
  const Duration timeout_;
  int epoll_ = -1;
};

// A client that has all its replies just leaves, which is no fault.
void CheckUnlessGone(Status status) {
  if (!status.ok() && status.error_class() != NEAP_CLASS_RECONNECT) throw Error(status);
}

class NeapServer final : public ReplyServer {
 public:
  NeapServer(const ReplyOptions& options, const WorkingSet& set)
      : set_(set), borrow_(options.borrow), loop_(options, {.serves = options.calls}) {}

  std::string Listen() override { return loop_.node().Listen().value().front(); }

  void Serve() override {
    loop_.Turn([this](const Event& event) {
      if (event.type() == EventType::kMessage) {
        const Job job{event.peer(), RequestIn(event)};
        if (!blocked_.empty() || !Answer(job)) blocked_.push_back(job);
      } else if (event.type() == EventType::kRequest) {
        CheckUnlessGone(neap::Answer(event, set_.Read(RequestIn(event)), {.borrow = borrow_}));
      } else if (event.type() == EventType::kWritable || event.type() == EventType::kPeerDown) {
        while (!blocked_.empty() && Answer(blocked_.front())) blocked_.pop_front();
      } else if (event.type() == EventType::kOutcome) {
        CheckUnlessGone(event.cause());
      }
    });
  }

 private:
  struct Job {
    Peer peer;
    Request request;
  };

  static Request RequestIn(const Event& message) {
    if (message.payload().size() != 1) return Request::From(AsBytes(message.ToString()));
    const Segment& whole = message.payload().front();
    return Request::From({static_cast<const std::byte*>(whole.data), whole.size});
  }

  // False if it would block.
  bool Answer(const Job& job) {
    const Status status = loop_.port().Send(
        job.peer, kPort, set_.Read(job.request),
        {.header = std::as_bytes(std::span(&job.request.slot, 1)), .borrow = borrow_});
    if (status.would_block()) return false;
    CheckUnlessGone(status);
    return true;
  }

  const WorkingSet& set_;
  const bool borrow_;
  Loop loop_;
  std::deque<Job> blocked_;
};

class NeapClient final : public ReplyClient {
 public:
  NeapClient(const ReplyOptions& options, Reader& reader)
      : reader_(reader), size_(options.shape.reply_bytes), loop_(options, {}) {
    if (options.calls) {
      service_ =
          client_.emplace(Client::Open(loop_.node()).value()).Find(options.address, kPort).value();
    } else {
      server_ = loop_.node().Connect(options.address).value();
    }
  }

  // So few small requests never fill a flow.
  void Send(const Request& request) override {
    if (service_) {
      service_->Start(request.bytes(), {.tag = request.slot, .max_reply_size = size_}).value();
      return;
    }
    const Status status = loop_.port().Send(server_, kPort, request.bytes());
    if (!status.ok()) throw Error(status);
  }

  void Receive() override {
    loop_.Turn([this](const Event& event) {
      if (event.type() == EventType::kMessage) {
        Take(SlotIn(event), event);
      } else if (event.type() == EventType::kReply && event.cause().ok()) {
        Take(static_cast<Slot>(event.tag()), event);
      } else if (!event.cause().ok()) {
        throw Error(event.cause());
      }
    });
  }

 private:
  static Slot SlotIn(const Event& reply) {
    Slot slot = 0;
    if (reply.header().size() != sizeof slot) throw std::runtime_error("a reply names no slot");
    std::memcpy(&slot, reply.header().data(), sizeof slot);
    return slot;
  }

  void Take(Slot slot, const Event& reply) {
    for (const Segment& piece : reply.payload()) {
      reader_.Take(slot, {static_cast<const std::byte*>(piece.data), piece.size});
    }
  }

  Reader& reader_;
  const size_t size_;
  Loop loop_;
  Peer server_{};
  std::optional<Client> client_;
  std::optional<Service> service_;
};

}  // namespace
}  // namespace neap::bench

int main(int argc, char** argv) {
  return neap::bench::RunReplies<neap::bench::NeapServer, neap::bench::NeapClient>(argc, argv);
}
