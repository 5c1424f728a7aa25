#include "metrics/endpoint.h"

#include <CivetServer.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <utility>

#include "prometheus/exposer.h"
#include "transports/descriptor.h"

namespace neap::metrics {
namespace {

constexpr int kWorkers = 2;  // So that one stalled scraper does not shut out the next.

// Each thread of CivetWeb, the Exposer's HTTP server, begins by making the whole process ignore
// SIGPIPE. So the disposition can be put back only once all of them have reported in. This state is
// process-wide because the disposition is, and it is idle between starts.
struct RollCall {
  std::mutex one_start_at_a_time;
  std::mutex mutex;
  std::condition_variable changed;
  int expected = 0;
  int arrived = 0;
};

RollCall& TheRollCall() {
  static RollCall roll_call;
  return roll_call;
}

void* OnThreadStart(const mg_context* context, int /*type*/) {
  // There is a listener, the workers, and a timer thread in those builds that know this option.
  const bool has_timer = mg_get_option(context, "cgi_timeout_ms") != nullptr;
  RollCall& roll_call = TheRollCall();
  const std::lock_guard lock(roll_call.mutex);
  roll_call.expected = 1 + kWorkers + (has_timer ? 1 : 0);
  ++roll_call.arrived;
  roll_call.changed.notify_all();
  return nullptr;
}

// The threads that `start` creates inherit the mask. It must not throw.
auto WithSignalsBlocked(auto start) {
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
  pthread_sigmask(SIG_BLOCK, &all, &previous);
  auto result = start();
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return result;
}

// Null on failure.
std::unique_ptr<prometheus::Exposer> NewExposer(const core::Address& address) {
  CivetCallbacks callbacks;
  callbacks.init_thread = OnThreadStart;
  callbacks.log_message = [](const mg_connection*, const char*) { return 1; };  // Stay silent.
  try {
    return std::make_unique<prometheus::Exposer>(
        std::vector<std::string>{"listening_ports", address.ToString(), "num_threads",
                                 std::to_string(kWorkers), "request_timeout_ms", "5000"},
        &callbacks);
  } catch (const std::exception&) {
    return nullptr;
  }
}

std::unique_ptr<prometheus::Exposer> NewExposerKeepingSignals(const core::Address& address) {
  RollCall& roll_call = TheRollCall();
  const std::lock_guard turn(roll_call.one_start_at_a_time);
  struct sigaction found {};
  sigaction(SIGPIPE, nullptr, &found);

  // This also keeps a scraper's hang-up from killing the process.
  auto exposer = WithSignalsBlocked([&] { return NewExposer(address); });

  std::unique_lock lock(roll_call.mutex);
  if (exposer != nullptr) {
    // Bounded, since CivetWeb carries on without a thread that the system has refused.
    roll_call.changed.wait_for(lock, std::chrono::seconds(10), [&] {
      return roll_call.arrived > 0 && roll_call.arrived >= roll_call.expected;
    });
  }
  roll_call.arrived = 0;
  sigaction(SIGPIPE, &found, nullptr);
  return exposer;
}

// CivetWeb does not say why it failed, so try what it tried.
absl::Status Diagnose(const core::Address& address) {
  const std::string what = "cannot serve metrics on " + address.ToString() + ": ";
  if (address.is_v6() && mg_check_feature(MG_FEATURES_IPV6) == 0) {
    return core::Fail(
        NEAP_SYSTEM_ERROR,
        what +
            "this system's CivetWeb was built without IPv6; give metrics.listen an IPv4 address");
  }

  const int fd = socket(address.raw()->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  const bool bound = fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
                     bind(fd, address.raw(), address.raw_size()) == 0;
  const int error = bound ? 0 : errno;
  if (fd >= 0) close(fd);
  if (transports::IsDescriptorShortage(error)) {
    return transports::SystemError("serve metrics on " + address.ToString(), error);
  }
  if (error == EADDRINUSE) {
    return core::Fail(NEAP_ADDRESS_IN_USE,
                      what + "the address is in use; stop what holds it, or change metrics.listen");
  }
  return core::Fail(NEAP_SYSTEM_ERROR,
                    what + (bound ? "the HTTP server did not start" : core::ErrnoText(error)) +
                        "; check that metrics.listen is an address of this machine");
}

// CivetWeb does not say which descriptor it listens on. -1 if there is none.
int FindListener(const core::Address& address) {
  const std::string wanted = address.ToString();
  const int64_t limit = sysconf(_SC_OPEN_MAX);
  for (int fd = 0; fd < limit; ++fd) {
    int listens = 0;
    socklen_t size = sizeof listens;
    if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 || listens == 0) continue;
    sockaddr_storage storage{};
    auto* bound = reinterpret_cast<sockaddr*>(&storage);
    size = sizeof storage;
    if (getsockname(fd, bound, &size) == 0 && bound->sa_family == address.raw()->sa_family &&
        core::Address::From(bound).ToString() == wanted) {
      return fd;
    }
  }
  return -1;
}

class HttpEndpoint final : public Endpoint {
 public:
  HttpEndpoint(const core::Address& address, std::shared_ptr<prometheus::Collectable> source,
               std::unique_ptr<prometheus::Exposer> exposer)
      : address_(address.WithPort(exposer->GetListeningPorts().at(0))),
        socket_(FindListener(address_)),
        inherited_fd_(socket_),
        source_(std::move(source)),
        exposer_(std::move(exposer)) {
    exposer_->RegisterCollectable(source_);
  }

  // Shutting the socket down frees the address, whatever child has a copy. It also wakes the
  // listener, which otherwise looks at its stop flag only every two seconds.
  ~HttpEndpoint() override { shutdown(socket_, SHUT_RDWR); }

  const core::Address& address() const override { return address_; }
  void CloseInherited() override { inherited_fd_.CloseInChild(); }

 private:
  const core::Address address_;
  const int socket_;  // The exposer's.
  transports::InheritedFd inherited_fd_;
  const std::shared_ptr<prometheus::Collectable> source_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Endpoint>> Endpoint::Start(
    const core::Address& address, std::shared_ptr<prometheus::Collectable> source) {
  std::unique_ptr<prometheus::Exposer> exposer = NewExposerKeepingSignals(address);
  if (exposer == nullptr) return Diagnose(address);
  return std::make_unique<HttpEndpoint>(address, std::move(source), std::move(exposer));
}

}  // namespace neap::metrics
