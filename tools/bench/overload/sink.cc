#include "tools/bench/overload/sink.h"

namespace neap::bench {

Sink::Sink(const Words& settings, const Options& options)
    : process_(
          "the receiver", [&] { Serve(settings, options); }, options.core),
      address_(process_.Read()) {}

void Sink::Serve(const Words& settings, const Options& options) const {
  constexpr double kSpinSeconds = 0.02;
  if (options.prepare) options.prepare();
  Party party(settings, *vitals_);
  if (options.paused_port) {
    const Status status = party.node().Bind(kPausedPort).value().Pause();
    if (!status.ok()) throw Error(status);
  }
  if (options.time_polls) party.TimePolls();
  party.Announce();
  const auto count = [&](const Event& event) {
    if (event.type() == EventType::kMessage) tally_->Add(event);
  };
  for (Clock::time_point last;;) {
    const bool spin = options.spin && SecondsSince(last) < kSpinSeconds;
    if (party.Poll(spin ? Duration() : kForever, count) > 0) last = Clock::now();
  }
}

}  // namespace neap::bench
