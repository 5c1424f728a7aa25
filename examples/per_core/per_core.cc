// A node on each core that the process may use, behind one address and one metrics endpoint. Each
// has its own thread and part of the budget, and answers calls with the number of its core. It
// takes settings such as listen=127.0.0.1:18700 as arguments. SIGTERM or SIGINT ends it.
#include <sched.h>

#include <chrono>
#include <csignal>
#include <iostream>
#include <string>
#include <syncstream>
#include <thread>
#include <vector>

#include "neap_calls.hpp"

namespace {

constexpr uint64_t kBudget = uint64_t{4} << 30;  // For the whole process.
constexpr uint16_t kPort = 4000;

void Serve(const std::stop_token& stop, neap::Node node, int core) {
  cpu_set_t only{};
  CPU_SET(core, &only);
  sched_setaffinity(0, sizeof only, &only);

  const std::string answer = std::to_string(core);
  const auto on_event = [&](const neap::Event& event) {
    if (event.type() == neap::EventType::kRequest)
      static_cast<void>(neap::Answer(event, neap::AsBytes(answer)));
    if (event.type() == neap::EventType::kPeerUp)
      std::osyncstream(std::cout) << "a peer on core " << core << std::endl;
  };
  const std::stop_callback wake(stop, [&] { node.Wake(); });
  while (!stop.stop_requested()) {
    for (const neap::Event& event : node.Poll(neap::kForever)) on_event(event);
  }
  node.Close(std::chrono::seconds(2), on_event);
}

}  // namespace

int main(int argc, char** argv) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);  // The threads inherit this.

  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return 1;

  const auto load = [&](int core) {
    std::vector<std::string> settings = {
        "name=core-" + std::to_string(core),  // The label on its metrics.
        "listen=127.0.0.1:0",
        "metrics.listen=127.0.0.1:0",
        "memory.budget=" + std::to_string(kBudget / CPU_COUNT(&cores)),
        "limits.message_size=1MiB",  // Reserves follow this, and have to fit a small share.
    };
    settings.insert(settings.end(), argv + 1, argv + argc);
    return neap::Profile::Load("", settings).value();
  };
  const neap::Metrics metrics = neap::Metrics::Open(load(0)).value();
  const neap::Group group = neap::Group::Open(load(0)).value();

  std::string address;
  std::vector<std::jthread> threads;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &cores)) continue;
    neap::Node node = neap::Node::Open(load(core), {.metrics = &metrics, .group = &group}).value();
    node.Bind(kPort, {.serves = true}).value();
    address = node.Listen().value().front();
    threads.emplace_back(Serve, std::move(node), core);
  }
  std::osyncstream(std::cout) << "listening on " << address << "\nmetrics on http://"
                              << metrics.address() << "/metrics" << std::endl;

  int signal = 0;
  sigwait(&signals, &signal);
  // All drain at once, or clients would only be passed from one core to the next.
  for (std::jthread& thread : threads) thread.request_stop();
}
