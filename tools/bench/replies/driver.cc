#include "tools/bench/replies/driver.h"

#include <unistd.h>

#include <chrono>
#include <csignal>
#include <iostream>
#include <thread>

#include "CLI/CLI.hpp"

namespace neap::bench {
namespace {

// An end that was started by hand and forgotten must not spin for ever.
constexpr unsigned kLifetimeSeconds = 120;

struct Pace {
  uint64_t warm_up = 1000;
  uint64_t count = 10'000;
  unsigned pause_us = 0;
};

volatile std::sig_atomic_t terminated = 0;

void Serve(const ReplyLibrary& library, const ReplyOptions& options) {
  const WorkingSet set(options.shape);
  const std::unique_ptr<ReplyServer> server = library.server(options, set);
  std::signal(SIGTERM, [](int) { terminated = 1; });
  std::cout << "listening on " + server->Listen() << std::endl;
  while (terminated == 0) server->Serve();
}

void Ask(const ReplyLibrary& library, const ReplyOptions& options, const Pace& pace) {
  ReplyClient* sender = nullptr;
  Reader reader(options.shape, [&](const Request& request) {
    if (pace.pause_us > 0) std::this_thread::sleep_for(std::chrono::microseconds(pace.pause_us));
    sender->Send(request);
  });
  const std::unique_ptr<ReplyClient> client = library.client(options, reader);
  sender = client.get();
  std::chrono::duration<double> time{};
  for (const uint64_t replies : {pace.warm_up, pace.count}) {
    const auto start = std::chrono::steady_clock::now();
    for (reader.Start(replies); !reader.done();) client->Receive();
    time = std::chrono::steady_clock::now() - start;
  }
  std::cout << "replies a second: " << static_cast<double>(pace.count) / time.count() << std::endl;
}

}  // namespace

int RunReplies(int argc, char** argv, const ReplyLibrary& library) {
  std::string role;
  ReplyOptions options;
  Pace pace;
  CLI::App app("One end of a run of requests and replies");
  app.option_defaults()->always_capture_default();
  app.add_option("ROLE", role)->required()->check(CLI::IsMember({"serve", "ask"}));
  app.add_option("ADDRESS", options.address, "Whom to ask");
  app.add_option("--size", options.shape.reply_bytes, "The bytes of a reply")
      ->check(CLI::Range(1, 1 << 20));
  app.add_option("--working-set", options.shape.working_set_bytes, "The bytes that are served");
  app.add_option("--depth", options.shape.depth, "Requests under way")
      ->check(CLI::Range(Slot{1}, kMaxDepth));
  app.add_option("--warmup", pace.warm_up, "Replies before the clock starts");
  app.add_option("--count", pace.count, "Replies that are timed");
  app.add_option("--pause", pace.pause_us, "Microseconds of sleep before each request");
  app.add_option("--tls", options.tls, "gRPC only: the directory of its certificate");
  app.option_defaults()->group("Neap only");
  app.add_option("--set", options.settings, "A setting of the profile")->allow_extra_args(false);
  app.add_option("--wait", options.wait, "How this end waits")
      ->check(CLI::IsMember({"spin", "sleep", "epoll", "thread"}));
  app.add_flag("--borrow", options.borrow, "Lend the replies, and do not copy them");
  app.add_flag("--calls", options.calls, "Use calls, and not datagrams");
  CLI11_PARSE(app, argc, argv);

  alarm(kLifetimeSeconds);
  try {
    options.shape.Check();
    if (role == "serve") {
      Serve(library, options);
    } else if (options.address.empty()) {
      throw std::invalid_argument("ask needs the address that the server has printed");
    } else {
      Ask(library, options, pace);
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << program_invocation_short_name << ": " << error.what() << '\n';
    return 1;
  }
}

}  // namespace neap::bench
