// The code of docs/recipes.md. It runs each recipe, and fails unless that does what the page says.
#include <atomic>
#include <chrono>
#include <iostream>
#include <set>
#include <stdexcept>
#include <thread>
#include <vector>

#include "neap_calls.hpp"

namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

constexpr uint16_t kPort = 4000;

void Check(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("not true: ") + what);
}

neap::Profile Load(std::vector<std::string> settings = {}) {
  settings.emplace_back("listen=127.0.0.1:0");
  return neap::Profile::Load("", settings).value();
}

// Answers each request with its own name, on four threads.
class Server {
 public:
  explicit Server(std::string name, neap::Node node = neap::Node::Open(Load()).value())
      : name_(std::move(name)), node_(std::move(node)) {
    const neap::PortOptions options{
        .max_message_size = 64 << 10, .peer_limit_bytes = 1 << 20, .serves = true};
    const neap::Port port = node_.Bind(kPort, options).value();
    address = node_.Listen().value().front();
    Check(node_.StartThread().ok(), "the thread starts");
    while (workers_.size() < 4) workers_.emplace_back([this, port] { Work(port); });
  }
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() { Stop(); }

  void Stop() {
    node_.Close(10s);  // Clients go elsewhere, and the workers finish what they have.
    workers_.clear();
  }

  std::string address;
  std::atomic<bool> stuck = false;

 private:
  void Work(neap::Port port) {
    for (;;) {
      const neap::Result<neap::Message> next = port.Receive(neap::kForever);
      if (!next.ok()) return;  // The node has closed.
      const neap::Event& request = *next.value();
      if (neap::InfoOf(request).abandoned) continue;
      static_cast<void>(neap::Answer(request, neap::AsBytes(Compute(request))));
    }
  }
  std::string Compute(const neap::Event& /*request*/) {
    stuck.wait(true);
    return name_;
  }

  const std::string name_;
  neap::Node node_;
  std::vector<std::jthread> workers_;
};

struct Caller {
  explicit Caller(const std::string& names) : service(client.Find(names, kPort).value()) {
    Check(node.StartThread().ok(), "the thread starts");
  }

  neap::Node node = neap::Node::Open(Load()).value();
  neap::Client client = neap::Client::Open(node).value();
  const neap::Service service;
};

std::string Describe(const neap::Service& service) {
  const neap::Reply reply = service.Call(neap::AsBytes("work"), {.timeout = 200ms});
  if (reply.ok()) return reply->ToString();
  if (reply.outcome() == neap::Outcome::kFailed) return "it did not run: " + reply.error();
  if (reply.outcome() == neap::Outcome::kUnknown) return "it may have run: " + reply.error();
  return "the server said no: " + reply.error();
}

void Timeouts() {
  Server server("a");
  const Caller caller(server.address);
  Check(caller.service.Call(neap::Bytes()).ok(), "a call is answered");
  server.stuck = true;
  const std::string late = Describe(caller.service);
  server.stuck = false;
  server.stuck.notify_all();
  Check(late.starts_with("it may have run"), "a late call is unknown");
  server.Stop();
  Check(Describe(caller.service).starts_with("it did not run"), "a call to nobody fails");
}

void SmallBudget() {
  const neap::Profile profile = Load({"memory.budget=8MiB", "limits.message_size=64KiB"});
  const Server server("small", neap::Node::Open(profile).value());
  Check(Caller(server.address).service.Call(neap::Bytes()).ok(), "a small budget serves");
}

void NodeForEachCore() {
  const neap::Profile profile = Load();
  const neap::Group group = neap::Group::Open(profile).value();
  const auto open = [&] { return neap::Node::Open(profile, {.group = &group}).value(); };
  const Server first("a", open());
  const Server second("b", open());
  std::set<std::string> names;
  for (int count = 0; count < 2; ++count)
    names.insert(Caller(first.address).service.Call(neap::Bytes())->ToString());
  Check(names.size() == 2, "clients are spread");
}

void RollingRestart() {
  Server first("a");
  const Server second("b");
  const Caller caller(first.address + ", " + second.address);
  Check(caller.service.Call(neap::Bytes())->ToString() == "a", "the first address is preferred");
  const std::jthread stopper([&] { first.Stop(); });
  while (caller.service.Call(neap::Bytes())->ToString() == "a") {
  }
}

void Repeatable() {
  const Server server("a");
  const Caller caller(server.address);
  const neap::Service& service = caller.service;
  const neap::Reply reply = service.Call(neap::AsBytes("set x to 7"), {.repeatable = true});
  Check(reply.ok(), "a repeatable call is answered");
}

}  // namespace

int main() try {
  for (const auto recipe : {Timeouts, SmallBudget, NodeForEachCore, RollingRestart, Repeatable})
    recipe();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
