#include "api/resolve.h"

#include <netdb.h>

#include <algorithm>
#include <system_error>
#include <vector>

#include "api/quiet_thread.h"
#include "core/base/try_heap.h"

namespace neap::api {
namespace {

// Enough that a few names whose servers do not answer leave threads for the others.
constexpr size_t kMostResolvers = 16;

// In the system's order.
absl::StatusOr<std::vector<core::Address>> LookUp(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &first)) {
    return core::Fail(NEAP_NOT_FOUND, "cannot resolve \"" + core::Printable(host, 255) +
                                          "\": " + gai_strerror(error) +
                                          "; check the name, or give a numeric address");
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<core::Address> addresses;
  for (const addrinfo* each = first; each != nullptr; each = each->ai_next)
    addresses.push_back(core::Address::From(each->ai_addr));
  return addresses;
}

// So that a family which does not work delays the other by one try at most, as in RFC 8305.
void AlternateFamilies(std::vector<core::Address>& addresses) {
  for (auto at = addresses.begin(); at + 1 < addresses.end(); ++at) {
    const auto other = std::find_if(at + 1, addresses.end(), [&](const core::Address& each) {
      return each.is_v6() != at->is_v6();
    });
    if (other == addresses.end()) return;
    std::rotate(at + 1, other, other + 1);
  }
}

}  // namespace

absl::StatusOr<core::Address> Resolve(const std::string& text) {
  absl::StatusOr<core::Address> numeric = core::Address::Parse(text);
  const size_t colon = text.rfind(':');
  if (numeric.ok() || colon == 0 || colon == std::string::npos || text.find(':') != colon) {
    return numeric;
  }
  const absl::StatusOr<core::Address> port = core::Address::Parse("0.0.0.0" + text.substr(colon));
  if (!port.ok()) return numeric;

  std::string host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const absl::StatusOr<std::vector<core::Address>> found = LookUp(host);
  if (!found.ok()) return found.status();
  // An address names one node, and a name with both kinds mostly has its listener on IPv4.
  const auto v4 = std::ranges::find(*found, false, &core::Address::is_v6);
  return (v4 != found->end() ? *v4 : found->front()).WithPort(port->port());
}

SystemResolver::~SystemResolver() {
  if (!shared_) return;
  const std::scoped_lock lock(shared_->mutex);
  shared_->waiting.clear();
}

std::shared_ptr<const core::Resolver::Lookup> SystemResolver::Start(const std::string& host) {
  if (!shared_) shared_ = std::make_shared<Shared>();
  Shared& shared = *shared_;
  const std::scoped_lock lock(shared.mutex);
  if (const auto found = shared.lookups.find(host); found != shared.lookups.end())
    return found->second;

  auto lookup = std::make_shared<Lookup>();
  if (shared.threads < kMostResolvers) {
    try {
      StartQuietThread("neap-resolver", [kept = shared_] { Work(*kept); }).detach();
      ++shared.threads;
    } catch (const std::system_error&) {
      lookup->trouble = "cannot start a thread to resolve the name; see ulimit -u";
      lookup->done = true;
      return lookup;
    }
  }
  const auto entry = shared.lookups.emplace(host, lookup).first;
  absl::Cleanup undo = [&] { shared.lookups.erase(entry); };
  shared.waiting.push_back(entry);
  std::move(undo).Cancel();
  return lookup;
}

void SystemResolver::Work(Shared& shared) {
  std::unique_lock lock(shared.mutex);
  while (!shared.waiting.empty()) {
    const auto entry = shared.waiting.front();
    shared.waiting.pop_front();
    Lookup& lookup = *entry->second;
    lock.unlock();
    core::TryHeap([&] {
      absl::StatusOr<std::vector<core::Address>> found = LookUp(entry->first);
      if (found.ok()) {
        lookup.addresses = *std::move(found);
        AlternateFamilies(lookup.addresses);
      } else {
        lookup.trouble = std::string(found.status().message());
      }
    });
    lock.lock();
    lookup.done.store(true, std::memory_order_release);
    shared.lookups.erase(entry);
  }
  --shared.threads;
}

}  // namespace neap::api
