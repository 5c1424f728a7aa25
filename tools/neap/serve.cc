// `neap serve`: the far end of `neap perf`. The library itself answers pings.
#include "tools/neap/cli.h"
#include "tools/neap/commands.h"
#include "tools/neap/perf_server.h"

namespace neap::cli {

int Serve(const ProfileOptions& profile, const ServeOptions& options) {
  RaiseDescriptorLimit();
  Node node = OpenNode(profile.Load(), options.verbose);
  const StopSignal stop(node);
  const ReloadSignal reload(node, profile);
  const std::unique_ptr<PerfServer> server = NewPerfServer(node);
  ListenAndAnnounce(node);
  for (; !stop.requested(); reload.Serve()) server->Step(options.spin);
  // The loans last until then, so that clients hear of the close and not of a bad cookie.
  node.Close(kCloseTimeout);
  return kExitSuccess;
}

}  // namespace neap::cli
