#include "tools/neap/cli.h"

#include <sys/resource.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>

namespace neap::cli {
namespace {

// A signal handler can reach nothing else.
std::atomic<bool> stop_requested = false;
std::atomic<bool> reload_requested = false;
std::atomic<neap_node*> node_to_wake = nullptr;

void OnSignal(int signal) {
  const int saved_errno = errno;
  (signal == SIGHUP ? reload_requested : stop_requested) = true;
  if (neap_node* node = node_to_wake) neap_node_wake(node);
  errno = saved_errno;
}

void HandleStopSignals(void (*handler)(int)) {
  struct sigaction action {};
  action.sa_handler = handler;
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (const int signal : {SIGTERM, SIGINT}) sigaction(signal, &action, nullptr);
}

}  // namespace

int Run(const std::function<int()>& command) {
  try {
    const int status = command();
    if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return status;
    Log("cannot write the results to standard output");
  } catch (const UsageError& error) {
    Log(error.what());
    return kExitUsage;
  } catch (const Error& error) {
    if (error.status().code() == NEAP_BAD_PROFILE) {
      // Unprefixed, so that editors recognise each FILE:LINE.
      std::fprintf(stderr, "%s\n", error.what());
      return kExitUsage;
    }
    Log(error.what());
  } catch (const std::exception& error) {
    Log(error.what());
  }
  return kExitFailure;
}

void Log(std::string_view line) {
  std::fprintf(stderr, "%s: %.*s\n", program_invocation_short_name, static_cast<int>(line.size()),
               line.data());
}

Node OpenNode(const Profile& profile, bool verbose) {
  const auto log = [verbose](LogLevel level, std::string_view line) {
    if (verbose || level >= LogLevel::kWarning) Log(line);
  };
  return Node::Open(profile, {.log = log}).value();
}

void ListenAndAnnounce(Node& node) {
  // A server outlives whatever reads its log.
  std::signal(SIGPIPE, SIG_IGN);
  for (const std::string& address : node.Listen().value()) {
    std::printf("listening on %s\n", address.c_str());
  }
  if (const std::string address(node.metrics_address()); !address.empty()) {
    std::printf("metrics on http://%s/metrics\n", address.c_str());
  }
  std::fflush(stdout);
}

Peer Connect(Node& node, const std::string& address) {
  const Result<Peer> peer = node.ConnectByName(address);
  if (peer.error().status().code() == NEAP_INVALID_ARGUMENT) throw UsageError(peer.error().what());
  return peer.value();
}

void RaiseDescriptorLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

StopSignal::StopSignal(Node& node) {
  stop_requested = false;
  node_to_wake = node.get();
  HandleStopSignals(OnSignal);
}

StopSignal::~StopSignal() {
  HandleStopSignals(SIG_DFL);
  node_to_wake = nullptr;
}

bool StopSignal::requested() const { return stop_requested.load(std::memory_order_relaxed); }

ReloadSignal::ReloadSignal(Node& node, ProfileOptions profile)
    : node_(node), profile_(std::move(profile)) {
  std::signal(SIGHUP, OnSignal);
}

ReloadSignal::~ReloadSignal() { std::signal(SIGHUP, SIG_IGN); }

void ReloadSignal::Serve() const {
  if (!reload_requested.load(std::memory_order_relaxed)) return;
  reload_requested = false;
  try {
    node_.ReloadFile(profile_.path, profile_.settings).value();
    Log("reloaded the profile");
  } catch (const Error& error) {
    Log(std::string("not reloaded, and ") + error.what());
  }
}

}  // namespace neap::cli
