#include "tools/bench/reply_contenders.h"

#include <memory>

namespace neap::bench {
namespace {

Sample RunReplies(Words program, const Load& load, uint64_t count) {
  program =
      program + Words{"--size=" + std::to_string(load.size),
                      "--depth=" + std::to_string(load.depth), "--count=" + std::to_string(count),
                      "--warmup=" + std::to_string(WarmUp(count) + load.depth)};
  Process server(program + Words{"serve"}, load.cores.server);
  Process client(program + Words{"ask", AddressOf(server)}, load.cores.client);
  const std::string label = "replies a second:";
  const double rate = NumberAfter(client.Read(label), label);
  client.AwaitEnd();
  // Killed, iceoryx would leave files behind. A sleeping server would be slow to notice.
  if (load.spin()) server.Terminate();
  return {rate};
}

// UCX's usual way to hook mmap adds 0.4 s to each start. This one reports the same events.
Contender UcxVariant(const std::string& name, bool tuned, const Words& variables = {}) {
  return {name, [=](const Load& load, uint64_t count) {
            return RunReplies(UcxEnvironment(load, tuned) + variables +
                                  Words{"UCX_MEM_MMAP_HOOK_MODE=reloc", "ucx_replies"},
                              load, count);
          }};
}

// A machine can have only one. If it has another, this one does not start, and the run fails.
class Roudi {
 public:
  Roudi() { daemon_.Read("RouDi is ready"); }
  Roudi(const Roudi&) = delete;
  Roudi& operator=(const Roudi&) = delete;
  // Asked to end, it removes its shared memory.
  ~Roudi() { daemon_.Terminate(); }

 private:
  // It chatters on stderr at any log level, which would break up the table.
  Process daemon_{
      {"sh", "-c",
       "exec iox-roudi --config-file=tools/bench/replies/roudi.toml --kill-delay=1 2>&1"}};
};

}  // namespace

Contender NeapReplies(const std::string& name, const Words& options) {
  return {name, [=](const Load& load, uint64_t count) {
            return RunReplies(
                Words{"neap_replies"} + SetOptions(Settings(load.transport)) + options, load,
                count);
          }};
}

Contender UcxReplies() { return UcxVariant("UCX", false); }
Contender TunedUcxReplies() { return UcxVariant("tuned UCX", true); }
// With segments of 1 MiB, which would hold a whole reply, none arrives.
Contender WideUcxReplies() { return UcxVariant("tuned UCX, wide", true, {"UCX_MM_SEG_SIZE=60K"}); }
Contender GrpcReplies(const Words& options) {
  return {"gRPC", std::bind_front(RunReplies, Words{"grpc_replies"} + options)};
}

Contender IceoryxReplies() {
  return {"iceoryx", [roudi = std::shared_ptr<Roudi>()](const Load& load, uint64_t count) mutable {
            if (!roudi) roudi = std::make_shared<Roudi>();
            return RunReplies({"iceoryx_replies"}, load, count);
          }};
}

}  // namespace neap::bench
