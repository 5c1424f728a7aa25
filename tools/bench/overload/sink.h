#ifndef NEAP_TOOLS_BENCH_OVERLOAD_SINK_H_
#define NEAP_TOOLS_BENCH_OVERLOAD_SINK_H_

#include <functional>
#include <string>

#include "tools/bench/harness.h"
#include "tools/bench/overload/party.h"
#include "tools/bench/overload/shared.h"
#include "tools/bench/overload/tally.h"

namespace neap::bench {

// A receiver in a process of its own. It counts and drops what comes to kOpenPort, and never reads
// kPausedPort.
class Sink {
 public:
  struct Options {
    bool paused_port = false;
    bool spin = false;  // Only while messages keep coming.
    bool time_polls = false;
    int core = kReceiverCore;
    std::function<void()> prepare;  // The child calls it first.
  };

  Sink(const Words& settings, const Options& options);

  const std::string& address() const { return address_; }
  const Tally& tally() const { return *tally_; }
  Vitals& vitals() const { return *vitals_; }
  void CheckAlive() const { process_.CheckAlive(); }

 private:
  [[noreturn]] void Serve(const Words& settings, const Options& options) const;

  Shared<Tally> tally_;
  Shared<Vitals> vitals_;
  Process process_;
  const std::string address_;
};

}  // namespace neap::bench

#endif  // NEAP_TOOLS_BENCH_OVERLOAD_SINK_H_
