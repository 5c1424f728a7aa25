// One node streams copies to more healthy peers than its budget has room for at once.
#include "absl/strings/str_format.h"
#include "tools/bench/overload/cases.h"
#include "tools/bench/overload/sink.h"
#include "tools/bench/overload/streams.h"
#include "tools/bench/overload/table.h"

namespace neap::bench {

void SenderShares(const Trial& trial) {
  // One node stands for all the peers, so its budget must not be what they compete for.
  const Sink sink(Settings(trial.transport, {"memory.budget=4GiB"}), {});
  const Shared<Vitals> vitals;
  // The guest has too few peers to fill the default budget.
  const Words settings =
      trial.emulated() ? Words{"memory.budget=32MiB", "limits.message_size=1MiB"} : Words{};
  const auto send = [&] {
    Party party(Settings(trial.transport, settings), *vitals);
    Streams streams(party, Streams::kCopied, kMiB);
    streams.AddAll(party.Connect(sink.address(), trial.peers), kOpenPort, kMiB);
    Say("ready");
    for (;;) streams.Pass(kForever);
  };
  Process sender("the sender", send, kSenderCore);
  sender.Read("ready");
  const double rate = RateOver(trial.seconds, [&] { return sink.tally().Sum(trial.peers); });
  sender.CheckAlive();
  sink.CheckAlive();
  PrintFigure(trial, "Least share over the mean", sink.tally().LeastOverMean(trial.peers),
              {Target::kAtLeast, 0.5},
              absl::StrFormat("%d peers for %g s; %s in all; %d links broken", trial.peers,
                              trial.seconds, RateText(rate), vitals->broken_links()));
}

}  // namespace neap::bench
