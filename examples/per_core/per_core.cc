// A node on each core that the process may use, behind one metrics endpoint. The nodes share
// nothing else: each has its own thread, address and part of the budget. SIGTERM or SIGINT ends it.
#include <sched.h>

#include <chrono>
#include <csignal>
#include <iostream>
#include <string>
#include <syncstream>
#include <thread>
#include <vector>

#include "neap.hpp"

namespace {

constexpr uint64_t kBudget = uint64_t{4} << 30;  // For the whole process.
constexpr uint16_t kPort = 4000;                 // A real server would answer what arrives here.

void Serve(const std::stop_token& stop, neap::Node node, int core) {
  cpu_set_t only{};
  CPU_SET(core, &only);
  sched_setaffinity(0, sizeof only, &only);

  const std::stop_callback wake(stop, [&] { node.Wake(); });
  while (!stop.stop_requested()) {
    for (const neap::Event& event : node.Poll(neap::kForever)) {
      if (event.type() != neap::EventType::kPeerUp) continue;
      std::osyncstream(std::cout) << "a peer on core " << core << std::endl;
    }
  }
  node.Close(std::chrono::seconds(2));
}

}  // namespace

int main() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);  // The threads inherit this.

  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return 1;

  const neap::Metrics metrics =
      neap::Metrics::Open(neap::Profile::Load("", {"metrics.listen=127.0.0.1:0"}).value()).value();

  std::vector<std::jthread> threads;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &cores)) continue;
    const std::vector<std::string> settings = {
        "name=core-" + std::to_string(core),  // The label on its metrics.
        "listen=127.0.0.1:0",                 // A real server would count up from a known port.
        "memory.budget=" + std::to_string(kBudget / CPU_COUNT(&cores)),
        "limits.message_size=1MiB",  // Reserves follow this, and have to fit a small share.
    };
    const neap::Profile profile = neap::Profile::Load("", settings).value();
    neap::Node node = neap::Node::Open(profile, {.metrics = &metrics}).value();
    node.Bind(kPort).value();
    std::osyncstream(std::cout) << "listening on " << node.Listen().value().front() << std::endl;
    threads.emplace_back(Serve, std::move(node), core);
  }
  std::osyncstream(std::cout) << "metrics on http://" << metrics.address() << "/metrics"
                              << std::endl;

  int signal = 0;
  return sigwait(&signals, &signal);
}
