#include "tools/neap/selftest_route.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <random>
#include <set>
#include <system_error>

namespace neap::selftest {
namespace {

// As "[HOST]:0", which suits both families.
std::string AnyPortAt(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(address, sizeof(sockaddr_in6), host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return "[" + std::string(host.data()) + "]:0";
}

// One for each interface that is up, IPv4 if it has that. Loopback comes first.
std::vector<std::string> LocalAddresses() {
  std::vector<std::string> addresses = {"127.0.0.1:0", "[::1]:0"};
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return addresses;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::set<std::string> interfaces;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr != nullptr && entry->ifa_addr->sa_family == family &&
          (entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING &&
          interfaces.insert(entry->ifa_name).second) {
        addresses.push_back(AnyPortAt(entry->ifa_addr));
      }
    }
  }
  return addresses;
}

// The address that this machine would send from. Connecting a UDP socket sends nothing. If there is
// no route, any address will do, and connecting will say so.
std::string SourceFor(const std::string& host) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_DGRAM};
  addrinfo* target = nullptr;
  if (getaddrinfo(host.c_str(), "9", &hints, &target) != 0) return "0.0.0.0:0";
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(target, freeaddrinfo);
  const int probe = socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  sockaddr_in6 storage{};
  auto* source = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  const bool routed = connect(probe, target->ai_addr, target->ai_addrlen) == 0 &&
                      getsockname(probe, source, &size) == 0;
  close(probe);
  return routed ? AnyPortAt(source) : "0.0.0.0:0";
}

// RDMA cannot listen on loopback, so the server is kept to this process by a key. Its file has no
// name, and lasts as long as the process.
std::string PrivateKeyFile() {
  const int file = memfd_create("neap-selftest", MFD_CLOEXEC);
  std::random_device random;
  for (int word = 0; word < 8; ++word) {
    if (file < 0 || dprintf(file, "%08x", random()) < 0) {
      throw std::system_error(errno, std::generic_category(), "cannot make a key for the test");
    }
  }
  return "/proc/self/fd/" + std::to_string(file);
}

// Why the transport does not serve this address of the machine, or nothing if it may. Any other
// trouble is left for the steps to report.
std::string WhyNotServed(const Route& route, const std::string& address) {
  // It is never polled, and so lets nobody in.
  Result<Node> node = Node::Open(route.Load({"listen=" + address, "security.allow_anyone=true"}));
  const Result<std::vector<std::string>> bound =
      node.ok() ? node.value().Listen() : Result<std::vector<std::string>>(node.error());
  return !bound.ok() && bound.error().status().code() == NEAP_NO_DEVICE ? bound.error().what() : "";
}

// Only the doctor knows this before a dial has failed.
std::string WhyNoShmDial(const Route& route) {
  std::string cause;
  const auto note = [](void* found, int /*level*/, const char* line) {
    constexpr std::string_view kStart = "shm for dialling: passed over: ";
    if (std::string_view(line).starts_with(kStart)) {
      *static_cast<std::string*>(found) = line + kStart.size();
    }
  };
  neap_profile_diagnose(route.Load({"listen=127.0.0.1:0"}).get(), note, &cause);
  return cause;
}

}  // namespace

Profile Route::Load(const std::vector<std::string>& settings) const {
  cli::ProfileOptions changed = profile;
  changed.settings.insert(changed.settings.end(), settings.begin(), settings.end());
  return changed.Load();
}

Routes FindRoutes(const cli::ProfileOptions& profile, const std::string& transport,
                  const std::string& server) {
  Route route{.profile = profile, .address = server, .local = server.empty()};
  std::vector<std::string>& settings = route.profile.settings;
  settings.insert(settings.end(), {"transports=" + transport, "advertise=[]", "metrics.listen="});
  Routes routes;
  if (transport == "shm") {
    routes.why_none = WhyNoShmDial(route);
    if (!routes.why_none.empty()) return routes;
  }
  if (!route.local) {
    std::string host = server.substr(0, server.rfind(':'));
    std::erase_if(host, [](char letter) { return letter == '[' || letter == ']'; });
    // Shared memory needs the server's own address to be of this machine.
    routes.why_none =
        WhyNotServed(route, transport == "shm" ? "[" + host + "]:0" : SourceFor(host));
    if (routes.why_none.empty()) routes.found.push_back(route);
    if (transport == "shm" && routes.why_none.find("`listen`") != std::string::npos) {
      routes.why_none = "the server is on another machine";
    }
    return routes;
  }
  for (const std::string& address : LocalAddresses()) {
    routes.why_none = WhyNotServed(route, address);
    if (!routes.why_none.empty()) continue;
    Route& found = routes.found.emplace_back(route);
    found.address = address;
    found.profile.settings.push_back("listen=" + address);
    if (address == "127.0.0.1:0" || address == "[::1]:0") break;
    found.profile.settings.push_back("security={key_file: " + PrivateKeyFile() + "}");
  }
  return routes;
}

LocalServer::LocalServer(const Profile& profile)
    : node_(cli::OpenNode(profile)),
      server_(cli::NewPerfServer(node_)),
      address_(node_.Listen().value().front()),
      thread_([this] {
        cli::Run([&] {
          while (!stopping_) server_->Step(/*spin=*/false);
          node_.Close(Duration::zero());
          return cli::kExitSuccess;
        });
      }) {}

LocalServer::~LocalServer() {
  stopping_ = true;
  node_.Wake();
  thread_.join();
}

}  // namespace neap::selftest
